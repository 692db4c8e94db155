"""The bridges between blocking and async code."""

import asyncio
import contextvars
import subprocess
import sys
import threading

import pytest

from rlmenv import run_blocking
from rlmenv.concurrency import BackgroundLoop, Limiter, WorkerThread, call_user, gather_or_cancel, in_thread


def fail(error):
    raise error


async def running_loop():
    return asyncio.get_running_loop()


async def test_blocking_works_inside_a_running_loop_and_inside_the_engines_own():
    async def blocking_callback():
        return run_blocking(asyncio.sleep(0, "inner"))

    async def failing_callback():
        run_blocking(in_thread(fail, KeyError("inner")))

    assert run_blocking(blocking_callback()) == "inner"
    with pytest.raises(KeyError, match="inner"):
        run_blocking(failing_callback())


def test_an_exit_reaches_the_caller_and_leaves_the_engine_running():
    before = run_blocking(running_loop())
    with pytest.raises(SystemExit):
        run_blocking(in_thread(sys.exit))
    assert run_blocking(running_loop()) is before


async def test_a_thread_sees_the_callers_context_variables():
    variable = contextvars.ContextVar("variable")
    variable.set("outer")
    assert await in_thread(variable.get) == "outer"


async def test_stop_iteration_on_a_thread_is_an_error_and_no_hang():
    with pytest.raises(RuntimeError, match="StopIteration"):
        await in_thread(next, iter(()))


async def test_calls_that_finish_together_each_get_their_own_result():
    together = threading.Barrier(20)
    calls = [in_thread(lambda number: (together.wait(), number)[1], number) for number in range(20)]
    assert await asyncio.gather(*calls) == list(range(20))


async def test_abandoning_a_call_cancels_what_it_is_blocking_on():
    running, cancelled = threading.Event(), threading.Event()

    async def forever():
        running.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    call = asyncio.create_task(in_thread(run_blocking, forever()))
    assert await in_thread(running.wait, 60)
    call.cancel()
    assert await in_thread(cancelled.wait, 60)


async def test_a_worker_runs_calls_in_order_on_one_thread_that_outlives_errors():
    worker, order = WorkerThread("test"), []
    thread = await worker.call(threading.current_thread)
    worker.submit(lambda: fail(SystemExit()))
    with pytest.raises(KeyError):
        await worker.call(lambda: fail(KeyError()))
    await asyncio.gather(*(worker.call(lambda number=number: order.append(number)) for number in range(10)))
    assert (order, await worker.call(threading.current_thread)) == (list(range(10)), thread)
    worker.stop()
    thread.join(60)
    assert not thread.is_alive()


async def test_a_worker_skips_a_call_that_was_cancelled_before_it_began():
    worker, release, ran = WorkerThread("test"), threading.Event(), []
    worker.submit(release.wait)
    skipped = asyncio.create_task(worker.call(lambda: ran.append("skipped")))
    await asyncio.sleep(0)
    skipped.cancel()
    release.set()
    await worker.call(lambda: ran.append("next"))
    worker.stop()
    assert ran == ["next"]


async def test_a_background_loop_goes_on_while_its_callers_loop_is_blocked():
    background, ran = BackgroundLoop("test"), threading.Event()
    assert await background.run(running_loop()) is background.get() is not asyncio.get_running_loop()
    background.get().call_soon_threadsafe(ran.set)
    assert ran.wait(60)


def test_a_hang_never_holds_up_exit_and_a_forked_child_gets_its_own_engine():
    program = """
import asyncio, os, threading
from rlmenv.concurrency import WorkerThread, in_thread, run_blocking

async def hang():
    calls = [in_thread(threading.Event().wait), WorkerThread("stuck").call(threading.Event().wait)]
    await asyncio.wait(map(asyncio.create_task, calls), timeout=0.01)

run_blocking(hang())
if os.fork() == 0:
    print(run_blocking(in_thread(str, "child")), flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=100) == "child\n"


async def test_a_users_function_may_be_blocking_or_async_or_return_an_awaitable():
    assert await call_user(threading.get_ident) != threading.get_ident()
    assert await call_user(running_loop) is await call_user(lambda: running_loop()) is asyncio.get_running_loop()


async def test_the_first_error_cancels_the_rest_and_keeps_its_type():
    waiting = asyncio.create_task(asyncio.Event().wait())
    with pytest.raises(KeyError):
        await gather_or_cancel([waiting, in_thread(fail, KeyError())])
    assert waiting.cancelled()


async def test_a_limiter_is_fair_across_loops_and_a_cancelled_waiter_takes_no_slot():
    limiter, entered = Limiter(1), []

    async def enter(name):
        async with limiter:
            entered.append(name)

    async with limiter:
        waiters = [asyncio.create_task(enter(name)) for name in ("cancelled", "first", "second")]
        await asyncio.sleep(0)
        waiters.append(asyncio.create_task(in_thread(asyncio.run, enter("another loop"))))
        waiters[0].cancel()
        assert entered == []
    await asyncio.wait(waiters)
    assert entered == ["first", "second", "another loop"]
