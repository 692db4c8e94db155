from pathlib import Path

import pytest
from typer.core import TyperCommand

from rlmenv import ConfigError
from rlmenv.cli.defaults import users_file
from tests.support.model_server import ModelServer
from tests.support.scripts import repl

GATEWAY = """
model = "openai:big"
sub_model = "small"
base_url = "http://127.0.0.1:1/v1"
price = [1, 2]
temperature = 0.5
extra_body = {top_k = 7}
headers = {X-Token = "hunter2"}
"""


def write(own="", local=None):
    users_file().parent.mkdir(parents=True)
    users_file().write_text(own)
    if local is not None:
        Path("rlmenv.toml").write_bytes(local if isinstance(local, bytes) else local.encode())


@pytest.fixture
def parsed(command, monkeypatch):
    """Give the flags that a command would run with, and what it said of them."""
    found = {}
    monkeypatch.setattr(TyperCommand, "invoke", lambda self, ctx: found.update(ctx.params))

    def parse(*arguments):
        found.clear()
        said = command(*arguments).stderr
        return {name: value for name, value in found.items() if value not in (None, (), "", False)}, said

    return parse


def test_a_flag_beats_a_variable_which_beats_the_working_folder_which_beats_the_user(parsed, monkeypatch):
    own = 'model = "openai:a"\ntemperature = 1\ntop-p = 0.1\nmax_tokens = 9\nsamples = 4\n[ask]\nmax_tokens = 10'
    write(own, "temperature = 0.2\ntop_p = 0.2")
    monkeypatch.setenv("RLMENV_MODEL", "openai:b")
    flags, said = parsed("ask", "--top-p", 0.3)
    assert flags == {"model": "openai:b", "temperature": 0.2, "top_p": 0.3, "max_tokens": 10}
    assert said == f"Defaults from rlmenv.toml: temperature.\nDefaults from {users_file()}: ask.max_tokens.\n"
    assert parsed("ask", "--no-config") == ({"model": "openai:b", "no_config": True}, "")


def test_other_commands_take_their_model_only_from_their_own_table(parsed):
    write(f'isolation = "strict"\nmax_tokens = 999\n{GATEWAY}\n[mcp]\nsub_model = "hf:x"')
    assert parsed("mcp")[0] == {"model": "hf:x", "isolation": "strict", "temperature": 0.5, "max_tokens": 999}
    assert parsed("train", "--out", "o")[0].keys() == {"out", "isolation"}


@pytest.mark.parametrize(
    "line",
    [
        *('model = "openai:x"', 'sub_model = "openai:x"', 'base_url = "http://127.0.0.1:1"', 'header = "A: b"'),
        *("extra_body = {provider = 1}", "judge_extra_body = {a = 1}", 'price = "0,0"', "context_window = 9"),
        *('system_prompt = "notes.txt"', 'rubric = "x.py:y"', 'schema = "notes.txt"', 'trace = "t"', 'resume = "t"'),
        *('isolation = "none"', 'isolation = "auto"', 'allow_read = ["/"]', "step_timeout = 31"),
        *("max_bytes = 2000000000", 'max_bytes = "2GB"', 'disk_limit_mb = "2GB"', "max_output_length = 9000"),
        *('cache = "planted"', "cache_max_bytes = 1", 'max_out_bytes = "1GB"'),
        *("memory_limit_mb = 9999", "max_llm_calls = 2001", "max_cost_usd = 2", "sub_max_tokens = 101"),
    ],
)
def test_the_working_folder_cannot_choose_an_endpoint_or_lift_a_limit(parsed, line):
    write("max_cost_usd = 1\nmax_tokens = 100", line)
    flags, said = parsed("ask")
    assert flags == {"max_cost_usd": 1, "max_tokens": 100}
    assert f"Refused from rlmenv.toml: {line.split()[0]}. " in said and "add --config rlmenv.toml" in said


def test_the_working_folder_can_lower_limits_and_can_be_trusted(parsed):
    serve = '[serve]\nhost = "0.0.0.0"\nno_auth = true\ntoken = "known"\nport = 1'
    write("max_cost_usd = 1", f'max_cost_usd = 0.5\nisolation = "strict"\nmemory_limit_mb = 512\n{serve}')
    limits = {"max_cost_usd": 0.5, "isolation": "strict", "memory_limit_mb": 512}
    flags, said = parsed("serve")
    assert flags.items() >= (limits | {"host": "127.0.0.1", "port": 8000}).items() and "token" not in flags
    assert "Refused from rlmenv.toml: serve.host, serve.no_auth, serve.token, serve.port. " in said
    assert parsed("serve", "--config", "rlmenv.toml")[0].items() >= {"token": "known", "port": 1}.items()


