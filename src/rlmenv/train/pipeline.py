"""This module is `rlmenv train`: test, warm start, test, GRPO, test. It skips each stage that the folder holds."""

import itertools
import json
import os
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlmenv.context import digest, digest_all
from rlmenv.errors import ConfigError, RLMEnvError
from rlmenv.eval import evaluate, read_results, read_summary
from rlmenv.llm.weights import BRIEFING_KEY, best_device, best_dtype, load_with_tokenizer, resolve_source
from rlmenv.rubrics import as_rubric
from rlmenv.rubrics.fingerprint import fingerprint
from rlmenv.rubrics.loading import load_rubric
from rlmenv.tasks import TaskSet
from rlmenv.tasks.taskset import first_release_key
from rlmenv.train import processes, trainers
from rlmenv.train.dependencies import require_server, require_trackers, require_train_extra
from rlmenv.train.distillation import write_chats
from rlmenv.train.folder import TrainingFolder, draw_curve, has_model
from rlmenv.train.policy import Policy
from rlmenv.train.recipe import TrainingData, TrainOptions
from rlmenv.train.transformers_sampler import TransformersSampler
from rlmenv.train.trl_rollouts import RLMRollouts

_BEFORE, _BASELINE, _WARM_START, _GRPO = "before", "truncated", "warm_start", "grpo"

_TEST_BATCH_SIZE = 25
_BASELINE_BATCH_SIZE = 8


@dataclass(frozen=True)
class StageResult:
    """A stage's result says how that stage's model did on one set of tasks.

    Attributes:
        stage: "before", "truncated" (the untrained model with no REPL), "warm_start" or "grpo".
        split: "test" or "unseen".
        tasks: How many were scored.
        mean_reward: `None` if none was.
        interval: The mean's 95% interval.
        by_family: The mean reward in each family.
    """

    stage: str
    split: str
    tasks: int
    mean_reward: float | None
    interval: tuple[float, float] | None
    by_family: dict[str, float]


@dataclass(frozen=True)
class TrainResult:
    """This is what `train` returns.

    Attributes:
        model: The model string that loads the trained model.
        tests: Each stage's results, in the order of the stages.
    """

    model: str
    tests: list[StageResult]

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON data."""
        return asdict(self)


def train(
    out: str | os.PathLike[str], *, on_progress: Callable[[str], None] = lambda line: None, **options: Any
) -> TrainResult:
    """Train a model into the folder `out`, or resume the run there. `options` are the fields of `TrainOptions`.

    Under `accelerate launch` every process calls this. Only the first reports progress, and has tests in its result.
    """
    chosen = TrainOptions(**options)
    if chosen.rubric is not None:
        load = load_rubric if isinstance(chosen.rubric, str) else as_rubric
        chosen = replace(chosen, rubric=load(chosen.rubric))
    resolve_source(chosen.model)
    require_train_extra(*["peft"] if chosen.lora else [])
    require_trackers(chosen.report_to)
    processes.join()
    if chosen.grpo_steps and chosen.tasks_per_step % processes.count():
        raise ConfigError(f"--tasks-per-step must be a multiple of the number of processes, {processes.count()}.")
    path = Path(out).expanduser()
    if chosen.server and chosen.grpo_steps and not has_model(path):
        require_server(chosen.server)
    data = TrainingData.gather(chosen)
    is_first = processes.is_first()
    with TrainingFolder.open(path) if is_first else nullcontext(TrainingFolder(path)) as folder:
        if is_first:
            folder.adopt(_settings(chosen, data))
        return _Pipeline(chosen, data, folder, on_progress).run()


def _settings(options: TrainOptions, data: TrainingData) -> dict[str, Any]:
    """All that decides a run's results, as JSON data. Only a user's rubric reads the tasks' metadata."""
    flags = {"step_rewards": bool(options.step_rewards), "lora": bool(options.lora)}
    settings = vars(options) | flags | {"materials": data.fingerprint}
    del settings["server"]  # Its address may change, and may hold a key.
    tasks = list(itertools.chain(data.grpo_tasks or (), *data.tests.values()))
    if keys := [task.context_key for task in tasks if task.context_key != first_release_key(task)]:
        settings["contexts"] = digest(keys)  # "materials" covers only what the first release could read.
    if options.rubric is not None:
        settings["rubric"] = digest(sorted(map(list, fingerprint(options.rubric).items())))
        settings["task_metadata"] = digest_all(dict(task.metadata) for task in tasks)
    return settings


