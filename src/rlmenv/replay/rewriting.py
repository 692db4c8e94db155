"""Rewrite a run's code so that it can work on another input, and cannot give the old answer.

A model often reads a result, and then writes it into its next cell. So a statement is *live* if what it does can depend
on the input, and any other is kept only if live code may need it. What the code submitted is printed instead.
"""

import ast
import re
from collections.abc import Iterable
from typing import Any

_SOURCES = frozenset(
    {"context", "classify", "find_passages", "llm_batch", "llm_query", "llm_query_batched"}
    | {"rlm_query", "rlm_query_batched"}
)
_SHOWING = frozenset({"FINAL", "print", "cite"})
_WRITING = re.compile(r"write\w*|dump|to_\w+|save\w*|close")
_INPUT_PATH = re.compile(r"^input$|\binput/|^/.*\w")  # An absolute path is one that the user let code read.
_MARKER = re.compile(r"FINAL(?:_VAR)?\(")
_WITHHELD = "The old code wrote out its answer here, so that is withheld. Work it out anew."


def rewrite_for_reuse(cells: list[list[ast.stmt]], tools: Iterable[str], renamed: tuple[str, str] | None) -> list[str]:
    """Give the cells that are worth running again, as code. `renamed` is the old and the new name of the input file."""
    cells = [[_OneWayToAnswer().visit(statement) for statement in cell] for cell in cells]
    statements = [statement for cell in cells for statement in cell]
    live = _live_statements(statements, _SOURCES.union(tools))
    kept = _needed_by(live.keys(), statements)
    rewritten = (
        [_Printing(live.get(each, _SOURCES), renamed).visit(each) for each in cell if each in kept] for cell in cells
    )
    return ["\n".join(ast.unparse(ast.fix_missing_locations(each)) for each in cell) for cell in rewritten if cell]


def _live_statements(statements: list[ast.stmt], names: frozenset[str]) -> dict[ast.stmt, frozenset[str]]:
    """Give each live statement, with the names that can depend on the input once it has run."""
    live = {}
    for statement in statements:
        # What a function reads is not known until it is called.
        defines = any(isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda) for node in ast.walk(statement))
        if defines or _depends_on(statement, names):
            live[statement] = names = names | _changed_by(statement)
        elif isinstance(statement, ast.Assign):  # As in `total = count(rows)`, and a turn later `total = 42`.
            names -= _names(statement.targets) - _SOURCES
    return live


def _needed_by(live: Iterable[ast.stmt], statements: list[ast.stmt]) -> set[ast.stmt]:
    """Add the statements that set up what kept ones use, and those that only have an effect, such as `random.seed`."""
    kept = set(live)
    functions = (node for each in kept for node in ast.walk(each) if isinstance(node, ast.FunctionDef | ast.Lambda))
    always = set().union(*map(_read_by, functions))
    needed: set[str] = set()
    for statement in reversed(statements):
        is_used = not _changed_by(statement).isdisjoint(needed | always)
        if statement in kept or is_used or not (isinstance(statement, ast.Assign) or _reports(statement)):
            kept.add(statement)
            needed |= _read_by(statement)
    return kept


