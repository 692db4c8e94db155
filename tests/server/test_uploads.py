"""Large contexts."""

import asyncio
import hashlib
import math
import tracemalloc

import pytest

from rlmenv import InputError, REPLEnv
from rlmenv.context import ContextCache
from rlmenv.server import uploads
from tests.server.support import ask, metric, say, socket_to


def offer(data, kind="text"):
    return {"kind": kind, "sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}


def test_50_mb_fits_in_a_plain_reset_and_state_leaves_it_out(repl_url):
    with socket_to(repl_url) as socket:
        assert ask(socket, "reset", context="x" * 50_000_000)["observation"]["context_length"] == 50_000_000
        state = ask(socket, "state")
        assert (state["context"], state["context_omitted"]) == (None, True)


async def test_a_group_uploads_its_context_once(serve):
    url, text = serve(), "é\ud800\U0001f600" * 500_000
    group = [REPLEnv(url) for _ in range(4)]
    for _ in range(2):
        await asyncio.gather(*(env.reset(text[:1] + text[1:], expected_answer="True") for env in group))
    assert (await group[-1].execute("FINAL(context == 'é\\ud800\\U0001f600' * 500_000)")).reward == 1.0
    assert metric(url, "uploaded_bytes_total") == 9 * 500_000
    await asyncio.gather(*(env.close() for env in group))


@pytest.mark.parametrize("padding", [0, 200_000])
def test_a_context_keeps_what_json_would_lose(repl_url, padding):
    context = {1: (2, [math.inf]), (3, 4): {"\0tuple": [5]}, "pad": "x" * padding}
    with REPLEnv(repl_url).sync() as env:
        env.reset(context)
        assert env.execute("print(context | {'pad': ''})").observation.result.stdout == f"{context | {'pad': ''}}\n"
        assert (env.state().context, env.state().context_omitted) == ((None, True) if padding else (context, False))
        with pytest.raises(InputError, match="type object"):
            env.reset([context, object()])


def test_the_cache_is_bounded_and_an_evicted_context_is_sent_again(serve):
    url = serve(context_cache_mb=1)
    with REPLEnv(url).sync() as env:
        for letter in "abca":
            assert env.reset(letter * 400_000).observation.context_preview[0] == letter
            assert metric(url, "context_cache_bytes") <= 2**20
        assert metric(url, "uploaded_bytes_total") == 4 * 400_000
        with pytest.raises(InputError, match="--context-cache-mb"):
            env.reset("x" * 2_000_000)


def test_many_pieces_are_put_together_in_order(repl_url):
    text = "".join(f"{number}," for number in range(150)) + "é\U0001f600"
    wanted = offer(text.encode())
    with socket_to(repl_url) as socket:
        ask(socket, "upload", **wanted)
        for byte in text.encode():
            say(socket, bytes([byte]))
        ask(socket, "reset", context_ref=f"text:{wanted['sha256']}")
        assert ask(socket, "state")["context"] == text


def test_an_upload_is_put_together_without_a_second_copy():
    """It is a whole copy, made in one go, that would hold up every other request."""
    tracemalloc.start()
    try:
        size = len(uploads.join_in_place([f"{number:50000}" for number in range(400)]))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 20_000_000 and peak < 1.5 * size


def test_a_false_upload_is_refused_and_poisons_nothing(repl_url):
    real = offer(b"real")
    with socket_to(repl_url) as socket:
        for piece, problem in ((b"fake", "match its hash"), (b"too long", "longer"), (b"\xff\xff\xff\xff", "utf-8")):
            assert ask(socket, "upload", **real) == {"missing": 4}
            assert problem in say(socket, piece)["data"]["message"]
        assert "does not hold" in ask(socket, "reset", context_ref=f"text:{real['sha256']}")["message"]
        assert "past the limit" in ask(socket, "upload", **real | {"size": 2**30 + 1})["message"]


def test_an_upload_that_stalls_or_is_cut_off_is_taken_over(repl_url, monkeypatch):
    wanted = offer(b"wanted")
    with socket_to(repl_url) as third:
        with socket_to(repl_url) as first, socket_to(repl_url) as second:
            monkeypatch.setattr(uploads, "STALL_TIMEOUT_S", 0)
            assert ask(first, "upload", **wanted) == {"missing": 6}
            monkeypatch.undo()
            assert ask(second, "upload", **wanted) == {"missing": 6}
            assert "Offer the context again" in say(first, b"wanted")["data"]["message"]
        assert (ask(third, "upload", **wanted), say(third, b"wanted")["data"]) == ({"missing": 6}, {"missing": 0})
        assert ask(third, "reset", context_ref=f"text:{wanted['sha256']}")["observation"]["context_preview"] == "wanted"


def test_an_upload_that_is_given_up_does_not_keep_others_waiting(repl_url):
    wanted = offer(b"given up")
    with socket_to(repl_url) as first, socket_to(repl_url) as second:
        assert ask(first, "upload", **wanted) == {"missing": 8}
        ask(first, "hello")
        assert say(first, b'{"type": "hello"}')["type"] == "hello"
        assert ask(second, "upload", **wanted) == {"missing": 8}


async def test_an_upload_that_is_dropped_during_its_last_piece_is_not_kept_cut_short(monkeypatch):
    registry, wanted = uploads.UploadRegistry(ContextCache(100)), uploads.Offer(**offer(b"wanted"))
    slow, other = uploads.SessionUploads(registry), uploads.SessionUploads(registry)
    monkeypatch.setattr(uploads, "STALL_TIMEOUT_S", 0)
    await slow.offer(wanted)
    await slow.add(b"wan")

    async def overtaken(work, *arguments):
        assert await other.offer(wanted) == 6
        return work(*arguments)

    monkeypatch.setattr(uploads, "in_thread", overtaken)
    with pytest.raises(InputError, match="Offer the context again"):
        await slow.add(b"ted")
    assert registry.cache.get(wanted.reference) is None


def test_sessions_that_send_the_same_text_whole_share_the_copy_that_an_upload_finds(serve):
    url, text = serve(), "x" * 200_000
    with socket_to(url) as first, socket_to(url) as second:
        for socket in (first, second):
            ask(socket, "reset", context=text)
        assert ask(first, "upload", **offer(text.encode())) == {"missing": 0}
        assert 200_000 < metric(url, "context_cache_bytes") < 400_000
