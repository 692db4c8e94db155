"""This benchmark runs the sandbox beside other executors of model-written Python.

    python benchmarks/sandbox.py [WORK...] [--only EXECUTOR...]

Each executor does each piece of work in a fresh process that may write bytecode, after one warm-up. Every output
is checked. Figures are medians over all rounds, and executors take turns within a round. It exits with 1 if a target
is missed or an output is wrong.
"""

import argparse
import json
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version

from sandbox_peers import EXECUTORS

WORD_COUNT = """
counts = {}
for word in context.split():
    word = word.strip('.,;').lower()
    counts[word] = counts.get(word, 0) + 1
print(len(counts))
"""
LIVE_EPISODES = 64
PEERS = ["kernel", "LocalREPL", "smolagents", "Monty"]


def prose(characters):
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(20_000)]
    page = " ".join(rng.choices(words, k=250_000))[:1_200_000]
    return (page * (characters // len(page) + 1))[:characters]


def timings(action, *, most, pause=0.0, tidy=lambda _: None):
    """Return milliseconds for each of `most` calls after a warm-up, or for as few as three if they are slow."""
    tidy(action())
    samples, deadline = [], time.monotonic() + 1.5
    while len(samples) < most and (len(samples) < 3 or time.monotonic() < deadline):
        time.sleep(pause)
        began = time.perf_counter()
        outcome = action()
        samples.append((time.perf_counter() - began) * 1000)
        tidy(outcome)
    return samples


def check(session, code, expected):
    if (printed := session.run(code).strip()) != str(expected):
        raise AssertionError(f"{code!r} printed {printed!r}, not {expected!r}")


def episodes(executor, context):
    def episode():
        session = executor(context)
        check(session, "print(len(context))", len(context))
        session.close()

    return timings(episode, most=200)


def steps(executor, context, code, expected, **options):
    session = executor(context)
    try:
        return timings(lambda: check(session, code, expected), **options)
    finally:
        session.close()


def word_count(executor):
    text = prose(1_200_000)
    return steps(executor, text, WORD_COUNT, len(set(text.split())), most=15, pause=0.005)


def word_count_ratio(executor):
    """The machine's speed drifts by more than the difference, so each count is paired with one in plain CPython."""
    text = prose(1_200_000)
    sessions, words = [executor(text), EXECUTORS["CPython"](text)], len(set(text.split()))

    def seconds(session):
        time.sleep(0.01)
        began = time.perf_counter()
        check(session, WORD_COUNT, words)
        return time.perf_counter() - began

    return [seconds(sessions[0]) / seconds(sessions[1]) for _ in range(30)]


def memory(executor):
    """Return the megabytes that live episodes add to the memory of this process and its descendants."""
    import psutil
    from footprint import memory_of

    def used():
        time.sleep(0.5)  # Let checkpoints form and closed workers go.
        return memory_of(psutil.Process()) / 1e6

    context = prose(100_000_000)
    executor("warm-up").close()
    before = used()
    # An executor that copies its context would need 6 GB or more, so it is measured on a few and scaled.
    count = LIVE_EPISODES if executor in (EXECUTORS["rlmenv"], EXECUTORS["smolagents"]) else 4
    sessions = [executor(context) for _ in range(count)]
    for session in sessions:
        check(session, "print(len(context))", len(context))
    added = used() - before
    for session in sessions:
        session.close()
    return [added * LIVE_EPISODES / count]


def forks(executor):
    session = executor(prose(100_000_000))
    session.run("x = 1")

    def tidy(fork):
        with fork:
            if (printed := fork.execute("x").observation.result.stdout) != "1\n":
                raise AssertionError(f"A fork's x is {printed!r}, not 1")

    return timings(session.env.fork, most=100, pause=0.005, tidy=tidy)


# Name: its row's title, how to measure it, and whom to measure besides rlmenv.
WORK = {
    "open": ("Open, one step, close (ms)", lambda each: episodes(each, "text"), PEERS),
    "step": (
        "A trivial step, 5 ms between steps (ms)",
        lambda each: steps(each, "text", "print(1)", 1, most=300, pause=0.005),
        PEERS,
    ),
    "burst": ("A trivial step, back to back (ms)", lambda each: steps(each, "text", "print(1)", 1, most=300), PEERS),
    "again": ("Another episode on a 100 MB context (ms)", lambda each: episodes(each, prose(100_000_000)), PEERS),
    "memory": (f"{LIVE_EPISODES} live episodes on 100 MB (MB in all)", memory, PEERS),
    "count": ("Word count over 1.2 MB (ms)", word_count, PEERS),
    "ratio": ("Word count, as a multiple of plain CPython's time", word_count_ratio, []),
    "fork": ("`fork()` holding 100 MB (ms)", forks, []),
}

# Work: the peer that rlmenv must beat, and by how many times.
SPEEDUP_TARGETS = {"open": ("kernel", 50), "step": ("kernel", 5), "again": ("LocalREPL", 15)}
# Work: the most that rlmenv's own figure may be.
CEILING_TARGETS = {"memory": 400, "ratio": 1.1, "fork": 20}


def in_fresh_process(work, name):
    # Without bytecode every start pays for compiling, which doubles the kernel's time.
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, os.path.abspath(__file__), "--measure", work, name]
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed at {work}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def print_table(figures):
    names = [name for name in EXECUTORS if any(name in row for row in figures.values())]
    print(f"| Work | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for work, row in figures.items():
        cells = [f"{row[name]:,.{0 if row[name] >= 20 else 2}f}" if name in row else "" for name in names]
        print(f"| {WORK[work][0]} | {' | '.join(cells)} |")


def verdicts(figures):
    """Yield whether each target that was measured is met, and a line that describes it."""
    for work, row in figures.items():
        if "rlmenv" not in row:
            continue
        if work in CEILING_TARGETS:
            most = CEILING_TARGETS[work]
            yield row["rlmenv"] <= most, f"{WORK[work][0]}: {row['rlmenv']:.3g}, at most {most}"
        peer, least = SPEEDUP_TARGETS.get(work, (None, None))
        if peer in row:
            speedup = row[peer] / row["rlmenv"]
            yield speedup >= least, f"{WORK[work][0]}: {speedup:.1f} times as fast as {peer}, at least {least}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", help=f"any of: {', '.join(WORK)}")
    parser.add_argument("--only", nargs="+", choices=list(EXECUTORS), default=list(EXECUTORS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        work, name = arguments.measure
        print(json.dumps(WORK[work][1](EXECUTORS[name])))
        return
    if unknown := set(arguments.work) - set(WORK):
        parser.error(f"unknown work: {', '.join(unknown)}")

    print(f"Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} cores")
    print(", ".join(f"{name} {version(name)}" for name in ("rlms", "ipykernel", "smolagents", "pydantic-monty")))
    figures = {}
    for work in arguments.work or WORK:
        samples = {name: [] for name in ("rlmenv", *WORK[work][2]) if name in arguments.only}
        for _ in range(arguments.rounds):
            for name in samples:
                samples[name] += in_fresh_process(work, name)
        figures[work] = {name: statistics.median(values) for name, values in samples.items()}
    print_table(figures)
    results = list(verdicts(figures))
    for met, description in results:
        print("met   " if met else "MISSED", description)
    sys.exit(0 if all(met for met, _ in results) else 1)


if __name__ == "__main__":
    main()
