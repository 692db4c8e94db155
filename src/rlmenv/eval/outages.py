"""Tell the failures of the infrastructure from those of the model."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from dataclasses import replace

from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.errors import ConfigError, ModelAccessError
from rlmenv.rlm.conversation import Setup
from rlmenv.rlm.outages import Outages, is_outage
from rlmenv.rlm.scope import Scope
from rlmenv.rubrics import Score, ScoreStatus
from rlmenv.rubrics.score import ScoreError
from rlmenv.trace.events import CallFinished, CallStarted, Event
from rlmenv.trace.writer import TraceWriteError
from rlmenv.types import Usage

PERMANENT = (ModelAccessError, ConfigError, TraceWriteError)
"""No other episode would fare better, so these stop the evaluation."""


class Attempt:
    """An event sink that meters one try at an episode, and ends it when any call in its tree meets an outage.

    A cell only sees such a call as an error string. Left to go on, the model would guess, and be marked wrong.
    """

    def __init__(self, setup: Setup) -> None:
        self.usage = Usage()
        self._our_models = {model.label for model in (setup.model, setup.sub_model) if model}
        self._calls_to_others: set[str] = set()
        self._outage: Exception | None = None
        self._deadline = asyncio.timeout(None)
        self._in_tree = Outages()  # It also has those that are no model's, such as a child's sandbox failing.

    def attached_to(self, setup: Setup) -> Setup:
        def make_subcalls(scope: Scope) -> SubcallHandler:
            self._in_tree = scope.outages
            return setup.make_subcalls(scope)

        return replace(setup, sinks=(*setup.sinks, self), make_subcalls=make_subcalls)

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        try:
            async with self._deadline:
                yield
        except TimeoutError:
            if self._outage is None:
                raise
        if (outage := self._outage or self._in_tree.first) is not None:
            raise outage

    def __call__(self, event: Event) -> None:
        if isinstance(event, CallStarted) and event.model not in self._our_models:
            self._calls_to_others.add(event.id)
        elif isinstance(event, CallFinished):
            self.usage += event.usage
            # A failed call is reported while its error is being raised.
            if event.error and isinstance(error := sys.exception(), Exception):
                self._judge(error, event)

    def _judge(self, error: Exception, call: CallFinished) -> None:
        if self._outage is None and is_outage(error, chose_model=call.id in self._calls_to_others):
            self._outage = error
            if "." in (call.parent or ""):  # The root's own call raises unaided.
                self._deadline.reschedule(0)


def require_scored(score: Score | None) -> None:
    """Raise if a component, such as a judge that could not be reached, gave only its fallback."""
    for name, part in [(score.name, score), *score.walk()] if score else ():
        if part.status is ScoreStatus.FAILED:
            raise ScoreError(f"The rubric's component {name} failed: {part.reason}")
