"""`Batcher`: every caller gets exactly one answer or error."""

import asyncio
import contextvars
import dataclasses
import gc
import json
import math
import random
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import aiotensor as at
from tests.pipeline.stages import asynchronous, every_call, turns, until
from tests.serving.batchers import Model, double, no_thread_is_left, outcomes, start  # noqa: F401


class TestBatches:
    @every_call
    async def test_each_caller_gets_its_own_answer(self, kind):
        async with at.Batcher(kind(double), 4) as batcher:
            assert await outcomes(map(batcher, range(10))) == [2 * item for item in range(10)]
        stats = batcher.stats()
        assert (stats.answered, stats.batches, stats.pending, stats.failed) == (10, 3, 0, 0)
        assert (stats.batch_size.p50, stats.batch_size.max) == (4, 4)
        assert 0 < stats.latency.p50 <= stats.latency.p99 <= stats.latency.max
        assert json.loads(json.dumps(dataclasses.asdict(stats)))["batch_size"]["p99"] == 4

    async def test_a_plain_function_runs_off_the_loop_and_in_no_callers_context(self):
        user = contextvars.ContextVar("user", default="nobody")
        async with at.Batcher(lambda _: [(threading.get_ident(), user.get())], 1) as batcher:
            user.set("first caller")
            thread, seen = await batcher(0)
        assert thread != threading.get_ident() and seen == "nobody"

    async def test_an_array_or_a_tensor_is_split_into_rows(self, rt):
        async with at.Batcher(np.stack, 4) as arrays, at.Batcher(rt.stack, 4) as tensors:
            rows = [np.full(3, number) for number in range(3)]
            np.testing.assert_equal(await outcomes(map(arrays, rows)), rows)
            np.testing.assert_equal([await row.numpy() for row in await outcomes(map(tensors, rows))], rows)

    async def test_a_batch_keeps_filling_until_the_function_is_free(self):
        model = Model()
        async with at.Batcher(model, 3) as batcher:
            tasks = [task for item in range(6) for task in await start(batcher, item)]
            model.gate.set()
            await outcomes(tasks)
        assert model.batches == [[0], [1, 2, 3], [4, 5]]

    async def test_a_full_batch_leaves_at_once_and_a_short_one_waits(self):
        model = Model()
        model.gate.set()
        async with at.Batcher(model, 2, max_wait=3600) as batcher:
            *full, short = await start(batcher, 0, 1, 2)
            assert await outcomes(full) == [0, 2]
            await turns()
            assert model.batches == [[0, 1]]
        assert await short == 4  # closing sent it off

    async def test_the_deadline_sends_a_short_batch_even_after_its_first_caller_left(self):
        async with at.Batcher(double, 100, max_wait=0.02) as batcher:
            assert await outcomes([batcher(1)]) == [2]
            (first,), second = await start(batcher, 2), await start(batcher, 3)
            first.cancel()
            assert await outcomes(second) == [6]

    async def test_by_weight_with_a_heavy_item_alone(self):
        model = Model()
        model.gate.set()
        async with at.Batcher(model, 10, weight=lambda item: item) as batcher:
            *_, negative, nan = await outcomes(
                map(batcher, [4, 6, 3, 25, 0, math.inf, 5, 6, 2, -1, math.nan])
            )
        assert model.batches == [[4, 6], [3], [25], [0], [math.inf], [5], [6, 2]]
        assert "weight gave -1" in str(negative) and "weight gave nan" in str(nan)

    async def test_concurrency_bounds_the_calls(self):
        model = Model()
        async with at.Batcher(model, 2, concurrency=3) as batcher:
            tasks = await start(batcher, *range(10))
            await turns()
            assert model.batches == [[0, 1], [2, 3], [4, 5]]
            model.gate.set()
            assert await outcomes(tasks) == list(range(0, 20, 2))

    async def test_plain_calls_run_side_by_side(self):
        together = threading.Barrier(3, timeout=10)
        async with at.Batcher(lambda _: [together.wait()], 1, concurrency=3) as batcher:
            assert sorted(await outcomes(map(batcher, range(3)))) == [0, 1, 2]

    def test_it_may_be_made_outside_a_loop_and_used_on_one_after_another(self):
        batcher = at.Batcher(asynchronous(double), 4, max_wait=0.001)
        assert [asyncio.run(batcher(1)), at.run(batcher(2))] == [2, 4]

    async def test_a_second_loop_is_refused_while_the_first_has_callers(self):
        model = Model()
        async with at.Batcher(model, 4) as batcher:
            tasks = await start(batcher, 1)
            with pytest.raises(RuntimeError, match="another event loop"):
                await asyncio.to_thread(asyncio.run, batcher(2))
            model.gate.set()
            assert await outcomes(tasks) == [2]


