"""Fill in a judge's prompt. Only known placeholders are touched, once, so all other braces are harmless."""

import functools
import re
from string import Formatter
from typing import Any

NAMES = ("action", "observation", "answer", "expected")

_PATH = r"(?:\.\w+|\[[^\]{}]+\])*"
_FIELD = re.compile(rf"({'|'.join(NAMES)}){_PATH}")
_PLACEHOLDER = re.compile(rf"\{{{_FIELD.pattern}(?:![rsa])?(?::[^\s{{}}]*)?\}}")
_ANY_NAME = re.compile(r"(?<![\w{}])\{([A-Za-z_][\w.]*)\}")


@functools.lru_cache(maxsize=256)
def _format_fields(template: str) -> frozenset[str] | None:
    """The names used, if `str.format` can fill `template`. `None` if it holds other braces."""
    try:
        fields = [_FIELD.fullmatch(field) for _, field, _, _ in Formatter().parse(template) if field is not None]
    except ValueError:
        return None
    return frozenset(field[1] for field in fields if field) if all(fields) else None


def placeholders(template: str) -> frozenset[str]:
    fields = _format_fields(template)
    return frozenset(_PLACEHOLDER.findall(template)) if fields is None else fields


def unknown_placeholders(template: str) -> list[str]:
    """What looks like a placeholder, but will reach the judge as it is."""
    return [name for name in _ANY_NAME.findall(template) if not _FIELD.fullmatch(name)]


def render(template: str, **values: Any) -> str:
    if _format_fields(template) is not None:  # As in OpenEnv, where `{{` stands for one brace.
        return template.format(**values)
    return _PLACEHOLDER.sub(lambda placeholder: placeholder[0].format(**values), template)
