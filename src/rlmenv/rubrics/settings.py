"""Check a rubric's settings as they are assigned, and a whole state before it is loaded."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, Field, InstanceOf

from rlmenv.errors import ConfigError
from rlmenv.options import check
from rlmenv.rubrics.score import to_finite
from rlmenv.rubrics.tree import Node

# Unlike an option, a setting takes whatever a score may be, such as a NumPy scalar, and keeps it as a plain value.
_FROM_NUMBER = BeforeValidator(to_finite)

Finite: TypeAlias = Annotated[float, _FROM_NUMBER, Field(description="a finite number")]
Positive: TypeAlias = Annotated[float, _FROM_NUMBER, Field(gt=0, description="a finite number above 0")]
NonNegative: TypeAlias = Annotated[float, _FROM_NUMBER, Field(ge=0, description="a finite number of at least 0")]
Share: TypeAlias = Annotated[float, _FROM_NUMBER, Field(ge=0, le=1, description="in [0, 1]")]
Flag: TypeAlias = Annotated[bool, _FROM_NUMBER, Field(description="True or False")]
Text: TypeAlias = Annotated[InstanceOf[str], Field(description="a string")]


class StateKeyError(ConfigError, KeyError):
    """A state holds a key that no component has."""

    __str__ = Exception.__str__


def checked_setting(rubric: Node, name: str, value: object) -> Any:
    """Convert `value` to what the setting `name` keeps, or raise `ConfigError`."""
    return check(f"{rubric._rubric_label}: {name}", value, rubric._rubric_settings[name])


def split_state(rubric: Node, state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Split a state into the rubric's own entries and those of each child."""
    own: dict[str, Any] = {}
    by_child: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        owners = [name for name in rubric._rubric_children if str(key).startswith(f"{name}.")]
        if owner := max(owners, key=len, default=None):  # A `RubricDict` key may hold dots itself.
            by_child.setdefault(owner, {})[key[len(owner) + 1 :]] = value
        else:
            own[key] = value
    return own, by_child


def require_loadable(rubric: Node, state: Mapping[str, Any], path: str = "") -> None:
    """Raise if `state` has an entry that nothing in the tree would restore."""
    component = f"{path} ({rubric._rubric_label})" if path else rubric._rubric_label
    if not isinstance(state, Mapping):
        raise ConfigError(f"The state of {component} must be a dict, not {type(state).__name__}.")
    own, by_child = split_state(rubric, state)
    saved = split_state(rubric, rubric.state_dict())[0] if own else {}
    for key, value in own.items():
        # A rubric that has its own loader but saves nothing gives no keys to go by, so it may take any.
        if key not in saved and (saved or not rubric._loads_own_state()):
            choices = ", ".join([*map(str, saved), *(f"{name}.*" for name in rubric._rubric_children)]) or "none"
            raise StateKeyError(f"Rubric {component} cannot load the unknown state key {key!r}. Its keys: {choices}.")
        if key not in rubric._rubric_settings and not rubric._loads_own_state() and value != saved[key]:
            raise ConfigError(f"Rubric {component} saves {key!r}, but has no load_state_dict to restore it.")
    for name, child_state in by_child.items():
        require_loadable(rubric._rubric_children[name], child_state, f"{path}.{name}" if path else name)