class TestOverload:
    async def test_max_pending_is_exact_even_after_a_fast_spell(self):
        model = Model()
        async with at.Batcher(model, 3, max_pending=8, concurrency=2) as batcher:
            model.gate.set()
            for _ in range(100):
                assert await outcomes(map(batcher, range(8))) == list(range(0, 16, 2))
            model.gate.clear()
            tasks = await start(batcher, *range(50))
            assert [task.done() for task in tasks] == [False] * 8 + [True] * 42
            tasks[7].cancel()
            await turns()
            tasks += await start(batcher, 50, 51)
            assert (batcher.stats().pending, batcher.stats().refused, batcher.stats().cancelled) == (8, 43, 1)
            model.gate.set()
            results = await outcomes(tasks)
        assert results[50] == 100 and all(type(r) is asyncio.QueueFull for r in [*results[8:50], results[51]])

    async def test_a_caller_who_gives_up_costs_no_compute_no_place_and_no_memory(self):
        model = Model()
        async with at.Batcher(model, 2) as batcher:

            async def answered_first():
                await batcher(0)
                late.cancel()  # in the very turn in which the next batch is taken

            running = asyncio.create_task(answered_first())
            await turns()
            item = weakref.ref(array := np.ones(3))
            early, first, late, second = await start(batcher, array, 1, 2, 3)
            early.cancel()
            await turns()
            del array, early
            assert item() is None
            model.gate.set()
            await running
            assert await outcomes([first, second]) == [2, 6]
        assert model.batches == [[0], [1, 3]]

    async def test_a_caller_who_gives_up_in_a_running_batch_harms_no_other(self):
        model = Model()
        async with at.Batcher(model, 2) as batcher:
            leaving, staying = await start(batcher, 1, 2)
            leaving.cancel()
            model.gate.set()
            assert await staying == 4


