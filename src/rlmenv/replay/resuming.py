"""Resume a run: the ordinary loop plays it from its first turn, and wrappers answer what the trace has paid for.

A run with a new trace has the same wrappers round an empty recording, so that its trace holds what a resume needs.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rlmenv.episode.citations import Citations
from rlmenv.episode.host import LiveHost
from rlmenv.episode.repl import ReplHandle
from rlmenv.episode.subcalls import Subcall, ToolCall
from rlmenv.errors import SubcallError
from rlmenv.llm.base import Reply
from rlmenv.replay.recording import Recording, as_reply, turn_of_notes
from rlmenv.replay.replaying import Replayer
from rlmenv.replay.steps import turns_of
from rlmenv.rlm.calls import ModelCall, ModelCaller
from rlmenv.rlm.history import History
from rlmenv.rlm.scope import Scope
from rlmenv.trace.events import CellFinished, Event, Purpose, SubcallsAnswered, ToolCalled, lineage
from rlmenv.trace.reader import Trace


def with_recording(scope: Scope, recording: Recording) -> Scope:
    """Wrap a root's scope so that it pays for nothing in `recording`. Its budget counts what that cost."""
    below = f"{scope.id}."
    if cache := scope.caller.cache:
        cache.skip(key for id, key in recording.requested.items() if id.startswith(below) and recording.is_settled(id))
    for call in recording.calls:
        if call.id.startswith(below):
            scope.ledger.charge(call.usage, lineage(call.id))
    scope.children.started.update(run for run in recording.runs if run.startswith(below))
    if outage := recording.backend_outage(scope.id):
        scope.outages.note(outage)

    def emit(event: Event) -> None:
        if isinstance(event, CellFinished):
            recording.require_rebuilt(event.id, event.failure, event.exception)
            event = replace(event, dropped=recording.unused(event.id))
        scope.emit(event)

    return replace(
        scope,
        caller=_ResumingCaller(**vars(scope.caller), recording=recording),
        wrap_host=partial(_ResumingHost, recording, scope),
        emit=emit,
        known_usage=recording.usage_at,  # The ledger already holds what the later turns cost.
        played_turns=recording.played_turns,  # An earlier release took guesses that this one would hold back.
        # A backend numbers its calls in any order, so none of them may be taken for a recorded call.
        backend_calls=itertools.count(recording.last_number(f"{scope.id}.b") + 1),
    )


async def restore_questions(trace: Trace, before: str, repl: ReplHandle, citations: Citations) -> History:
    """Put the variables of the questions `before` this one back in `repl`, and give their messages."""
    earlier = [question for question in trace.questions if question.id != before]
    replayer, history = Replayer(trace.events if earlier else [], citations), History()
    for question in earlier:
        await replayer.run(question, repl)
        for call, reply in turns_of(question.id, trace.events):
            history.visible = history.visible[: call.kept_messages] + call.new_messages
            history.kept_messages = history.kept_tokens = 0
            if not history.transcript:
                history.transcript, history.preamble_length = history.visible[:-1], len(history.visible) - 1
            elif history.transcript[-1].get("role") == "user":
                history.transcript.pop()
            history.transcript += history.visible[-1:]
            if reply is not None:
                history.add_reply(as_reply(reply))
    return history


@dataclass(frozen=True, kw_only=True)
class _ResumingCaller(ModelCaller):
    """The wrapper round the model call. It gives the recorded reply where there is one.

    `rebuilt` has the runs whose last turn came from the recording.
    """

    recording: Recording
    rebuilt: set[str] = field(default_factory=set)

    async def call(self, call: ModelCall) -> Reply:
        if call.purpose is Purpose.SUMMARY:
            turn = turn_of_notes(call.id)
            if turn in self.recording.notes or self.recording.reply(turn):
                return Reply(self.recording.notes.get(turn, ""), 0, 0)
        if reply := self._recorded_reply(call):
            self.estimates.learn(call.model, reply)
            if call.purpose is Purpose.TURN:
                self.rebuilt.add(call.parent)
            return reply
        if (reasoning := self.recording.last_reasoning.pop(call.model.label, None)) is not None:
            self.reader_of(call.model).recall(reasoning)
        reply = await super().call(call)
        if call.purpose is Purpose.TURN:
            self.rebuilt.discard(call.parent)
        return reply

    def leaves_room(self, turn: ModelCall) -> bool:
        """Before a recorded turn, the history is compacted exactly if it was then."""
        if self._recorded_reply(turn) is None:
            return super().leaves_room(turn)
        return turn.id not in self.recording.compactions

    def _recorded_reply(self, call: ModelCall) -> Reply | None:
        if call.purpose is Purpose.TURN:
            # A turn that was a forced guess and is not forced now belongs to a run that has been given more turns.
            guess = [] if call.forced else self.recording.set_aside_guess(call.id)
            for event in (*guess, *self.recording.set_aside_blanks(call.id)):
                self.emit(event)
        if (paid := self.recording.reply(call.id)) is None:
            return None
        if call.purpose is Purpose.TURN and self.recording.ends_blank_series(call.id):
            return replace(as_reply(paid), truncated=False, reasoning="")
        return as_reply(paid)

    def report_start(self, call: ModelCall) -> None:
        # Rebuilt messages may differ from the recorded ones, so the trace gets this turn's whole prompt.
        is_rebuilt = call.purpose is Purpose.TURN and call.parent in self.rebuilt
        super().report_start(replace(call, kept_messages=0) if is_rebuilt else call)


@dataclass(frozen=True)
class _ResumingHost:
    """The wrapper round a cell's sub-calls and tool calls. It passes on only those that have no settled outcome."""

    recording: Recording
    root: Scope
    live: LiveHost

    async def answer(self, calls: Sequence[Subcall], *, batched: bool) -> list[Any]:
        recording, cell = self.recording, self.live.cell
        calls = [recording.identify(call) for call in calls]
        settled = {call.id: recording.outcome(call) for call in calls if recording.is_settled(call.id)}
        for outage in filter(None, map(recording.outage_in, settled)):
            self.root.outages.note(outage)
        for ending in filter(None, map(recording.endings.get, settled)):  # These children do not run again.
            if self.root.citations is not None:
                self.root.citations.add(ending.evidence)
            if self.root.workspace is not None and self.root.workspace.delivery is not None:
                self.root.workspace.delivery.recall(ending.files)

        unsettled = [call for call in calls if call.id not in settled]
        answers = await self.live.answer(unsettled, batched=batched)
        fresh = {call.id: answer for call, answer in zip(unsettled, answers, strict=True)}
        if values := {call: answer for call, answer in fresh.items() if not isinstance(answer, SubcallError)}:
            for event in recording.set_aside_answer(cell, values):
                self.live.emit(event)
            self.live.emit(SubcallsAnswered(id=cell, parent=None, values=values))
        results = settled | fresh
        return [results[call.id] for call in calls]

    async def call_tool(self, call: ToolCall, timeout_s: float) -> ToolCalled | None:
        if recorded := self.recording.tool_result(call):
            return recorded
        return await self.live.call_tool(replace(call, id=self.recording.new_id(f"{call.parent}.f")), timeout_s)
