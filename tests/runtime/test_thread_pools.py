"""The pools and loop threads that the rest of the package runs on."""

import asyncio
import contextvars
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import wait

import pytest

from aiotensor.threads import LoopThread, ThreadPool, map_on_threads


def named(name):
    return [thread for thread in threading.enumerate() if thread.name == f"aiotensor {name}"]


@pytest.mark.parametrize("idle_seconds", [0, None])
def test_one_thread_runs_calls_in_order(idle_seconds):
    seen = []
    with ThreadPool(1, "test", idle_seconds) as pool:
        for number in range(500):
            future = pool.submit(seen.append, number)
            if number % 3 == 0:
                future.result(10)
    assert seen == list(range(500)) and not named("test")
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)


def test_threads_start_on_demand_up_to_the_size_and_end_when_idle():
    pool, barrier = ThreadPool(3, "test", idle_seconds=0.01), threading.Barrier(4, timeout=10)
    assert not named("test")
    futures = [pool.submit(barrier.wait) for _ in range(6)]
    threads = named("test")
    assert len(threads) == 3
    barrier.wait(), barrier.wait()
    assert not wait(futures, 10).not_done
    for thread in threads:
        thread.join(10)
    assert not named("test") and pool.submit(int, "7").result(10) == 7
    pool.shutdown()


@pytest.mark.skipif("t" in sys.abiflags, reason="there an object is freed later, by the thread that made it")
def test_a_call_lets_go_of_its_arguments_before_its_waiter_wakes():
    with ThreadPool(1, "test") as pool:
        gate, argument = threading.Event(), set()
        pool.submit(gate.wait)
        future, reference, seen = pool.submit(len, argument), weakref.ref(argument), []
        future.add_done_callback(lambda _: seen.append(reference()))
        del argument
        gate.set()
    assert seen == [None]


def test_shutdown_can_cancel_what_has_not_begun():
    pool, began, gate = ThreadPool(1, "test"), threading.Event(), threading.Event()
    first, second = pool.submit(lambda: began.set() or gate.wait()), pool.submit(int)
    began.wait()
    pool.shutdown(wait=False, cancel_futures=True)
    pool.join(0)
    gate.set()
    assert first.result(10) and second.cancelled()
    pool.join(None)


def test_a_pool_works_in_a_forked_child():
    with ThreadPool(1, "test") as pool:
        gate = threading.Event()
        pool.submit(gate.wait)
        if (child := os.fork()) == 0:
            try:
                os._exit(pool.submit(int, "7").result(10))
            finally:
                os._exit(1)
        gate.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_nested_maps_finish_though_they_ask_for_more_threads_than_there_are():
    def row(n):
        return map_on_threads(lambda m: n * m, range(20), 20)

    assert map_on_threads(row, range(100), 100) == [[n * m for m in range(20)] for n in range(100)]


def test_a_map_raises_the_earliest_error():
    with pytest.raises(ValueError, match="first"):
        map_on_threads(int, ["1", "first", "second", "4"], 4)


@pytest.fixture
def loop_thread():
    yield (thread := LoopThread("test"))
    thread.close()
    assert not named("test")


def test_a_coroutine_runs_in_the_callers_context_and_its_error_is_raised(loop_thread):
    variable = contextvars.ContextVar("variable")
    variable.set(3)

    async def leave():
        raise SystemExit(variable.get())

    with pytest.raises(SystemExit, match="3"):
        loop_thread.run(leave())
    assert loop_thread.run(asyncio.sleep(0, "still open")) == "still open"


@pytest.mark.parametrize("how", ["cancel", "close", "Ctrl-C"])
def test_a_stopped_coroutine_cleans_up_before_its_future_ends(loop_thread, how):
    began, cleaned = threading.Event(), []

    async def work():
        try:
            began.set()
            if how == "Ctrl-C":
                await asyncio.sleep(0.05)  # the caller is waiting by then
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    if how == "Ctrl-C":
        with pytest.raises(KeyboardInterrupt):
            loop_thread.run(work())
    else:
        future = loop_thread.submit(work())
        began.wait()
        future.cancel() if how == "cancel" else loop_thread.close()
        assert wait([future], 10).done and future.cancelled()
    assert cleaned


def test_a_closed_loop_refuses_coroutines_and_drops_callbacks(loop_thread):
    loop_thread.close()
    loop_thread.call(pytest.fail)
    with pytest.raises(RuntimeError, match="closed"):
        loop_thread.submit(asyncio.sleep(0))
