"""This module encodes a context: as JSON for traces and servers, as bytes for a sandbox, and as text for a model.

Large contexts are handled a piece at a time, so that no whole copy is made and other threads get their turn.
"""

import base64
import contextlib
import json
import marshal
import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Final

from rlmenv.context.objects import Packed, deeper
from rlmenv.context.size import require_size
from rlmenv.errors import InputError

NO_CONTEXT: Final[Any] = object()
"""Passed as `context`, this leaves the REPL's variable undefined. (`None` is a valid context.)"""

_CHARACTERS_PER_PIECE = 2**20
_ITEMS_PER_PIECE = 1024
_SCALARS = frozenset({str, int, float, bool, type(None)})
_MARSHAL_VERSION = 2  # Later versions record which objects are shared, so equal values would give unequal bytes.
_ADVICE = "It must be text or JSON-like: dicts, lists, strings, numbers, booleans and None. Convert that value first."


class TaggedJSON:
    """A codec for JSON in which each value that plain JSON would change is written as `{tag: data}`.

    Args:
        tags: The tag of each type. `dict` tags the pairs of a dict whose keys are not all text, or include a tag.
            `float` tags NaN and the infinities, which are otherwise left as they are. A set or a `Packed` needs a tag.
    """

    def __init__(self, tags: Mapping[type, str]) -> None:
        self._tags = tags
        self._types = {tag: kind for kind, tag in tags.items()}
        # Being Python, the hook also lets other threads run while a long document is parsed.
        self._decoder = json.JSONDecoder(object_hook=self._untag)

    def tag(self, value: Any) -> Any:
        """Return `value` as data for any JSON encoder. Raises `InputError` if it has no such form."""
        if not isinstance(value, str):
            require_size(value, "value")
        return self._tag(value, 0)

    def loads(self, text: str | bytes) -> Any:
        """Parse JSON and rebuild its tagged values. Raises `ValueError` for anything else."""
        try:
            return self._decoder.decode(text if isinstance(text, str) else text.decode("utf-8-sig", "surrogatepass"))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        except (TypeError, OverflowError) as error:
            raise ValueError(f"it has a malformed tagged value: {error}") from None

    def _tag(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) or float not in self._tags else {self._tags[float]: str(float(value))}
        depth = deeper(depth, "value")
        if isinstance(value, dict):
            if all(isinstance(key, str) and key not in self._types for key in value):
                return {key: item if type(item) is str else self._tag(item, depth) for key, item in value.items()}
            return {self._tags[dict]: [[self._tag(key, depth), self._tag(item, depth)] for key, item in value.items()]}
        if isinstance(value, list):
            return [item if type(item) is str else self._tag(item, depth) for item in value]
        for kind in (tuple, set, frozenset):
            if isinstance(value, kind) and kind in self._tags:
                return {self._tags[kind]: [self._tag(item, depth) for item in value]}
        if isinstance(value, Packed) and Packed in self._tags:
            return {self._tags[Packed]: [value.kind, base64.b64encode(value.data).decode(), value.description]}
        plain = from_array(value)
        if isinstance(plain, float):
            with contextlib.suppress(ValueError):  # A rubric reads float32's 0.1 as it prints, not as 0.10000000149.
                plain = float(str(value))
        return self._tag(plain, depth)

    def _untag(self, item: dict[str, Any]) -> Any:
        if len(item) == 1:
            ((key, data),) = item.items()
            if self._types.get(key) is Packed:
                kind, encoded, description = map(str, data)
                return Packed(kind, base64.b64decode(encoded), description)
            if key in self._types:
                return self._types[key](data)
        return item


# Stored traces and released clients and servers depend on these spellings, so none may change.
TRACE_JSON = TaggedJSON({tuple: "$tuple", dict: "$pairs", Packed: "\0packed"})
"""This is how a trace stores a context."""
TASK_JSON = TaggedJSON({tuple: "$tuple", dict: "$pairs", set: "$set", frozenset: "$frozenset", float: "$float"})
"""This is how a trace stores an expected answer and a task's metadata that plain JSON would change."""
WIRE_JSON = TaggedJSON({kind: f"\0{kind.__name__}" for kind in (tuple, set, frozenset, dict, float)})
"""This is how a client and a server send contexts, answers and other values."""


def from_array(value: Any) -> Any:
    """Convert an array or a scalar of NumPy, pandas or PyTorch to plain values. Raises `InputError` for other types."""
    if not hasattr(value, "tolist"):
        raise InputError(f"A value of type {type(value).__name__} cannot be sent or stored. {_ADVICE}")
    return value.tolist()


def as_text(context: Any) -> str:
    """Return a context as text for a model that has no REPL."""
    return context if isinstance(context, str) else json.dumps(context, ensure_ascii=False, default=repr)


def text_pieces(text: str) -> Iterator[bytes]:
    """Yield `text` as pieces of UTF-8 that keep any lone surrogates."""
    for start in range(0, len(text), _CHARACTERS_PER_PIECE):
        yield text[start : start + _CHARACTERS_PER_PIECE].encode("utf-8", "surrogatepass")


def same_text(one: str, other: str) -> bool:
    """Compare two texts a piece at a time, where `==` would hold the GIL throughout."""
    starts = range(0, len(one), _CHARACTERS_PER_PIECE)
    return len(one) == len(other) and all(one.startswith(other[at : at + _CHARACTERS_PER_PIECE], at) for at in starts)


def value_pieces(value: object) -> list[bytes]:
    """Check a JSON-like value and marshal it for a sandbox.

    Each part follows its length in eight big-endian bytes. The first part is the value, and each later one extends it.
    """
    require_size(value)
    pieces: list[bytes] = []
    for part in _parts(value):
        plain = _built_in(part, 0)
        try:
            piece = marshal.dumps(plain, _MARSHAL_VERSION)
        except ValueError:
            raise InputError(
                "The context holds one text or object of 2 GiB or more. Pass it alone, or split it."
            ) from None
        pieces += [len(piece).to_bytes(8, "big"), piece]
    return pieces


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, list | dict) and value:
        kind, items = (dict, iter(value.items())) if isinstance(value, dict) else (list, iter(value))
        while part := kind(islice(items, _ITEMS_PER_PIECE)):
            yield part
    else:
        yield value


def _built_in(value: object, depth: int) -> Any:
    """Replace subclasses by the built-in types, which are all that a worker can rebuild."""
    if type(value) in _SCALARS:
        return value
    depth = deeper(depth, "context")
    if isinstance(value, dict):
        return {
            (key if type(key) is str else _built_in(key, depth)): (
                item if type(item) in _SCALARS else _built_in(item, depth)
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [item if type(item) in _SCALARS else _built_in(item, depth) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Packed):
        return (..., value.kind, value.data)  # No other context can hold an ellipsis.
    raise InputError(f"The context holds a value of type {type(value).__name__}. {_ADVICE}")
