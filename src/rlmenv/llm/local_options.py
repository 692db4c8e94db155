"""This module turns the options of a request into what a local model's sampler and chat template take."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeAlias

from pydantic import Field, StrictInt

from rlmenv.errors import ConfigError, describe
from rlmenv.llm.apis.base import given
from rlmenv.llm.generation import Cutoffs
from rlmenv.llm.request_options import RequestOptions, ShareOrZero
from rlmenv.options import check

logger = logging.getLogger("rlmenv.llm")

_TopK: TypeAlias = Annotated[StrictInt, Field(ge=-1, description="a number of tokens, or 0 for all of them")]
_Seed: TypeAlias = Annotated[StrictInt, Field(description="a whole number")]
_Variables: TypeAlias = Annotated[dict[str, Any], Field(description='an object such as {"enable_thinking": false}')]

# These mean what they do in vLLM 0.36: sampling_params.py, and entrypoints/openai/chat_completion/protocol.py.
_BODY_FIELDS = {"chat_template_kwargs": _Variables, "top_k": _TopK, "min_p": ShareOrZero, "seed": _Seed}
# transformers' `apply_chat_template` takes these for itself, and they would change what it returns.
_NOT_VARIABLES = re.compile(
    r"conversation|messages|chat_template|add_generation_prompt|continue_final_message|tokenize|tokenizer_kwargs"
    r"|sanitize_control_tokens|padding|truncation|max_length|return_\w+"
)


@dataclass(frozen=True)
class LocalOptions:
    """These are a request's options as a local model uses them.

    Attributes:
        variables: The variables that the chat template is given.
        cutoffs: The limits on which tokens may be sampled.
        seed: The seed of every reply, or `None` to take one from torch's random stream.
    """

    variables: Mapping[str, Any]
    cutoffs: Cutoffs
    seed: int | None

    @classmethod
    def of(cls, options: RequestOptions, temperature: float) -> Self:
        """Translate `options`, or raise `ConfigError` for one that a local model cannot honour."""
        if options.headers:
            raise ConfigError("A local model sends no request, so it has no headers. Leave them out.")
        body = {name: value for name, value in (options.extra_body or {}).items() if value is not None}
        for name, value in body.items():
            if name not in _BODY_FIELDS:
                raise ConfigError(
                    f"A local model cannot honour {name!r} in extra_body. It takes {', '.join(_BODY_FIELDS)}. "
                    "Leave that field out, or serve the model with vLLM and give its base URL."
                )
            check(f"{name} in extra_body", value, _BODY_FIELDS[name])
        variables = given(enable_thinking=options.thinking, reasoning_effort=options.reasoning_effort)
        variables |= body.get("chat_template_kwargs", {})
        if taken := next(filter(_NOT_VARIABLES.fullmatch, variables), None):
            raise ConfigError(f"chat_template_kwargs cannot set {taken!r} for a local model. Leave it out.")
        cutoffs = Cutoffs(max(0, body.get("top_k", 0)), options.top_p or 1.0, body.get("min_p", 0.0))
        if cutoffs != Cutoffs() and not temperature:
            logger.warning("top_p, top_k and min_p change nothing at temperature 0, a local model's default. Raise it.")
        return cls(variables, cutoffs, body.get("seed"))

    def check_template(self, model: str, tokenizer: Any) -> None:
        """Warn of each variable that the model's chat template does not read, and raise if it refuses their values."""
        template = str(tokenizer.chat_template or "")
        for name in self.variables:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                logger.warning("The chat template of %s does not read %s, so that option has no effect.", model, name)
        if template and self.variables:
            try:
                probe = [{"role": "user", "content": "Hello."}]
                tokenizer.apply_chat_template(probe, tokenize=False, add_generation_prompt=True, **self.variables)
            except Exception as error:  # Templates refuse a value by raising whatever they like.
                raise ConfigError(
                    f"The chat template of {model} refuses {self.variables} ({describe(error)}). Change that option."
                ) from error
