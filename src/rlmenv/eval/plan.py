"""An evaluation's plan: each task, under each method, so many times, and the settings that identify all that."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlmenv.context import digest, digest_all
from rlmenv.llm.catalog import CatalogPrice
from rlmenv.llm.function import FunctionClient
from rlmenv.llm.quantized import QuantizedClient
from rlmenv.llm.request_options import request_options_of
from rlmenv.options import Amount, Checked, Count, CountOrZero, flatten_options
from rlmenv.rlm.models import Model
from rlmenv.rubrics import REPLRubric, as_rubric
from rlmenv.rubrics.repl import FAILURE_REWARD
from rlmenv.runner.conversation import Setup
from rlmenv.tasks import TaskSet, TaskSpec

_NAME_LENGTH = 60


@dataclass(frozen=True)
class Rules(Checked):
    """The rules by which each episode is played, wherever it runs. With no `rubric`, each task brings its own."""

    methods: tuple[str, ...]
    samples: Count
    seed: CountOrZero
    timeout_s: Amount | None
    truncate_to: Count | None
    retries: CountOrZero
    rubric: Any


@dataclass(frozen=True, slots=True)
class Job:
    """One episode to play."""

    task: TaskSpec
    position: int
    method: str
    sample: int

    @property
    def key(self) -> tuple[int, str, int]:
        """What identifies the episode within its evaluation."""
        return self.position, self.method, self.sample

    @property
    def trace_name(self) -> str:
        """The path of its trace in the folder. The position makes it unique, and the id is only for the reader."""
        return f"traces/{self.method}/{self.position:06d}-{plain_name(self.task.id)}-{self.sample}.jsonl"

    def seed(self, base: int) -> int:
        """Give the REPL's seed, which is the same for each method, on each machine and after a resume."""
        return int.from_bytes(hashlib.sha256(ascii((base, self.task.id, self.sample)).encode()).digest()[:6])


def plain_name(text: str) -> str:
    """Make `text` a harmless part of a file's name."""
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
        """Note that an episode has a result."""
        if (method, sample) in self._offsets and 0 <= position < len(self._tasks):
            self._done[position * len(self._variants) + self._offsets[method, sample]] = True

    def missing(self) -> Iterator[Job]:
        """Yield the episodes that are not done.

        They come task by task, so that those on one context run together and a stopped run has compared every method.
        """
        width = len(self._variants)
        for position in range(len(self._tasks)):
            done = self._done[position * width : (position + 1) * width]
            if not all(done):
                task = self._tasks[position]
                for variant, is_done in zip(self._variants, done, strict=True):
                    if not is_done:
                        yield Job(task, position, *variant)


def describe_settings(tasks: TaskSet, setup: Setup, rules: Rules) -> dict[str, Any]:
    """Give all that decides an evaluation's results, as flat JSON data with no address and no key."""
    options = flatten_options(setup.options)
    settings = {
        "tasks": tasks.name,
        "task_count": len(tasks),
        "task_fingerprint": tasks.fingerprint,
        "task_metadata": digest_all(dict(task.metadata) for task in tasks),
        "methods": rules.methods,
        "samples": rules.samples,
        "seed": rules.seed,
        "timeout_s": rules.timeout_s,
        "truncate_to": rules.truncate_to,
        "rubric": None if rules.rubric is None else _describe_rubric(rules.rubric),
        "failure_reward": FAILURE_REWARD if rules.rubric is None else _failure_reward(rules.rubric),
        **_describe_model(setup.model, ""),
        **_describe_model(setup.sub_model, "sub_"),
        **options,
        "tools": [tool.description for tool in options["tools"]],
    }
    cleaned: dict[str, Any] = setup.credentials().clean(json.loads(json.dumps(settings, default=str)))
    return cleaned


def _describe_model(model: Model, prefix: str) -> dict[str, Any]:
    client = model.client
    # The catalog's prices change with its releases, and some with the hour. That must not stop a resume.
    price = None if isinstance(model.price, CatalogPrice) else model.price
    facts = {
        "model": "quantized:" * isinstance(client, QuantizedClient) + (model.name or client.model or _name_of(client)),
        "max_tokens": client.max_tokens,
        "temperature": getattr(client, "temperature", None),
        "model_prompt": getattr(client, "system_prompt", None),
        "context_window": model.window,
        "price": price and (price.input, price.output),
        **request_options_of(client).recorded(),
    }
    return {prefix + name: value for name, value in facts.items()}


def _describe_rubric(given: Any) -> str:
    rubric = as_rubric(given)
    parts = [(name, type(part).__name__) for name, part in rubric.named_rubrics()]
    return f"{_name_of(given)} {digest([parts, rubric.state_dict()])[:8]}"


def _failure_reward(given: Any) -> float:
    """What the rubric says that an episode with no answer earns, if it says."""
    rubric = as_rubric(given)
    stated = [part.failure_reward for part in (rubric, *rubric.rubrics()) if isinstance(part, REPLRubric)]
    return min(stated, default=FAILURE_REWARD)


def _name_of(value: Any) -> str:
    value = value.callback.function if isinstance(value, FunctionClient) else value
    return str(getattr(value, "__qualname__", type(value).__qualname__))
