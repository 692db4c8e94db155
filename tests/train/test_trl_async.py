"""`AsyncRLMTrainer` with TRL's own worker process and loss, against a stand-in for vLLM's server."""

import asyncio
import multiprocessing
import queue
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rlmenv import ConfigError, ModelUnavailableError, REPLRubric
from rlmenv.train import REPLToolsFactory, RLMRollouts
from tests.support.serving import serving
from tests.train.fake_vllm import FakeLLM, server_app
from tests.train.tiny_models import (
    TASKS,
    TEMPERATURE,
    TREE_OPTIONS,
    kind_of,
    logprobs_of,
    saved_tree_model,
    small_tokenizer,
)

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(600), pytest.mark.usefixtures("quiet_trl")]


@pytest.fixture
def served(tmp_path):
    model = saved_tree_model(tmp_path / "base")
    app = server_app(llm := FakeLLM(model.name_or_path))
    with serving(app) as url:
        yield SimpleNamespace(model=model, llm=llm, url=url, state=app.state)


def config_for(folder, url, **settings):
    from trl import AsyncGRPOConfig

    settings = {"num_generations": 8, "max_concurrent_rollouts": 8, "temperature": TEMPERATURE} | settings
    settings |= {"save_strategy": "no", "report_to": "none", "bf16": False, "use_cpu": True}
    return AsyncGRPOConfig(str(folder), vllm_server_base_url=url, **settings)


def attention_by_segments(query, key, value, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """What TRL asks of FlashAttention, which has no CPU build: each run of queries ends where its run of keys does."""
    import torch

    outputs = []
    for n in range(len(cu_seqlens_q) - 1):
        asking, known = slice(*cu_seqlens_q[n : n + 2].tolist()), slice(*cu_seqlens_k[n : n + 2].tolist())
        q, k, v = (each.transpose(0, 1) for each in (query[asking], key[known], value[known]))
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        outputs.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale))
    return torch.cat(outputs, dim=1).transpose(0, 1)


