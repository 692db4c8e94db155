"""The jobs that `test_trl_processes.py` runs in each of two processes: `python -m ... FOLDER SERVER_URL`."""

import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

from rlmenv import ConfigError, ModelUnavailableError, REPLRubric
from tests.train.fake_vllm import standing_in
from tests.train.tiny_models import Recorded, Replayed, change_from, share_of_up, trainer_for, trees

FOLDER, SERVER_URL = Path(sys.argv[1]), sys.argv[2]
TWO_UPDATES = {"num_iterations": 2, "max_steps": 2, "epsilon": 0.02}


def job(rollouts, *, base="tree", sharding=None, **config):
    """Each process gets one of the two groups, so with real episodes one has the short task and one the long."""
    model = AutoModelForCausalLM.from_pretrained(FOLDER / base, distributed_config=sharding)
    tokenizer = AutoTokenizer.from_pretrained(FOLDER / base)
    config = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2} | config
    trainer = trainer_for(FOLDER / "out", model, rollouts, tokenizer=tokenizer, config=config, chunk_tokens=100)
    change = change_from(trainer)
    played = getattr(rollouts, "played", [])
    shapes = {(each.outcome.turns, Counter(s.kind for s in each.sequences)["subcall"]) for each in played}
    return {"change": change, "log": trainer.state.log_history[:-1], "turns_and_subcalls": sorted(shapes)}


def judge_that_is_down_for_long_tasks(action, observation):
    if observation.metadata["task_prompt"] == "long":
        raise ModelUnavailableError("The judge is down.")
    return share_of_up(action, observation)


def main():
    real = {"max_steps": 2, "learning_rate": 0.01, "num_generations": 8, "per_device_train_batch_size": 4}
    results = {
        "replayed": job(Replayed(trees()), base="untrained"),
        "with_kl": job(Replayed(trees()), base="untrained", beta=5.0, **TWO_UPDATES),
        "own_weights": job(Recorded(), **real),
        "outage": job(Recorded(rubric=REPLRubric(judge_that_is_down_for_long_tasks))),
    }
    with standing_in():
        results["server"] = job(Recorded(), use_vllm=True, vllm_mode="server", vllm_server_base_url=SERVER_URL, **real)
        results["colocated"] = job(Recorded(), use_vllm=True, vllm_enable_sleep_mode=True, **real)
        sharded = {"base": "untrained", "sharding": DistributedConfig(fsdp_size=2)}
        with pytest.raises(ConfigError, match="vLLM server"):
            job(Replayed(trees()), **sharded)
        with mock.patch("trl.generation.vllm_generation.VLLMGeneration.sync_weights"):  # A replay samples nothing.
            settings = {"use_vllm": True, "vllm_importance_sampling_correction": False}
            results["fsdp"] = job(Replayed(trees()), **sharded, **settings, **TWO_UPDATES)
    torch.save(results, FOLDER / f"{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