def _depends_on(code: ast.AST, names: frozenset[str]) -> bool:
    texts = (node.value for node in ast.walk(code) if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return not names.isdisjoint(_read_by(code)) or any(map(_INPUT_PATH.search, texts))


def _read_by(code: ast.AST) -> set[str]:
    read = {node.id for node in ast.walk(code) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    added_to = (node.target for node in ast.walk(code) if isinstance(node, ast.AugAssign))
    opened = (item.optional_vars for item in code.items) if isinstance(code, ast.With) else ()
    return (read | _names(added_to)) - _names(opened)


def _names(nodes: Iterable[ast.AST | None]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _changed_by(statement: ast.stmt) -> set[str]:
    """Give the names that a statement binds, stores into, or passes to a call that is made for its effect."""
    changed: set[str] = set()
    for node in ast.walk(statement):
        match node:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name):
                changed.add(name)
            case ast.Global(names):
                changed.update(names)
            case ast.Subscript(held, ctx=ast.Store()) | ast.Attribute(held, ctx=ast.Store()):
                changed |= _read_by(held)
            case ast.Expr(ast.Call(ast.Attribute(held, method), arguments)):
                changed |= _read_by(held) - {"open", "Path"}
                changed |= set() if _WRITING.fullmatch(method) else _names(arguments[:1])  # As `heapq.heappush` does.
            case ast.Expr(ast.Call(ast.Name(called), arguments)) if called not in _SHOWING:
                changed |= _names(arguments)
    return changed


def _reports(statement: ast.stmt) -> bool:
    """Say whether a statement shows something, or writes it to a file."""
    for node in ast.walk(statement):
        match node:
            case ast.Call(ast.Name(called)) if called in _SHOWING:
                return True
            case ast.Call(ast.Attribute(attr=method)) if _WRITING.fullmatch(method):
                return True
    return isinstance(statement, ast.Expr) and not isinstance(statement.value, ast.Call)  # It is echoed.


def _statement(code: str) -> ast.stmt:
    return ast.parse(code).body[0]


class _OneWayToAnswer(ast.NodeTransformer):
    """A rewriter that spells an answer by a variable's name, or through the `answer` dict, as `FINAL(value)`."""

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Call(ast.Name("FINAL_VAR"), [ast.Constant(str(name))]) if name.isidentifier():
                return ast.Call(ast.Name("FINAL", ast.Load()), [ast.Name(name, ast.Load())], [])
            case ast.Assign([ast.Subscript(ast.Name("answer"), ast.Constant("ready"))]):
                return _statement("FINAL(answer['content'])")
            case ast.Assign([ast.Name("answer")], ast.Dict(keys, values)) | ast.Expr(
                ast.Call(ast.Attribute(ast.Name("answer"), "update"), [ast.Dict(keys, values)])
            ):
                return self._if_ready(node, [getattr(key, "value", None) for key in keys], values)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("answer"), "update"), [], keywords)):
                return self._if_ready(node, [each.arg for each in keywords], [each.value for each in keywords])
        return self.generic_visit(node)

    def _if_ready(self, node: ast.AST, keys: Iterable[object], values: list[ast.expr]) -> ast.AST:
        entries = {key: ast.unparse(value) for key, value in zip(keys, values, strict=True)}
        content = entries.get("content", "answer['content']")
        return _statement(f"FINAL({content})") if entries.get("ready", "False") != "False" else node


class _Printing(ast.NodeTransformer):
    """A rewriter that prints what `FINAL` would submit, if that comes from the `live` names, and renames the file."""

    def __init__(self, live: frozenset[str], renamed: tuple[str, str] | None) -> None:
        self._live = live
        self._renamed = renamed

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Call(ast.Name("FINAL"), [value]):
                node = ast.parse(f"print({self._shown(value)})", mode="eval").body
            case ast.Name("FINAL" | "FINAL_VAR"):
                node.id = "print"
            case ast.Constant(str(text)):
                node.value = _MARKER.sub("result(", self._with_new_name(text))
        return self.generic_visit(node)

    def _shown(self, value: ast.expr) -> str:
        """Of a sentence, only the values are shown, since its words were chosen for the old result."""
        parts = [value]
        if isinstance(value, ast.JoinedStr):
            parts = [each.value for each in value.values if isinstance(each, ast.FormattedValue)]
        codes = [ast.unparse(part) for part in parts if _depends_on(part, self._live)]
        if not codes:
            return repr(_WITHHELD)
        if isinstance(value, ast.JoinedStr):
            return ", ".join(f"{code + ' ='!r}, ({code})" for code in codes)
        return f"'new_result =', (new_result := ({codes[0]}))"

    def _with_new_name(self, text: str) -> str:
        if self._renamed is None:
            return text
        old, new = self._renamed
        return re.sub(rf"(?<=\binput/){re.escape(old)}(?![\w.-])", lambda _: new, text)
