"""`rlmenv train`."""

import contextlib
import json
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlmenv.cli import flags
from rlmenv.cli.failures import say
from rlmenv.text import printable

if TYPE_CHECKING:
    from rlmenv.train import TrainResult

_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TRL_EXPERIMENTAL_SILENCE": "1",
}


def train(
    out: Annotated[Path, typer.Option(help="The folder for the model. One that holds an unfinished run is resumed.")],
    tasks: Annotated[str | None, typer.Argument(help="Task families or a task file. Default: needle,count.")] = None,
    model: Annotated[str | None, typer.Option(help="A Hugging Face id or a folder. Default: SmolLM2-135M.")] = None,
    data: Annotated[str | None, typer.Option(help="Warm-start on this file, made by `rlmenv export`.")] = None,
    warm_start_episodes: Annotated[int | None, typer.Option(help="Scripted episodes, or 0. Default: 80.")] = None,
    warm_start_rate: Annotated[float | None, typer.Option(help="Its learning rate. Default: 2e-4.")] = None,
    grpo_steps: Annotated[int | None, typer.Option(help="Updates, or 0. Default: 20.")] = None,
    grpo_rate: Annotated[float | None, typer.Option(help="Their learning rate. Default: 2e-5.")] = None,
    tasks_per_step: Annotated[int | None, typer.Option(help="Tasks in each update. Default: 8.")] = None,
    group_size: Annotated[int | None, typer.Option(help="Episodes sampled for each task. Default: 4.")] = None,
    train_size: Annotated[str | None, typer.Option(help="A family's contexts in training. Default: 20KB.")] = None,
    test_tasks: Annotated[str | None, typer.Option(help="Default: the family's test and unseen splits.")] = None,
    test_size: Annotated[str | None, typer.Option(help="A family's contexts in tests. Default: 1MB.")] = None,
    test_count: Annotated[int | None, typer.Option(help="Tasks in each test, or 0. Default: 100.")] = None,
    baseline_tokens: Annotated[int | None, typer.Option(help="The plain model's window, or 0. Default: 1024.")] = None,
    max_iterations: Annotated[int | None, typer.Option(help="Model turns in an episode. Default: 2.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply, in tokens. Default: 64.")] = None,
    seed: Annotated[int | None, typer.Option(help="Seeds the tasks and the training. Default: 0.")] = None,
    save_every: Annotated[int | None, typer.Option(help="Steps between checkpoints. Default: 10.")] = None,
    report_to: Annotated[list[str] | None, typer.Option(help="A tracker: wandb, tensorboard, trackio...")] = None,
    as_json: flags.Json = False,
) -> None:
    """Train a local model: a supervised warm start, then GRPO, with tests before and after each."""
    given = flags.given(**locals())
    from rlmenv.train import train as run_training
    from rlmenv.train.models import keep_freed_memory

    del given["as_json"]
    if model is not None:
        given["model"] = model.removeprefix("local:")
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", category=FutureWarning)  # Between TRL and transformers; no user can act on them.
    keep_freed_memory()
    with contextlib.redirect_stdout(sys.stderr):  # What the libraries print must not spoil the result.
        result = run_training(on_progress=say, **given)
    print(json.dumps(result.to_dict()) if as_json else printable(_report(result)))


def _report(result: "TrainResult") -> str:
    lines = []
    for test in result.tests:
        reward = "none" if test.mean_reward is None else f"{test.mean_reward:5.2f}"
        interval = "" if test.interval is None else " [{:.2f}, {:.2f}]".format(*test.interval)
        families = "".join(f"  {family} {mean:.2f}" for family, mean in test.by_family.items())
        lines.append(f"{test.stage:<11}{test.split:<7}{test.tasks:>5,} tasks  reward {reward}{interval}{families}")
    return "\n".join([*lines, f"Use it with --model {result.model}"])
