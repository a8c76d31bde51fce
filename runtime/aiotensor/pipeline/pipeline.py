"""`Pipeline`: describing the stages, and checking their arguments."""

import copy
import math
import numbers
import operator
import reprlib
import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Generic, Self, TypeVar, overload

from aiotensor.cancellation import finish, finish_if_cancelled
from aiotensor.pipeline.checks import as_seconds, check_callable, check_weight_function
from aiotensor.pipeline.functions import name_of
from aiotensor.pipeline.run import PipelineIterator, Run, StageSpec
from aiotensor.pipeline.stages.base import Stage
from aiotensor.pipeline.stages.batch import Batch
from aiotensor.pipeline.stages.map import Map
from aiotensor.pipeline.stages.prefetch import Prefetch
from aiotensor.pipeline.stages.source import Input
from aiotensor.pipeline.stats import PipelineStats, StageStats
from aiotensor.pipeline.task_group import TaskGroup

T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")


class Pipeline(Generic[T_co]):
    """Bounded stages over a plain or async iterable, read with `async for`.

    `map`, `batch` and `prefetch` each return a new pipeline and leave this one as it is. The stages run at
    the same time, and each holds only a few items, so a slow consumer slows the source. It needs no Runtime.

    Each `async for` is a *pass* of its own, which starts when its first item is asked for. Leaving the loop
    in any way stops the pass; leaving `async with` also waits until it has stopped. The first error stops
    the pass, and is raised to the consumer after the items before it.

    Args:
        source: An async iterable is read in a task, a built-in collection in place, and any other iterable
            on a thread. An iterator, such as a generator, gives one pass; a second raises RuntimeError.

    Example:
        pipeline = at.Pipeline(urls).map(download, concurrency=16).map(decode, concurrency=4).batch(32)
        async with pipeline:
            async for batch in pipeline:
                print(len(batch))
        print(pipeline.stats())  # which stage is the bottleneck
    """

    def __init__(self, source: AsyncIterable[T_co] | Iterable[T_co]) -> None:
        self._source = Input(source)
        self._specs: tuple[StageSpec, ...] = ()
        self._latest: Run | None = None
        # A set for each pipeline that this one was built on, and last its own. A pass joins them all, so
        # that closing a pipeline also closes those built on it.
        self._passes: tuple[weakref.WeakSet[Run], ...] = (weakref.WeakSet(),)

    @overload
    def map(
        self,
        fn: Callable[[T_co], Awaitable[R]],
        concurrency: int = 1,
        ordered: bool = True,
        on_error: Callable[[Exception], object] | None = None,
    ) -> "Pipeline[R]": ...

    @overload
    def map(
        self,
        fn: Callable[[T_co], R],
        concurrency: int = 1,
        ordered: bool = True,
        on_error: Callable[[Exception], object] | None = None,
    ) -> "Pipeline[R]": ...

    def map(
        self,
        fn: Callable[[T_co], Any],
        concurrency: int = 1,
        ordered: bool = True,
        on_error: Callable[[Exception], object] | None = None,
    ) -> "Pipeline[Any]":
        """Add a stage that calls `fn` on each item. It holds 2 * `concurrency` items.

        Behind a plain source, that bound grows up to 256 while items flow quickly.

        Args:
            fn: An async function runs on the loop, and a plain one on threads. An awaitable that a plain one
                returns is awaited on the loop.
            concurrency: How many calls may run at once.
            ordered: False gives results as they finish.
            on_error: Skips an item whose call raises, in place of stopping the pass. It is called on the
                loop with the error, and `error.item` is the item, unless the error has an `item` of its own.
                It may be async, and may raise to stop after all. It gets only this stage's errors.
        """
        check_callable("Pipeline.map", "fn", fn)
        concurrency = _count("map", "concurrency", concurrency)
        if not isinstance(ordered, bool):
            raise TypeError(f"Pipeline.map: ordered must be True or False, not {reprlib.repr(ordered)}")
        if on_error is not None:
            check_callable("Pipeline.map", "on_error", on_error)
        make = partial(Map, fn=fn, concurrency=concurrency, ordered=ordered, on_error=on_error)
        return self._then(f"map({name_of(fn)})", make)

    def batch(
        self, size: int, max_wait: float | None = None, weight: Callable[[T_co], float] | None = None
    ) -> "Pipeline[list[T_co]]":
        """Add a stage that gathers items into lists. The last, and the one before an error, may be short.

        To answer each item's caller, as a server does, use `Batcher`.

        Args:
            size: The items in a batch, or with `weight` the most total weight.
            max_wait: Offer a batch this many seconds after its first item, full or not. It goes on filling
                until the next stage is free to take it. None waits until it is full.
            weight: Gives an item's size, and is called on the loop, so keep it quick. An item that is
                heavier than `size` goes alone.
        """
        size = _count("batch", "size", size)
        if max_wait is not None:
            max_wait = as_seconds("Pipeline.batch", "max_wait", max_wait, "seconds or None")
            max_wait = None if math.isinf(max_wait) else max_wait
        if weight is not None:
            check_weight_function("Pipeline.batch", weight)
        return self._then(f"batch({size})", partial(Batch, size=size, max_wait=max_wait, weight=weight))

    def prefetch(self, n: int) -> "Pipeline[T_co]":
        """Add a queue of `n` items, so that the stage before it can work that much further ahead.

        Directly after a plain `map`, it keeps the threads working while the consumer blocks the loop.
        """
        n = _count("prefetch", "n", n)
        return self._then(f"prefetch({n})", partial(Prefetch, count=n))

    def _then(self, name: str, make: Callable[[str, TaskGroup, Stage], Stage]) -> "Pipeline[Any]":
        # The bottleneck is given by name, so no two stages may share one.
        twins = sum(taken.partition(" #")[0] == name for taken, _ in self._specs)
        longer = copy.copy(self)
        longer._specs = (*self._specs, (f"{name} #{twins + 1}" if twins else name, make))
        longer._passes = (*self._passes, weakref.WeakSet())
        longer._latest = None
        return longer

    def __aiter__(self) -> PipelineIterator[T_co]:
        return PipelineIterator(self._start)

    def _start(self) -> Run:
        self._latest = run = Run(self._source, self._specs)
        for passes in self._passes:
            passes.add(run)
        return run

    async def aclose(self) -> None:
        """End the passes under way, here and in pipelines built on this one, and wait for their cleanup.

        Items in flight are dropped, async calls are cancelled, and a source that is a generator is
        closed. A call on a thread cannot be interrupted, so it is waited for. A timeout ends only
        the wait; `async with` always waits. A source that can be read again may still be, afterwards.
        """
        await finish_if_cancelled(self._stop_passes().aclose())

    def _stop_passes(self) -> AsyncExitStack:
        """Closing the result waits for their cleanup."""
        closing = AsyncExitStack()
        for run in list(self._passes[-1]):
            run.stop()
            closing.push_async_callback(run.aclose)
        return closing

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await finish(self._stop_passes().aclose())

    def stats(self) -> PipelineStats:
        """The figures of the latest pass, whether it is running or has ended."""
        if self._latest is not None:
            return self._latest.stats()
        return PipelineStats((StageStats("source"), *(StageStats(name) for name, _ in self._specs)))

    def __repr__(self) -> str:
        source = f"Pipeline({type(self._source.iterable).__name__})"
        return f"<{'.'.join([source, *(name for name, _ in self._specs)])}>"


def _count(operation: str, name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"Pipeline.{operation}: {name} must be an integer, not {reprlib.repr(value)}")
    if value < 1:
        raise ValueError(f"Pipeline.{operation}: {name} must be at least 1, not {value}")
    return operator.index(value)
