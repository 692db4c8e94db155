"""Measure the server beside OpenEnv's, and the REPL environment under load.

    python benchmarks/server.py [--quick] [peers] [load] [contexts]

`peers` serves one trivial environment from each framework in turn, and drives both with OpenEnv's own client. `load`
opens many REPL sessions at once, and `contexts` uploads large texts. Every reply is checked. The benchmark exits with 1
if a reply is wrong or a target is missed.
"""

import argparse
import asyncio
import contextlib
import http.client
import os
import platform
import socket
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
from footprint import memory_of

from rlmenv import REPLEnv


@dataclass(frozen=True)
class Sizes:
    peer_steps: int
    peer_rounds: int
    load_sessions: int
    groups: tuple[tuple[int, int], ...]  # Each is a context's bytes, and the sessions that share it.


FULL = Sizes(peer_steps=200, peer_rounds=3, load_sessions=512, groups=((10**8, 64), (10**9, 1)))
QUICK = Sizes(peer_steps=50, peer_rounds=1, load_sessions=16, groups=((10**6, 4),))
PEER_SESSIONS, LOAD_STEPS = 64, 4
STEPS_TARGET, READY_TARGET = 1.5, 5
COUNTER = [sys.executable, str(Path(__file__).with_name("server_counter.py"))]
SERVE = [sys.executable, "-m", "rlmenv", "serve", "--max-sessions", str(FULL.load_sessions), "--port"]


def verdict(met, text):
    print(f"{'met   ' if met else 'MISSED'} {text}")
    return met


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


@contextlib.contextmanager
def started(command):
    """Yield the process, its port, and the seconds from launch to its first healthy answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    began = time.perf_counter()
    with subprocess.Popen([*command, str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                with contextlib.suppress(ConnectionError):
                    assert "healthy" in get(port, "/health")
                    break
                assert process.poll() is None, f"{command} exited"
                time.sleep(0.01)
            yield psutil.Process(process.pid), port, time.perf_counter() - began
        finally:
            process.terminate()


async def steps_per_second(server, port, steps_each):
    """Return the rate, the server's CPU microseconds for each step, and the number of wrong replies."""
    from openenv.core.generic_client import GenericEnvClient

    async def count(client, steps):
        await client.reset()
        totals = [(await client.step({"amount": 1})).observation["total"] for _ in range(steps)]
        return sum(total != expected for expected, total in enumerate(totals, 1))

    async with contextlib.AsyncExitStack() as stack:
        url = f"http://127.0.0.1:{port}"
        clients = [await stack.enter_async_context(GenericEnvClient(url)) for _ in range(PEER_SESSIONS)]
        await asyncio.gather(*(count(client, 10) for client in clients))
        cpu, began = sum(server.cpu_times()[:2]), time.perf_counter()
        wrong = sum(await asyncio.gather(*(count(client, steps_each) for client in clients)))
        steps = PEER_SESSIONS * steps_each
        return steps / (time.perf_counter() - began), (sum(server.cpu_times()[:2]) - cpu) / steps * 1e6, wrong


def peers(sizes):
    samples = {"rlmenv": [], "openenv": []}
    repl_ready, wrong = [], 0
    for _ in range(sizes.peer_rounds):
        for name, rows in samples.items():
            with started([*COUNTER, name]) as (server, port, ready_s):
                rate, cpu, mistakes = asyncio.run(steps_per_second(server, port, sizes.peer_steps))
            rows.append((ready_s, rate, cpu))
            wrong += mistakes
        with started(SERVE) as (_, _, ready_s):
            repl_ready.append(ready_s)
    ours, theirs = ([statistics.median(column) for column in zip(*rows, strict=True)] for rows in samples.values())
    for name, (ready_s, rate, cpu) in (("rlmenv", ours), ("openenv", theirs)):
        print(f"{name:8} ready in {ready_s:.2f} s, {rate:,.0f} steps/s, {cpu:.0f} us of server CPU a step")
    print(f"`rlmenv serve` is ready in {statistics.median(repl_ready):.2f} s")
    faster, sooner = ours[1] / theirs[1], theirs[0] / ours[0]
    return [
        verdict(faster >= STEPS_TARGET, f"steps per second: {faster:.2f}x OpenEnv's, at least {STEPS_TARGET}x"),
        verdict(sooner >= READY_TARGET, f"ready: {sooner:.1f}x sooner than OpenEnv, at least {READY_TARGET}x"),
        verdict(wrong == 0, f"wrong totals: {wrong}"),
    ]