def test_only_the_user_chooses_where_files_go_and_the_tops_folder_is_an_evaluations(parsed):
    write('out = "results"\ncache = "replies"\ndisk_limit_mb = "2GiB"', '[ask]\nout = "elsewhere"')
    flags, said = parsed("ask")
    assert Path(flags.pop("cache")) == users_file().parent / "replies" and flags == {"disk_limit_mb": 2048}
    assert "Refused from rlmenv.toml: ask.out. " in said
    assert parsed("ask", "--config", "rlmenv.toml")[0]["out"] == Path("elsewhere")
    assert parsed("eval", "needle")[0]["out"] == Path("results")


def test_the_working_folder_can_exclude_more_and_never_less(parsed):
    write('exclude = "private/"', 'exclude = ["*.log", "!private/"]')
    assert list(parsed("ask")[0]["exclude"]) == ["*.log", "!private/", "private/"]


def test_a_replay_does_not_take_the_length_of_output_from_the_top(parsed):
    write("max_output_length = 100\ndisk_limit_mb = 5")
    assert parsed("replay", "t")[0] == {"trace": "t", "disk_limit_mb": 5}


@pytest.mark.parametrize(
    ("name", "size", "value"),
    [
        *(("max_bytes", "2GB", 2 * 10**9), ("max_bytes", "1.5 GiB", 3 * 2**29), ("max_bytes", "500mb", 5 * 10**8)),
        *(("max_output_length", "64k", 64_000), ("max_output_length", "4096", 4096)),
        *(("memory_limit_mb", "512", 512), ("memory_limit_mb", "512.0", 512), ("memory_limit_mb", "2GiB", 2048)),
        *(("memory_limit_mb", "2GB", 1908), ("disk_limit_mb", "64k", 1)),
    ],
)
def test_a_size_is_read_in_the_flags_unit(parsed, name, size, value):
    assert parsed("ask", f"--{name.replace('_', '-')}", size)[0] == {name: value}


def test_a_size_can_come_from_a_variable(parsed, monkeypatch):
    monkeypatch.setenv("REPL_MAX_OUTPUT_LENGTH", "64k")
    monkeypatch.setenv("REPL_CONTEXT_PREVIEW_LENGTH", "2KiB")
    wanted = {"max_output_length": 64_000, "context_preview_length": 2048, "context_cache_mb": 1024}
    assert parsed("serve", "--context-cache-mb", "1GiB")[0].items() >= wanted.items()


def test_a_size_in_a_file_is_text_or_a_number(parsed):
    write('max_bytes = "1.5 GiB"\n[eval]\ntruncate_to = 4096\nsize = 2000\n[train]\ntest_size = "2k"')
    assert parsed("ask")[0] == {"max_bytes": 3 * 2**29}
    assert parsed("eval", "needle")[0].items() >= {"truncate_to": 4096, "sizes": "2000"}.items()
    assert parsed("train", "--out", "o")[0]["test_size"] == "2k"


def test_a_relative_configuration_folder_is_not_the_users(command, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for value in ("", "."):
        monkeypatch.setenv("XDG_CONFIG_HOME", value)
        assert users_file() == tmp_path / ".config/rlmenv/rlmenv.toml"


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ([], "sub_model base_url price extra_body headers"),
        (["--model", "openai:other"], "sub_model base_url extra_body headers"),
        (["--base-url", "http://127.0.0.1:2/v1"], "sub_model base_url"),
        (["--model", "anthropic:x"], ""),
        (["--model", "local:x"], ""),
    ],
)
def test_what_a_file_says_of_one_server_does_not_follow_a_flag_to_another(parsed, arguments, kept):
    write(GATEWAY)
    flags, said = parsed("ask", *arguments)
    assert flags.keys() == {"model", "temperature", *kept.split()}
    assert ("as meant for another model" in said) == bool(arguments) and "hunter2" not in said


