"""A clean-up that awaits is finished, however often its task is cancelled."""

import asyncio
import json
import threading
from contextlib import aclosing

import anyio
import pytest

import aiotensor as at
from aiotensor.cancellation import finish


async def cancel_for_a_while(task):
    for _ in range(20):
        task.cancel()
        await asyncio.sleep(0)


@pytest.mark.parametrize("fails", [False, True])
async def test_finish_raises_the_cancellation_afterwards_unless_the_work_failed(fails):
    gate = asyncio.Event()

    async def clean_up():
        await gate.wait()
        if fails:
            raise KeyError

    task = asyncio.create_task(finish(clean_up()))
    await asyncio.sleep(0)
    await cancel_for_a_while(task)
    assert not task.done()
    gate.set()
    with pytest.raises(KeyError if fails else asyncio.CancelledError):
        await task


def test_the_end_of_asyncio_run_does_not_cut_a_clean_up_short():
    steps = []

    async def clean_up():
        for step in range(10):
            await asyncio.sleep(0)
            steps.append(step)

    async def main():
        task = asyncio.create_task(finish(clean_up()))
        await asyncio.sleep(0)
        return task

    assert asyncio.run(main()).cancelled() and len(steps) == 10


def hold(began, ended):
    """A function for a thread, which returns once the running loop has gone round many more times."""
    loop = asyncio.get_running_loop()

    def work(item=None):
        loop.call_soon_threadsafe(began.set)
        for _ in range(30):
            loop.call_soon_threadsafe((turn := threading.Event()).set)
            turn.wait(10)
        ended.append(item)

    return work


@pytest.mark.parametrize("closing", [lambda rt: rt, aclosing], ids=["async with", "aclose"])
async def test_a_runtime_has_closed_when_a_cancelled_scope_is_left(device, closing):
    began, ended = asyncio.Event(), []
    with anyio.CancelScope() as scope:
        async with closing(at.Runtime(device)) as rt:
            rt.run(hold(began, ended))
            await began.wait()
            scope.cancel()
            await asyncio.Event().wait()
    assert ended and scope.cancelled_caught


async def test_a_trace_is_written_when_a_cancelled_scope_is_left(rt, tmp_path):
    with anyio.CancelScope() as scope:
        async with rt.trace(tmp_path / "trace.json"):
            for _ in range(1000):
                rt.zeros(1)
            scope.cancel()
            await asyncio.Event().wait()
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) > 1000


@pytest.mark.parametrize("closed", ["async with", "aclose", "the iterator"])
async def test_a_pipelines_calls_have_ended_when_a_cancelled_scope_is_left(closed):
    began, ended = asyncio.Event(), []
    pipeline = at.Pipeline([1]).map(hold(began, ended))
    items = aiter(pipeline)
    block = {"async with": pipeline, "aclose": aclosing(pipeline), "the iterator": aclosing(items)}[closed]
    with anyio.CancelScope() as scope:
        cancelling = asyncio.create_task(began.wait())
        cancelling.add_done_callback(lambda _: scope.cancel())
        async with block:
            await anext(items)
    assert ended == [1] and scope.cancelled_caught
