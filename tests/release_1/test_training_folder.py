"""The first release's training folder opens whole, and resumes without training or testing again.

`training/` has the small files of a real run of the first release (ce22729) on a two-layer model, with `OPTIONS`. The
weights, the tokenizer and the traces are left out, and the model's path in `results.json` is made relative.
"""

import importlib.machinery
import importlib.util
import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rlmenv import ConfigError
from rlmenv.eval import read_results, read_summary
from rlmenv.train import train

STORED = Path(__file__).with_name("training")
OPTIONS = {
    "model": "base",
    "warm_start_episodes": 8,
    "grpo_steps": 2,
    "tasks_per_step": 1,
    "group_size": 2,
    "train_size": "2KB",
    "test_count": 2,
    "test_size": "2KB",
    "max_tokens": 8,
    "baseline_tokens": 128,
}


@pytest.fixture
def out(tmp_path, monkeypatch):
    """A copy of the run. The training libraries are empty stand-ins, so that any use of a model fails."""
    for name in ("torch", "transformers", "trl", "datasets", "accelerate"):
        monkeypatch.setitem(
            sys.modules, name, importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
        )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").mkdir()
    shutil.copy(STORED / "config.json", tmp_path / "base")
    return shutil.copytree(STORED, tmp_path / "model")


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_stages_tests_open_whole():
    stored = json.loads((STORED / "run" / "results.json").read_text())["tests"]
    assert len(stored) == 7
    for test in stored:
        folder = STORED / "run" / "tests" / f"{test['stage']}-{test['split']}"
        summary = read_summary(folder)
        assert (summary.mean_reward, summary.missing) == (test["mean_reward"], 0)
        assert len(list(read_results(folder))) == test["tasks"] == 2


def test_a_finished_run_resumes_without_training_or_testing_again(out):
    said = []
    result = train(out, on_progress=said.append, **OPTIONS)
    assert not [line for line in said if line.startswith(("Training", "Testing"))]

    before, after = files_in(STORED), files_in(out)
    expected = json.loads(before.pop("run/results.json")) | {"model": f"local:{out}"}
    assert json.loads(after["run/results.json"]) == json.loads(json.dumps(result.to_dict())) == expected
    assert {name: after[name] for name in before} == before
    curve = "".join(ElementTree.fromstring(after["run/curve.svg"]).itertext())
    assert "Warm start: loss" in curve and "GRPO: mean reward" in curve


def test_an_unfinished_run_goes_on_from_its_first_unfinished_stage(out):
    def stop_at_new_work(line):
        if line.startswith(("Training", "Testing")):
            raise InterruptedError(line)

    (out / "config.json").unlink()
    with pytest.raises(InterruptedError, match="Training grpo"):
        train(out, on_progress=stop_at_new_work, **OPTIONS)


@pytest.mark.parametrize(
    ("change", "named"), [({"seed": 1}, "seed was 0 and is now 1"), ({"grpo_rate": 0.5}, "grpo_rate was 2e-05")]
)
def test_other_settings_are_refused(out, change, named):
    with pytest.raises(ConfigError, match=named):
        train(out, **OPTIONS | change)
    assert files_in(out) == files_in(STORED)


def test_the_checkpoint_interval_may_change(out):
    assert len(train(out, **OPTIONS, save_every=3).tests) == 7
