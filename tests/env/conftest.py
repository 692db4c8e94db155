import contextlib

import pytest

from rlmenv import LocalREPLEnv


@pytest.fixture
def make_env():
    """Makes environments with a client's methods, and closes them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(LocalREPLEnv(**options))
