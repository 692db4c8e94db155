import asyncio
import math

import pytest

from rlmenv import ConfigError, InputError, LLMClient, LocalRLMRunner, ModelUnavailableError, REPLRubric
from rlmenv.tasks import TaskSpec
from rlmenv.train import RLMRollouts
from rlmenv.train.policy import Policy
from rlmenv.train.trl_rollouts import RolloutPlayer, trl_columns
from tests.train.fakes import COUNT, END, NEEDLE, SILENT, TASKS, Metrics, ScriptedSampler, block, solve


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("rlmenv.train.policy.QUIET_S", 0.005)


def player(max_tokens=256, **options):
    return RolloutPlayer(TASKS, {"max_iterations": 4} | options, max_tokens=max_tokens, batch_size=32)


def own_ids(transcript):
    return [token for token, own in zip(transcript.completion_ids, transcript.mask, strict=True) if own]


def test_the_sequence_is_what_ask_shows_the_model_with_only_its_replies_unmasked():
    sampler = ScriptedSampler(solve)
    [rollout] = player().play([NEEDLE.id], sampler)
    transcript, (first, second) = rollout.transcript, sampler.draws
    assert rollout.outcome.reward == 1.0 and rollout.outcome.turns == 2
    assert own_ids(transcript) == first.ids + second.ids
    assert transcript.logprobs == [-0.5 * own for own in transcript.mask]

    asked = ScriptedSampler(solve)
    with Policy(asked, max_tokens=256, batch_size=1) as model:
        LocalRLMRunner(model).run(NEEDLE.load_context(), NEEDLE.task_prompt)
    assert transcript.prompt_ids == asked.draws[0].prompt
    assert transcript.prompt_ids + transcript.completion_ids == asked.draws[1].prompt + asked.draws[1].ids


def test_ids_that_encoding_would_not_give_back_are_kept():
    sampler = ScriptedSampler(lambda messages: chr(SILENT) + solve(messages))
    [rollout] = player().play([NEEDLE.id], sampler)
    assert own_ids(rollout.transcript).count(SILENT) == 2 and SILENT in sampler.draws[1].prompt


def test_a_reply_that_was_cut_off_is_closed_by_a_masked_token():
    sampler = ScriptedSampler(lambda messages: "word " * 50)
    [rollout] = player(max_tokens=10, max_iterations=1).play([COUNT.id], sampler)
    transcript = rollout.transcript
    assert (transcript.completion_ids[10], transcript.mask[9:11]) == (END, [1, 0])
    assert (rollout.outcome.reward, rollout.outcome.answered) == (-0.1, False)


def test_an_episode_stays_within_max_completion_length():
    sampler = ScriptedSampler(lambda messages: block("print('x' * 150)"))
    [rollout] = player(max_iterations=9).play([COUNT.id], sampler, max_completion_length=300)
    assert 200 < len(rollout.transcript.completion_ids) <= 300 and rollout.outcome.reward == -0.1


def test_a_group_loads_its_context_once(monkeypatch):
    loads, load = [], TaskSpec.load_context
    monkeypatch.setattr(TaskSpec, "load_context", lambda task: loads.append(task.id) or load(task))
    rollouts = player().play([COUNT.id] * 3, ScriptedSampler(solve))
    assert [rollout.outcome.reward for rollout in rollouts] == [1.0] * 3 and loads == [COUNT.id]


async def test_concurrent_calls_share_batches_and_each_gets_its_own_reply():
    sampler, prompts = ScriptedSampler(lambda messages: messages[0]["content"].upper()), ["eee", "a", "dd", "b", "cc"]
    with Policy(sampler, max_tokens=9, batch_size=3) as policy:
        assert await asyncio.gather(*map(policy.complete, prompts)) == [prompt.upper() for prompt in prompts]
    assert sampler.batches == [3, 2]


def test_subcalls_go_to_the_policy_and_are_not_trained_on():
    def reply(messages):
        return "hello" if messages[0]["role"] == "user" else block("FINAL(llm_query('Say hello.'))")

    sampler = ScriptedSampler(reply)
    rubric = REPLRubric(outcome=lambda action, observation: observation.metadata["final_answer"] == "hello")
    [rollout] = player(rubric=rubric).play([COUNT.id], sampler)
    assert rollout.outcome.reward == 1.0 and rollout.transcript.completion_ids == sampler.draws[0].ids


class Down(LLMClient):
    async def complete(self, prompt, **kwargs):
        raise ModelUnavailableError("The server is down.")


def judge_that_is_down_for_needles(action, observation):
    if observation.metadata["task_prompt"] == NEEDLE.task_prompt:
        raise ConnectionError("The judge is down.")
    return 1.0


def ask_on_needles(messages):
    if messages[0]["role"] == "user":
        return "Yes."
    return block("FINAL(llm_query('Well?'))") if NEEDLE.task_prompt in messages[1]["content"] else solve(messages)


@pytest.mark.parametrize("options", [{"sub_model": Down()}, {"rubric": REPLRubric(judge_that_is_down_for_needles)}])
def test_an_outage_is_no_reward_and_a_step_of_nothing_else_raises(options, caplog):
    rollouts, metrics = RLMRollouts(TASKS), Metrics()
    played = player(**options).play([NEEDLE.id, COUNT.id], ScriptedSampler(ask_on_needles))
    assert rollouts.reward(outcome=[rollout.outcome for rollout in played], log_metric=metrics) == [None, 1.0]
    assert "is down" in caplog.text
    assert [any(mask) for mask in trl_columns(played, END)["env_mask"]] == [False, True]
    assert math.isnan(metrics.pop("rubric/process"))
    assert metrics == {"rubric/outcome": 1, "episodes/answered": 1, "episodes/turns": 1, "episodes/unscored": 0.5}
    with pytest.raises(Exception, match="is down"):
        player(**options).play([NEEDLE.id], ScriptedSampler(ask_on_needles))


def test_a_model_that_fails_raises():
    def out_of_memory(messages):
        raise MemoryError

    with pytest.raises(ModelUnavailableError, match="MemoryError"):
        player().play([COUNT.id] * 2, ScriptedSampler(out_of_memory))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="max_depth"):
        RLMRollouts(TASKS, max_dept=1)
    with pytest.raises(ConfigError, match="on_event"):
        RLMRollouts(TASKS, trace="traces")
    with pytest.raises(InputError, match=r"rollouts\.dataset"):
        player().play([[{"role": "user", "content": "Hi"}]], ScriptedSampler(solve))
