"""Against the real `openenv` package. Importing it takes several seconds."""

import importlib
import math
import random

import pytest

from rlmenv import Gate, Observation, Sequential, WeightedSum, audit_rubric
from rlmenv import rubrics as ours
from tests.rubrics.parts import AsyncFixed, Fixed, Scripted, call, ending

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def theirs():
    return importlib.import_module("openenv.core.rubrics")


def leaf(library, value, is_async=False):
    class Leaf(library.Rubric):
        def forward(self, action, observation):
            return value

    class AsyncLeaf(library.Rubric):
        async def forward(self, action, observation):
            return value

    return AsyncLeaf() if is_async else Leaf()


def discounting(library, gamma):
    class Steps(library.ExponentialDiscountingTrajectoryRubric):
        def score_trajectory(self, trajectory):
            return 1 / len(trajectory)

    return Steps(gamma=gamma, intermediate_reward=0.125)


def random_tree(pick_library, rng, depth=3):
    library = pick_library()
    kind = rng.choice(["leaf", "gate", "sequential", "sum"]) if depth else "leaf"
    if kind == "leaf":
        return leaf(library, rng.choice([0.0, 1.0, 1.0, -0.25, rng.random()]), is_async=rng.random() < 0.15)
    if kind == "gate":
        return library.Gate(random_tree(pick_library, rng, depth - 1), rng.choice([1.0, 0.5, 0.0, -1.0]))
    children = [random_tree(pick_library, rng, depth - 1) for _ in range(rng.randint(kind == "sum", 3))]
    if kind == "sequential":
        return library.Sequential(*children)
    shares = [rng.random() for _ in children]
    return library.WeightedSum(children, [share / sum(shares) for share in shares])


@pytest.mark.filterwarnings("ignore:A Gate closed")
async def test_random_trees_score_alike(theirs):
    for seed in range(100):
        mixer = random.Random(seed)
        reference = random_tree(lambda: theirs, random.Random(seed))
        own = random_tree(lambda: ours, random.Random(seed))
        mixed = random_tree(lambda mixer=mixer: mixer.choice([ours, theirs]), random.Random(seed))
        value = await call(reference)
        parts = {name: part.last_score for name, part in reference.named_rubrics()}
        assert await call(own) == value, seed
        assert {name: part.last_score for name, part in own.named_rubrics()} == parts, seed
        for tree in (own, ours.as_rubric(reference), ours.as_rubric(mixed).clone()):
            score = await tree.evaluate(None, None)
            assert (score.value, score.as_metadata()["scores"]) == (value, parts), seed


def test_trajectories_and_their_states_agree(theirs):
    reference, own = discounting(theirs, 0.9), discounting(ours, 0.5)
    own.load_state_dict(reference.state_dict())
    for done in (False, False, True):
        assert own(None, Observation(done=done)) == reference(None, Observation(done=done))
    assert (own.compute_step_rewards(), own.state_dict()) == (reference.compute_step_rewards(), reference.state_dict())


async def test_their_judge_is_a_child_and_its_state_loads_into_ours(theirs):
    their_client, own_client = Scripted("GRADE 0.5"), Scripted("1 GRADE 0.5")
    reference = theirs.LLMJudge("Grade {action}", their_client, score_pattern=r"GRADE (\S+)")
    own = ours.LLMJudge("other", own_client)
    own.load_state_dict(reference.state_dict())
    assert await WeightedSum([reference, own], [0.5, 0.5]).clone()(None, None) == 0.5
    assert their_client.prompts == own_client.prompts == ["Grade None"]


def test_reset_state_expected_and_clone_reach_into_their_trees(theirs):
    class Matches(theirs.Rubric):
        def set_expected(self, expected):
            self.expected = expected

        def forward(self, action, observation):
            return float(observation.metadata["final_answer"] == self.expected)

    steps = discounting(theirs, 0.9)
    tree = Sequential(theirs.WeightedSum([steps, Matches()], [0.5, 0.5]))
    first, second = tree.clone(), tree.clone()
    first.set_expected("a")
    second.set_expected("b")
    assert (first(None, ending("a")), second(None, ending("a")), steps.trajectory) == (1.0, 0.5, [])
    assert first.get_rubric("rubric_0.rubric_0").compute_step_rewards() == [1.0]
    first.reset()
    assert first.get_rubric("rubric_0.rubric_0").trajectory == []
    tree.load_state_dict({"rubric_0.rubric_0.gamma": 0.5})
    assert steps.gamma == tree.state_dict()["rubric_0.rubric_0.gamma"] == 0.5
    with pytest.raises(ValueError, match="gama"):
        tree.load_state_dict({"rubric_0.rubric_0.gama": 0.5})


async def test_their_sync_sequential_stays_sync_inside_a_loop(theirs):
    parent = Fixed()
    parent.part = theirs.Sequential(leaf(theirs, 0.5))
    assert parent.part(None, None) == Gate(parent.part, 0.5)(None, None) == 0.5


def test_their_dict_may_be_filled_after_it_is_assigned(theirs):
    parent = Fixed()
    parent.games = theirs.RubricDict()
    parent.games["go"] = discounting(theirs, 0.9)
    parent.games["go"](None, Observation())
    parent.reset()
    assert (list(parent.games), parent.get_rubric("games.go").trajectory) == (["go"], [])


def test_nan_deep_in_their_tree_raises(theirs):
    with pytest.raises(ValueError, match=r"rubric_0\.rubric_0 \(Leaf\) returned NaN"):
        Sequential(theirs.Sequential(leaf(theirs, math.nan), leaf(theirs, 1.0)))(None, None)


def test_their_trees_can_be_audited(theirs):
    tree = theirs.WeightedSum([theirs.Gate(ours.ExactMatchRubric()), leaf(theirs, 1.0)], [0.9, 0.1])
    assert "gate-in-sum" in [finding.code for finding in audit_rubric(tree).findings]


async def test_ours_is_the_rubric_of_their_environment(theirs):
    class Theirs(importlib.import_module("openenv.core.env_server.interfaces").Environment):
        reset = step = state = None

    steps = discounting(ours, 0.9)
    env = Theirs(rubric=Sequential(steps))
    assert env._apply_rubric(None, Observation(done=True)) == 1.0
    await env._reset_rubric_async()
    assert steps.trajectory == []
    assert await Theirs(rubric=Gate(AsyncFixed(0.5), 0.5))._apply_rubric_async(None, None) == 0.5
