"""Read a model's reply: the code to run, or else the answer that it states."""

import ast
import builtins
import contextlib
import re
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import takewhile

from rlmenv.episode.guest.markers import Marker, find_markers
from rlmenv.llm.reasoning import later_thoughts, split_reasoning
from rlmenv.rlm.unrun_code import first_unrun_code
from rlmenv.rubrics.literals import parse_expression, read_python_literal
from rlmenv.types import REPLAction

_LONGEST_EXPRESSION = 5000
_REACH = 1000  # How much of its line is read before a marker or a fence, and after a fence's language.

_LANGUAGE = r"[ \t]*+(?i:repl|python3?|py|ipython)\b"
_OPENING_FENCE = re.compile(
    rf"(?<![`~])(`{{3,16}}+|~{{3,16}}+){_LANGUAGE}"
    rf"(?:[ \t]*+(?:\w++=[^\n`]{{0,{_REACH}}}+)?(?:\n|\Z)|[ \t]++(?=(?:[^\n`~]++|(?!\1)(?:`++|~++)|(?!))*+\1))"
)
# Strings and comments are matched whole, so that a fence inside one is passed over. No string opens after a
# backslash, which keeps a run of escaped quotes from being read once for each of them.
_STRING_OR_FENCE = re.compile(
    r"""#[^\n]*|\\['"\\]|\"\"\"(?:[^"\\]++|\\.|"(?!"")|(?!))*+\"\"\"|'''(?:[^'\\]++|\\.|'(?!'')|(?!))*+'''"""
    r"""|"(?:[^"\\\n]++|\\.|(?!))*+"|'(?:[^'\\\n]++|\\.|(?!))*+'|(?P<fence>`{3,}|~{3,})""",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"^[ \t]*+(?:for .*: *+)?(\w++) *+[-+*/|]?=(?!=)", re.MULTILINE)
_READY = re.compile(r"""\bready['"\]]*+ *+[=:] *+True""")
_WORDS = re.compile(r"[\w ]+|n/a")  # "not found" parses as Python too.
_DECORATION = " \t*_`>#-.!"
_ENDS_THE_LINE = re.compile(rf"[{re.escape(_DECORATION)}]*+$", re.MULTILINE)
_ANSWER_LEAD_IN = re.compile(r"\b(?:answer|result)(?: is)?[\s:*_`]*$", re.IGNORECASE)


@dataclass(frozen=True)
class Block:
    code: str
    start: int
    end: int
    closed: bool


def extract_code_blocks(text: str | None) -> list[str]:
    """Extract the closed `repl` and `python` blocks of a reply, in order. Thinking is left out."""
    return [block.code for block in _blocks(_clean(text or "")) if block.closed and block.code]


def has_open_block(text: str) -> bool:
    """Say whether the reply stops inside a block, which is then not run."""
    return any(not block.closed for block in _blocks(_clean(text)))


def has_unrun_code(text: str) -> bool:
    """Say whether the reply has code in a form that is never run, such as a tool call or a bare fence."""
    text = _clean(text)
    if _end_of_trust(text) < len(text):
        return True
    return not any(_blocks(text)) and (stated := _last_stated(text)) is not None and _rests_on_unrun_code(text, stated)


def actions_in(text: str, variables: Collection[str]) -> list[REPLAction]:
    """Give the actions in a reply. Prose gives the answer only in a reply with no code: it cannot know the output."""
    text = _clean(text)
    trusted = _end_of_trust(text)
    if blocks := [block for block in _blocks(text) if block.code or not block.closed]:
        to_run = takewhile(lambda block: block.start < trusted or not _may_answer(block), blocks)
        return [REPLAction(code=block.code) for block in to_run if block.closed]
    stated = _last_stated(text)
    if stated is None or stated.start > trusted or _rests_on_unrun_code(text, stated):
        return []
    return [_action_for(stated, variables)]


def last_answer_in(text: str, variables: Collection[str]) -> REPLAction | None:
    """Give the action for a forced reply: its last marker, wherever that stands, or else its code."""
    text = _clean(text)
    markers = [marker for marker in find_markers(text) if not _is_placeholder(text, marker)]
    blocks = [block for block in _blocks(text) if not markers or block.start <= markers[-1].start]
    if (markers[-1].start if markers else blocks[-1].start if blocks else 0) > _end_of_trust(text):
        return None
    if markers and (not blocks or blocks[-1].end <= markers[-1].start):
        return _forced_prose_answer(text, markers[-1], blocks, variables)
    if not blocks or not blocks[-1].closed:
        return None
    setup = [block.code for block in blocks[:-1] if not any(find_markers(block.code))]
    return REPLAction(code="\n".join([*setup, blocks[-1].code]))


def answer_text(action: REPLAction) -> str | None:
    """Give the answer that an action states, as it is spelt there, or `None` if it gives none."""
    if not action.code:
        return action.final_answer
    if (marker := next(find_markers(action.code), None)) is None:
        return None
    value = marker.value.strip().strip("'\"")
    assigned = re.search(rf"^{value} = (.*)", action.code, re.MULTILINE) if value.isidentifier() else None
    return assigned[1].strip().strip("'\"") if assigned else value


def assigned_names(code: str) -> set[str]:
    """The names that lines of `code` assign to. It need not compile."""
    return set(_ASSIGNMENT.findall(code))


