"""The command line's model flags, and the clients that they stand for."""

from dataclasses import dataclass
from typing import Any

from rlmenv.cli.output import say
from rlmenv.errors import ConfigError
from rlmenv.llm.base import LLMClient
from rlmenv.llm.embedded import embedded_model
from rlmenv.llm.model_strings import provider_of
from rlmenv.rlm.models import resolve_client
from rlmenv.types import Price

EMBEDDED_MODEL_TURNS = 6  # It solves a question early or not at all, and each turn takes seconds.


@dataclass(frozen=True)
class ModelFlags:
    """The model flags as the user typed them. A trace keeps these fields, so their names are part of its format."""

    model: str | None = None
    sub_model: str | None = None
    base_url: str | None = None
    price: str | None = None
    sub_price: str | None = None
    context_window: int | None = None
    sub_context_window: int | None = None
    max_tokens: int | None = None

    def runner_options(self) -> dict[str, Any]:
        """Give the runner's model arguments. With no model named, nothing leaves this machine."""
        spec = self.model
        options: dict[str, Any] = {}
        notice = None
        if not spec:
            if self.base_url:
                raise ConfigError("--base-url needs --model: the name under which that server offers its model.")
            choice = embedded_model()
            spec, notice, options["max_iterations"] = choice.spec, choice.notice, EMBEDDED_MODEL_TURNS
        if self.base_url and all(provider_of(name) == "local:" for name in (spec, self.sub_model or spec)):
            raise ConfigError("--base-url has no use with a local: model. Give the server's own name for its model.")
        price, sub_price = _parse_price(self.price, "--price"), _parse_price(self.sub_price, "--sub-price")
        options["llm_chat_fn"] = self._client(spec, None, price, self.context_window)
        if notice:  # Only now is it known that the model can run here.
            say(notice)
        if not self.sub_model:
            return options | {"sub_price": sub_price, "sub_context_window": self.sub_context_window}
        return options | {"sub_model": self._client(self.sub_model, spec, sub_price, self.sub_context_window)}

    def _client(self, spec: str, root: str | None, price: Price | None, window: int | None) -> LLMClient:
        settings: dict[str, Any] = {"price": price, "context_window": window, "max_tokens": self.max_tokens}
        return resolve_client(spec, "--model", root=root, base_url=self.base_url, **settings)


def _parse_price(text: str | None, flag: str) -> Price | None:
    if text is None:
        return None
    try:
        input_price, output_price = (float(part) for part in text.split(","))
    except ValueError:
        raise ConfigError(f"{flag} takes dollars per million input and output tokens, like 0.25,2.") from None
    return Price(input_price, output_price)
