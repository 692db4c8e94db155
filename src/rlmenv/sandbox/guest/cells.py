"""Running a cell as Python's REPL would, and explaining its failure."""

from __future__ import annotations

import ast
import linecache
import sys
import traceback

from rlmenv.sandbox.guest.interrupts import StepTimeout
from rlmenv.sandbox.guest.output import shorten

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SUMMARY_CHARS = 500
_PACKAGE_FOLDER = __file__.removesuffix("sandbox/guest/cells.py")


def execute(code: str, filename: str, namespace: dict[str, Any]) -> None:
    """Run `code`, and echo the value of a trailing expression."""
    lines = code.replace("\r\n", "\n").split("\n")
    linecache.cache[filename] = (len(code), None, [f"{line}\n" for line in lines], filename)
    tree = compile(code, filename, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    last = tree.body[-1] if tree.body else None
    echo = None
    if isinstance(last, ast.Expr):
        tree.body.pop()
        echo = compile(ast.Expression(last.value), filename, "eval", dont_inherit=True)
    if tree.body:
        exec(compile(tree, filename, "exec", dont_inherit=True), namespace)
    if echo is not None and (value := eval(echo, namespace)) is not None:
        sys.displayhook(value)


def explain(error: BaseException) -> tuple[str, str]:
    """The traceback without rlmenv's own frames, and a one-line summary."""
    report = traceback.TracebackException.from_exception(error, lookup_lines=False)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_PACKAGE_FOLDER)]
        pending += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    lines = list(report.format())
    if isinstance(error, StepTimeout):  # The host words this one.
        return "".join(lines[:-1]), ""
    message = report.msg if isinstance(error, SyntaxError) else str(report)
    summary = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return "".join(lines), " ".join(shorten(summary, _SUMMARY_CHARS).splitlines())