class TestErrors:
    @every_call
    async def test_without_isolate_an_error_goes_to_its_whole_batch_and_no_other(self, kind):
        async with at.Batcher(kind(double), 2, isolate=False) as batcher:
            first, second, third = await outcomes(map(batcher, [1, -1, 2]))
        assert type(first) is type(second) is ArithmeticError and third == 4
        assert (batcher.stats().failed, batcher.stats().retries) == (2, 0)

    @every_call
    async def test_each_caller_gets_only_its_own_error(self, kind):
        items = [*range(20), -7, *range(10), -9]
        async with at.Batcher(kind(double), 32) as batcher:
            results = await outcomes(map(batcher, items))
        assert repr(results) == repr([ArithmeticError(item) if item < 0 else 2 * item for item in items])
        assert results[20].__context__ is None is results[-1].__context__

    async def test_one_bad_item_costs_two_calls_for_each_halving(self):
        async with at.Batcher(double, 64) as batcher:
            await outcomes(map(batcher, [*range(40), -1, *range(23)]))
        assert (batcher.stats().failed, batcher.stats().retries) == (1, 12)

    @pytest.mark.parametrize("error", [TimeoutError, ConnectionResetError])
    async def test_an_error_that_no_item_caused_fails_the_batch_once(self, error):
        def fn(_):
            raise error

        async with at.Batcher(fn, 8) as batcher:
            assert list(map(type, await outcomes(map(batcher, range(8))))) == [error] * 8
        assert (batcher.stats().retries, batcher.stats().timed_out) == (0, 0)

    async def test_halves_go_before_the_queue_and_without_callers_who_left(self):
        model = Model()
        async with at.Batcher(model, 4) as batcher:
            tasks = await start(batcher, 1, -1, 2, 3, -5)
            tasks.pop(2).cancel()
            model.gate.set()
            results = await outcomes(tasks)
        assert list(map(repr, results)) == ["2", "ArithmeticError(-1)", "6", "ArithmeticError(-5)"]
        assert model.batches == [[1, -1, 2, 3], [1, -1], [1], [-1], [3], [-5]]
        assert (batcher.stats().batches, batcher.stats().retries) == (2, 4)

    async def test_an_answer_that_is_an_exception_is_raised_to_its_caller(self):
        async with at.Batcher(list, 4) as batcher:
            with pytest.raises(KeyError):
                await batcher(KeyError())
            for odd in StopIteration(), asyncio.CancelledError(), SystemExit():
                with pytest.raises(RuntimeError) as caught:
                    await batcher(odd)
                assert caught.value.__cause__ is odd

    @every_call
    @pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
    async def test_an_error_that_would_mislead_the_caller_is_wrapped(self, kind, error):
        def fn(_):
            raise error

        async with at.Batcher(kind(fn), 4) as batcher:
            assert list(map(type, await outcomes(map(batcher, range(2))))) == [RuntimeError] * 2

    @pytest.mark.parametrize("isolate", [False, True])
    @pytest.mark.parametrize(
        ("fn", "error", "message"),
        [
            (lambda items: items[1:], ValueError, "given 3 items, but returned 2 answers"),
            (lambda items: np.zeros(4), ValueError, "given 3 items, but returned 4 answers"),
            (lambda items: items.pop() and items, ValueError, "given 3 items, but returned 2 answers"),
            (lambda items: None, TypeError, "it returned NoneType"),
            (iter, TypeError, "it returned list_iterator"),
            (lambda items: "abc", TypeError, "it returned str"),
            (lambda items: [np.zeros((3, 5))], ValueError, "ONNX Runtime, pick one or return list(zip("),
            (dict.fromkeys, TypeError, "it returned dict"),
            (lambda items: (items, np.array(items), items), TypeError, "return list(zip(*outputs))"),
        ],
    )
    async def test_a_wrong_number_of_answers_fails_every_caller(self, fn, error, message, isolate):
        async with at.Batcher(fn, 3, isolate=isolate) as batcher:
            results = await outcomes(map(batcher, [1, 2, 3]))
        assert all(type(result) is error and message in str(result) for result in results)

    @pytest.mark.parametrize(
        ("library", "kind"),
        [("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "table"), ("pyarrow", "record_batch")],
    )
    async def test_a_table_is_refused_though_it_has_a_column_for_each_caller(self, library, kind):
        make = getattr(pytest.importorskip(library), kind)
        async with at.Batcher(lambda items: make({"cat": items, "dog": items}), 2) as batcher:
            results = await outcomes(map(batcher, [1, 2]))
        assert all(type(result) is TypeError and "Return its rows" in str(result) for result in results)

    @pytest.mark.parametrize("isolate", [False, True])
    @pytest.mark.parametrize("second", [np.array, list])
    async def test_a_list_of_as_many_outputs_as_callers_is_never_taken_for_answers(self, second, isolate):
        async with at.Batcher(lambda items: [np.array(items), second(items)], 2, isolate=isolate) as batcher:
            results = await outcomes(map(batcher, range(6)))
        assert all(isinstance(result, Exception) and "zip(*outputs)" in str(result) for result in results)

    async def test_answers_that_look_like_outputs_are_told_apart_once(self):
        async with at.Batcher(lambda items: [np.full(4, item) for item in items], 4) as batcher:
            results = await outcomes(map(batcher, range(12)))
        np.testing.assert_equal(results, [np.full(4, item) for item in range(12)])
        assert batcher.stats().retries == 2

    async def test_an_answer_may_have_a_shape_of_its_own_kind(self):
        async with at.Batcher(lambda items: [SimpleNamespace(shape=item) for item in items], 2) as batcher:
            assert [answer.shape for answer in await outcomes(map(batcher, [None, 3]))] == [None, 3]

    @every_call
    async def test_a_failed_batch_lets_go_of_its_memory_without_the_collector(self, kind):
        held = weakref.WeakSet()

        class Activations:
            pass

        def fn(_):
            held.add(activations := Activations())
            raise ArithmeticError(id(activations))

        async def ask():
            with pytest.raises(ArithmeticError):
                await batcher(0)

        gc.disable()
        try:
            async with at.Batcher(kind(fn), 2) as batcher:
                await asyncio.gather(ask(), ask())
            await turns()
            assert not held
        finally:
            gc.enable()

    @pytest.mark.parametrize("began", [False, True])
    async def test_cancelling_the_batchers_own_task_leaves_nobody_waiting(self, began):
        model = Model()
        async with at.Batcher(model, 1) as batcher:
            tasks = [asyncio.create_task(batcher(item)) for item in (1, 2)]
            await turns(5 if began else 1)
            next(task for task in asyncio.all_tasks() if task.get_name() == "aiotensor batcher").cancel()
            model.gate.set()
            first, second = await outcomes(tasks)
        assert second == 4 and ("cancelled from outside" in str(first) if began else first == 2)

    @pytest.mark.parametrize(
        ("options", "error"),
        [
            ({"fn": None}, TypeError),
            ({"max_size": 0}, ValueError),
            ({"max_size": 2.0}, TypeError),
            ({"max_wait": None}, TypeError),
            ({"max_wait": -1}, ValueError),
            ({"max_pending": 0}, ValueError),
            ({"weight": asyncio.sleep}, TypeError),
            ({"length": asyncio.sleep}, TypeError),
            ({"length": 5}, TypeError),
            ({"concurrency": 0}, ValueError),
            ({"isolate": "no"}, TypeError),
        ],
    )
    def test_bad_arguments_are_named(self, options, error):
        with pytest.raises(error, match=f"Batcher: {next(iter(options))} must"):
            at.Batcher(**{"fn": double, "max_size": 2} | options)


class TestClosing:
    async def test_closing_answers_who_waits_and_refuses_who_comes(self):
        model = Model()
        batcher = at.Batcher(model, 2, max_wait=math.inf)
        tasks = await start(batcher, 1, 2, 3)
        closing = asyncio.create_task(batcher.aclose())
        await turns()
        with pytest.raises(at.ClosedError):
            await batcher(4)
        assert closing.cancel()
        model.gate.set()
        assert await outcomes(tasks) == [2, 4, 6]
        await batcher.aclose()
        assert asyncio.all_tasks() == {asyncio.current_task()}

    def test_a_loop_that_ends_in_the_middle_of_a_batch_leaves_nothing(self):
        async def main():
            return await start(at.Batcher(Model(), 2, max_wait=60), 1, 2, 3)

        assert all(task.cancelled() for task in asyncio.run(main()))

    @pytest.mark.parametrize("seed", range(10))
    async def test_random_traffic_gets_exactly_one_outcome_each(self, seed):
        choose, running = random.Random(seed), 0

        async def fn(items):
            nonlocal running
            running += 1
            try:
                assert running <= 2 and 0 < len(items) <= 4
                await turns(choose.randrange(8))
            finally:  # closing cancels a call whose callers have all gone
                running -= 1
            return double(items)

        tasks = {}
        options = {
            "max_wait": choose.choice([0, 0.001]),
            "max_pending": 12,
            "concurrency": 2,
            "length": choose.choice([None, lambda item: 1 + item % 2]),
        }
        async with at.Batcher(fn, 4, **options) as batcher:
            for number in range(1, 300):
                item = -number if choose.random() < 0.1 else number
                tasks[item] = asyncio.create_task(batcher(item, choose.choice([None, 0, 0.002, 60])))
                if choose.random() < 0.2:
                    choose.choice(list(tasks.values())[-8:]).cancel()
                await turns(choose.randrange(4))
        await until(lambda: all(task.done() for task in tasks.values()))
        refusals = asyncio.CancelledError, asyncio.QueueFull, at.ClosedError, TimeoutError
        for item, result in zip(tasks, await outcomes(tasks.values()), strict=True):
            expected = 2 * item if item > 0 else ArithmeticError(item)
            assert isinstance(result, refusals) or repr(result) == repr(expected)
        assert batcher.stats().pending == 0 < batcher.stats().answered
