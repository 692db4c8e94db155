"""The operator's model as clients see it: the names that it answers to are the operator's choice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlmenv.episode.subcalls import Subcall, SubcallHandler
from rlmenv.errors import ModelAccessError, SubcallError
from rlmenv.llm.base import LLMClient
from rlmenv.rlm.model import Model
from rlmenv.text import one_line


class _Refusing(LLMClient):
    def __init__(self, reason: str) -> None:
        super().__init__()
        self._reason = reason

    async def prepare(self) -> None:
        raise ModelAccessError(self._reason)


@dataclass(frozen=True)
class OfferedModel(Model):
    """Children inherit this, so the rule holds at every depth. Any name outside `names` fails before it is sent."""

    names: tuple[str, ...] = ()

    @classmethod
    def among(cls, own: Model, others: tuple[str, ...]) -> "OfferedModel":
        return cls(**vars(own), names=(own.label, *others))

    def offers(self, name: str | None) -> bool:
        return name is None or name in self.names

    def refusal(self, name: str | None) -> str:
        offer = f" It offers {', '.join(map(repr, self.names))}." if self.client.model else ""
        return f"This server does not offer the model {one_line(str(name))!r}.{offer}"

    def named(self, name: str | None) -> Model:
        if not self.offers(name):
            return Model(_Refusing(self.refusal(name)), name)
        model = super().named(name)
        return self if model is self else replace(self, **vars(model))

    def guarding(self, callbacks: SubcallHandler) -> SubcallHandler:
        """The same rule for callbacks, which are handed a cell's model name directly."""

        async def answer(calls: Sequence[Subcall], *, batched: bool) -> list[Any]:
            for call in calls:
                if not self.offers(call.model):
                    return [SubcallError(self.refusal(call.model))] * len(calls)
            return await callbacks(calls, batched=batched)

        return answer
