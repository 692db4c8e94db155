"""The only model loop. Recursion is this loop again, in a child scope."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rlmenv.episode.cells import Cells
from rlmenv.episode.episode import Episode
from rlmenv.episode.guest.repl import HELPER_NAMES
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.episode.task import Task
from rlmenv.errors import BudgetExceededError, ContextWindowError, describe
from rlmenv.llm.base import Reply
from rlmenv.rlm import messages
from rlmenv.rlm.briefing import Briefing, briefing_for
from rlmenv.rlm.calls import Call, call_model, claim_for, require_price
from rlmenv.rlm.compaction import compact, is_due
from rlmenv.rlm.history import History
from rlmenv.rlm.replies import actions_in, assigned_names, has_open_block, last_answer_in
from rlmenv.rlm.result import RLMRunResult
from rlmenv.rlm.scope import Scope
from rlmenv.rlm.subcalls import Subcalls
from rlmenv.rubrics import Rubric
from rlmenv.trace.events import Purpose, RunFinished, RunStarted
from rlmenv.trace.ids import SECOND_ATTEMPT
from rlmenv.types import REPLObservation, StopReason

_AFFORDED_BYTES = 2000  # The budget always keeps room to show the root this much of its last output.


@dataclass
class Workspace:
    """What outlasts one question: the REPL and the conversation."""

    cells: Cells
    history: History = field(default_factory=History)

    @classmethod
    async def open(cls, context: Any, scope: Scope) -> "Workspace":
        return cls(await Cells.open(context, scope.options.episode, scope.seed))


async def run_child(scope: Scope, task: Task) -> RLMRunResult:
    """Run `task` in a REPL of its own, unscored."""
    workspace = await Workspace.open(task.context, scope)
    try:
        return await Run(scope, workspace, task).finish(scope.options.per_child_timeout_s)
    finally:
        workspace.cells.close()


def engine_subcalls(scope: Scope) -> SubcallHandler:
    """What answers a run's sub-calls, unless its runner has a backend of its own."""
    return Subcalls(scope, run_child, strict=True)


