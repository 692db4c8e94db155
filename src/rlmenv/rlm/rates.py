"""What a tree has learnt about its models from their replies."""

from rlmenv.concurrency import Limiter
from rlmenv.llm.base import Reply
from rlmenv.rlm.model import Model
from rlmenv.types import Price

_ASSUMED_REPLY_TOKENS = 256


class Rates:
    """Bounds for reserving a call when its price or its reply's length was never stated."""

    def __init__(self) -> None:
        self.first_call = Limiter(1)
        self._prices: dict[tuple[int, str], Price] = {}
        self._longest: dict[tuple[int, str], int] = {}

    def learn(self, model: Model, reply: Reply) -> None:
        key = _key(model)
        self._longest[key] = max(self.longest_reply(model), reply.output_tokens)
        if reply.cost_usd is not None and model.price is None:
            # Neither rate can be higher than if its tokens alone had run up the whole cost.
            rates = [reply.cost_usd * 1e6 / max(1, tokens) for tokens in (reply.input_tokens, reply.output_tokens)]
            known = self._prices.get(key) or Price(*rates)
            self._prices[key] = Price(min(known.input, rates[0]) or rates[0], min(known.output, rates[1]) or rates[1])

    def price(self, model: Model) -> Price | None:
        return model.price or self._prices.get(_key(model))

    def has_answered(self, model: Model) -> bool:
        return _key(model) in self._longest

    def longest_reply(self, model: Model) -> int:
        return self._longest.get(_key(model), _ASSUMED_REPLY_TOKENS)


def _key(model: Model) -> tuple[int, str]:
    return id(model.client), model.label
