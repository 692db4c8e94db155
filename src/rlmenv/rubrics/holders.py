"""Rubrics that only hold children, for a parent that picks among them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

from rlmenv.rubrics.base import NotARubricError, Rubric


class _Holder(Rubric):
    def forward(self, action: Any, observation: Any) -> Any:
        raise NotImplementedError(
            f"{self._rubric_label}.forward() is not implemented: it only holds rubrics. "
            "Call one of its members from a parent rubric, or combine them with WeightedSum or Sequential."
        )

    def __call__(self, action: Any, observation: Any) -> Any:
        if type(self).forward is _Holder.forward:  # Raise now, even if a member is async.
            self.forward(action, observation)
        return super().__call__(action, observation)

    def __len__(self) -> int:
        return len(self._rubric_children)

    def __getattr__(self, name: str) -> Rubric:
        # Members are not stored as attributes, so that a key such as "items" or "reset" hides no method.
        try:
            return vars(self)["_rubric_children"][name]  # type: ignore[no-any-return]
        except KeyError:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}") from None

    def _replace_members(self, members: dict[str, Rubric]) -> None:
        for name, old in self._rubric_children.items():
            if vars(self).get(name) is old:
                del vars(self)[name]
        self._set_children(members)


class RubricList(_Holder, MutableSequence[Any]):
    """A list of rubrics, named `rubric_0`, `rubric_1` and so on."""

    def __init__(self, rubrics: Iterable[Any] | None = None) -> None:
        self._store([] if rubrics is None else rubrics)

    def _store(self, rubrics: Iterable[Any]) -> None:
        self._replace_members({f"rubric_{index}": self._adopt(rubric) for index, rubric in enumerate(rubrics)})

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __setitem__(self, index: Any, rubric: Any) -> None:
        members = list(self)
        members[index] = rubric
        self._store(members)

    def __delitem__(self, index: Any) -> None:
        members = list(self)
        del members[index]
        self._store(members)

    def insert(self, index: int, value: Any) -> None:
        """Add a rubric before `index`. Those after it are renamed."""
        self[index:index] = [value]

    def sort(self, *, key: Callable[[Any], Any], reverse: bool = False) -> None:
        """Order the rubrics by `key`, and rename them to match."""
        self._store(sorted(self, key=key, reverse=reverse))

    def copy(self) -> "RubricList":
        """Another list of the same rubrics. `clone` copies the rubrics too."""
        return RubricList(self)

    def __iter__(self) -> Iterator[Rubric]:
        return self.children()


class RubricDict(_Holder, MutableMapping[str, Any]):
    """A dict of rubrics, each named by its key."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, rubrics: Mapping[str, Any] | None = None) -> None:
        self.update(rubrics or {})

    def __getitem__(self, key: str) -> Any:
        return self._rubric_children[key]

    def __setitem__(self, key: str, rubric: Any) -> None:
        if not isinstance(key, str) or not key:
            raise NotARubricError(f"A key of {self._rubric_label} names a component, so it must be text, not {key!r}.")
        self._replace_members({**self._rubric_children, key: self._adopt(rubric)})

    def __delitem__(self, key: str) -> None:
        members = dict(self._rubric_children)
        del members[key]
        self._replace_members(members)

    def copy(self) -> "RubricDict":
        """Another dict of the same rubrics. `clone` copies the rubrics too."""
        return RubricDict(self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rubric_children)
