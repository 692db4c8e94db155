"""This package loads people's files, folders, globs and pipes as a context.

The readers load on first use, since an environment needs only `Inputs` and should import quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from rlmenv.inputs.loaded import Inputs

__all__ = ["Inputs", "Source", "list_files", "load_as_release_1", "load_context", "load_inputs"]

if TYPE_CHECKING:
    from rlmenv.inputs.loader import list_files, load_as_release_1, load_context, load_inputs
    from rlmenv.inputs.sources import Source
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("rlmenv.inputs.loader"), name)
