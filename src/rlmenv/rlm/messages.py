"""The messages that show a context, a task or a cell's output. The public ones also serve a user's own loop."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlmenv.context import ContextShape
from rlmenv.text import excerpt, one_line
from rlmenv.types import Message, REPLObservation

_LISTED_LENGTHS = 30
_TASK_EXCERPT = 2000


@dataclass
class QueryMetadata:
    """The size of a context: the lengths of its parts, their sum, and its Python type."""

    context_lengths: list[int]
    context_total_length: int
    context_type: str = "str"


def build_rlm_system_prompt(system_prompt: str, query_metadata: QueryMetadata) -> list[Message]:
    """Build the opening of a conversation: one system message, which ends with the context's size."""
    lengths = query_metadata.context_lengths
    size = f"`context` is a {query_metadata.context_type} of {query_metadata.context_total_length} characters"
    if len(lengths) > 1:
        listed = ", ".join(map(str, lengths[:_LISTED_LENGTHS])) + (", ..." if len(lengths) > _LISTED_LENGTHS else "")
        size += f", in {len(lengths)} parts with lengths {listed}"
    return [{"role": "system", "content": f"{system_prompt}\n\n{size}."}]


def build_user_prompt(root_prompt: str | None = None, iteration: int = 0) -> Message:
    """Build the user message that asks for turn `iteration`, counted from 0."""
    task = f"Task: {root_prompt}\n\n" if root_prompt else ""
    step = "Start by looking at `context`." if iteration == 0 else "Go on, or call FINAL(value) if you have the answer."
    return {"role": "user", "content": task + step}


def format_observations(observations: Sequence[REPLObservation], code_blocks: Sequence[str] | None = None) -> str:
    """Format what a turn's cells printed, for the model. Given `code_blocks`, each output is shown under its code."""
    parts = []
    for number, observation in enumerate(observations, 1):
        result = observation.result
        output = "\n".join(filter(None, (result.stdout.rstrip(), result.stderr.rstrip() or result.exception)))
        title = "Output" if len(observations) == 1 else f"Output of block {number}"
        code = f"```repl\n{code_blocks[number - 1]}\n```\n" if code_blocks and number <= len(code_blocks) else ""
        parts.append(f"{code}{title}:\n{output or '(nothing was printed)'}")
    return "\n\n".join(parts)


def describe_context(shape: ContextShape, listed: int = 5) -> str:
    """Describe the context's type and size, and its first `listed` keys, as trained models were taught to expect."""
    if shape.part_count is None:
        return f"`context` is a {shape.type_name} of {shape.length:,} characters."
    size = f"`context` is a {shape.type_name} of {shape.part_count:,} entries, {shape.length:,} characters in all."
    if shape.type_name != "dict" or not shape.parts:
        return size
    keys = ", ".join(f"{one_line(repr(key), 100)} ({length:,})" for key, length in shape.parts[:listed])
    return f"{size} Keys, with their lengths: {keys}{', ...' if shape.part_count > listed else '.'}"


def task_held_in_context(prompt: str) -> str:
    """Write the task of a child that was given no context of its own."""
    omitted = ", which has the part omitted here" if len(prompt) > _TASK_EXCERPT else ""
    return f"{excerpt(prompt, _TASK_EXCERPT)}\n\n(This whole request is also your `context` variable{omitted}.)"
