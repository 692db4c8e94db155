"""A training run's folder: the finished model at the top, and all that led to it under `run/`."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from rlmenv.errors import ConfigError, InputError
from rlmenv.plots import Chart, Point, draw_svg
from rlmenv.run_folder import RunFolder

_SETTINGS = "settings.json"
_FREE_TO_CHANGE = {"save_every", "report_to"}
_UNLESS_STORED = {  # A folder of version 0.1.0 has none of these.
    "rubric": None,
    "step_rewards": False,
    "warm_start_batch": 4,
    "max_llm_calls": 32,
    "train_on": ["root", "child", "subcall"],
    "branch_at": None,
    "thinking": None,
    "lora": False,
    "lora_rank": 16,
    "isolation": "auto",
}


class TrainingFolder(RunFolder[dict[str, Any]]):
    """A training run's folder. Its log has the metrics of each step."""

    kind = "training run"
    subfolder = "run"
    lock_name = "lock"
    log_name = "log.jsonl"
    digest_settings: ClassVar = {
        "rubric": "the rubric, its settings or its code have changed",
        "contexts": "the tasks' files have changed",
        "task_metadata": "the tasks' metadata has changed",
    }

    def adopt(self, settings: dict[str, Any]) -> None:
        """Resume the stored run if it has these settings. Until a step or a test is stored, they may still change."""
        settings = json.loads(json.dumps(settings))
        stored = {name: value for name, value in settings.items() if (name, value) not in _UNLESS_STORED.items()}
        text = json.dumps(stored, indent=2) + "\n"
        if self._log.exists() or any(self.run.glob("tests/*/results.jsonl")):
            binding = {name: value for name, value in stored.items() if name not in _FREE_TO_CHANGE}
            if changes := self._changes(_UNLESS_STORED | self._stored_settings(), _UNLESS_STORED | binding):
                raise self._other_settings_error(changes)
        self.write(_SETTINGS, text)
        self._mend_log()

    def log_step(self, stage: str, step: int, metrics: dict[str, Any]) -> None:
        """Store the metrics of one step."""
        self._append(json.dumps({"stage": stage, "step": step, **metrics}))

    def steps(self, stage: str) -> list[dict[str, Any]]:
        """Read the metrics of each step of a stage. Of a step that a resume took again, the last try counts."""
        found = {record["step"]: record for record in self.records() if record["stage"] == stage}
        return [found[step] for step in sorted(found)]

    def save_model(self, model: Any, tokenizer: Any, target: Path) -> None:
        """Save a model in `target`. Its `config.json` arrives last, so a folder that has one has the whole model."""
        draft = self.run / ".model"
        shutil.rmtree(draft, ignore_errors=True)
        model.config.use_cache = True  # Trainers switch it off.
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        target.mkdir(exist_ok=True)
        for file in sorted(draft.iterdir(), key=lambda file: file.name == "config.json"):
            file.replace(target / file.name)
        draft.rmdir()

    def _stored_settings(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.run / _SETTINGS).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise InputError(f"{self.run / _SETTINGS} is missing or damaged. Choose another folder.") from None

    def _refuse_foreign_files(self) -> None:
        if self.path.exists() and not (self.run / self.lock_name).exists() and any(self.path.iterdir()):
            raise ConfigError(f"{self.path} is not empty, and is not a training run's folder. Choose another.")

    def _parse(self, line: bytes) -> dict[str, Any]:
        record: dict[str, Any] = json.loads(line)
        return record

    def _on_damaged_line(self, number: int) -> None:
        """Only a point of the curve is lost. Folders of version 0.1.0 also keep their torn lines."""


def has_model(path: Path) -> bool:
    """Say whether `save_model` has finished writing to `path`."""
    return (path / "config.json").exists()


def draw_curve(panels: Mapping[str, Sequence[tuple[int, float]]]) -> str:
    """Draw the training curve as SVG: a chart of values by step for each title that has any."""
    charts = [
        Chart(title=title, series={title: [Point(*point) for point in points]}, x_label="Step", y_includes=(0, 1))
        for title, points in panels.items()
        if points
    ]
    return draw_svg(*charts)
