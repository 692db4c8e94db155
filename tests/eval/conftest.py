import pytest


@pytest.fixture(autouse=True)
def no_wait_between_attempts(monkeypatch):
    monkeypatch.setattr("rlmenv.eval.player.FIRST_WAIT_S", 0.0)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
