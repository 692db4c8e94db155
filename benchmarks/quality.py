"""Count the questions that a model answers rightly: `python -m benchmarks.quality DATA --system rlmenv rlms dspy`.

DATA holds the public files that docs/benchmarks.md names. Replies are kept with their times, so a second run pays
only for prompts that have changed. The exit status is 1 if rlmenv misses a target.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import hashlib
import json
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.quality_peers import ask_dspy, ask_peer, ask_rlms
from benchmarks.quality_questions import SUBCALLS, Question, questions
from rlmenv import LLMClient, LocalRLMRunner, ModelError, Reply, load_model
from rlmenv.cli.models import EMBEDDED_MODEL_TURNS
from rlmenv.concurrency import Limiter
from rlmenv.llm.embedded import embedded_model
from rlmenv.text import one_line
from rlmenv.types import Message

LEAST_SHARE = 0.7
MOST_MEDIAN_S = 60
SHARED_WITH_PEERS = 20
PEERS = {"rlms": ask_rlms, "dspy": ask_dspy}


class Metered(LLMClient):
    """A model whose replies are kept in a folder. It counts what one question uses, and ends one that is out of time.

    A kept reply counts for the seconds that it first took.
    """

    def __init__(self, client: LLMClient, folder: Path) -> None:
        super().__init__()
        asyncio.run(client.prepare())
        self._client, self._folder = client, folder
        for name in ("model", "max_tokens", "context_window", "price", "small", "briefing"):
            setattr(self, name, getattr(client, name))
        self._one_at_a_time = Limiter(1)
        self.begin(0)

    def begin(self, limit_s: float) -> None:
        self.replies: list[Reply] = []
        self.limit_s, self._started = limit_s, time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def count_tokens(self, messages: Sequence[Message]) -> int:
        return self._client.count_tokens(messages)

    async def chat(self, messages: Sequence[Message], *, stop: Sequence[str] = (), **_: Any) -> Reply:
        async with self._one_at_a_time:
            if not self.limit_s:  # A warm-up, after which the model's cache holds the system's standing prompt.
                await self._client.chat(messages, max_tokens=1)
            self._check_time()
            request = json.dumps([repr(self._client), self.max_tokens, list(messages), stop])
            file = self._folder / f"{hashlib.sha256(request.encode()).hexdigest()[:24]}.json"
            if file.exists():
                kept = json.loads(file.read_text())
                self._started -= kept["seconds"]
                self._check_time()
            else:
                before, reply = self.seconds, await self._reply_in_time(messages, stop)
                kept = {"seconds": self.seconds - before, "reply": dataclasses.asdict(reply), "last": messages[-1]}
                file.write_text(json.dumps(kept))
            self.replies.append(Reply(**kept["reply"]))
            return self.replies[-1]

    def _check_time(self) -> None:
        if self.seconds > self.limit_s:
            raise ModelError("Out of time.")

    async def _reply_in_time(self, messages: Sequence[Message], stop: Sequence[str]) -> Reply:
        try:
            return await asyncio.wait_for(self._client.chat(messages, stop=stop), self.limit_s - self.seconds)
        except TimeoutError:
            # A local model takes seconds to drop a call, and the next question must not pay for them.
            await self._client.chat([{"role": "user", "content": "Hello."}], max_tokens=1)
            raise ModelError("Out of time.") from None


@dataclasses.dataclass(frozen=True)
class Mark:
    kind: str
    is_right: bool
    is_late: bool
    has_raised: bool
    tokens: int
    seconds: float


def ask_rlmenv(model: LLMClient, question: Question, turns: int, *, verbose: bool = False) -> str | None:
    runner = LocalRLMRunner(model, max_iterations=turns, verbose=verbose)
    return runner.run(question.context, question.text, context_name=question.name).final_answer


def play(system: str, model: Metered, question: Question, options: argparse.Namespace) -> Mark:
    model.begin(options.seconds * (3 if question.kind == SUBCALLS else 1))
    try:
        if system in PEERS:
            answer: str | None = ask_peer(PEERS[system], model, question, EMBEDDED_MODEL_TURNS, model.limit_s)
        else:
            answer = ask_rlmenv(model, question, EMBEDDED_MODEL_TURNS, verbose=options.verbose)
        shown, has_raised = repr(answer), False
    except Exception as error:
        answer, shown, has_raised = None, f"{type(error).__name__}: {error}", True
    tokens = sum(reply.input_tokens + reply.output_tokens for reply in model.replies)
    is_late = answer is None and model.seconds > model.limit_s
    seconds = min(model.seconds, model.limit_s)
    mark = Mark(question.kind, question.is_right(answer), is_late, has_raised and not is_late, tokens, seconds)
    verdict = "right" if mark.is_right else "late " if is_late else "wrong"
    print(
        f"{verdict} {mark.seconds:4.0f} s {len(model.replies):3} calls {tokens:6} tokens  {question.text[-110:]}",
        end="  ",
    )
    print(f"{one_line(shown, 150)}" + ("" if mark.is_right else f", not {question.expected!r}"), flush=True)
    return mark


def summary(title: str, marks: list[Mark]) -> str:
    right, late, raised = (sum(getattr(mark, name) for mark in marks) for name in ("is_right", "is_late", "has_raised"))
    tokens, seconds = (statistics.median(getattr(mark, name) for mark in marks) for name in ("tokens", "seconds"))
    counts = f"{right:2} of {len(marks):2} right, {late} late, {raised} raised"
    return f"{title:24} {counts}; medians {tokens:6,.0f} tokens, {seconds:3.0f} s"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=embedded_model().spec)
    parser.add_argument("--base-url")
    parser.add_argument("--system", nargs="+", choices=["rlmenv", *PEERS], default=["rlmenv"])
    parser.add_argument("--half", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--only", nargs="+", type=int, help="Ask only the questions with these numbers, from 0.")
    parser.add_argument("--shared", action="store_true", help="Ask only the questions that the peers get.")
    parser.add_argument(
        "--seconds", type=float, default=120, help="The time for a question; thrice that for sub-calls."
    )
    parser.add_argument("--replies", type=Path, default=Path(".cache", "replies"), help="Where replies are kept.")
    parser.add_argument("--verbose", action="store_true")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    asked = dict(enumerate(questions(options.data, options.half == "held-out")))
    plain = [number for number, question in asked.items() if question.kind != SUBCALLS]
    shared = [plain[place * len(plain) // SHARED_WITH_PEERS] for place in range(SHARED_WITH_PEERS)]
    options.replies.mkdir(parents=True, exist_ok=True)
    model = Metered(load_model(options.model, base_url=options.base_url), options.replies.resolve())

    marks: dict[str, dict[int, Mark]] = {}
    for system in options.system:
        marks[system] = {}
        if system in PEERS:  # Their standing prompts are long, and must not use up the first question's time.
            model.begin(0)
            with contextlib.suppress(Exception):
                ask_peer(PEERS[system], model, asked[0], 1)
        for number in options.only or (asked if system == "rlmenv" and not options.shared else shared):
            print(f"{system} {number:2} ", end="\n" if options.verbose else "", flush=True)
            marks[system][number] = play(system, model, asked[number], options)

    ours = marks.get("rlmenv", {})
    for kind in dict.fromkeys(mark.kind for mark in ours.values()):
        print(summary(kind, [mark for mark in ours.values() if mark.kind == kind]))
    right = {}
    for system, its in marks.items():
        if common := [its[number] for number in shared if number in its]:
            right[system] = sum(mark.is_right for mark in common)
            print(summary(f"{system}, shared", common))
    if not (counted := [ours[number] for number in plain if number in ours]):
        return 0
    print(summary("rlmenv, no sub-calls", counted))
    targets = {
        f"At least {LEAST_SHARE:.0%} right": statistics.mean(mark.is_right for mark in counted) >= LEAST_SHARE,
        f"A median under {MOST_MEDIAN_S} s": statistics.median(mark.seconds for mark in counted) < MOST_MEDIAN_S,
        **{f"Ahead of {peer}": right["rlmenv"] > right[peer] for peer in right if peer != "rlmenv"},
    }
    for target, is_met in targets.items():
        print(f"{target}: {'met' if is_met else 'MISSED'}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
