"""This package loads people's files, folders, globs and pipes as a context."""

from rlmenv.inputs.loaded import Inputs
from rlmenv.inputs.loader import list_files, load_as_release_1, load_context, load_inputs
from rlmenv.inputs.sources import Source

__all__ = ["Inputs", "Source", "list_files", "load_as_release_1", "load_context", "load_inputs"]
