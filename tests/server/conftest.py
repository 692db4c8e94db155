import contextlib

import pytest

from rlmenv import create_app, create_repl_app
from tests.server.support import Add, Counter, Total
from tests.support.serving import serving


@pytest.fixture
def serve():
    """Serves an app, or else the REPL environment with the given options, and gives its URL."""
    with contextlib.ExitStack() as stack:
        yield lambda app=None, **options: stack.enter_context(serving(app or create_repl_app(**options)))


@pytest.fixture(scope="module")
def repl_url():
    with serving(create_repl_app()) as url:
        yield url


@pytest.fixture(scope="module")
def counter_url():
    with serving(create_app(Counter, Add, Total)) as url:
        yield url
