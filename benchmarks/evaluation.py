"""Three-turn episodes against a loopback model of 200 ms, 128 at a time: `python -m benchmarks.evaluation`.

It times 1,000 of them beside `rlms`, each in a fresh process. With `--memory`, it compares our peak memory for 1,000
and for 10,000 tasks; add `--systems plain` to leave out the sandboxes.
Every task has its own context, and every answer is checked.

It exits with 1 if one of our answers is wrong, if we take more than three times the ideal, if we are not twice as fast
as `rlms`, or if the host's memory grows by more than a quarter.
"""

import argparse
import functools
import gc
import json
import math
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection

import psutil

from benchmarks.footprint import memory_of
from tests.support.model_server import ModelServer, Request

DELAY_S, WIDTH, LINES = 0.2, 128, 1000
MOST_TIMES_IDEAL, LEAST_SPEEDUP, MOST_GROWTH = 3.0, 2.0, 1.25
QUESTION = "What is the sum of the numbers?"
CELLS = (
    "print(len(context), context[:40])",
    "total = sum(map(int, context.split()))\nprint(total)",
    "answer['content'] = str(total)\nanswer['ready'] = True",  # The one ending that both systems have.
)


@dataclass(frozen=True)
class Numbers:
    key: str

    def load(self) -> str:
        return "\n".join(str(100_000_000 + int(self.key) + line) for line in range(LINES))

    def total(self) -> str:
        return str(LINES * (100_000_000 + int(self.key)) + LINES * (LINES - 1) // 2)


def serve(pipe: Connection) -> None:
    def reply(request: Request) -> str:
        server.requests.clear()
        if len(request.messages) == 1:  # The method `plain`, whose prompt starts with the context.
            return str(sum(map(int, request.prompt.partition("\n\n")[0].split())))
        turn = sum(message["role"] == "assistant" and "```repl" in message["content"] for message in request.messages)
        return f"```repl\n{CELLS[min(turn, len(CELLS) - 1)]}\n```"

    with ModelServer(reply, delay_s=DELAY_S) as server:
        gc.freeze()  # The stand-in's own pauses are not the client's.
        pipe.send(server.base_url)
        pipe.recv()


def ours(base_url: str, count: int, method: str = "rlm") -> tuple[int, float]:
    """With confinement, rollback, traces, stored results and the report."""
    import openai  # noqa: F401  As for the peer, imports are not timed.

    from rlmenv.eval import evaluate
    from rlmenv.tasks import TaskSet, TaskSpec

    class Tasks(TaskSet):
        """Made on demand, as a family's are."""

        name = "sums"

        def __len__(self) -> int:
            return count

        def _at(self, position: int) -> TaskSpec:
            return TaskSpec(str(position), QUESTION, Numbers(str(position)).total(), Numbers(str(position)))

        def _position_of(self, task_id: str) -> int:
            return int(task_id)

    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        summary = evaluate(
            Tasks(), "any", base_url=base_url, out=out, methods=method, concurrency=WIDTH, isolation="strict"
        )
        assert summary.usage.calls == count * (1 if method == "plain" else len(CELLS))
        return round((summary.mean_reward or 0) * summary.scored), time.perf_counter() - started


def peer(base_url: str, count: int) -> tuple[int, float]:
    """Its default environment, which runs code unconfined in this process, on a pool of threads."""
    from rlm import RLM

    def episode(position: int) -> bool:
        numbers = Numbers(str(position))
        try:
            rlm = RLM(backend="openai", backend_kwargs={"model_name": "any", "base_url": base_url, "api_key": "none"})
            return rlm.completion(numbers.load(), root_prompt=QUESTION).response == numbers.total()
        except Exception:
            return False

    started = time.perf_counter()
    with ThreadPoolExecutor(WIDTH) as pool:
        return sum(pool.map(episode, range(count))), time.perf_counter() - started


SYSTEMS = {"rlmenv": ours, "rlms": peer, "plain": functools.partial(ours, method="plain")}


def measure(system: str, base_url: str, count: int, *, watch_memory: bool = False) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.evaluation", "--run", system, base_url, "--episodes", str(count)]
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as process:
        peak = 0
        while watch_memory and process.poll() is None:
            peak = max(peak, memory_of(psutil.Process(process.pid)))
            time.sleep(3)
        process.wait()
        output.seek(0)
        return json.loads(output.read().splitlines()[-1]) | {"tree_mb": peak / 1e6}


def run_one(system: str, base_url: str, count: int) -> None:
    correct, seconds = SYSTEMS[system](base_url, count)
    host_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    figures = {"correct": correct, "seconds": seconds, "host_mb": host_mb, "host_cpu_s": time.process_time()}
    print(f"\n{json.dumps(figures)}", file=sys.__stdout__)  # The peer's threads leave `sys.stdout` replaced.


def compare_times(base_url: str, count: int, systems: list[str]) -> bool:
    ideal, results = math.ceil(count / WIDTH) * len(CELLS) * DELAY_S, {}
    for system in systems:
        found = results[system] = measure(system, base_url, count)
        print(
            f"{system:<7} {found['correct']:,} of {count:,} correct in {found['seconds']:.1f} s, "
            f"{found['seconds'] / ideal:.1f}x the ideal {ideal:.1f} s; host CPU {found['host_cpu_s']:.1f} s",
            flush=True,
        )
    met = verdict("Every answer is right", all(results[name]["correct"] == count for name in results.keys() - {"rlms"}))
    if "rlmenv" in results:
        ratio = results["rlmenv"]["seconds"] / ideal
        met &= verdict(f"{ratio:.2f}x the ideal, against at most {MOST_TIMES_IDEAL:g}x", ratio <= MOST_TIMES_IDEAL)
    if {"rlmenv", "rlms"} <= results.keys():
        speedup = results["rlms"]["seconds"] / results["rlmenv"]["seconds"]
        met &= verdict(f"{speedup:.1f}x as fast as rlms, against at least {LEAST_SPEEDUP:g}x", speedup >= LEAST_SPEEDUP)
    return met


def verdict(target: str, met: bool) -> bool:
    print(f"{target}: {'met' if met else 'MISSED'}")
    return met


def compare_memory(base_url: str, count: int, system: str) -> bool:
    peaks, all_right = [], True
    for tasks in (count, 10 * count):
        found = measure(system, base_url, tasks, watch_memory=True)
        peaks.append(found["host_mb"])
        all_right &= found["correct"] == tasks
        print(
            f"{found['correct']:,} of {tasks:,} correct in {found['seconds']:.0f} s; "
            f"peak {found['host_mb']:.0f} MB in the host, {found['tree_mb']:.0f} MB with its sandboxes",
            flush=True,
        )
    growth = peaks[1] / peaks[0]
    is_flat = verdict(f"The host takes {growth:.2f}x the memory, against at most {MOST_GROWTH}x", growth <= MOST_GROWTH)
    return verdict("Every answer is right", all_right) and is_flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=["rlmenv", "rlms"])
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        run_one(*arguments.run, arguments.episodes)
        return 0
    here, there = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(there,), daemon=True).start()
    if arguments.memory:
        met = compare_memory(here.recv(), arguments.episodes, arguments.systems[0])
    else:
        met = compare_times(here.recv(), arguments.episodes, arguments.systems)
    here.send("stop")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
