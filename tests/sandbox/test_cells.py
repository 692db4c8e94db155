import json
import random
import re

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import CellStatus, ConfigError, InputError
from rlmenv.sandbox.guest.output import shorten
from tests.sandbox.support import ROOT, printed

CASES = [json.loads(line) for line in (ROOT / "tests/cases/python.jsonl").read_text().splitlines()]
PLAIN_CASES = [case for case in CASES if case["name"] != "runtime_names_restored"]  # That is the episode's job.


@pytest.mark.parametrize("case", PLAIN_CASES, ids=lambda case: case["name"])
async def test_ordinary_python_works(sandbox, case):
    async def answer(prompt):
        return f"echo:{prompt}"

    await sandbox.run("llm_query = host")
    results = [await sandbox.run(cell, on_call=answer) for cell in case["cells"]]
    assert results[-1].stdout == case["stdout"]


@pytest.mark.parametrize(
    ("code", "stdout"),
    [
        ("x = 2\nx + 1", "3\n"),
        ("'text'", "'text'\n"),
        ("None", ""),
        ("1\n2", "2\n"),
        ("", ""),
        ("# only a comment", ""),
        ("print(__name__)", "__main__\n"),
        ("def f(x: int): pass\nf.__annotations__", "{'x': <class 'int'>}\n"),
        ("print('\\ud800')", "\\ud800\n"),
        ("import os; _ = os.write(1, b'\\xff')", "\ufffd"),
        ("import sys; print('a'); _ = sys.stdout.buffer.write(b'b')", "a\nb"),
        ("import os; print('a'); os.system('echo b'); print('c')", "a\nb\nc\n"),
        ("import ctypes; _ = ctypes.CDLL(None).printf(b'from C')", "from C"),
        (
            "import os\nif pid := os.fork(): os.waitpid(pid, 0); print('parent')\nelse: print('child')",
            "child\nparent\n",
        ),
    ],
)
async def test_output(sandbox, code, stdout):
    assert (await sandbox.run(code)).stdout == stdout
    assert await printed(sandbox, "1") == "1"


async def test_classes_defined_in_cells_pickle_and_show_their_source(sandbox):
    await sandbox.run("import dataclasses\n@dataclasses.dataclass\nclass Point:\n    x: int\ndef f(): return 1")
    assert await printed(sandbox, "import pickle; pickle.loads(pickle.dumps(Point(1)))") == "Point(x=1)"
    assert await printed(sandbox, "import inspect; print(inspect.getsource(f))") == "def f(): return 1"


async def test_a_failing_cell_keeps_its_output_and_shows_only_its_own_frames(sandbox):
    await sandbox.run("def ask():\n    return host(1)")
    result = await sandbox.run(
        "x = 1\nprint('so far')\ntry:\n    ask()\nexcept RuntimeError:\n    raise ValueError('no')"
    )
    assert (result.status, result.stdout, result.exception) == (CellStatus.ERROR, "so far\n", "ValueError: no")
    assert re.findall(r'File "(.*)", line (\d)', result.stderr) == [
        ("<cell 2>", "4"),
        ("<cell 1>", "2"),
        ("<cell 2>", "6"),
    ]
    assert "return host(1)" in result.stderr
    assert result.variables["x"] == "1"
    assert not result.rolled_back


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("def f(:", "SyntaxError"),
        ("a\0b", ("SyntaxError", "ValueError")),
        ("x = '\ud800'", "UnicodeEncodeError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("exit()", "SystemExit"),
        ("input()", "EOFError"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("def f(): f()\nf()", "RecursionError"),
        ("class E(Exception):\n    def __str__(self): 1 / 0\nraise E", "E"),
        ("raise ValueError('\\ud800' * 10**6)", "ValueError"),
        ("raise ExceptionGroup('both', [ValueError(1), KeyError(2)])", "ExceptionGroup"),
    ],
)
async def test_odd_failures_are_ordinary_errors(sandbox, code, kind):
    result = await sandbox.run(code)
    assert result.status is CellStatus.ERROR
    assert result.exception.startswith(kind)
    assert len(result.stderr.encode() + result.exception.encode()) < 40_000
    assert (await sandbox.run("input()")).exception.startswith("EOFError")


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.stdout.close()",
        "import sys; sys.stdout = None",
        "import os; os.close(1)",
        "import io, sys; sys.stdout = io.TextIOWrapper(sys.stdout.buffer); sys.stdout.close()",
        "import json; json.dumps = json.loads = None",
        "import signal; signal.signal(signal.SIGALRM, lambda *_: 1 / 0); signal.setitimer(0, 0.2, 0.001)",
        "import os; os.rmdir(os.getcwd())",
        "globals().clear()",
    ],
)
async def test_a_cell_does_not_break_the_next(sandbox, code):
    await printed(sandbox, code)
    assert await printed(sandbox, "import os; print('a'); _ = os.system('echo b')") == "a\nb"


