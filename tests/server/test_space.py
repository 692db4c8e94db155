"""`rlmenv space`, and the real `openenv push` of what it writes to a stand-in for the Hub."""

import base64
import contextlib
import json
import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest
import yaml
from fastapi import FastAPI, Request

from rlmenv import EnvClient, REPLEnv
from tests.server.support import http
from tests.support.command import clean_environment, rlmenv
from tests.support.serving import serve_command

pytestmark = pytest.mark.slow  # Each starts the command.

WORDS = """
from pathlib import Path

import yaml
from words.models import Say

from rlmenv import Environment, Observation, State

class Words(Environment[Say, Observation, State]):
    state = State()

    def __init__(self):
        self.prices = yaml.safe_load(Path("data/prices.yaml").read_text())

    def reset(self):
        return Observation()

    def step(self, action):
        return Observation(reward=self.prices[action.word])
"""


@pytest.fixture
def project(tmp_path):
    files = {
        "env.py": WORDS,
        "words/__init__.py": "",
        "words/models.py": "from rlmenv import Action\nclass Say(Action):\n    word: str",
        "data/prices.yaml": "café: 0.5",
        "data/.env": "KEY=secret",
        "notes.txt": "secret",
    }
    for name, text in files.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text, encoding="utf-8")
    return tmp_path / "project"


def stand_in_hub(repository, secrets):
    """It answers what huggingface_hub asks during a push, and writes each commit's files under `repository`."""
    hub = FastAPI()
    hub.get("/api/whoami-v2")(lambda: {"name": "someone"})
    hub.post("/api/validate-yaml")(lambda: {})

    @hub.post("/api/repos/create")
    def create(request: Request, body: dict):
        return {"url": f"{request.base_url}spaces/someone/{body['name']}"}

    @hub.post("/api/spaces/someone/{name}/preupload/main")
    def preupload(body: dict):
        return {"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in body["files"]]}

    @hub.post("/api/spaces/someone/{name}/commit/main")
    async def commit(request: Request, name: str):
        for entry in map(json.loads, (await request.body()).splitlines()):
            if entry["key"] == "file":
                path = repository / entry["value"]["path"]
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(base64.b64decode(entry["value"]["content"]))
        return {"commitUrl": f"{request.base_url}spaces/someone/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}

    @hub.post("/api/spaces/someone/{name}/secrets")
    def add_secret(body: dict):
        secrets[body["key"]] = body["value"]

    return hub


@contextlib.contextmanager
def pushed_and_started(folder, serve, tmp_path):
    """Pushes a folder, and runs the uploaded Dockerfile's command on the uploaded files, with the pushed secrets."""
    repository, secrets = tmp_path / "repository", {}
    hub = serve(stand_in_hub(repository, secrets))
    variables = {name: value for name, value in clean_environment().items() if "proxy" not in name.lower()}
    variables |= {"HF_ENDPOINT": hub, "HF_TOKEN": "made-up", "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}
    variables |= {"HF_HUB_OFFLINE": "0", "HTTPS_PROXY": hub}  # The real Hub is out of reach.
    command = [sys.executable, "-m", "openenv.cli", "push", folder, "--secret", "RLMENV_TOKEN=door"]
    push = subprocess.run(command, env=variables, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert push.returncode == 0 and "⚠" not in push.stdout, push.stdout + push.stderr

    dockerfile = [line.split(" ", 1) for line in (repository / "Dockerfile").read_text().splitlines() if line]
    assert all((repository / rest.split()[-2]).exists() for word, rest in dockerfile if word == "COPY")
    *started, port = json.loads(dict(dockerfile)["CMD"])
    card = yaml.safe_load((repository / "README.md").read_text().split("---")[1])
    assert (started[-3:], card["sdk"], card["app_port"]) == (["--host", "0.0.0.0", "--port"], "docker", int(port))
    with (
        contextlib.chdir(repository / "app"),
        serve_command(*started[2:-3], PYTHONPATH=str(repository / "src"), PYTHONSAFEPATH="1", **secrets) as server,
    ):
        assert http("GET", server.url + card["base_path"]).is_success
        assert http("POST", f"{server.url}/reset").status_code == 401
        yield server.url


def test_the_repl_environment_is_pushed_with_its_flags(serve, tmp_path):
    assert rlmenv("space", "my-repl", "--", "--max-iterations", 4, cwd=tmp_path).returncode == 0
    with pushed_and_started(tmp_path / "my-repl", serve, tmp_path) as url, REPLEnv(url, token="door").sync() as env:
        assert env.reset("abc", expected_answer="3").observation.max_iterations == 4
        assert env.execute("FINAL(len(context))").reward == 1.0


def test_a_users_environment_is_pushed_with_what_it_needs_and_no_more(serve, project, tmp_path):
    written = rlmenv("space", "words-env", "--env", f"{project}/env.py:Words", "--include", "data", cwd=project)
    assert written.returncode == 0, written.stderr
    with pushed_and_started(project / "words-env", serve, tmp_path) as url, EnvClient(url, token="door").sync() as env:
        env.reset()
        assert env.step({"word": "café"}).reward == 0.5
    app = project / "words-env" / "app"
    copied = {str(path.relative_to(app)) for path in app.rglob("*") if path.is_file()}
    assert copied == {"env.py", "words/__init__.py", "words/models.py", "data/prices.yaml", "about-this-folder.txt"}
    needed = tomllib.loads((app.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    assert needed[-1] == f"PyYAML=={version('pyyaml')}" and any(name.startswith("fastapi") for name in needed)
    assert not any(name.startswith(("rlmenv", "torch")) for name in needed)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["out", "--env", "env.py:Words"], "--include. It said: Calling env.py:Words failed: FileNotFoundError"),
        (["out", "--", "--max-dept", "2"], "No such option"),
        (["out", "--", "--token=secret"], "--secret RLMENV_TOKEN"),
        (["out", "--", "--files=/etc/hosts"], "Write it from the working folder"),
        (["out", "--include", "../project/notes.txt"], "outside the working folder"),
        (["out", "--include", "data/.env"], "would leave out data/.env"),
        (["out", "--include", "absent"], "no file or folder absent"),
        (["my space"], "cannot be a Space's name"),
        (["data"], "exists already"),
    ],
)
def test_a_space_that_would_not_work_is_not_written(project, arguments, advice):
    before = sorted(project.rglob("*"))
    refused = rlmenv("space", *arguments, cwd=project)
    assert (refused.returncode, sorted(project.rglob("*"))) == (2, before)
    assert advice in refused.stderr and "=secret" not in refused.stderr
