"""`rlmenv train` with real trainers, on a two-layer model with SmolLM2's tokenizer."""

import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rlmenv import RLM_SYSTEM_PROMPT_BARE, ConfigError, LocalRLMRunner, ModelUnavailableError, load_model
from rlmenv.episode.repl import ReplHandle
from rlmenv.train import train
from tests.support.command import COMMAND, clean_environment, rlmenv
from tests.support.serving import serving
from tests.train.fake_vllm import FakeLLM, server_app, standing_in

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    tokenizer, folder = AutoTokenizer.from_pretrained(SMOLLM), tmp_path_factory.mktemp("base")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_the_command_resumes_after_a_kill_and_its_output_loads(tmp_path, base):
    options = {"model": str(base), "warm_start_episodes": 24, "grpo_steps": 2, "tasks_per_step": 1, "group_size": 2}
    options |= {"test_count": 2, "test_size": "2KB", "max_tokens": 8, "baseline_tokens": 128, "save_every": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    out = tmp_path / "model"
    command = [*COMMAND, "train", "--out", out, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=clean_environment()) as process:
        assert any(line.startswith("warm_start 3/6") for line in process.stderr)
        process.send_signal(signal.SIGKILL)

    said = []
    result = train(out, on_progress=said.append, **options)
    assert not any(line.startswith(("Testing before", "warm_start 1/", "warm_start 2/")) for line in said)
    assert [(test.stage, test.split, test.tasks) for test in result.tests] == [
        ("before", "test", 2),
        ("before", "unseen", 2),
        ("truncated", "test", 2),
        *((stage, split, 2) for stage in ("warm_start", "grpo") for split in ("test", "unseen")),
    ]
    curve = "".join(ElementTree.parse(out / "run" / "curve.svg").getroot().itertext())
    assert "Warm start: loss" in curve and "GRPO: mean reward" in curve  # A stage with no points has no chart.

    again = rlmenv("train", "--out", out, *flags, "--json")
    assert json.loads(again.stdout) == json.loads((out / "run" / "results.json").read_text())
    assert "Training" not in again.stderr and "Testing" not in again.stderr
    runner = LocalRLMRunner(load_model(result.model, max_tokens=4), max_iterations=1)
    assert runner.run("text", "How long is it?").messages[0]["content"] == RLM_SYSTEM_PROMPT_BARE


def weights_in(folder):
    from safetensors.torch import load_file

    return load_file(folder / "model.safetensors")


def changed(one, other):
    before, after = weights_in(one), weights_in(other)
    assert before.keys() == after.keys()
    return {name: after[name] - before[name] for name in before if not after[name].equal(before[name])}


@pytest.fixture
def short_run(tmp_path, base):
    """The flags of a run whose rubric differs from episode to episode, so that GRPO has something to learn."""
    (rubric := tmp_path / "noise.py").write_text("from random import random\nnoise = lambda *_: random()")
    options = {"out": tmp_path / "model", "model": base, "rubric": f"{rubric}:noise", "warm-start-episodes": 8}
    options |= {"grpo-steps": 2, "grpo-rate": 0.01, "tasks-per-step": 2, "group-size": 2, "max-tokens": 4}
    options |= {"test-count": 1, "test-size": "2KB", "baseline-tokens": 0, "save-every": 1}
    return ["train", "--step-rewards", *(f"--{name}={value}" for name, value in options.items())]


def test_accelerate_launches_two_processes_that_train_one_lora_and_merge_it(tmp_path, base, short_run):
    import torch

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # This flag only selects the launcher that starts several processes. With no GPU, they train on the CPU.
    launch = ["launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}", "--module", "rlmenv"]
    command = [Path(sys.executable).with_name("accelerate"), *launch, *short_run, "--lora", "--lora-rank=2", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment() | {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    assert [test["stage"] for test in json.loads(done.stdout)["tests"][::2]] == ["before", "warm_start", "grpo"]
    assert re.findall(r"^(\w+ \d/\d)", done.stderr, re.M) == ["warm_start 1/1", "grpo 1/2", "grpo 2/2"]

    out = tmp_path / "model"
    steps = changed(out / "run" / "warm_start", out)
    assert len(steps) == 14 and {int(torch.linalg.matrix_rank(step, rtol=1e-3)) for step in steps.values()} <= {1, 2}
    runner = LocalRLMRunner(load_model(f"local:{out}", max_tokens=4), max_iterations=1)
    assert runner.run("text", "Well?").messages[0]["content"] == RLM_SYSTEM_PROMPT_BARE


def test_a_server_gets_the_warm_started_weights_and_samples_the_episodes(tmp_path, base, monkeypatch):
    monkeypatch.setattr("rlmenv.train.dependencies.missing_packages", lambda *names: [])  # vLLM is stood in for.
    options = {"warm_start_episodes": 8, "grpo_steps": 1, "tasks_per_step": 1, "group_size": 2, "max_tokens": 4}
    with standing_in(), serving(server_app(engine := FakeLLM(str(base)))) as url:
        train(tmp_path / "model", model=str(base), server=url, test_count=0, max_iterations=1, **options)
    warm = tmp_path / "model" / "run" / "warm_start"
    assert len(engine.calls) == 4 and changed(base, warm)
    assert all(engine.model.get_parameter(name).equal(weight) for name, weight in weights_in(warm).items())
    assert url not in (tmp_path / "model" / "run" / "settings.json").read_text()


def test_every_stage_plays_with_the_chosen_isolation(tmp_path, base, monkeypatch):
    seen, open_repl = set(), ReplHandle.open

    async def watched(context, options, *rest, **more):
        seen.add(options.sandbox.isolation)
        return await open_repl(context, options, *rest, **more)

    monkeypatch.setattr(ReplHandle, "open", watched)
    options = {"warm_start_episodes": 1, "grpo_steps": 1, "tasks_per_step": 1, "group_size": 2, "max_tokens": 4}
    tests = {"test_count": 1, "test_size": "2KB", "baseline_tokens": 0}
    train(tmp_path / "model", model=str(base), isolation="none", **options, **tests)
    assert seen == {"none"}


def test_one_process_that_sees_two_gpus_trains_on_one(tmp_path, base, monkeypatch, caplog):
    from transformers import TrainingArguments

    set_up = TrainingArguments.__post_init__

    def with_two_gpus(arguments):
        set_up(arguments)
        arguments._n_gpu = 2  # As transformers counts them.

    monkeypatch.setattr(TrainingArguments, "__post_init__", with_two_gpus)
    options = {"warm_start_episodes": 8, "grpo_steps": 1, "tasks_per_step": 1, "group_size": 2, "max_tokens": 4}
    said = []
    train(tmp_path / "model", on_progress=said.append, model=str(base), test_count=0, **options)
    assert re.findall(r"\w+ \d/\d", "\n".join(said)) == ["warm_start 1/2", "warm_start 2/2", "grpo 1/1"]
    assert "cut a reply off at 4. Raise --max-tokens" in caplog.text


@pytest.mark.parametrize(
    ("variables", "options", "error", "message"),
    [
        ({"ACCELERATE_USE_FSDP": "true"}, {}, ConfigError, "cannot run under FSDP"),
        ({}, {"train_on": ("kids",)}, ConfigError, "train_on must list"),
        ({}, {"server": "DOWN"}, ModelUnavailableError, "127.0.0.1"),
    ],
)
def test_what_would_fail_late_is_refused_before_any_model_runs(
    tmp_path, base, monkeypatch, variables, options, error, message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with socket.socket() as unused, pytest.raises(error, match=message):
        unused.bind(("127.0.0.1", 0))
        url = {"server": f"http://127.0.0.1:{unused.getsockname()[1]}"} if "server" in options else {}
        train(tmp_path / "model", on_progress=pytest.fail, model=str(base), warm_start_episodes=1, **options | url)


def test_running_short_rows_apart_gives_the_same_update(tmp_path, base):
    import torch
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from rlmenv.train.speedups import SplittingSFTTrainer

    rows = [{"input_ids": list(range(9, 9 + n)), "labels": [-100, *range(10, 9 + n)]} for n in (4, 30, 7, 25)]
    settings = {"per_device_train_batch_size": 4, "max_steps": 1, "learning_rate": 1.0, "optim": "sgd", "bf16": False}
    settings |= {"use_cpu": True, "report_to": "none", "dataset_kwargs": {"skip_prepare_dataset": True}}
    weights, shapes = [], []
    for kind in (SFTTrainer, SplittingSFTTrainer):
        trainer = kind(str(base), SFTConfig(str(tmp_path), **settings), train_dataset=Dataset.from_list(rows))
        trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
        trainer.train()
        weights.append(trainer.model.lm_head.weight)
    assert shapes == [(4, 30), (2, 7), (2, 30)]
    assert torch.allclose(*weights, atol=1e-6) and not weights[0].equal(weights_in(base)["lm_head.weight"])
