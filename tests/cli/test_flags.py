import sys
import warnings
from pathlib import Path

import pytest

from rlmenv.cli.flag_names import use_flags_of
from rlmenv.cli.main import SUBCOMMANDS, _Subcommands, main
from rlmenv.cli.output import say_error, with_flag_names
from rlmenv.sandbox import limits
from tests.support.model_server import ModelServer
from tests.support.scripts import repl

COMMANDS = _Subcommands()


@pytest.fixture
def stderr(command, monkeypatch, capsys):
    """Run `rlmenv` as its script does, and give what it wrote to stderr."""
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rlmenv", *map(str, arguments)])
        with pytest.raises(SystemExit):
            main()
        return capsys.readouterr().err

    return run


def test_every_flag_that_is_named_for_a_size_takes_one():
    endings = ("_mb", "_bytes", "_length", "sizes", "train_size", "test_size", "truncate_to")
    flags = [flag for name in SUBCOMMANDS for flag in COMMANDS[name].params if flag.name.endswith(endings)]
    assert len(flags) > 20 and {flag.name for flag in flags if flag.metavar != "SIZE"} == set()


@pytest.mark.parametrize("size", ["", "lots", "1,000", "2 GB or so", "-1GB", "1.5", "0k"])
def test_what_is_no_size_is_refused(command, size):
    done = command("ask", "--memory-limit-mb", size)
    assert done.exit_code == 2 and "'--memory-limit-mb': write a whole number, or a size such as" in done.stderr


def test_the_sandboxs_sizes_reach_the_repl(command):
    code = "print('x' * 5000)\nopen('big', 'wb').write(bytes(3_000_000))"
    with ModelServer([repl(code), "FINAL(done)"]) as server:
        sizes = ["--max-output-length", "2k", "--disk-limit-mb", "2MiB"]
        command("ask", "q", "notes.txt", "--model", "m", "--base-url", server.base_url, *sizes)
    shown = server.requests[1].prompt
    assert "OSError" in shown and 1500 < shown.count("x") < 2500


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ask q notes.txt --html x", '--html must be "auto", "text" or "source"'),
        (
            "ask q max_bytes.txt --max-bytes 2",
            "max_bytes.txt is larger than the limit of 2 bytes. Pass a part of it, or raise --max-bytes.",
        ),
        (
            "ask q notes.txt --encoding max_bytes",
            "--encoding must name a text encoding, such as utf-8 or cp1252, not 'max_bytes'.",
        ),
        ("mcp notes.txt --allow-read gone", "--allow-read names 'gone', which does not exist."),
        ("mcp notes.txt --step-timeout 0", "--step-timeout must be a finite number above 0"),
        ("eval needle --count 0", "--count must be a whole number"),
        ("serve --port 0 --drain-timeout -1", "--drain-timeout must be a finite number"),
        ("serve --port 0 --allow-host a/b", "Each of --allow-host must be"),
        ("train --out o --group-size 0", "--group-size must be a whole number"),
        ("export notes.txt --out o --min-reward nan", "--min-reward must be a finite number"),
    ],
)
def test_an_error_names_the_flag(stderr, line, message):
    Path("max_bytes.txt").write_text("one")
    assert stderr(*line.split()).startswith(f"rlmenv: {message}")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('Kept as source (html="text" converts it): a.html', "Kept as source (--html text converts it): a.html"),
        ("Left out (too large; raise max_bytes): max_bytes", "Left out (too large; raise --max-bytes): max_bytes"),
        ("Or pass isolation='strict' to refuse.", "Or pass --isolation strict to refuse."),
        ("max_llm_calls exceeded: the budget is spent.", "--max-llm-calls exceeded: the budget is spent."),
        (
            "Raise max_tokens (--max-tokens), or thinking=False (--no-thinking).",
            "Raise --max-tokens, or --no-thinking.",
        ),
        ("Name their folder in readable_paths.", "Name their folder in --allow-read."),
    ],
)
def test_each_way_of_naming_a_keyword_becomes_its_flag(text, shown):
    use_flags_of(COMMANDS["ask"])
    assert with_flag_names(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        *("No file is in max_bytes.txt", "No file is in max_bytes/a", "logs/max_bytes must be a file"),
        *("Another run is in max_tokens.", "max_bytes does not exist.", "It asked 'why raise max_bytes now'."),
        *("The model must set encoding, and the encoding must be known.", "Raise max_processes or group_size."),
        *(
            "It refused (HTTP 400; max_tokens must be (1 or more), so set max_depth). Ask less.",
            "Pass step_rewards=True (--step-rewards).",
        ),
    ],
)
def test_other_words_stay(command, text):
    Path("max_tokens").mkdir()
    use_flags_of(COMMANDS["ask"])
    assert with_flag_names(text) == text


def test_a_rubrics_own_error_stays(capsys):
    use_flags_of(COMMANDS["ask"])
    say_error(ValueError("max_tokens must be even"))
    assert capsys.readouterr().err == "rlmenv: ValueError: max_tokens must be even\n"


def test_an_answer_stays(command):
    with ModelServer("FINAL(raise max_bytes)") as server:
        done = command("ask", "q", "notes.txt", "--model", "m", "--base-url", server.base_url)
    assert done.stdout == "raise max_bytes\n"


def test_a_warning_names_the_flag_unless_it_is_about_the_users_own_code(stderr):
    stderr("ask", "--help")
    advice = "Pass isolation='strict'."
    assert "Pass --isolation strict." in warnings.formatwarning(advice, UserWarning, limits.__file__, 1)
    assert advice in warnings.formatwarning(advice, UserWarning, __file__, 1)
