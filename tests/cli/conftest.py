import os

import pytest
from typer.testing import CliRunner

from rlmenv.cli.main import app


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run `rlmenv` in this process, with no key, in a folder that has only `notes.txt`. Its errors are raised."""
    for name in os.environ:
        if name.startswith(("OPENAI_", "ANTHROPIC_", "RLMENV_", "HF_TOKEN", "LLM_MODEL")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "notes.txt").write_text("one two three")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.syspath_prepend(tmp_path / "work")
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
