"""The clients that the command line's model flags stand for.

Here `flags` are those that are set, by the names of their parameters. The root's have plain names, and those of another
role have its prefix.
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

from rlmenv.cli.output import say
from rlmenv.episode.repl import EpisodeOptions
from rlmenv.errors import ConfigError
from rlmenv.llm.base import LLMClient
from rlmenv.llm.embedded import embedded_model
from rlmenv.llm.model_strings import load_model, provider_of, runs_in_process, service_of
from rlmenv.llm.request_options import Effort, RequestOptions, Share, contradict
from rlmenv.options import Amount, AmountOrZero, Count, CountOrZero, check
from rlmenv.rlm.models import locate_sub_model
from rlmenv.rubrics import Rubric, as_rubric
from rlmenv.rubrics.judge_base import shape_judges
from rlmenv.rubrics.loading import load_reward
from rlmenv.types import Price

Flags: TypeAlias = Mapping[str, Any]

EMBEDDED_MODEL_TURNS = 6  # It solves a question early or not at all, and each turn takes seconds.
SUB, JUDGE = "sub_", "judge_"
ROLES = ("", SUB, JUDGE)

_CONSTRAINTS: dict[str, Any] = {
    "context_window": Count,
    "max_tokens": Count,
    "reasoning_effort": Effort,
    "temperature": AmountOrZero,
    "top_p": Share,
    "request_timeout_s": Amount,
    "max_retries": CountOrZero,
}
_OF_ONE_MODEL = ("price", "context_window")
_OF_ONE_SERVER = ("extra_body", "headers")
_OF_ANY_SERVER = ("max_tokens", "request_timeout_s", "max_retries")
_SETTINGS = {*_CONSTRAINTS, *_OF_ONE_MODEL, *_OF_ONE_SERVER, "thinking"}
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_ROOM_FOR_RETRIES_S = 300


def flag_name(name: str) -> str:
    """Spell a parameter's name as a flag."""
    return "--" + name.replace("_", "-").replace("headers", "header").replace("request-timeout-s", "request-timeout")


def runner_options(flags: Flags) -> dict[str, Any]:
    """Give the runner's arguments for its models. With no model named, nothing leaves this machine."""
    require_model_for_base_url(flags)
    spec, base_url = flags.get("model"), flags.get("base_url")
    options: dict[str, Any] = {}
    notice = None
    if not spec:
        choice = embedded_model()
        spec, notice, options["max_iterations"] = choice.spec, choice.notice, EMBEDDED_MODEL_TURNS
    flags = {**flags, "model": spec}
    _require_use_for(base_url, spec, flags.get("sub_model") or spec)
    own, sub = settings_of(flags, ""), settings_of(flags, SUB)
    options["llm_chat_fn"] = _client(spec, base_url, own)
    if notice:  # Only now is it known that the model can run here.
        say(notice)
    if flags.get("sub_model") or flags.get("sub_system_prompt") or sub.keys() - _OF_ONE_MODEL:
        located = _location(flags, SUB)
        inherited = _inherited(own, _location(flags, ""), located)
        options["sub_model"] = _client(*located, overlay(inherited, sub), flags.get("sub_system_prompt"))
        return options
    return options | {f"sub_{name}": sub.get(name) for name in _OF_ONE_MODEL}


def require_model_for_base_url(flags: Flags) -> None:
    """Refuse a server's address that comes with no model's name."""
    if flags.get("base_url") and not flags.get("model"):
        raise ConfigError("--base-url needs --model: the name under which that server offers its model.")


def subcall_client(flags: Flags) -> LLMClient:
    """Give the one model of a command that only answers sub-calls. Its flags have no prefix."""
    spec, base_url = flags["model"], flags.get("base_url")
    _require_use_for(base_url, spec)
    return _client(spec, base_url, settings_of(flags, ""), flags.get("sub_system_prompt"))


def with_time_for_requests(options: Mapping[str, Any], flags: Flags) -> dict[str, Any]:
    """Raise a run's bound on one call, which would otherwise end a request before its own time-out."""
    longest = max(flags.get(f"{role}request_timeout_s") or 0 for role in ("", SUB))
    needed = longest + _ROOM_FOR_RETRIES_S
    bound = options.get("call_timeout_s", EpisodeOptions.call_timeout_s)
    return {**options, "call_timeout_s": needed} if longest and needed > bound else dict(options)


def load_shaped_reward(spec: str, flags: Flags) -> Any:
    """Find the rubric or reward function that `spec` names, and apply the judges' flags to it."""
    settings = settings_of(flags, JUDGE)
    reward = load_reward(spec)
    if settings and not shape_judges(as_rubric(reward), **_load_options(settings)):
        unused = ", ".join(flag_name(JUDGE + name) for name in settings)
        say(f"No part of {spec} is a judge that was given a model string, so these have no effect: {unused}.")
    return reward


def named_rubric(spec: str | None, flags: Flags) -> Rubric | None:
    """Load the rubric that `spec` names, if any. What its file prints goes to stderr, and cannot spoil a result."""
    with contextlib.redirect_stdout(sys.stderr):
        return None if spec is None else as_rubric(load_shaped_reward(spec, flags))


