"""The token loop that training and use share, and its prefix cache."""

from dataclasses import replace
from random import Random

import pytest

from rlmenv import LocalClient
from rlmenv.errors import ModelTimeoutError
from rlmenv.llm import generation
from rlmenv.llm.generation import Cutoffs, Draw, PrefixCache, Sampler

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Name a colour.", "Count from one to twenty, in words, with commas between them.", "Name a colour."]


class State(list):
    """Stands for attention state: the tokens that it covers."""

    def crop(self, negative_count):
        del self[negative_count:]


class RecurrentState(State):
    def crop(self, negative_count):
        raise RuntimeError("cannot rewind")


ROOT = list(range(100))


def cache_holding(state, **options):
    cache = PrefixCache(**options)
    cache.keep(list(state), len(state) - 10, state, conversation=True)
    return cache


@pytest.mark.parametrize(
    ("prompt", "shared"), [([*ROOT, -1], 100), (ROOT, 99), ([*ROOT[:95], -1], 95), ([*ROOT[:50], -1], 50)]
)
def test_the_longest_common_prefix_is_reused(prompt, shared):
    assert cache_holding(State(ROOT)).take(prompt) == (prompt[:shared], shared)


def test_sub_calls_and_children_leave_the_roots_state_whole():
    cache = cache_holding(State(ROOT))
    for number in range(200):
        prompt = [*ROOT[: number % 60], *[-number - 1] * 60]
        cache.take(prompt)
        cache.keep(prompt, len(prompt), State(prompt), conversation=number < 10)
    assert cache.take([*ROOT, -1]) == (ROOT, 100)


def test_old_conversations_are_dropped_past_the_bound():
    cache = cache_holding(State(ROOT), kept_tokens=150)
    cache.keep([-1] * 100, 90, State([-1] * 100), conversation=True)
    assert cache.take(ROOT) == (None, 0)
    assert cache.take([-1] * 101)[1] == 100


def test_a_state_that_cannot_be_rewound_is_only_extended():
    assert cache_holding(RecurrentState(ROOT)).take([*ROOT[:95], -1]) == (None, 0)
    assert cache_holding(RecurrentState(ROOT)).take([*ROOT, -1]) == (ROOT, 100)


@pytest.fixture(scope="module", params=["attention", "sliding window", "recurrent"])
def folder(request, tmp_path_factory):
    """A small random model of each kind of state, with SmolLM2's tokenizer."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, MambaConfig, MistralConfig

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.5}
    heads = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    configs = {
        "attention": LlamaConfig(**sizes, **heads),
        "sliding window": MistralConfig(**sizes, **heads, sliding_window=16),
        "recurrent": MambaConfig(**sizes),
    }
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("model")
    AutoModelForCausalLM.from_config(configs[request.param]).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


@pytest.mark.real_model
async def test_a_padded_batch_gives_the_replies_that_the_local_client_gives(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    sampler = Sampler(AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder))
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    draws = [Draw(sampler.encoder.encode(chat), 3 + 2 * n, (), Random(n)) for n, chat in enumerate(chats)]
    sampler.sample(draws)
    client = LocalClient(folder, dtype="float32", device="cpu")
    for chat, draw in zip(chats, draws, strict=True):
        used, trained = await client.chat(chat, max_tokens=draw.max_tokens), draw.reply
        assert trained.text and replace(used, cached_input_tokens=0) == trained


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("cutoffs", "kept"),
    [(Cutoffs(top_k=2), [1, 3]), (Cutoffs(top_p=0.8), [1, 2, 3]), (Cutoffs(min_p=0.6), [1, 3]), (Cutoffs(2, 0.5), [1])],
)
def test_cutoffs_keep_the_likeliest_tokens(cutoffs, kept):
    import torch

    assert cutoffs.apply(torch.tensor([0.1, 0.4, 0.2, 0.3])).nonzero().flatten().tolist() == kept


@pytest.mark.real_model
@pytest.mark.parametrize("folder", ["attention"], indirect=True)
async def test_a_local_client_samples_by_its_options(folder):
    options = {"max_tokens": 4, "dtype": "float32", "temperature": 5}
    seeded, narrow = LocalClient(folder, extra_body={"seed": 1}, **options), LocalClient(folder, top_p=1e-9, **options)
    greedy = await seeded.complete("Hi.", temperature=0)
    assert await seeded.complete("Hi.") == await seeded.complete("Hi.") != greedy == await narrow.complete("Hi.")
    narrow.timeout_s = 1e-6
    with pytest.raises(ModelTimeoutError, match="timeout_s"):
        await narrow.complete("Hi.", max_tokens=1000)


@pytest.mark.real_model
@pytest.mark.parametrize("folder", ["attention"], indirect=True)
def test_special_tokens_mark_thinking_and_a_stop_string_in_it_ends_nothing(folder, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    marks = ["[THINK]", "[/THINK]", "<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
    tokenizer.add_tokens(marks, special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.chat_template = "Hi.{% if enable_thinking and 'Think' in messages[-1].content %}[THINK]{% endif %}"
    channels = "<|channel|>analysis<|message|>a STOP<|end|><|start|>assistant<|channel|>final<|message|>"
    sampler = Sampler(model, tokenizer, variables={"enable_thinking": True})
    for prompt, written, expected in [
        ("Go.", f"{channels}b<|im_start|> STOP c", ("b STOP", "a STOP", False)),
        ("Think.", "a STOP[/THINK]b STOP c", ("b STOP", "a STOP", False)),
        ("Think.", "a STOP", ("", "a STOP", True)),
        ("Go.", "a", ("a", "", True)),
    ]:
        ids = tokenizer(written, add_special_tokens=False).input_ids
        monkeypatch.setattr(generation, "_choose_tokens", lambda _, draws, __, ids=ids: [(ids[len(draws[0].ids)], 0.0)])
        draw = Draw(sampler.encoder.encode([{"role": "user", "content": prompt}]), len(ids), ["STOP"], Random(0))
        sampler.sample([draw])
        reply = draw.reply
        assert (reply.text, reply.reasoning, reply.truncated) == expected
