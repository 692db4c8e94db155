import tracemalloc

import pytest

from rlmenv import InputError, LocalREPLEnv, LocalRLMRunner, Prompter, context_sha256
from rlmenv.context import WIRE_JSON, ContextCache, require_size


def doubled(levels):
    value = ["x"]
    for _ in range(levels):
        value = [value, value]
    return value


def reset(context):
    with LocalREPLEnv() as env:
        env.reset(context=context, task_prompt="Count.")


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr("rlmenv.memory.total_memory", lambda: 16 * 2**30)


@pytest.mark.parametrize(
    "make",
    [lambda: doubled(40), lambda: ["x" * 10**6] * 3000, lambda: {"a": (dict.fromkeys(range(1000), b"x" * 10**6),) * 3}],
    ids=["doubled", "texts", "bytes"],
)
@pytest.mark.parametrize(
    "take",
    [
        reset,
        lambda context: LocalRLMRunner(lambda messages: "FINAL(1)").run(context, "Count."),
        lambda context: Prompter(context, "Count."),
        context_sha256,
        WIRE_JSON.tag,
    ],
    ids=["environment", "runner", "prompter", "hash", "client"],
)
def test_a_value_past_the_limit_is_refused_with_no_copy(take, make):
    context = make()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="larger than 2,147,483,648 bytes"):
            take(context)
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()


async def test_a_cache_refuses_it_too():
    with pytest.raises(InputError, match="repeated part"):
        await ContextCache().add("key", doubled(40))


def test_a_repeated_part_counts_each_time():
    part = ["x" * 2**20] * 1000
    require_size([part, part])
    with pytest.raises(InputError):
        require_size([part, part, part])
