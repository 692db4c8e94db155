"""`rlmenv space` writes a folder that `openenv push` turns into a Hugging Face Space."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from rlmenv.cli import flags
from rlmenv.cli.output import say
from rlmenv.errors import ConfigError
from rlmenv.rubrics.loading import loaded_modules
from rlmenv.server.space import APP_FOLDER, imported_packages, write_space
from rlmenv.server.user_environment import load_environment
from rlmenv.types import REPLAction

_NOT_FOR_A_SPACE = {
    "--token": "Anyone who can see the Space could read it. Push with --secret RLMENV_TOKEN=... instead.",
    "--host": "The Dockerfile sets the address.",
    "--port": "The Dockerfile sets the address.",
    "--env": "Put it before the --, so that its files are copied.",
}
_ABSOLUTE_PATH = re.compile(r"(?:^|[=:])~?/(?!/)")  # As in --files=/data or local:/models, but not in a URL.

app = flags.subcommand()


@app.command()
def space(
    folder: Annotated[Path, typer.Argument(help="The folder to make. The Space gets its name.")],
    serve_flags: Annotated[
        list[str] | None, typer.Argument(metavar="[-- FLAGS]", help="Flags for the Space's `rlmenv serve`.")
    ] = None,
    env: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="Your own environment. Default: the REPL environment.")
    ] = None,
    include: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Another file or folder to copy. It can be repeated.")
    ] = None,
) -> None:
    """Write a folder that `openenv push` turns into a Hugging Face Space, and check that its server starts."""
    if os.path.lexists(folder):
        raise ConfigError(f"{folder} exists already. Remove it, or name a new folder.")
    serve_flags = serve_flags or []
    for flag in (each.partition("=")[0] for each in serve_flags):
        if flag in _NOT_FOR_A_SPACE:
            raise ConfigError(f"{flag} cannot be among a Space's flags. {_NOT_FOR_A_SPACE[flag]}")
    if outside := next((each for each in serve_flags if _ABSOLUTE_PATH.search(each)), None):
        raise ConfigError(
            f"The Space will not have the path in {outside!r}. Write it from the working folder, and --include it."
        )
    client = "REPLEnv" if env is None or load_environment(env).action_cls is REPLAction else "EnvClient"
    if env is not None:
        serve_flags = ["--env", _from_working_folder(env), *serve_flags]
    code = [Path(file) for module in loaded_modules() if (file := vars(module).get("__file__"))]
    try:
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch, folder.name)
            requirements = _requirements([*code, *(path for path in include or () if path.suffix == ".py")])
            write_space(draft, serve_flags, [*code, *(include or ())], requirements, client=client)
            _try_server(draft, serve_flags)
            shutil.copytree(draft, folder)
    except (OSError, SyntaxError) as error:
        raise ConfigError(f"{folder} could not be written: {error}") from None
    say(f"Wrote {folder}, whose server starts here. To publish it, run:")
    say(f'  openenv push {shlex.quote(str(folder))} --secret RLMENV_TOKEN="$RLMENV_TOKEN"')


def _from_working_folder(spec: str) -> str:
    source, _, name = spec.rpartition(":")
    return f"{os.path.relpath(os.path.expanduser(source))}:{name}" if source.endswith(".py") else spec


def _requirements(code: list[Path]) -> list[str]:
    """Pin what the code imports. A package that came from no registry may share its name with a stranger's there."""
    requirements = []
    for package in imported_packages(code):
        if package.read_text("direct_url.json"):
            say(f"{package.name} was not installed from a registry. Add its address to the Space's pyproject.toml.")
        else:
            requirements.append(f"{package.name}=={package.version.partition('+')[0]}")
    if requirements:
        say(f"The Space will also install {', '.join(requirements)}.")
    return requirements


def _try_server(folder: Path, serve_flags: list[str]) -> None:
    """Start the server from a copy of the folder's files, so that a missing file or a bad flag shows now."""
    with tempfile.TemporaryDirectory() as scratch:
        working = shutil.copytree(folder / APP_FOLDER, Path(scratch, APP_FOLDER))
        # The container has neither the user's own rlmenv.toml, nor the working folder on Python's path.
        variables = os.environ | {"XDG_CONFIG_HOME": scratch, "PYTHONPATH": "", "PYTHONSAFEPATH": "1"}
        command = [sys.executable, "-m", "rlmenv", "serve", *serve_flags, "--port", "0"]
        with subprocess.Popen(
            command, cwd=working, env=variables, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace"
        ) as server:
            last = ""
            try:
                for line in server.stderr or ():
                    if line.startswith("Serving on "):
                        return
                    last = line.strip() or last
            finally:
                server.kill()
    raise ConfigError(
        "Nothing was written, since the Space's server would not start. If it lacks a file, add that with --include. "
        f"It said: {last.removeprefix('rlmenv: ')}"
    )
