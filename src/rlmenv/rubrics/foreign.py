"""Make one of OpenEnv's rubrics, or any callable object with episode state, a member of our trees."""

import inspect
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rlmenv.concurrency import is_async
from rlmenv.rubrics.calls import Call, current_call, wait
from rlmenv.rubrics.cloning import is_rubric

if TYPE_CHECKING:
    from rlmenv.rubrics.base import Rubric
else:
    Rubric = object  # `base` joins the two classes, since a `Rubric` must be able to wrap its own children.


class Mirror(Rubric):
    """Its attributes read and write through to the wrapped object, whose children become its own."""

    _calls_user_code = True
    _foreign: Any

    def __init__(self, wrapped: Any) -> None:
        vars(self)["_foreign"] = wrapped
        self._find_children()

    def _find_children(self) -> None:
        """Mirror the wrapped rubric's children. OpenEnv does not register ours, so look at its attributes too."""
        members = {**getattr(self._foreign, "_rubric_children", {}), **getattr(self._foreign, "__dict__", {})}
        known = {id(getattr(child, "_foreign", child)): child for child in self._rubric_children.values()}
        children = {
            name: known[id(member)] if id(member) in known else self._adopt(member)
            for name, member in members.items()
            if is_rubric(member)
        }
        if children != self._rubric_children:
            self._set_children(children)
        for child in children.values():
            if isinstance(child, Mirror) and _report_score not in child._foreign._forward_hooks:
                child._foreign.register_forward_hook(_report_score)

    def forward(self, action: Any, observation: Any) -> Any:
        result = self._foreign(action, observation)
        # Inside an event loop, OpenEnv's `Sequential` gives an awaitable even when nothing in it is async.
        return wait(result) if inspect.isawaitable(result) and not self.is_awaitable else result

    def reset(self) -> None:
        self._find_children()
        super().reset()
        if hasattr(self._foreign, "reset"):
            self._foreign.reset()

    def set_expected(self, expected: Any) -> None:
        super().set_expected(expected)  # Children first, so that a parent that routes the answer has the last word.
        if hasattr(self._foreign, "set_expected"):
            self._foreign.set_expected(expected)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._foreign.state_dict()) if hasattr(self._foreign, "state_dict") else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            self._foreign.load_state_dict(state)

    def _loads_own_state(self) -> bool:
        return hasattr(self._foreign, "load_state_dict") and bool(self._foreign.state_dict())

    def _has_async_forward(self) -> bool:
        return is_async(self._foreign) or is_async(getattr(self._foreign, "forward", None))

    @property
    def _rubric_label(self) -> str:
        return type(self._foreign).__name__

    def __getattr__(self, name: str) -> Any:
        if name == "_foreign" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._foreign, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._foreign, name, value)
        self._find_children()

    def __getitem__(self, key: Any) -> Any:
        return self._foreign[key]

    def __setitem__(self, key: Any, rubric: Any) -> None:
        self._foreign[key] = rubric
        self._find_children()

    def __iter__(self) -> Iterator[Any]:
        yield from self._foreign

    def __len__(self) -> int:
        return len(self._foreign)

    def __bool__(self) -> bool:
        return True


def _report_score(wrapped: Any, action: Any, observation: Any, score: Any) -> None:
    """A hook on OpenEnv's inner rubrics. Their parents call them directly, so we would not see their scores."""
    if (outer := current_call.get()) is not None:
        for rubric in outer.rubric._rubric_tree():
            if isinstance(rubric, Mirror) and rubric._foreign is wrapped:
                Call(rubric, outer).record(score)
                return
