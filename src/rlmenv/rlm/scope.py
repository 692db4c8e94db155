"""A run's options, its place in its tree of runs, and what that whole tree shares."""

import hashlib
import itertools
import os
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace

from rlmenv.budget import Budget, ChildQuota, Ledger
from rlmenv.concurrency import Limiter
from rlmenv.episode.citations import Citations
from rlmenv.episode.repl import EpisodeOptions, HostWrapper
from rlmenv.episode.workspace import Workspace
from rlmenv.errors import ConfigError
from rlmenv.failures import Outages
from rlmenv.options import Amount, Checked, Count, CountOrZero
from rlmenv.rlm.cache import ReplyCache
from rlmenv.rlm.cache_store import CacheStore
from rlmenv.rlm.calls import ModelCaller
from rlmenv.rlm.models import Model
from rlmenv.trace.events import Event, EventSink, RunFinished, discard
from rlmenv.types import Usage


@dataclass(frozen=True)
class RunOptions(Checked):
    """The options of a run, which its children inherit. `LocalRLMRunner` describes each of them."""

    system_prompt: str | None = None
    max_iterations: Count = 30
    env_max_iterations_multiplier: Count = 5
    max_depth: CountOrZero = 2
    max_children_per_batch: CountOrZero | None = None
    result_truncation_limit: CountOrZero | None = None
    per_child_timeout_s: Amount | None = None
    max_out_bytes: Count = 2**28
    cache: str | None = None
    cache_max_bytes: Count = 2**30
    budget: Budget = field(default_factory=Budget)
    episode: EpisodeOptions = field(default_factory=EpisodeOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cache is not None:
            if not isinstance(self.cache, str | os.PathLike) or not os.fspath(self.cache):
                raise ConfigError(f"cache must be the path of a folder, not {self.cache!r}.")
            object.__setattr__(self, "cache", os.fsdecode(self.cache))

    @property
    def max_cells(self) -> int:
        """The most cells that a run's turns may hold."""
        return self.max_iterations * self.env_max_iterations_multiplier

    @property
    def max_steps(self) -> int:
        """The most steps of a run's episode. The forced last turn has one of its own."""
        return self.max_cells + 1


@dataclass(frozen=True)
class Scope:
    """A run's place in its tree, and all that the tree shares.

    Attributes:
        model: The model that takes this run's turns.
        sub_model: The model that answers its sub-calls and runs its children.
        id: The run's id. A child has the id of the sub-call that started it, under the cell `parent`.
        seed: The seed of the run's REPL.
        caller: The sender of the tree's model calls, which holds its ledger.
        children: The tree's child runs so far.
        outages: The tree's first outage.
        stops_at_outage: Whether an outage in a sub-call ends the whole tree, as its reward cannot count anyway.
        emit: The sink for the tree's events.
        wrap_host: What stands between each cell and its live host, if anything does.
        backend_calls: The numbers for calls that a user's backend makes, which belong to no cell.
        known_usage: The usage to report at some steps, by their ids, in place of the ledger's.
        played_turns: The turns whose actions have been taken before, and must be again.
        citations: What the run and its descendants have cited.
        workspace: The tree's `input/` and `output/`, if it works for a person.
    """

    options: RunOptions
    model: Model
    sub_model: Model
    caller: ModelCaller
    children: ChildQuota
    emit: EventSink
    id: str = "q1"
    parent: str | None = None
    depth: int = 0
    seed: int | None = None
    outages: Outages = field(default_factory=Outages)
    stops_at_outage: bool = False
    wrap_host: HostWrapper | None = None
    backend_calls: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    known_usage: Mapping[str, Usage] = field(default_factory=dict)
    played_turns: Container[str] = ()
    citations: Citations | None = None
    workspace: Workspace | None = None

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
        stops_at_outage: bool = False,
    ) -> "Scope":
        """Begin a tree, with its whole budget."""
        budget, cache = options.budget, None
        if options.cache is not None:
            if stops_at_outage:  # The run is played for its reward.
                raise ConfigError(
                    "Evaluation and training need each reply to be sampled and paid for, so they take no cache. "
                    "Leave out cache (--cache)."
                )
            cache = ReplyCache(CacheStore(options.cache, options.cache_max_bytes), (sub_model or model).client)
            emit = _finishing(cache, id, emit)
        in_flight = Limiter(budget.max_batch_workers)
        caller = ModelCaller(Ledger(budget), in_flight, options.episode.call_timeout_s, emit, cache=cache)
        return cls(
            options,
            model,
            sub_model or model,
            caller,
            ChildQuota(budget.max_children_total),
            emit,
            id=id,
            depth=depth,
            seed=seed,
            stops_at_outage=stops_at_outage,
        )

    @property
    def ledger(self) -> Ledger:
        """The tree's spending."""
        return self.caller.ledger

    @property
    def may_recurse(self) -> bool:
        """Whether this run may start children."""
        return self.depth + 1 < self.options.max_depth

    def usage_at(self, step: str) -> Usage:
        """Give what this run and its descendants have used by the end of the step with this id."""
        return self.known_usage.get(step) or self.ledger.usage_of(self.id)

    def child(self, id: str, parent: str, model: Model) -> "Scope":
        """Give the scope of a child that `model` runs."""
        seed = None if self.seed is None else int.from_bytes(hashlib.sha256(f"{self.seed} {id}".encode()).digest()[:6])
        child = replace(self, id=id, parent=parent, depth=self.depth + 1, model=model, sub_model=model, seed=seed)
        return replace(child, citations=self.citations and self.citations.child())

    def with_ledger(self, ledger: Ledger) -> "Scope":
        """Give a copy that charges its calls to another ledger."""
        return replace(self, caller=replace(self.caller, ledger=ledger))

    def branch(self) -> "Scope":
        """Give a copy that has spent as much so far, and spends on its own from here."""
        children = ChildQuota(self.children.limit, self.children.started)
        citations = self.citations and self.citations.branch()
        branch = replace(self, children=children, outages=replace(self.outages), citations=citations)
        return branch.with_ledger(self.ledger.branch())

    def next_backend_id(self) -> str:
        """Give the id for a backend's next call."""
        return f"{self.id}.b{next(self.backend_calls)}"


def _finishing(cache: ReplyCache, root: str, sink: EventSink) -> EventSink:
    def emit(event: Event) -> None:
        if isinstance(event, RunFinished) and event.id == root:
            cache.finish()
        sink(event)

    return emit
