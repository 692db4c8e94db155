"""`ServerSampler` on llama.cpp's real server, against a forward pass of the same weights in transformers."""

import asyncio
import itertools

import pytest

from rlmenv import RLM_SYSTEM_PROMPT_BARE
from rlmenv.errors import ContextWindowError, ModelError
from rlmenv.failures import kind_of
from rlmenv.train import ServerSampler, roll_out
from tests.support.llama_cpp import FULL_PRECISION, forward_pass, llama_server, write_gguf
from tests.train.fakes import COUNT

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(600)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512
TOLERANCE = 0.005
# No request may be affected by these.
ODD_DEFAULTS = ["--seed", 1, "--temp", 0.1, "--top-k", 1, "--top-p", 0.1, "--min-p", 0.9, "--repeat-penalty", 2]


@pytest.fixture(scope="module")
def model():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def url(model, tokenizer, tmp_path_factory):
    file = write_gguf(model, tokenizer, tmp_path_factory.mktemp("llama") / "model.gguf")
    with llama_server(file, "--ctx-size", WINDOW, *FULL_PRECISION, *ODD_DEFAULTS) as url:
        yield url
    file.unlink()


def assert_matches(model, prompt, sample, temperature=1.0):
    expected = forward_pass(model, prompt + sample.ids, temperature)[len(prompt) - 1 :]
    assert sample.logprobs == pytest.approx(expected, abs=TOLERANCE)


def favouring(tokens):
    """An `extra_body` that leaves the model only these tokens to choose from."""
    return {"logit_bias": [[token, 100] for token in tokens], "seed": 1}


@pytest.mark.parametrize("temperature", [1.0, 0.6, 1.4])
async def test_log_probabilities_are_those_of_a_forward_pass(url, model, tokenizer, temperature):
    prompt = tokenizer.encode("Once upon a time, there was")
    sampler = ServerSampler(url, temperature=temperature, extra_body={"seed": 1})
    sample = await sampler.sample(prompt, max_tokens=16, stop=[])
    assert (sampler.engine, len(sample.ids), sample.truncated) == ("llamacpp", 16, True)
    assert_matches(model, prompt, sample, temperature)


async def test_calls_with_one_prompt_differ_although_the_server_has_a_seed(url, tokenizer):
    sampler, prompt = ServerSampler(url), tokenizer.encode("A random word:")
    samples = await asyncio.gather(*(sampler.sample(prompt, max_tokens=3, stop=[]) for _ in range(8)))
    assert len({tuple(sample.ids) for sample in samples}) > 4


async def test_the_end_token_is_kept(url, model, tokenizer):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False))
    sample = await ServerSampler(url, temperature=0).sample(prompt, max_tokens=30, stop=[])
    assert (tokenizer.decode(sample.ids), sample.truncated) == ("The capital of France is Paris.<|im_end|>", False)
    assert_matches(model, prompt, sample)


@pytest.mark.parametrize("temperature", [1.0, 0.6, 1.4])
async def test_a_stop_string_keeps_its_tokens(url, model, tokenizer, temperature):
    prompt = tokenizer.encode("one, two, three, four, five,")
    sampler = ServerSampler(url, temperature=temperature, extra_body=favouring(tokenizer.encode(" six")))
    sample = await sampler.sample(prompt, max_tokens=9, stop=["never", " six six"])
    assert (tokenizer.decode(sample.ids), sample.truncated) == (" six six", False)
    assert_matches(model, prompt, sample, temperature)


async def test_a_special_token_can_be_a_stop_string(url, model, tokenizer):
    prompt, special = tokenizer.encode("Hello.<|im_end|>\n"), tokenizer.encode("<|im_start|>")
    sample = await ServerSampler(url, extra_body=favouring(special)).sample(prompt, max_tokens=4, stop=["<|im_start|>"])
    assert (sample.ids, sample.truncated) == (special, False)
    assert_matches(model, prompt, sample)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
async def test_tokens_inside_a_character_have_log_probabilities(url, model, tokenizer, temperature):
    prompt = tokenizer.encode("🦄🎉 " * 8)
    sampler = ServerSampler(url, temperature=temperature, extra_body={"seed": 1})
    sample = await sampler.sample(prompt, max_tokens=7, stop=[])
    assert "\ufffd" in tokenizer.batch_decode([[token] for token in sample.ids])
    assert_matches(model, prompt, sample, temperature)


@pytest.mark.parametrize("alone", [0, -1], ids=["first bytes", "last bytes"])
async def test_a_reply_need_not_be_valid_text(url, model, tokenizer, alone):
    prompt, byte = tokenizer.encode("🦄"), tokenizer.encode("🦄")[alone]
    sample = await ServerSampler(url, extra_body=favouring([byte])).sample(prompt, max_tokens=3, stop=[])
    assert sample.ids == [byte] * 3
    assert_matches(model, prompt, sample)


async def test_the_window_shortens_a_reply_and_refuses_a_prompt(url, tokenizer):
    sampler, prompt = ServerSampler(f"{url}/v1", temperature=0), tokenizer.encode(" one two three four" * WINDOW)
    sample = await sampler.sample(prompt[: WINDOW - 3], max_tokens=100, stop=[])
    assert (sampler.window, len(sample.ids), sample.truncated) == (WINDOW, 3, True)
    with pytest.raises(ContextWindowError, match="leaves no room"):
        await sampler.sample(prompt[:WINDOW], max_tokens=100, stop=[])
    sampler.window = None
    with pytest.raises(ContextWindowError, match="exceeds the available context size"):
        await sampler.sample(prompt[:WINDOW], max_tokens=100, stop=[])


async def test_ids_of_another_tokenizer_are_an_outage(url):
    with pytest.raises(ModelError, match="tokenizer") as raised:
        await ServerSampler(url).sample([10**6], max_tokens=1, stop=[])
    assert kind_of(raised.value).is_outage


async def test_a_rollouts_log_probabilities_are_those_of_a_forward_pass(url, model, tokenizer):
    sampler = ServerSampler(url, temperature=0.8, extra_body={"seed": 1})
    options = {"system_prompt": RLM_SYSTEM_PROMPT_BARE, "max_iterations": 2, "max_tokens": 12}
    rollout = await roll_out(COUNT, sampler, tokenizer, **options)
    assert rollout.error is None and rollout.reward is not None
    [root] = rollout.sequences
    assert sum(is_sampled for is_sampled, _ in itertools.groupby(root.mask)) == rollout.usage.calls >= 2
    expected = [0.0, *forward_pass(model, root.ids, 0.8)]
    masked = [logprob * is_sampled for logprob, is_sampled in zip(expected, root.mask, strict=True)]
    assert root.logprobs == pytest.approx(masked, abs=TOLERANCE)
