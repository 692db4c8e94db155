"""`rlmenv serve --env` serves a user's own environment in place of the REPL's."""

from typing import Any

from fastapi import FastAPI

from rlmenv.cli import flags
from rlmenv.cli.models import Flags, load_shaped_reward
from rlmenv.cli.output import say
from rlmenv.env.repl_environment import REPLEnvironment
from rlmenv.errors import ConfigError
from rlmenv.rubrics import as_rubric
from rlmenv.server import create_app
from rlmenv.server.app import SERVER_OPTIONS
from rlmenv.server.user_environment import load_environment

_OTHER_FLAGS = ("env", "host", "port", "max_sessions", "drain_timeout_s", "config", "no_config")


def environment_app(ctx: Any, arguments: Flags) -> FastAPI:
    """Build the app of the environment that `--env` names. `arguments` are the subcommand's."""
    rubric = as_rubric(load_shaped_reward(arguments["rubric"], arguments)) if arguments["rubric"] else None
    env = load_environment(arguments["env"], rubric)
    options = SERVER_OPTIONS if issubclass(env.env_cls, REPLEnvironment) else SERVER_OPTIONS - {"context_cache_mb"}
    _refuse_unused(ctx, {*options, *_OTHER_FLAGS, *(["rubric", *flags.JUDGES] if arguments["rubric"] else [])})
    name = env.env_cls.__name__
    if not getattr(env.env_cls, "SUPPORTS_CONCURRENT_SESSIONS", False):
        say(f"{name} gets one session at a time. If its instances share nothing, set SUPPORTS_CONCURRENT_SESSIONS.")
    return create_app(
        env.factory,
        env.action_cls,
        env.observation_cls,
        name,
        arguments["max_sessions"],
        state_cls=env.state_cls,
        playground=True,
        **flags.given(arguments, options),
    )


def _refuse_unused(ctx: Any, used: set[str]) -> None:
    """A typed flag that would do nothing is an error. A variable or a file serves other commands too, and is not."""
    typed: list[str] = []
    inherited: list[str] = []
    for flag in ctx.command.params:
        source = ctx.get_parameter_source(flag.name).name if flag.name in ctx.params else "DEFAULT"
        if flag.name in used:
            continue
        if source == "COMMANDLINE":
            typed.append(flag.opts[0])
        elif source == "ENVIRONMENT":
            inherited.append(flag.envvar if isinstance(flag.envvar, str) else flag.opts[0])
        elif ctx.params.get(flag.name) not in (None, flag.default, (), []):  # It is from an rlmenv.toml.
            inherited.append(flag.opts[0])
    if typed:
        raise ConfigError(
            f"These flags are for the built-in REPL environment, and would do nothing with --env: {', '.join(typed)}. "
            "Leave them out, and configure your environment in its own code."
        )
    if inherited:
        say(f"These settings are for the built-in REPL environment, and do nothing with --env: {', '.join(inherited)}.")
