"""Resets, endings, rewards and forks, as a client sees them."""

import asyncio
import random
from enum import Enum

import numpy
import pytest

from rlmenv import ConfigError, ExactMatchRubric, REPLAction, REPLRubric, RLMEnvError, Rubric


def test_reset_describes_the_episode(make_env):
    env = make_env(context_preview_length=4)
    step = env.reset(context="abcdefg", task_prompt="Count.", episode_id="e1", max_iterations=7)
    observation = step.observation
    assert (observation.context_preview, observation.context_length, observation.max_iterations) == ("abcd", 7, 7)
    assert (observation.iteration, step.done, observation.metadata["task_prompt"]) == (0, False, "Count.")
    state = env.state()
    assert (state.episode_id, state.context, state.task_prompt, state.final_answer) == ("e1", "abcdefg", "Count.", None)


def test_overrides_and_variables_last_one_episode(make_env):
    env = make_env(context="default", task_prompt="Default task", max_iterations=9)
    env.reset(context="", task_prompt="Other", max_iterations=2, expected_answer="1")
    assert env.execute("x = context\nx").observation.result.stdout == "''\n"
    observation = env.reset().observation
    assert (observation.max_iterations, observation.context_preview) == (9, "default")
    assert "x" not in env.list_variables()
    assert env.submit_final_answer("1").reward == 0.0


@pytest.mark.parametrize(("answer", "reward"), [("Paris", 1.0), (" paris ", 1.0), ("Lyon", 0.0)])
def test_the_last_step_gets_the_outcome(make_env, answer, reward):
    env = make_env()
    env.reset(expected_answer="Paris")
    assert env.execute("pass").reward == 0.0
    step = env.submit_final_answer(answer)
    assert (step.done, step.reward, step.observation.metadata["stop_reason"]) == (True, reward, "final")
    assert step.observation.metadata["scores"]["outcome"] == reward
    assert env.state().final_answer == answer


def test_no_expected_answer_is_skipped_not_wrong(make_env):
    env = make_env()
    env.reset()
    assert env.submit_final_answer("x").observation.metadata["scores"]["outcome"] is None


def test_the_expected_answer_never_reaches_the_agent(make_env):
    env = make_env()
    first = env.reset(expected_answer="s3cr3t-gold")
    step = env.execute(
        "import gc\nprint(any('s3cr3t' + '-gold' in repr(o) for o in gc.get_objects() if type(o) is dict))"
    )
    assert step.observation.result.stdout == "False\n"
    assert "s3cr3t-gold" not in repr((first, env.state()))


def test_the_last_allowed_step_runs_and_its_answer_counts(make_env):
    env = make_env(max_iterations=1)
    env.reset(expected_answer="2")
    step = env.execute("FINAL(1 + 1)")
    assert (step.done, step.reward) == (True, 1.0)
    assert "Maximum iterations" in step.observation.result.stdout


def test_running_out_of_steps_ends_with_the_failure_reward(make_env):
    env = make_env(max_iterations=1)
    env.reset(expected_answer="2")
    step = env.execute("print('ran')")
    assert (step.done, step.reward, step.observation.metadata["stop_reason"]) == (True, -0.1, "max_iterations")
    assert step.observation.result.stdout.startswith("ran\nMaximum iterations")
    with pytest.raises(RuntimeError, match="has ended"):
        env.submit_final_answer("2")


def test_a_final_action_runs_its_code(make_env):
    env = make_env()
    env.reset()
    step = env.step(REPLAction(code="print('last')", is_final=True, final_answer="given"))
    assert (step.observation.result.stdout, step.observation.metadata["final_answer"]) == ("last\n", "given")


def test_state_needs_an_episode(make_env):
    env = make_env()
    with pytest.raises(RuntimeError, match="reset"):
        env.state()
    with pytest.raises(RuntimeError, match="reset"):
        env.execute("1")