def settings_of(flags: Flags, role: str) -> dict[str, Any]:
    """Check and read one role's flags. The result has no prefixes, and its headers' variables are not yet read."""
    settings = {}
    for name in sorted(_SETTINGS):
        if (value := flags.get(role + name)) is not None:
            flag = flag_name(role + name)
            if name in _CONSTRAINTS:
                check(flag, value, _CONSTRAINTS[name])
            settings[name] = _PARSERS[name](value, flag) if name in _PARSERS else value
    return settings


def overlay(lower: Flags, upper: Flags) -> dict[str, Any]:
    """Let `upper` replace what it sets. Headers add up, and the later of two with one name wins when they are sent."""
    both = {name: [*lower[name], *upper[name]] for name in lower if name.endswith("headers") and upper.get(name)}
    flags = {**lower, **upper, **both}
    for pair in ((f"{role}thinking", f"{role}reasoning_effort") for role in ROLES):
        if contradict(*map(flags.get, pair)) and any(name in upper for name in pair):  # They are one setting.
            flags = {name: value for name, value in flags.items() if name in upper or name not in pair}
    return flags


def meant_for_another(lower: Flags, upper: Flags) -> set[str]:
    """Name the flags in `lower` that belong to a model or a server which `upper` replaces."""
    stale = set()
    provider = service_of(upper.get("model") or "")
    if runs_in_process(provider) or (provider and lower.get("model") and provider != service_of(lower["model"])):
        stale.add("base_url")
    merged = {name: value for name, value in lower.items() if name not in stale} | dict(upper)
    for role in ("", SUB):
        was, now = _location(lower, role), _location(merged, role)
        names = [spec.removeprefix(provider_of(spec)) for spec, _ in (was, now)]
        if _server(*was) not in ("", _server(*now)):
            stale |= {role + name for name in (*_OF_ONE_SERVER, *_OF_ONE_MODEL)}
            if role and lower.get("model") not in (None, merged.get("model")):
                stale.add("sub_model")  # It would follow the root to a server that need not have it.
        elif names[0] not in ("", names[1]):
            stale |= {role + name for name in _OF_ONE_MODEL}
    return stale & lower.keys()


def _require_use_for(base_url: str | None, *specs: str) -> None:
    if base_url and all(map(runs_in_process, specs)):
        raise ConfigError("--base-url has no use with a local: model. Give the server's own name for its model.")


def _location(flags: Flags, role: str) -> tuple[str, str | None]:
    """A role's model string and base URL."""
    root, base_url = flags.get("model") or "", flags.get("base_url")
    return locate_sub_model(flags["sub_model"], root, base_url) if role and flags.get("sub_model") else (root, base_url)


def _server(spec: str, base_url: str | None) -> str:
    provider = service_of(spec)
    return base_url.rstrip("/") if base_url and not runs_in_process(spec) else provider


def _inherited(settings: Flags, root: tuple[str, str | None], sub: tuple[str, str | None]) -> dict[str, Any]:
    """The root's settings that hold for its sub-model. Another provider has other levels, fields and keys."""
    if _server(*root) != _server(*sub):
        return {name: value for name, value in settings.items() if name in _OF_ANY_SERVER}
    return {name: value for name, value in settings.items() if root == sub or name not in _OF_ONE_MODEL}


def _client(spec: str, base_url: str | None, settings: Flags, system_prompt: str | None = None) -> LLMClient:
    client: Any = load_model(spec, base_url=base_url, **_load_options(settings))
    if system_prompt:
        client.system_prompt = system_prompt  # Each of our clients uses it for a conversation that brings none.
    loaded: LLMClient = client
    return loaded


def _load_options(settings: Flags) -> dict[str, Any]:
    options = {name.removeprefix("request_"): value for name, value in settings.items()}
    if "headers" in options:
        latest = {name.lower(): (name, value) for name, value in options["headers"]}
        options["headers"] = {name: _VARIABLE.sub(_read_variable, value) for name, value in latest.values()}
    return options


def _read_variable(match: re.Match[str]) -> str:
    if not (value := os.environ.get(match[1], "").strip()):
        raise ConfigError(f"A header needs the environment variable {match[1]}, which is not set. Export it.")
    return value


def _parse_price(text: str, flag: str) -> Price:
    try:
        input_price, output_price = (float(part) for part in text.split(","))
    except ValueError:
        raise ConfigError(f"{flag} takes dollars per million input and output tokens, like 0.25,2.") from None
    return Price(input_price, output_price)


def _parse_body(text: str, flag: str) -> Mapping[str, Any]:
    advice = f"""{flag} takes one JSON object in single quotes, like '{{"top_k": 20}}'"""
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{advice} ({error}).") from None
    if not isinstance(body, dict):
        raise ConfigError(f"{advice}.")
    return RequestOptions(extra_body=body).extra_body or {}


def _parse_headers(lines: list[str], flag: str) -> list[tuple[str, str]]:
    """No message here quotes a line, since any part of a mistyped one may be the secret."""
    pairs = [(name.strip(), value.strip()) for name, _, value in (line.partition(":") for line in lines)]
    if not all(name and value for name, value in pairs):
        raise ConfigError(f"{flag} takes a name, a colon and a value, together in quotes: 'X-Team: research'.")
    RequestOptions(headers=dict(pairs))
    return pairs


_PARSERS: dict[str, Any] = {"price": _parse_price, "extra_body": _parse_body, "headers": _parse_headers}
