"""Reuse a trace's code on another input: its working cells become a first turn that costs nothing.

The cells are rewritten so that they print what they submitted, and so that what the model once read and then wrote
down as a literal is gone. The run is then an ordinary one, and so is its trace.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rlmenv.errors import FailureKind
from rlmenv.replay.header import Header
from rlmenv.replay.steps import Step, steps_by_run
from rlmenv.rlm.loop import ReplLoop, pose_question, take_given_turn
from rlmenv.rlm.run import Run
from rlmenv.trace.reader import Trace

_OPENING = (
    "This code answered the same question about an earlier input. I will run it on this one, check that its output "
    "still makes sense, and answer from that output alone."
)
_REPORTERS = frozenset({"FINAL", "FINAL_VAR", "print", "cite"})
_MARKER = re.compile(r"FINAL(?:_VAR)?\(")
_FAILED_LINE = re.compile(r'File "<cell \d+>", line (\d+), in <module>')


@dataclass(frozen=True)
class ReusingLoop:
    """The REPL loop, with `cells` in place of the model's first turn."""

    cells: list[str]
    runs_code = True

    async def __call__(self, run: Run) -> str:
        progress = await pose_question(run)
        if self.cells:
            blocks = (f"```repl\n{cell}\n```" for cell in self.cells)
            await take_given_turn(run, progress, "\n".join([_OPENING, *blocks]))
        return await ReplLoop(progress)(run)


def reusable_cells(trace: Trace, name: str | None) -> list[str]:
    """Give the code that worked in all of a trace's questions, for an input that is called `name`."""
    steps, former = steps_by_run(trace.events), Header.of(trace).input_name
    rewriter = _Rewriter((f"input/{former}", f"input/{name}") if former and name else None)
    cells = [list(_working_statements(step)) for run in trace.questions for step in steps.get(run.id, [])]
    cells = [[_as_call(statement) for statement in cell] for cell in cells]
    stale = set(_written_down([statement for cell in cells for statement in cell]))
    kept = ([rewriter.visit(statement) for statement in cell if statement not in stale] for cell in cells)
    return ["\n".join(ast.unparse(ast.fix_missing_locations(each)) for each in cell) for cell in kept if cell]


def _working_statements(step: Step) -> Iterator[ast.stmt]:
    """Yield a cell's statements. Of one that raised, later cells may need those before the failure, such as imports."""
    try:
        statements = ast.parse(step.code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    if step.success or step.outcome.failure is FailureKind.WRONG_TYPE:
        yield from statements
    elif step.outcome.failure is FailureKind.EXCEPTION and (lines := _FAILED_LINE.findall(step.stderr)):
        yield from (statement for statement in statements if (statement.end_lineno or 0) < int(lines[-1]))


def _as_call(statement: ast.stmt) -> ast.stmt:
    """Spell an answer that goes through the `answer` dict, or through a variable's name, as `FINAL(value)`."""
    match statement:
        case ast.Assign([ast.Subscript(ast.Name("answer"), ast.Constant("content"))], value):
            return _final(value)
        case ast.Assign([ast.Name("answer")], ast.Dict(keys, values)):
            entries = {
                key.value: value for key, value in zip(keys, values, strict=True) if isinstance(key, ast.Constant)
            }
            return _final(entries["content"]) if entries.keys() >= {"content", "ready"} else statement
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("answer"), "update"), [], keywords)):
            return next((_final(each.value) for each in keywords if each.arg == "content"), statement)
        case ast.Expr(ast.Call(ast.Name("FINAL_VAR"), [ast.Constant(str(name))])) if name.isidentifier():
            return _final(ast.Name(name, ast.Load()))
    return statement


def _final(value: ast.expr) -> ast.stmt:
    return ast.Expr(ast.Call(ast.Name("FINAL", ast.Load()), [value], []))


def _written_down(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements that only report literals, and the assignments of literals that serve nothing else."""
    literals: dict[str, ast.stmt] = {}  # The assignment of each name that still holds its literal, and is unused.
    reported: dict[str, ast.stmt] = {}
    for statement in statements:
        names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        match statement:
            case ast.Assign([ast.Name(name)], value) if names == {name} and _is_literal(value):
                literals[name] = statement
                continue
            case ast.Expr(ast.Call(ast.Name(called))) if called in _REPORTERS and names - _REPORTERS <= literals.keys():
                reported |= {name: literals[name] for name in names - _REPORTERS}
                yield statement
                continue
        for name in names:
            literals.pop(name, None)
            reported.pop(name, None)
    yield from reported.values()


def _is_literal(value: ast.expr) -> bool:
    """An empty list or dict is none, since a function may be about to fill it."""
    nodes = list(ast.walk(value))
    return any(isinstance(node, ast.Constant) for node in nodes) and not any(isinstance(n, ast.Name) for n in nodes)


class _Rewriter(ast.NodeTransformer):
    """A rewriter that makes code print what it would submit, and open the new input's file in place of the old."""

    def __init__(self, renamed: tuple[str, str] | None) -> None:
        self._renamed = renamed

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Assign | ast.Expr) and _sets_ready(node):
            return ast.Pass()
        node = self.generic_visit(_as_call(node) if isinstance(node, ast.stmt) else node)
        match node:
            case ast.Call(ast.Name("FINAL"), [value]):
                kept = ast.NamedExpr(ast.Name("new_result", ast.Store()), value)
                return ast.Call(ast.Name("print", ast.Load()), [ast.Constant("new_result ="), kept], [])
            case ast.Call(ast.Name("FINAL" | "FINAL_VAR") as called):
                called.id = "print"
            case ast.Constant(str(text)):
                node.value = _MARKER.sub("result(", text.replace(*self._renamed) if self._renamed else text)
        return node


def _sets_ready(statement: ast.stmt) -> bool:
    nodes = list(ast.walk(statement))
    words = {getattr(node, field, None) for node in nodes for field in ("id", "arg")}
    words |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    return {"answer", "ready"} <= words
