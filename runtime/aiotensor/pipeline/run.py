"""One pass over a pipeline: pumping its stages, serving its consumer, and taking it down."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Generic, NoReturn, Self, TypeVar

from aiotensor.cancellation import finish_if_cancelled
from aiotensor.pipeline.receipts import Receipts
from aiotensor.pipeline.stages.base import Stage
from aiotensor.pipeline.stages.source import Input
from aiotensor.pipeline.stats import PipelineStats
from aiotensor.pipeline.task_group import TaskGroup

T_co = TypeVar("T_co", covariant=True)

# A stage's name, and what makes the stage from that name, the task group and the stage before it.
StageSpec = tuple[str, Callable[[str, TaskGroup, Stage], Stage]]

# The most seconds for which one call of `Run._pump` keeps the loop.
_PUMP_SECONDS = 0.0002

# An error waits this many seconds for the cleanup. A thread that is stuck must not hide it for good.
_ERROR_GRACE = 1.0

# A loop holds its tasks weakly, and a dropped pass still has to clean up.
_supervisors: set[asyncio.Task[None]] = set()


class Run:
    """One pass, made by its first `anext`.

    It holds no reference to the user's iterator, so that dropping the iterator can stop the pass.
    """

    def __init__(self, source: Input, specs: Sequence[StageSpec]) -> None:
        self._began = perf_counter()
        self._final_stats: PipelineStats | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._waiting_since = self._waited = 0.0
        self._closers = self._taken = 0
        self._downstream: Receipts | None = None
        self._cleanup_error: BaseException | None = None
        self._over = asyncio.Event()

        self.group = TaskGroup(self._pump, self._abort)
        self._stages = [source.start(self.group)]
        for name, make in specs:
            self._stages.append(make(name, self.group, self._stages[-1]))
        self._last = self._stages[-1]
        self.ready = self._last.ready
        self._supervisor = self._supervise()

    def _pump(self) -> None:
        """Step the stages until nothing moves, then wake the consumer if there is news."""
        last = self._last
        now = perf_counter()
        stop = now + _PUMP_SECONDS
        moved = True
        try:
            while moved and now < stop:
                moved = False
                for stage in self._stages:
                    if not stage.ended and stage.step():
                        moved = True
                now = perf_counter()
        except BaseException as error:  # No thread could be started, say, or Ctrl-C.
            last.end(error)
        if moved:
            self.group.wake()
        if self._waiters:
            last.flush_overdue()
        for stage in self._stages:
            stage.sample(now)
        if last.ended:
            self._over.set()
        if last.ready or last.ended:
            for waiter in self._waiters:
                if not waiter.done():
                    waiter.set_result(None)

    async def wait_for_item(self) -> None:
        """Wait for an item in `ready`, or raise what ends the pass. Safe to cancel: it takes nothing."""
        self._pump()
        while not self.ready:
            if self._last.ended:
                await self._conclude()
            if not self._waiters:
                self._waiting_since = perf_counter()
            waiter = self.group.loop.create_future()
            self._waiters.append(waiter)
            try:
                self._last.flush_overdue()
                if not self.ready:
                    await waiter
            finally:
                self._waiters.remove(waiter)
                if not self._waiters:
                    self._waited += perf_counter() - self._waiting_since

    def defer(self, downstream: Receipts) -> None:
        """Another pipeline reads this one, so an item has left only once it has left that."""
        self._downstream = downstream
        downstream.on_close(self._close_receipts)

    def count_taken(self, receipts: Receipts) -> None:
        """Tell the source how many of its items the consumer now has the results of."""
        self._taken = count = self._taken + 1
        for stage in reversed(self._stages):
            count = stage.inputs_of(count)
            receipts.are_in_order &= stage.keeps_order
        if self._downstream is None:
            receipts.have_left(count)
        else:
            self._downstream.add(partial(self._left_downstream, self._downstream, receipts, count))

    @staticmethod
    def _left_downstream(downstream: Receipts, receipts: Receipts, count: int) -> None:
        receipts.are_in_order &= downstream.are_in_order
        receipts.have_left(count)

    def close_receipts(self, are_drained: bool = False) -> None:
        if self._downstream is None:
            self._close_receipts(are_drained)

    def _close_receipts(self, are_drained: bool) -> None:
        self.group.blind_read.is_drained |= are_drained
        if self.group.receipts is not None:
            self.group.receipts.close(are_drained)

    async def give_turn(self) -> None:
        """Let the loop go round for the consumer. The stages run meanwhile, so it counts as waiting."""
        began = perf_counter()
        await self.group.give_turn()
        if not self._waiters:
            self._waited += perf_counter() - began

    async def _conclude(self) -> NoReturn:
        """Wait for the cleanup, then raise the pass's error, or StopAsyncIteration."""
        self._stop_clock()
        self.close_receipts(self._last.error is None)
        await self._wait_closed(None if self._last.error is None else _ERROR_GRACE)
        error, self._last.error = self._last.error, None
        if error is None:
            raise StopAsyncIteration
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame.

    def stop(self) -> None:
        """Drop the items in flight and begin the cleanup."""
        self._stop_clock()
        self.close_receipts()
        self._last.discard()
        self._pump()

    def _abort(self, error: BaseException) -> None:
        self._last.end(error)
        self._pump()

    def _stop_clock(self) -> None:
        """Freeze the figures, so that the time of the cleanup does not count."""
        self._final_stats = self.stats()

    async def aclose(self) -> None:
        self.stop()
        self._closers += 1
        try:
            await self._wait_closed(None)
            self.ready.clear()  # A source's thread may have added one more.
            error, self._cleanup_error = self._cleanup_error, None
        finally:
            self._closers -= 1
        if error is not None:
            raise error

    def has_closed(self) -> bool:
        return self._supervisor.done() and self._supervisor not in _supervisors

    async def _wait_closed(self, timeout: float | None) -> None:
        while not self.has_closed():
            _, pending = await asyncio.wait([self._supervisor], timeout=timeout)
            if pending:
                return

    def _supervise(self) -> asyncio.Task[None]:
        """Start the task that cleans up. `asyncio.run` waits for it, and so for the pass's threads."""
        task = asyncio.Task(self._clean_up_when_over(), loop=self.group.loop, name="aiotensor pipeline")
        _supervisors.add(task)
        task.add_done_callback(self._supervisor_ended)
        return task

    def _supervisor_ended(self, task: asyncio.Task[None]) -> None:
        _supervisors.discard(task)
        if task.cancelled():  # It was cancelled before it began, so the cleanup is still to do.
            self._cancelled()
            self._supervisor = self._supervise()

    def _cancelled(self) -> None:
        self._abort(RuntimeError("Pipeline: its task was cancelled from outside the pipeline"))

    async def _clean_up_when_over(self) -> None:
        try:
            await self._over.wait()
        except asyncio.CancelledError:
            self._cancelled()
        await self.group.drain()
        for stage in self._stages:
            stage.release()
            if stage is not self._last:
                stage.discard()
        source = self._stages[0]
        error, source.cleanup_error = source.cleanup_error, None
        if self._closers:
            self._cleanup_error = error
        elif error is not None:
            self.group.loop.call_exception_handler(
                {"message": "Pipeline: closing the source failed", "exception": error}
            )

    def stats(self) -> PipelineStats:
        if self._final_stats is not None:
            return self._final_stats
        now = perf_counter()
        elapsed = max(now - self._began, 1e-9)
        waited = self._waited + (now - self._waiting_since if self._waiters else 0.0)
        stages = tuple(stage.stats(now, elapsed) for stage in self._stages)
        return PipelineStats(stages, elapsed, min(waited / elapsed, 1.0))