class _Pipeline:
    """The stages of one training run."""

    def __init__(
        self, options: TrainOptions, data: TrainingData, folder: TrainingFolder, on_progress: Callable[[str], None]
    ) -> None:
        self._options, self._data, self._folder, self._on_progress = options, data, folder, on_progress
        self._results: list[StageResult] = []

    def run(self) -> TrainResult:
        options, data, folder = self._options, self._data, self._folder
        model = options.model
        rollouts = None
        if data.grpo_tasks is not None:  # Made first, so that its errors and warnings come before any long wait.
            rollouts = RLMRollouts(
                data.grpo_tasks,
                max_iterations=options.max_iterations,
                max_llm_calls=options.max_llm_calls,
                max_tokens=options.max_tokens,
                rubric=options.rubric,
                step_rewards=bool(options.step_rewards),
                train_on=options.train_on,
                branch_at=options.branch_at,
                isolation=options.isolation,
            )
        self._test(_BEFORE, model)
        if options.baseline_tokens:
            self._test(_BASELINE, model)
        if data.chats:
            target = folder.run / _WARM_START if options.grpo_steps else folder.path
            if processes.is_first():
                write_chats(folder.run / "warm_start.jsonl", data.scripted)
            model = self._train(_WARM_START, trainers.warm_start, data.chats, model, target)
            self._test(_WARM_START, model)
        if rollouts is not None:
            model = self._train(_GRPO, trainers.grpo, rollouts, model, folder.path)
            self._test(_GRPO, model)
        result = TrainResult(f"local:{folder.path.absolute()}", self._results)
        if processes.is_first():
            self._store(result)
        return result

    def _store(self, result: TrainResult) -> None:
        panels = {
            "Warm start: loss": self._points(_WARM_START, "loss"),
            "GRPO: mean reward of the sampled episodes": self._points(_GRPO, "reward"),
        }
        self._folder.write("curve.svg", draw_curve(panels))
        self._folder.write("results.json", json.dumps(result.to_dict(), indent=2) + "\n")

    def _train(self, stage: str, fit: Callable[..., Any], examples: Any, source: str, target: Path) -> str:
        """Train the model `source` into the folder `target`, unless that is done, and return the folder."""
        checkpoints, is_first = self._folder.run / "checkpoints" / stage, processes.is_first()
        processes.wait_for_all()
        if not has_model(target):
            if is_first:
                last = trainers.last_checkpoint(checkpoints)
                self._on_progress(f"Training {stage}" + (f", from {last.name}" if last else ""))
            model, tokenizer = trainers.load_for_training(source, lora=bool(self._options.lora))
            if self._data.briefing is not None:
                setattr(model.config, BRIEFING_KEY, self._data.briefing)
            trained = fit(model, tokenizer, examples, self._options, checkpoints, partial(self._log_step, stage))
            if is_first:
                self._folder.save_model(trained, tokenizer, target)
        if is_first:
            shutil.rmtree(checkpoints, ignore_errors=True)
        return str(target)

    def _log_step(self, stage: str, step: int, steps: int, metrics: dict[str, Any]) -> None:
        self._folder.log_step(stage, step, {"time": round(time.time(), 1), **metrics})
        shown = "reward" if stage == _GRPO else "loss"
        self._on_progress(f"{stage} {step}/{steps}: {shown} {metrics[shown]:.3f}")

    def _points(self, stage: str, metric: str) -> list[tuple[int, float]]:
        return [(record["step"], record[metric]) for record in self._folder.steps(stage)]

    def _test(self, stage: str, model: str) -> None:
        """Evaluate `model` greedily on each test set. Stored results are kept, and the model loads only for others."""
        if not processes.is_first():
            return
        loaded = None
        for split, tasks in self._data.tests.items():
            if stage == _BASELINE and split != "test":
                continue
            out = self._folder.run / "tests" / f"{stage}-{split}"
            if not _is_complete(out):
                self._on_progress(f"Testing {stage} on {len(tasks):,} {split} tasks")
                loaded = loaded or load_for_evaluation(model)
                _evaluate(*loaded, stage, tasks, self._options, out)
            result = _read_stage(stage, split, tasks, out)
            self._results.append(result)
            if result.mean_reward is not None:
                self._on_progress(f"{stage}: reward {result.mean_reward:.2f} on {result.tasks:,} {split} tasks")


def load_for_evaluation(model: str) -> tuple[Any, Any]:
    """Load a model and its tokenizer for batched generation, in the precision in which `rlmenv ask` runs it."""
    from rlmenv.train.speedups import GROUPED_ATTENTION

    loaded, tokenizer = load_with_tokenizer(model, dtype=best_dtype(best_device()))
    if best_device() == "cpu" and loaded.config._attn_implementation == "sdpa":
        loaded.set_attn_implementation(GROUPED_ATTENTION)
    return loaded, tokenizer


def _is_complete(out: Path) -> bool:
    return (out / "summary.json").exists() and not ((summary := read_summary(out)).missing or summary.errors)


def _evaluate(model: Any, tokenizer: Any, stage: str, tasks: TaskSet, options: TrainOptions, out: Path) -> None:
    batch_size = _BASELINE_BATCH_SIZE if stage == _BASELINE else _TEST_BATCH_SIZE
    with TransformersSampler(model, tokenizer, temperature=0.0, batch_size=batch_size) as sampler:
        policy = Policy(
            sampler, tokenizer, chat_template_kwargs=options.template_variables, max_tokens=options.max_tokens
        )
        policy.model = stage  # Not a path, so that the run's folder can be moved.
        window = min(options.baseline_tokens, policy.context_window or options.baseline_tokens)
        method: dict[str, Any] = {"methods": "plain", "context_window": window} if stage == _BASELINE else {}
        summary = evaluate(
            tasks,
            policy,
            out=out,
            concurrency=2 * batch_size,
            max_iterations=options.max_iterations,
            max_llm_calls=options.max_llm_calls,
            max_batch_workers=batch_size,
            seed=options.seed,
            rubric=options.rubric,
            isolation=options.isolation,
            **method,
        )
    if summary.errors:
        cause = next(iter(summary.error_messages))
        raise RLMEnvError(f"{summary.errors:,} test episodes failed ({cause}). Run the same command to try them again.")


def _read_stage(stage: str, split: str, tasks: TaskSet, out: Path) -> StageResult:
    rewards = defaultdict(list)
    for result in read_results(out):
        if result.reward is not None and (family := tasks[result.position].metadata.get("family")):
            rewards[str(family)].append(result.reward)
    summary = read_summary(out)
    by_family = {family: statistics.fmean(values) for family, values in sorted(rewards.items())}
    return StageResult(stage, split, summary.tasks, summary.mean_reward, summary.interval, by_family)
