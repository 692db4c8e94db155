"""Where a run stands in its recursion tree, and what the whole tree shares."""

from dataclasses import dataclass, field, replace

from rlmenv.budget import Account, ChildQuota, Ledger
from rlmenv.concurrency import Limiter
from rlmenv.rlm.model import Model
from rlmenv.rlm.options import RunOptions
from rlmenv.rlm.rates import Rates
from rlmenv.trace.events import EventSink, discard


@dataclass(frozen=True)
class Scope:
    """`model` takes this run's turns; `sub_model` answers its sub-calls and runs its children."""

    options: RunOptions
    model: Model
    sub_model: Model
    ledger: Ledger
    children: ChildQuota
    calls_in_flight: Limiter
    emit: EventSink = discard
    rates: Rates = field(default_factory=Rates)
    id: str = "q1"
    parent: str | None = None
    depth: int = 0
    account: Account = field(default_factory=Account)

    @classmethod
    def root(
        cls,
        options: RunOptions,
        model: Model,
        sub_model: Model | None = None,
        *,
        emit: EventSink = discard,
        id: str = "q1",
        depth: int = 0,
    ) -> "Scope":
        budget = options.budget
        shared = Ledger(budget), ChildQuota(budget.max_children_total), Limiter(budget.max_batch_workers)
        return cls(options, model, sub_model or model, *shared, emit=emit, id=id, depth=depth)

    def child(self, id: str, parent: str, model: Model) -> "Scope":
        account = Account(self.account)
        return replace(self, id=id, parent=parent, depth=self.depth + 1, account=account, model=model, sub_model=model)

    def branch(self) -> "Scope":
        """A copy that has spent as much so far, and spends on its own from here."""
        ledger = Ledger(self.ledger.budget, self.ledger.spent)
        return replace(self, ledger=ledger, children=ChildQuota(self.children.limit, self.children.started))

    @property
    def may_recurse(self) -> bool:
        return self.depth + 1 < self.options.max_depth
