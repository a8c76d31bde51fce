"""Pipeline's rules. `collect` and `collect_until` also check that no task or thread is left behind."""

import asyncio
import contextvars
import dataclasses
import functools
import gc
import inspect
import itertools
import random
import subprocess
import sys
import threading
import time
import weakref

import pytest

from aiotensor.data.pipeline import Pipeline


def leftovers():
    tasks = [task.get_name() for task in asyncio.all_tasks()]
    threads = [thread.name for thread in threading.enumerate()]
    ours = ("aiotensor pipeline", "aiotensor source", "aiotensor map(")
    return [name for name in tasks + threads if name.startswith(ours)]


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.001)


async def turns(count=50):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.fixture(autouse=True)
def without_the_collector():
    """Cleanup must not depend on the cycle collector."""
    gc.disable()
    yield
    gc.enable()


async def collect(pipeline):
    items = [item async for item in pipeline]
    assert leftovers() == []
    return items


async def collect_until(error_type, pipeline, match=None):
    items = []
    with pytest.raises(error_type, match=match) as caught:
        async for item in pipeline:
            items.append(item)
    assert leftovers() == []
    return items, caught.value


def generate(items):
    yield from items


async def stream(items):
    for item in items:
        yield item


async def drain(queue):
    while (item := await queue.get()) is not None:
        yield item


def plain(fn):
    return fn


def asynchronous(fn):
    async def call(item):
        await asyncio.sleep(0)
        return fn(item)

    return call


def returning_awaitable(fn):
    return lambda item: asynchronous(fn)(item)


def failing_at(bad, error=ValueError):
    def check(item):
        if item == bad:
            raise error(item)
        return item

    return check


every_source = pytest.mark.parametrize("source", [list, generate, stream])
every_call = pytest.mark.parametrize("kind", [plain, asynchronous, returning_awaitable])


