"""The budget of a whole tree of runs, and the ledger in which each call reserves its worst case before it is sent."""

import asyncio
import contextlib
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rlmenv.errors import BudgetExceededError
from rlmenv.options import AmountOrZero, Checked, Count, CountOrZero
from rlmenv.text import dollars
from rlmenv.types import Price, Usage

_FREE = Price(0.0, 0.0)


@dataclass(frozen=True)
class Budget(Checked):
    """The most that a run and all its descendants may spend together. `None` lifts a bound."""

    max_llm_calls: CountOrZero | None = 2000
    max_total_tokens: CountOrZero | None = 20_000_000
    max_cost_usd: AmountOrZero | None = None
    max_children_total: CountOrZero | None = 128
    max_batch_workers: Count = 8


@dataclass(frozen=True, slots=True)
class Claim:
    """The worst case of one call. Its reply may be shortened to `least_output_tokens` to fit the budget."""

    input_tokens: int = 0
    output_tokens: int = 0
    least_output_tokens: int = 0
    price: Price = _FREE

    def worst_case(self, output_tokens: int) -> Usage:
        return Usage(1, self.input_tokens, output_tokens, self.price.cost(self.input_tokens, output_tokens))


class Ledger:
    """A tree's spending. It admits a call only if that fits beside all that is spent and in flight.

    Any thread and any event loop may use it.

    Attributes:
        spent: What counts against the budget. A call whose price is unknown adds no dollars to it.
        used: The same, but with no cost at all once any call's price is unknown.
    """

    def __init__(self, budget: Budget, spent: Usage | None = None) -> None:
        self.budget = budget
        self.spent = spent or Usage()
        self.used = self.spent
        self._usage: dict[str, Usage] = {}
        self._in_flight = Usage()
        self._kept_for_root = Usage()
        self._waiters: list[asyncio.Future[None]] = []
        self._lock = threading.Lock()

    def branch(self) -> "Ledger":
        """Give a ledger that has spent as much so far, and spends on its own from here."""
        branch = Ledger(self.budget, self.spent)
        branch.used, branch._usage, branch._kept_for_root = self.used, dict(self._usage), self._kept_for_root
        return branch

    def keep_for_root(self, claim: Claim) -> None:
        """Hold back one turn's worth, so that sub-calls cannot leave the root unable to answer."""
        self._kept_for_root = claim.worst_case(claim.least_output_tokens)

    async def reserve(self, claim: Claim, *, for_root: bool = False) -> Usage:
        """Reserve one call, waiting while calls in flight may yet free enough. `release` ends the reservation."""
        while True:
            with self._lock:
                taken = self.spent if for_root else self.spent + self._kept_for_root
                self._check_calls(taken.calls + self._in_flight.calls)
                room = self._output_room(claim, taken + self._in_flight)
                if room == claim.output_tokens or (room >= claim.least_output_tokens and not self._in_flight.calls):
                    reservation = claim.worst_case(room)
                    self._in_flight += reservation
                    return reservation
                if not self._in_flight.calls or self._output_room(claim, taken) < claim.least_output_tokens:
                    raise self._refusal(claim, taken)
                waiter = asyncio.get_running_loop().create_future()
                self._waiters.append(waiter)
            await waiter

    def charge(self, used: Usage, accounts: Iterable[str]) -> None:
        """Count what a call used against the budget, and add it to each of `accounts`, which are ids."""
        with self._lock:
            self.spent += replace(used, cost_usd=used.cost_usd or 0.0)
            self.used += used
            for account in accounts:
                self._usage[account] = self.usage_of(account) + used

    def usage_of(self, account: str) -> Usage:
        """Give all that was charged to the run with this id, which includes its descendants."""
        return self._usage.get(account) or Usage()

    def release(self, reservation: Usage) -> None:
        """End a reservation, once its call has been charged."""
        with self._lock:
            self._in_flight = self._in_flight - reservation if self._in_flight.calls > 1 else Usage()
            waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    def require_calls(self, count: int) -> None:
        """Raise unless so many more calls are left in all."""
        self._check_calls(self.spent.calls + count - 1)

    def require_subcall(self) -> None:
        """Raise if no sub-call is left, so that a child is not started only to be refused its first turn."""
        self._check_calls(self.spent.calls + self._in_flight.calls + self._kept_for_root.calls)

    def count_call(self) -> None:
        """Spend one call whose tokens we cannot see, such as a user's own callback."""
        with self._lock:
            self.require_subcall()
            self.spent += Usage(calls=1)
            self.used += Usage(calls=1, cost_usd=None)

    def remaining(self) -> list[str]:
        """Say in words what is left of each bound."""
        budget, spent = self.budget, self.spent
        parts = []
        if budget.max_llm_calls is not None:
            parts.append(f"{max(0, budget.max_llm_calls - spent.calls):,} model calls")
        if budget.max_total_tokens is not None:
            parts.append(f"{max(0, budget.max_total_tokens - spent.total_tokens):,} tokens")
        if budget.max_cost_usd is not None:
            parts.append(f"${max(0.0, budget.max_cost_usd - (spent.cost_usd or 0.0)):.4f}")
        return parts

    def _check_calls(self, calls: int) -> None:
        if (limit := self.budget.max_llm_calls) is not None and calls >= limit:
            raise BudgetExceededError(f"max_llm_calls exceeded: the budget of {limit:,} model calls is spent.")

    def _output_room(self, claim: Claim, taken: Usage) -> int:
        """How many of the claim's output tokens fit; negative if even its input does not."""
        room = claim.output_tokens
        if self.budget.max_total_tokens is not None:
            room = min(room, self.budget.max_total_tokens - taken.total_tokens - claim.input_tokens)
        if self.budget.max_cost_usd is not None:
            spare = self.budget.max_cost_usd - (taken.cost_usd or 0.0) - claim.price.cost(claim.input_tokens, 0)
            if spare < 0:
                return -1
            if claim.price.output:
                room = min(room, int(spare * 1e6 / claim.price.output))
        return room

    def _refusal(self, claim: Claim, taken: Usage) -> BudgetExceededError:
        need = claim.worst_case(claim.least_output_tokens)
        tokens, most = self.budget.max_total_tokens, self.budget.max_cost_usd or 0.0
        if tokens is not None and taken.total_tokens + need.total_tokens > tokens:
            return BudgetExceededError(
                f"max_total_tokens exceeded: this call may take {need.total_tokens:,} tokens, "
                f"and {max(0, tokens - taken.total_tokens):,} of {tokens:,} are left for it."
            )
        return BudgetExceededError(
            f"max_cost_usd exceeded: this call may cost {dollars(need.cost_usd)}, "
            f"and {dollars(max(0.0, most - (taken.cost_usd or 0.0)))} of {dollars(most)} is left for it."
        )


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class ChildQuota:
    """The ids of the child runs that a tree has started, which count against `max_children_total`."""

    def __init__(self, limit: int | None, started: Iterable[str] = ()) -> None:
        self.limit = limit
        self.started = set(started)
        self._lock = threading.Lock()

    def take(self, child: str) -> None:
        """Count one more child, or raise if the limit is reached."""
        with self._lock:
            if self.limit is not None and len(self.started) >= self.limit:
                raise BudgetExceededError(f"max_children_total exceeded: all {self.limit:,} child runs are used.")
            self.started.add(child)
