"""This module decides who gets in. The server runs code, so neither a stranger nor a web page may drive it."""

import base64
import hmac
import ipaddress
from collections.abc import Iterable, Iterator

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from rlmenv.protocol import TOKEN_HEADER, is_loopback
from rlmenv.server.responses import openai_error

SUBPROTOCOL = "rlmenv"

_PUBLIC_PATHS = frozenset({"/", "/health", "/metadata", "/schema", "/docs", "/openapi.json", "/web"})
_NEEDS_TOKEN = (
    "This server needs its token: pass token=, or send the header 'Authorization: Bearer TOKEN'. "
    f"If a proxy takes that header, send '{TOKEN_HEADER}: TOKEN'."
)


class AccessControl:
    """This ASGI middleware checks Host, Origin and the token before anything else sees a request."""

    def __init__(
        self, app: ASGIApp, *, token: str | None, no_auth: bool, hosts: Iterable[str], origins: Iterable[str]
    ) -> None:
        self._app = app
        self._token = token and token.encode()
        self._no_auth = no_auth
        self._hosts = {"localhost", *(_host_name(host.lower()) for host in hosts)}
        self._origins = set(origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        if refusal is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "http" or "websocket.http.response" in scope.get("extensions", {}):
            status, reason = refusal
            challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            body: dict[str, object] = {"detail": reason}
            if _path(scope).startswith("/v1/"):
                body |= openai_error(status, reason, "invalid_api_key" if status == 401 else "forbidden")
            await JSONResponse(body, status, challenge)(scope, receive, send)
        else:
            await send({"type": "websocket.close", "code": 1008})

    def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        """Return the status and the reason with which to refuse a request, or `None` to let it in."""
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        origin = headers.get("origin", "").lower()
        public = _is_public(scope)
        if origin not in self._origins:
            foreign_page = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not public
            if foreign_page or origin not in ("", f"http://{host}", f"https://{host}"):
                return 403, "Pages from another origin may not use this server. The operator can add --allow-origin."
        if self._token:  # A page that reaches the server under a rebound name has no token, so any name will do.
            if public or any(hmac.compare_digest(shown, self._token) for shown in _tokens(scope, headers)):
                return None
            return 401, _NEEDS_TOKEN
        local = (scope.get("server") or ("",))[0]
        if _address(local) and not is_loopback(local) and not self._no_auth:
            return 403, "This server answers only on loopback. The operator can set token=, or opt out with no_auth."
        name = _host_name(host)
        if name in self._hosts or name == local or _address(name):  # Only a name can be rebound to this machine.
            return None
        return 403, "This server does not answer to that Host name. The operator can add --allow-host, or a token."


def _path(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")) or "/")


def _is_public(scope: Scope) -> bool:
    path = _path(scope)
    return scope.get("method") in ("GET", "HEAD") and (path in _PUBLIC_PATHS or path.startswith("/web/"))


def _tokens(scope: Scope, headers: Headers) -> Iterator[bytes]:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield value.strip().encode("latin-1")
    yield headers.get(TOKEN_HEADER, "").strip().encode("latin-1")
    for protocol in scope.get("subprotocols", ()):  # A browser cannot set headers on a WebSocket.
        if protocol.startswith("bearer."):
            try:
                yield base64.urlsafe_b64decode(protocol.removeprefix("bearer.") + "==")
            except ValueError:
                continue


def _host_name(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
