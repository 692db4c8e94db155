"""How the REPL environment is set up."""

from dataclasses import dataclass, field, replace

from rlmenv.checks import require_count
from rlmenv.rlm.options import RunOptions


@dataclass(frozen=True)
class EnvOptions:
    """`max_iterations` counts the agent's steps. The `rlm_` options shape the children that its cells start."""

    max_iterations: int = 30
    rlm_max_depth: int = 1
    rlm_max_iterations: int | None = None
    run: RunOptions = field(default_factory=RunOptions)

    def __post_init__(self) -> None:
        require_count("max_iterations", self.max_iterations)
        require_count("rlm_max_depth", self.rlm_max_depth, minimum=0)
        require_count("rlm_max_iterations", self.rlm_max_iterations, optional=True)

    def for_children(self) -> RunOptions:
        turns = self.rlm_max_iterations or self.max_iterations
        return replace(self.run, max_depth=self.rlm_max_depth, max_iterations=turns)
