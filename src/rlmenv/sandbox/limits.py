"""This module declares what code in a sandbox may use, and reports the guards that a machine cannot enforce."""

import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

from pydantic import Field, InstanceOf, Strict, StrictInt
from pydantic.fields import FieldInfo

from rlmenv.errors import ConfigError, SandboxError
from rlmenv.options import Amount, Checked

_MAX_COUNT = 2**31  # Larger counts overflow the kernel's limits once they are turned into bytes.


def _between(least: int, most: int) -> FieldInfo:
    constraint: FieldInfo = Field(ge=least, le=most, description=f"a whole number from {least} to {most:,}")
    return constraint


Isolation: TypeAlias = Annotated[Literal["auto", "strict", "none"], Field(description="'auto', 'strict' or 'none'")]
_Path: TypeAlias = InstanceOf[str] | InstanceOf[os.PathLike[str]]
_Paths: TypeAlias = Annotated[
    Annotated[tuple[_Path, ...], Strict()] | Annotated[list[_Path], Strict()],
    Field(description="a list of paths, such as ['data']"),
]


@dataclass(frozen=True)
class SandboxOptions(Checked):
    """These options set what code in a sandbox may use."""

    step_timeout_s: Amount = 30.0
    """The running time of one step. Time spent waiting for the host does not count."""
    memory_limit_mb: Annotated[StrictInt, _between(16, _MAX_COUNT)] = 2048
    """How far a process may grow above its size with the context loaded."""
    max_output_length: Annotated[StrictInt, _between(1, 10_000_000)] = 8192
    """The characters that are kept of a step's stdout, and of its stderr."""
    isolation: Isolation = "auto"
    """`auto` warns about guards that this machine lacks, `strict` refuses to run, and `none` skips confinement."""
    readable_paths: _Paths = ()
    """The files and folders that code may read besides the Python installation."""
    max_processes: Annotated[StrictInt, _between(4, _MAX_COUNT)] = 256
    """The processes and threads that a sandbox and its forks may have between them."""
    disk_limit_mb: Annotated[StrictInt, _between(1, _MAX_COUNT)] = 1024
    """The size of the scratch folder, which a sandbox and its forks share."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "readable_paths", tuple(map(_existing_path, self.readable_paths)))


def _existing_path(path: str | os.PathLike[str]) -> str:
    expanded = os.path.expanduser(os.fsdecode(path))
    if not os.path.exists(expanded):
        raise ConfigError(f"readable_paths names {expanded!r}, which does not exist.")
    return os.path.abspath(expanded)


class IsolationWarning(UserWarning):
    """This warning says that the machine cannot enforce some of the sandbox's guards."""


_warned: set[tuple[str, ...]] = set()
_lock = threading.Lock()


def report_missing_guards(missing: Sequence[str], isolation: Isolation) -> None:
    """Raise `SandboxError` under `strict` isolation, or warn once under `auto`, if any guard is missing."""
    if not missing or isolation == "none":
        return
    gap = f"This machine cannot enforce the sandbox's guards on: {', '.join(missing)}."
    if isolation == "strict":
        raise SandboxError(f"{gap} Run `rlmenv doctor` for details, or pass isolation='auto' to run without them.")
    with _lock:
        if tuple(missing) in _warned:
            return
        _warned.add(tuple(missing))
    advice = "Code runs without them. Run `rlmenv doctor` for details, or pass isolation='strict' to refuse."
    warnings.warn(f"{gap} {advice}", IsolationWarning, stacklevel=2)
