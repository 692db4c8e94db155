"""This module parses an endpoint's address, and decides which API key may be sent there."""

import functools
import os
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from rlmenv.errors import ConfigError

_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, slots=True)
class Provider:
    """A provider is a hosted service.

    Attributes:
        name: Its prefix in model strings.
        url: Its own address, or "" if each customer or region has one.
        key_variable: The environment variable with its key, if there is one.
        url_variable: The environment variable that moves its address.
        catalog_id: Its id in genai-prices.
    """

    name: str
    url: str
    key_variable: str
    url_variable: str
    catalog_id: str | None = None

    def configured_url(self) -> str:
        return os.environ.get(self.url_variable, "").strip() or self.url

    def configured_key(self) -> str | None:
        return os.environ.get(self.key_variable, "").strip() or None

    def owns(self, address: "Address") -> bool:
        """Return whether `address` is the service itself, or one of its regions, such as `eu.api.openai.com`."""
        if not self.url:
            return False
        own = _origin_of(self.url)
        in_region = address.origin.startswith("https://") and address.origin.endswith(own.replace("https://", "."))
        return address.origin == own or in_region

    def is_home(self, address: "Address") -> bool:
        """Return whether what the environment holds for this provider is meant for `address`."""
        return self.owns(address) or address.is_at(self.configured_url())


OPENAI = Provider("openai", "https://api.openai.com/v1", "OPENAI_API_KEY", "OPENAI_BASE_URL", "openai")
ANTHROPIC = Provider("anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "anthropic")
HUGGING_FACE = Provider("hf", "https://router.huggingface.co/v1", "HF_TOKEN", "RLMENV_HF_BASE_URL")
# From the openai SDK's README.
AZURE = Provider("azure", "", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", "azure")
# From Google's page on OpenAI compatibility.
GEMINI = Provider(
    "gemini",
    "https://generativelanguage.googleapis.com/v1beta/openai",
    "GEMINI_API_KEY",
    "RLMENV_GEMINI_BASE_URL",
    "google",
)
# From the anthropic SDK's clients for the two.
BEDROCK = Provider("bedrock", "", "AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_BEDROCK_BASE_URL", "aws")
VERTEX = Provider("vertex", "", "", "ANTHROPIC_VERTEX_BASE_URL", "google")


@dataclass(frozen=True, slots=True)
class Address:
    """An address is a parsed base URL. `str` gives it without its query, which may hold a secret."""

    origin: str
    path: str
    query: dict[str, str]

    def __str__(self) -> str:
        return self.origin + self.path

    @classmethod
    def parse(cls, endpoint: str, port: int | None = None) -> "Address":
        try:
            url = urlsplit(endpoint.strip())
            port = url.port if port is None else int(port)
        except ValueError:
            raise ConfigError("The base URL has a bad host or port. Write it like http://localhost:8000/v1.") from None
        if "@" in url.netloc:
            raise ConfigError("The base URL must not hold a user name or password. Give the secret as the API key.")
        if " " in endpoint.strip() or not endpoint.strip().isprintable():
            raise ConfigError("The base URL must not hold spaces or line breaks.")
        if url.scheme not in _DEFAULT_PORTS or not url.hostname or not (port is None or 0 < port < 2**16):
            raise ConfigError(
                "The base URL needs http:// or https://, a host and a valid port: http://localhost:8000/v1."
            )
        host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
        suffix = "" if port in (None, _DEFAULT_PORTS[url.scheme]) else f":{port}"
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        return cls(f"{url.scheme}://{host}{suffix}", url.path.rstrip("/"), query)

    def is_at(self, url: str) -> bool:
        """Return whether `url` has the same scheme, host and port."""
        try:
            return self.origin == Address.parse(url).origin
        except ConfigError:
            return False


@functools.cache  # Each call to a model asks who owns its address.
def _origin_of(url: str) -> str:
    return Address.parse(url).origin


def choose_key(given: str | None, address: Address, provider: Provider) -> str | None:
    """Choose the key to send. One from the environment goes only to its provider, or to its configured URL."""
    key = (given or "").strip() or None
    if key is None and provider.is_home(address):
        key = provider.configured_key()
    if key is None and provider.owns(address):
        raise missing_key(provider)
    if key is not None and not (key.isascii() and key.isprintable()):
        sources = " or ".join(filter(None, ("`api_key`", provider.key_variable)))
        raise ConfigError(f"The API key holds characters that no key has. Check {sources}.")
    return key


def missing_key(provider: Provider) -> ConfigError:
    """Make the error that names the variable to set."""
    return ConfigError(f"No key for {provider.url or provider.name}. Set {provider.key_variable}, or pass one in code.")
