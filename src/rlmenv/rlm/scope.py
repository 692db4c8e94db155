"""Where a run stands in its recursion tree, and what the whole tree shares."""

import hashlib
from dataclasses import dataclass, field, replace

from rlmenv.budget import Account, ChildQuota, Ledger
from rlmenv.concurrency import Limiter
from rlmenv.rlm.model import Model
from rlmenv.rlm.options import RunOptions
from rlmenv.rlm.outages import Outages
from rlmenv.rlm.rates import Rates
from rlmenv.trace.events import EventSink, discard
from rlmenv.trace.recall import Recall


@dataclass(frozen=True)
class Scope:
    """`model` takes this run's turns; `sub_model` answers its sub-calls and runs its children.

    `recall` has what a resumed run bought before. The ledger and the accounts start from what that cost.
    """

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
    seed: int | None = None
    recall: Recall = field(default_factory=Recall)
    outages: Outages = field(default_factory=Outages)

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
        seed: int | None = None,
        recall: Recall | None = None,
    ) -> "Scope":
        budget, recall = options.budget, recall or Recall()
        spent = recall.spent(id)
        return cls(
            options,
            model,
            sub_model or model,
            Ledger(budget, replace(spent, cost_usd=recall.known_cost(id))),
            ChildQuota(budget.max_children_total, recall.children(id)),
            Limiter(budget.max_batch_workers),
            emit=emit,
            id=id,
            depth=depth,
            account=Account(spent=spent),
            seed=seed,
            recall=recall,
        )

    def child(self, id: str, parent: str, model: Model) -> "Scope":
        seed = None if self.seed is None else int.from_bytes(hashlib.sha256(f"{self.seed} {id}".encode()).digest()[:6])
        account, depth = Account(self.account, self.recall.spent(id)), self.depth + 1
        return replace(
            self, id=id, parent=parent, depth=depth, account=account, model=model, sub_model=model, seed=seed
        )

    def branch(self) -> "Scope":
        """A copy that has spent as much so far, and spends on its own from here."""
        ledger = Ledger(self.ledger.budget, self.ledger.spent)
        children = ChildQuota(self.children.limit, self.children.started)
        return replace(self, ledger=ledger, children=children, outages=replace(self.outages))

    @property
    def may_recurse(self) -> bool:
        return self.depth + 1 < self.options.max_depth
