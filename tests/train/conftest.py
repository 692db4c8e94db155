import pytest


@pytest.fixture
def quiet_trl(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setenv("CI", "1")  # Otherwise each trainer reports its use to the hub.
