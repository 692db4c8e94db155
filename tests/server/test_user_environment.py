"""`rlmenv serve --env`."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from rlmenv import ConfigError, EnvClient, REPLEnv, create_app
from rlmenv.rubrics import as_rubric
from rlmenv.server.user_environment import load_environment
from tests.server.support import Add, Counter, Total, http, metric
from tests.support.command import rlmenv
from tests.support.serving import serve_command
from tests.test_docs import ROOT, read_blocks

PRELUDE = """
from __future__ import annotations
import threading
from typing import TypeVar
from rlmenv import Action, Environment, Observation, REPLEnvironment, State

class Move(Action): pass
class View(Observation): pass
class Board(State): pass

class Bare:
    state = State()
    def reset(self): return View()
    def step(self, action):
        return View(reward=self._apply_rubric(action, View()), metadata={"thread": threading.get_ident()})

class Typed(Bare, Environment[Move, View, Board]):
    SUPPORTS_CONCURRENT_SESSIONS = True
"""


@pytest.fixture
def spec_of(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(code):
        (tmp_path / "mine.py").write_text(PRELUDE + code)
        return f"{tmp_path}/mine.py:Env"

    return write


@pytest.mark.parametrize(
    ("code", "state"),
    [
        ("Env = Typed", "Board"),
        ("def Env(): return Typed()", "Board"),
        ("class Env(Typed):\n def step(self, action: Action) -> Observation: ...", "Board"),
        ("T = TypeVar('T')\nclass Base(Bare, Environment[Move, T, State]): pass\nclass Env(Base[View]): pass", "State"),
        ("class Env(Bare, Environment):\n def step(self, move: Move, clock: Unimported = 0) -> View: ...", "State"),
        (
            "class Env(Bare, Environment):\n def reset(self) -> View: ...\n async def step_async(self, a: Move): ...\n"
            " @property\n def state(self) -> Board: ...\n async def close(self): ...",
            "Board",
        ),
    ],
)
def test_the_classes_are_read_from_parameters_or_annotations(spec_of, code, state):
    env = load_environment(spec_of(code))
    assert [cls.__name__ for cls in (env.action_cls, env.observation_cls, env.state_cls)] == ["Move", "View", state]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("class Env(Bare, Environment): pass", r"its actions have. Declare it as `class Env\(Environment\["),
        ("class Env(Bare, Environment):\n def step(self, action: dict) -> View: ...", "its actions have"),
        ("class Env(Bare, Environment):\n def step(self, action: Move): ...", "its observations have"),
        ("Env = Typed()", "one Typed, but each session makes its own"),
        ("Env = Move", r"a Move, which has no reset\(\)"),
        ("def Env(size): pass", "'size'.*name a function that supplies them"),
        ("class Env(Environment): pass", "abstract"),
        ("", "nothing named 'Env'. Write --env FILE.py:NAME"),
    ],
)
def test_what_cannot_be_served_says_how_to_mend_it(spec_of, code, message):
    with pytest.raises(ConfigError, match=message):
        load_environment(spec_of(code))


def test_each_environment_gets_its_own_clone_of_a_given_rubric(spec_of):
    rubric = as_rubric(lambda action, observation: 0.25)
    make = load_environment(spec_of("Env = Typed"), rubric).factory
    first, second = make(), make()
    assert first.step(None).reward == 0.25 and len({id(rubric), id(first.rubric), id(second.rubric)}) == 3
    with pytest.raises(ConfigError, match="no parameter `rubric`"):
        load_environment(spec_of("def Env(): return Typed()"), rubric)


def test_a_factorys_environments_share_a_thread_if_their_class_asks(spec_of, serve):
    env = load_environment(spec_of("class One(Typed): REQUIRES_SINGLE_THREAD_EXECUTOR = True\ndef Env(): return One()"))
    url = serve(create_app(env.factory, env.action_cls, env.observation_cls))
    with EnvClient(url).sync() as first, EnvClient(url).sync() as second:
        assert first.step({}).metadata["thread"] == second.step({}).metadata["thread"]


@pytest.mark.parametrize("close", ["def close", "async def close"])
def test_the_environments_that_are_made_only_to_be_inspected_are_closed(spec_of, close):
    code = f"""
