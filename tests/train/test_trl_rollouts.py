import asyncio
import math
from types import SimpleNamespace

import pytest

from rlmenv import ConfigError, InputError, LLMClient, LocalRLMRunner, ModelUnavailableError, REPLRubric
from rlmenv.tasks import TaskSpec
from rlmenv.train import RLMRollouts
from rlmenv.train.policy import Policy
from rlmenv.train.trl_rollouts import trl_columns
from tests.train.fakes import COUNT, END, NEEDLE, SILENT, TASKS, TOKENIZER, Metrics, ScriptedSampler, block, solve


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("rlmenv.train.batching.QUIET_S", 0.005)


def play(task_ids, sampler, max_completion_length=None, **options):
    return RLMRollouts(TASKS, **options)._play(task_ids, Policy(sampler, TOKENIZER), 0, max_completion_length)


def row_of(rollout):
    return SimpleNamespace(**{name: column[0] for name, column in trl_columns([rollout], END).items()})


def own_ids(row):
    return [token for token, own in zip(row.completion_ids, row.env_mask, strict=True) if own]


def test_the_sequence_is_what_ask_shows_the_model_with_only_its_replies_unmasked():
    sampler = ScriptedSampler(solve)
    [rollout] = play([NEEDLE.id], sampler)
    row, (first, second) = row_of(rollout), sampler.draws
    assert rollout.outcome.reward == 1.0 and rollout.outcome.turns == 2
    assert own_ids(row) == first.ids + second.ids
    assert row.logprobs == [-0.5 * own for own in row.env_mask]

    with ScriptedSampler(solve, batch_size=1) as asked:
        LocalRLMRunner(Policy(asked, TOKENIZER)).run(NEEDLE.load_context(), NEEDLE.task_prompt)
    assert row.prompt_ids == asked.draws[0].prompt
    assert row.prompt_ids + row.completion_ids == asked.draws[1].prompt + asked.draws[1].ids


def test_the_one_row_of_an_episode_keeps_its_thinking():
    sampler = ScriptedSampler(lambda messages: "<think>Hm.</think>" + solve(messages))
    [rollout] = play([NEEDLE.id], sampler)
    assert rollout.reward == 1.0 and own_ids(row_of(rollout)) == sampler.draws[0].ids + sampler.draws[1].ids


def test_ids_that_encoding_would_not_give_back_are_kept():
    sampler = ScriptedSampler(lambda messages: chr(SILENT) + solve(messages))
    [rollout] = play([NEEDLE.id], sampler)
    assert own_ids(row_of(rollout)).count(SILENT) == 2 and SILENT in sampler.draws[1].prompt


def test_a_reply_that_was_cut_off_is_closed_by_a_masked_token():
    sampler = ScriptedSampler(lambda messages: "word " * 50)
    [rollout] = play([COUNT.id], sampler, max_tokens=10, max_iterations=1)
    row = row_of(rollout)
    assert (row.completion_ids[10], row.env_mask[9:11]) == (END, [1, 0])
    assert (rollout.outcome.reward, rollout.outcome.answered) == (-0.1, False)


def test_an_episode_stays_within_max_completion_length():
    sampler = ScriptedSampler(lambda messages: block("print('x' * 150)"))
    [rollout] = play([COUNT.id], sampler, max_completion_length=300, max_iterations=9)
    assert 200 < len(row_of(rollout).completion_ids) <= 300 and rollout.outcome.reward == -0.1


def test_a_group_loads_its_context_once(monkeypatch):
    loads, load = [], TaskSpec.load_context
    monkeypatch.setattr(TaskSpec, "load_context", lambda task: loads.append(task.id) or load(task))
    play([NEEDLE.id], ScriptedSampler(solve))  # The last context is kept, and may be from another test.
    loads.clear()
    rollouts = play([COUNT.id] * 3, ScriptedSampler(solve))
    assert [rollout.outcome.reward for rollout in rollouts] == [1.0] * 3 and loads == [COUNT.id]


async def test_concurrent_calls_share_batches_and_each_gets_its_own_reply():
    sampler, prompts = (
        ScriptedSampler(lambda messages: messages[0]["content"].upper(), 3),
        ["eee", "a", "dd", "b", "cc"],
    )
    with sampler:
        policy = Policy(sampler, TOKENIZER)
        assert await asyncio.gather(*map(policy.complete, prompts)) == [prompt.upper() for prompt in prompts]
    assert sampler.batches == [3, 2]


def test_subcalls_go_to_the_policy_and_are_not_trained_on():
    def reply(messages):
        return "hello" if messages[0]["role"] == "user" else block("FINAL(llm_query('Say hello.'))")

    sampler = ScriptedSampler(reply)
    rubric = REPLRubric(outcome=lambda action, observation: observation.metadata["final_answer"] == "hello")
    [rollout] = play([COUNT.id], sampler, rubric=rubric)
    assert rollout.outcome.reward == 1.0 and row_of(rollout).completion_ids == sampler.draws[0].ids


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
    played = play([NEEDLE.id, COUNT.id], ScriptedSampler(ask_on_needles), **options)
    assert rollouts.reward(outcome=[rollout.outcome for rollout in played], log_metric=metrics) == [None, 1.0]
    assert "is down" in caplog.text
    assert [any(mask) for mask in trl_columns(played, END)["env_mask"]] == [False, True]
    assert math.isnan(metrics.pop("rubric/process"))
    assert metrics == {"rubric/outcome": 1, "episodes/answered": 1, "episodes/turns": 1, "episodes/unscored": 0.5}
    with pytest.raises(Exception, match="is down"):
        play([NEEDLE.id], ScriptedSampler(ask_on_needles), **options)


def test_a_model_that_fails_raises():
    def out_of_memory(messages):
        raise MemoryError

    with pytest.raises(ModelUnavailableError, match="MemoryError"):
        play([COUNT.id] * 2, ScriptedSampler(out_of_memory))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="max_depth"):
        RLMRollouts(TASKS, max_dept=1)
    with pytest.raises(ConfigError, match="on_event"):
        RLMRollouts(TASKS, trace="traces")
    with pytest.raises(InputError, match=r"rollouts\.dataset"):
        play([[{"role": "user", "content": "Hi"}]], ScriptedSampler(solve))
