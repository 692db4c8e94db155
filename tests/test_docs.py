"""Run README.md and every page under docs/, one test a page.

A page's `python` blocks run in order, as one script, in an empty folder. A `text` block that directly follows one is
what it must print. There, `...` stands for any text, and spaces at the end of a line are ignored.

A comment on the line before a block changes how it runs:

    <!-- hosted: ["first reply", "later replies"] -->
        The block calls a hosted model. The replies, in JSON and on one line, are given in order, and the last repeats.
        Every provider's base URL variable points at a loopback server, so `openai:NAME`, `anthropic:NAME` and
        `hf:NAME` work as written. A model call from a block without this comment fails.
    <!-- real-model -->
        The block loads a real local model. It is left out of the page's ordinary test, so later blocks must not depend
        on it. A second test, marked `real_model`, runs the page with it.
    <!-- file: rewards.py -->
        The block is saved under that name, rather than run.
    <!-- shell --> or <!-- shell: 1 -->
        The `bash` block runs too, and must exit with 0 or the given status. Other `bash` blocks do not run.

Comments may be stacked, one a line.
"""

import contextlib
import doctest
import inspect
import io
import json
import os
import re
import subprocess
import sys
import textwrap
import types
from dataclasses import dataclass
from pathlib import Path
from typing import get_args
from unittest import mock

import pytest

from tests.support.model_server import ModelServer, Response

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MARKERS = {"hosted", "real-model", "file", "shell"}
NO_MODEL = Response("This block has no <!-- hosted: [...] --> comment.", status=400)

FENCED = re.compile(
    r"(?P<comments>(?:^ *<!--.*-->\n+)*)"
    r"^(?P<indent> *)(?P<fence>`{3,})(?P<language>\w*).*\n(?P<code>(?:.*\n)*?)(?P=indent)(?P=fence) *$",
    re.MULTILINE,
)
COMMENT = re.compile(r"<!-- *([\w-]+)(?:: *(.*?))? *-->")
MODEL_NAME = re.compile(r"\b(?:gpt-\d|claude-)[\w.-]*\w")


@dataclass
class Block:
    line: int
    language: str
    code: str
    markers: dict
    output: str | None = None


def read_blocks(text):
    blocks, end = [], 0
    for match in FENCED.finditer(text):
        code = textwrap.dedent(match["code"]) if match["indent"] else match["code"]
        follows = blocks and not text[end : match.start()].strip()
        if match["language"] == "text" and follows and not match["comments"] and blocks[-1].output is None:
            blocks[-1].output = code
        else:
            markers = dict(COMMENT.findall(match["comments"]))
            blocks.append(Block(text.count("\n", 0, match.start("code")) + 1, match["language"], code, markers))
        end = match.end()
    return blocks


def run_page(page, folder, *, real_model=False):
    script = types.ModuleType("__main__")
    with (
        ModelServer(NO_MODEL) as server,
        mock.patch.dict(os.environ, page_environment(server, real_model)),
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
        contextlib.chdir(folder),
        as_main(script),
        forgetting_modules_in(folder),
    ):
        for block in read_blocks(page.read_text(encoding="utf-8")):
            where = f"{page.name}:{block.line}"
            assert set(block.markers) <= MARKERS, f"{where}: the comments that exist are {sorted(MARKERS)}"
            if "real-model" in block.markers and not real_model:
                continue
            server.requests.clear()
            server.replies = json.loads(block.markers["hosted"]) if "hosted" in block.markers else NO_MODEL
            printed = run_block(block, page, script)
            assert server.requests or "hosted" not in block.markers, f"{where} never called the model"
            if printed is not None and block.output is not None:
                assert matches(block.output, printed), f"{where} printed:\n{printed}\ninstead of:\n{block.output}"


def page_environment(server, real_model):
    return {
        "OPENAI_BASE_URL": server.base_url,
        "ANTHROPIC_BASE_URL": server.base_url.removesuffix("/v1"),
        "RLMENV_HF_BASE_URL": server.base_url,
        "OPENAI_API_KEY": "docs-key",
        "ANTHROPIC_API_KEY": "docs-key",
        "HF_TOKEN": "" if real_model else "docs-key",  # The hub would refuse a download that came with this one.
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


@contextlib.contextmanager
def as_main(script):
    main, sys.modules["__main__"] = sys.modules["__main__"], script
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextlib.contextmanager
def forgetting_modules_in(folder):
    """Two pages may each write a rewards.py."""
    try:
        yield
    finally:
        for name, module in list(sys.modules.items()):
            if str(inspect.getattr_static(module, "__file__", "")).startswith(str(folder)):
                del sys.modules[name]


def run_block(block, page, script):
    """What the block printed, or `None` if it is not one that runs."""
    if "file" in block.markers:
        path = Path(block.markers["file"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block.code, encoding="utf-8")
    elif "shell" in block.markers:
        done = subprocess.run(["bash", "-ec", block.code], capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == int(block.markers["shell"] or 0), f"{page.name}:{block.line}: {done.stderr}"
        return done.stdout
    elif block.language == "python":
        padded = "\n" * (block.line - 1) + block.code  # So that a traceback gives the page's own line numbers.
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(padded, str(page), "exec"), vars(script))
        return printed.getvalue()
    return None


def matches(wanted, printed):
    wanted, printed = ("\n".join(line.rstrip() for line in text.rstrip().splitlines()) for text in (wanted, printed))
    return doctest.OutputChecker().check_output(wanted, printed, doctest.ELLIPSIS | doctest.DONT_ACCEPT_TRUE_FOR_1)


def page_id(page):
    return str(page.relative_to(ROOT))


def needs_real_model(page):
    return any("real-model" in block.markers for block in read_blocks(page.read_text(encoding="utf-8")))


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_page(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.real_model
@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", list(filter(needs_real_model, PAGES)), ids=page_id)
def test_page_with_the_real_model(page, tmp_path):
    run_page(page, tmp_path, real_model=True)


def test_the_models_that_we_name_are_live_and_priced():
    from anthropic._data.deprecated_models import DEPRECATED_MODELS
    from anthropic.types import Model
    from genai_prices import Usage, calc_price
    from openai.types import ChatModel

    files = [*PAGES, *(file for folder in ("src", "examples", "benchmarks") for file in (ROOT / folder).rglob("*.py"))]
    named = {name for file in files for name in MODEL_NAME.findall(file.read_text(encoding="utf-8"))}
    assert named == {"gpt-6.1-terra", "gpt-6-luna", "claude-sonnet-5-6"}  # The SDKs keep some that are shut down.
    assert named <= {*get_args(ChatModel), *get_args(get_args(Model)[0])} - DEPRECATED_MODELS.keys()
    assert all(calc_price(Usage(input_tokens=1000), name).total_price for name in named)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("```python\nx = 1\n```\n```python\nprint(x)\n```\n\n```text\n2\n```\n", AssertionError, "page.md:5 printed"),
        ("- In a list:\n\n  ```python\n  1 / 0\n  ```\n", ZeroDivisionError, "division"),
        ("````python\nassert not '''\n```\n'''\n````\n", AssertionError, None),
        ("<!-- real_model -->\n```python\npass\n```\n", AssertionError, "comments that exist"),
        ('<!-- hosted: ["hi"] -->\n```python\npass\n```\n', AssertionError, "never called the model"),
        ("<!-- shell -->\n```bash\nexit 3\n```\n", AssertionError, "page.md:3"),
    ],
)
def test_a_faulty_page_fails(text, error, message, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(error, match=message):
        run_page(page, tmp_path)