import sqlite3
class Stored(Typed):
    open = 0
    def __init__(self):
        self.database = sqlite3.connect(":memory:", check_same_thread={close == "def close"})
        Stored.open += 1
    {close}(self):
        self.database.close()
        Stored.open -= 1
def Env(): return Stored()
"""
    env = load_environment(spec_of(code))
    create_app(env.factory, env.action_cls, env.observation_cls)
    assert env.env_cls.open == 0


def test_the_playground_takes_no_path_unless_it_is_asked_for(serve):
    app = create_app(Counter, Add, Total)
    for path in ("/", "/web"):
        app.get(path)(lambda: "mine")
    own, played = serve(app), serve(create_app(Counter, Add, Total, playground=True, token="t"))
    assert [http("GET", own + path).json() for path in ("/", "/web")] == ["mine", "mine"]
    page = http("GET", played, follow_redirects=True)
    assert (page.url.path, page.headers["content-type"]) == ("/web", "text/html; charset=utf-8")


@pytest.mark.slow
def test_the_tutorials_game_is_served_with_the_servers_flags_and_despite_a_spaces_variables(tmp_path):
    for block in read_blocks((ROOT / "docs" / "own-environment.md").read_text()):
        if "file" in block.markers:
            (tmp_path / block.markers["file"]).write_text(block.code)
    config = tmp_path / "settings.toml"
    config.write_text('[serve]\nenv = "rewards.py:scored_game"\nmax_iterations = 3\nmax_sessions = 5')
    variables = {"RLMENV_TOKEN": "t", "HF_TOKEN": "hf", "LLM_MODEL": "org/m", "SPACE_HOST": "a.example"}
    with serve_command("--config", config, "--allow-origin", "https://ui.example", **variables) as server:
        code = f"import player; player.play({server.url!r}, token='t')"
        played = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
        assert played.stdout == "The number is 18, for a reward of 0.75.\n"
        assert "do nothing with --env: LLM_MODEL, --max-iterations.\n" in server.log()
        assert http("GET", f"{server.url}/schema").json()["action"]["title"] == "Guess"
        assert http("GET", f"{server.url}/metrics").status_code == 401
        headers = {"Authorization": "Bearer t", "Origin": "https://ui.example"}
        assert "rlmenv_sessions_max 5.0" in http("GET", f"{server.url}/metrics", headers=headers).text


@pytest.mark.slow
def test_a_typed_flag_of_the_repl_is_refused(spec_of):
    refused = rlmenv("serve", "--env", spec_of("Env = Typed"), "--model", "m", "--step-timeout", 3, "--port", 0)
    assert (refused.returncode, "with --env: --model, --step-timeout. Leave" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_a_subclass_of_the_repl_keeps_its_client_and_page_and_takes_a_rubric(spec_of, repl_url, tmp_path):
    spec = spec_of("class Env(REPLEnvironment):\n def __init__(self, **k): super().__init__(max_iterations=2, **k)")
    (tmp_path / "half.py").write_text("def half(action, observation): return 0.5")
    flags = ("--env", spec, "--rubric", f"{tmp_path}/half.py:half", "--context-cache-mb", 1)
    with serve_command(*flags) as server, REPLEnv(server.url).sync() as env:
        assert env.reset("x" * 200_000).observation.max_iterations == 2
        assert (env.execute("FINAL(1)").reward, metric(server.url, "uploaded_bytes_total")) == (0.5, 200_000)
        assert http("GET", f"{server.url}/web").text == http("GET", f"{repl_url}/web").text


@pytest.mark.slow
def test_openenvs_own_template_is_served(tmp_path):
    import openenv.cli
    from openenv.cli.commands.init import _copy_and_template_file, _create_template_replacements

    template, names = Path(openenv.cli.__path__[0], "templates", "openenv_env"), _create_template_replacements("echo")
    for source, name in (("models.py",) * 2, ("server/__ENV_NAME___environment.py", "server/echo_environment.py")):
        _copy_and_template_file(template / source, tmp_path / name, names)
    with contextlib.chdir(tmp_path), serve_command("--env", "server.echo_environment:EchoEnvironment") as server:
        assert "EchoObservation" in json.dumps(http("GET", f"{server.url}/schema").json()["observation"])
        with EnvClient(server.url).sync() as env:
            env.reset()
            assert env.step({"message": "hello"}).observation["echoed_message"] == "hello"
