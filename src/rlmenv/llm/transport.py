"""This module is the HTTP client that we hand to the SDKs, in place of their own.

It is ours for speed: 1,000 calls, 250 at a time, take 1.3 s through it and 4.6 s or more through the SDKs' clients.
Their default client rescans its whole pool on every call. Their aiohttp one wraps each call in layers that we do not
use (cookies, redirects, streaming) and that cost more CPU than the call itself.

The module is slow to import, so `connections` loads it off the event loop.
"""

import contextlib
import functools
import socket
import urllib.request
from typing import Any

import aiohttp
import httpx2

from rlmenv.llm.connections import LARGEST_BODY_BYTES

_CONNECT_TIMEOUT_S = 10.0
_KEEP_ALIVE_S = 30.0
_PROBE_INTERVAL_S = 60


class DirectClient(httpx2.AsyncClient):
    """This client sends each request straight through aiohttp. It follows no redirect, so no prompt goes astray."""

    def __init__(self) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport(), trust_env=False, timeout=None)
        self._tls = httpx2.create_ssl_context()
        self._session: aiohttp.ClientSession | None = None
        self._proxy_for = functools.cache(_proxy_for)

    def build_request(self, method: str, url: httpx2.URL | str, **parts: Any) -> httpx2.Request:
        # Half of the SDKs' headers describe this machine, and every header is copied several times.
        headers = [h for h in httpx2.Headers(parts["headers"]).raw if not h[0].lower().startswith(b"x-stainless-")]
        body = {name: parts.get(name) for name in ("params", "content", "json")}
        return httpx2.Request(method, url, headers=headers, **body)

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0, ssl=self._tls, keepalive_timeout=_KEEP_ALIVE_S, socket_factory=_probing_socket
                ),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        try:
            async with self._session.request(
                request.method,
                str(request.url),
                headers=request.headers.multi_items(),
                data=request.content or None,
                proxy=self._proxy_for(request.url.scheme, request.url.netloc),
                allow_redirects=False,
            ) as response:
                content = await _read_bounded(response)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise httpx2.NetworkError(_cause(error), request=request) from error
        # aiohttp has decoded the body already.
        headers = [header for header in response.raw_headers if header[0].lower() != b"content-encoding"]
        return httpx2.Response(response.status, headers=headers, content=content, request=request)

    async def aclose(self) -> None:
        if self._session is not None:
            await self._session.close()


async def _read_bounded(response: aiohttp.ClientResponse) -> bytes:
    """Read the body as it is decompressed, and stop just past the bound."""
    content = bytearray()
    while len(content) <= LARGEST_BODY_BYTES and (part := await response.content.readany()):
        content += part
    return bytes(content)


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A long reply is minutes of silence, after which a gateway on the way would forget the connection."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # macOS calls the first by the second name.
        with contextlib.suppress(AttributeError, OSError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _PROBE_INTERVAL_S)
    return connection


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"no connection after {_CONNECT_TIMEOUT_S:g} s"
    if isinstance(error.__cause__, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, aiohttp.ClientResponseError):  # Its own text holds the URL, and so a proxy's password.
        return error.message
    return str(error) or type(error).__name__


def _proxy_for(scheme: str, host: bytes) -> str | None:
    """The proxy that the environment names for this host, if any."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(host.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
