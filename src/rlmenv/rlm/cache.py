"""The cache of sub-calls' replies, as one tree of runs uses it. docs/reference/cache.md gives the rules."""

import contextlib
import heapq
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from rlmenv.concurrency import Limiter, in_thread
from rlmenv.context import digest_all
from rlmenv.llm.base import LLMClient, Reply
from rlmenv.rlm.cache_store import CacheStore
from rlmenv.rlm.identity import identity_of, note_end_of_run
from rlmenv.types import Message

# What is left of the budget differs from run to run, above all in a run that has had hits.
_BUDGET_LEFT = re.compile(r"^(\[Left: \d+ turns),.*\]$", re.MULTILINE)


@dataclass
class Sample:
    """One sub-call in progress, with the replies that it has paid for. They are kept only once it has succeeded.

    Attributes:
        number: Its place among the tree's sub-calls with the same `content`. Each of those has replies of its own.
        fresh: The new replies by key: one for a plain call, and one for each turn of a child.
    """

    content: str
    number: int
    fresh: dict[str, Reply] = field(default_factory=dict)
    is_stored: bool = False


class ReplyCache:
    """One tree's view of the store, for sub-calls to `client`.

    The handler opens a `sample` for each sub-call. The model caller finds it in `open`, and reads or adds replies.
    """

    def __init__(self, store: CacheStore, client: LLMClient) -> None:
        self.open: dict[str, Sample] = {}
        self._store = store
        self._client = client
        self._identity = ""
        self._identifying = Limiter(1)
        self._asked: Counter[str] = Counter()
        self._unused: defaultdict[str, list[int]] = defaultdict(list)

    async def prepare(self) -> None:
        """Identify the model before the tree's first call, which may change what a user's function holds."""
        if not self._identity:
            async with self._identifying:
                self._identity = self._identity or await in_thread(identity_of, self._client)

    def finish(self) -> None:
        """Take note that the tree's root has ended."""
        if self._identity:
            note_end_of_run(self._client, self._identity)

    def skip(self, contents: Iterable[str]) -> None:
        """Count sub-calls that a trace answers, so that an equal one after them does not get the same reply."""
        self._asked.update(contents)

    @contextlib.contextmanager
    def sample(self, id: str, content: str) -> Iterator[Sample]:
        """Open the sub-call `id`, whose `content_key` is `content`. If it fails, a retry takes its number."""
        if self._unused.get(content):
            number = heapq.heappop(self._unused[content])
        else:
            number = self._asked[content]
            self._asked[content] += 1
        self.open[id] = sample = Sample(content, number)
        try:
            yield sample
        finally:
            self.open.pop(id, None)
            if not sample.is_stored:
                heapq.heappush(self._unused[content], number)

    def key(self, sample: Sample, model: str | None, turns: Sequence[Message], stop: Sequence[str]) -> str:
        """Give the key of one reply in `sample`. A child's has its conversation so far, in `turns`."""
        texts = (_BUDGET_LEFT.sub(r"\1", turn["content"]) for turn in turns)
        return digest_all([self._identity, model, sample.content, sample.number, stop, *texts])

    async def get(self, sample: Sample, key: str) -> Reply | None:
        """Give a stored reply, with the tokens that it once took, since those decide when a child's history is cut."""
        if (value := await self._store.get(key)) is None:
            return None
        sample.is_stored = True
        return Reply(*json.loads(value))

    async def keep(self, sample: Sample) -> None:
        """Store the whole replies of a sub-call that has succeeded."""
        whole = {key: reply for key, reply in sample.fresh.items() if reply.text.strip() and not reply.truncated}
        if whole:
            sample.is_stored = True
            await self._store.put({key: _encode(reply) for key, reply in whole.items()})


def _encode(reply: Reply) -> bytes:
    return json.dumps([reply.text, reply.input_tokens, reply.output_tokens], default=int).encode()