class PipelineIterator(Generic[T_co]):
    """One pass over a pipeline, from `aiter(pipeline)`. Dropping it stops the pass."""

    __slots__ = ("__weakref__", "_downstream", "_run", "_start")

    def __init__(self, start: Callable[[], Run]) -> None:
        self._start: Callable[[], Run] | None = start
        self._run: Run | None = None
        self._downstream: Receipts | None = None

    def _receipts(self) -> Receipts:
        self._downstream = receipts = Receipts()
        if self._run is not None:
            self._run.defer(receipts)
        return receipts

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        """The next item. Cancelling loses none, and leaves the pass running."""
        run = self._run
        try:
            if run is None:
                if self._start is None:
                    raise StopAsyncIteration
                run = self._run = self._start()
                if self._downstream is not None:
                    run.defer(self._downstream)
            group = run.group
            if perf_counter() > group.slice_ends:
                await run.give_turn()
            if not run.ready:
                await run.wait_for_item()
        finally:
            # A traceback keeps this frame, and a cancelled task keeps its traceback. Neither may keep
            # the iterator, or a cancelled `async for` would leave the pass running.
            del self
        if not group.woken:
            group.wake()
        item: T_co = run.ready.popleft()
        if group.receipts is not None:
            run.count_taken(group.receipts)
        return item

    async def aclose(self) -> None:
        """End this pass, as `Pipeline.aclose` ends them all."""
        self._start = None
        if self._run is not None:
            await finish_if_cancelled(self._run.aclose())

    def _stop(self) -> None:
        self._start = None
        if self._run is not None:
            self._run.close_receipts()
            # A finaliser may run on any thread, or in the middle of the pump.
            self._run.group.call_from_thread(self._run.stop)

    def __del__(self) -> None:
        self._stop()
