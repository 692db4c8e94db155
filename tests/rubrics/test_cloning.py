import collections
import copy
import dataclasses
import functools
import json
import pickle
import queue
import threading
import types
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy
import pytest

from rlmenv import (
    CustomMetricRubric,
    ExactMatchRubric,
    Gate,
    LLMJudge,
    Observation,
    REPLRubric,
    Rubric,
    RubricDict,
    Sequential,
    WeightedSum,
)
from tests.rubrics.parts import Fixed, Length, Scripted, ending


@pytest.fixture(params=["this Python", "Python 3.14"])
def either_deepcopy(request, monkeypatch):
    """From Python 3.14, `deepcopy` keeps a function without looking in its memo."""

    class BlindToFunctions(dict):
        def get(self, key, default=None):
            entry = super().get(key, default)
            return default if type(entry) is types.FunctionType else entry

    def deepcopy(value, memo, real=copy.deepcopy):
        blind = BlindToFunctions(memo)
        twin = real(value, blind)
        memo.setdefault(id(memo), []).extend(blind.pop(id(blind), []))
        memo.update(blind)
        return twin

    if request.param == "Python 3.14":
        monkeypatch.setattr(copy, "deepcopy", deepcopy)


def test_clones_keep_their_own_episode():
    original = WeightedSum([Length(), ExactMatchRubric()], [0.5, 0.5])
    original.set_expected("a")
    original(None, Observation())
    twin = original.clone()
    assert twin(None, ending("a")) == 1.5
    twin.reset()
    assert original(None, ending("a")) == 1.5


@dataclasses.dataclass(slots=True)
class Tally:
    seen: list


@pytest.mark.parametrize(
    ("value", "inner"),
    [
        ([[]], lambda value: value[0]),
        (defaultdict(list, a=[]), lambda value: value["a"]),
        (Counter(), lambda value: value),
        (Tally([]), lambda value: value.seen),
        (SimpleNamespace(seen=set()), lambda value: value.seen),
        (Observation(), lambda value: value.metadata),
        (numpy.zeros(2), lambda value: value),
        ([ExactMatchRubric()], lambda value: value[0]),
    ],
)
def test_data_is_copied(value, inner):
    assert inner(Fixed(value).clone().value) is not inner(value)


@pytest.mark.parametrize("service", [Scripted("1"), threading.Lock(), queue.Queue(), json, print, iter("ab")])
def test_services_are_shared_even_inside_data(service):
    assert Fixed(service).clone().value is service
    assert Fixed({"by_name": [service]}).clone().value["by_name"][0] is service


def test_a_rubric_with_slots_is_cloned():
    @dataclasses.dataclass(slots=True)
    class Slotted(Rubric):
        seen: list

        def forward(self, action, observation):
            self.seen.append(action)
            return len(self.seen)

    original = Slotted([])
    assert (original.clone()(None, None), original.seen) == (1.0, [])


def test_a_clone_shares_hooks_and_keeps_one_part_as_one():
    class Big(Fixed):
        shared_attributes = ("value",)

    part, seen = Fixed(), []
    tree = Sequential(part, Gate(part), RubricDict({"big": Big([1])}))
    twin = tree.clone()
    handle = part.register_forward_hook(lambda rubric, *_: seen.append(rubric))
    twin[0](None, None)
    handle.remove()
    twin[0](None, None)
    assert seen == [twin[1].rubric]
    assert twin[2]["big"].value is tree[2]["big"].value


def test_a_rubrics_own_methods_follow_its_clone():
    class SelfReferring(Rubric):
        def __init__(self):
            self.log = []
            self.metric = CustomMetricRubric(self.measure)
            self.register_forward_hook(self.note)

        def measure(self, expected, predicted):
            self.log.append("measured")
            return 1.0

        def note(self, *_):
            self.log.append("noted")

        def forward(self, action, observation):
            return self.metric(action, observation)

    original = SelfReferring()
    twin = original.clone()
    twin.set_expected("a")
    twin(None, ending("a"))
    assert (original.log, twin.log) == ([], ["measured", "noted"])


