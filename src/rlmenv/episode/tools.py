"""Users' functions, run on the host at a cell's request."""

import builtins
import inspect
import json
import keyword
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from pydantic_core import PydanticSerializationError, to_jsonable_python

from rlmenv.concurrency import call_user
from rlmenv.episode.guest.repl import RESERVED_NAMES
from rlmenv.errors import ConfigError


@dataclass(frozen=True)
class Tool:
    """A user's function, with the name and the description that the model sees."""

    name: str
    function: Callable[..., Any]
    description: str

    async def call(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Run the function, and give the reply for the cell: a JSON value, or the exception to raise there."""
        try:
            result = await call_user(self.function, *args, **kwargs)
        except (Exception, SystemExit) as error:
            return raise_in_cell(error)
        try:
            plain = to_jsonable_python(result, fallback=lambda value: value.tolist())
            json.dumps(plain)  # The cell chose the arguments, and `pow(10, 5000)` has too many digits to be sent.
        except (PydanticSerializationError, AttributeError, ValueError):
            kind = type(result).__name__
            return raise_in_cell(TypeError(f"The tool {self.name} returned a {kind}, which has no JSON form."))
        return {"value": plain}


Tools: TypeAlias = Iterable[Callable[..., Any] | Tool] | Mapping[str, Callable[..., Any]]


def as_tools(tools: Tools | None) -> tuple[Tool, ...]:
    """Check and describe a user's tools. Functions go by their own names, unless a mapping names them."""
    if callable(tools):
        raise ConfigError("tools takes a list of functions: write tools=[fn].")
    named = tools.items() if isinstance(tools, Mapping) else [(None, tool) for tool in tools or ()]
    made = [tool if isinstance(tool, Tool) else _describe(name, tool) for name, tool in named]
    taken = set(RESERVED_NAMES)
    for tool in made:
        if tool.name in taken:
            raise ConfigError(f"The tool name {tool.name!r} is taken. Rename it with tools={{'other_name': fn}}.")
        taken.add(tool.name)
    return tuple(made)


def _describe(name: str | None, function: Callable[..., Any]) -> Tool:
    if not callable(function):
        raise ConfigError(f"A tool is a function, not a {type(function).__name__}.")
    name = name or str(getattr(function, "__name__", ""))
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise ConfigError(f"A tool needs a public Python name, not {name!r}. Name it with tools={{'name': fn}}.")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        call = f"{name}(...)"
    else:
        # A default may be a credential bound with functools.partial, so only harmless ones are shown.
        call = name + str(signature.replace(parameters=map(_hide_default, signature.parameters.values())))  # type: ignore[arg-type]
    doc = inspect.getdoc(getattr(function, "func", function))
    return Tool(name, function, f"{call}: {doc}" if doc else call)


class _Hidden:
    def __repr__(self) -> str:
        return "..."


def _hide_default(parameter: inspect.Parameter) -> inspect.Parameter:
    default = parameter.default
    plain = default is parameter.empty or default is None or isinstance(default, int | float)
    if plain or (isinstance(default, str) and len(default) < 12):
        return parameter
    return parameter.replace(default=_Hidden())


def raise_in_cell(error: BaseException) -> dict[str, Any]:
    """Give the reply that makes a helper raise `error` in the cell."""
    base = next(
        (
            kind
            for kind in type(error).__mro__
            if getattr(builtins, kind.__name__, None) is kind and issubclass(kind, Exception) and _takes_message(kind)
        ),
        RuntimeError,
    )
    try:
        message = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
    except Exception:  # It may hold a value that the cell chose, such as a number with too many digits.
        message = "<its message cannot be shown>"
    return {"raise": {"name": type(error).__name__, "base": base.__name__, "message": message}}


def _takes_message(kind: type) -> bool:
    return not issubclass(kind, UnicodeDecodeError | UnicodeEncodeError | UnicodeTranslateError | BaseExceptionGroup)
