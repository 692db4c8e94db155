"""This module holds a training run's options, and gathers and checks the data that they name before a model loads."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from pydantic import Field, StrictInt

from rlmenv.context import digest
from rlmenv.errors import ConfigError, InputError
from rlmenv.options import Amount, Checked, Count, CountOrZero
from rlmenv.rlm.prompts import BRIEFING_OF_OPENING
from rlmenv.rubrics.settings import Flag
from rlmenv.sandbox.limits import Isolation, SandboxOptions
from rlmenv.tasks import TaskSet, load_tasks
from rlmenv.tasks.loader import families_in
from rlmenv.tasks.taskset import first_release_fingerprint
from rlmenv.train.distillation import read_chats
from rlmenv.train.solvers import scripted_conversations
from rlmenv.train.types import KINDS, Kind
from rlmenv.types import Message

_GroupSize: TypeAlias = Annotated[StrictInt, Field(ge=2, description="a whole number of at least 2")]
# transformers seeds NumPy, which takes no larger seed.
_Seed: TypeAlias = Annotated[StrictInt, Field(ge=0, lt=2**32, description=f"a whole number from 0 to {2**32 - 1}")]


@dataclass(frozen=True)
class TrainOptions(Checked):
    """These are the options of `train`. The defaults suit a model of about 135M parameters on a CPU.

    Attributes:
        tasks: A source for `load_tasks`. A family trains on its train split, and is tested on the other two.
        model: A Hugging Face id or a folder.
        test_tasks: Tasks to test on instead. Tasks from a file need them, or `test_count=0`.
        data: Chat JSON Lines for the warm start, in place of the scripted solvers'.
        train_size: The size of a family's contexts in training.
        test_size: The size of a family's contexts in tests.
        test_count: The tasks in each test set. 0 skips the tests.
        baseline_tokens: The window that the plain model is given. 0 leaves that baseline out.
        warm_start_episodes: Scripted episodes to learn from. 0 skips the warm start, unless there is `data`.
        warm_start_rate: The warm start's learning rate.
        grpo_steps: GRPO's updates. 0 skips GRPO.
        grpo_rate: GRPO's learning rate.
        group_size: Episodes sampled for each task.
        tasks_per_step: Tasks in each update.
        max_iterations: The turns of an episode, in training and in tests.
        max_tokens: The longest reply.
        seed: Seeds the tasks and the training.
        save_every: Steps between checkpoints.
        report_to: transformers' names of trackers, such as "tensorboard".
        rubric: Scores GRPO's episodes and the tests, in place of each task's metric. Text is read as `--rubric` is.
        step_rewards: If true, GRPO trains on the sum of an episode's step rewards, and not on the last one.
        warm_start_batch: Conversations in each of the warm start's updates, on each device.
        max_llm_calls: The model calls of an episode's whole tree, in training and in tests.
        train_on: The kinds of sequence that GRPO learns from.
        branch_at: The turn before which the episodes of a group fork. They share the turns before it.
        thinking: Whether the model thinks, for a chat template that reads `enable_thinking`.
        lora: If true, each stage trains a LoRA adapter, and merges it into the model that it saves.
        lora_rank: The adapter's rank.
        server: The URL of a vLLM server that samples GRPO's episodes, and is sent the weights after each update.
        isolation: The sandbox's isolation in every stage: "auto", "strict" or "none".
    """

    tasks: str = "needle,count"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    test_tasks: str | None = None
    data: str | None = None
    train_size: str = "20KB"
    test_size: str = "1MB"
    test_count: CountOrZero = 100
    baseline_tokens: CountOrZero = 1024
    warm_start_episodes: CountOrZero = 80
    warm_start_rate: Amount = 2e-4
    grpo_steps: CountOrZero = 20
    grpo_rate: Amount = 2e-5
    group_size: _GroupSize = 4
    tasks_per_step: Count = 8
    max_iterations: Count = 2
    max_tokens: Count = 64
    seed: _Seed = 0
    save_every: Count = 10
    report_to: tuple[str, ...] = ()
    rubric: Any = None
    step_rewards: Flag | None = None
    warm_start_batch: Count = 4
    max_llm_calls: Count = 32
    train_on: tuple[Kind, ...] = KINDS
    branch_at: Count | None = None
    thinking: Flag | None = None
    lora: Flag | None = None
    lora_rank: Count = 16
    server: str | None = None
    isolation: Isolation = SandboxOptions.isolation

    @property
    def template_variables(self) -> dict[str, Any]:
        """What the chat template is given, in training and in tests."""
        return {} if self.thinking is None else {"enable_thinking": self.thinking}


@dataclass(frozen=True)
class TrainingData:
    """This is everything that a run trains and tests on.

    Attributes:
        scripted: The rows behind `chats`, if the scripted solvers wrote them.
        chats: The warm start's conversations.
        briefing: The form of system prompt that `chats` use.
        grpo_tasks: The tasks for GRPO, unless it is skipped.
        tests: The test sets, by the name of their split.
    """

    scripted: list[dict[str, Any]]
    chats: list[list[Message]]
    briefing: str | None
    grpo_tasks: TaskSet | None
    tests: dict[str, TaskSet]

    @classmethod
    def gather(cls, options: TrainOptions) -> "TrainingData":
        """Load the tasks and write or read the conversations. No task is both trained and tested on."""
        episodes = 0 if options.data else options.warm_start_episodes
        if not (options.data or episodes or options.grpo_steps):
            raise ConfigError("There is nothing to train. Give --warm-start-episodes, --data or --grpo-steps.")
        wanted = episodes + options.grpo_steps * options.tasks_per_step
        tasks = _load(options.tasks, "train", max(1, wanted), options.train_size, options.seed)
        tests = _test_sets(options, tasks)
        scripted = list(scripted_conversations(tasks[:episodes], options.max_llm_calls, options.isolation))
        if episodes and not scripted:
            raise ConfigError(f"The scripted solvers solved none of {tasks.name}. Give --data FILE instead.")
        chats = read_chats(options.data) if options.data else [row["messages"] for row in scripted]
        if options.grpo_steps and len(tasks[episodes:]) < options.tasks_per_step:
            raise ConfigError(f"{tasks.name} has fewer tasks than --tasks-per-step. Lower that, or add tasks.")
        briefing = _briefing_of(chats) if chats else None
        return cls(scripted, chats, briefing, tasks[episodes:] if options.grpo_steps else None, tests)

    @property
    def fingerprint(self) -> str:
        """This hash changes with the data, so that a run is not resumed on other data.

        It is of each answer as it is written, as the first release stored it.
        """
        sets = [self.grpo_tasks, *self.tests.values()]
        return digest([self.chats, [first_release_fingerprint(tasks) for tasks in sets if tasks]])


def _load(source: str, split: str, count: int, size: str, seed: int) -> TaskSet:
    if families_in(source):
        return load_tasks(source, split=split, count=count, sizes=size, seed=seed)
    return load_tasks(source) if split == "train" else load_tasks(source)[:count]


def _test_sets(options: TrainOptions, training: TaskSet) -> dict[str, TaskSet]:
    if not options.test_count:
        return {}
    source = options.test_tasks or options.tasks
    splits = ("test", "unseen") if families_in(source) else ("test",)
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
    """The trained model declares this, to be prompted later as it was taught. A sub-call has no system prompt."""
    found = {
        next((name for start, name in BRIEFING_OF_OPENING.items() if chat[0]["content"].startswith(start)), None)
        for chat in chats
        if chat[0]["role"] == "system"
    }
    if len(found) != 1 or (briefing := found.pop()) is None:
        raise InputError(
            "Every warm-start conversation must open with the same built-in system prompt, since the trained model "
            "will be given that one. Export the traces of one teacher, run with no system prompt of its own."
        )
    return briefing
