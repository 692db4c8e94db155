"""What differs between the clients of mcp 1 and mcp 2. `make test-versions` runs these tests on both."""

from contextlib import asynccontextmanager
from importlib.metadata import version

import httpx
import httpx2
import mcp

IS_VERSION_1 = version("mcp").startswith("1.")


def http_client():
    library = httpx if IS_VERSION_1 else httpx2
    return library.AsyncClient(trust_env=False, verify=False, timeout=60)  # Plain HTTP: loading certificates is slow.


@asynccontextmanager
async def connected(transport):
    """Connect as each version does by default. Version 2 tries the protocol that has no `initialize` first."""
    if IS_VERSION_1:
        async with transport as streams, mcp.ClientSession(*streams[:2]) as session:
            yield session, (await session.initialize()).instructions
    else:
        async with mcp.Client(transport) as client:
            yield client.session, client.instructions