class Run:
    """One question, from its first turn to its answer."""

    def __init__(
        self,
        scope: Scope,
        workspace: Workspace,
        task: Task,
        rubric: Rubric | None = None,
        make_subcalls: Callable[[Scope], SubcallHandler] = engine_subcalls,
    ) -> None:
        self._scope = scope
        self._history = workspace.history
        self._episode = Episode(
            workspace.cells,
            task,
            max_steps=scope.options.max_cells + 1,  # The forced turn has a step of its own.
            subcalls=make_subcalls(scope),
            rubric=rubric,
            emit=scope.emit,
            episode_id=scope.id,
            recall=scope.recall,
        )
        self._briefing = Briefing(scope, self._episode)  # Until the model is loaded and its size is known.
        self._assigned: set[str] = set()
        self._turns = 0
        self._question = ""

    async def finish(self, timeout_s: float | None = None) -> RLMRunResult:
        """A limit gives a result. A failure of the model, the sandbox or the rubric raises."""
        scope, task, shape, started = self._scope, self._episode.task, self._episode.cells.shape, time.monotonic()
        scope.emit(
            RunStarted(
                id=scope.id,
                parent=scope.parent,
                depth=scope.depth,
                model=scope.model.label,
                task_prompt=task.prompt or "",
                context_type=shape.type_name,
                context_length=shape.length,
                seed=scope.seed,
                expected_answer=task.expected_answer,
                output_schema=task.answer_type.json_schema if task.answer_type else None,
            )
        )
        try:
            async with asyncio.timeout(timeout_s) as deadline:
                problem = await self._play_within_limits()
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, TimeoutError) and deadline.expired():
                whose = "run" if scope.parent is None else "child"
                return self._report(started, StopReason.TIMEOUT, f"{whose} timeout after {timeout_s:g} s")
            if isinstance(error, asyncio.CancelledError):
                self._report(started, StopReason.CANCELLED, "The run was cancelled.")
            else:
                self._report(started, StopReason.ERROR, describe(error))
            raise
        return self._report(started, self._episode.stop_reason or StopReason.ERROR, problem)

    async def _play_within_limits(self) -> str | None:
        """Play until the episode ends. Returns why there is no answer, if there is none."""
        try:
            await self._play()
            reason, problem = StopReason.MAX_ITERATIONS, f"max_iterations reached: no answer in {self._turns} turns."
        except BudgetExceededError as error:
            reason, problem = StopReason.BUDGET, describe(error)
        except ContextWindowError as error:
            if self._episode.stop_reason is not None:
                raise  # It is a judge's window, not the run's.
            reason, problem = StopReason.CONTEXT_WINDOW, describe(error)
        if self._episode.stop_reason is None:
            await self._episode.give_up(reason)
        return None if self._episode.answer else problem

    async def _play(self) -> None:
        episode, options = self._episode, self._scope.options
        await self._open_question()
        turns_left = options.max_iterations
        while turns_left:
            turn = f"{self._scope.id}.t{self._turns + 1}"
            if guess := self._scope.recall.set_aside_forced(turn):
                self._scope.emit(guess)
            reply = await self._take_turn(turn)
            self._turns += 1
            observations = []
            actions = actions_in(reply.text, self._variables())[: options.max_cells - episode.steps]
            for number, action in enumerate(actions, 1):
                self._assigned |= assigned_names(action.code)
                observations.append(await episode.step(action, cell_id=f"{turn}.c{number}"))
                if episode.stop_reason is not None:
                    return
            turns_left = turns_left - 1 if episode.steps < options.max_cells else 0
            self._history.say(self._briefing.feedback(_outcome(reply, observations), turns_left))

        turn = f"{self._scope.id}.t{self._turns + 1}"
        if last := last_answer_in((await self._take_turn(turn)).text, self._variables()):
            await episode.step(last, cell_id=f"{turn}.c1", forced=True)

    async def _open_question(self) -> None:
        for model in (self._scope.model, self._scope.sub_model):
            await model.client.prepare()
            require_price(self._scope, model)
        self._briefing = briefing_for(self._scope, self._episode)
        first = not self._history.transcript
        if first:
            self._history.begin(self._briefing.preamble())
        self._question = self._briefing.question(first=True)
        self._history.say(self._briefing.question(first=first))

    async def _take_turn(self, turn: str) -> Reply:
        scope, history = self._scope, self._history
        for blank in scope.recall.set_aside_blanks(turn):
            scope.emit(blank)
        if is_due(scope, history, turn):
            await compact(scope, history, self._episode.cells, self._question, turn)
        try:
            reply = await call_model(scope, self._call(turn))
        except ContextWindowError:
            # The window was unknown, or our count was low.
            if not await compact(scope, history, self._episode.cells, self._question, turn, again=True):
                raise
            reply = await call_model(scope, self._call(turn + SECOND_ATTEMPT))
        except BudgetExceededError:
            if not (self._turns and history.shorten_last(_AFFORDED_BYTES)):
                raise
            reply = await call_model(scope, self._call(turn))
        history.hear(reply)
        if scope.parent is None:
            next_turn = self._call(turn, {"role": "user", "content": "x" * _AFFORDED_BYTES})
            scope.ledger.keep_for_root(claim_for(scope, next_turn))
        return reply

    def _call(self, turn: str, *extra: dict[str, str]) -> Call:
        scope, history = self._scope, self._history
        prompt, kept = [*history.visible, *extra], (history.kept_messages, history.kept_tokens)
        rebuilt = scope.recall.reply(f"{scope.id}.t{self._turns}") is not None
        return Call(turn, scope.id, Purpose.TURN, scope.model, prompt, *kept, self._briefing.stop, not rebuilt)

    def _variables(self) -> set[str]:
        """With those that a failed cell never set, so that naming one is an error rather than the answer."""
        return self._assigned.union(self._episode.cells.names).difference(HELPER_NAMES)

    def _report(self, started: float, reason: StopReason, problem: str | None) -> RLMRunResult:
        scope, episode = self._scope, self._episode
        ended = reason is episode.stop_reason
        answer, score = (episode.answer, episode.score) if ended else (None, None)
        result = RLMRunResult(
            final_answer=answer.text if answer else None,
            messages=[dict(message) for message in self._history.transcript],
            iterations=self._turns,
            depth=scope.depth,
            stop_reason=reason,
            usage=scope.account.usage,
            reward=score.value if score else None,
            output=answer and answer.value,
            score=score,
            error=problem,
        )
        scope.emit(
            RunFinished(
                id=scope.id,
                parent=scope.parent,
                depth=scope.depth,
                final_answer=result.final_answer,
                stop_reason=reason,
                iterations=result.iterations,
                usage=result.usage,
                duration_s=time.monotonic() - started,
                reward=result.reward,
                score=score.to_dict() if score else None,
                error=problem,
            )
        )
        return result


def _outcome(reply: Reply, observations: list[REPLObservation]) -> str:
    parts = [messages.format_observations(observations)] if observations else []
    if has_open_block(reply.text):
        parts.append(messages.BLOCK_LEFT_OPEN)
    elif not observations:
        parts.append(messages.REPLY_CUT_OFF if reply.truncated else messages.NOTHING_TO_RUN)
    return "\n\n".join(parts)
