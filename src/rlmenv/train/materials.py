"""The tasks and conversations of a training run, gathered and checked before any model loads."""

from dataclasses import dataclass
from typing import Any

from rlmenv.errors import ConfigError, InputError
from rlmenv.rlm import prompts
from rlmenv.tasks import FAMILIES, TaskSet, load_tasks
from rlmenv.tasks.digests import digest
from rlmenv.train.distillation import read_chats
from rlmenv.train.options import TrainOptions
from rlmenv.train.scripted import scripted_conversations
from rlmenv.types import Message

_BRIEFINGS = {
    prompts.RLM_SYSTEM_PROMPT: "full",
    prompts.RLM_SYSTEM_PROMPT_COMPACT: "compact",
    prompts.RLM_SYSTEM_PROMPT_BARE: "bare",
}


@dataclass(frozen=True)
class Materials:
    """`scripted` has the rows behind `chats` if the solvers wrote them. `briefing` is the one that `chats` use."""

    scripted: list[dict[str, Any]]
    chats: list[list[Message]]
    briefing: str | None
    grpo_tasks: TaskSet | None
    tests: dict[str, TaskSet]

    @classmethod
    def of(cls, options: TrainOptions) -> "Materials":
        episodes = 0 if options.data else options.warm_start_episodes
        if not (options.data or episodes or options.grpo_steps):
            raise ConfigError("There is nothing to train. Give --warm-start-episodes, --data or --grpo-steps.")
        wanted = episodes + options.grpo_steps * options.tasks_per_step
        tasks = _load(options.tasks, "train", max(1, wanted), options.train_size, options.seed)
        tests = _test_sets(options, tasks)
        scripted = list(scripted_conversations(tasks[:episodes]))
        if episodes and not scripted:
            raise ConfigError(f"The scripted solvers solved none of {tasks.name}. Give --data FILE instead.")
        chats = read_chats(options.data) if options.data else [row["messages"] for row in scripted]
        if options.grpo_steps and len(tasks[episodes:]) < options.tasks_per_step:
            raise ConfigError(f"{tasks.name} has fewer tasks than --tasks-per-step. Lower that, or add tasks.")
        briefing = _briefing_of(chats) if chats else None
        return cls(scripted, chats, briefing, tasks[episodes:] if options.grpo_steps else None, tests)

    @property
    def fingerprint(self) -> str:
        sets = [self.grpo_tasks, *self.tests.values()]
        return digest([self.chats, [tasks.fingerprint for tasks in sets if tasks]])


def _is_family(source: str) -> bool:
    return all(name.strip() in FAMILIES for name in source.partition("?")[0].split(","))


def _load(source: str, split: str, count: int, size: str, seed: int) -> TaskSet:
    if _is_family(source):
        return load_tasks(source, split=split, count=count, sizes=size, seed=seed)
    return load_tasks(source) if split == "train" else load_tasks(source)[:count]


def _test_sets(options: TrainOptions, training: TaskSet) -> dict[str, TaskSet]:
    if not options.test_count:
        return {}
    source = options.test_tasks or options.tasks
    splits = ("test", "unseen") if _is_family(source) else ("test",)
    sets = {split: _load(source, split, options.test_count, options.test_size, options.seed) for split in splits}
    trained_on = {(task.task_prompt, task.context_key) for task in training}
    for task in (task for tasks in sets.values() for task in tasks):
        if (task.task_prompt, task.context_key) in trained_on:
            raise ConfigError(
                f"The task {task.id!r} would be both trained and tested on. Give other tasks as --test-tasks, "
                "or skip the tests with --test-count 0."
            )
    return sets


def _briefing_of(chats: list[list[Message]]) -> str:
    """The trained model declares this, so that it is later prompted as it was taught."""
    found = {
        next((name for prompt, name in _BRIEFINGS.items() if chat[0]["content"].startswith(prompt)), None)
        for chat in chats
    }
    if len(found) > 1 or (briefing := found.pop()) is None:
        raise InputError(
            "Every warm-start conversation must open with the same built-in system prompt, since the trained model "
            "will be given that one. Export the traces of one teacher, run with no system prompt of its own."
        )
    return briefing
