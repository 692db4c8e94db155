"""A trace as the JSON that the page's script reads."""

from typing import Any

from rlmenv.text import excerpt
from rlmenv.trace.reader import Trace
from rlmenv.types import Usage
from rlmenv.viewer.nodes import Node
from rlmenv.viewer.tree import build_tree, depth_first

MAX_TEXT_CHARACTERS = 20_000_000
_SHORTEST_EXCERPT = 200


def page_data(trace: Trace, name: str) -> dict[str, Any]:
    roots = build_tree(trace.events)
    ordered = list(depth_first(roots))
    lengths = [len(text.text) for node, _ in ordered for text in node.texts]
    longest = _longest_that_fits(lengths, MAX_TEXT_CHARACTERS)

    notices = []
    if trace.cut_off:
        notices.append("This trace is shown up to its last whole event. Its run is still going, or was cut off.")
    if shortened := sum(length > longest for length in lengths):
        notices.append(
            f"To keep this page small, {shortened:,} long texts show only their first and last {longest // 2:,} "
            "characters. Search skips the rest, which is in the trace."
        )
    return {
        "name": name,
        "notices": notices,
        "usage": _usage(sum((root.usage for root in roots), Usage())),
        "nodes": [_node(node, parent, longest) for node, parent in ordered],
    }


def _longest_that_fits(lengths: list[int], room: int) -> int:
    """The length to which the longest texts must be cut, so that all of them together fit in `room`."""
    for left, length in zip(range(len(lengths), 0, -1), sorted(lengths), strict=True):
        if length * left > room:
            return max(room // left, _SHORTEST_EXCERPT)
        room -= length
    return max(lengths, default=0)


def _node(node: Node, parent: int | None, longest: int) -> dict[str, Any]:
    return {
        "id": node.id,
        "parent": parent,
        "kind": node.kind,
        "label": node.label,
        "preview": node.preview,
        "status": node.status,
        "start": round(node.start, 6),
        "own_end": round(node.own_end, 6),
        "end": round(node.end, 6),
        "own_usage": _usage(node.own_usage),
        "usage": _usage(node.usage),
        "facts": node.facts,
        "score": node.score,
        "texts": [
            {"title": text.title, "text": excerpt(text.text, longest), "tone": text.tone, "folded": text.folded}
            for text in node.texts
        ],
    }


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "calls": usage.calls,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cost_usd": usage.cost_usd,
    }
