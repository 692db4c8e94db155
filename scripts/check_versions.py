"""Check that rlmenv resolves beside the training stack, and test it on versions other than those in constraints.txt.

Versions are pinned here, so that a new release elsewhere cannot fail an unrelated change. `--latest` lifts the pins.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import run_uv
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
UV = find_uv_bin()  # Found before any thread starts, as `sysconfig` is not thread-safe in Python 3.11.

VERIFIERS = "verifiers==0.4.0"
# verifiers sets no upper bound on these packages of its makers', and constraints.txt does not have them.
VERIFIERS_PINS = [
    "prime-pydantic-config==0.4.3",
    "prime-runs==0.1.4",
    "prime-sandboxes==0.5.18",
    "prime-traces==0.0.10",
    "prime-tunnel==0.1.17",
    "renderers==0.1.12",
]

# Each of these must resolve in one environment with rlmenv[train]. docs/reference/installing.md lists them too.
STACKS = {
    "vLLM": ["vllm==0.36.0"],
    "TRL with vLLM": ["trl[vllm]==1.20.0", "vllm==0.35.0"],
    "verifiers": [VERIFIERS],
}
GPU_MACHINE = ["--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_36"]

NEWEST_MCP = "mcp==2.4.1"
FIRST_MCP_2 = "mcp==2.0.0"  # verifiers needs exactly this one.
MCP_TESTS = ["tests/server/agent_tools"]

OLDEST_PYTHON = "3.11"  # The oldest packages have no wheels for the newest Python.
LIGHT_EXTRAS = ["bedrock", "math", "office", "parquet", "pdf", "vertex"]
# These are the tests that lean most on a dependency, for the time that they take.
OLDEST_TESTS = [
    "tests/cli/test_main.py",  # typer, rich
    "tests/context/test_cache.py",  # cachetools
    "tests/episode/test_answer_types.py",  # pydantic, jsonschema, referencing, regex
    "tests/eval/test_report.py",  # jinja2, markupsafe, matplotlib
    "tests/inputs",  # charset-normalizer, pathspec, and the libraries that read documents
    "tests/llm/test_catalog.py",  # genai-prices
    "tests/llm/test_hosted_apis.py",  # openai, anthropic, aiohttp, httpx2
    "tests/llm/test_providers.py",  # Azure, Bedrock and Vertex through those SDKs
    "tests/rubrics/test_outcomes.py",  # python-dateutil
    "tests/server/agent_tools/test_endpoint.py",  # mcp
    "tests/server/test_access.py",  # uvicorn, websockets
    "tests/server/test_protocol.py",  # fastapi, starlette, prometheus-client
    "tests/tasks/test_files.py::test_parquet",  # pyarrow
]
ALL_OLDEST_TESTS = [
    "--numprocesses=2",
    # The oldest SDKs came before today's models.
    "--deselect=tests/test_docs.py::test_the_models_that_we_name_are_live_and_priced",
    # The oldest openai drops a query parameter that has no value.
    "--deselect=tests/llm/test_model_strings.py::test_base_urls_as_people_write_them[OpenAIClient-/api/v2?",
]
QUICK = ["-m", "not real_model and not slow and not browser"]
TEST_TOOLS = ["httpx", "hypothesis", "psutil", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]
MORE_TEST_TOOLS = ["huggingface_hub", "pandas", "requests"]


class CheckError(Exception):
    """A check failed, and this is its output."""


def run(*command: object, environment: dict[str, str], stdin: str = "") -> str:
    result = subprocess.run(
        list(map(str, command)), cwd=ROOT, env=environment, input=stdin, capture_output=True, text=True
    )
    if result.returncode:
        raise CheckError(result.stdout + result.stderr)
    return result.stdout


def uv(*arguments: object, stdin: str = "") -> str:
    return run(UV, *arguments, environment=run_uv.environment(), stdin=stdin)


def name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def read_pins(text: str) -> dict[str, str]:
    return {name_of(line): line for line in text.splitlines() if "==" in line and not line.startswith("#")}


PINS = read_pins((ROOT / "constraints.txt").read_text())


def resolve(requirements: Iterable[str], *options: object, prefer: Iterable[str] = ()) -> dict[str, str]:
    """Resolve without installing. Each pin in `prefer` is kept unless a requirement rules it out."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "pins.txt")
        output.write_text("\n".join(prefer))  # uv starts from the pins in the file that it is about to write.
        uv("pip", "compile", "-", "--no-annotate", "--output-file", output, *options, stdin="\n".join(requirements))
        return read_pins(output.read_text())


