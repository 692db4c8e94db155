"""Short descriptions of a namespace. They run none of the cell's code and copy nothing large."""

from __future__ import annotations

from itertools import islice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TEXT_CHARS = 80
_ITEM_CHARS = 24
_ITEMS = 6
_MAX_INT_BITS = 256
_BRACKETS = {"list": "[]", "tuple": "()", "set": "{}", "frozenset": "{}", "dict": "{}"}
_PLAIN = {id(kind): kind.__name__ for kind in (str, bytes, int, float, bool, complex, type(None))}
_PLAIN |= {id(kind): kind.__name__ for kind in (list, tuple, set, frozenset, dict)}  # By id: a metaclass can hash.
_name_of = type.__dict__["__name__"].__get__


def describe_all(namespace: dict[str, Any]) -> dict[str, str]:
    return {name: _describe(value) for name, value in list(namespace.items()) if type(name) is str and name[:1] != "_"}


def _describe(value: Any) -> str:
    kind = _PLAIN.get(id(type(value)), "")
    if kind not in _BRACKETS:
        text = _brief(value, _TEXT_CHARS)
        return f"{text} ({kind} of length {len(value):,})" if text.endswith("...") else text
    try:
        first = list(islice(value.items() if kind == "dict" else value, _ITEMS))
    except RuntimeError:  # Another thread is changing it.
        return f"<{kind}>"
    if not first:
        return repr(type(value)())
    if kind == "dict":
        items = ", ".join([f"{_brief(key)}: {_brief(item)}" for key, item in first])
    else:
        items = ", ".join([_brief(item) for item in first])
    opening, closing = _BRACKETS[kind][0], _BRACKETS[kind][1]
    if len(value) > _ITEMS:
        return f"{opening}{items}, ...{closing} ({kind} of {len(value):,} items)"
    return f"{opening}{items}{',' if kind == 'tuple' and len(first) == 1 else ''}{closing}"


def _brief(value: Any, chars: int = _ITEM_CHARS) -> str:
    kind = _PLAIN.get(id(type(value)))
    if kind is None or kind in _BRACKETS:
        return f"<{_name_of(type(value))[:_TEXT_CHARS]}>"
    if kind in ("str", "bytes") and len(value) > chars:
        return f"{value[:chars]!r}..."
    if kind == "int" and value.bit_length() > _MAX_INT_BITS:
        return f"<int of {value.bit_length():,} bits>"
    return repr(value)
