"""How the REPL environment is set up."""

from dataclasses import dataclass, field, replace

from rlmenv.checks import require_count
from rlmenv.errors import ConfigError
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


@dataclass(frozen=True)
class ClientLimits:
    """Marks the caller of `reset` and `step` as a client, for whom the environment's options are ceilings.

    Attributes:
        max_iterations: The most steps that a client may ask for. `None` leaves that to the client.
        models: Models at the operator's endpoint that a client or a cell may name, besides the operator's own.
    """

    max_iterations: int | None = None
    models: tuple[str, ...] = ()

    def require_within(self, asked: EnvOptions, operator: EnvOptions) -> None:
        ceilings = {
            "max_iterations": self.max_iterations,
            "rlm_max_depth": operator.rlm_max_depth,
            "rlm_max_iterations": operator.rlm_max_iterations or self.max_iterations,
        }
        for name, ceiling in ceilings.items():
            value = getattr(asked, name)
            if value is not None and ceiling is not None and value > ceiling:
                raise ConfigError(
                    f"{name}={value} is above this server's limit of {ceiling}. Ask for less, or have the operator "
                    f"raise --{name.replace('_', '-')} (REPL_{name.upper()})."
                )
