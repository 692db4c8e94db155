import subprocess
import sys

import pytest
from typer.testing import CliRunner

from rlmenv import __version__
from rlmenv.cli.main import SUBCOMMANDS, app
from tests.support.command import rlmenv

EXTRAS = {"anthropic", "matplotlib", "openai", "pyarrow", "pypdf", "ray", "torch", "transformers", "trl"}
HEAVY = {
    *("aiohttp", "asyncio", "fastapi", "httpx2", "jinja2", "jsonschema", "mcp", "numpy", "pydantic", "rich"),
    *("starlette", "uvicorn", "websockets", *EXTRAS),
}


def help_and_imports(*command):
    done = rlmenv(*command, "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    return done.stdout, imported


def test_help_lists_every_subcommand_and_imports_no_heavy_package():
    shown, imported = help_and_imports()
    assert shown.startswith("Usage: rlmenv ") and all(f"\n  {command} " in shown for command in SUBCOMMANDS)
    assert imported & HEAVY == set()


@pytest.mark.parametrize("command", SUBCOMMANDS)
@pytest.mark.slow
def test_a_subcommands_help_needs_no_extra_and_no_providers_sdk(command):
    shown, imported = help_and_imports(command)
    assert shown.startswith(f"Usage: rlmenv {command}") and imported & EXTRAS == set()


def test_help_shows_a_default_from_the_library():
    code = """
import sys
from rlmenv import load_context
from rlmenv.cli.main import main
load_context.__kwdefaults__["html"] = "braille"
sys.argv[1:] = ["ask", "--help"]
main()
"""
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "as text or source. Default: braille." in " ".join(shown.split())


def test_a_misspelt_subcommand_gets_a_suggestion():
    done = CliRunner().invoke(app, ["evl"])
    assert done.exit_code == 2 and "Did you mean 'eval'?" in done.stderr


def test_the_version():
    done = rlmenv("--version")
    assert (done.returncode, done.stdout) == (0, f"rlmenv {__version__}\n")
