"""The RLM's loop: ask the model, run its code, show it the output, and go on until it answers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from rlmenv.concurrency import in_thread
from rlmenv.episode.episode import Task
from rlmenv.episode.guest.repl import HELPER_NAMES
from rlmenv.episode.repl import ReplHandle
from rlmenv.errors import AccountLimitError, BudgetExceededError, ContextWindowError, ModelError
from rlmenv.llm.base import Reply
from rlmenv.llm.reasoning import is_blank, why_blank
from rlmenv.rlm.briefing import Briefing, Situation, Turn, briefing_for
from rlmenv.rlm.calls import ModelCall
from rlmenv.rlm.compaction import compact
from rlmenv.rlm.replies import actions_in, assigned_names, last_answer_in
from rlmenv.rlm.run import RLMRunResult, Run, play
from rlmenv.rlm.scope import Scope
from rlmenv.rlm.subcalls import SubcallDispatcher
from rlmenv.trace.events import SECOND_ATTEMPT, Purpose

MOST_BLANK_TURNS = 3  # Each may cost a reply of the greatest length.

_AFFORDED_BYTES = 2000  # The budget always keeps room to show the root this much of its last output.
_LONG_TEXT_CHARACTERS = 20_000

T = TypeVar("T")


@dataclass
class Progress:
    """What the loop carries from one turn to the next.

    Attributes:
        question: The question in full, for a compaction to repeat.
        assigned: The names that the model's cells have assigned to.
        blank_turns: How many turns in a row have had no reply.
    """

    briefing: Briefing
    question: str
    turns_left: int
    assigned: frozenset[str] = frozenset()
    blank_turns: int = 0


@dataclass(frozen=True)
class ReplLoop:
    """The strategy of an RLM, in which the model explores its context with code. It goes on from any `progress`."""

    progress: Progress | None = None
    runs_code = True

    async def __call__(self, run: Run) -> str:
        episode, progress = run.episode, self.progress or await pose_question(run)
        while progress.turns_left and episode.stop_reason is None:
            await take_turn(run, progress)
        if episode.stop_reason is not None:
            return _no_answer(run)

        # The last feedback has demanded the model's best guess.
        turn = _next_turn(run)
        reply = await _ask_model(run, progress, turn, forced=True)
        if guess := await _read(last_answer_in, reply, _variables(run, progress)):
            await episode.step(guess, cell_id=f"{turn}.c1", turn=run.turns, forced=True)
        return _no_answer(run) + (f" The model wrote no last reply. {why_blank(reply)}" if is_blank(reply) else "")


async def take_turn(run: Run, progress: Progress) -> None:
    """Ask the model and run its cells. Unless one of them ends the episode, show it what they printed."""
    turn = _next_turn(run)
    await _act(run, progress, turn, await _ask_model(run, progress, turn))


async def take_given_turn(run: Run, progress: Progress, text: str) -> None:
    """Take a turn as if the model had replied with `text`. It is reported as a call that used nothing."""
    scope, turn, reply = run.scope, _next_turn(run), Reply(text, 0, 0)
    scope.caller.report_free(run.history.as_call(scope, turn, Purpose.TURN), text)
    run.history.add_reply(reply)
    _keep_for_next_turn(run, turn)
    await _act(run, progress, turn, reply)


async def _act(run: Run, progress: Progress, turn: str, reply: Reply) -> None:
    episode, briefing, max_cells = run.episode, progress.briefing, run.scope.options.max_cells
    run.turns += 1
    progress.blank_turns = progress.blank_turns + 1 if is_blank(reply) else 0
    if progress.blank_turns == MOST_BLANK_TURNS:
        raise ModelError(f"{run.scope.model.label} wrote no reply in {MOST_BLANK_TURNS} turns. {why_blank(reply)}")

    observations = []
    actions = await _read(actions_in, reply, _variables(run, progress))
    is_guess = briefing.holds_back(actions, progress.turns_left) and turn not in run.scope.played_turns
    for number, action in enumerate([] if is_guess else actions[: max_cells - episode.steps], 1):
        progress.assigned |= assigned_names(action.code)
        observations.append(await episode.step(action, cell_id=f"{turn}.c{number}", turn=run.turns))
        if episode.stop_reason is not None:
            return

    progress.turns_left = progress.turns_left - 1 if episode.steps < max_cells else 0
    outcome = Turn(reply, actions, observations, is_guess, progress.turns_left, _left(run, briefing))
    run.history.add_user(briefing.feedback(outcome))


async def run_child(scope: Scope, task: Task) -> RLMRunResult:
    """Play a child's task with the same loop, in a REPL of its own and with no rubric."""
    repl = await ReplHandle.open(task.context, scope.options.episode, scope.seed, scope.workspace)
    try:
        return await play(
            scope, repl, task, ReplLoop(), model_subcalls(scope), timeout_s=scope.options.per_child_timeout_s
        )
    finally:
        repl.close()


