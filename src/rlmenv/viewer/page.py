"""The viewer's page: its static files and a trace's steps, written as one file that loads nothing else."""

import base64
import contextlib
import hashlib
import os
import re
import stat
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from rlmenv.errors import InputError
from rlmenv.run_folder import replace_file
from rlmenv.text import counted, dollars, excerpt
from rlmenv.trace.excerpts import KEPT_AT_EACH_END
from rlmenv.trace.reader import Trace, as_trace
from rlmenv.types import Usage
from rlmenv.viewer.advice import NOT_REBUILT, how_to_get_prompts
from rlmenv.viewer.tree import Gap, Node, build_tree, depth_first

_STATIC = Path(__file__).with_name("static")
# One module, in this order.
_SCRIPTS = ("shared/dom.js", "text.js", "state.js", "tree.js", "timeline.js", "matches.js", "detail.js", "controls.js")
_STYLES = ("shared/theme.css", "viewer.css")
_GENERATOR_TAG = b'<meta name="generator" content="rlmenv view">'
# An address that starts with a plain name has no scheme and no host, whatever follows that name.
_RELATIVE_ADDRESS = re.compile(r"[^\x00-\x20:/\\?#]+([/?#]|\Z)")

_MOST_CHARACTERS = 20_000_000
_MOST_CHARACTERS_WITH_PROMPTS = 100_000_000  # Well below the longest string that Chromium can hold.
_SHORTEST_EXCERPT = 200
_HEADING_LENGTH = 1000

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_STATIC), autoescape=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False, "ensure_ascii": False}


def write_view(
    trace_path: str | os.PathLike[str] | Trace,
    out: str | os.PathLike[str] | None = None,
    *,
    prompts: Mapping[str, str] | None = None,
    report: str | None = None,
) -> Path:
    """Write a trace as one HTML file, and return its path. The run need not have finished, and no code is run.

    Args:
        trace_path: A file written by `trace=` or `--trace`, or what `read_trace` gave for it.
        out: The file to write, or a folder for it. By default it is the trace's path, with the suffix `.html`.
        prompts: What `replay_prompts` gave for this trace. Without it, a long prompt shows only its head and tail.
        report: An address relative to the page, such as `../report.html#tasks`, to link as "Back to the report".

    Raises:
        InputError: The trace cannot be read, the page cannot be written, or `report` is not a relative address.
    """
    if report is not None and not _RELATIVE_ADDRESS.match(report):
        raise InputError(f"report={report!r} is not a relative address. Give one such as '../my%20report.html'.")
    trace = as_trace(trace_path)
    source, data = trace.path, _page_data(trace, prompts)
    try:
        html = _TEMPLATES.get_template("page.html").render(_assets(), data=data, report=report)
    except ValueError:
        raise InputError(f"The trace {source} is damaged: a time, a cost or a score is not a finite number.") from None
    page = html.encode(errors="backslashreplace")  # A lone surrogate has no UTF-8, and becomes its escape in JSON.
    target = _target(source, out)
    try:
        if target.exists() and not target.is_file():  # Such as /dev/stdout, which must not be replaced.
            target.write_bytes(page)
        else:  # The page quotes the trace, so it is as private as the trace.
            replace_file(target.resolve(), [page], stat.S_IMODE(source.stat().st_mode) & 0o666 | 0o600)
    except OSError as error:
        raise InputError(f"{target} cannot be written ({error.strerror}). Choose another place with --out.") from None
    return target


def _target(source: Path, out: str | os.PathLike[str] | None) -> Path:
    target = source.parent if out is None else Path(out).expanduser()
    if os.path.isdir(target) or os.fspath(out or "").endswith(os.sep):
        target /= source.with_suffix(".html").name
        if os.path.exists(target) and not _is_view(target):
            raise InputError(f"{target} exists, and is not an earlier view. Name a file with --out.")
    if os.path.exists(target) and target.samefile(source):
        raise InputError(f"The page would overwrite the trace {source}. Name another file with --out.")
    return target