class TestMap:
    @every_source
    @every_call
    @pytest.mark.parametrize("count", [0, 1, 256, 700])
    async def test_results_keep_the_order_of_the_source(self, source, kind, count):
        pipeline = Pipeline(source(range(count))).map(kind(lambda x: -x), 3).prefetch(2)
        assert await collect(pipeline) == [-x for x in range(count)]

    async def test_async_partials_and_objects_are_called_on_the_loop(self):
        async def add(amount, item):
            return item + amount

        class Double:
            async def __call__(self, item):
                return 2 * item

        threads = set(threading.enumerate())
        pipeline = Pipeline(range(1000)).map(functools.partial(add, 1)).map(functools.partial(Double()))
        async with pipeline:
            items = aiter(pipeline)
            assert [await anext(items), await anext(items)] == [2, 4]
            assert set(threading.enumerate()) <= threads

    async def test_threads_run_side_by_side_in_the_callers_context(self):
        variable = contextvars.ContextVar("variable")
        variable.set("seen")
        together = threading.Barrier(4, timeout=10)

        def meet(_):
            together.wait()
            return threading.get_ident(), variable.get()

        results = set(await collect(Pipeline(range(12)).map(meet, 4)))
        assert [value for _, value in results] == ["seen"] * 4

    @pytest.mark.parametrize("wrap", [plain, lambda fn: lambda item: fn(item)])
    @pytest.mark.parametrize("concurrency", [1, 5, 40])
    async def test_concurrency_is_reached_and_not_passed(self, wrap, concurrency):
        gate, entered = asyncio.Event(), []

        async def hold(item):
            entered.append(item)
            await gate.wait()

        consumer = asyncio.create_task(collect(Pipeline(range(100)).map(wrap(hold), concurrency)))
        await until(lambda: len(entered) >= concurrency)
        await turns()
        assert len(entered) == concurrency
        gate.set()
        assert len(await consumer) == 100

    async def test_unordered_results_pass_a_slow_item(self):
        gate = asyncio.Event()

        async def hold_first(item):
            if item == 0:
                await gate.wait()
            return item

        items = aiter(Pipeline(range(20)).map(hold_first, 2, ordered=False))
        assert [await anext(items) for _ in range(19)] == list(range(1, 20))
        gate.set()
        assert await collect(items) == [0]

    @pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
    async def test_under_an_eager_task_factory(self):
        loop = asyncio.get_running_loop()
        loop.set_task_factory(asyncio.eager_task_factory)
        try:
            assert await collect(Pipeline(stream(range(99))).map(asynchronous(abs), 4)) == [*range(99)]
        finally:
            loop.set_task_factory(None)

    @pytest.mark.parametrize("seed", range(25))
    async def test_random_pipelines_match_a_plain_loop(self, seed):
        rng = random.Random(seed)
        expected = list(range(rng.randrange(900)))
        pipeline = Pipeline(rng.choice([list, generate, stream])(list(expected)))
        for _ in range(rng.randrange(1, 6)):
            n = rng.randrange(1, 9)
            kind = rng.choice([plain, asynchronous, returning_awaitable])
            match rng.randrange(3):
                case 0:
                    pipeline = pipeline.prefetch(n)
                case 1:
                    pipeline = pipeline.batch(n).map(kind(sum), n)
                    expected = [sum(expected[i : i + n]) for i in range(0, len(expected), n)]
                case 2:
                    pipeline = pipeline.map(kind(lambda x: x + 7 // (x % 5)), n, on_error=id)
                    expected = [x + 7 // (x % 5) for x in expected if x % 5]
        assert await collect(pipeline) == expected


class TestBounds:
    @pytest.mark.parametrize("source", [generate, stream])
    @every_call
    async def test_a_consumer_that_stops_asking_stops_the_source(self, source, kind):
        counter = itertools.count()
        async with Pipeline(source(counter)).map(kind(abs), 2).batch(4).prefetch(3) as pipeline:
            items = aiter(pipeline)
            await anext(items)
            await until(
                lambda: (
                    [stage.queued >= stage.capacity for stage in pipeline.stats().stages[1:]] == [True] * 3
                )
            )
            await turns()
            source_stage, map_stage, _, prefetch = pipeline.stats().stages
            assert prefetch.queued == 3
            # One batch was taken, one is in `batch` and three are prefetched.
            assert 20 <= map_stage.items <= 20 + 256
            assert source_stage.items <= map_stage.items + 256

    async def test_slow_items_never_widen_the_window(self):
        alive, most = weakref.WeakSet(), 0

        class Large:
            pass

        def make(_):
            time.sleep(0.003)
            alive.add(item := Large())
            return item

        async for _ in Pipeline(range(20)).map(make):
            await asyncio.sleep(0.006)
            most = max(most, len(alive))
        assert most <= 3

    async def test_prefetch_keeps_threads_working_while_the_loop_is_held(self):
        reached = threading.Event()
        async with Pipeline(range(100)).map(lambda x: x == 8 and reached.set()).prefetch(8) as pipeline:
            async for _ in pipeline:
                assert reached.wait(10)
                break

    async def test_a_source_that_blocks_does_not_hold_the_loop(self):
        gate = threading.Event()

        def blocking():
            yield 1
            yield gate.wait(10)

        items = aiter(Pipeline(blocking()))
        assert await anext(items) == 1
        gate.set()
        assert await collect(items) == [True]

    @pytest.mark.parametrize("slow", ["consumer", "source", "fn", "weight"])
    async def test_the_loop_gets_a_turn_when_items_are_always_ready(self, slow):
        turn, seen = 0, []

        def tick():
            nonlocal turn, handle
            turn += 1
            handle = asyncio.get_running_loop().call_soon(tick)

        def work(where):
            if where == slow:
                seen.append(turn)
                time.sleep(0.001)
            return 1

        async def source():
            for _ in range(30):
                yield work("source")

        async def fn(_):
            return work("fn")

        handle = asyncio.get_running_loop().call_soon(tick)
        pipeline = Pipeline(source()).prefetch(30).map(fn).batch(1, weight=lambda _: work("weight"))
        async for _ in pipeline.prefetch(30):
            work("consumer")
        handle.cancel()
        # The pump may be run by the source, by the consumer and by the loop in one turn.
        assert max(map(seen.count, seen)) <= (3 if slow == "weight" else 1)


class TestBatch:
    @every_source
    async def test_by_count(self, source):
        assert await collect(Pipeline(source(range(7))).batch(3)) == [[0, 1, 2], [3, 4, 5], [6]]
        assert await collect(Pipeline(source(range(600))).batch(600)) == [list(range(600))]

    async def test_by_weight_with_an_overweight_item_alone(self):
        pipeline = Pipeline([4, 6, 3, 25, 0, 11, 5, 6, 2]).batch(10, weight=lambda x: x)
        assert await collect(pipeline) == [[4, 6], [3], [25], [0], [11], [5], [6, 2]]

    @pytest.mark.parametrize("bad", [-1, float("nan")])
    async def test_a_bad_weight_is_an_error_in_its_place(self, bad):
        pipeline = Pipeline([1, 2, bad, 3]).batch(10, weight=lambda x: x)
        assert (await collect_until(ValueError, pipeline, f"weight gave {bad}"))[0] == [[1, 2]]

    async def test_the_deadline_runs_from_the_first_item(self):
        async def trickle():
            await asyncio.sleep(0.03)  # Waiting for a first item gives no empty batch.
            for item in itertools.count():
                yield item
                await asyncio.sleep(0.002)  # A deadline that each item renewed would never pass.

        async with Pipeline(trickle()).batch(10**6, max_wait=0.02) as pipeline:
            assert (await asyncio.wait_for(anext(aiter(pipeline)), 10))[0] == 0

    async def test_a_full_batch_does_not_wait_for_its_deadline(self):
        queue = asyncio.Queue()
        for item in (2, 3):
            queue.put_nowait(item)
        async with Pipeline(drain(queue)).batch(5, max_wait=3600, weight=int) as pipeline:
            assert await asyncio.wait_for(anext(aiter(pipeline)), 10) == [2, 3]

    @every_source
    async def test_an_endless_supply_does_not_defeat_the_deadline(self, source):
        endless = range(10**12) if source is list else source(itertools.count())
        async with Pipeline(endless).batch(10**12, max_wait=0) as pipeline:
            assert (await asyncio.wait_for(anext(aiter(pipeline)), 5))[0] == 0

    async def test_an_overdue_batch_grows_while_the_next_stage_is_busy(self):
        queue, gate, calls = asyncio.Queue(), asyncio.Event(), []

        async def model(batch):
            calls.append(batch)
            await gate.wait()
            return batch

        consumer = asyncio.create_task(collect(Pipeline(drain(queue)).batch(8, max_wait=0).map(model)))
        queue.put_nowait(0)
        await until(lambda: calls)
        for item in (1, 2, 3):
            queue.put_nowait(item)
            await turns()
        gate.set()
        await until(lambda: len(calls) == 2)
        queue.put_nowait(None)
        assert await consumer == [[0], [1, 2, 3]]

    async def test_a_backlog_goes_out_in_full_batches(self):
        queue = asyncio.Queue()
        for item in [*range(96), None]:
            queue.put_nowait(item)
        assert list(map(len, await collect(Pipeline(drain(queue)).batch(32, max_wait=0)))) == [32] * 3

    async def test_deadlines_and_cancelled_waits_lose_no_item(self):
        rng = random.Random(0)

        async def bursts():
            for item in range(400):
                yield item
                await turns(rng.randrange(6))

        items, got, cancelled = aiter(Pipeline(bursts()).batch(5, max_wait=0).map(asynchronous(list))), [], 0
        while len(got) < 400:
            waiting = asyncio.ensure_future(anext(items))
            await turns(rng.randrange(8))
            cancelled += waiting.cancel()
            await asyncio.wait([waiting])
            got += [] if waiting.cancelled() else waiting.result()
        assert got == list(range(400))
        assert cancelled
        assert await collect(items) == []


class TestErrors:
    @every_source
    @every_call
    async def test_an_error_comes_in_its_place_after_a_partial_batch(self, source, kind):
        pipeline = Pipeline(source(range(999))).map(kind(failing_at(5)), 4).batch(3).map(tuple).prefetch(9)
        items, error = await collect_until(ValueError, pipeline)
        assert (items, error.args) == ([(0, 1, 2), (3, 4)], (5,))

    async def test_the_earliest_item_wins_over_the_earliest_failure(self):
        second_failed = asyncio.Event()

        async def fail(item):
            if item == 0:
                await second_failed.wait()
                await turns()
            second_failed.set()
            raise ValueError(item)

        assert (await collect_until(ValueError, Pipeline(range(9)).map(fail, 2)))[1].args == (0,)

    async def test_an_unordered_error_cancels_the_calls_before_it(self):
        async def fail_or_hang(item):
            await (asyncio.Event().wait() if item == 0 else turns())
            raise ValueError(item)

        assert (await collect_until(ValueError, Pipeline(range(9)).map(fail_or_hang, 2, False)))[0] == []

    async def test_no_call_starts_after_a_failure(self):
        calls = []
        await collect_until(
            ValueError, Pipeline(range(99)).map(lambda x: calls.append(x) or failing_at(3)(x)).prefetch(50)
        )
        assert calls == [0, 1, 2, 3]

    @pytest.mark.parametrize("source", [generate, stream])
    async def test_a_sources_error_passes_by_on_error(self, source):
        told = []
        pipeline = Pipeline(source(map(failing_at(3), range(9)))).map(abs, on_error=told.append).batch(2)
        assert (await collect_until(ValueError, pipeline))[0] == [[0, 1], [2]]
        assert told == []

    @every_call
    @pytest.mark.parametrize("handler", [plain, asynchronous])
    async def test_on_error_is_told_and_the_item_skipped(self, kind, handler):
        told = []
        pipeline = Pipeline(range(5)).map(kind(failing_at(2)), 2, on_error=handler(told.append))
        assert await collect(pipeline) == [0, 1, 3, 4]
        assert [error.args for error in told] == [(2,)]
        assert pipeline.stats().stages[1].failed == 1

    @pytest.mark.parametrize("handler", [plain, asynchronous])
    async def test_on_error_may_raise(self, handler):
        pipeline = Pipeline(range(9)).map(failing_at(2), 3, on_error=handler(lambda _: {}["stop"]))
        assert (await collect_until(KeyError, pipeline))[0] == [0, 1]

    async def test_on_error_may_raise_an_error_that_takes_no_attributes(self):
        @dataclasses.dataclass(frozen=True)
        class Frozen(Exception):
            pass

        def give_up(_):
            raise Frozen

        items, raised = await collect_until(Frozen, Pipeline(range(9)).map(failing_at(2), on_error=give_up))
        assert items == [0, 1] and raised.__context__ is not None

    @every_call
    @pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
    async def test_errors_that_look_like_an_ending_are_wrapped(self, kind, error):
        items, raised = await collect_until(RuntimeError, Pipeline(range(9)).map(kind(failing_at(2, error))))
        assert items == [0, 1]
        assert isinstance(raised.__cause__, error)
        assert await collect(Pipeline(range(4)).map(kind(failing_at(2, error)), on_error=id)) == [0, 1, 3]

    @pytest.mark.parametrize("source", [generate, stream])
    async def test_a_source_that_raises_cancelled_error(self, source):
        pipeline = Pipeline(source(map(failing_at(2, asyncio.CancelledError), range(9))))
        assert (await collect_until(RuntimeError, pipeline, "source raised CancelledError"))[0] == [0, 1]

    async def test_a_call_that_cancels_its_own_task(self):
        async def cancel(_):
            asyncio.current_task().cancel()
            await asyncio.sleep(0)

        await collect_until(RuntimeError, Pipeline(range(9)).map(cancel), "cancelled from outside")

    async def test_a_stuck_thread_does_not_hide_an_error(self):
        entered, gate = threading.Event(), threading.Event()

        def stuck():
            yield 0
            entered.set()
            gate.wait(30)

        async with Pipeline(stuck()).map(lambda x: entered.wait(10) / x) as pipeline:
            with pytest.raises(ZeroDivisionError):
                await asyncio.wait_for(anext(aiter(pipeline)), 10)
            gate.set()
        assert leftovers() == []

    async def test_a_thread_that_cannot_start(self, monkeypatch):
        def refuse(_):
            raise RuntimeError("can't start new thread")

        monkeypatch.setattr(threading.Thread, "start", refuse)
        await collect_until(RuntimeError, Pipeline(range(9)).map(abs), "can't start")


class TestStopping:
    @every_call
    @pytest.mark.parametrize("source", [generate, stream])
    @pytest.mark.parametrize("way", ["break", "raise", "cancel", "async with"])
    async def test_leaving_stops_everything_and_closes_the_source(self, kind, source, way):
        generator = source(itertools.count())
        pipeline = Pipeline(generator).map(kind(abs), 3).batch(2, max_wait=60).prefetch(2)
        begun = asyncio.Event()

        async def consume():
            async for _ in pipeline:
                begun.set()
                if way == "raise":
                    raise KeyError
                if way != "cancel":
                    break
            if way == "async with":
                async with pipeline:
                    pass
                assert leftovers() == []

        consumer = asyncio.create_task(consume())
        await begun.wait()
        if way == "cancel":
            consumer.cancel()
        await asyncio.wait([consumer])
        await until(lambda: not leftovers())
        assert (generator.ag_frame if inspect.isasyncgen(generator) else generator.gi_frame) is None
        assert consumer.cancelled() if way == "cancel" else (consumer.exception() is None) != (way == "raise")

    @pytest.mark.parametrize("reading", [True, False])
    async def test_the_sources_cleanup_may_await(self, reading):
        cleaned = []

        async def source():
            try:
                while True:
                    yield 1
                    if reading:
                        await asyncio.Event().wait()
            finally:
                await turns()
                cleaned.append(True)

        async with Pipeline(Pipeline(source())) as pipeline:
            await anext(aiter(pipeline.prefetch(1)))
        assert cleaned
        assert leftovers() == []

    async def test_aclose_raises_what_closing_the_source_raised(self):
        def source():
            try:
                yield from itertools.count()
            finally:
                raise OSError("flush")

        items = aiter(Pipeline(source()))
        await anext(items)
        with pytest.raises(OSError, match="flush"):
            await items.aclose()
        await items.aclose()
        assert await collect(items) == []

    async def test_aclose_ends_a_waiting_consumer(self):
        pipeline = Pipeline(drain(asyncio.Queue())).batch(2)
        consumer = asyncio.create_task(collect(pipeline))
        await turns()
        await pipeline.aclose()
        assert await consumer == []

    async def test_aclose_waits_for_a_running_thread_even_if_cancelled_once(self):
        entered, gate = threading.Event(), threading.Event()
        pipeline = Pipeline(range(9)).map(lambda x: x and (entered.set() or gate.wait(10)))
        items = aiter(pipeline)
        await anext(items)
        await until(entered.is_set)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pipeline.aclose(), 0.01)
        gate.set()
        await pipeline.aclose()
        assert leftovers() == []

    async def test_a_timeout_leaves_the_pass_running(self):
        queue = asyncio.Queue()
        items = aiter(Pipeline(drain(queue)).batch(2))
        queue.put_nowait("a")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(items), 0.01)
        queue.put_nowait("b")
        queue.put_nowait(None)
        assert await collect(items) == [["a", "b"]]

    async def test_consumers_that_share_a_pass_get_each_item_once(self):
        items = aiter(Pipeline(range(500)).map(asynchronous(abs), 4))
        assert sorted(itertools.chain(*await asyncio.gather(collect(items), collect(items)))) == [*range(500)]

    @pytest.mark.parametrize("runner", ["asyncio", "uvloop"])
    def test_a_pass_left_open_ends_with_its_loop(self, runner):
        script = f"""
import asyncio, itertools, threading, {runner}
from aiotensor.data.pipeline import Pipeline
async def main(kept):
    kept.append(aiter(Pipeline(itertools.count()).map(abs, 2).map(lambda x: asyncio.sleep(0), 2).prefetch(4)))
    await anext(kept[0])
kept = []
{runner}.run(main(kept))
print(threading.active_count())
"""
        done = subprocess.run([sys.executable, "-X", "dev", "-c", script], capture_output=True, timeout=60)
        assert (done.returncode, done.stdout, done.stderr) == (0, b"1\n", b"")


class TestPasses:
    async def test_a_source_that_starts_afresh_can_be_read_again(self):
        class Indexed:
            def __getitem__(self, index):
                return [0, -1, -2][index]

        class Streamed:
            def __aiter__(self):
                return stream(range(3))

        for source in (range(3), Indexed(), Streamed()):
            async with Pipeline(source).map(abs) as pipeline:
                async for _ in pipeline:
                    break
            assert await collect(pipeline) == await collect(pipeline) == [0, 1, 2]

    @pytest.mark.parametrize("source", [iter, generate, stream])
    async def test_a_one_shot_source_is_refused_the_second_time(self, source):
        pipeline = Pipeline(source(range(3)))
        assert await collect(pipeline.batch(3)) == [[0, 1, 2]]
        await collect_until(RuntimeError, pipeline, "only once and is spent")

    @pytest.mark.parametrize("source", [generate, stream])
    async def test_a_generator_that_another_pipeline_spent(self, source):
        generator = source(range(3))
        await collect(Pipeline(generator))
        await collect_until(RuntimeError, Pipeline(generator), "only once and is spent")

    @pytest.mark.parametrize(
        ("build", "error", "message"),
        [
            (lambda p: Pipeline(3), TypeError, "iterable, not 3"),
            (lambda p: Pipeline(stream), TypeError, "call it"),
            (lambda p: p.map("abs"), TypeError, "fn must be callable, not 'abs'"),
            (lambda p: p.map(abs, 0), ValueError, "concurrency must be at least 1, not 0"),
            (lambda p: p.map(abs, True), TypeError, "concurrency must be an integer, not True"),
            (lambda p: p.map(abs, 1, "no"), TypeError, "ordered must be True or False, not 'no'"),
            (lambda p: p.map(abs, on_error="skip"), TypeError, "on_error must be callable, not 'skip'"),
            (lambda p: p.batch(2.5), TypeError, "size must be an integer, not 2.5"),
            (lambda p: p.batch(2, "1s"), TypeError, "max_wait must be seconds or None, not '1s'"),
            (lambda p: p.batch(2, float("nan")), ValueError, "0 or more seconds, not nan"),
            (lambda p: p.batch(2, weight=asyncio.sleep), TypeError, "sleep is async"),
            (lambda p: p.prefetch(-1), ValueError, "n must be at least 1, not -1"),
        ],
    )
    def test_bad_arguments_raise_at_the_call(self, build, error, message):
        with pytest.raises(error, match=message):
            build(Pipeline([]))


class TestStats:
    async def test_counts_and_table(self):
        pipeline = Pipeline(range(10)).map(abs, 2).map(abs).batch(4)
        assert pipeline.stats().bottleneck is None
        await collect(pipeline)
        stats = pipeline.stats()
        rows = [("source", 10), ("map(abs)", 10), ("map(abs) #2", 10), ("batch(4)", 3)]
        assert [(stage.name, stage.items) for stage in stats.stages] == rows
        assert stats.stages[-1].throughput == 3 / stats.elapsed
        assert stats == pipeline.stats()
        *table, summary = str(stats).splitlines()
        assert len(table) == 5 and len(set(map(len, table))) == 1
        assert summary.startswith(f"bottleneck: {stats.bottleneck}")
        with pytest.raises(dataclasses.FrozenInstanceError):
            stats.elapsed = 0

    @pytest.mark.parametrize("held", ["source", "map(first)", "map(second)", "consumer"])
    async def test_the_stage_that_is_held_is_the_bottleneck(self, held):
        gate = threading.Event()

        async def source():
            while True:
                yield await (asyncio.Event().wait() if held == "source" else asyncio.sleep(0))

        async def first(_):
            if held == "map(first)":
                await asyncio.Event().wait()

        def second(_):
            if held == "map(second)":
                gate.wait(30)

        async with Pipeline(source()).map(first, 2).map(second) as pipeline:
            items = aiter(pipeline)
            waiting = asyncio.ensure_future(anext(items, None))

            def settled():
                stats = pipeline.stats()
                names = [stage.name for stage in stats.stages]
                at = [*names, "consumer"].index(held)
                before, after = stats.stages[:at], stats.stages[at + 1 :]
                waits = [stage.blocked for stage in before] + [stage.starved for stage in after]
                return stats.bottleneck == held and min(waits) > 0.7

            await until(settled)
            gate.set()
        await waiting
