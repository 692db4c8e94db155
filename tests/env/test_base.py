import threading

import pytest

from rlmenv import Action, Environment, Gate, LLMJudge, Observation, Sequential, State
from tests.rubrics.parts import AsyncFixed, Fixed, Length, Scripted


class Echo(Environment[Action, Observation, State]):
    def reset(self, seed=None):
        self._reset_rubric()
        return Observation(metadata={"seed": seed, "thread": threading.current_thread()})

    def step(self, action):
        observation = Observation(metadata={"thread": threading.current_thread()})
        observation.reward = self._apply_rubric(action, observation)
        return self._apply_transform(observation)

    @property
    def state(self):
        return State()


async def test_defaults():
    env = Echo()
    assert (env.step(Action()).reward, await env._apply_rubric_async(Action(), Observation())) == (0.0, 0.0)
    assert (env.get_metadata().name, env.SUPPORTS_CONCURRENT_SESSIONS, env.close()) == ("Echo", False, None)
    assert Echo(transform=lambda observation: "changed").step(Action()) == "changed"
    with pytest.raises(TypeError, match="abstract"):
        Environment()


@pytest.mark.parametrize("leaf", [Fixed, AsyncFixed])
async def test_every_route_gives_the_reward_and_the_scores(leaf):
    env = Echo(rubric=Sequential(leaf(0.5)))
    awaited = Observation()
    awaited.reward = await env._apply_rubric_async(Action(), awaited)
    for observation in (env.step(Action()), await env.step_async(Action()), awaited):
        assert (observation.reward, observation.metadata["scores"]) == (0.5, {"rubric_0": 0.5})


def test_a_sync_rubric_runs_on_the_callers_thread_and_is_kept_as_given():
    def same_thread(action, observation):
        return observation.metadata["thread"] is threading.current_thread()

    env = Echo(rubric=same_thread)
    assert (env.rubric, env.step(Action()).reward) == (same_thread, 1.0)


def test_a_failed_judge_shows_and_an_error_is_never_a_zero():
    assert "rubric" in Echo(rubric=Gate(LLMJudge("{action}", Scripted("?")))).step(Action()).metadata["failed_scores"]
    with pytest.raises(OSError):
        Echo(rubric=AsyncFixed(OSError())).step(Action())
    with pytest.raises(TypeError, match="Pass an instance"):
        Echo(rubric=Fixed)


async def test_the_async_forms_leave_the_loop():
    env = Echo()
    first, second = await env.reset_async(seed=0), await env.step_async(Action())
    assert first.metadata["seed"] == 0
    assert threading.current_thread() not in (first.metadata["thread"], second.metadata["thread"])


@pytest.mark.parametrize("wrap", [lambda rubric: rubric, Sequential])
async def test_reset_async_is_awaited_where_it_exists(wrap):
    resets = []

    class Remote(Fixed):
        def reset(self):
            resets.append("sync")

        async def reset_async(self):
            resets.append("async")

    remote = Remote()
    remote.steps = Length()
    remote.steps(None, Observation())
    await Echo(rubric=wrap(remote))._reset_rubric_async()
    assert (resets, remote.steps.trajectory) == (["async"], [])
