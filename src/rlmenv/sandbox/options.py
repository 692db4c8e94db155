"""The sandbox's options."""

import os
from dataclasses import dataclass
from typing import Literal

from rlmenv.checks import require_amount, require_count
from rlmenv.errors import ConfigError

Isolation = Literal["auto", "strict", "none"]

MAX_OUTPUT_LENGTH = 10_000_000
_MAX_LIMIT = 2**31  # Larger counts overflow the kernel's limits once they are turned into bytes.


@dataclass(frozen=True)
class SandboxOptions:
    """What code in a sandbox may use."""

    step_timeout_s: float = 30.0
    """Running time of one step. Time spent waiting for the host does not count."""
    memory_limit_mb: int = 2048
    """How far a process may grow above its size with the context loaded."""
    max_output_length: int = 8192
    """Characters kept of a step's stdout, and of its stderr."""
    isolation: Isolation = "auto"
    """`auto` warns about guards that this machine lacks, `strict` refuses to run, and `none` skips confinement."""
    readable_paths: tuple[str | os.PathLike[str], ...] = ()
    """Files and folders that code may read besides the Python installation."""
    max_processes: int = 256
    """Processes and threads, shared by a sandbox and its forks."""
    disk_limit_mb: int = 1024
    """Size of the scratch folder, shared by a sandbox and its forks."""

    def __post_init__(self) -> None:
        require_amount("step_timeout_s", self.step_timeout_s)
        for name, minimum, maximum in (
            ("memory_limit_mb", 16, _MAX_LIMIT),
            ("max_output_length", 1, MAX_OUTPUT_LENGTH),
            ("max_processes", 4, _MAX_LIMIT),
            ("disk_limit_mb", 1, _MAX_LIMIT),
        ):
            value = getattr(self, name)
            require_count(name, value, minimum=minimum)
            if value > maximum:
                raise ConfigError(f"{name} must be at most {maximum:,}, not {value:,}.")
        if self.isolation not in ("auto", "strict", "none"):
            raise ConfigError(f"isolation must be 'auto', 'strict' or 'none', not {self.isolation!r}.")
        object.__setattr__(self, "readable_paths", _existing_paths(self.readable_paths))


def _existing_paths(paths: object) -> tuple[str, ...]:
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ConfigError(f"readable_paths must be a list of paths, such as ['data'], not {paths!r}.")
    expanded = [os.path.expanduser(os.fsdecode(path)) for path in paths]
    for path in expanded:
        if not os.path.exists(path):
            raise ConfigError(f"readable_paths names {path!r}, which does not exist.")
    return tuple(os.path.abspath(path) for path in expanded)
