import pytest

from rlmenv import AnthropicClient, OpenAIClient
from rlmenv.llm import hosted
from rlmenv.llm.endpoints import ANTHROPIC, AZURE, BEDROCK, GEMINI, HUGGING_FACE, OPENAI, VERTEX


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for provider in (OPENAI, ANTHROPIC, HUGGING_FACE, AZURE, GEMINI, BEDROCK, VERTEX):
        monkeypatch.delenv(provider.key_variable, raising=False)
        monkeypatch.delenv(provider.url_variable, raising=False)
    for variable in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(hosted, "FIRST_BACKOFF_S", 0.001)


@pytest.fixture(params=[OpenAIClient, AnthropicClient])
def connect(request):
    """Make a client of each wire format for a `ModelServer`."""
    return lambda server, **options: request.param(server.endpoint, server.port, "test-model", **options)
