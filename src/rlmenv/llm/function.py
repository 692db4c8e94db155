"""Users' own functions, as callbacks and as model clients."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from rlmenv.concurrency import call_user
from rlmenv.errors import NO_TEXT, ConfigError, NoReplyError, SubcallError
from rlmenv.failures import Failure
from rlmenv.llm.base import LLMClient, Reply, estimate_tokens, flatten
from rlmenv.types import Message

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_OTHER_KEYWORDS = ("context", "contexts")


class Callback:
    """A user's `fn(value[, model])`, sync or async. Its signature decides the call, so it is never called twice."""

    def __init__(self, function: Callable[..., Any], option: str) -> None:
        if not callable(function):
            raise ConfigError(f"{option} must be a function, not a {type(function).__name__}.")
        self.function = function
        self.option = option
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        self.keywords = {p.name for p in parameters[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        second = next((p for p in parameters[1:2] if p.kind in _POSITIONAL and p.name not in _OTHER_KEYWORDS), None)
        model = next((p for p in parameters[1:] if p.name == "model"), second)
        self._needs_model = model is not None and model.default is model.empty
        self._by_keyword = "model" in self.keywords or any(p.kind is p.VAR_KEYWORD for p in parameters[1:2])
        # A second parameter with some other default, as in `fn(prompt, retries=3)`, is not the model.
        self._by_position = any(p.kind is p.VAR_POSITIONAL for p in parameters) or (
            second is not None and (second.default in (None, second.empty) or "model" in second.name)
        )

    @property
    def takes_model(self) -> bool:
        """Whether the function is told a model's name."""
        return self._by_keyword or self._by_position

    async def __call__(self, value: Any, model: str | None, **keywords: Any) -> Any:
        if model is not None or self._needs_model:
            if self._by_keyword:
                return await call_user(self.function, value, model=model, **keywords)
            if self._by_position:
                return await call_user(self.function, value, model, **keywords)
        return await call_user(self.function, value, **keywords)


class FunctionClient(LLMClient):
    """A client for a function of the messages or, with `takes_prompt`, of one prompt. Its tokens are estimated."""

    def __init__(self, function: Callable[..., Any], option: str, *, takes_prompt: bool = False) -> None:
        super().__init__()
        self.callback = Callback(function, option)
        self._takes_prompt = takes_prompt

    async def complete(self, prompt: str, **kwargs: Any) -> str:
        return (await self.chat([{"role": "user", "content": prompt}], model=kwargs.get("model"))).text

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        model: str | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        value = flatten(messages) if self._takes_prompt else [dict(message) for message in messages]
        reply = await self.callback(value, model)
        if isinstance(reply, Reply):
            return reply
        if isinstance(reply, SubcallError):
            raise Failure.of(reply).as_error()
        if not isinstance(reply, str | None):
            raise NoReplyError(f"{self.callback.option} must return the reply's text, not a {type(reply).__name__}.")
        return Reply(NO_TEXT if reply is None else reply, self.count_tokens(messages), estimate_tokens(reply or ""))
