"""The parts of `rlmenv train` that need no model."""

import contextlib
import json
import re
import subprocess
import sys
from dataclasses import fields, replace
from inspect import signature
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rlmenv import (
    RLM_SYSTEM_PROMPT,
    RLM_SYSTEM_PROMPT_BARE,
    RLM_SYSTEM_PROMPT_COMPACT,
    ConfigError,
    InputError,
    LLMClient,
    LocalRLMRunner,
)
from rlmenv.cli.train import app
from rlmenv.cli.train import train as train_command
from rlmenv.llm.weights import declared_briefing
from rlmenv.rubrics import as_rubric
from rlmenv.tasks import load_tasks
from rlmenv.train import TrainOptions, TrainResult, train
from rlmenv.train.folder import TrainingFolder
from rlmenv.train.pipeline import _settings
from rlmenv.train.recipe import TrainingData
from rlmenv.train.solvers import SOLVERS, scripted_conversations
from rlmenv.train.trainers import last_checkpoint
from tests.train.fakes import COUNT

SMALL = TrainOptions(warm_start_episodes=2, grpo_steps=1, tasks_per_step=2, test_count=2, train_size="2KB")


@pytest.fixture
def texts(tmp_path):
    rows = [f"Parcel {n} never came,delivery\nI paid {n} times,billing\nCard {n} is lost,lost card" for n in range(40)]
    (path := tmp_path / "texts.csv").write_text("\n".join(["text,label", *rows]))
    return path


@pytest.mark.parametrize("family", SOLVERS)
def test_a_solver_earns_the_full_reward_in_every_training_wording(family, texts):
    tasks = load_tasks(family, split="train", count=150, sizes="3KB", csv=texts)
    wordings = {(task.metadata["kind"], task.metadata["wording"]): task for task in tasks}
    rows = list(scripted_conversations(wordings.values()))
    roots = [row for row in rows if row["messages"][0]["role"] == "system"]
    assert [row["task_id"] for row in roots] == [task.id for task in wordings.values()]
    assert {row["model"] for row in rows} == {"scripted"}


def test_each_subcall_about_a_training_text_is_taught_once_with_its_true_label(texts):
    options = replace(SMALL, tasks=f"labels?csv={texts}", warm_start_episodes=6, test_size="2KB")
    with pytest.raises(ConfigError, match="--max-llm-calls is 9"):
        TrainingData.gather(replace(options, max_llm_calls=9))
    data = TrainingData.gather(replace(options, max_llm_calls=99))
    calls = [(ask["content"], reply["content"]) for ask, reply in (chat for chat in data.chats if len(chat) == 2)]
    labels = {"Parcel": "delivery", "I": "billing", "Card": "lost card"}
    taught = [prompt.partition("Text: ")[2] for prompt, _ in calls]
    assert len(set(calls)) == len(calls) > 20 and data.briefing == "bare"
    assert [reply for _, reply in calls] == [labels[text.split()[0]] for text in taught]
    assert not any(f"Text: {text}\n" in data.tests["test"][0].load_context() for text in taught)


def test_a_solver_does_not_know_the_expected_answer():
    assert not list(scripted_conversations([replace(COUNT, expected_answer=COUNT.expected_answer + 1)]))


def test_the_stages_train_on_different_tasks_and_none_is_tested_on():
    data = TrainingData.gather(SMALL)
    ids = [row["task_id"] for row in data.scripted] + [task.id for task in data.grpo_tasks]
    assert len(set(ids)) == 4 and all("-train-2KB-" in task_id for task_id in ids)
    assert [tasks[0].id for tasks in data.tests.values()] == ["needle-test-1MB-0-0", "needle-unseen-1MB-0-0"]
    assert data.briefing == "bare"


