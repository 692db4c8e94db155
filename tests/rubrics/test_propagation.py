import asyncio
import json

import pytest

from rlmenv import (
    ExactMatchRubric,
    Gate,
    LLMJudge,
    REPLRubric,
    Rubric,
    Sequential,
    WeightedSum,
)
from tests.rubrics.parts import Fixed, Length, Scripted, ending


class OwnWays(Rubric):
    """Overrides everything without `super()`, as OpenEnv's users do."""

    def __init__(self):
        self.bonus = 0.0
        self.resets = 0
        self.steps = Length(gamma=0.5)
        self.outcome = ExactMatchRubric()

    def forward(self, action, observation):
        return self.steps(action, observation) + self.outcome(action, observation)

    def reset(self):
        self.resets += 1

    def set_expected(self, expected):
        self.expected = expected

    def state_dict(self):
        return {"bonus": self.bonus}

    def load_state_dict(self, state):
        self.bonus = state.get("bonus", self.bonus)


def test_overrides_still_reach_the_whole_tree():
    rubric = OwnWays()
    rubric.set_expected(expected="a")
    assert rubric(None, ending("a")) == 2.0
    rubric.reset()
    assert (rubric.steps.trajectory, rubric.outcome(None, ending("a"))) == ([], 0.0)
    rubric.load_state_dict({"bonus": 2.0, "steps.gamma": 0.25})
    assert rubric.state_dict() == {
        "bonus": 2.0,
        "steps.intermediate_reward": 0.0,
        "steps.gamma": 0.25,
        "outcome.normalize": True,
    }


def test_each_component_is_reset_once():
    class ByHand(Fixed):
        def reset(self):
            self.inner.reset()
            super().reset()

    parent = ByHand()
    parent.inner = shared = OwnWays()
    Sequential(parent, shared).reset()
    assert shared.resets == 1


def test_a_parent_may_route_the_expected_answer():
    class Pair(Fixed):
        def set_expected(self, expected):
            self.first.set_expected(expected[0])

    pair = Pair()
    pair.first, pair.whole = ExactMatchRubric(), ExactMatchRubric()
    Gate(pair).set_expected("ab")
    assert (pair.first(None, ending("a")), pair.whole(None, ending("ab"))) == (1.0, 1.0)


def test_an_override_may_change_what_super_sent_down():
    class Shouts(Fixed):
        def set_expected(self, expected):
            super().set_expected(expected)
            self.loud.set_expected(expected + "!")

    rubric = Shouts()
    rubric.loud = Gate(ExactMatchRubric())
    rubric.set_expected("a")
    assert rubric.loud(None, ending("a!")) == 1.0


async def test_a_subclass_may_use_everyday_names():
    part = Fixed(0.5)
    part.rubrics = part.children = part._settings = part._label = part.is_async = "mine"
    tree = Sequential(part)
    tree.extra = Fixed(0.25)
    tree.reset()
    assert ((await tree.clone().evaluate(None, None)).value, len(tree), tree.state_dict()) == (0.5, 1, {})


def test_state_that_cannot_be_restored_is_not_dropped_silently():
    class SavesOnly(Fixed):
        def state_dict(self):
            return {"value": self.value}

    tree = Gate(SavesOnly(1.0))
    tree.load_state_dict(tree.state_dict())
    with pytest.raises(ValueError, match="no load_state_dict"):
        tree.load_state_dict({"rubric.value": 2.0})


def test_state_survives_json():
    def build(threshold, weights, scale):
        judge = LLMJudge("{action}", Scripted("1"), scale=scale)
        return Sequential(Gate(Fixed(), threshold), WeightedSum([judge, REPLRubric()], weights))

    saved, fresh = build(0.5, [0.25, 0.75], 10).state_dict(), build(1.0, [0.5, 0.5], 1)
    fresh.load_state_dict(json.loads(json.dumps(saved)))
    assert fresh.state_dict() == saved
    assert Fixed().state_dict() == {}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"rubric_1.steps.gama": 0.1}, r"rubric_1\.steps \(Length\).*'gama'"),
        ({"rubric_1.bonsu": 1}, r"rubric_1 \(OwnWays\).*'bonsu'"),
        ({"rubric_7.threshold": 0.1}, "Sequential.*'rubric_7.threshold'"),
        ({"rubric_1.steps.gamma": 1.5}, r"Length: gamma must be in \[0, 1\]"),
        ({"rubric_1.outcome.normalize": "false"}, "normalize must be True or False"),
    ],
)
def test_a_bad_state_raises_and_changes_nothing(bad, message):
    tree = Sequential(Gate(Fixed()), OwnWays())
    before = tree.state_dict()
    with pytest.raises(ValueError, match=message):
        tree.load_state_dict({"rubric_0.threshold": 0.1, **bad})
    assert tree.state_dict() == before


def test_a_subclass_may_add_to_a_built_ins_state():
    class Extended(Length):
        extra = 1

        def state_dict(self):
            return {**super().state_dict(), "extra": self.extra}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.extra = state.get("extra", self.extra)

    rubric = Extended()
    rubric.load_state_dict({"extra": 2, "gamma": 0.5})
    assert rubric.state_dict() == {"intermediate_reward": 0.0, "gamma": 0.5, "extra": 2}


def test_the_last_answer_routed_to_a_shared_part_counts():
    class Pair(Fixed):
        def set_expected(self, expected):
            self.first.set_expected(expected[0])
            self.second.set_expected(expected[1])

    pair, shared = Pair(), ExactMatchRubric()
    pair.first, pair.second = Gate(shared), Gate(shared)
    pair.set_expected("ab")
    assert shared(None, ending("b")) == 1.0


def test_an_async_override_is_finished_and_resets_its_child_once():
    class Remote(Fixed):
        async def reset(self):
            await asyncio.sleep(0)
            self.inner.reset()
            self.value = 0.0

    remote = Remote()
    remote.inner = OwnWays()
    Gate(remote).reset()
    assert (remote.value, remote.inner.resets) == (0.0, 1)


async def test_a_task_that_outlives_a_reset_can_reset_the_whole_tree_again():
    tasks = []

    class Later(Fixed):
        def reset(self):
            if not tasks:
                tasks.append(asyncio.create_task(self.again()))

        async def again(self):
            self.reset()

    rubric = Later()
    rubric.inner = OwnWays()
    rubric.reset()
    await tasks[0]
    assert rubric.inner.resets == 2
