"""The viewer turns a trace into one self-contained HTML file."""

from rlmenv.viewer.page import write_view

__all__ = ["write_view"]
