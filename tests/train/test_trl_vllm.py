"""`use_vllm=True`, with TRL's own code for the engine and the server, and stand-ins for vLLM itself."""

import contextlib
import copy
import math
from dataclasses import replace

import pytest

from rlmenv import ConfigError
from tests.support.serving import serving
from tests.train.fake_vllm import FakeLLM, server_app, standing_in
from tests.train.tiny_models import (
    TASKS,
    TEMPERATURE,
    Recorded,
    Replayed,
    assert_same_change,
    change_from,
    expected_change,
    logprobs_of,
    saved_tree_model,
    trainer_for,
    trees,
)

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(600), pytest.mark.usefixtures("quiet_trl")]

DIFFERENCE = "sampling/sampling_logp_difference/max"


@pytest.fixture
def model(tmp_path):
    model = saved_tree_model(tmp_path / "base")
    with standing_in():
        yield model


@contextlib.contextmanager
def engine(mode, model):
    """Give the settings of a mode, and a function that finds a trainer's engine."""
    if mode == "server":
        with serving(server_app(llm := FakeLLM(model.name_or_path))) as url:
            yield {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url}, lambda trainer: llm
    else:
        yield (
            {"use_vllm": True, "vllm_enable_sleep_mode": mode == "asleep"},
            lambda trainer: trainer.vllm_generation.llm,
        )


@pytest.mark.parametrize(("mode", "lora"), [("server", False), ("colocated", True), ("asleep", False)])
def test_every_sequence_is_sampled_by_the_current_weights(tmp_path, model, mode, lora):
    """TRL compares each trained token's log-probability with the engine's. The second step follows an evaluation."""
    from peft import LoraConfig

    rollouts = Recorded(TASKS[:1])
    arguments = {"peft_config": LoraConfig(target_modules="all-linear") if lora else None}
    config = {"max_steps": 2, "learning_rate": 0.01, "num_generations": 8, "num_generations_eval": 1, "eval_steps": 1}
    with engine(mode, model) as (settings, engine_of):
        config |= settings | {"eval_strategy": "steps"}
        trainer = trainer_for(tmp_path, model, rollouts, config=config, eval_dataset=rollouts.dataset(), **arguments)
        trainer.train()
    steps = [log for log in trainer.state.log_history if "loss" in log]
    assert len(steps) == 2 and all(log["grad_norm"] > 0 and log[DIFFERENCE] < 1e-4 for log in steps)
    assert [each.kind for each in rollouts.played[-1].sequences] == ["root", "child", "subcall"]
    llm = engine_of(trainer)
    assert bool(llm.asleep) == (mode == "asleep")
    root = llm.calls[0]
    assert (root.temperature, root.max_tokens, root.stop) == (TEMPERATURE, 48, ["\n```\n"])


def test_the_importance_ratio_is_each_sequences_own(tmp_path, model):
    """An engine that thought each sub-call twice as likely as the trainer does halves their weight, and no other's."""

    def sampled(sequence):
        logprobs = logprobs_of(model, sequence.ids).tolist()
        logprobs[sequence.mask.index(1)] += math.log(2) * (sequence.kind == "subcall")
        return replace(sequence, logprobs=logprobs)

    episodes = [replace(episode, sequences=list(map(sampled, episode.sequences))) for episode in trees()]
    halved = {"root": 1.0, "subcall": 0.5}
    expected = expected_change(copy.deepcopy(model), episodes, ratio_of=lambda sequence: halved[sequence.kind])
    trainer = trainer_for(tmp_path, model, Replayed(episodes), config={"use_vllm": True})
    assert_same_change(change_from(trainer), expected)


@pytest.mark.parametrize("mode", ["server", "colocated"])
def test_a_plain_trainer_sends_its_sampling_settings(tmp_path, model, mode):
    from trl import GRPOTrainer

    sampling = {"top_p": 0.9, "top_k": 5, "min_p": 0.01, "repetition_penalty": 1.1}
    config = {"vllm_importance_sampling_correction": False, "num_generations": 2, "per_device_train_batch_size": 2}
    with engine(mode, model) as (settings, engine_of):
        config |= settings | sampling
        trainer = trainer_for(tmp_path, model, Recorded(TASKS[:1]), config=config, trainer_class=GRPOTrainer)
        trainer.train()
    calls = engine_of(trainer).calls
    assert len(calls) == 6 and all(vars(call).items() >= sampling.items() for call in calls)
    assert trainer.state.log_history[0]["episodes/answered"] == 1


def test_what_would_hang_or_be_biased_is_refused(tmp_path, model):
    with pytest.raises(ConfigError, match="vllm_importance_sampling_correction=False"):
        trainer_for(tmp_path, model, Recorded(), config={"use_vllm": True, "top_k": 5})
    with pytest.raises(ConfigError, match="vllm_tensor_parallel_size=1"):
        trainer_for(tmp_path, model, Recorded(), config={"use_vllm": True, "vllm_tensor_parallel_size": 2})
