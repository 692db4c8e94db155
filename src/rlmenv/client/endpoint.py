"""Where a server is, and how to open a socket to it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlencode, urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from rlmenv.checks import require_amount
from rlmenv.env.wire import is_loopback
from rlmenv.errors import ConfigError, describe
from rlmenv.text import one_line

_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}


@dataclass(frozen=True)
class Endpoint:
    base_url: str
    headers: Mapping[str, str] = field(repr=False)
    connect_timeout_s: float
    max_message_bytes: int

    def __post_init__(self) -> None:
        require_amount("connect_timeout_s", self.connect_timeout_s)
        if not all(value.isascii() and value.isprintable() for value in self.headers.values()):
            raise ConfigError("The token or a header holds characters that HTTP does not allow.")
        self._url()

    async def open(self, session_id: str | None) -> ClientConnection:
        query = f"?{urlencode({'session_id': session_id})}" if session_id else ""
        url = self._url()
        try:
            return await connect(
                url + query,
                additional_headers=self.headers,
                open_timeout=self.connect_timeout_s,
                close_timeout=1,
                max_size=self.max_message_bytes,
                ping_timeout=None,  # The channel judges silence itself.
                compression=None,
                proxy=None if is_loopback(urlsplit(url).hostname or "") else True,
            )
        except InvalidStatus as error:
            status, reason = error.response.status_code, _reason(bytes(error.response.body))
            kind = PermissionError if status in (401, 403) else ConnectionError
            raise kind(f"{url} refused the connection with HTTP {status}. {reason}".strip()) from None
        except (OSError, WebSocketException) as error:
            raise ConnectionError(f"Cannot connect to {url} ({describe(error)}). Is the server running?") from None

    def _url(self) -> str:
        text = self.base_url.strip()
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            usable = url.scheme in _SCHEMES and url.hostname and url.port != 0
        except ValueError:
            usable = False
        if not usable or "@" in url.netloc or url.query:
            raise ConfigError(
                "Write base_url like http://localhost:8000, with no password or query. Pass token= apart."
            )
        return f"{_SCHEMES[url.scheme]}://{url.netloc}{url.path.rstrip('/').removesuffix('/ws')}/ws"


def _reason(body: bytes) -> str:
    try:
        return one_line(str(json.loads(body)["detail"]), 300)
    except (ValueError, LookupError, TypeError):
        return ""
