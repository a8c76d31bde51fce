"""`await batcher(item, timeout)`. The batcher's clock is the test's, so that nothing here is timed."""

import asyncio
import gc
import math
import random
import weakref
from contextlib import suppress

import numpy as np
import pytest

import aiotensor as at
from tests.pipeline.stages import turns
from tests.serving.batchers import Model, outcomes, start


class Clock:
    """Its `model` takes `fixed + slope * len(items)` of its seconds, which pass only in `advance`."""

    def __init__(self):
        self.now, self.fixed, self.slope = 0.0, 100, 0
        self.batches, self._ends = [], {}

    async def model(self, items):
        self.batches.append(items)
        self._ends[end := asyncio.Event()] = self.now + self.fixed + self.slope * len(items)
        await end.wait()
        return items

    async def advance(self, seconds):
        until = self.now + seconds
        await turns(5)
        while self._ends and min(self._ends.values()) <= until:
            end = min(self._ends, key=self._ends.get)
            self.now = self._ends.pop(end)
            end.set()
            await turns(5)
        self.now = until

    async def teach(self, batcher, *sizes):
        for size in sizes:
            await start(batcher, *[0] * size)
            await self.advance(self.fixed + self.slope * size)
        self.batches.clear()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("aiotensor.serving.batcher.perf_counter", lambda: clock.now)
    return clock


def timed_out(tasks):
    return [task.done() and type(task.exception()) is TimeoutError for task in tasks]


async def test_it_ends_the_wait_both_in_the_queue_and_in_the_function(clock):
    model = Model()
    async with at.Batcher(model, 1) as batcher:
        item = weakref.ref(array := np.ones(3))
        tasks = [*await start(batcher, 1, timeout=0.001), *await start(batcher, array, timeout=0.002)]
        await clock.advance(1)
        await outcomes(tasks)
        assert timed_out(tasks) == [True, True] and "timeout=0.002" in str(tasks[1].exception())
        del tasks, array
        await turns()
        assert item() is None
    stats = batcher.stats()
    assert model.batches == [[1]] and (stats.timed_out, stats.failed, stats.cancelled) == (2, 0, 0)


@pytest.mark.parametrize(("concurrency", "admitted"), [(1, 4), (2, 8)])
async def test_an_item_with_too_much_before_it_is_refused_at_once(clock, concurrency, admitted):
    async with at.Batcher(clock.model, 2, concurrency=concurrency) as batcher:
        await clock.teach(batcher, 2, 2)
        await start(batcher, *[0] * 2 * concurrency)
        tasks = await start(batcher, *range(12), timeout=350)
        assert timed_out(tasks) == [False] * admitted + [True] * (12 - admitted)
        await clock.advance(300)
        assert await outcomes(tasks[:admitted]) == list(range(admitted))


async def test_an_item_that_a_slow_batch_has_made_late_costs_no_work(clock):
    async with at.Batcher(clock.model, 4) as batcher:
        await clock.teach(batcher, 1, 1, 1)
        clock.fixed = 200
        await start(batcher, 1)
        clock.fixed = 100
        tasks = [*await start(batcher, 2, timeout=250), *await start(batcher, 3, timeout=400)]
        await clock.advance(200)
        assert timed_out(tasks) == [True, False]
        await clock.advance(100)
    assert clock.batches == [[1], [3]]


async def test_a_queued_item_is_told_before_its_deadline_while_a_call_overruns(clock):
    async with at.Batcher(clock.model, 4) as batcher:
        await clock.teach(batcher, 1, 1)
        clock.fixed = 1000
        await start(batcher, 1)
        await clock.advance(500)
        tasks = await start(batcher, 2, timeout=110.01)  # it needs 110, with the margin
        await clock.advance(1)
        await outcomes(tasks)
        assert timed_out(tasks) == [True]
        await clock.advance(500)


