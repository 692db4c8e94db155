"""1,000 sub-calls of 200 ms, 250 at a time, beside `rlms` and the ideal 0.8 s: `python -m benchmarks.subcalls`.

The time is that of the cell which makes the batch, measured inside the sandbox. It exits with 1 if a reply is
wrong, if a function takes over 1.5 times the ideal, or if the SDK is not 1.5 times as fast as under `rlms`. The SDK's
own CPU time is about the ideal, so its ratio to that follows the machine's speed, and it is held to the peer.
"""

import asyncio
import gc
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection

from rlmenv import LocalRLMRunner, extract_code_blocks
from tests.support.model_server import ModelServer

CALLS, WIDTH, DELAY_S, REPEATS = 1000, 250, 0.2, 7
MOST_OVER_IDEAL, LEAST_OVER_PEER = 1.5, 1.5
IDEAL_S = CALLS / WIDTH * DELAY_S
CELL = f"""```repl
import time
started = time.perf_counter()
replies = llm_query_batched([str(n) for n in range({CALLS})])
assert replies == [str(n) for n in range({CALLS})]
FINAL(time.perf_counter() - started)
```"""


def blocking_model(messages: list[dict[str, str]]) -> str:
    time.sleep(DELAY_S)
    return messages[-1]["content"]


async def async_model(messages: list[dict[str, str]]) -> str:
    await asyncio.sleep(DELAY_S)
    return messages[-1]["content"]


def serve(pipe: Connection) -> None:
    with ModelServer(lambda request: request.prompt, delay_s=DELAY_S) as server:
        gc.disable()  # The stand-in's own pauses are not the client's.
        pipe.send(server.base_url)
        pipe.recv()


def measure(name: str, sub_model: object, base_url: str | None = None) -> float:
    runner = LocalRLMRunner(lambda messages: CELL, sub_model=sub_model, base_url=base_url, max_batch_workers=WIDTH)
    return report(name, [float(runner.run("", "Time a batch.").final_answer) for _ in range(REPEATS)])


def measure_peer(base_url: str) -> float:
    """The same cell in its unconfined REPL, with its handler's width raised to ours."""
    from rlm.clients.openai import OpenAIClient
    from rlm.core.lm_handler import LMHandler
    from rlm.environments.local_repl import LocalREPL

    code, times = extract_code_blocks(CELL)[0].replace("FINAL", "print"), []
    for _ in range(REPEATS):
        client = OpenAIClient(api_key="none", model_name="any-model", base_url=base_url)
        with LMHandler(client, batch_max_concurrent=WIDTH) as handler, LocalREPL(handler.address) as repl:
            times.append(float(repl.execute_code(code).stdout))
    return report("rlms, the same SDK", times)


def report(name: str, times: list[float]) -> float:
    median = statistics.median(times)
    print(
        f"{name:<26} {median:.2f} s  {median / IDEAL_S:.2f}x the ideal  (from {min(times):.2f} to {max(times):.2f} s)"
    )
    return median / IDEAL_S


def main() -> int:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,), daemon=True).start()
    base_url = ours.recv()
    slowest = max(measure("async function", async_model), measure("blocking function", blocking_model))
    sdk = measure("OpenAI SDK over loopback", "any-model", base_url)
    speedup = measure_peer(base_url) / sdk
    ours.send("stop")
    targets = {
        f"functions: {slowest:.2f}x the ideal, at most {MOST_OVER_IDEAL}x": slowest <= MOST_OVER_IDEAL,
        f"the SDK: {speedup:.1f}x as fast as under rlms, at least {LEAST_OVER_PEER}x": speedup >= LEAST_OVER_PEER,
    }
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED':<6} {target}")
    return int(not all(targets.values()))


if __name__ == "__main__":
    sys.exit(main())
