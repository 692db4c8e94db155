import contextlib

import pytest

from rlmenv import LocalREPLEnv, REPLAction, REPLEnv, REPLEnvironment, REPLObservation, create_app
from tests.support.serving import serving


@pytest.fixture(scope="module")
def server():
    """One server for a module. Each session gets the options that `server.options` has when it connects."""

    def factory():
        return REPLEnvironment(**factory.options)

    factory.options = {}
    with serving(create_app(factory, REPLAction, REPLObservation)) as factory.url:
        yield factory


@pytest.fixture(params=["local", "remote"])
def make_env(request):
    """Makes environments with a client's methods, here or behind a socket, and closes them after the test."""

    def remote(**options):
        server = request.getfixturevalue("server")
        server.options = options
        return REPLEnv(server.url).sync()

    build = LocalREPLEnv if request.param == "local" else remote
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(build(**options))