async def test_a_batch_is_kept_small_enough_to_be_in_time(clock):
    clock.fixed, clock.slope = 0, 10
    async with at.Batcher(clock.model, 32) as batcher:
        await clock.teach(batcher, 1, 4, 8)
        tasks = [asyncio.create_task(batcher(item, timeout=120 if item == 0 else None)) for item in range(32)]
        await clock.advance(320)
        assert await outcomes(tasks) == list(range(32))
    assert list(map(len, clock.batches)) == [10, 22]


@pytest.mark.parametrize("waiting", [False, True])
async def test_one_slow_warm_up_does_not_shut_the_server(clock, waiting):
    async with at.Batcher(clock.model, 4) as batcher:
        clock.fixed = 10_000
        await start(batcher, 0)
        clock.fixed = 100
        await clock.advance(9_950 if waiting else 10_000)
        tasks = await start(batcher, 1, 2, timeout=500)
        await clock.advance(150)
        tasks += await start(batcher, *range(3, 12), timeout=500)
        await clock.advance(300)
        assert await outcomes(tasks) == list(range(1, 12))


async def test_an_item_does_not_spend_its_time_waiting_for_company():
    async with at.Batcher(list, 4, max_wait=3600) as batcher:
        assert await outcomes([batcher(1), batcher(2, timeout=60)]) == [1, 2]


@pytest.mark.parametrize(("fixed", "slope"), [(800, 0), (400, 50), (0, 100)])
@pytest.mark.parametrize("timeout", [1800, 5000])
async def test_at_five_times_its_capacity_the_work_goes_to_answers_in_time(clock, fixed, slope, timeout):
    clock.fixed, clock.slope = fixed, slope  # 8 items take 800 seconds
    choose, tasks, most_pending = random.Random(0), [], 0

    async def in_time():
        asked = clock.now
        await batcher(0, timeout)
        return clock.now - asked <= timeout

    async with at.Batcher(clock.model, 8) as batcher:
        while clock.now < 20_000:
            tasks.append(asyncio.create_task(in_time()))
            await clock.advance(choose.expovariate(5 / 100))
            most_pending = max(most_pending, batcher.stats().pending)
        answered = sum(task.done() and not task.exception() and task.result() for task in tasks)
        await clock.advance(timeout)
    await outcomes(tasks)
    assert answered >= 0.9 * 20_000 / 100 and most_pending <= timeout / 100 + 60


async def test_a_flood_leaves_nothing_behind_even_without_the_collector(clock):
    held, most = weakref.WeakSet(), 0

    class Text:
        pass

    async def ask():
        held.add(text := Text())
        with suppress(TimeoutError):
            await batcher(text, timeout=500)

    gc.disable()
    try:
        async with at.Batcher(clock.model, 40, length=lambda _: 10) as batcher, asyncio.TaskGroup() as tasks:
            for _ in range(100):
                for _ in range(20):
                    tasks.create_task(ask())
                await clock.advance(100)
                clock.batches.clear()
                most = max(most, len(held))
            await clock.advance(500)
        clock.batches.clear()
        await turns()
        assert most < 100 and not held and batcher.stats().timed_out > 1500
    finally:
        gc.enable()


async def test_stats_tell_the_time_in_the_queue_from_the_time_in_the_function(clock):
    async with at.Batcher(clock.model, 1) as batcher:
        await start(batcher, 1, 2, 3)
        await clock.advance(300)
    stats = batcher.stats()
    assert (stats.queue_time.p50, stats.queue_time.max) == (100, 200)
    assert (stats.function_time.max, stats.latency.max) == (100, 300)


async def test_a_bad_timeout_is_named_and_an_infinite_one_is_none():
    async with at.Batcher(list, 4) as batcher:
        *bad, good = await outcomes(batcher(1, timeout) for timeout in ("1", -1, math.nan, math.inf))
    assert all("timeout must be" in str(error) for error in bad) and good == 1
