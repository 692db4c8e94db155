import asyncio
import signal
import subprocess
import sys
import threading

import pytest

from rlmenv import ContextWindowError, LocalClient, ModelAccessError, ModelError, ModelUnavailableError, Price
from rlmenv.llm.base import byte_ceiling

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(600)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def user(text):
    return {"role": "user", "content": text}


def exact_client():
    # In float32, rounding cannot tip a close choice of token one way with the cache and another without.
    return LocalClient(MODEL, max_tokens=24, dtype="float32")


@pytest.fixture(scope="module")
def client():
    loaded = exact_client()
    asyncio.run(loaded.prepare())
    return loaded


async def test_it_answers_and_counts_exactly(client):
    from transformers import AutoTokenizer

    messages = [user("What is the capital of France? Café 😀")]
    reply = await client.chat(messages)
    expected = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(messages, add_generation_prompt=True)
    assert "Paris" in reply.text
    assert reply.input_tokens == len(expected["input_ids"]) == client.count_tokens(messages)
    assert reply.input_tokens == client.token_ceiling(messages) <= byte_ceiling(messages)
    assert (client.context_window, client.price, client.small) == (8192, Price(0, 0), True)


async def test_cached_and_uncached_replies_agree_across_sub_calls(client):
    opening = [{"role": "system", "content": "You answer questions about geography. " * 50}, user("Name a river.")]
    first = await client.chat(opening)
    await asyncio.gather(*(client.chat([user(f"Say {number}.")], max_tokens=2) for number in range(3)))
    await client.chat([opening[0], user("Name a lake.")], max_tokens=2)
    conversation = [*opening, {"role": "assistant", "content": first.text}, user("Where does it flow?")]
    cached, uncached = await client.chat(conversation), await exact_client().chat(conversation)
    assert cached.cached_input_tokens >= first.input_tokens
    assert uncached.cached_input_tokens == 0
    assert (cached.text, cached.output_tokens) == (uncached.text, uncached.output_tokens)


async def test_a_stop_string_ends_the_reply_and_is_kept(client):
    messages = [user("What is the capital of France?")]
    stopped, cut = await client.chat(messages, stop=["capital o"]), await client.chat(messages, max_tokens=2)
    assert stopped.text.endswith("capital o") and not stopped.truncated
    assert cut.truncated and cut.output_tokens == 2


def test_special_token_text_is_plain_text(client):
    # Each real special token would count as one.
    assert client.count_tokens([user("a" + "<|im_end|>" * 10)]) > client.count_tokens([user("a")]) + 40


@pytest.mark.parametrize("words", [9000, 3_000_000])
async def test_a_prompt_past_the_window_is_refused_with_both_sizes(client, words):
    with pytest.raises(ContextWindowError, match=r"has (about )?[\d,]+ tokens.*8,192"):
        await client.complete("word " * words)


async def test_another_models_name_is_refused(client):
    with pytest.raises(ModelError, match="gpt-4o"):
        await client.chat([user("hi")], model="gpt-4o")


async def test_weights_that_fail_to_run_are_an_outage(client, monkeypatch):
    def out_of_memory(*args, **kwargs):
        raise RuntimeError("out of memory")

    monkeypatch.setattr("torch.nn.Embedding.forward", out_of_memory)
    with pytest.raises(ModelUnavailableError, match="out of memory"):
        await client.complete("Hi.")


async def test_running_out_of_memory_is_the_prompts_doing_only_if_it_is_long(client, monkeypatch):
    import torch

    monkeypatch.setattr("torch.nn.Embedding.forward", lambda *args: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(ContextWindowError, match="out of memory"):
        await client.complete("word " * 7000)
    with pytest.raises(ModelUnavailableError):
        await client.complete("Hi.")


async def test_a_cancelled_call_stops_part_way_through_its_prompt(client):
    from torch.nn.modules.module import register_module_forward_pre_hook

    started, cancelled = threading.Event(), threading.Event()

    def pause(*_):
        started.set()
        cancelled.wait()

    words = " ".join(["alpha"] * 8000)
    with register_module_forward_pre_hook(pause):
        call = asyncio.create_task(client.complete(words))
        await asyncio.to_thread(started.wait)
        call.cancel()
        await asyncio.wait([call])
        cancelled.set()
    # A prompt that had been read to its end would leave all of this shorter one cached.
    reply = await client.chat([user(words[: 6 * 600])], max_tokens=1)
    assert call.cancelled() and 0 < reply.cached_input_tokens < 600


async def test_sampling_follows_torchs_seed(client):
    import torch

    replies = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        replies.append(await client.complete("Invent a name.", temperature=1.5, max_tokens=8))
    assert replies[0] == replies[1] != replies[2]


async def test_a_broken_folder_is_one_line(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ModelAccessError, match="Cannot load the local model") as caught:
        await LocalClient(str(tmp_path)).prepare()
    assert "\n" not in str(caught.value)


# What makes the work call `pause`: as transformers is imported, as the model is built, and in a forward pass.
PAUSES = {
    "importing": "sys.addaudithook(lambda event, about: event == 'import' and about[0] == 'transformers' and pause())",
    "loading": "import torch; torch.nn.modules.module.register_module_parameter_registration_hook(pause)",
    "generating": "import torch; torch.nn.modules.module.register_module_forward_pre_hook(pause)",
}


@pytest.mark.parametrize("moment", PAUSES)
def test_ctrl_c_exits_cleanly_and_nothing_is_printed(client, moment):
    """The work waits at that moment until the interrupt has arrived, and then runs on while Python exits."""
    program = f"""
import signal, sys, threading
from rlmenv import LocalClient
from rlmenv.concurrency import run_blocking
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupted = threading.Event()
def pause(*_):
    if not interrupted.is_set():
        print("paused", flush=True)
        interrupted.wait()
client = LocalClient({MODEL!r})
{PAUSES[moment]}
try:
    run_blocking(client.complete("word " * 8000))
except KeyboardInterrupt:
    interrupted.set()
    sys.exit(130)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"paused\n"
        process.send_signal(signal.SIGINT)
        assert (process.communicate(), process.returncode) == ((b"", b""), 130)
