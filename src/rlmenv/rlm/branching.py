"""Branch a run before one of its turns, so that several runs go on from one REPL and one history."""

import asyncio
import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace

from rlmenv.concurrency import Limiter
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.errors import SandboxError
from rlmenv.rlm.loop import Progress, ReplLoop, pose_question, take_turn
from rlmenv.rlm.run import RLMRunResult, Run, play_on
from rlmenv.rlm.scope import Scope

MakeSubcalls = Callable[[Scope], SubcallHandler]


class Branching:
    """The REPL loop, which starts further branches before the turn `turn` and goes on as the first. It serves one run.

    `split` is given the run's scope at that moment, and returns a scope for each further branch.

    Attributes:
        branches: The further branches. There are none if the run ended before that turn, and fewer if a fork failed.
    """

    runs_code = True

    def __init__(self, turn: int, split: Callable[[Scope], list[Scope]], make_subcalls: MakeSubcalls) -> None:
        self.branches: list[asyncio.Task[RLMRunResult]] = []
        self._turn, self._split, self._make_subcalls = turn, split, make_subcalls

    async def __call__(self, run: Run) -> str:
        episode, progress = run.episode, await pose_question(run)
        while progress.turns_left and episode.stop_reason is None and run.turns + 1 < self._turn:
            await take_turn(run, progress)
        if episode.stop_reason is None:
            # A cell can leave its sandbox unable to fork, as by filling its disk, and that must not void its reward.
            with contextlib.suppress(SandboxError):
                for scope in self._split(run.scope):
                    await self._start_branch(run, progress, scope)
        return await ReplLoop(progress)(run)

    async def _start_branch(self, run: Run, progress: Progress, scope: Scope) -> None:
        scope = replace(scope, caller=replace(scope.caller, in_flight=Limiter(scope.caller.in_flight.limit)))
        episode = await run.episode.fork(self._make_subcalls(scope), scope.outages, scope.usage_at, scope.citations)
        episode.episode_id = scope.id
        loop = ReplLoop(replace(progress, briefing=copy.copy(progress.briefing)))
        self.branches.append(asyncio.create_task(play_on(Run(scope, episode, run.history.branch(), run.turns), loop)))
        self.branches[-1].add_done_callback(lambda _: episode.repl.close())
