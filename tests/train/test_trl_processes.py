"""`RLMTrainer` under DDP and FSDP, in two real processes that talk through gloo on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlmenv import ConfigError
from tests.support.serving import serving, wait_until
from tests.train.fake_vllm import FakeLLM, server_app
from tests.train.tiny_models import (
    Recorded,
    assert_same_change,
    expected_change,
    saved_tree_model,
    small_tokenizer,
    tiny_model,
    trainer_for,
    trees,
)

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]

TWO_UPDATES = {"steps": 2, "epsilon": 0.02}


def environment_of(rank, port):
    group = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    group |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    group |= {"TRL_EXPERIMENTAL_SILENCE": 1, "CI": 1}
    return os.environ | {name: str(value) for name, value in group.items()}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each process saw of the jobs in `two_processes.py`. They share one launch, which is most of their time."""
    import torch

    folder = tmp_path_factory.mktemp("ranks")
    saved_tree_model(folder / "tree")
    tiny_model(small_tokenizer()).save_pretrained(folder / "untrained")
    small_tokenizer().save_pretrained(folder / "untrained")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with serving(server_app(FakeLLM(str(folder / "tree")))) as url:
        command, root = [sys.executable, "-m", "tests.train.two_processes", folder, url], Path(__file__).parents[2]
        processes = [subprocess.Popen(command, cwd=root, env=environment_of(rank, port)) for rank in range(2)]
        try:
            wait_until(lambda: any(codes := [each.poll() for each in processes]) or None not in codes, timeout_s=800)
        finally:
            for process in processes:
                process.kill()
        assert [process.wait() for process in processes] == [0, 0]
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    ("job", "loss"), [("replayed", {}), ("with_kl", TWO_UPDATES | {"beta": 5.0}), ("fsdp", TWO_UPDATES)]
)
def test_two_processes_make_the_update_that_one_would(ranks, job, loss):
    """The second process's group has no advantages, so without a KL term it has nothing to train on."""
    expected = expected_change(tiny_model(small_tokenizer()), trees(), **loss)
    assert ranks[0][job]["change"].equal(ranks[1][job]["change"])
    assert_same_change(ranks[0][job]["change"], expected)


@pytest.mark.parametrize("job", ["own_weights", "server", "colocated"])
def test_processes_whose_episodes_differ_end_with_equal_weights(ranks, job):
    first, second = (rank[job] for rank in ranks)
    assert (first["turns_and_subcalls"], second["turns_and_subcalls"]) == ([(1, 1)], [(2, 5)])
    assert first["change"].any() and first["change"].equal(second["change"])
    if job != "own_weights":  # No process sampled before the engine had the new weights.
        assert [log["sampling/sampling_logp_difference/max"] < 1e-4 for log in first["log"]] == [True, True]


def test_training_goes_on_when_every_episode_of_one_process_is_unscored(ranks):
    first, second = (rank["outage"] for rank in ranks)
    assert first["log"][0]["episodes/unscored"] == 0.5 and first["change"].equal(second["change"])


@pytest.mark.usefixtures("quiet_trl")
@pytest.mark.parametrize("sharding", ["fsdp", "zero3"])
def test_sharded_weights_are_refused_without_vllm(tmp_path, monkeypatch, sharding):
    """accelerate starts neither on a CPU, so the trainer is only told that it is on."""
    from trl import GRPOTrainer

    trainer = trainer_for(tmp_path, tiny_model(small_tokenizer()), rollouts := Recorded(), trainer_class=GRPOTrainer)
    if sharding == "fsdp":
        trainer.is_fsdp_enabled = True
    else:
        monkeypatch.setattr(type(trainer.accelerator.state), "deepspeed_plugin", SimpleNamespace(zero_stage=3))
    with pytest.raises(ConfigError, match='vllm_mode="server"'):
        rollouts(["short"], trainer)
