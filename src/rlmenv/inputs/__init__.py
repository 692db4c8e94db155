"""This package loads people's files, folders, globs and pipes as a context."""

from rlmenv.inputs.loader import load_context
from rlmenv.inputs.sources import Source

__all__ = ["Source", "load_context"]