def _is_view(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return _GENERATOR_TAG in file.read(1024)
    return False


@cache
def _assets() -> dict[str, str]:
    """The script and the style, with the hashes by which the page's security policy allows them and nothing else."""
    script = "\n".join((_STATIC / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    style = "\n".join((_STATIC / name).read_text(encoding="utf-8") for name in _STYLES)
    return {"script": script, "script_hash": _sha256(script), "style": style, "style_hash": _sha256(style)}


def _sha256(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _page_data(trace: Trace, prompts: Mapping[str, str] | None) -> dict[str, Any]:
    """The trace as the JSON data that the page's script reads."""
    roots = build_tree(trace.events, prompts)
    ordered = list(depth_first(roots))
    texts = [text for node, _ in ordered for text in node.texts]
    room = _MOST_CHARACTERS_WITH_PROMPTS if prompts else _MOST_CHARACTERS
    longest = _longest_that_fits([len(text.text) for text in texts], room)
    for text in texts:
        if len(text.text) > longest:
            text.text, text.gap = excerpt(text.text, longest), text.gap or "too_long"

    counts, was_replayed = Counter(text.gap for text in texts), prompts is not None
    # The advice loads an evaluation's tasks, and a report writes many pages that do not need it.
    remedy = how_to_get_prompts(trace) if counts["shortened"] and not was_replayed else NOT_REBUILT
    gaps = _explain_gaps(counts, remedy, longest, was_replayed=was_replayed)
    notices = list(gaps.values())
    if trace.cut_off:
        notices.insert(0, "This trace is shown up to its last whole event. Its run is still going, or was cut off.")
    last = next((root for root in reversed(roots) if root.kind == "run"), None)
    return {
        "name": trace.path.name,
        "last_question": last and {"task": last.task[:_HEADING_LENGTH], "stop_reason": last.stop_reason},
        "notices": notices,
        "gaps": gaps,
        "usage": _usage_data(sum((root.usage for root in roots), Usage())),
        "nodes": [_node_data(node, parent) for node, parent in ordered],
    }


def _explain_gaps(counts: Counter[Gap | None], remedy: str, longest: int, *, was_replayed: bool) -> dict[Gap, str]:
    """For each reason why this page leaves text out, a notice that says how much, and how to get it."""
    kept_in = "in the trace, or in what replay_prompts() returns" if was_replayed else "in the trace"
    explanations: dict[Gap, tuple[str, str]] = {
        "shortened": (
            "long prompt",
            f"The trace keeps {KEPT_AT_EACH_END:,} characters of each end, and search skips the rest. {remedy}",
        ),
        "too_long": (
            "long text",
            f"To stay small, this page has {longest // 2:,} characters of each end. "
            f"Search skips the rest, which is {kept_in}.",
        ),
        "no_context": ("child run", "The release that wrote this trace did not record a child's context."),
        "no_prompt": ("sub-call", "A trace does not record a prompt that a backend or a callback answered."),
    }
    return {
        gap: f"Text is left out of {counted(count, noun)}. {why}"
        for gap, (noun, why) in explanations.items()
        if (count := counts[gap])
    }


def _longest_that_fits(lengths: list[int], room: int) -> int:
    """The length to which the longest texts must be cut, so that all of them together fit in `room`."""
    for left, length in zip(range(len(lengths), 0, -1), sorted(lengths), strict=True):
        if length * left > room:
            return max(room // left, _SHORTEST_EXCERPT)
        room -= length
    return max(lengths, default=0)


def _node_data(node: Node, parent: int | None) -> dict[str, Any]:
    return {
        "id": node.id,
        "parent": parent,
        "kind": node.kind,
        "label": node.label,
        "preview": node.preview,
        "model": node.model,
        "status": node.status,
        "start": round(node.start, 6),
        "own_end": round(node.own_end, 6),
        "end": round(node.end, 6),
        "own_usage": _usage_data(node.own_usage),
        "usage": _usage_data(node.usage),
        "facts": node.facts,
        "score": node.score,
        "texts": [
            {"title": text.title, "text": text.text, "tone": text.tone, "folded": text.folded, "gap": text.gap}
            for text in node.texts
        ],
    }


def _usage_data(usage: Usage) -> dict[str, Any]:
    return {
        "calls": usage.calls,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cost_usd": usage.cost_usd,
        "cost": dollars(usage.cost_usd),
    }
