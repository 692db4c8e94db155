"""Rebuild the tree of a run from its flat events."""

from collections.abc import Iterable, Iterator

from rlmenv.trace import events as ev
from rlmenv.trace.ids import SET_ASIDE
from rlmenv.viewer import steps
from rlmenv.viewer.nodes import Node


def build_tree(events: Iterable[ev.Event]) -> list[Node]:
    """The roots, with times in seconds from the first event, and usage summed at every level."""
    builder = _Builder()
    for event in events:
        builder.take(event)
    builder.stop_clock()
    for node, _ in reversed(list(depth_first(builder.roots))):
        node.own_end = max(node.own_end, node.start)
        node.end = max([node.own_end, *(child.end for child in node.children)])
        node.usage = sum((child.usage for child in node.children), node.own_usage)
        if node.kind == "cell":
            node.children.sort(key=lambda child: _number(child.id))  # As the batch had them, not as they started.
    return builder.roots


def depth_first(roots: list[Node]) -> Iterator[tuple[Node, int | None]]:
    """Each node with its parent's position in this order."""
    pending: list[tuple[Node, int | None]] = [(root, None) for root in reversed(roots)]
    position = 0
    while pending:
        node, parent = pending.pop()
        yield node, parent
        pending += [(child, position) for child in reversed(node.children)]
        position += 1


def _number(id: str) -> tuple[int, str]:
    """Sorts `s2` before `s10`, and a retry after the call that it repeats."""
    first_attempt = steps.ATTEMPT.sub("", id)
    return len(first_attempt), first_attempt


class _Builder:
    def __init__(self) -> None:
        self.roots: list[Node] = []
        self._nodes: dict[str, Node] = {}
        self._unfinished: list[Node] = []
        self._origin: float | None = None
        self._now = 0.0

    def take(self, event: ev.Event) -> None:
        now = self._time_of(event)
        node = self._nodes.get(event.id)
        match event:
            case ev.RunStarted():
                self._add(steps.run(event, now), event.parent)
            case ev.CallStarted():
                self._add(steps.call(event, now), event.parent)
            case ev.CellStarted():
                self._add(steps.cell(event, now), event.parent)
            case ev.ToolCalled():
                self._add(steps.tool(event, now), event.parent)
            case ev.RunFinished() if node:
                steps.finish_run(node, event, now)
            case ev.CallFinished():  # Its cost must show even if the start is missing.
                node = node or self._add(steps.bare_call(event.id, event.purpose, now - event.duration_s), event.parent)
                steps.finish_call(node, event, now)
            case ev.CellFinished() if node:
                steps.finish_cell(node, event, now)
            case ev.StepFinished() if owner := node or self._nodes.get(event.parent or ""):
                steps.finish_step(owner, event)
            case ev.SubcallFailed():
                (node or self._add(steps.unseen_subcall(event.id, now), event.parent)).fail(event.error)
            case ev.SubcallsAnswered():
                for call in (call for call in event.values if call not in self._nodes):
                    self._add(steps.unseen_subcall(call, now, event.values[call]), event.id)
            case ev.HistoryCompacted():
                sizes = f"from {event.tokens_before:,} to {event.tokens_after:,} tokens"
                self._add(steps.notice(f"{event.turn or event.id}.compacted", "Compacted", sizes, now), event.id)
            case ev.Resumed():
                changes = ", ".join(f"{name}={value}" for name, value in event.settings.items())
                self._add(steps.notice(f"{event.id}.resumed", "Resumed", changes, now), event.id)

    def stop_clock(self) -> None:
        """Whatever is still running has lasted at least until now."""
        self._unfinished = [node for node in self._unfinished if node.status == "unfinished"]
        for node in self._unfinished:
            node.own_end = self._now

    def _time_of(self, event: ev.Event) -> float:
        """Leaves out the pause before a resume or a new question, which may be days long."""
        is_resume = isinstance(event, ev.Resumed)
        if self._origin is None or is_resume or _is_question(event):
            self.stop_clock()
            self._unfinished = [node for node in self._unfinished if is_resume and SET_ASIDE not in node.id]
            self._origin = event.time - self._now
        now = max(0.0, event.time - self._origin)
        self._now = max(self._now, now)
        return now

    def _add(self, node: Node, parent: str | None) -> Node:
        while parent and parent not in self._nodes:
            parent = parent.rpartition(".")[0]
        (self._nodes[parent].children if parent else self.roots).append(node)
        self._nodes[node.id] = node
        if SET_ASIDE not in node.id:  # Cells and failures name the first attempt, and belong to the last.
            self._nodes[steps.ATTEMPT.sub("", node.id)] = node
        self._unfinished.append(node)
        return node


def _is_question(event: ev.Event) -> bool:
    return isinstance(event, ev.RunStarted) and event.parent is None
