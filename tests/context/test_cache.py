"""The cache loads a context once, and holds one copy of it."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from rlmenv import context_sha256, run_blocking
from rlmenv.context import ContextCache, LoadedContext


class Loader:
    """It makes a new text for each load, and records the loads."""

    def __init__(self):
        self.loads = ""

    def of(self, letter, size=1000):
        return partial(self._load, letter, size)

    async def _load(self, letter, size):
        self.loads += letter
        await asyncio.sleep(0)
        return letter * size


async def test_callers_that_come_together_share_one_load():
    cache, loader = ContextCache(), Loader()
    copies = await asyncio.gather(*(cache.load("a", loader.of("a")) for _ in range(5)))
    assert loader.loads == "a" and len({id(copy) for copy in copies}) == 1


async def test_a_context_in_use_stays_however_large_it_is():
    cache, loader = ContextCache(capacity=10), Loader()
    async with cache.holding("a", loader.of("a")) as held:
        await cache.load("b", loader.of("b"))
        assert await cache.load("a", loader.of("a")) is held is cache.get("a")
    assert loader.loads == "ab"


@pytest.mark.parametrize("bound", [{"capacity": 2500}, {"max_entries": 2}])
async def test_the_least_recently_used_context_is_evicted(bound):
    cache, loader = ContextCache(**bound), Loader()
    for letter in "abacab":
        await cache.load(letter, loader.of(letter))
    assert loader.loads == "abcb" and 2000 <= cache.size <= 2500


async def test_a_context_past_the_capacity_is_kept_alone_until_the_next():
    cache = ContextCache(capacity=2500)
    await cache.add("small", "s")
    large = await cache.add("large", ["x" * 2000, {"key": "y" * 2000}])
    assert (cache.get("small"), cache.get("large")) == (None, large) and cache.size > 4000
    await cache.add("small", "s")
    assert (cache.get("small"), cache.get("large")) == ("s", None)


async def test_adding_a_known_context_gives_the_first_copy():
    cache, first = ContextCache(), ["a"]
    assert await cache.add("key", first) is first
    assert await cache.add("key", ["a"]) is first


async def test_a_load_that_fails_or_is_cancelled_leaves_the_next_caller_to_load():
    cache, loader = ContextCache(), Loader()

    async def fail():
        raise OSError("gone")

    loads = (asyncio.Event().wait, fail, loader.of("a", 2))
    stuck, failing, waiting = (asyncio.create_task(cache.load("a", load)) for load in loads)
    await asyncio.sleep(0)
    stuck.cancel()
    with pytest.raises(OSError, match="gone"):
        await failing
    assert await waiting == "aa"


def test_threads_with_their_own_loops_share_one_load():
    cache, loader = ContextCache(), Loader()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda run: run(cache.load("a", loader.of("a"))), [asyncio.run, run_blocking] * 4))
    assert loader.loads == "a"


async def test_a_loaded_context_carries_its_length_and_hash_and_counts_at_its_size():
    cache, value = ContextCache(), {"key": "x" * 5000}
    loaded = await cache.add("key", LoadedContext.of(value))
    assert (loaded.value, loaded.length, loaded.sha256) == (value, 5000, context_sha256(value)) and cache.size > 5000


async def test_a_cleared_or_copied_cache_is_empty():
    cache = ContextCache(capacity=123)
    await cache.add("key", "text")
    copy = pickle.loads(pickle.dumps(cache))
    cache.clear()
    assert (cache.get("key"), cache.size, copy.get("key"), copy.capacity) == (None, 0, None, 123)
