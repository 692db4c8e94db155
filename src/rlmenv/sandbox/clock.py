"""This module times a step. Its clock stands still only while the step waits for the host and none of its code runs."""

import time
from collections.abc import Hashable

from rlmenv.sandbox.worker_handle import WorkerHandle

MIN_WAIT_S = 0.01
"""A call answered sooner counts as running time, so that a loop of such calls still meets the limit."""
_READINGS = 20
"""How often the clock is read in the span of its limit. A step may overrun by the time between two readings."""


class StepClock:
    """The time that a step has left.

    A call that is open does not show that the step is waiting, since another thread or a subprocess may be computing.
    So each reading charges the greater of the time with no call open and the time for which code was busy.
    """

    def __init__(self, worker: WorkerHandle, limit_s: float) -> None:
        self._worker = worker
        self._left_s = limit_s
        self._interval_s = max(limit_s / _READINGS, MIN_WAIT_S)
        self._open_calls: dict[Hashable, float] = {}  # When each began, oldest first.
        self._read_at = self._waited_until = time.monotonic()
        self._processor_s = worker.processor_time()
        self._waited_s = 0.0  # Since the last reading.
        self._checking_s = self._checking_since = 0.0
        self._saw_traffic = False  # Whether a call began or ended since the last reading.

    def begin_checking(self) -> None:
        """Count this thread's processor time as the step's own, until `begin_wait`.

        Checking a call is work that the cell orders, and a loop of calls that are slow to refuse must meet the limit.
        """
        self._checking_since = time.thread_time()

    def begin_wait(self, call: Hashable) -> None:
        self._checking_s += time.thread_time() - self._checking_since
        self._open_calls[call], self._saw_traffic = time.monotonic(), True

    def end_wait(self, call: Hashable) -> None:
        self._note_wait(self._open_calls[call])
        del self._open_calls[call]
        self._saw_traffic = True

    def read(self) -> float:
        """Charge the time since the last reading, and return the seconds that are left."""
        if self._open_calls:
            self._note_wait(next(iter(self._open_calls.values())))
        now, processor_s = time.monotonic(), self._worker.processor_time() + self._checking_s
        charge_s = elapsed_s = now - self._read_at
        if self._waited_s:
            busy_s = min(elapsed_s, max(processor_s - self._processor_s, self._sampled_busy_s()))
            charge_s = max(elapsed_s - self._waited_s, busy_s)
        self._left_s -= charge_s
        self._read_at, self._processor_s, self._waited_s, self._saw_traffic = now, processor_s, 0.0, False
        return self._left_s

    def until_next_reading(self) -> float:
        return self._interval_s if self._open_calls else max(min(self._interval_s, self._left_s), MIN_WAIT_S)

    def _note_wait(self, began: float) -> None:
        """Count the time since the oldest open call began as waiting, and no moment twice."""
        if (now := time.monotonic()) - began >= MIN_WAIT_S:
            self._waited_s += now - max(next(iter(self._open_calls.values())), self._waited_until)
            self._waited_until = now

    def _sampled_busy_s(self) -> float:
        """The worker's processor time misses its subprocesses, and its wait for a core on a crowded machine.

        So code that is running now is taken to have run since the last reading. The worker is left out just after a
        call began or ended, when it may only be passing that message.
        """
        return self._interval_s if self._worker.is_running_code(count_worker=not self._saw_traffic) else 0.0