def test_a_job_trains_an_adapter_on_trees_from_the_worker_process(tmp_path, served, monkeypatch):
    from peft import LoraConfig

    from rlmenv.train import AsyncRLMTrainer

    kernel = SimpleNamespace(flash_attn_varlen_func=attention_by_segments)
    monkeypatch.setattr("trl.trainer.async_grpo_trainer._flash_attn", lambda: kernel)
    monkeypatch.setattr("trl.trainer.async_grpo_trainer.get_peak_flops_per_device", lambda *_: None)  # It asks CUDA.
    rollouts, trained = RLMRollouts(TASKS[:1], **TREE_OPTIONS), []

    class Watched(AsyncRLMTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            trained.append(small_tokenizer().decode(inputs["shift_labels"][inputs["shift_labels"] >= 0]))
            return super().compute_loss(model, inputs, *args, **kwargs)

    trainer = Watched(
        served.model,
        args=config_for(tmp_path, served.url, max_steps=2, max_staleness=1, token_budget=250, learning_rate=1e-3),
        train_dataset=rollouts.dataset(),
        processing_class=small_tokenizer(),
        peft_config=LoraConfig(target_modules="all-linear"),
        rollouts=rollouts,
    )
    trainer.train()
    first = trainer.state.log_history[0]
    assert first["grad_norm"] > 0 and first["episodes/answered"] == 1 and 0 < first["rubric/outcome"] < 1
    assert first["sampling/sampling_logp_difference/mean"] < 1e-4
    assert all(text in "".join(trained) for text in ("rlm_query", "FINAL('", "up<|im_end|>"))
    assert served.state.asked[0] == "trl-policy-v1" and len(served.state.adapters) == 3
    assert not multiprocessing.active_children()


async def first_group(folder, served, rollouts, *, reward_funcs=(), **settings):
    """Run TRL's loop in this process until it has scored one group, and give the samples that it queues."""
    from accelerate import PartialState

    from rlmenv.llm.generation import ModelTraits
    from rlmenv.train.trl_async import RLMRolloutLoop

    PartialState(cpu=True)
    tokenizer, buffer, stop = small_tokenizer(), queue.Queue(), asyncio.Event()
    shared = {name: SimpleNamespace(value=1) for name in ("model_version_value", "token_allowance", "heartbeat_value")}
    loop = RLMRolloutLoop(
        *(config_for(folder, served.url, **settings), served.model.name_or_path, rollouts.dataset()),
        *(list(reward_funcs), tokenizer, [tokenizer.eos_token_id], buffer),
        **shared,
        failed_event=None,
        exception_info_queue=None,
        metrics_queue=queue.Queue(),
        rollouts=rollouts,
        traits=ModelTraits.of(served.model, tokenizer),
    )
    running = asyncio.create_task(loop._run_loops(stop))
    while buffer.empty() and not running.done():
        await asyncio.sleep(0.01)
    stop.set()
    await running
    loop._loop.close()
    return list(buffer.queue)


@pytest.mark.parametrize("top_k", [0, 5])
async def test_each_sequence_is_a_sample_with_its_weight_and_what_the_loss_needs(tmp_path, served, top_k):
    rollouts = RLMRollouts(TASKS[1:], **TREE_OPTIONS)
    samples = await first_group(tmp_path, served, rollouts, top_k=top_k, num_generations=6, num_sampler_logprobs=3)
    kinds = [kind_of(small_tokenizer().decode(sample.input_ids)) for sample in samples]
    assert sorted(kinds) == ["child"] * 6 + ["root"] * 6 + ["subcall"] * 30
    for sample in samples:
        own = sample.completion_mask == 1
        expected = logprobs_of(served.model, sample.input_ids.tolist()).detach().numpy()
        assert sample.old_log_probs[own] == pytest.approx(expected[own], abs=1e-3)
        assert ((sample.sampler_ids == sample.input_ids[:, None]).any(1) == own).all()
        assert (sample.sampling_mask_counts == top_k * own).all()
    assert all((call.max_tokens, call.top_k) == (48, top_k) for call in served.llm.calls)
    assert served.llm.calls[0].stop == ["\n```\n"]


async def test_weights_scale_the_advantage_and_an_unscored_episode_is_left_out(tmp_path, served, monkeypatch):
    """The three episodes earn 1, 0 and nothing. A second function gives each of them a number."""
    rewards, weights = [None, 0.0, 1.0], {"root": 1.0, "child": 0.25}

    def weighted(sequences, train_on):
        return [replace(each, weight=weights.get(each.kind, 0.0) * bool(train_on)) for each in sequences]

    def judge(action, observation):
        if (reward := rewards.pop()) is None:
            raise ModelUnavailableError("The judge is down.")
        return reward

    monkeypatch.setattr("rlmenv.train.rollouts.weighted", weighted)
    rollouts = RLMRollouts(TASKS[:1], **TREE_OPTIONS | {"rubric": REPLRubric(judge)})
    samples = await first_group(tmp_path, served, rollouts, reward_funcs=[lambda **_: [5.0] * 3], num_generations=3)
    advantages = sorted((sample.advantage, kind_of(small_tokenizer().decode(sample.input_ids))) for sample in samples)
    expected = [(-1.0, "root"), (-0.25, "child"), (0.25, "child"), (1.0, "root")]
    assert advantages == [(pytest.approx(advantage), kind) for advantage, kind in expected]


def test_what_the_loop_would_pass_over_is_refused():
    from rlmenv.train import AsyncRLMTrainer

    rollouts = RLMRollouts(TASKS)
    for arguments, message in [
        ({"rollouts": RLMRollouts(TASKS, branch_at=2)}, "branch_at"),
        ({"rollouts": rollouts, "environment_factory": REPLToolsFactory(TASKS)}, "environment_factory"),
        ({"rollouts": rollouts, "reward_funcs": rollouts.reward}, "reward itself"),
    ]:
        with pytest.raises(ConfigError, match=message):
            AsyncRLMTrainer("unused", **arguments)
