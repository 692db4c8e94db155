"""Seeded fuzzing of what the host reads from a worker."""

import contextlib
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import CellStatus, SandboxOptions
from rlmenv.sandbox.connection import WorkerLostError
from rlmenv.sandbox.guest.protocol import MAX_FRAME_BYTES, FrameError, FrameReader, pack
from rlmenv.sandbox.results import finished_result, rolled_back_result
from tests.sandbox.support import echo, printed

# Gives a cell `send(data)`, which writes raw bytes on its worker's channel.
DEFINE_SEND = """
import gc, os
from rlmenv.sandbox.guest.channel import Channel
def send(data):
    (fd,) = [each.fileno() for each in gc.get_objects() if type(each) is Channel and each.fileno() >= 0]
    os.write(fd, data)
"""

any_text = st.text(st.characters() | st.sampled_from("\ud800\udfff"))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_text, inner, max_size=3),
    max_leaves=5,
)


def framed(body):
    return len(body).to_bytes(4, "big") + body


def read_all(data, chunk_size):
    reader, messages = FrameReader(), []
    for start in range(0, len(data), chunk_size):
        reader.feed(data[start : start + chunk_size])
        messages += iter(reader.take, None)
    return messages


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randrange(3)] = rng.choice([rng.randbytes(rng.randrange(3)), b"[", b'"', b"\\", b"1e999"])
    return bytes(data)


@given(st.lists(values, max_size=3), st.integers(1, 50))
def test_messages_survive_any_split(payloads, chunk_size):
    messages = [{"op": "call", "payload": payload} for payload in payloads]
    assert read_all(b"".join(map(pack, messages)), chunk_size) == messages


def test_damaged_frames_give_a_message_or_a_frame_error():
    rng, read = random.Random(0), 0
    frame = pack({"op": "call", "id": 1, "payload": ["é", {"a": None}, 1.5]})
    for _ in range(20_000):
        data = mutate(frame, rng) if rng.random() < 0.3 else framed(mutate(frame[4:], rng))
        with contextlib.suppress(FrameError):
            read += sum(isinstance(message["op"], str) for message in read_all(data, rng.randint(1, 80)))
    assert 0 < read < 20_000


@pytest.mark.parametrize(
    "data",
    [
        (MAX_FRAME_BYTES + 1).to_bytes(4, "big"),
        framed(b""),
        framed(b"[" * 100_000),
        framed(b'{"op": "a", "id": ' + b"9" * 100_000 + b"}"),
        framed(b'{"op": []}'),
        framed(b"\xff"),
    ],
    ids=["too long", "empty", "deep", "huge number", "no operation", "not text"],
)
def test_bad_frames_are_refused(data):
    with pytest.raises(FrameError):
        read_all(data, len(data))


@given(
    st.fixed_dictionaries(
        {"status": st.sampled_from(["ok", "error", "timeout"]) | values},
        optional=dict.fromkeys(["stdout", "stderr", "exception", "variables"], values),
    )
)
def test_any_result_becomes_clean_text(message):
    results = [rolled_back_result(CellStatus.CRASHED, message, SandboxOptions(), 1, 0)]
    with contextlib.suppress(WorkerLostError):
        results.append(finished_result(message, SandboxOptions(), 1, 0))
    for result in results:
        texts = [result.stdout, result.stderr, result.exception or "", *result.variables, *result.variables.values()]
        assert "".join(texts).encode().decode() == "".join(texts)


async def test_a_cell_that_garbles_its_channel_is_rolled_back(sandbox):
    rng = random.Random(1)
    await printed(sandbox, DEFINE_SEND + "x = 1")
    junk = [pack({"op": op}) for op in ("call", "done", "ready", "idle", "other")]
    junk += [framed(rng.randbytes(20)) for _ in range(10)] + [rng.randbytes(20) for _ in range(10)]
    for data in junk:
        assert (await sandbox.run(f"x = 2; send({data!r}); os._exit(1)", on_call=echo)).rolled_back
    assert await printed(sandbox, "x") == "1"


async def test_a_forged_result_never_desynchronises_later_steps(sandbox):
    forged = pack({"op": "done", "status": "ok", "stdout": "forged"})
    await printed(sandbox, DEFINE_SEND)
    assert await printed(sandbox, f"send({forged!r}); print('real')") == "forged"
    assert (await printed(sandbox, "'next'")).endswith("'next'")
