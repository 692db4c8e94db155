"""Rebuild the prompts that a trace has only in part, by running the cells that made them."""

import os
from collections.abc import Sequence
from typing import Any

from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.context import as_text
from rlmenv.episode.repl import EpisodeOptions
from rlmenv.episode.subcalls import Subcall
from rlmenv.replay.recorded_input import FROM_TRACE
from rlmenv.replay.replaying import Replayer, run_questions
from rlmenv.replay.steps import Step
from rlmenv.trace.credentials import Credentials
from rlmenv.trace.events import SET_ASIDE, without_attempt
from rlmenv.trace.excerpts import excerpts_in, shortened
from rlmenv.trace.reader import Trace, as_trace


def replay_prompts(
    trace: str | os.PathLike[str] | Trace, *, context: Any = FROM_TRACE, **options: Any
) -> dict[str, str]:
    """Give the whole of each sub-call's prompt and each child's context that `trace` has only in part, by id.

    It runs the trace's finished cells in a sandbox with no model, and takes the arguments of `replay_trace`. Each text
    has the hash that the trace recorded, and its credentials hidden. One is left out if it comes out differently this
    time, or if the run hid a credential in it that the environment does not have now.

    Raises:
        InputError: The trace or its input cannot be read, or the input has changed.
    """
    return run_blocking(replay_prompts_async(trace, context=context, **options))


async def replay_prompts_async(
    trace: str | os.PathLike[str] | Trace, *, context: Any = FROM_TRACE, **options: Any
) -> dict[str, str]:
    """Rebuild a trace's prompts as `replay_prompts` does, for async callers."""
    opened = await in_thread(as_trace, trace)
    if not (excerpts := excerpts_in(opened.events)):
        return {}
    collector = await run_questions(_Collector, opened, context, options)
    return await in_thread(_matching_texts, excerpts, collector.texts)


def _matching_texts(excerpts: dict[str, str], texts: dict[str, str]) -> dict[str, str]:
    """The texts that have their recorded excerpt. One does not if the run hid a credential that is unknown here."""
    clean, whole = Credentials().clean_text, {}
    for id, kept in excerpts.items():
        text = texts.get(without_attempt(id.partition(SET_ASIDE)[0]), "")
        if kept in (shortened(cleaned := clean(text)), shortened(text)):
            whole[id] = cleaned
    return whole


class _Collector(Replayer):
    """A replayer that keeps the text of each sub-call that has its recorded hash, by id."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.texts: dict[str, str] = {}

    async def follow(self, step: Step, calls: Sequence[Subcall], options: EpisodeOptions) -> None:
        for call in calls:
            if call.id in self.recording.runs:
                self.texts[call.id] = call.prompt if call.context is None else as_text(call.context)
            elif call.id in self.recording.requested:
                self.texts[call.id] = call.as_plain_prompt()
        await self.run_children(calls, options)

    def stops(self, run: str) -> bool:
        """A cell that prints something else, such as the time, does not spoil the later prompts."""
        return False
