import pytest

from rlmenv import AnthropicClient, ConfigError, ModelAccessError, OpenAIClient, create_llm_client, load_model
from rlmenv.llm.endpoints import OPENAI, Address
from tests.support.model_server import ModelServer, Response

VARIABLES = {"openai": "OPENAI_API_KEY", "anthropic": "ANTHROPIC_API_KEY", "hf": "HF_TOKEN"}


@pytest.fixture
def keys(monkeypatch):
    for provider, variable in VARIABLES.items():
        monkeypatch.setenv(variable, f"key-for-{provider}\n")


def keys_sent(server):
    return [provider for provider in VARIABLES if f"key-for-{provider}" in str(server.requests[-1].headers)]


@pytest.mark.parametrize(("provider", "variable"), VARIABLES.items())
def test_a_missing_key_is_named_at_once(provider, variable):
    with pytest.raises(ConfigError, match=variable):
        load_model(f"{provider}:m")
    with pytest.raises(ConfigError, match=variable):
        create_llm_client(provider, "m", "")


@pytest.mark.parametrize(
    ("spec", "host"),
    [("openai:m", "api.openai.com"), ("anthropic:m", "api.anthropic.com"), ("hf:m", "router.huggingface.co")],
)
def test_a_provider_has_its_own_address_and_shows_no_key(keys, spec, host):
    client = load_model(spec)
    assert host in repr(client) and "key-for" not in repr(client)
    assert (client.model, client.max_tokens, client.may_report_cost) == ("m", 8192, False)


@pytest.mark.parametrize("spec", ["gpt-4o", "qwen3:8b", "", "openai:", "local:"])
def test_an_incomplete_string_lists_the_forms(spec):
    with pytest.raises(ConfigError, match=r"openai:NAME.*local:HUB_ID_OR_FOLDER.*base URL"):
        load_model(spec)


@pytest.mark.parametrize(
    ("spec", "name", "provider"),
    [
        ("qwen3:8b", "qwen3:8b", "openai"),
        ("openai:ft:m:org", "ft:m:org", "openai"),
        ("anthropic:m", "m", "anthropic"),
        ("hf:org/m:cheapest", "org/m:cheapest", "hf"),
    ],
)
async def test_a_base_url_needs_no_key_and_gets_only_the_named_providers(request, spec, name, provider):
    with ModelServer() as server:
        assert await load_model(spec, base_url=server.base_url).complete("hi") == "ok"
        request.getfixturevalue("keys")
        await load_model(spec, base_url=server.base_url).complete("hi")
    assert (server.requests[-1].model, keys_sent(server)) == (name, [provider])


async def test_an_endpoint_and_port_get_no_key_from_the_environment(keys, connect):
    with ModelServer() as server:
        await connect(server).complete("hi")
    assert keys_sent(server) == []


@pytest.mark.parametrize(
    ("provider", "variable"),
    [("openai", "OPENAI_BASE_URL"), ("anthropic", "ANTHROPIC_BASE_URL"), ("hf", "RLMENV_HF_BASE_URL")],
)
async def test_a_providers_variable_moves_it_along_with_its_key(keys, monkeypatch, provider, variable):
    with ModelServer() as server:
        monkeypatch.setenv(variable, server.base_url)
        for client in (load_model(f"{provider}:m"), create_llm_client(provider.upper(), "m")):
            await client.complete("hi")
            assert keys_sent(server) == [provider]


@pytest.mark.parametrize("key", ["sk-proj-canary", "sk-canaryT3BlbkFJcanary"])
async def test_a_key_that_openai_issued_leaves_home_only_when_asked_to(monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with ModelServer(lambda r: "ok" if key in r.headers["authorization"] else Response(status=401)) as server:
        with pytest.raises(ModelAccessError, match=r"No key was sent.*'openai:m'.*OPENAI_API_KEY"):
            await load_model("m", base_url=server.base_url).complete("hi")
        assert await load_model("openai:m", base_url=server.base_url).complete("hi") == "ok"
        assert await load_model("m", base_url=server.base_url, api_key=key).complete("hi") == "ok"
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
        assert await load_model("m", base_url=server.base_url).complete("hi") == "ok"


@pytest.fixture
def sdk_variables(monkeypatch):
    """All that the SDKs read on their own and could send."""
    for variable in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(variable, "canary")
    for variable in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(variable, "X-Gateway: canary\nauthorization: canary\nX-Api-Key: canary")


@pytest.mark.parametrize("key", ["own-key", None])
@pytest.mark.parametrize("spec", ["m", "openai:m", "anthropic:m", "hf:m"])
async def test_what_the_sdks_read_from_the_environment_reaches_no_other_address(sdk_variables, spec, key):
    with ModelServer() as server:
        client = load_model(spec, base_url=server.base_url, api_key=key)
        await client.prepare()
        await client.complete("hi")
    for request in (server.listings[0], server.requests[0]):
        assert "canary" not in str(request.headers)
        assert ("own-key" in str(request.headers)) == bool(key)
        assert ("anthropic-version" in request.headers) == (spec == "anthropic:m")


async def test_what_the_sdks_read_from_the_environment_reaches_their_own_provider(keys, sdk_variables, monkeypatch):
    with ModelServer() as server:
        for variable in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "RLMENV_HF_BASE_URL"):
            monkeypatch.setenv(variable, server.base_url)
        for provider in VARIABLES:
            await load_model(f"{provider}:m").complete("hi")
    assert [request.headers.get("x-gateway") for request in server.requests] == ["canary", "canary", None]
    assert [request.headers.get("openai-organization") for request in server.requests] == ["canary", None, None]


@pytest.mark.parametrize(
    ("url", "is_openai"),
    [
        ("https://eu.api.openai.com/v1", True),
        ("https://API.openai.com:443", True),
        ("http://eu.api.openai.com", False),
        ("https://notapi.openai.com", False),
        ("https://api.openai.com.example", False),
    ],
)
def test_a_region_is_the_provider_and_a_look_alike_is_not(url, is_openai):
    assert OPENAI.owns(Address.parse(url)) is is_openai


@pytest.mark.parametrize(
    ("client_class", "written", "path"),
    [
        *((OpenAIClient, end, "/v1/chat/completions") for end in ("", "/", "/v1/", "/v1/chat/completions")),
        (OpenAIClient, "/api/v2?version=3&beta=", "/api/v2/chat/completions?version=3&beta="),
        *((AnthropicClient, end, "/v1/messages") for end in ("", "/v1", "/v1/messages")),
        (AnthropicClient, "/proxy/", "/proxy/v1/messages"),
    ],
)
async def test_base_urls_as_people_write_them(client_class, written, path):
    with ModelServer() as server:
        await client_class(f" {server.endpoint}:{server.port}{written}", None, "m").complete("hi")
    assert server.requests[0].path == path


@pytest.mark.parametrize(
    "url",
    [
        "localhost:8000",
        "ftp://localhost",
        "http://",
        "http://localhost:port",
        "http://u:secret@localhost",
        "http://a b",
    ],
)
def test_a_bad_base_url_is_refused_without_echo(url):
    with pytest.raises(ConfigError, match="base URL") as caught:
        load_model("m", base_url=url)
    assert "u:secret" not in str(caught.value)


@pytest.mark.parametrize(
    "option", [{"max_tokens": 0}, {"temperature": -1}, {"context_window": 1.5}, {"api_key": "a\nb"}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        load_model("m", base_url="http://localhost", **option)


def test_an_unknown_provider_lists_the_known():
    with pytest.raises(ConfigError, match=r"Unsupported provider 'acme'.*openai, anthropic"):
        create_llm_client("acme", "m", "key")