def test_tasks_from_a_file_need_tests_and_data_of_their_own(tmp_path):
    rows = [{"id": n, "task_prompt": f"Q{n}?", "expected_answer": "a", "context": "text"} for n in range(3)]
    (tasks := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = replace(SMALL, tasks=str(tasks))
    with pytest.raises(ConfigError, match="both trained and tested"):
        TrainingData.gather(options)
    with pytest.raises(ConfigError, match="No scripted solver"):
        TrainingData.gather(replace(options, test_count=0))

    def with_data(*prompts):
        chats = [[{"role": "system", "content": text}, {"role": "assistant", "content": "x"}] for text in prompts]
        (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
        return TrainingData.gather(replace(options, test_count=0, data=str(data)))

    assert with_data(RLM_SYSTEM_PROMPT).briefing == "full"
    former = json.loads((Path(__file__).parents[1] / "release_1" / "prompts.json").read_text())
    assert [with_data(prompt).briefing for prompt in former.values()] == ["full", "full", "compact", "bare"]
    with pytest.raises(InputError, match="same built-in system prompt"):
        with_data(RLM_SYSTEM_PROMPT, RLM_SYSTEM_PROMPT_BARE)


class Trained(LLMClient):
    small = True

    async def complete(self, prompt, **kwargs):
        return "FINAL(1)"


@pytest.mark.parametrize(
    ("declared", "prompt"),
    [("bare", RLM_SYSTEM_PROMPT_BARE), ("full", RLM_SYSTEM_PROMPT), (None, RLM_SYSTEM_PROMPT_COMPACT), ("new", None)],
)
def test_a_model_is_briefed_as_its_config_declares(tmp_path, declared, prompt):
    (tmp_path / "config.json").write_text(json.dumps({"rlmenv_briefing": declared} if declared else {}))
    model = Trained()
    model.briefing = declared_briefing(str(tmp_path))
    if prompt is None:
        with pytest.raises(ConfigError, match="rlmenv_briefing"):
            LocalRLMRunner(model).run("text", "Well?")
    else:
        assert LocalRLMRunner(model).run("text", "Well?").messages[0]["content"] == prompt


@contextlib.contextmanager
def opened(path, settings):
    with TrainingFolder.open(path) as folder:
        folder.adopt(settings)
        yield folder


def test_a_folder_resumes_only_its_own_run(tmp_path):
    with opened(tmp_path, {"seed": 5}):
        pass  # Nothing was done, so the settings may still change.
    with opened(tmp_path, {"seed": 0, "save_every": 1}) as folder:
        for step in (1, 2):
            folder.log_step("grpo", step, {"reward": 0.0})
        with pytest.raises(ConfigError, match="Another training run"), opened(tmp_path, {"seed": 0}):
            pass
    with (tmp_path / "run" / "log.jsonl").open("a") as log:
        log.write('{"stage": "gr')
    with pytest.raises(ConfigError, match="seed was 0 and is now 1"), opened(tmp_path, {"seed": 1}):
        pass
    with opened(tmp_path, {"seed": 0, "save_every": 9}) as folder:
        folder.log_step("grpo", 2, {"reward": 1.0})
        assert [record["reward"] for record in folder.steps("grpo")] == [0.0, 1.0]


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ConfigError, match="not empty"), opened(tmp_path, {}):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_a_checkpoint_that_was_cut_off_is_passed_over(tmp_path):
    for step in (9, 10, 11):
        (tmp_path / f"checkpoint-{step}").mkdir()
    for step in (9, 10):
        (tmp_path / f"checkpoint-{step}" / "whole").touch()
    assert last_checkpoint(tmp_path).name == "checkpoint-10"


def test_a_missing_extra_names_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[train\]"'):
        train(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "accepted", "refused"),
    [
        ("seed", 2**32 - 1, 2**32),
        ("seed", 0, -1),
        ("group_size", 2, 1),
        ("grpo_steps", 0, True),
        ("max_tokens", 1, 0),
        ("grpo_rate", 1, 0.0),
        ("isolation", "strict", "some"),
    ],
)
def test_a_value_that_the_trainer_would_refuse_is_refused_first(name, accepted, refused):
    assert getattr(TrainOptions(**{name: accepted}), name) == accepted
    with pytest.raises(ConfigError, match=f"{name} must be"):
        TrainOptions(**{name: refused})


def test_the_command_offers_every_option_and_states_its_true_default():
    parameters = signature(train_command).parameters
    for field in fields(TrainOptions):
        stated = re.search(r"Default: (\S+)\.$", parameters[field.name].annotation.__metadata__[0].help)
        if isinstance(field.default, int | float):
            assert float(stated[1]) == field.default


def test_the_command_passes_isolation_on(monkeypatch, tmp_path):
    given = {}
    monkeypatch.setattr(
        "rlmenv.cli.train.run_training", lambda out, **options: given.update(options) or TrainResult("local:m", [])
    )
    monkeypatch.setattr("rlmenv.cli.train.keep_freed_memory", lambda: None)
    monkeypatch.setattr("rlmenv.cli.train._ENVIRONMENT", {})
    result = CliRunner().invoke(app, ["--out", str(tmp_path), "--isolation", "strict", "--no-config"])
    assert (result.exit_code, given["isolation"]) == (0, "strict")


def test_importing_loads_no_torch():
    code = "import sys, rlmenv.train; sys.exit(bool({'torch', 'trl', 'transformers', 'datasets'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_folder_is_bound_to_its_rubrics_code_and_to_step_rewards(tmp_path):
    def settings(source=None, **options):
        exec(source or "score = None", names := {})
        chosen = replace(SMALL, rubric=source and as_rubric(names["score"]), **options)
        return _settings(chosen, TrainingData([], [], None, None, {}))

    one, other = (f"def score(action, observation): return {value}" for value in (1, 2))
    runs = [settings(), settings(step_rewards=True), settings(one), settings(other)]
    for number, first in enumerate(runs):
        with opened(tmp_path / str(number), first) as folder:
            folder.log_step("grpo", 1, {"reward": 0.0})
        for changed in (run for run in runs if run is not first):
            with pytest.raises(ConfigError, match=r"rubric|step_rewards"), opened(folder.path, changed):
                pass
    with opened(tmp_path / "2", settings(one)) as folder:
        assert len(folder.steps("grpo")) == 1
