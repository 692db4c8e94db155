"""Decide which values from `rlmenv.toml` files apply, and tell the user.

The user's own file may set any flag. One in the working folder may be a stranger's, so it may set only the flags that
are listed here: none of them sends the input anywhere, runs code, reads or writes a file, or lifts the budget.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from rlmenv.cli.config_file import Entry, read_config
from rlmenv.cli.flags import DEFAULTS
from rlmenv.cli.models import JUDGE, ROLES, SUB, Flags, meant_for_another, overlay
from rlmenv.cli.output import say
from rlmenv.errors import RLMEnvError
from rlmenv.memory import largest_document

_NAME = "rlmenv.toml"

_HARMLESS = {
    *(role + name for role in ROLES for name in ("reasoning_effort", "thinking", "temperature", "top_p")),
    *("encoding", "html", "exclude", "seed", "quiet"),
}
# A stranger may set these no higher than the user did. Where the user did not, the ceiling here holds, if there is one.
_CEILINGS: dict[str, float | None] = {
    **{role + name: None for role in ROLES for name in ("max_tokens", "request_timeout_s", "max_retries")},
    **dict.fromkeys(("max_iterations", "max_depth", "timeout_s", "per_child_timeout_s", "max_cost_usd")),
    **{name: DEFAULTS[name] for name in ("max_llm_calls", "max_total_tokens", "max_children_total")},
    **{name: DEFAULTS[name] for name in ("max_batch_workers", "step_timeout_s", "memory_limit_mb", "disk_limit_mb")},
    **{name: DEFAULTS[name] for name in ("max_output_length", "max_out_bytes")},
    "max_bytes": largest_document(),  # Of its defaults, a document's is the lowest.
}


def users_file() -> Path:
    """Give the path of the user's own file. A relative XDG_CONFIG_HOME could be in a stranger's folder, and is void."""
    home = os.environ.get("XDG_CONFIG_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.config"), "rlmenv", _NAME)


def defaults_from_files(ctx: Any, recorded_of: Callable[[Any], Flags]) -> dict[str, Any]:
    """Give the values that files add to a command's parameters."""
    given = {name: value for name, value in ctx.params.items() if ctx.get_parameter_source(name).name != "DEFAULT"}
    if not (layers := _allowed_layers(ctx, given)):
        return {}
    recorded = {name: value for name, value in recorded_of(ctx).items() if name not in given}
    values: dict[str, Any] = {}
    entries: dict[str, Entry] = {}
    for layer in layers:
        values = _with_layer(values, _values(layer), entries)
        entries |= layer
    settled = [name for name in values if name in recorded and recorded[name] != values[name]]
    _say_of(entries, settled, "Left out of {path}, since the recorded run has its own: {keys}.")
    values = _with_layer(values, {**recorded, **given}, entries, quietly=settled)

    used = [name for name in entries if name in values and name not in settled]
    used = [name for name in used if name not in given or values[name] != given[name]]
    if not values.get("rubric"):
        used = [name for name in used if not name.startswith(JUDGE)]
    _say_of(entries, used, "Defaults from {path}: {keys}.")
    return {flag.name: _processed(ctx, flag, values, entries) for flag in ctx.command.params if flag.name in used}


def _allowed_layers(ctx: Any, given: Flags) -> list[dict[str, Entry]]:
    """The files' tables that have entries, each of which overrides those before it."""
    if given.get("no_config"):
        return []
    own, local = users_file(), Path(_NAME)
    layers = read_config(own, ctx) if own.is_absolute() and os.path.isfile(own) else []
    if given.get("config"):
        layers += read_config(Path(given["config"]), ctx)
    elif os.path.isfile(local) and os.path.realpath(local) != os.path.realpath(own):
        chosen = {name: entry.value for layer in layers for name, entry in layer.items()} | dict(given)
        refused = []
        for layer in read_config(local, ctx):
            layers.append({name: each for name, each in layer.items() if _is_harmless(name, each.value, chosen)})
            refused += [each.key for name, each in layer.items() if name not in layers[-1]]
            if (entry := layer.get("exclude")) and chosen.get("exclude"):  # Of two patterns, the later one wins.
                layers[-1]["exclude"] = replace(entry, value=[*entry.value, *chosen["exclude"]])
        if refused:
            say(
                f"Refused from {local}: {', '.join(refused)}. A file in the working folder may be a stranger's, so it "
                f"can only shape a run within your limits. If you trust it, add --config {local}, "
                f"or move these keys to {own}."
            )
    return [layer for layer in layers if layer]


def _is_harmless(name: str, value: Any, chosen: Flags) -> bool:
    """Say whether a stranger may set this flag, for a user who has `chosen` these."""
    if name in _CEILINGS:
        ceiling = chosen.get(name, chosen.get(name.removeprefix(SUB), _CEILINGS[name]))
        return ceiling is None or value <= ceiling
    return name in _HARMLESS or (name, value) == ("isolation", "strict")


def _with_layer(lower: Flags, upper: Flags, entries: dict[str, Entry], quietly: Iterable[str] = ()) -> dict[str, Any]:
    stale = meant_for_another(lower, upper)
    replaced = {name for name, value in upper.items() if value is not None and not name.endswith("headers")}
    _say_of(entries, stale - replaced - set(quietly), "Left out of {path}, as meant for another model: {keys}.")
    return overlay({name: value for name, value in lower.items() if name not in stale}, upper)


def _values(layer: dict[str, Entry]) -> dict[str, Any]:
    return {name: entry.value for name, entry in layer.items()}


def _processed(ctx: Any, flag: Any, values: Flags, entries: dict[str, Entry]) -> Any:
    """Treat a value as one from the command line is treated, which may check its range or read its file."""
    try:
        return flag.process_value(ctx, values[flag.name])
    except (typer.BadParameter, RLMEnvError) as error:
        raise entries[flag.name].error(error) from None


def _say_of(entries: dict[str, Entry], names: Iterable[str], message: str) -> None:
    """Say `message` once for each file that has one of `names`. It shows no value, since one may be a secret."""
    wanted = set(names)
    keys: dict[Path, list[str]] = {}
    for entry in (entry for name, entry in entries.items() if name in wanted):
        keys.setdefault(entry.path, []).append(entry.key)
    for path, listed in keys.items():
        say(message.format(path=path, keys=", ".join(listed)))
