import pytest

from rlmenv import __version__
from rlmenv.cli.main import app
from tests.support.command import rlmenv

HEAVY = {
    *("aiohttp", "anthropic", "asyncio", "fastapi", "httpx2", "jsonschema", "mcp", "numpy", "openai", "pyarrow"),
    *("pydantic", "pypdf", "ray", "rich", "starlette", "torch", "transformers", "trl", "uvicorn", "websockets"),
}


@pytest.mark.parametrize("command", ["", *(command.name for command in app.registered_commands)])
def test_help_imports_no_heavy_package(command):
    done = rlmenv(*command.split(), "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout.startswith(f"Usage: rlmenv {command}")
    assert "typer" in imported and imported & HEAVY == set()


def test_the_version():
    done = rlmenv("--version")
    assert (done.returncode, done.stdout) == (0, f"rlmenv {__version__}\n")
