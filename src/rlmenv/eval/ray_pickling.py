"""Pickle an evaluation's model and rubric for nodes that do not have the file that the rubric came from."""

import functools
import io
import threading
from collections.abc import Callable
from typing import Any

from rlmenv.rubrics.loading import loaded_modules

_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_CACHED_FUNCTION = type(functools.cache(len))


def pickle_for_nodes(ray: Any, value: object) -> bytes:
    """Pickle `value` with the code and the globals that it uses from the modules that `load_rubric` imported."""
    cloudpickle, modules = ray.cloudpickle, loaded_modules()
    names = {module.__name__ for module in modules}

    def reduce(pickler: Any, part: Any) -> Any:
        if type(part) in _LOCKS:  # Each node has its own copy of what the lock guards.
            return _LOCKS[type(part)], ()
        if type(part) is _CACHED_FUNCTION and part.__module__ in names:  # It would be pickled as a name to import.
            return _cached, (part.__wrapped__, part.cache_parameters())
        return cloudpickle.CloudPickler.reducer_override(pickler, part)

    file = io.BytesIO()
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        type("Pickler", (cloudpickle.CloudPickler,), {"reducer_override": reduce})(file).dump(value)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
