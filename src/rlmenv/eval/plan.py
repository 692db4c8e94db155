"""What an evaluation has to do: each task, under each method, so many times."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlmenv.checks import require_amount, require_count
from rlmenv.tasks import TaskSet, TaskSpec

_NAME_LENGTH = 60


@dataclass(frozen=True)
class Rules:
    """How each episode is played, wherever it runs. With no `rubric`, each task brings its own."""

    methods: tuple[str, ...]
    samples: int
    seed: int
    timeout_s: float | None
    truncate_to: int | None
    retries: int
    rubric: Any

    def __post_init__(self) -> None:
        require_count("samples", self.samples)
        require_count("seed", self.seed, minimum=0)
        require_amount("timeout_s", self.timeout_s, optional=True)
        require_count("truncate_to", self.truncate_to, optional=True)
        require_count("retries", self.retries, minimum=0)


@dataclass(frozen=True, slots=True)
class Job:
    """One episode to play."""

    task: TaskSpec
    position: int
    method: str
    sample: int

    @property
    def key(self) -> tuple[int, str, int]:
        return self.position, self.method, self.sample

    @property
    def trace_name(self) -> str:
        """The position makes it unique. The id is only for the reader, so all but its plain characters go."""
        return f"traces/{self.method}/{self.position:06d}-{plain_name(self.task.id)}-{self.sample}.jsonl"

    def seed(self, base: int) -> int:
        """The same for each method, on each machine and after a resume."""
        return int.from_bytes(hashlib.sha256(ascii((base, self.task.id, self.sample)).encode()).digest()[:6])


def plain_name(text: str) -> str:
    """`text` as a harmless part of a file's name."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:_NAME_LENGTH]


class Plan:
    """The episodes, and which of them are done. It takes a byte for each."""

    def __init__(self, tasks: TaskSet, rules: Rules) -> None:
        self._tasks = tasks
        self._variants = [(method, sample) for method in rules.methods for sample in range(rules.samples)]
        self._offsets = {variant: offset for offset, variant in enumerate(self._variants)}
        self._done = bytearray(len(tasks) * len(self._variants))

    def __len__(self) -> int:
        return len(self._done)

    def mark_done(self, position: int, method: str, sample: int) -> None:
        if (method, sample) in self._offsets and 0 <= position < len(self._tasks):
            self._done[position * len(self._variants) + self._offsets[method, sample]] = True

    def missing(self) -> Iterator[Job]:
        """Task by task, so that episodes on one context run together and a stopped run has compared every method."""
        width = len(self._variants)
        for position in range(len(self._tasks)):
            done = self._done[position * width : (position + 1) * width]
            if not all(done):
                task = self._tasks[position]
                for variant, is_done in zip(self._variants, done, strict=True):
                    if not is_done:
                        yield Job(task, position, *variant)
