"""How a run is set up. Children inherit this object whole."""

from dataclasses import dataclass, field

from rlmenv.budget import Budget
from rlmenv.checks import require_amount, require_count
from rlmenv.episode.options import EpisodeOptions


@dataclass(frozen=True)
class RunOptions:
    """With no `system_prompt`, each model gets the built-in prompt that suits its size."""

    system_prompt: str | None = None
    max_iterations: int = 30
    env_max_iterations_multiplier: int = 5
    max_depth: int = 2
    max_children_per_batch: int | None = None
    result_truncation_limit: int | None = None
    per_child_timeout_s: float | None = None
    budget: Budget = field(default_factory=Budget)
    episode: EpisodeOptions = field(default_factory=EpisodeOptions)

    def __post_init__(self) -> None:
        require_count("max_iterations", self.max_iterations)
        require_count("env_max_iterations_multiplier", self.env_max_iterations_multiplier)
        require_count("max_depth", self.max_depth, minimum=0)
        require_count("max_children_per_batch", self.max_children_per_batch, minimum=0, optional=True)
        require_count("result_truncation_limit", self.result_truncation_limit, minimum=0, optional=True)
        require_amount("per_child_timeout_s", self.per_child_timeout_s, optional=True)

    @property
    def max_cells(self) -> int:
        return self.max_iterations * self.env_max_iterations_multiplier
