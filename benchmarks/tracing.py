"""What recording adds to a run against a model that answers at once, as a ratio to the same run untraced.

    python -m benchmarks.tracing [ROUNDS]

Exits with 1 if it adds more than 25% to any workload but the last, which shows the floor: there a call costs nothing
at all, not even a thread or a socket. The ratio is of wall time, and needs an idle machine. The CPU time that the host
process takes, and what recording adds to it, depend far less on load.
"""

import os
import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path

from rlmenv import LocalRLMRunner, TraceFile, load_model
from tests.support.model_server import ModelServer

LIMIT = 1.25
ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 21
CONTEXT = "".join(f"{number:07} The quick brown fox jumps over the dog.\n" for number in range(20_000))  # 0.96 MB

BATCH = "notes = llm_query_batched([context[at : at + 4800] for at in range(0, len(context), 4800)])"
CHILDREN = "parts = rlm_query_batched(['part'] * 4, contexts=[context[:9000]] * 4)"
LOOKING = [f"print(context[{turn}000:][:500])" for turn in range(1, 20)]
TREE = [*LOOKING[:5], BATCH, CHILDREN]


def scripted(cells):
    def reply(messages):
        if len(messages) == 1:
            return "Nothing of note in this part."
        mine = LOOKING[:2] if "Task: part" in messages[1]["content"] else cells
        return f"```repl\n{[*mine, 'FINAL(1)'][len(messages) // 2 - 1]}\n```"

    return reply


def coroutine(function):
    async def reply(messages):
        return function(messages)

    return reply


def compare(name, model, folder, *, stored=False):
    runner = LocalRLMRunner(model)

    def milliseconds(trace):
        wall, cpu = time.perf_counter(), time.process_time()
        result = runner.run(CONTEXT, "Read it.", trace=trace)
        elapsed = (time.perf_counter() - wall) * 1e3, (time.process_time() - cpu) * 1e3
        assert result.final_answer == "1"
        if result.trace_path:
            result.trace_path.unlink()
        return elapsed

    trace = TraceFile(folder, source=None if stored else "benchmark")
    milliseconds(trace)
    plain, traced = [], []
    for number in range(ROUNDS):  # In turn and in both orders, so that load hits both.
        for target in (None, trace) if number % 2 else (trace, None):
            (traced if target else plain).append(milliseconds(target))
    ratio = statistics.median(one[0] / other[0] for one, other in zip(traced, plain, strict=True))
    wall, cpu = map(statistics.median, zip(*plain, strict=True))
    added = statistics.median(one[1] - other[1] for one, other in zip(traced, plain, strict=True))
    print(f"{name:52} ratio {ratio:.2f} of {wall:5.0f} ms; host CPU {cpu:5.1f} ms {added:+5.1f} ms", flush=True)
    return ratio


def main():
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    tree = scripted(TREE)
    with tempfile.TemporaryDirectory() as name, ModelServer(lambda request: tree(request.messages)) as server:
        folder = Path(name)
        ratios = [
            compare("20 turns, function", scripted(LOOKING), folder),
            compare(
                "8 turns, 200 sub-calls, 4 children, loopback HTTP", load_model("m", base_url=server.base_url), folder
            ),
            compare("The same, function", tree, folder),
            compare("The same, function, with the context stored", tree, folder, stored=True),
        ]
        compare("The same, async function", coroutine(tree), folder)
    print(f"At most {LIMIT}x the untraced run: {'met' if max(ratios) <= LIMIT else 'MISSED'}")
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