def test_get_variable_takes_only_a_name(make_env):
    env = make_env()
    env.reset()
    env.execute("x = 'a'")
    assert env.get_variable("x").observation.result.stdout == "'a'\n"
    with pytest.raises(ValueError, match="not a variable's name"):
        env.get_variable("x); FINAL(1")


def test_a_seed_fixes_randomness(make_env):
    env = make_env()

    def draw(seed):
        env.reset(seed=seed)
        return env.execute("import random; random.random()").observation.result.stdout

    assert draw(1) == draw(1) != draw(2)
    assert draw(None) != draw(None)


def test_a_bad_reset_leaves_the_episode_as_it_was(make_env):
    env = make_env()
    env.reset(context="kept")
    with pytest.raises(Exception, match="max_iterations must be a whole number"):
        env.reset(max_iterations=0)
    assert env.execute("context").observation.result.stdout == "'kept'\n"


def test_one_rubric_serves_many_episodes(make_env):
    rubric = REPLRubric(outcome=ExactMatchRubric())
    first, second = make_env(rubric=rubric), make_env(rubric=rubric)
    first.reset(expected_answer="1")
    second.reset(expected_answer="2")
    assert (first.submit_final_answer("1").reward, second.submit_final_answer("1").reward) == (1.0, 0.0)
    assert rubric.last_score is None


def test_a_fork_has_its_own_variables_and_outlives_its_parent(make_env):
    env = make_env()
    env.reset(expected_answer="[1, 3]")
    env.execute("xs = [1]")
    with env.fork() as branch:
        env.execute("xs.append(2)")
        assert env.execute("FINAL(xs)").reward == 0.0
        env.close()
        step = branch.execute("xs.append(3); FINAL(xs)")
        assert (step.reward, step.observation.iteration) == (1.0, 2)


def test_a_lost_step_keeps_earlier_variables(make_env):
    env = make_env()
    env.reset()
    env.execute("numbers = iter(range(5)); next(numbers)")
    assert not env.execute("next(numbers)\nimport os; os._exit(1)").observation.result.success
    assert env.execute("next(numbers)").observation.result.stdout == "1\n"


@pytest.mark.parametrize(
    ("expected", "answer"), [(numpy.array([1, 2]), "[1, 2]"), (Enum("Sky", {"DAY": "blue"}, type=str).DAY, "blue")]
)
def test_an_array_or_an_enum_member_may_be_expected(make_env, expected, answer):
    env = make_env()
    env.reset(expected_answer=expected)
    assert env.submit_final_answer(answer).reward == 1.0


def test_a_cost_cap_with_no_price_fails_at_reset(make_env):
    with pytest.raises(ConfigError, match="needs a price"):
        make_env(llm_query_fn=str, max_cost_usd=1).reset()


@pytest.mark.parametrize(("option", "value"), [("seed", "seven"), ("seed", 1.5), ("episode_id", 7)])
def test_a_reset_refuses_a_wrong_type_and_keeps_the_episode(make_env, option, value):
    env = make_env()
    env.reset(context="kept")
    with pytest.raises(RLMEnvError, match=option):
        env.reset(**{option: value})
    assert env.execute("context").observation.result.stdout == "'kept'\n"


def test_a_numpy_seed_is_the_same_seed(make_env):
    env, draws = make_env(), []
    for seed in (7, numpy.int64(7)):
        env.reset(seed=seed)
        draws.append(env.execute("import random\nrandom.random()").observation.result.stdout)
    assert draws == [f"{random.Random(7).random()}\n"] * 2


def test_a_sync_rubrics_reset_may_block(make_env):
    class Fetching(Rubric):
        def reset(self):
            self.bonus = asyncio.run(asyncio.sleep(0, 0.5))

        def forward(self, action, observation):
            return self.bonus

    env = make_env(rubric=Fetching())
    env.reset()
    assert env.execute("1").reward == 0.5