@pytest.mark.parametrize(
    "bind",
    [
        lambda self: lambda action, observation: self.check(action, observation),
        lambda self: lambda action, observation, check=self.check: check(action, observation),
        lambda self: functools.partial(self.check),
        lambda self: functools.partial(type(self).check, self),
    ],
)
@pytest.mark.usefixtures("either_deepcopy")
def test_a_function_that_holds_the_rubric_follows_its_clone(bind):
    class Parent(Rubric):
        def __init__(self):
            self.gate = Gate(bind(self))
            self.exact = ExactMatchRubric()

        def check(self, action, observation):
            return self.exact(action, observation)

        def forward(self, action, observation):
            return self.gate(action, observation)

    first = Parent().clone()
    first.set_expected("a")
    second = first.clone()
    second.set_expected("b")
    assert [rubric(None, ending("a")) for rubric in (first, second)] == [1.0, 0.0]


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    check: object


@pytest.mark.parametrize(
    ("store", "fetch"),
    [
        (lambda fn: [fn], lambda held: held[0]),
        (lambda fn: {"a": [(0.5, fn)]}, lambda held: held["a"][0][1]),
        (lambda fn: {fn: 0.5}, lambda held: next(iter(held))),
        (lambda fn: {fn}, lambda held: next(iter(held))),
        (lambda fn: collections.namedtuple("Pair", "weight check")(1, fn), lambda held: held.check),
        (lambda fn: types.SimpleNamespace(check=fn), lambda held: held.check),
        (Slotted, lambda held: held.check),
    ],
)
@pytest.mark.usefixtures("either_deepcopy")
def test_a_stored_function_follows_its_clone(store, fetch):
    class Parent(Rubric):
        def __init__(self):
            self.exact = ExactMatchRubric()
            self.held = store(lambda action, observation: self.exact(action, observation))

        def forward(self, action, observation):
            return fetch(self.held)(action, observation)

    original = Parent()
    original.set_expected("a")
    twin = original.clone()
    twin.set_expected("b")
    assert [rubric(None, ending("a")) for rubric in (original, twin)] == [1.0, 0.0]


@pytest.mark.usefixtures("either_deepcopy")
def test_cloning_leaves_alone_what_it_shares_or_need_not_change():
    class Shared:
        def __deepcopy__(self, memo):
            memo[id(self)] = self
            return self

    class ReadOnly(dict):
        clear = None

    class Parent(Rubric):
        def __init__(self):
            self.shared, self.settings = Shared(), ReadOnly(a=1)
            self.own = self.shared.check = lambda: self

        def forward(self, action, observation):
            return 1.0

    original = Parent()
    twin = original.clone()
    assert (twin.own(), original.shared.check(), twin.settings) == (twin, original, {"a": 1})


@pytest.mark.usefixtures("either_deepcopy")
def test_a_closure_follows_a_sibling_and_shares_all_else():
    exact, seen = ExactMatchRubric(), []

    def noted(action, observation):
        seen.append(exact(action, observation))
        return 1.0

    twin = Sequential(noted, exact).clone()
    twin.set_expected("a")
    assert (twin(None, ending("a")), seen) == (1.0, [1.0])


def test_a_callable_with_episode_state_is_cloned_like_a_rubric():
    class Duck:
        def set_expected(self, expected):
            self.expected = expected

        def __call__(self, action, observation):
            return self.expected

    tree = Gate(Duck())
    first, second = tree.clone(), tree.clone()
    first.set_expected(1)
    second.set_expected(2)
    assert (first(None, None), second(None, None)) == (1.0, 2.0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda rubric: pickle.loads(pickle.dumps(rubric))])
async def test_a_tree_can_be_copied_or_pickled(duplicate):
    tree = REPLRubric(outcome=WeightedSum([LLMJudge("{answer}", Scripted("1"), cache=True), Length()], [0.5, 0.5]))
    await tree(None, ending("a"))
    assert await duplicate(tree)(None, ending("a")) == 1.5
