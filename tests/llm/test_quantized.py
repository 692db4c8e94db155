"""The 4-bit runtime, held to transformers on the same weights."""

import logging
import pickle

import pytest

from rlmenv import ConfigError, ContextWindowError, QuantizedClient, load_model

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(600)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}


@pytest.fixture(scope="module", autouse=True)
def assets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", folder := tmp_path_factory.mktemp("assets"))
        yield folder


def tiny_model(folder, kind, *, seed=0, **settings):
    """Random weights that 4 bits hold exactly, so that any real difference is the graph's."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, num_hidden_layers=4, vocab_size=49152, pad_token_id=0, **SIZES, **settings)
    )
    for weight in model.parameters():
        if weight.dim() == 2:
            levels = torch.randint(-7, 9, (weight.numel() // 32, 32))
            levels[:, :2] = torch.tensor([-7, 8])
            weight.data = levels.reshape(weight.shape) / 32
        else:
            weight.data = torch.randint(8, 24, weight.shape) / 16
    model.save_pretrained(folder, max_shard_size="10MB")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(("kind", "is_tied"), [("smollm3", True), ("llama", False)])
async def test_the_graph_gives_the_logits_of_transformers_however_the_text_is_fed(tmp_path, kind, is_tied):
    import torch

    rotating = {"no_rope_layers": [0, 1, 0, 1]} if kind == "smollm3" else {}
    reference = tiny_model(tmp_path, kind, tie_word_embeddings=is_tied, **rotating)
    graph = (await QuantizedClient(str(tmp_path))._load())._model
    ids, state = torch.randint(1, 49152, (1, 300)), None
    with torch.no_grad():
        expected = reference(ids).logits[0]
    for start, end in [(0, 5), (5, 6), (6, 299), (299, 300), (100, 101)]:  # The last goes back, as a cache does.
        if state is not None:
            state.crop(start - state.length)
        output = graph.forward(ids[:, start:end], state)
        state = output["past_key_values"]
        assert torch.cosine_similarity(output["logits"][0, -1], expected[end - 1], dim=0) > 0.9995
    assert graph.num_parameters() == pytest.approx(reference.num_parameters(), rel=0.01)


async def test_a_real_model_answers_reuses_its_state_and_keeps_to_its_window():
    client = load_model(f"quantized:{MODEL}", max_tokens=16)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    first, again = await client.chat(messages), await client.chat(messages, model=f"quantized:{MODEL}")
    assert "Paris" in first.text and "Paris" in again.text and client.small
    assert (first.cached_input_tokens, again.cached_input_tokens) == (0, first.input_tokens - 1)
    with pytest.raises(ContextWindowError, match="holds 8,192"):
        await client.complete("word " * 9000)
    assert repr(pickle.loads(pickle.dumps(client))) == f"QuantizedClient({MODEL!r})"


async def test_weights_are_converted_once_and_again_when_they_change_or_the_work_was_cut_short(
    tmp_path, assets, caplog
):
    async def conversions():
        caplog.clear()
        with caplog.at_level(logging.WARNING, "rlmenv.llm"):
            await QuantizedClient(str(tmp_path)).prepare()
        return caplog.text.count("Converting")

    tiny_model(tmp_path, "llama")
    assert (await conversions(), await conversions()) == (1, 0)
    tiny_model(tmp_path, "llama", seed=1)
    assert await conversions() == 1
    [graph] = assets.glob(f"**/{tmp_path.name}-*/*/model.onnx")
    graph.unlink()
    assert await conversions() == 1


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("gpt2", {}, "architecture 'gpt2'"),
        ("llama", {"mlp_bias": True}, "biases"),
        ("llama", {"head_dim": 24}, "heads"),
    ],
)
async def test_a_model_that_the_graph_cannot_express_is_refused_before_its_weights_are_read(
    tmp_path, kind, settings, cause
):
    from transformers import AutoConfig

    AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=f"{cause}.*Use local:"):
        await QuantizedClient(str(tmp_path)).prepare()