def check_stack(stack: list[str], latest: bool) -> str:
    if latest:  # Resolve the stack alone and pin it. Otherwise an old release of it could be chosen to suit us.
        alone = resolve((pin.partition("==")[0] for pin in stack), *GPU_MACHINE)
        stack = [pin.partition("==")[0] + str(Requirement(alone[name_of(pin)]).specifier) for pin in stack]
    pins = resolve(stack, "pyproject.toml", "--extra", "train", *GPU_MACHINE)
    return " ".join(pins[name] for name in (*map(name_of, stack), "mcp", "openai"))


def install(name: str, python: str, pins: dict[str, str]) -> Path:
    """Make an environment that holds `pins`, and rlmenv built as a user's `pip install .` builds it."""
    folder = ROOT / f".venv-{name}"
    uv("venv", "--clear", "--python", python, folder)
    uv("pip", "install", "--python", folder, "--refresh-package", "rlmenv", ".", *pins.values())
    return folder


def run_tests(folder: Path, arguments: list[str]) -> str:
    # Bytecode is written on first use, which costs far less than compiling the whole environment.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [folder / "bin" / "pytest", "-q", "-p", "no:cacheprovider", *QUICK, *arguments]
    return run(*command, environment=environment).splitlines()[-1]


def check_mcp(name: str, mcp: str, latest: bool) -> str:
    """Test MCP in an environment with no extras."""
    prefer = () if latest else PINS.values()
    pins = resolve([mcp, *TEST_TOOLS], "pyproject.toml", "--python", sys.executable, prefer=prefer)
    return f"{pins['mcp']}, {run_tests(install(name, sys.executable, pins), MCP_TESTS)}"


def check_verifiers(latest: bool) -> str:
    """Test the plugin for verifiers, which cannot share the main environment with OpenEnv."""
    wanted, prefer = ("verifiers>=0.4", []) if latest else (VERIFIERS, [*PINS.values(), *VERIFIERS_PINS])
    pins = resolve([wanted, *TEST_TOOLS], "pyproject.toml", "--python", sys.executable, prefer=prefer)
    return f"{pins['verifiers']}, {run_tests(install('verifiers', sys.executable, pins), ['tests/verifiers'])}"


def check_oldest(all_tests: bool) -> str:
    """Test with each dependency at the lower bound that pyproject.toml gives it."""
    extras = [*LIGHT_EXTRAS, "ray"] if all_tests else LIGHT_EXTRAS
    declared = [
        *PROJECT["dependencies"],
        *(each for extra in extras for each in PROJECT["optional-dependencies"][extra]),
    ]
    # Exact pins, unlike uv's `lowest-direct`, fail if another package rules out a bound, which would then go untested.
    oldest = [each.replace(">=", "==") for each in declared]
    tools = TEST_TOOLS + MORE_TEST_TOOLS * all_tests
    pins = resolve([*oldest, *tools], "--python-version", OLDEST_PYTHON, prefer=PINS.values())
    return run_tests(install("oldest", OLDEST_PYTHON, pins), ALL_OLDEST_TESTS if all_tests else OLDEST_TESTS)


def report(title: str, check: Callable[[], str]) -> bool:
    start = time.monotonic()
    try:
        outcome = check()
    except CheckError as error:
        print(f"FAILED  {title}\n{error}", flush=True)
        return False
    print(f"ok      {title}: {outcome} ({time.monotonic() - start:.0f} s in all)", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latest", action="store_true", help="use the newest releases of the stack and of mcp")
    parser.add_argument("--all-tests", action="store_true", help="run every quick test on the oldest versions")
    options = parser.parse_args()
    checks = {
        "The oldest versions": partial(check_oldest, options.all_tests),
        "The verifiers plugin": partial(check_verifiers, options.latest),
        "The newest mcp": partial(check_mcp, "mcp-newest", "mcp>=2" if options.latest else NEWEST_MCP, options.latest),
        "The first mcp 2": partial(check_mcp, "mcp-first", FIRST_MCP_2, options.latest),
        **{f"Beside {name}": partial(check_stack, stack, options.latest) for name, stack in STACKS.items()},
    }
    with ThreadPoolExecutor(3) as pool:
        passed = list(pool.map(report, checks, checks.values()))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
