import pytest

from rlmenv import Sandbox, SandboxOptions
from rlmenv.context import NO_CONTEXT
from tests.sandbox.support import RELAY


@pytest.fixture
def open_sandbox():
    opened = []

    async def open_one(context=NO_CONTEXT, *, seed=None, extension=RELAY, settings=None, **options):
        options = SandboxOptions(**options)
        opened.append(await Sandbox.open(options, context=context, seed=seed, extension=extension, settings=settings))
        return opened[-1]

    yield open_one
    for sandbox in opened:
        sandbox.close()


@pytest.fixture
async def sandbox(open_sandbox):
    return await open_sandbox()
