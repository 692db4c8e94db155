"""Contexts that stay on disk until a task runs. The key of each is the digest of its content."""

from dataclasses import dataclass
from typing import Any

from rlmenv.errors import InputError
from rlmenv.inputs import load_context
from rlmenv.inputs.report import show_name
from rlmenv.tasks.digests import digest
from rlmenv.tasks.files.table import Table


@dataclass(frozen=True, slots=True)
class CellContext:
    """A context inside the task file."""

    key: str
    table: Table
    position: int
    column: str

    def load(self) -> Any:
        try:
            context = self.table.cell(self.position, self.column)
        except InputError as error:
            raise changed(self.table.path) from error
        if digest(context) != self.key:
            raise changed(self.table.path)
        return context


@dataclass(frozen=True, slots=True)
class FileContext:
    """A context in files, folders or globs of its own."""

    key: str
    paths: tuple[str, ...]

    def load(self) -> Any:
        context = load_context(self.paths, on_notice=lambda notice: None)  # `load_tasks` has logged them.
        if digest(context) != self.key:
            raise changed(", ".join(self.paths))
        return context


def changed(path: str) -> InputError:
    return InputError(f"{show_name(path)} has changed or gone since the tasks were loaded. Load them again.")
