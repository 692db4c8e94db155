"""This module declares and checks the options that shape a model's requests, whether it is hosted or local."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias

from pydantic import Field, StrictBool, StrictStr

from rlmenv.errors import ConfigError
from rlmenv.options import Amount, AmountOrZero, Checked

Effort: TypeAlias = Annotated[StrictStr, Field(pattern=r"^[a-z_]+$", description='a level such as "low" or "high"')]
Switch: TypeAlias = Annotated[StrictBool, Field(description="True or False")]
Share: TypeAlias = Annotated[Amount, Field(le=1, description="a number above 0 and at most 1")]
ShareOrZero: TypeAlias = Annotated[AmountOrZero, Field(le=1, description="a number from 0 to 1")]

# The budget reserves for one whole reply of a known length from a known model, so these fields stay ours.
_OWN_FIELDS = {
    "Name the model in its model string.": ("model",),
    "The prompt comes from the run.": ("messages", "input", "prompt"),
    "Set max_tokens (--max-tokens).": ("max_tokens", "max_completion_tokens", "max_output_tokens"),
    "Each call reads one whole reply.": ("n", "stream", "background"),
}
# The names that the APIs give to these options. Some have one field for both kinds of thinking option.
_WORDS = {
    ("top_p",): ("top_p",),
    ("reasoning_effort", "thinking"): (
        *("reasoning", "effort", "output_config"),
        *("think", "thinking", "chat_template_kwargs"),
    ),
}
_FLAGS = {"top_p": "--top-p", "reasoning_effort": "--reasoning-effort", "thinking": "--thinking, --no-thinking"}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # RFC 9110's token.
_FRAMING_HEADERS = ("content-length", "transfer-encoding")


@dataclass(frozen=True)
class RequestOptions(Checked):
    """These options go with every request of one client. `None` leaves a choice to the model or its server.

    Attributes:
        reasoning_effort: How long the model thinks, in its provider's own levels.
        thinking: Whether the model thinks before it replies.
        top_p: The share of the probability from which tokens are sampled.
        extra_body: Further fields of the request's body. They are merged into ours, and win.
        headers: Further HTTP headers. Their values are secrets.
    """

    reasoning_effort: Effort | None = None
    thinking: Switch | None = None
    top_p: Share | None = None
    extra_body: Mapping[str, Any] | None = None
    headers: Mapping[str, str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "extra_body", _checked_body(self.extra_body))
        object.__setattr__(self, "headers", _checked_headers(self.headers))

    def recorded(self) -> dict[str, Any]:
        """Give the options that are set, as JSON data that may be stored: of the headers, only their names."""
        values = vars(self) | {"headers": sorted(name.lower() for name in self.headers or ()) or None}
        return {name: value for name, value in values.items() if value is not None}

    def by_field(self) -> dict[str, str]:
        """Map each word by which a server's refusal may name one of the options that are set to that option."""
        fields = {name: f"{name!r} in extra_body" for name in self.extra_body or ()}
        for names, words in _WORDS.items():
            if given := [f"{name} ({_FLAGS[name]})" for name in names if getattr(self, name) is not None]:
                fields |= dict.fromkeys(words, " or ".join(given))
        return fields

    def secrets(self) -> list[str]:
        """Give the headers' values, also as JSON spells them, and the credential alone of `Bearer TOKEN`."""
        values = (self.headers or {}).values()
        return [part for value in values for part in {value, json.dumps(value)[1:-1], value.rpartition(" ")[2]}]


def contradict(thinking: bool | None, reasoning_effort: str | None) -> bool:
    """Say whether one of the two options asks for thinking and the other for none."""
    return thinking is not None and reasoning_effort is not None and thinking == (reasoning_effort == "none")


def request_options_of(client: object) -> RequestOptions:
    """Give a client's options. A user's own client or function has none."""
    options = getattr(client, "request_options", None)
    return options if isinstance(options, RequestOptions) else RequestOptions()


def _checked_body(body: object) -> dict[str, Any] | None:
    if not isinstance(body, Mapping | None):
        raise ConfigError(f'extra_body must be an object such as {{"top_k": 20}}, not a {type(body).__name__}.')
    try:
        copy: dict[str, Any] = json.loads(json.dumps(dict(body or {}), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"extra_body must hold only JSON data ({error}).") from None
    for fix, names in _OWN_FIELDS.items():
        if name := next((name for name in names if name in copy), None):
            raise ConfigError(f"extra_body cannot set {name!r}. {fix}")
    return copy or None


def _checked_headers(headers: object) -> dict[str, str] | None:
    """No message here quotes a header, since a secret may stand in the place of its name."""
    if not isinstance(headers, Mapping | None):
        raise ConfigError(f"headers must map names to values, and not be a {type(headers).__name__}.")
    for name, value in (headers or {}).items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)) or name.lower() in _FRAMING_HEADERS:
            raise ConfigError("A name in headers is not one that can be set. Write it like X-Team.")
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise ConfigError(f"The value of the header {name} must be one line of ASCII text.")
    return {name: value.strip() for name, value in (headers or {}).items()} or None
