"""This module calls Claude on Amazon Bedrock and Google Vertex. The anthropic SDK finds addresses and credentials."""

from collections.abc import Sequence
from typing import Any, ClassVar

from rlmenv.errors import ConfigError, describe, install_command
from rlmenv.llm.connections import import_sdk
from rlmenv.llm.endpoints import BEDROCK, VERTEX, Address
from rlmenv.llm.hosted_apis import AnthropicClient
from rlmenv.llm.http_errors import AttemptError, Cause
from rlmenv.llm.listings import ModelFacts


class CloudClient(AnthropicClient):
    """This is the base of the two clients.

    Attributes:
        _key_argument: The SDK's name for `api_key`.
        _needs: What the user must have set, and signed in to.
    """

    _key_argument: ClassVar[str]
    _needs: ClassVar[str]

    def _default_endpoint(self) -> str:
        return str(self._new_sdk_client(import_sdk(self._sdk_name)).base_url)

    def _base_address(self, address: Address) -> Address:
        return address

    @property
    def _base_url(self) -> str:
        return ""  # The SDK turns the plain path into the cloud's own.

    async def _fetch_facts(self) -> ModelFacts:
        return ModelFacts()  # Neither lists its models here.

    def _build_sdk_client(self, sdk: Any, http_client: Any) -> Any:
        place = {"base_url": str(self._address), "default_query": self._address.query}
        key = {self._key_argument: self._api_key}
        client = self._new_sdk_client(sdk, http_client=http_client, max_retries=0, **place, **key)
        return self._without_environment_headers(sdk, client)

    def _new_sdk_client(self, sdk: Any, **arguments: Any) -> Any:
        try:
            return getattr(sdk, self._sdk_class)(**arguments)
        except Exception as error:  # A missing region, or any of botocore's own errors for a profile.
            raise ConfigError(f"{describe(error)} {self._key_advice('')}") from None

    async def _fetch(self, url: str, payload: dict[str, Any] | None = None, sent: Sequence[str] = ()) -> object:
        try:
            return await super()._fetch(url, payload, sent)
        except (AttemptError, ConfigError):
            raise
        except Exception as error:  # The SDK signs in as it sends, and passes on whatever the cloud's library raises.
            if type(error).__name__ == "TransportError":  # google-auth could not reach its token service.
                raise AttemptError(Cause.UNREACHABLE, describe(error)) from None
            raise AttemptError(Cause.SETUP, describe(error), advice=self._key_advice("")) from None

    def _key_advice(self, model: str) -> str:
        name = self._provider.name
        return f"A {name}: model needs {install_command(name)}, {self._needs}."


class BedrockClient(CloudClient):
    """This client calls Claude on Amazon Bedrock."""

    _provider = BEDROCK
    _sdk_class = "AsyncAnthropicBedrock"
    _key_argument = "api_key"
    _needs = f"AWS_REGION, and {BEDROCK.key_variable} or AWS credentials that may use it"


class VertexClient(CloudClient):
    """This client calls Claude on Google Vertex. Its `api_key` is an access token."""

    _provider = VERTEX
    _sdk_class = "AsyncAnthropicVertex"
    _key_argument = "access_token"
    _needs = "CLOUD_ML_REGION, ANTHROPIC_VERTEX_PROJECT_ID, and application default credentials that may use it"
