"""Find the rubric that a command line names."""

import importlib
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rlmenv.errors import ConfigError, describe
from rlmenv.rubrics.base import Rubric, as_rubric

_FORMS = "Write FILE.py:NAME, MODULE:NAME, or a built-in's name such as FuzzyMatchRubric."


def load_object(spec: str) -> Any:
    """Find the object that `spec` names. This imports, and so runs, the named file or module."""
    source, _, name = spec.rpartition(":")
    if not all(part.isidentifier() for part in name.split(".")) or (not source and name.endswith(".py")):
        raise ConfigError(f"{spec!r} lacks the name of an object. {_FORMS}")
    module = _import(source or "rlmenv.rubrics")
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise ConfigError(f"{source or 'rlmenv'} has nothing named {name!r}. {_FORMS}") from None


def load_rubric(spec: str) -> Rubric:
    """Find the rubric that `spec` names.

    That may be an instance, a reward function, or a class or function that builds a rubric from no arguments.
    """
    found = load_object(spec)
    if isinstance(found, type) or (inspect.isfunction(found) and not _needs_arguments(found)):
        try:
            found = found()
        except Exception as error:
            raise ConfigError(f"Building {spec} failed: {describe(error)}") from error
    return as_rubric(found)


def _needs_arguments(fn: Callable[..., Any]) -> bool:
    return any(option.default is option.empty for option in inspect.signature(fn).parameters.values())


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    path = Path(source).expanduser()
    if is_file and not path.is_file():
        raise ConfigError(f"There is no file {source}.")
    folder = str(path.resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:  # Its own imports must work as they would under `python`.
        sys.path.insert(0, folder)
    try:
        return _run_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Importing {source} failed: {describe(error)}") from error


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_rubric_file_{path.stem}", path)
    assert spec is not None and spec.loader is not None  # True of any path that ends in ".py".
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
