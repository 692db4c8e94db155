"""This module unpacks the frames, arrays, bytes and paths of a context. It runs only in a worker that is confined."""

import os
from typing import Any


def unpack_objects(value: Any) -> Any:
    """Return `value` with the objects that `rlmenv.context.objects` packed. Each arrives as `(..., kind, data)`."""
    match value:
        case (mark, kind, data) if mark is ...:
            return _unpack(kind, data)
        case dict():
            return {key: unpack_objects(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(unpack_objects, value))
    return value


def _unpack(kind: str, data: bytes) -> Any:
    import pathlib  # Few contexts need these two, and every worker would pay for them.
    import pickle

    if kind == "path":
        return pathlib.Path(os.fsdecode(data))
    return pickle.loads(data) if kind == "pickle" else data
