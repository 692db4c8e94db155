"""Measure large inputs against floors from the same run: python -m benchmarks.large_inputs [BOOK.txt]

It needs Linux, 8 GB of memory and 2 GB of disk. Each size is also run at a tenth. A book, if one is given, is repeated
in place of generated prose. The exit status is 1 if an answer is wrong or a target is missed.
"""

import itertools
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.footprint import memory_of
from rlmenv import InputError, LocalREPLEnv, LocalRLMRunner
from rlmenv.search_terms import keywords
from tests.support.command import COMMAND, clean_environment
from tests.support.model_server import ModelServer

REPEATS = 3
NEEDLE = "2026-03-01T23:59:59Z ERROR user=mallory GET /orders/7 500 quota exhausted"
PLAIN_READ = "import sys, time; at = time.time(); open(sys.argv[1], 'rb').read().decode(); print(time.time() - at)"
missed = []


def require(is_met, what):
    if not is_met:
        missed.append(what)


def log_block():
    rng = random.Random(0)
    return "".join(
        f"2026-03-01T12:{n % 60:02}:{n * 7 % 60:02}Z {rng.choice(['INFO'] * 8 + ['WARN', 'ERROR'])} "
        f"user={rng.choice(['zoe', 'ann', 'raj'])} {rng.choice(['GET', 'POST'])} /orders/{n * 7919} 200 {n % 900} ms\n"
        for n in range(15_000)
    )


def prose_block():
    """Words that follow Zipf's law. Curly quotes make it take two bytes a character, as most books do."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(3, 8))) for _ in range(20_000)]
    chosen = rng.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=180_000)
    return "".join(f"\u201c{' '.join(chosen[at : at + 12])}.\u201d\n" for at in range(0, len(chosen), 12))


def common_words(block, ranks):
    words = [word for word, _ in Counter(re.findall(r"[a-z]{3,}", block.lower())).most_common(400)]
    words = keywords(" ".join(words))
    return " ".join(words[rank] for rank in ranks)


def passages(name, block, queries):
    """Time each query in a REPL, in order, against `context.split()` in the same REPL."""
    timed = "import time; at = time.perf_counter(); found = len({}); print(time.perf_counter() - at, found)"
    for megabytes in (10, 100):
        runs = []
        for _ in range(REPEATS):
            with LocalREPLEnv(memory_limit_mb=4096) as env:
                env.reset(context=block * round(megabytes * 1e6 / len(block)), task_prompt="Search.")
                calls = [*(f"find_passages({query!r})" for query in queries), "context.split()"]
                printed = [env.execute(timed.format(call)).observation.result.stdout.split() for call in calls]
            require(all(int(found) for _, found in printed), f"passages in {name}")
            runs.append([float(seconds) for seconds, _ in printed])
        first, *later, floor = map(min, zip(*runs, strict=True))
        ratios = ", ".join(f"{seconds / floor:.2f}x" for seconds in later)
        print(f"| {name} | {megabytes} | {floor:.2f} | {first / floor:.2f}x | {ratios} |", flush=True)
        require(megabytes < 100 or (first <= floor and max(later) <= 0.2 * floor), f"find_passages in {name}")


def ask(path, lines, *, watch_memory):
    """Run `rlmenv ask` with no flags. Give the seconds to its first prompt and for each cell, and its peak in bytes."""
    cells = [
        'count = sum(1 for line in iter_lines(context)); print(count == context.count("\\n"))',
        'found = find_passages("Which user had a quota error?"); print(found)',
        "FINAL(f\"{count} {any('mallory' in each for each in found)}\")",
    ]
    times = []

    def reply(request):
        times.append(time.perf_counter())
        return f"```repl\n{cells[min(len(times), len(cells)) - 1]}\n```"

    with ModelServer(reply) as server:
        environment = clean_environment(
            RLMENV_MODEL="openai:scripted", OPENAI_BASE_URL=server.base_url, OPENAI_API_KEY="none"
        )
        peak, start = 0, time.perf_counter()
        command = [*COMMAND, "ask", "How many lines are there?", path.name]
        process = psutil.Popen(
            command, cwd=path.parent, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        while watch_memory and process.poll() is None:
            peak = max(peak, memory_of(process))
            time.sleep(0.005)
        answer, errors = process.communicate()
    if answer.strip() != f"{lines} True":
        sys.exit(f"Wrong answer: {answer}\n{errors}")
    return [*(later - earlier for earlier, later in itertools.pairwise([start, *times])), peak]


def logs(path, name, megabytes, ending):
    block = log_block()
    repeats = round(megabytes * 1e6 / len(block))
    with open(path, "w", encoding="utf-8") as file:
        file.writelines([*[block] * repeats, f"{NEEDLE}{ending}\n"])
    lines, size = repeats * block.count("\n") + 1, path.stat().st_size
    runs = [
        [
            float(subprocess.check_output([sys.executable, "-c", PLAIN_READ, path])),
            *ask(path, lines, watch_memory=False),
        ]
        for _ in range(REPEATS)
    ]
    floor, first, counting, finding, _ = map(min, zip(*runs, strict=True))
    peak = ask(path, lines, watch_memory=True)[-1]
    print(
        f"| {name} | {megabytes:,} | {first:.2f} | {first / floor:.2f}x | {counting:.2f} | {finding:.2f} | "
        f"{peak / 1e6:,.0f} | {peak / size:.2f}x |",
        flush=True,
    )
    return first / floor, peak, size


def refusal(name, context):
    runner = LocalRLMRunner(lambda messages: "FINAL(0)")
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    try:
        runner.run(context, "How long is it?")
        missed.append(f"a refusal of {name}")
    except InputError:
        seconds, growth = time.perf_counter() - start, psutil.Process().memory_info().rss - before
        print(f"| {name} | {seconds * 1000:.1f} | {growth / 1e6:.1f} |")


def main():
    # These come first, since the searches leave texts in shared memory, which would count.
    print("| Log | MB | First prompt, s | Against plain | Every line, s | Search, s | Peak MB | Against the file |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "server.log")
        logs(path, "ASCII", 200, "")
        ratio, peak, size = logs(path, "ASCII", 2000, "")
        require(ratio <= 2, "the first prompt within 2x")
        require(peak < 1.5 * size, "a peak under 1.5x")
        logs(path, "One emoji, at the end", 20, " \U0001f525")
        require(logs(path, "One emoji, at the end", 200, " \U0001f525")[1] < 900e6, "200 MB with an emoji in 900 MB")

    book = Path(sys.argv[1]).read_text(encoding="utf-8") if sys.argv[1:] else prose_block()
    print("\n| Text | MB | `split()`, s | First query | Later queries |\n|---|--:|--:|--:|--:|")
    passages("Log", log_block(), ["info user orders", "error post ann", "warn get raj ms", "error warn zoe"])
    ranks = [(0, 1, 2), (3, 4, 5), (10, 20, 30), (6, 7, 8, 9, 11)]
    passages("Prose", book, [common_words(book, each) for each in ranks])

    print("\n| Refused context | ms | MB added |\n|---|--:|--:|")
    doubled = ["x"]
    for _ in range(40):
        doubled = [doubled, doubled]
    refusal(
        "A list of 1 MB texts, a third of the memory in all",
        ["x" * 10**6] * (psutil.virtual_memory().total // 3_000_000),
    )
    refusal("A list that holds itself twice, 40 deep", doubled)
    print(f"\nMissed: {'; '.join(missed)}" if missed else "\nEvery target is met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