def model_subcalls(scope: Scope) -> SubcallDispatcher:
    """Give the handler that answers a run's sub-calls with its sub-model and with children."""
    return SubcallDispatcher(scope, run_child, needs_sub_model=True)


async def pose_question(run: Run) -> Progress:
    """Add the question to the history, ready for the first turn."""
    scope, history = run.scope, run.history
    for model in (scope.model, scope.sub_model):
        await model.client.prepare()
        scope.caller.require_price(model)
    is_first, shape = not history.transcript, run.episode.repl.shape
    situation = Situation(
        run.episode.task,
        shape,
        scope.options,
        scope.may_recurse,
        scope.sub_model.window,
        not is_first,
        scope.workspace,
        scope.parent is not None,
    )
    briefing = briefing_for(situation, scope.model)  # It depends on the model's size, which is known only now.
    write = partial(briefing.question, _left(run, briefing), first=True)
    question = await in_thread(write) if shape.length > _LONG_TEXT_CHARACTERS else write()
    if is_first:
        history.begin(briefing.preamble())
    history.add_user(question if is_first else write(first=False))
    return Progress(briefing, question, scope.options.max_iterations)


def _left(run: Run, briefing: Briefing) -> list[str]:
    return briefing.situation.left(run.scope.ledger, len(run.scope.children.started))


async def _ask_model(run: Run, progress: Progress, turn: str, *, forced: bool = False) -> Reply:
    """Get the reply for one turn. A history that does not fit the window or the budget is shortened first."""
    scope, history, caller = run.scope, run.history, run.scope.caller

    def request(id: str = turn) -> ModelCall:
        return replace(history.as_call(scope, id, Purpose.TURN), stop=progress.briefing.stop, forced=forced)

    if not caller.leaves_room(request()):
        await compact(run, progress.question, turn)
    try:
        reply = await caller.call(request())
    except (ContextWindowError, AccountLimitError):  # The bound was unknown, or our count was low.
        if not await compact(run, progress.question, turn + SECOND_ATTEMPT):
            raise
        reply = await caller.call(request(turn + SECOND_ATTEMPT))
    except BudgetExceededError:
        if not (run.turns and history.shorten_last(_AFFORDED_BYTES)):
            raise
        reply = await caller.call(request())
    history.add_reply(reply)
    _keep_for_next_turn(run, turn)
    return reply


def _keep_for_next_turn(run: Run, turn: str) -> None:
    if run.scope.parent is None:
        call = run.history.as_call(run.scope, turn, Purpose.TURN)
        feedback = {"role": "user", "content": "x" * _AFFORDED_BYTES}
        run.scope.caller.keep_for_root(replace(call, messages=[*call.messages, feedback]))


async def _read(parse: Callable[[str, set[str]], T], reply: Reply, variables: set[str]) -> T:
    """Parse a reply. A long one is parsed on a thread, so that it does not hold up other runs."""
    if len(reply.text) > _LONG_TEXT_CHARACTERS:
        return await in_thread(parse, reply.text, variables)
    return parse(reply.text, variables)


def _next_turn(run: Run) -> str:
    return f"{run.scope.id}.t{run.turns + 1}"


def _variables(run: Run, progress: Progress) -> set[str]:
    """The model's variables, with those that a failed cell never set: naming one is an error, not an answer."""
    return {*progress.assigned, *run.episode.repl.names}.difference(HELPER_NAMES)


def _no_answer(run: Run) -> str:
    return f"max_iterations reached: no answer in {run.turns} turns."
