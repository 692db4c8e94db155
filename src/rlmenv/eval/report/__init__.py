"""An evaluation as one HTML page, which has no script and loads nothing."""

from rlmenv.eval.report.page import render_report

__all__ = ["render_report"]
