"""This module waits out a model's rate limit: its calls pause together, and then fewer are sent at once."""

import asyncio
import logging
import time

from rlmenv.concurrency import Limiter
from rlmenv.llm.base import Reply, set_billed

MOST_PAUSES = 9
"""So many pauses in a row, each twice the last up to half a minute, outlast two of a limit's minutes."""

MOST_REFUSALS = 20
"""One call gives up after so many. If it is too large ever to pass, it would otherwise hold back all the others."""

_UNBOUNDED = 2**30
_FORGOTTEN_AFTER_S = 60.0

_log = logging.getLogger(__name__)


class Throttle:
    """A throttle admits one model's calls (`async with`). It holds none back until the server refuses one.

    Each pause halves the calls in flight, and each round of successes adds one. A quiet minute lifts the bound.

    Attributes:
        pauses: How many there have been since a call last succeeded.
    """

    def __init__(self) -> None:
        self.pauses = 0
        self._slots = Limiter(_UNBOUNDED)
        self._allowed = float(_UNBOUNDED)
        self._resume_at = 0.0
        self._refused_at = 0.0

    async def __aenter__(self) -> None:
        try:
            await self._admit()
        except asyncio.CancelledError as error:
            set_billed(error, Reply("", 0, 0))  # No server has taken this call.
            raise

    async def _admit(self) -> None:
        while True:
            while (wait_s := self._resume_at - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            await self._slots.__aenter__()
            if self._resume_at <= time.monotonic():
                return
            await self._slots.__aexit__()  # Another pause began while this call was queued.

    async def __aexit__(self, *_: object) -> None:
        await self._slots.__aexit__()

    def note_success(self) -> None:
        """Take account of a call that the server answered."""
        self.pauses = 0
        if self._allowed < _UNBOUNDED:
            self._allow(_UNBOUNDED if self._is_forgotten() else self._allowed + 1 / self._allowed)

    def note_refusal(self, model: str, sent_at: float, wait_s: float) -> bool:
        """Take account of a call that the limit refused, and say whether it is worth sending again.

        Once the pauses have run out, calls fail at once, until one succeeds or a minute passes with no refusal.
        """
        now = time.monotonic()
        if self._is_forgotten():
            self.pauses = 0
        self._refused_at = now
        if sent_at < self._resume_at:  # It was in flight when the latest pause began, and says nothing new.
            return True
        if self.pauses >= MOST_PAUSES:
            return False
        self.pauses += 1
        self._resume_at = now + wait_s
        self._allow(max(1.0, min(self._allowed, self._slots.in_use) / 2))
        _log.warning(
            "%s is at its rate limit. Waiting %.1f s, then sending %d at a time.", model, wait_s, self._allowed
        )
        return True

    def _is_forgotten(self) -> bool:
        return time.monotonic() - max(self._refused_at, self._resume_at) > _FORGOTTEN_AFTER_S

    def _allow(self, calls: float) -> None:
        self._allowed = calls
        self._slots.resize(int(calls))

    def __reduce__(self) -> tuple[type["Throttle"], tuple[()]]:
        return Throttle, ()  # Its times mean nothing on another machine.
