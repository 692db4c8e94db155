import asyncio
import math

import pytest

from rlmenv import (
    ExactMatchRubric,
    Gate,
    LocalREPLEnv,
    LocalRLMRunner,
    Rubric,
    RubricDict,
    RubricList,
    Sequential,
    WeightedSum,
)
from tests.rubrics.parts import AsyncFixed, Fixed, call, ending

either_kind = pytest.mark.parametrize("leaf", [Fixed, AsyncFixed])


@either_kind
@pytest.mark.parametrize(("values", "result"), [([], 1.0), ([0.5, 0.25], 0.25), ([1, 0, 1], 0.0), ([-1, 0.5], 0.5)])
async def test_sequential(leaf, values, result):
    assert await call(Sequential(*map(leaf, values))) == result


@either_kind
@pytest.mark.parametrize(("value", "result"), [(0.49, 0.0), (0.5, 0.5), (0.9, 0.9), (-1, 0.0)])
async def test_gate(leaf, value, result):
    assert await call(Gate(leaf(value), threshold=0.5)) == result


def test_a_gate_shut_by_rounding_warns():
    with pytest.warns(UserWarning, match="rounding"):
        Gate(WeightedSum([Fixed(), Fixed(), Fixed()], [0.7, 0.2, 0.1]))(None, None)


@either_kind
async def test_a_skipped_child_loses_its_old_score_unless_it_ran_elsewhere(leaf):
    tests, style = leaf(1.0), leaf(1.0)
    tree = Sequential(Gate(tests), WeightedSum([tests, style], [0.5, 0.5]))
    assert await call(tree) == 1.0
    tests.value = 0.25
    score = await tree.evaluate(None, None)
    assert (tests.last_score, style.last_score, tree[1].last_score, style.calls) == (0.25, None, None, 1)
    assert score.as_metadata()["scores"] == {
        "rubric_0": 0.0,
        "rubric_0.rubric": 0.25,
        "rubric_1": None,
        "rubric_1.rubric_0": None,
        "rubric_1.rubric_1": None,
    }


async def test_async_parts_of_a_sum_run_together():
    barrier = asyncio.Barrier(2)

    async def meet(action, observation):
        await barrier.wait()
        return 1.0

    assert await WeightedSum([meet, Fixed(0.0), Gate(meet)], [0.5, 0.25, 0.25])(None, None) == 0.75


async def test_an_error_in_a_sum_cancels_the_rest():
    cancelled = []

    async def hang(action, observation):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    with pytest.raises(OSError):
        await WeightedSum([hang, AsyncFixed(OSError())], [0.5, 0.5]).evaluate(None, None)
    assert cancelled


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([0.5, 0.4], "must sum to 1.0"),
        ([math.nan, 1.0], "must sum to 1.0"),
        ([math.inf, -math.inf], "must sum to 1.0"),
        (["0.5", "0.5"], "must sum to 1.0"),
        (None, "must sum to 1.0"),
        ([1.0], "must match"),
        ([], "must match"),
    ],
)
def test_bad_weights_raise_wherever_they_are_set(weights, message):
    with pytest.raises(ValueError, match=f"WeightedSum.*{message}"):
        WeightedSum([Fixed(), Fixed()], weights)
    tree = WeightedSum([Fixed(), Fixed()], [0.5, 0.5])
    with pytest.raises(ValueError, match=message):
        tree.load_state_dict({"weights": weights})
    tree.weights.append(1.0)
    assert tree.weights == [0.5, 0.5]


