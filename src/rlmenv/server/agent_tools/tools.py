"""This module defines the agents' tools as plain data and text, so that listing them needs no SDK."""

import contextlib
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmenv.episode.guest.image_headers import read_header
from rlmenv.episode.guest.repl import Repl
from rlmenv.episode.outputs import Changes
from rlmenv.errors import RLMEnvError, describe
from rlmenv.inputs.notices import reason_lines, show_name
from rlmenv.rlm.large_input import HOW_TO_STREAM, is_too_large_to_split
from rlmenv.rlm.surroundings import describe_inputs, describe_readable
from rlmenv.server.agent_tools.repls import AgentRepl, CellReply
from rlmenv.server.repl_pool import ReplPool
from rlmenv.text import counted, excerpt, one_line
from rlmenv.types import StopReason

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_ONE_CELL = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "Python source, of one or many lines."}},
    "required": ["code"],
    "additionalProperties": False,
}
_ONE_QUESTION = {
    "type": "object",
    "properties": {"question": {"type": "string", "pattern": r"\S", "description": "It must stand on its own."}},
    "required": ["question"],
    "additionalProperties": False,
}
_ASK_DESCRIPTION = (
    "Have another model answer a whole question about `context`. It explores the data with code in a REPL of its own, "
    "so it sees neither your variables nor earlier questions. You get its answer and the passages that it cited. "
    "This may take minutes."
)
_READ_ONLY = {"readOnlyHint": True, "openWorldHint": False}
_MOST_IMAGES = 8
_LISTED_FILES = 20
_LISTED_PASSAGES = 20


@dataclass(frozen=True)
class ToolReply:
    """A reply is the text that an agent reads, whether MCP marks it as an error, and images with their media types."""

    text: str
    failed: bool = False
    images: tuple[tuple[str, bytes], ...] = ()


def instructions(pool: ReplPool) -> str:
    """Write what the server tells an agent when it connects."""
    or_ask = " Or hand a whole question to ask." if pool.models else ""
    return (
        f"This server holds data for you to query with Python. {_summary(pool)}{_left_out_counts(pool)} "
        f"Call describe_context first, then search and compute with run_python, and print only what you need.{or_ask}"
    )


def list_tools(pool: ReplPool) -> list[dict[str, Any]]:
    """List the tools in the form of MCP's `tools/list`."""
    ask = {"name": "ask", "description": _ASK_DESCRIPTION, "inputSchema": _ONE_QUESTION}
    return [
        {"name": "run_python", "description": _run_python_description(pool), "inputSchema": _ONE_CELL},
        {
            "name": "describe_context",
            "description": "Show the type and size of `context`, its files, what was left out, and how it starts.",
            "inputSchema": _NO_ARGUMENTS,
            "annotations": _READ_ONLY,
        },
        {
            "name": "list_variables",
            "description": "List the variables that your cells have made, each with a short description.",
            "inputSchema": _NO_ARGUMENTS,
            "annotations": _READ_ONLY,
        },
        *([ask] if pool.models else []),
    ]


async def call_tool(repl: AgentRepl, name: str, arguments: dict[str, Any]) -> ToolReply:
    """Run a tool, whose `arguments` have been checked against its schema."""
    try:
        match name:
            case "run_python":
                return await _run_python(repl, arguments["code"])
            case "ask" if repl.pool.models:
                return await _ask(repl, arguments["question"])
            case "describe_context":
                return ToolReply(_describe_context(repl.pool))
            case "list_variables":
                lines = [f"{key}: {value}" for key, value in repl.variables.items() if key not in ("context", "answer")]
                return ToolReply("\n".join(lines) or "There are no variables yet, other than `context`.")
    except RLMEnvError as error:
        return ToolReply(describe(error), failed=True)
    names = ", ".join(tool["name"] for tool in list_tools(repl.pool))
    return ToolReply(f"No tool is called {one_line(name)!r}. The tools are {names}.", failed=True)


async def _ask(repl: AgentRepl, question: str) -> ToolReply:
    result = await repl.ask(question)
    has_answer = result.final_answer is not None
    answer = result.final_answer if result.final_answer is not None else f"There is no answer. {result.error}"
    notes = ["The model ran out of turns, so this is its best guess."] * (result.stop_reason is StopReason.FORCED)
    notes += [f"A sub-call failed, so this may be incomplete: {result.outage}"] * (has_answer and bool(result.outage))
    notes += [f"Cited ({each.place}): {one_line(each.quote, 300)}" for each in result.evidence[:_LISTED_PASSAGES]]
    notes += _saved_lines(result.files) + reason_lines("Not delivered", result.undelivered)
    answer = excerpt(answer, repl.pool.options.run.episode.sandbox.max_output_length)
    return ToolReply("\n\n".join([answer, "\n".join(notes)]) if notes else answer, not has_answer)


