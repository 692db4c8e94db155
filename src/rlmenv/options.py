"""Options: the constraints on their values, and how flat keywords reach the nested objects that declare them."""

import dataclasses
import difflib
import functools
import sys
from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_type_hints

from pydantic import Field, InstanceOf, StrictInt, StrictStr, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from rlmenv.errors import ConfigError

Options = TypeVar("Options")

# A constraint's description ends the sentence "NAME must be ...".
Count: TypeAlias = Annotated[StrictInt, Field(ge=1, description="a whole number of at least 1")]
CountOrZero: TypeAlias = Annotated[StrictInt, Field(ge=0, description="a whole number of at least 0")]
Text: TypeAlias = Annotated[StrictStr, Field(description="text")]
_Number: TypeAlias = StrictInt | InstanceOf[float]
Amount: TypeAlias = Annotated[_Number, Field(gt=0, le=sys.float_info.max, description="a finite number above 0")]
AmountOrZero: TypeAlias = Annotated[
    _Number, Field(ge=0, le=sys.float_info.max, description="a finite number of at least 0")
]


def check(name: str, value: object, constraint: Any) -> Any:
    """Give `value` as a described constraint, such as `Count` or `Amount | None`, reads it, or raise `ConfigError`."""
    try:
        return _adapter(constraint).validate_python(value)
    except ValidationError:
        raise ConfigError(f"{name} must be {_description(constraint)}, not {value!r}.") from None


class Checked:
    """A base for dataclasses of options. It checks each field whose type is a described constraint."""

    __slots__ = ()

    def __post_init__(self) -> None:
        options: type = type(self)
        for name, constraint in _constraints(options).items():
            check(name, getattr(self, name), constraint)


_adapter = functools.cache(TypeAdapter[Any])


@functools.cache
def _constraints(options: type) -> dict[str, Any]:
    return {name: hint for name, hint in get_type_hints(options, include_extras=True).items() if _description(hint)}


def _description(constraint: Any) -> str | None:
    if isinstance(constraint, FieldInfo):
        return constraint.description
    return next(filter(None, map(_description, reversed(get_args(constraint)))), None)


def flatten_options(options: Any) -> dict[str, Any]:
    """Every option by its flat name. Where two levels share a name, the outer one has it."""
    inner: dict[str, Any] = {}
    outer: dict[str, Any] = {}
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if dataclasses.is_dataclass(value):
            inner |= flatten_options(value)
        else:
            outer[field.name] = value
    return inner | outer


def with_options(options: Options, changes: Mapping[str, Any]) -> Options:
    """A copy of `options` with `changes` applied at whichever level declares each name."""
    unplaced = dict(changes)
    changed: Options = _place(options, unplaced)
    if unplaced:
        name = next(iter(unplaced))
        close = difflib.get_close_matches(name, flatten_options(options), n=1)
        raise TypeError(f"Unknown option {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
    return changed


def _place(options: Any, unplaced: dict[str, Any]) -> Any:
    if not unplaced:
        return options
    values = vars(options)
    groups = [name for name, value in values.items() if dataclasses.is_dataclass(value)]
    changes = {name: unplaced.pop(name) for name in values if name in unplaced and name not in groups}
    changes |= {name: _place(values[name], unplaced) for name in groups}
    if all(value is values[name] for name, value in changes.items()):
        return options
    return dataclasses.replace(options, **changes)


class FlatOptions:
    """Lets `self.options` be read and set by flat name, as in `env.max_iterations = 5`."""

    options: Any

    def __getattr__(self, name: str) -> Any:
        if "options" in vars(self) and name in (flat := flatten_options(self.options)):
            return flat[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        state = vars(self)
        if name[0] != "_" and name not in state and "options" in state and name in flatten_options(self.options):
            name, value = "options", with_options(self.options, {name: value})
        super().__setattr__(name, value)
