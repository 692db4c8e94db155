"""How `rlmenv train` is set up."""

from dataclasses import dataclass

from rlmenv.checks import require_amount, require_count
from rlmenv.errors import ConfigError

_SEEDS = 2**32  # transformers seeds NumPy, which takes no more.


@dataclass(frozen=True)
class TrainOptions:
    """The options of `train`. The defaults suit a model of about 135M parameters on a CPU.

    Attributes:
        tasks: A source for `load_tasks`. A family trains on its train split, and is tested on the other two.
        model: A Hugging Face id or a folder.
        test_tasks: Tasks to test on instead. Tasks from a file need them, or `test_count=0`.
        data: Chat JSON Lines for the warm start, in place of the scripted solvers'.
        train_size: The size of a family's contexts in training.
        test_size: The same in tests.
        test_count: Tasks in each test set.
        baseline_tokens: The window that the plain model is given. 0 leaves that baseline out.
        warm_start_episodes: Scripted episodes to learn from. 0 skips the warm start, unless there is `data`.
        warm_start_rate: The warm start's learning rate.
        grpo_steps: Updates. 0 skips GRPO.
        grpo_rate: Their learning rate.
        group_size: Episodes sampled for each task.
        tasks_per_step: Tasks in each update.
        max_iterations: The turns of an episode, in training and in tests.
        max_tokens: The longest reply.
        seed: Seeds the tasks and the training.
        save_every: Steps between checkpoints.
        report_to: transformers' names of trackers, such as "tensorboard".
    """

    tasks: str = "needle,count"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    test_tasks: str | None = None
    data: str | None = None
    train_size: str = "20KB"
    test_size: str = "1MB"
    test_count: int = 100
    baseline_tokens: int = 1024
    warm_start_episodes: int = 80
    warm_start_rate: float = 2e-4
    grpo_steps: int = 20
    grpo_rate: float = 2e-5
    group_size: int = 4
    tasks_per_step: int = 8
    max_iterations: int = 2
    max_tokens: int = 64
    seed: int = 0
    save_every: int = 10
    report_to: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("test_count", "baseline_tokens", "warm_start_episodes", "grpo_steps", "seed"):
            require_count(name, getattr(self, name), minimum=0)
        for name in ("tasks_per_step", "max_iterations", "max_tokens", "save_every"):
            require_count(name, getattr(self, name))
        if self.seed >= _SEEDS:
            raise ConfigError(f"seed must be below {_SEEDS}, not {self.seed}.")
        require_count("group_size", self.group_size, minimum=2)
        require_amount("warm_start_rate", self.warm_start_rate)
        require_amount("grpo_rate", self.grpo_rate)