@pytest.mark.parametrize(
    "code",
    [
        "print('<' + 'é' * 2_999_998 + '>', end='')",
        "print('<', end='')\nfor _ in range(29_999): print('é' * 100, end='')\nprint('é' * 98 + '>', end='')",
        "import os\nfor part in '<', 'é' * 2_999_998, '>': os.write(1, part.encode())",
    ],
)
async def test_long_output_keeps_its_head_and_tail_and_counts_the_rest(open_sandbox, code):
    sandbox = await open_sandbox(max_output_length=200)
    assert await printed(sandbox, code) == f"<{'é' * 99}\n[... 2,999,800 characters omitted ...]\n{'é' * 99}>"
    assert await printed(sandbox, "1") == "1"


async def test_a_subprocess_flood_is_bounded(open_sandbox):
    sandbox = await open_sandbox(disk_limit_mb=32)
    stdout = await printed(sandbox, "import os; os.system('yes'); print('end')")
    assert stdout.endswith("end")
    assert len(stdout) < 8300


@given(st.text(), st.integers(1, 30))
def test_shortening_accounts_for_every_character(text, limit):
    short = shorten(text, limit)
    if len(text) <= limit:
        assert short == text
    else:
        head, tail = short.split(f"\n[... {len(text) - limit:,} characters omitted ...]\n")
        assert text.startswith(head) and text.endswith(tail) and len(head + tail) == limit


async def test_variables_are_described_without_running_their_code(sandbox):
    result = await sandbox.run(
        "class Meta(type):\n"
        "    __getattribute__ = __hash__ = __eq__ = lambda *_: print('ran')\n"
        "class Loud(list, metaclass=Meta):\n"
        "    __repr__ = __len__ = __iter__ = lambda _: print('ran')\n"
        "loud, text, big, few, _hidden = Loud(), 'x' * 10**6, 10**5000, {'a': (1,)}, 1\n"
        "many = [loud] * 1000"
    )
    assert result.stdout == ""
    assert set(result.variables) == {"host", "Meta", "Loud", "loud", "text", "big", "few", "many"}
    assert result.variables["few"] == "{'a': <tuple>}"
    assert result.variables["text"].endswith("(str of length 1,000,000)")
    assert max(map(len, result.variables.values())) < 200


async def test_randomness_is_private_unless_seeded_and_hashes_are_constant(open_sandbox):
    async def draw(seed, **options):
        return (
            await printed(await open_sandbox(seed=seed, **options), "import random; random.random(), hash('a')")
        ).split()

    assert await draw(7) == await draw(7, extension=None) != await draw(8)
    assert (await draw(None))[0] != (await draw(None))[0]


async def test_a_seed_is_any_whole_number(open_sandbox):
    draw = "import random; random.random()"
    assert await printed(await open_sandbox(seed=numpy.int64(7)), draw) == str(random.Random(7).random())
    with pytest.raises(ConfigError, match=r"seed must be a whole number, not 1\.5"):
        await open_sandbox(seed=1.5)


async def test_installed_packages_work(sandbox):
    code = """
    import multiprocessing, shutil, sqlite3, subprocess, sys, tempfile
    import numpy, pandas
    pandas.DataFrame({"a": numpy.arange(4)}).to_csv("table.csv")
    shutil.copy2("table.csv", tempfile.mkdtemp())
    with sqlite3.connect("data.db") as database:
        pandas.read_csv("table.csv").to_sql("t", database)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(abs, [-1, -2]), database.execute("select sum(a) from t").fetchone())
    _ = subprocess.run([sys.executable, "-c", "print('child')"])
    """
    assert await printed(sandbox, code) == "[1, 2] (6,)\nchild"


async def test_bad_arguments_leave_the_sandbox_usable(sandbox):
    with pytest.raises(InputError, match="bytes"):
        await sandbox.run(b"1")
    with pytest.raises(ConfigError, match="timeout_s"):
        await sandbox.run("1", timeout_s=-1)
    with pytest.raises(TypeError):
        await sandbox.run("1", payload=object())
    assert await printed(sandbox, "1") == "1"
