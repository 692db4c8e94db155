"""`rlmenv train` trains a local model, and shows how it did in the tests of each stage."""

import contextlib
import dataclasses
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from rlmenv.cli import flags
from rlmenv.cli.command import Command, with_flags
from rlmenv.cli.flags import option
from rlmenv.cli.models import load_shaped_reward
from rlmenv.cli.output import print_json, print_text, say
from rlmenv.errors import ConfigError
from rlmenv.train import TrainOptions, TrainResult, processes
from rlmenv.train import train as run_training
from rlmenv.train.trainers import keep_freed_memory
from rlmenv.train.types import KINDS

_ENVIRONMENT = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TRL_EXPERIMENTAL_SILENCE": "1",
}

app = flags.subcommand()


@app.command(cls=Command)
@with_flags(flags.JUDGE_SECTION | {"Sandbox": {"isolation": flags.SANDBOX["isolation"]}})
def train(
    out: Annotated[Path, typer.Option(help="The folder for the model. One that holds an unfinished run is resumed.")],
    tasks: Annotated[
        str | None, typer.Argument(help=f"Task families or a task file. Default: {TrainOptions.tasks}.")
    ] = None,
    model: Annotated[str | None, option("A Hugging Face id or a folder.", TrainOptions.model)] = None,
    data: Annotated[str | None, typer.Option(help="Warm-start on this file, made by `rlmenv export`.")] = None,
    warm_start_episodes: Annotated[
        int | None, option("Scripted episodes, or 0.", TrainOptions.warm_start_episodes)
    ] = None,
    warm_start_rate: Annotated[float | None, option("Its learning rate.", TrainOptions.warm_start_rate)] = None,
    warm_start_batch: Annotated[int | None, option("Chats in each update.", TrainOptions.warm_start_batch)] = None,
    grpo_steps: Annotated[int | None, option("Updates, or 0.", TrainOptions.grpo_steps)] = None,
    grpo_rate: Annotated[float | None, option("Their learning rate.", TrainOptions.grpo_rate)] = None,
    tasks_per_step: Annotated[int | None, option("Tasks in each update.", TrainOptions.tasks_per_step)] = None,
    group_size: Annotated[int | None, option("Episodes sampled for each task.", TrainOptions.group_size)] = None,
    train_on: Annotated[str | None, option("The sequences that GRPO learns from.", ",".join(KINDS))] = None,
    branch_at: Annotated[int | None, typer.Option(help="Fork a group's episodes before this turn.")] = None,
    lora: Annotated[bool, typer.Option("--lora", help="Train a LoRA adapter, and save the merged model.")] = False,
    lora_rank: Annotated[int | None, option("The adapter's rank.", TrainOptions.lora_rank)] = None,
    server: Annotated[str | None, typer.Option(help="The URL of a vLLM server that samples for GRPO.")] = None,
    rubric: flags.RubricSpec = None,
    step_rewards: Annotated[
        bool, typer.Option("--step-rewards", help="Train on the sum of an episode's step rewards, not on the last.")
    ] = False,
    train_size: Annotated[
        str | None, option("A family's contexts in training.", TrainOptions.train_size, metavar=flags.SIZE)
    ] = None,
    test_tasks: Annotated[str | None, option("Tasks to test on.", "the family's test and unseen splits")] = None,
    test_size: Annotated[
        str | None, option("A family's contexts in tests.", TrainOptions.test_size, metavar=flags.SIZE)
    ] = None,
    test_count: Annotated[int | None, option("Tasks in each test, or 0.", TrainOptions.test_count)] = None,
    baseline_tokens: Annotated[
        int | None, option("The plain model's window, or 0.", TrainOptions.baseline_tokens)
    ] = None,
    max_iterations: Annotated[int | None, option("Model turns in an episode.", TrainOptions.max_iterations)] = None,
    max_tokens: Annotated[int | None, option("The longest reply, in tokens.", TrainOptions.max_tokens)] = None,
    max_llm_calls: Annotated[int | None, option("Model calls in an episode.", TrainOptions.max_llm_calls)] = None,
    thinking: Annotated[
        bool | None, typer.Option("--thinking/--no-thinking", help="Switch the model's thinking on or off.")
    ] = None,
    seed: Annotated[int | None, option("Seeds the tasks and the training.", TrainOptions.seed)] = None,
    save_every: Annotated[int | None, option("Steps between checkpoints.", TrainOptions.save_every)] = None,
    report_to: Annotated[list[str] | None, typer.Option(help="A tracker: wandb, tensorboard, trackio...")] = None,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Train a local model: a supervised warm start, then GRPO, with tests before and after each."""
    options = flags.given(locals() | shared, (field.name for field in dataclasses.fields(TrainOptions)))
    if train_on is not None:
        options["train_on"] = tuple(kind.strip() for kind in train_on.split(","))
    if model is not None:
        if model.startswith("quantized:"):
            raise ConfigError("A quantized model cannot be trained. Name it as local:HUB_ID_OR_FOLDER.")
        options["model"] = model.removeprefix("local:")
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", category=FutureWarning)  # Between TRL and transformers; no user can act on them.
    keep_freed_memory()
    with contextlib.redirect_stdout(sys.stderr):  # What the libraries print must not spoil the result.
        if rubric is not None:
            options["rubric"] = load_shaped_reward(rubric, shared)
        result = run_training(out, on_progress=say, **options)
    if not processes.is_first():
        return
    if as_json:
        print_json(result.to_dict())
    else:
        print_text(_describe(result))


def _describe(result: TrainResult) -> str:
    lines = []
    for test in result.tests:
        reward = "none" if test.mean_reward is None else f"{test.mean_reward:5.2f}"
        interval = "" if test.interval is None else " [{:.2f}, {:.2f}]".format(*test.interval)
        families = "".join(f"  {family} {mean:.2f}" for family, mean in test.by_family.items())
        lines.append(f"{test.stage:<11}{test.split:<7}{test.tasks:>5,} tasks  reward {reward}{interval}{families}")
    return "\n".join([*lines, f"Use it with --model {result.model}"])
