"""Find the rubric, or any other object, that a command line names."""

import importlib
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rlmenv.errors import ConfigError, describe
from rlmenv.rubrics.base import Rubric, as_rubric

_FORMS = "Write FILE.py:NAME, MODULE:NAME, or a built-in's name such as FuzzyMatchRubric."

_imported: dict[str, ModuleType] = {}


def load_object(spec: str, *, builtins: str = "rlmenv.rubrics", forms: str = _FORMS) -> Any:
    """Find the object that `spec` names. This imports, and so runs, the named file or module.

    A bare name is looked up in the module `builtins`. Each error ends with the advice in `forms`.
    """
    source, _, name = spec.rpartition(":")
    if not all(part.isidentifier() for part in name.split(".")) or (not source and name.endswith(".py")):
        raise ConfigError(f"{spec!r} lacks the name of an object. {forms}")
    module = _import(source or builtins)
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise ConfigError(f"{source or 'rlmenv'} has nothing named {name!r}. {forms}") from None


def load_rubric(spec: str) -> Rubric:
    """Find the rubric that `spec` names.

    That may be an instance, a reward function, or a class or function that builds a rubric from no arguments.
    """
    return as_rubric(load_reward(spec))


def load_reward(spec: str) -> Any:
    """Find the rubric that `spec` names as `load_rubric` does, but leave a reward function unwrapped."""
    found = load_object(spec)
    if isinstance(found, type) or (inspect.isfunction(found) and not _needs_arguments(found)):
        try:
            found = found()
        except Exception as error:
            raise ConfigError(f"Building {spec} failed: {describe(error)}") from error
    as_rubric(found)  # Refuses what cannot score.
    return found


def loaded_modules() -> list[ModuleType]:
    """List the user's own modules that were imported here, and that another process may therefore not find."""
    return [module for name, module in _imported.items() if sys.modules.get(name) is module]


def package_of(namespace: Mapping[str, Any]) -> str:
    """Name the top-level package of the module with these globals."""
    return str(namespace.get("__name__")).partition(".")[0]


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Tell whether the module with these globals is part of Python, of rlmenv or of an installed package."""
    package = package_of(namespace)
    file = str(namespace.get("__file__") or "")
    if package in sys.stdlib_module_names and (not file or file.startswith(sys.base_prefix)):
        return True
    return package == "rlmenv" or "/site-packages/" in file or "/dist-packages/" in file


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
    before = dict(sys.modules)
    # Python would take cached bytecode for a file that was edited within the same second, and kept its size.
    was_off, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        module = _run_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Importing {source} failed: {describe(error)}") from error
    finally:
        sys.dont_write_bytecode = was_off
    for name, new in list(sys.modules.items()):
        if before.get(name) is not new and type(new) is ModuleType and _is_users(new, folder):
            _imported[name] = new
    return module


def _is_users(module: ModuleType, folder: str) -> bool:
    places = [file] if (file := vars(module).get("__file__")) else vars(module).get("__path__", ())
    return not is_library(vars(module)) and any(Path(place).resolve().is_relative_to(folder) for place in places)


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_rubric_file_{path.stem}", path)
    assert spec is not None and spec.loader is not None  # True of any path that ends in ".py".
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