@pytest.mark.parametrize(
    ("build", "value"),
    [
        (Gate, None),
        (lambda outcome: Sequential(Fixed(), outcome, Fixed()), None),
        (lambda outcome: WeightedSum([outcome, Gate(outcome), Fixed()], [0.75, 0.25, 0]), None),
        (lambda outcome: WeightedSum([outcome, Fixed()], [0.75, 0.25]), 0.25),
        (lambda outcome: Gate(WeightedSum([outcome, AsyncFixed()], [0.75, 0.25]), 0.1), 0.25),
    ],
)
async def test_a_skipped_outcome_gives_the_same_reward_everywhere(build, value):
    tree = build(ExactMatchRubric())
    score = await tree.evaluate(None, ending("a"))
    assert (score.value, score.status) == (value, "skipped" if value is None else "scored")
    assert (await LocalRLMRunner(lambda messages: "FINAL(a)", rubric=tree).run_async("", "q")).reward == value
    number = await call(tree, ending("a"))
    assert (type(number), number) == (float, value or 0.0)
    with LocalREPLEnv(rubric=tree) as env:
        env.reset()
        assert env.submit_final_answer("a").reward == number


async def test_a_skipped_part_with_no_weight_does_not_matter():
    assert (await WeightedSum([ExactMatchRubric(), Fixed()], [0, 1]).evaluate(None, ending("a"))).value == 1.0


def test_replacing_a_child_changes_the_score():
    tree = WeightedSum([Fixed(0.0), Fixed(0.0)], [0.75, 0.25])
    tree.rubric_0 = lambda action, observation: 1.0
    assert tree(None, None) == 0.75


def test_a_list_has_a_lists_methods():
    a, b, c = Fixed(1), Fixed(2), Fixed(3)
    members = RubricList([a])
    members.extend([b])
    members.insert(0, c)
    assert (list(members), members[-1], members[:1], members.index(a)) == ([c, a, b], b, [c], 1)
    assert members.pop(0) is c
    assert dict(members.named_children()) == {"rubric_0": a, "rubric_1": b}
    assert members.rubric_1 is b


def test_a_dict_takes_any_text_as_a_key():
    keys = ["items", "reset", "forward", "gpt-4.1", "gpt-4"]
    members = RubricDict({key: Gate(Fixed()) for key in keys})
    members.reset()
    members.load_state_dict({"gpt-4.1.threshold": 0.5})
    assert [gate.threshold for _, gate in members.items()] == [1, 1, 1, 0.5, 1]
    assert members.get_rubric("gpt-4.1.rubric") is members["gpt-4.1"].rubric
    del members["items"]
    assert ("items" in members, len(members), members.get("items")) == (False, 4, None)


@pytest.mark.parametrize("holder", [RubricList(), RubricList([AsyncFixed()]), RubricDict({"a": Fixed()})])
def test_a_holder_cannot_be_called(holder):
    with pytest.raises(NotImplementedError, match=type(holder).__name__):
        holder(None, None)


def test_names_and_printing():
    def short(action, observation):
        return 1.0

    tree = Sequential(Gate(short, 0.5), WeightedSum([Fixed()], [1.0]))
    assert [name for name, _ in tree.named_rubrics()] == [
        "rubric_0",
        "rubric_0.rubric",
        "rubric_1",
        "rubric_1.rubric_0",
    ]
    assert (len(tree), tree.get_rubric("rubric_0.rubric")) == (2, tree[0].rubric)
    assert repr(tree).splitlines() == [
        "Sequential()",
        "  rubric_0: Gate(threshold=0.5)",
        "    rubric: short()",
        "  rubric_1: WeightedSum(weights=[1.0])",
        "    rubric_0: Fixed()",
    ]
    with pytest.raises(KeyError, match=r"rubric_0\.nope"):
        tree.get_rubric("rubric_0.nope")


def test_children_follow_attributes():
    parent = Fixed()
    parent.a, parent.b = Fixed(), Fixed()
    parent.a = None
    del parent.b
    assert list(parent.children()) == []
    with pytest.raises(ValueError, match="contain itself"):
        parent.loop = Gate(parent)
    with pytest.raises(TypeError, match="abstract"):
        Rubric()


def test_holders_copy_and_sort():
    high, low = Fixed(2), Fixed(1)
    members = RubricList([high, low])
    ordered = members.copy()
    ordered.sort(key=lambda member: member.value)
    assert (list(members), ordered.get_rubric("rubric_0")) == ([high, low], low)
    assert dict(RubricDict({"a": low}).copy()) == {"a": low}