def test_headers_add_up_and_paths_are_beside_the_file(parsed):
    write('header = "A: 1"\nsystem_prompt = "notes.txt"\nrubric = "r.py:r"\nallow_read = "."\njudge_top_p = 0.5')
    (folder := users_file().parent).joinpath("notes.txt").write_text("Mine.")
    flags = parsed("ask", "--header", "B: 2")[0]
    assert (list(flags["headers"]), flags["system_prompt"], flags["judge_top_p"]) == (["A: 1", "B: 2"], "Mine.", 0.5)
    assert (flags["rubric"], list(map(Path, flags["readable_paths"]))) == (f"{folder}/r.py:r", [folder])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(parsed, encoding):
    write(local='# café\r\nreasoning-effort = "low"\r\n[ask]\r\ntop_p = 1\r\n'.encode(encoding))
    assert parsed("ask")[0] == {"reasoning_effort": "low", "top_p": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temprature = 1", "In rlmenv.toml, temprature: there is no such key. Did you mean temperature?"),
        ("[aks]\ntop_p = 1", "In rlmenv.toml, aks: there is no such key. Did you mean ask?"),
        ("[ask]\nsamples = 1", "In rlmenv.toml, ask.samples: it does not belong here. Put it under [eval]."),
        ("port = 1", "In rlmenv.toml, port: it does not belong here. Put it under [serve]."),
        ('top_p = "0.5"', "In rlmenv.toml, top_p: the value should be a valid number."),
        ("max_tokens = true", "In rlmenv.toml, max_tokens: the value should be a valid integer."),
        ('disk_limit_mb = "hunter2"', "In rlmenv.toml, disk_limit_mb: write a whole number, or a size such as"),
        ("disk_limit_mb = true", "In rlmenv.toml, disk_limit_mb: the value should be a valid integer."),
        ("model = 2026-01-01", "In rlmenv.toml, model: a date needs quotes."),
        ("sub_top_p = 5", "In rlmenv.toml, sub_top_p: --sub-top-p must be a number above 0 and at most 1"),
        ("max_cost_usd = nan", "In rlmenv.toml, max_cost_usd: max_cost_usd must be a finite number"),
        ('header = ["hunter2"]', "In rlmenv.toml, header: --header takes a name, a colon and a value"),
        ("timeout = 1\ntimeout-s = 2", "In rlmenv.toml, timeout-s: it sets the same flag as timeout."),
        ("\nreasoning_effort = low", "rlmenv.toml is not valid TOML: Invalid value (at line 2, column 20). Write"),
    ],
)
def test_a_fault_names_the_file_the_key_and_the_fix(command, text, message):
    write(local=text)
    with pytest.raises(ConfigError) as caught:
        command("ask")
    assert str(caught.value).startswith(message) and "hunter2" not in str(caught.value)
    assert command("ask", "--help").exit_code == 0


def test_a_default_does_not_replace_what_a_resumed_run_recorded(command):
    with ModelServer([repl("x = 3"), repl("FINAL(x)")]) as server:
        write(f'model = "m"\nbase_url = "{server.base_url}"\nheader = "X-Team: a"\nextra_body = {{top_k = 7}}')
        command("ask", "How many?", "notes.txt", "--reasoning-effort", "low", "--trace", "t", "--max-llm-calls", 1)
        Path("rlmenv.toml").write_text('reasoning_effort = "high"\ntop_p = 0.5')
        done = command("ask", "--resume", "t", "--max-llm-calls", 5)
    last = server.requests[1]
    assert (done.stdout, last.headers["x-team"], last.body["top_k"]) == ("3\n", "a", 7)
    assert last.body["reasoning_effort"] == "low" and "top_p" not in last.body
    assert "Left out of rlmenv.toml, since the recorded run has its own: reasoning_effort, top_p." in done.stderr


def test_a_trace_cannot_draw_the_users_headers_to_its_own_server(command):
    with ModelServer([repl("x = 3"), repl("FINAL(x)")]) as server:
        model = ["--model", "openai:big", "--base-url", server.base_url]
        command("ask", "How many?", "notes.txt", *model, "--trace", "t", "--max-llm-calls", 1)
        write(GATEWAY)
        with pytest.raises(ConfigError, match="a trace cannot choose"):
            command("ask", "--resume", "t")
        command("ask", "--resume", "t", *model, "--max-llm-calls", 5)
    assert "x-token" not in server.requests[1].headers and "top_k" not in server.requests[1].body


def test_a_flag_overrides_a_files_contrary_choice_of_thinking(parsed):
    write(local='thinking = false\nsub_reasoning_effort = "none"\ntop_p = 0.5')
    assert parsed("ask", "--reasoning-effort", "high", "--sub-thinking")[1] == "Defaults from rlmenv.toml: top_p.\n"


def test_a_files_server_stays_for_another_api_of_the_same_provider(parsed):
    write(GATEWAY)
    assert {"base_url", "headers"} <= parsed("ask", "--model", "responses:big")[0].keys()
