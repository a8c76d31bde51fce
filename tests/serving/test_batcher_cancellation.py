"""A `Batcher`'s calls that nobody waits for, and its closing in a task that is being cancelled."""

import asyncio
import gc
import threading

import pytest

import aiotensor as at
from tests.pipeline.stages import turns, until
from tests.serving.batchers import Model, double, no_thread_is_left, outcomes, start  # noqa: F401

STUCK = 13


class Backend:
    """Never answers a batch with STUCK in it, unless a negative item makes it fail first."""

    def __init__(self):
        self.log = []

    async def __call__(self, items):
        self.log.append(list(items))
        answers = double(items)
        if STUCK in items:
            try:
                await asyncio.Event().wait()
            finally:
                await turns(10)
                self.log.append("cleaned up")
        return answers


@pytest.fixture
def no_patience(monkeypatch):
    monkeypatch.setattr("aiotensor.serving.batcher.ABANDONED_SECONDS", 0)


@pytest.mark.parametrize("plain", [False, True])
async def test_an_abandoned_call_keeps_its_slot_until_closing_cancels_it(plain):
    backend = Backend()
    async with at.Batcher((lambda items: backend(items)) if plain else backend, 2) as batcher:
        (stuck,) = await start(batcher, STUCK)
        await until(lambda: backend.log)
        stuck.cancel()
        (after,) = await start(batcher, 1)
        await turns()
        assert backend.log == [[STUCK]]
    assert await after == 2 and backend.log == [[STUCK], "cleaned up", [1]]


async def test_a_call_is_cancelled_after_its_last_caller_has_gone(no_patience):
    async with at.Batcher(backend := Backend(), 2) as batcher:
        first, second, after = await start(batcher, STUCK, 1, 2)
        second.cancel()
        await turns()
        assert backend.log == [[STUCK, 1]]
        first.cancel()
        assert await outcomes([after]) == [4]
        assert type((await outcomes([batcher(STUCK, timeout=0)]))[0]) is TimeoutError
        assert await outcomes([batcher(3)]) == [6]


async def test_an_abandoned_half_does_not_take_the_other_half_with_it(no_patience):
    async with at.Batcher(backend := Backend(), 4) as batcher:
        stuck, beside, good, bad = await start(batcher, STUCK, 1, 2, -1)
        await until(lambda: [STUCK, 1] in backend.log)
        stuck.cancel()
        beside.cancel()
        assert repr(await outcomes([good, bad])) == "[4, ArithmeticError(-1)]"


async def test_callers_who_leave_during_the_closing_cancel_their_call_once():
    batcher = at.Batcher(backend := Backend(), 2)
    tasks = await start(batcher, STUCK, 1)
    closing = asyncio.create_task(batcher.aclose())
    await turns()
    for task in tasks:
        task.cancel()
    await turns(3)
    await outcomes([closing, batcher.aclose()])
    assert backend.log == [[STUCK, 1], "cleaned up"]


async def test_a_function_that_swallows_its_cancellation_is_called_again(no_patience):
    async def fn(items):
        try:
            return await backend(items)
        except asyncio.CancelledError:
            return items

    backend = Backend()
    async with at.Batcher(fn, 1) as batcher:
        stuck, after = await start(batcher, STUCK, 1)
        stuck.cancel()
        assert await outcomes([after]) == [2]


@pytest.mark.parametrize("returns_coroutine", [False, True])
async def test_a_plain_call_keeps_its_slot_and_is_waited_for(no_patience, returns_coroutine):
    gate, calls = threading.Event(), []

    def fn(items):
        calls.append(items)
        assert gate.wait(10)
        return Model()(items) if returns_coroutine else items

    batcher = at.Batcher(fn, 1)
    (task,) = await start(batcher, 1)
    await until(lambda: calls)
    task.cancel()
    closing = asyncio.create_task(batcher.aclose())
    await turns()
    assert not closing.done()
    gate.set()
    assert await outcomes([closing]) == [None]


@pytest.mark.parametrize("in_finally", [False, True])
async def test_callers_are_answered_before_the_block_ends_however_often_it_is_cancelled(in_finally):
    model, callers = Model(), []
    batcher = at.Batcher(model, 2)

    async def serve():
        try:
            callers.extend(await start(batcher, 1, 2, 3))
            await asyncio.Event().wait()
        finally:
            await (batcher.aclose() if in_finally else batcher.__aexit__(None, None, None))

    server = asyncio.create_task(serve())
    await until(lambda: callers)
    for _ in range(20):
        assert server.cancel()
        await turns(1)
    model.gate.set()
    await outcomes([server])
    assert server.cancelled() and [caller.result() for caller in callers] == [2, 4, 6]


async def test_an_anyio_scope_waits_for_the_callers_too():
    anyio, model = pytest.importorskip("anyio"), Model()

    async def open_the_gate():
        await turns()
        model.gate.set()

    with anyio.CancelScope() as scope:
        async with at.Batcher(model, 2) as batcher:
            callers = await start(batcher, 1, 2, 3)
            opening = asyncio.create_task(open_the_gate())
            scope.cancel()
    assert opening.done() and [caller.result() for caller in callers] == [2, 4, 6]


async def test_a_batcher_that_is_dropped_unclosed_ends_its_thread():
    assert await at.Batcher(double, 2)(1) == 2
    await turns()
    gc.collect()
    await until(lambda: "aiotensor batcher" not in [thread.name for thread in threading.enumerate()])


async def test_an_unused_batcher_closes():
    async with at.Batcher(double, 2) as batcher:
        pass
    assert "closed" in repr(batcher)
