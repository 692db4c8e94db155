import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv.llm.anthropic import AnthropicClient
from rlmenv.llm.listing import ModelFacts, read_listing
from rlmenv.llm.openai import OpenAIClient
from rlmenv.types import Price
from tests.support.model_server import ModelServer

ROUTED = {
    "id": "org/m",
    "providers": [
        {"provider": "a", "context_length": 1000, "pricing": {"input": 1, "output": 4}},
        {"provider": "b", "context_length": 2000, "pricing": {"input": 2, "output": 3}},
    ],
}
OPENROUTER = {"id": "m", "context_length": 9000, "pricing": {"prompt": "0.000003", "completion": "0.000015"}}


@pytest.mark.parametrize(
    ("entry", "model", "facts"),
    [
        ({"id": "m", "owned_by": "vllm", "max_model_len": 4096}, "m", ModelFacts(4096, self_hosted=True)),
        (
            {"id": "x.gguf", "owned_by": "llamacpp", "meta": {"n_ctx": 2048, "n_ctx_train": 8192, "n_params": 10**8}},
            "any",
            ModelFacts(2048, small=True, self_hosted=True),
        ),
        (OPENROUTER, "m", ModelFacts(9000, Price(3, 15))),
        (OPENROUTER, "m:free", ModelFacts()),
        ({"id": "m", "pricing": {"prompt": "-1", "completion": "-1"}}, "m", ModelFacts()),
        (ROUTED, "org/m", ModelFacts(2000, Price(2, 4))),
        (ROUTED, "org/m:a", ModelFacts(1000, Price(1, 4))),
        (ROUTED, "org/m:cheapest", ModelFacts(2000, Price(2, 4))),
        ({"id": "m", "providers": [*ROUTED["providers"], {"provider": "unpriced"}]}, "m", ModelFacts(2000)),
    ],
)
def test_each_servers_fields_are_read(entry, model, facts):
    assert read_listing({"data": [entry]}, model) == facts


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "m", "1e999", "3"]),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(st.sampled_from(["providers", "pricing", "input", "output", "meta", "n_ctx"]), inner)
        ),
        max_leaves=8,
    )
)
def test_any_listing_can_be_read(value):
    entry = {"id": "m", **value} if isinstance(value, dict) else value
    window = read_listing({"data": [entry]}, "m").context_window
    assert window is None or window > 0


async def test_prepare_learns_once_and_the_users_values_win():
    with ModelServer(models=[OPENROUTER]) as server:
        learning = OpenAIClient(server.base_url, None, "m")
        told = OpenAIClient(server.base_url, None, "m", context_window=50, price=Price(0, 0))
        for client in (learning, learning, told):
            await client.prepare()
    assert (learning.context_window, learning.price, learning.may_report_cost) == (9000, Price(3, 15), True)
    assert (told.context_window, told.price) == (50, Price(0, 0))
    assert len(server.listings) == 2


async def test_anthropic_lists_its_window():
    with ModelServer(models=[{"id": "m", "max_input_tokens": 200_000}]) as server:
        client = AnthropicClient(server.base_url, None, "m")
        await client.prepare()
    assert client.context_window == 200_000


async def test_prepare_does_without_a_listing(connect):
    with ModelServer() as server:
        client = connect(server)
        await client.prepare()
    assert (client.context_window, client.price, len(server.listings)) == (None, None, 1)
