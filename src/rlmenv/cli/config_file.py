"""Read one `rlmenv.toml` into values for a subcommand's flags. `defaults.py` decides which of them apply."""

import difflib
import inspect
import json
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer
from pydantic import TypeAdapter, ValidationError

from rlmenv.cli.flags import DEFAULTS, SIZE
from rlmenv.cli.models import ROLES, settings_of
from rlmenv.errors import ConfigError, RLMEnvError
from rlmenv.inputs.decoding import decode
from rlmenv.options import with_options
from rlmenv.rlm.scope import RunOptions
from rlmenv.text import one_line

_TABLES = ("ask", "eval", "serve", "mcp", "train", "audit", "replay")
_READ_ALL_AT_THE_TOP = ("ask", "eval")
# The other commands use their model for another job, so they take it, and what is said of it, from their own table.
_OF_THE_MODEL = ("base_url", "price", "context_window", "extra_body", "headers", "system_prompt", "sub_system_prompt")
# At the top, `out` is an evaluation's folder. A replay must cut a cell's output where its trace did.
_NOT_FROM_THE_TOP = (("ask", "out"), ("replay", "max_output_length"))
_NOT_KEYS = ("config", "no_config")
# A relative path to code, a prompt, readable files or the cache must not mean another one in each working folder.
_BESIDE_THE_FILE = ("rubric", "env", "system_prompt", "sub_system_prompt", "readable_paths", "cache")
_LARGEST_BYTES = 2**20


@dataclass(frozen=True)
class Entry:
    """One value in a file, with the key as it is written there."""

    path: Path
    key: str
    value: Any

    def error(self, problem: object) -> ConfigError:
        """Make an error that says where this value is."""
        return ConfigError(f"In {self.path}, {one_line(self.key)}: {problem}")


def read_config(path: Path, ctx: Any) -> list[dict[str, Entry]]:
    """Give the top of the file and then the running subcommand's table, each by the names of its parameters."""
    top, command = _parse(path), ctx.command
    tables = {name: top.pop(name) for name in _TABLES if isinstance(top.get(name), dict)}
    own = _keys_of(command)
    from_the_top = {
        key: flag
        for key, flag in own.items()
        if (command.name in _READ_ALL_AT_THE_TOP or (flag.rich_help_panel and flag.name not in _OF_THE_MODEL))
        and (command.name, flag.name) not in _NOT_FROM_THE_TOP
    }
    layers: list[dict[str, Entry]] = []
    for table, prefix, keys in ((top, "", from_the_top), (tables.get(command.name, {}), f"{command.name}.", own)):
        layer: dict[str, Entry] = {}
        layers.append(layer)
        for key, value in table.items():
            entry = Entry(path, prefix + key, value)
            if (flag := keys.get(_plain(key))) is not None:
                if flag.name in layer:
                    raise entry.error(f"it sets the same flag as {layer[flag.name].key}. Remove one of the two.")
                layer[flag.name] = Entry(path, entry.key, _checked(entry, flag, ctx))
            elif prefix or not any(_plain(key) in other for other in _keys_in(ctx, _READ_ALL_AT_THE_TOP)):
                raise entry.error(_advice_on_unknown(_plain(key), own, ctx))
    return layers


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read ({error.strerror}). Mend that, or add --no-config.") from None
    if len(data) > _LARGEST_BYTES:
        raise ConfigError(f"{path} is over 1 MB, so it is no file of settings. Move it, or add --no-config.")
    try:
        return tomllib.loads(decode(data))
    except (ValueError, RecursionError, RLMEnvError) as error:
        raise ConfigError(
            f"{path} is not valid TOML: {one_line(str(error), 200).rstrip('.')}. Write each setting on its own line, "
            'like reasoning_effort = "low" or thinking = false, or add --no-config.'
        ) from None


def _plain(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def _keys_of(command: Any) -> dict[str, Any]:
    """A command's flags, by each of their long names and by the name that they have in Python."""
    flags = (each for each in command.params if each.param_type_name == "option" and each.name not in _NOT_KEYS)
    return {_plain(name): flag for flag in flags for name in (flag.name, *flag.opts) if len(name) > 2}


def _keys_in(ctx: Any, commands: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """This is lazy, since each command that it reaches has to be imported."""
    return (_keys_of(ctx.parent.command.get_command(ctx, name)) for name in commands)


def _advice_on_unknown(key: str, own: Mapping[str, Any], ctx: Any) -> str:
    if owners := [name for name, keys in zip(_TABLES, _keys_in(ctx, _TABLES), strict=True) if key in keys]:
        return f"it does not belong here. Put it under {' or '.join(f'[{name}]' for name in owners)}."
    if close := difflib.get_close_matches(key.lower(), [*own, *_TABLES], n=1):
        return f"there is no such key. Did you mean {close[0]}?"
    return f"there is no such key. Use the name of a flag in `rlmenv {ctx.command.name} --help`, or remove it."


def _checked(entry: Entry, flag: Any, ctx: Any) -> Any:
    """The value as the flag would have it. No message here quotes a value of the wrong type, which may be a secret."""
    kind = TypeAdapter[Any](inspect.signature(ctx.command.callback).parameters[flag.name].annotation)
    try:
        # Strict JSON has TOML's types but for dates: text is no number, and true is not 1.
        value = kind.validate_json(json.dumps(_as_typed(entry.value, flag, ctx)), strict=True)
    except typer.BadParameter as error:
        raise entry.error(error) from None
    except (TypeError, ValidationError) as error:
        wanted = error.errors()[0]["msg"] if isinstance(error, ValidationError) else "a date needs quotes"
        raise entry.error(f"{wanted.replace('Input', 'the value', 1)}. It sets {flag.opts[0]}.") from None
    try:
        for role in ROLES:
            settings_of({flag.name: value}, role)
        if flag.name in DEFAULTS and flag.name not in _BESIDE_THE_FILE:
            with_options(RunOptions(), {flag.name: value})
    except ConfigError as error:
        raise entry.error(error) from None
    if flag.name not in _BESIDE_THE_FILE or (flag.name in ("rubric", "env") and ".py:" not in value):
        return value
    if isinstance(value, list):
        return [entry.path.parent / path.expanduser() for path in value]
    return str(entry.path.parent / Path(value).expanduser())


def _as_typed(value: Any, flag: Any, ctx: Any) -> Any:
    """Spell TOML's tables and arrays as the command line does, and read a size as it does."""
    if flag.metavar == SIZE and type(value) in (int, str):
        return flag.process_value(ctx, str(value))
    if flag.name.endswith("extra_body") and isinstance(value, dict):
        return json.dumps(value)
    if flag.name.endswith("headers") and isinstance(value, dict):
        return [f"{name}: {text}" if isinstance(text, str) else text for name, text in value.items()]
    if flag.name.endswith("price") and isinstance(value, list):
        return ",".join(map(str, value))
    return [value] if flag.multiple and isinstance(value, str) else value