def resources(server):
    """Count the processes, the server's descriptors, and the memory of them all in MB."""
    return 1 + len(server.children(recursive=True)), server.num_fds(), round(memory_of(server) / 1e6)


def settled(server):
    time.sleep(2)
    return resources(server)


def spread(seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return f"p50 {cuts[49] * 1000:,.0f} ms, p99 {cuts[98] * 1000:,.0f} ms"


async def timed(samples, call):
    began = time.perf_counter()
    result = await call
    samples.append(time.perf_counter() - began)
    return result


async def wave(server, port, sessions):
    """All sessions are open at once and never pause. Odd ones expect another answer, so a crossed reward shows."""
    resets, steps = [], []
    envs = [REPLEnv(f"http://127.0.0.1:{port}", connect_timeout_s=120) for _ in range(sessions)]

    async def play(number, env):
        await timed(steps, env.execute("total = int(context)"))
        for _ in range(LOAD_STEPS - 2):
            await timed(steps, env.execute("total += 1"))
        last = await timed(steps, env.execute("FINAL(total)"))
        return (last.reward, last.metadata["final_answer"]) != (1 - number % 2, str(number + LOAD_STEPS - 2))

    began = time.perf_counter()
    await asyncio.gather(
        *(timed(resets, env.reset(str(n), expected_answer=n + LOAD_STEPS - 2 + n % 2)) for n, env in enumerate(envs))
    )
    wrong = sum(await asyncio.gather(*(play(number, env) for number, env in enumerate(envs))))
    took, peak = time.perf_counter() - began, resources(server)
    await asyncio.gather(*(env.close() for env in envs))
    return wrong, f"{took:.1f} s, {wrong} wrong rewards; reset {spread(resets)}; step {spread(steps)}; open {peak}"


def load(sizes):
    with started(SERVE) as (server, port, _):
        asyncio.run(wave(server, port, 2))
        before, wrong = settled(server), 0
        print(f"(processes, descriptors, MB) before: {before}")
        for _ in range(2):
            missed, report = asyncio.run(wave(server, port, sizes.load_sessions))
            wrong, after = wrong + missed, settled(server)
            print(f"{sizes.load_sessions} sessions: {report}; closed {after}")
        is_clean = after[:2] == before[:2] and "rlmenv_sessions_active 0.0" in get(port, "/metrics")
        return [
            verdict(wrong == 0, f"wrong rewards under load: {wrong}"),
            verdict(is_clean, "no session, process or descriptor is left behind"),
        ]


async def group(server, port, size, sessions):
    context, waits, resets = "0123456789abcde\n" * (size // 16), [], []
    envs = [REPLEnv(f"http://127.0.0.1:{port}") for _ in range(sessions)]

    async def probe():
        while True:
            await timed(waits, asyncio.to_thread(get, port, "/health"))
            await asyncio.sleep(0.01)

    probing = asyncio.create_task(probe())
    for _ in range(2):
        await timed(resets, asyncio.gather(*(env.reset(context, expected_answer=size) for env in envs)))
    probing.cancel()
    rewards = [(await env.execute("FINAL(len(context))")).reward for env in envs]
    print(
        f"{sessions} x {size / 1e6:,.0f} MB: first reset {resets[0]:.2f} s, next {resets[1]:.2f} s, "
        f"{resources(server)[2]:,} MB held, slowest /health {max(waits) * 1000:.0f} ms"
    )
    await asyncio.gather(*(env.close() for env in envs))
    return verdict(rewards == [1.0] * sessions, "every session has the whole context")


def contexts(sizes):
    outcomes = []
    for size, sessions in sizes.groups:
        with started(SERVE) as (server, port, _):
            outcomes.append(asyncio.run(group(server, port, size, sessions)))
    return outcomes


def main():
    parts = {part.__name__: part for part in (peers, load, contexts)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--quick", action="store_true", help="use small sizes, to see that it runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is called {min(unknown)!r}")
    machine = f"Python {platform.python_version()}, {len(os.sched_getaffinity(0))} cores"
    print(f"{machine}, load {os.getloadavg()[0]:.1f}, openenv {version('openenv')}, uvicorn {version('uvicorn')}")
    outcomes = [met for name in arguments.parts or parts for met in parts[name](QUICK if arguments.quick else FULL)]
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
