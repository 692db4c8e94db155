"""Turn people's files, folders, globs and pipes into a context."""

from rlmenv.inputs.loader import DEFAULT_MAX_BYTES, HtmlMode, load_context
from rlmenv.inputs.sources import Source

__all__ = ["DEFAULT_MAX_BYTES", "HtmlMode", "Source", "load_context"]