async def _run_python(repl: AgentRepl, code: str) -> ToolReply:
    reply = await repl.run(code)
    result, submission = reply.result, reply.submission
    images = _images_in(reply.changes)
    parts = [result.stdout, result.stderr, *_file_lines(repl.pool, reply, list(images))]
    if submission is not None:
        answer = excerpt(submission.text, repl.pool.options.run.episode.sandbox.max_output_length)
        parts.append(f"Nothing is submitted here, and the REPL stays open. Give your user the answer: {answer}")
    text = "\n".join(part.removesuffix("\n") for part in parts if part)
    return ToolReply(text or "(no output)", not result.success, tuple(images.values()))


def _images_in(changes: Changes) -> dict[str, tuple[str, bytes]]:
    images: dict[str, tuple[str, bytes]] = {}
    for name, content in changes.items():
        with contextlib.suppress(ValueError):  # It is no image, or more than a model takes.
            if isinstance(content, bytes) and len(images) < _MOST_IMAGES:
                images[name] = read_header(content)[0], content
    return images


def _file_lines(pool: ReplPool, reply: CellReply, shown: list[str]) -> list[str]:
    lines = [f"Shown below: {', '.join(map(show_name, shown))}"] if shown else []
    lines += _saved_lines(reply.files)
    if pool.workspace.delivery is not None:
        return lines + reason_lines("Not delivered", reply.undelivered)
    kept = {name: "this server returns only images; print the rest" for name in reply.changes if name not in shown}
    return lines + reason_lines("Not delivered", kept)


def _saved_lines(files: list[Path]) -> list[str]:
    lines = [f"Saved: {show_name(str(path))}" for path in files[:_LISTED_FILES]]
    return lines + [f"...and {len(files) - _LISTED_FILES:,} more."] * (len(files) > _LISTED_FILES)


def _left_out_counts(pool: ReplPool) -> str:
    inputs = pool.workspace.inputs
    counts = (
        f" Not in it: {len(inputs.only_files):,} files that are only on disk, and {len(inputs.left_out):,} left out."
    )
    return counts if inputs.only_files or inputs.left_out else ""


def _summary(pool: ReplPool) -> str:
    shape = pool.shape
    if shape.part_count is not None:
        return (
            f"`context` is a dict from path to text: {counted(shape.part_count, 'file')}, "
            f"{shape.length:,} characters in all."
        )
    if shape.length:
        return f"`context` is a str of {shape.length:,} characters."
    why = "its file is not text" if pool.workspace.inputs.files else "this server was given no files"
    return f"`context` is an empty str, because {why}."


def _describe_context(pool: ReplPool) -> str:
    shape = pool.shape
    lines = [_summary(pool), *(f"{path!r}: {length:,} characters" for path, length in shape.parts)]
    if unlisted := (shape.part_count or 0) - len(shape.parts):
        lines.append(f"...and {unlisted:,} more. list(context) has every path.")
    lines += [*describe_inputs(pool.workspace), *describe_readable(pool.options.run)]
    if shape.preview:
        lines += ["It starts:", shape.preview]
    return "\n".join(lines)


def _run_python_description(pool: ReplPool) -> str:
    episode = pool.options.run.episode
    search = inspect.signature(Repl.find_passages).parameters
    lines = [
        f"Run a cell in your own sandboxed Python REPL. {_summary(pool)}",
        "Variables, functions and imports last from call to call, also after an error. You get what the cell prints, "
        f"and the value of its last expression, up to {episode.sandbox.max_output_length:,} characters. "
        f"A cell may run for {episode.sandbox.step_timeout_s:g} s.",
        f"find_passages(query, top_k={search['top_k'].default}, size={search['size'].default}) "
        "gives the passages of `context` that best match some words, and cite(quote) gives a quotation's place.",
        "An image that you save under `output/` comes back as an image."
        + (" Every file there is saved for the user." if pool.workspace.delivery else ""),
    ]
    if is_too_large_to_split(pool.shape.length, episode.sandbox):
        lines.append(HOW_TO_STREAM)
    if pool.subcalls.is_configured:
        lines.append("llm_query(prompt) and llm_query_batched(prompts) ask a model about text that you pass it.")
    return "\n".join([*lines, *(tool.description for tool in episode.tools)])
