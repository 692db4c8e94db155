import collections
import enum
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import InputError
from rlmenv.context import value_pieces
from rlmenv.sandbox import holders
from rlmenv.sandbox.guest.protocol import join_parts
from tests.sandbox.support import echo, eventually, is_running, printed

LARGE = holders.MIN_SHARED_SIZE

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=10,
)


class Colour(enum.StrEnum):
    RED = "red"


async def holder_of(sandbox):
    return int(await printed(sandbox, "import os; os.getppid()"))


@given(json_values)
def test_values_survive_their_encoding(value):
    assert repr(join_parts(memoryview(b"".join(value_pieces(value))))) == repr(value)


@pytest.mark.parametrize(
    "context",
    [
        "",
        "a\ud800\0\r\n😀",
        "\ud83d\ude00é" * LARGE * 4,
        None,
        0,
        [],
        [{"n": number, "text": "x" * 50} for number in range(5000)],
        {str(number): [number] for number in range(30_000)},
    ],
    ids=lambda context: ascii(context)[:20],
)
async def test_the_context_arrives_unchanged(open_sandbox, context):
    async def check(received):
        return received == context

    assert await printed(await open_sandbox(context), "host(context)", on_call=check) == "True"


async def test_subclasses_become_plain_values(open_sandbox):
    sandbox = await open_sandbox(collections.OrderedDict(a=collections.Counter("x"), b=(Colour.RED,)))
    assert await printed(sandbox, "context") == "{'a': {'x': 1}, 'b': ('red',)}"
    assert await printed(await open_sandbox(Colour.RED), "context") == "'red'"


async def test_no_context_leaves_the_name_undefined(sandbox):
    assert "context" not in (await sandbox.run("")).variables


@pytest.mark.parametrize(("context", "named"), [(b"x", "bytes"), ([{"a": {1}}], "set"), ({"a": object()}, "object")])
async def test_other_types_are_named(open_sandbox, context, named):
    with pytest.raises(InputError, match=f"type {named}"):
        await open_sandbox(context)


async def test_a_cycle_is_refused(open_sandbox):
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(InputError, match="contains itself"):
        await open_sandbox(cycle)


@pytest.mark.parametrize("context", ["x" * 2**21, ["x" * 2**19] * 2], ids=["text", "value"])
async def test_a_context_past_the_limit_is_refused(open_sandbox, monkeypatch, context):
    monkeypatch.setattr("rlmenv.memory.total_memory", lambda: 2**22)
    with pytest.raises(InputError, match=r"larger than (2,097,152|1,048,576) bytes"):
        await open_sandbox(context)


@pytest.mark.parametrize("make", [lambda end: "x" * LARGE + end, lambda end: ["x" * LARGE, end]], ids=["text", "value"])
async def test_equal_contexts_share_a_holder(open_sandbox, make):
    first, equal, other = [await open_sandbox(make(end)) for end in "aab"]
    assert await holder_of(first) == await holder_of(equal) != await holder_of(other)


async def test_changes_to_a_value_reach_no_other_episode(open_sandbox):
    context = ["x" * LARGE]
    await printed(await open_sandbox(context), "context.append('from a cell')")
    assert await printed(await open_sandbox(context), "context[1:]") == "[]"
    context.append("from the host")
    assert await printed(await open_sandbox(context), "context[1:]") == "['from the host']"


async def test_the_least_recently_used_holder_is_evicted_and_its_episodes_go_on(open_sandbox, monkeypatch):
    monkeypatch.setattr(holders, "MAX_HELD_BYTES", int(2.5 * LARGE))
    holders.release_contexts()
    a, b, c = (letter * LARGE for letter in "abc")
    on_a, on_b = await open_sandbox(a), await open_sandbox(b)
    holder_a, holder_b = await holder_of(on_a), await holder_of(on_b)
    await open_sandbox(a)
    await open_sandbox(c)
    await eventually(lambda: not is_running(holder_b))
    assert is_running(holder_a)
    await on_b.run("os._exit(1)")
    assert await printed(on_b, "host(context[0])", on_call=echo) == "'b'"


async def test_a_dead_holder_is_replaced(open_sandbox):
    context = "d" * LARGE
    os.kill(await holder_of(await open_sandbox(context)), signal.SIGKILL)
    assert await printed(await open_sandbox(context), "len(context)") == str(LARGE)


@pytest.mark.slow
async def test_a_gigabyte_works_under_a_small_memory_limit(open_sandbox):
    sandbox = await open_sandbox("0123456789" * 10**8, memory_limit_mb=64)
    assert (await sandbox.run("copy = context[1:]")).rolled_back
    with await sandbox.fork() as branch:
        assert await printed(branch, "len(context), context.count('90')") == "(1000000000, 99999999)"
    holders.release_contexts()
