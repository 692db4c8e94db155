"""`rlmenv train`: test, warm start, test, GRPO, test. Each stage that the folder already holds is passed over."""

import json
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rlmenv.llm.local_files import BRIEFING_KEY, resolve_source
from rlmenv.train import trainers
from rlmenv.train.curve import draw_curve
from rlmenv.train.distillation import write_chats
from rlmenv.train.extra import require_trackers, require_train_extra
from rlmenv.train.folder import RunFolder, has_model
from rlmenv.train.materials import Materials
from rlmenv.train.models import load_for_training
from rlmenv.train.options import TrainOptions
from rlmenv.train.rollouts import RLMRollouts
from rlmenv.train.testing import BASELINE, StageResult, run_tests

BEFORE, WARM_START, GRPO = "before", "warm_start", "grpo"


@dataclass(frozen=True)
class TrainResult:
    """What `train` gives: `model`, the string that loads the trained model, and its `tests` in order."""

    model: str
    tests: list[StageResult]

    def to_dict(self) -> dict[str, Any]:
        """As JSON data."""
        return asdict(self)


def train(
    out: str | os.PathLike[str], *, on_progress: Callable[[str], None] = lambda line: None, **options: Any
) -> TrainResult:
    """Train a model into the folder `out`, or resume the run there. `options` are the fields of `TrainOptions`."""
    chosen = TrainOptions(**options)
    resolve_source(chosen.model)
    require_train_extra()
    require_trackers(chosen.report_to)
    materials = Materials.of(chosen)
    settings = asdict(chosen) | {"materials": materials.fingerprint}
    with RunFolder.open(Path(out).expanduser(), settings) as folder:
        return _Run(chosen, materials, folder, on_progress).finish()


class _Run:
    def __init__(self, options: TrainOptions, materials: Materials, folder: RunFolder, say: Callable[[str], None]):
        self._options, self._materials, self._folder, self._say = options, materials, folder, say
        self._tests: list[StageResult] = []

    def finish(self) -> TrainResult:
        options, materials, folder = self._options, self._materials, self._folder
        model = options.model
        self._test(BEFORE, model)
        if options.baseline_tokens:
            self._test(BASELINE, model)
        if materials.chats:
            target = folder.run / WARM_START if options.grpo_steps else folder.path
            write_chats(folder.run / "warm_start.jsonl", materials.scripted)
            model = self._train(WARM_START, trainers.warm_start, materials.chats, model, target)
        if materials.grpo_tasks is not None:
            limits: dict[str, Any] = {"max_iterations": options.max_iterations, "max_tokens": options.max_tokens}
            model = self._train(GRPO, trainers.grpo, RLMRollouts(materials.grpo_tasks, **limits), model, folder.path)
        result = TrainResult(f"local:{folder.path.absolute()}", self._tests)
        panels = {
            "Warm start: loss": self._points(WARM_START, "loss"),
            "GRPO: mean reward of the sampled episodes": self._points(GRPO, "reward"),
        }
        folder.write("curve.svg", draw_curve(panels))
        folder.write("results.json", json.dumps(result.to_dict(), indent=2) + "\n")
        return result

    def _train(self, stage: str, fit: Callable[..., None], data: Any, source: str, target: Path) -> str:
        """Train the model `source` into `target`, and test it."""
        checkpoints = self._folder.run / "checkpoints" / stage
        if not has_model(target):
            last = trainers.last_checkpoint(checkpoints)
            self._say(f"Training {stage}" + (f", from {last.name}" if last else ""))
            model, tokenizer = load_for_training(source)
            if self._materials.briefing is not None:
                setattr(model.config, BRIEFING_KEY, self._materials.briefing)
            fit(model, tokenizer, data, self._options, checkpoints, partial(self._log_step, stage))
            self._folder.save_model(model, tokenizer, target)
            del model
        shutil.rmtree(checkpoints, ignore_errors=True)
        self._test(stage, str(target))
        return str(target)

    def _test(self, stage: str, model: str) -> None:
        sets = {split: tasks for split, tasks in self._materials.tests.items() if stage != BASELINE or split == "test"}
        for tested in run_tests(stage, model, sets, self._options, self._folder.run / "tests", self._say):
            self._tests.append(tested)
            if tested.mean_reward is not None:
                self._say(f"{stage}: reward {tested.mean_reward:.2f} on {tested.tasks:,} {tested.split} tasks")

    def _log_step(self, stage: str, step: int, steps: int, metrics: dict[str, Any]) -> None:
        self._folder.log_step(stage, step, {"time": round(time.time(), 1), **metrics})
        shown = "reward" if stage == GRPO else "loss"
        self._say(f"{stage} {step}/{steps}: {shown} {metrics[shown]:.3f}")

    def _points(self, stage: str, metric: str) -> list[tuple[int, float]]:
        return [(record["step"], record[metric]) for record in self._folder.steps(stage)]
