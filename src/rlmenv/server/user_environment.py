"""This module finds the environment that `--env` names, and the classes of its action, observation and state."""

import contextlib
import inspect
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

from pydantic import BaseModel

from rlmenv.errors import ConfigError, describe
from rlmenv.rubrics import Rubric
from rlmenv.rubrics.loading import load_object
from rlmenv.server.adapters import close_blocking
from rlmenv.types import State

_FORMS = "Write --env FILE.py:NAME or MODULE:NAME, where NAME is an environment's class or a function that makes one."
_STEP, _RESET = ("step", "step_async"), ("reset", "reset_async")


@dataclass(frozen=True)
class UserEnvironment:
    """A user's environment, with all that `create_app` needs to know of it."""

    factory: Callable[[], Any]
    env_cls: type
    action_cls: type[BaseModel]
    observation_cls: type[BaseModel]
    state_cls: type[BaseModel]


def load_environment(spec: str, rubric: Rubric | None = None) -> UserEnvironment:
    """Find the class or factory that `spec` names. With `rubric`, each environment is made with a clone of it."""
    found = load_object(spec, builtins="rlmenv", forms=_FORMS)
    if not callable(found):
        raise ConfigError(f"{spec} is one {type(found).__name__}, but each session makes its own. {_FORMS}")
    factory = found if rubric is None else _with_rubric(spec, found, rubric)
    env_cls = _checked_class(spec, factory)
    action = _declared(env_cls, _STEP, argument=True)
    observation = _declared(env_cls, _STEP + _RESET)
    if action is None or observation is None:
        raise ConfigError(
            f"{env_cls.__name__} does not say which pydantic class its {'observations' if action else 'actions'} have. "
            f"Declare it as `class {env_cls.__name__}(Environment[MyAction, MyObservation, State])`, or annotate "
            "`def step(self, action: MyAction) -> MyObservation`."
        )
    return UserEnvironment(factory, env_cls, action, observation, _declared(env_cls, ("state",)) or State)


def _with_rubric(spec: str, make: Callable[..., Any], rubric: Rubric) -> Callable[[], Any]:
    try:
        inspect.signature(make).bind_partial(rubric=rubric)
    except (TypeError, ValueError):
        raise ConfigError(
            f"{spec} has no parameter `rubric`, so it cannot be given --rubric. Add one, and pass it on to "
            "`Environment.__init__`, or leave out --rubric."
        ) from None
    return lambda: make(rubric=rubric.clone())


def _checked_class(spec: str, factory: Callable[[], Any]) -> type:
    """Make one environment, so that a mistake in it stops the server now, rather than every session later."""
    try:
        sample = factory()
        missing = [name for name in ("reset", "step", "close") if not hasattr(sample, name)]
        if not missing:
            close_blocking(sample)
    except Exception as error:
        raise ConfigError(
            f"Calling {spec} failed: {describe(error).rstrip('.')}. The server calls it for each session. "
            "If it needs arguments, name a function that supplies them."
        ) from error
    if missing:
        raise ConfigError(f"{spec} made a {type(sample).__name__}, which has no {missing[0]}(). {_FORMS}")
    return type(sample)


def _declared(env_cls: type, methods: tuple[str, ...], *, argument: bool = False) -> type[BaseModel] | None:
    """Find the narrowest model that these methods return, or take as their `argument`, in the class or its bases.

    The base class annotates them with its type variables, so this also reads `Environment[Action, Observation, State]`.
    """
    variables = _type_variables(env_cls)
    narrowest = None
    for annotation in _annotations(env_cls, methods, argument):
        model = variables.get(annotation) if isinstance(annotation, TypeVar) else annotation
        if isinstance(model, type) and issubclass(model, narrowest or BaseModel):
            narrowest = model
    return narrowest


def _type_variables(env_cls: type) -> dict[TypeVar, Any]:
    variables: dict[TypeVar, Any] = {}
    for kind in env_cls.__mro__:
        for base in vars(kind).get("__orig_bases__", ()):
            parameters = getattr(typing.get_origin(base), "__parameters__", ())
            for variable, value in zip(parameters, typing.get_args(base), strict=False):
                variables.setdefault(variable, variables.get(value) if isinstance(value, TypeVar) else value)
    return variables


def _annotations(env_cls: type, methods: tuple[str, ...], argument: bool) -> Iterator[Any]:
    for member in (vars(kind).get(name) for kind in env_cls.__mro__ for name in methods):
        function = inspect.unwrap(getattr(member, "fget", member))  # type: ignore[arg-type]
        if not inspect.isfunction(function):
            continue
        # Each is evaluated alone, since another may name a class that is imported only for type checkers.
        with contextlib.suppress(NameError, IndexError):
            signature = inspect.signature(function)
            written = list(signature.parameters.values())[1].annotation if argument else signature.return_annotation
            yield typing.get_type_hints(SimpleNamespace(__annotations__={"it": written}), function.__globals__)["it"]
