"""This module turns traces into chat JSON Lines for supervised training, and reads such files."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmenv.errors import ConfigError, InputError
from rlmenv.llm.messages import ROLES
from rlmenv.rlm.history import assistant_message
from rlmenv.run_folder import replace_file
from rlmenv.trace.events import SET_ASIDE, CallFinished, CallStarted, Purpose, RunStarted, lineage
from rlmenv.trace.format import FORMAT
from rlmenv.trace.reader import Trace, read_trace
from rlmenv.types import Message

PathLike = str | os.PathLike[str]


@dataclass
class Exported:
    """These counts say what `export_traces` read and wrote.

    Attributes:
        traces: The traces that were read.
        kept: The traces that gave at least one conversation.
        unscored: The traces that had no reward.
        conversations: The lines that were written.
        children: The lines that came from child runs.
    """

    traces: int = 0
    kept: int = 0
    unscored: int = 0
    conversations: int = 0
    children: int = 0


def export_traces(
    sources: PathLike | Iterable[PathLike], out: PathLike, *, min_reward: float | None = 1.0, children: bool = True
) -> Exported:
    """Write the conversations of the traces, or folders of traces, whose reward is at least `min_reward`.

    `min_reward=None` keeps every run that gave an answer. A child run has no reward of its own: it is kept if it
    gave an answer and its parent is kept. `out` must be a new file, and is not made if there is nothing to write.
    """
    if min_reward is not None and not math.isfinite(min_reward):
        raise ConfigError(f"min_reward must be a finite number, not {min_reward!r}.")
    target, counts = Path(out).expanduser(), Exported()
    if os.path.lexists(target):
        raise ConfigError(f"{target} exists already. Name a new file.")
    paths = _trace_files([sources] if isinstance(sources, str | os.PathLike) else sources)

    def rows() -> Iterator[dict[str, Any]]:
        for trace in map(read_trace, paths):
            found = [row for row in _conversations_in(trace, min_reward) if children or not row["depth"]]
            counts.traces += 1
            counts.kept += bool(found)
            counts.unscored += all(_reward(trace, question) is None for question in trace.questions)
            counts.conversations += len(found)
            counts.children += sum(row["depth"] > 0 for row in found)
            yield from found

    write_chats(target, rows())
    return counts


def _conversations_in(trace: Trace, min_reward: float | None) -> Iterator[dict[str, Any]]:
    """Yield what each kept run's model saw and wrote. A compacted run gives a row for each stretch."""
    rewards: dict[str, float | None] = {}
    for question in trace.questions:
        reward = _reward(trace, question)
        if not _answered(trace, question.id) or (min_reward is not None and (reward is None or reward < min_reward)):
            break  # Later questions would repeat this one's turns.
        rewards[question.id] = reward
    runs = {event.id: event for event in trace.events if isinstance(event, RunStarted) and SET_ASIDE not in event.id}
    kept = {
        run.id: root
        for run in runs.values()
        if (root := run.id.partition(".")[0]) in rewards
        and all(_answered(trace, above) for above in (run.id, *lineage(run.id)) if above in runs)
    }
    for run_id, messages in _stretches(trace, kept):
        run = runs[run_id]
        facts = {"model": run.model, "reward": rewards[kept[run_id]], "depth": run.depth, "run": run_id}
        yield {"messages": messages, **facts, "trace": trace.path.name}


def _stretches(trace: Trace, roots: dict[str, str]) -> Iterator[tuple[str, list[Message]]]:
    asked: dict[str, CallStarted] = {}
    latest: dict[str, tuple[str, list[Message]]] = {}
    for event in trace.events:
        if not isinstance(event, CallStarted | CallFinished) or event.purpose is not Purpose.TURN:
            continue
        if (run := event.parent or "") not in roots or SET_ASIDE in event.id:
            continue
        if isinstance(event, CallStarted):
            asked[event.id] = event
        elif event.error is None and (call := asked.pop(event.id, None)):
            chat = "" if roots[run] == run else run  # The questions of a conversation share one history.
            _, before = latest.get(chat, ("", []))
            prompt = before[: call.kept_messages] + call.new_messages
            if prompt[: len(before)] != before:
                yield latest[chat]
            latest[chat] = (run, [*prompt, assistant_message(event.text)])
    yield from latest.values()


def _reward(trace: Trace, question: RunStarted) -> float | None:
    ending = trace.ending(question.id)
    return None if ending is None else ending.reward


def _answered(trace: Trace, run: str) -> bool:
    return (ending := trace.ending(run)) is not None and ending.final_answer is not None


def _trace_files(sources: Iterable[PathLike]) -> list[Path]:
    found: list[Path] = []
    for path in (Path(source).expanduser() for source in sources):
        inside = sorted(filter(_is_trace, path.rglob("*.jsonl"))) if path.is_dir() else [path]
        if not inside:
            raise InputError(f"The folder {path} has no traces. Record some with `rlmenv eval --out` or --trace.")
        found += inside
    return list({path.resolve(): path for path in found}.values())


def _is_trace(path: Path) -> bool:
    """A folder of results holds other JSON Lines files too."""
    try:
        with path.open("rb") as file:
            return json.dumps(FORMAT).encode() in file.readline(200)
    except OSError:
        return not path.is_dir()  # Reading it will say what is wrong.


def write_chats(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write the whole file or, if there are no rows or there is an error, none of it."""
    lines = (json.dumps(row).encode() + b"\n" for row in rows)
    try:
        if first := next(lines, None):
            replace_file(path, itertools.chain([first], lines))
    except OSError as error:
        raise ConfigError(f"{path} cannot be written ({error.strerror}). Choose another place.") from None


def read_chats(path: PathLike) -> list[list[Message]]:
    """Read the `messages` of each line. A line that is not a conversation raises `InputError`, with its number."""
    try:
        lines = Path(path).expanduser().read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    chats = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            chat = [{"role": turn["role"], "content": turn["content"]} for turn in json.loads(line)["messages"]]
        except (ValueError, TypeError, LookupError, RecursionError):
            chat = []
        is_sound = all(turn["role"] in ROLES and isinstance(turn["content"], str) for turn in chat)
        if not is_sound or not any(turn["role"] == "assistant" for turn in chat):
            raise InputError(
                f'Line {number} of {path} is not {{"messages": [{{"role": ..., "content": ...}}, ...]}} with an '
                "assistant's turn. Make such a file with `rlmenv export`."
            )
        chats.append(chat)
    if not chats:
        raise InputError(f"{path} has no conversations. Make some with `rlmenv export`.")
    return chats
