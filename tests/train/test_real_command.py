"""`rlmenv train` with real trainers, on a two-layer model with SmolLM2's tokenizer."""

import json
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from rlmenv import RLM_SYSTEM_PROMPT_BARE, LocalRLMRunner, load_model
from rlmenv.train import train
from tests.support.command import COMMAND, clean_environment, rlmenv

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
