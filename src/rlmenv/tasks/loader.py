"""This module holds `load_tasks`, which tells a family's name from a file and returns a `TaskSet`."""

import difflib
import glob
import os
import re
from collections.abc import Mapping

from rlmenv.errors import ConfigError, InputError
from rlmenv.inputs.notices import show_name
from rlmenv.tasks.families import FAMILIES, FamilyTasks, TaskParams
from rlmenv.tasks.files import read_tasks
from rlmenv.tasks.load_options import LoadOptions, Sizes, parse_sizes
from rlmenv.tasks.taskset import TaskSet, TaskSpec


def load_tasks(
    source: str | os.PathLike[str],
    *,
    split: str = "test",
    count: int | None = None,
    sizes: Sizes | None = None,
    seed: int = 0,
    csv: str | os.PathLike[str] | None = None,
    columns: Mapping[str, str] | None = None,
    metric: str | None = None,
    where: Mapping[str, object] | None = None,
) -> TaskSet:
    """Load the tasks of a family, of several (`"needle,count"`), of a file, or of the files that a glob matches.

    Settings after a `?`, as in `"needle?size=1MB&count=50"`, override the keywords.

    Args:
        split: For a family: "train", "test", or "unseen", which asks the test questions in held-out wordings.
        count: How many tasks in all: 100 by default from a family, and the first so many from a file.
        sizes: For a family: one context size or several, which take turns. 100KB by default.
        seed: For a family.
        csv: Labelled texts, for the families that need them.
        columns: Maps a field to the column that holds it, in a task file or in `csv`.
        metric: Replaces every task's own metric.
        where: For a file: keep only the rows whose columns have these values.

    Raises:
        ConfigError: A setting is invalid.
        InputError: A file is missing or has a bad row. The message gives its line.
    """
    options = LoadOptions(
        split=split,
        count=count,
        sizes=parse_sizes(sizes),
        seed=seed,
        csv=None if csv is None else os.fsdecode(csv),
        columns=dict(columns or {}),
        metric=metric,
        where={column: str(value) for column, value in (where or {}).items()},
    )
    name = os.fsdecode(source)
    head, _, query = name.partition("?")
    if isinstance(source, str) and (families := families_in(source)):
        return FamilyTasks(families, options.with_query(query))
    name, query = (head, query) if "=" in query and not os.path.lexists(name) else (name, "")
    paths, options = _find_files(name), options.with_query(query)
    # The keywords `split` and `seed` pass, so that a caller need not know which kind of source it holds.
    if options.sizes or options.csv or re.search(r"(?:^|&)\s*(?:split|seed)\s*=", query):
        raise ConfigError(
            f"size, csv, split and seed are settings of a family, and {show_name(name)} is a file. "
            "Leave them out, or pick rows by a column, as in where.split=test."
        )
    return TaskSet.of(show_name(os.path.basename(name)), read_tasks(paths, options))


def families_in(source: str) -> list[str]:
    """Return the families that a source names, or none if it names anything else."""
    names = [name.strip() for name in source.partition("?")[0].split(",")]
    return names if all(name in FAMILIES for name in names) else []


def task_from_id(
    task_id: str, *, csv: str | os.PathLike[str] | None = None, columns: Mapping[str, str] | None = None
) -> TaskSpec:
    """Rebuild a family's task from its id alone, and from the same `csv` if the family needs one."""
    params = TaskParams.from_id(task_id)
    if params is None or params.family not in FAMILIES:
        raise InputError(f"{show_name(task_id)!r} is not the id of a family's task, such as 'needle-test-1MB-0-17'.")
    tasks = load_tasks(
        params.family,
        split=params.split,
        count=params.index + 1,
        sizes=params.size,
        seed=params.seed,
        csv=csv,
        columns=columns,
    )
    return tasks[-1]


def _find_files(name: str) -> list[str]:
    if os.path.lexists(name):
        return [name]
    path = os.path.expanduser(name)
    if found := [path] if os.path.lexists(path) else sorted(glob.glob(path, recursive=True)):
        return found
    folder, stem = os.path.split(path)
    nearby = glob.glob("*", root_dir=folder or None) if "\0" not in folder else []
    close = difflib.get_close_matches(stem.partition("?")[0], nearby if folder else [*FAMILIES, *nearby], 1, 0.75)
    hint = f" Did you mean {show_name(os.path.join(folder, close[0]))}?" if close else ""
    raise InputError(f"{show_name(name)} is neither a file nor a task family ({', '.join(FAMILIES)}).{hint}")