def _forced_prose_answer(
    text: str, marker: Marker, blocks: list[Block], variables: Collection[str]
) -> REPLAction | None:
    """A marker after code may name what that code works out. A literal one there could only invent its output."""
    setup = [block.code for block in blocks if block.code and not _may_answer(block)]
    if not setup:
        return None if _rests_on_unrun_code(text, marker) else _action_for(marker, variables)
    action = _action_for(marker, assigned_names("\n".join(setup)).union(variables))
    return None if action.is_final else REPLAction(code="\n".join([*setup, action.code]))


def _clean(text: str) -> str:
    """Take out the thinking, with any that the model went back to between its blocks."""
    text = split_reasoning(text)[1].replace("\r\n", "\n")
    if not (thoughts := sorted(later_thoughts(text))):
        return text
    prose, kept, position = _prose(text), [], 0
    for start, end in thoughts:
        if start >= position and prose[start] == text[start]:
            kept.append(text[position:start])
            position = end
    return "".join([*kept, text[position:]])


def _prose(text: str) -> str:
    """`text` with its blocks blanked out, so that all else keeps its place."""
    parts, position = [], 0
    for block in _blocks(text):
        parts += [text[position : block.start], "\0" * (block.end - block.start)]
        position = block.end
    return "".join([*parts, text[position:]])


def _end_of_trust(text: str) -> int:
    """Where the first code stands that we do not run. An answer after it may rest on output that was made up."""
    start = first_unrun_code(_prose(text))
    return len(text) if start is None else start


def _may_answer(block: Block) -> bool:
    return bool(any(find_markers(block.code)) or _READY.search(block.code))


def _blocks(text: str) -> Iterator[Block]:
    position = 0
    while opening := _OPENING_FENCE.search(text, position):
        tokens = _STRING_OR_FENCE.finditer(text, opening.end())
        closing = next((token for token in tokens if (token["fence"] or "").startswith(opening[1])), None)
        if closing is None:
            yield Block(text[opening.end() :], opening.start(), len(text), closed=False)
            return
        # A model that forgets to close a block opens its next one with the same fence.
        position = closing.start() if _OPENING_FENCE.match(text, closing.start()) else closing.end()
        code = _dedent(text[opening.end() : closing.start()], _line_before(text, opening.start()))
        yield Block(code, opening.start(), position, closed=True)


def _line_before(text: str, position: int) -> str:
    return text[max(0, position - _REACH) : position].rpartition("\n")[2]


def _dedent(code: str, before_fence: str) -> str:
    code = code.strip("\n").rstrip()
    if code[:1] not in (" ", "\t"):
        return code
    if before_fence.isspace():
        code = "\n".join(line.removeprefix(before_fence) for line in code.split("\n"))
    return textwrap.dedent(code)


def _last_stated(text: str) -> Marker | None:
    return next((marker for marker in reversed([*find_markers(text)]) if _is_stated(text, marker)), None)


def _is_stated(text: str, marker: Marker) -> bool:
    """Whether the marker is given as the answer, rather than mentioned in a plan."""
    if not _ENDS_THE_LINE.match(text, marker.end) or marker.value.strip() in ("", "..."):
        return False
    before = _line_before(text, marker.start)
    return not before.strip(_DECORATION) or (bool(_ANSWER_LEAD_IN.search(before)) and not _is_plan(before))


def _is_plan(before: str) -> bool:
    sentence = re.split(r"[.!?]\s", before)[-1]
    return bool(re.search(r"(?i)\b(?:will|shall|once|after|when|then|later|if)\b|['\u2019]ll\b", sentence))


def _is_placeholder(text: str, marker: Marker) -> bool:
    """Whether the marker only shows the form, as in "I never called FINAL(answer)"."""
    return marker.value.strip() in ("", "...", "answer", "value", "the answer") and not _is_stated(text, marker)


def _rests_on_unrun_code(text: str, marker: Marker) -> bool:
    """Whether the marker names something that the reply assigns outside any block that we run."""
    assigned = assigned_names(text[: marker.start])
    return bool(assigned & _free_names(_parse(marker.value.strip().strip("'\"" if marker.names_variable else ""))))


def _action_for(marker: Marker, variables: Collection[str]) -> REPLAction:
    value = marker.value.strip()
    if marker.names_variable or (value in variables and value != "context"):
        return REPLAction(code=f"FINAL_VAR({value!r})")
    expression = _parse(value)
    if isinstance(expression, ast.Constant) and isinstance(expression.value, str):
        return REPLAction(is_final=True, final_answer=expression.value)
    names = _free_names(expression)
    unknown = names.difference(variables)
    if unknown != names and all(hasattr(builtins, name) for name in unknown) and not _WORDS.fullmatch(value):
        return REPLAction(code=f"FINAL({value})")
    return REPLAction(is_final=True, final_answer=value)


def _parse(value: str) -> ast.expr | None:
    """Parse a marker's value. A long one is read only as a literal: Python's parser would hold up other sessions."""
    if len(value) <= _LONGEST_EXPRESSION:
        return parse_expression(value)
    with contextlib.suppress(ValueError):
        if value.endswith(("'", '"')) and isinstance(text := read_python_literal(value), str):
            return ast.Constant(text)
    return None


def _free_names(expression: ast.expr | None) -> set[str]:
    nodes = list(ast.walk(expression)) if expression else []
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return {node.id for node in nodes if isinstance(node, ast.Name)} - bound
