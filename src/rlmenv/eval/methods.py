"""The methods that an evaluation compares. Each is a change to the runner's setup."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from rlmenv.episode.subcalls import Subcall
from rlmenv.errors import ConfigError, FailureKind, SubcallError
from rlmenv.rlm.plain import PlainPrompt
from rlmenv.rlm.prompts import RLM_SYSTEM_PROMPT_NO_SUBCALLS
from rlmenv.runner.conversation import Setup

RLM, PLAIN, REPL = "rlm", "plain", "repl"
COMPARISON = (PLAIN, REPL, "depth1", "depth2")
"""The four methods of the RLM paper, to pass as `methods`."""

_DEPTH = re.compile(r"depth([1-9][0-9]?)")


def parse_methods(methods: str | Iterable[str]) -> tuple[str, ...]:
    """Check the names of methods, given as a list or with commas between them."""
    names = [str(name).strip() for name in (methods.split(",") if isinstance(methods, str) else methods)]
    for name in names or [""]:
        if name not in (RLM, PLAIN, REPL) and not _DEPTH.fullmatch(name):
            raise ConfigError(f"{name!r} is not a method. Choose among rlm, plain, repl, depth1, depth2 and so on.")
    return tuple(dict.fromkeys(names))


def setup_for(method: str, base: Setup, truncate_to: int | None) -> Setup:
    """Change `base` for one episode of `method`. The model must have been prepared, so that its size is known."""
    if method == PLAIN:
        return replace(base, strategy=PlainPrompt(truncate_to))
    if depth := _DEPTH.fullmatch(method):
        return replace(base, options=replace(base.options, max_depth=int(depth[1])))
    if method != REPL:
        return base
    client, prompt = base.model.client, base.options.system_prompt
    if prompt is None and (client.briefing == "full" or not (client.briefing or client.small)):
        prompt = RLM_SYSTEM_PROMPT_NO_SUBCALLS  # The shorter built-in prompts offer no sub-calls as they are.
    options = replace(base.options, max_depth=0, system_prompt=prompt)
    return replace(base, options=options, make_subcalls=lambda scope: _refuse)


async def _refuse(calls: Sequence[Subcall], *, batched: bool) -> list[Any]:
    reason = "Sub-calls are switched off in this run. Use code, and read its output."
    return [SubcallError(reason, kind=FailureKind.REFUSED)] * len(calls)
