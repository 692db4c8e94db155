"""How a server is set up."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from rlmenv.checks import require_amount, require_count
from rlmenv.errors import ConfigError

DEFAULT_MAX_SESSIONS = 128


@dataclass(frozen=True)
class ServerOptions:
    """The keywords that `create_app` and `create_repl_app` share."""

    token: str | None = field(default=None, repr=False)
    """The secret that clients must show."""
    no_auth: bool = False
    """Serve addresses other than loopback with no token."""
    allowed_hosts: Sequence[str] = ()
    """Names by which a server with no token may be reached, besides `localhost` and IP addresses."""
    allowed_origins: Sequence[str] = ()
    """Web origins, besides the server's own, whose pages may use it."""
    idle_timeout_s: float = 3600.0
    """How long a session may send nothing before it is reclaimed."""
    context_cache_mb: int = 2048
    """Uploaded contexts kept for later resets. As much again may be on its way in."""

    def __post_init__(self) -> None:
        require_amount("idle_timeout_s", self.idle_timeout_s)
        require_count("context_cache_mb", self.context_cache_mb)
        token = self.token
        if token is not None and not (token and token.isascii() and token.isprintable() and " " not in token):
            raise ConfigError("The token must be one or more printable ASCII characters, with no spaces.")
        for name in ("allowed_hosts", "allowed_origins"):
            if isinstance(getattr(self, name), str):
                raise ConfigError(f"{name} must be a list, such as [{getattr(self, name)!r}].")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"[A-Za-z][\w+.-]*://[^/*\s]+/?", origin):
                raise ConfigError(f"Write each allowed origin in full, like https://ui.example, not {origin!r}.")
        for host in self.allowed_hosts:
            if re.search(r"[/*\s]", host):
                raise ConfigError(f"Write each allowed host as one bare name, like env.example, not {host!r}.")
