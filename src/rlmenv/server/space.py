"""This module writes a folder that `openenv push` accepts, and that builds into a Hugging Face Space.

The folder holds a copy of rlmenv under `src/`, since no registry has it, and the user's files under `app/`.
"""

import ast
import json
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

import rlmenv
from rlmenv.errors import ConfigError

APP_FOLDER = "app"

_PORT = 8000
_NAME = re.compile(r"[A-Za-z0-9]+(?:[-_.][A-Za-z0-9]+)*")
# `openenv push` leaves these out, so a server that needs one must fail when it is tried, and not on the Space.
_NOT_PUSHED = shutil.ignore_patterns(".*", "__pycache__", "*.pyc", "*.egg-info")

_DOCKERFILE = """\
FROM python:{python}-slim

# A Space runs its container as user 1000.
RUN useradd --create-home --uid 1000 rlmenv

COPY pyproject.toml /tmp/space/
COPY src /tmp/space/src
RUN pip install --no-cache-dir /tmp/space && rm -rf /tmp/space

USER rlmenv
COPY --chown=rlmenv {app} /home/rlmenv/{app}
WORKDIR /home/rlmenv/{app}
EXPOSE {port}

# The server refuses to start until RLMENV_TOKEN is set, or RLMENV_NO_AUTH=1 opts out.
CMD {command}
"""
_PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

# This installs the copy of rlmenv in src/. Do not add rlmenv to the dependencies: it is not on PyPI.
[project]
name = "rlmenv"
version = "{version}"
dependencies = {dependencies}

[project.scripts]
rlmenv = "rlmenv.cli.main:main"

[tool.hatch.build.targets.wheel]
packages = ["src/rlmenv"]
"""
_MANIFEST = """\
spec_version: 1
name: "{name}"
type: space
runtime: fastapi
port: {port}
"""
_README = """\
---
title: "{name}"
sdk: docker
app_port: {port}
base_path: /web
tags:
  - openenv
---

# {name}

This is an OpenEnv environment, served by rlmenv. Play it at `/web`, or connect to it with `rlmenv.{client}` or with
OpenEnv's `GenericEnvClient`. The server needs the secret `RLMENV_TOKEN`, which clients must then show.
"""
_CLIENT = '''\
"""The client of this environment."""

from rlmenv import {client}

__all__ = ["{client}"]
'''


def write_space(
    folder: Path, flags: Sequence[str], files: Iterable[Path], requirements: Iterable[str], *, client: str
) -> None:
    """Write a Space that runs `rlmenv serve` with these `flags`, into a new `folder` whose name it takes.

    Args:
        folder: The folder to make.
        flags: Flags of `rlmenv serve`, besides the address.
        files: Files and folders within the working folder. Each keeps its path from there.
        requirements: Packages to install, besides those that rlmenv needs.
        client: The name of the class with which to connect.
    """
    if not _NAME.fullmatch(folder.name):
        raise ConfigError(f"{folder.name!r} cannot be a Space's name. Name the folder like my-env, in ASCII.")
    (folder / APP_FOLDER).mkdir(parents=True)
    for path in files:
        _copy(path, folder / APP_FOLDER)
    shutil.copytree(Path(rlmenv.__file__).parent, folder / "src" / "rlmenv", ignore=_NOT_PUSHED)
    installed = metadata.distribution("rlmenv")
    needed = [requirement for requirement in installed.requires or () if "extra ==" not in requirement]
    facts = {
        "name": folder.name,
        "app": APP_FOLDER,
        "port": _PORT,
        "client": client,
        "version": rlmenv.__version__,
        "python": "{}.{}".format(*sys.version_info),
        "command": json.dumps(["rlmenv", "serve", *flags, "--host", "0.0.0.0", "--port", str(_PORT)]),
        "dependencies": json.dumps([*needed, *requirements], indent=4, ensure_ascii=False),
    }
    texts = {
        "Dockerfile": _DOCKERFILE.format(**facts),
        "pyproject.toml": _PYPROJECT.format(**facts),
        "openenv.yaml": _MANIFEST.format(**facts),
        "README.md": _README.format(**facts),
        "client.py": _CLIENT.format(**facts),
        "__init__.py": '"""`openenv push` requires this file."""\n',
        "src/LICENSE": installed.read_text("licenses/LICENSE") or "",
        # The Hub keeps no empty folder, and the Dockerfile copies this one.
        f"{APP_FOLDER}/about-this-folder.txt": "The server starts in this folder.\n",
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    (folder / "outputs").mkdir()  # `openenv push` warns without it.


def imported_packages(files: Iterable[Path]) -> list[metadata.Distribution]:
    """List the installed packages, other than rlmenv, that these Python files import."""
    modules: set[str] = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.add(node.module)
    owners = metadata.packages_distributions()
    names = {name for module in modules for name in owners.get(module.partition(".")[0], ())}
    return [metadata.distribution(name) for name in sorted(names - {"rlmenv"})]


def _copy(path: Path, app: Path) -> None:
    if not path.exists():
        raise ConfigError(f"There is no file or folder {path}.")
    # The path is not resolved, since the server will look for a link's target under the link's name.
    inside = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    if inside.is_absolute() or ".." in inside.parts:
        raise ConfigError(f"{path} is outside the working folder. Run this in a folder that holds all your files.")
    if skipped := _NOT_PUSHED("", list(inside.parts)):
        raise ConfigError(f"`openenv push` would leave out {inside}, for the name {min(skipped)}. Rename that.")
    (app / inside).parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        shutil.copytree(path, app / inside, ignore=_NOT_PUSHED, dirs_exist_ok=True)
    else:
        shutil.copyfile(path, app / inside)
