"""One pass over a source, and the iterators that give it to `async for` and to plain `for`."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

from aiotensor._native.loader.queue import NO_BATCH, PendingBatch
from aiotensor.batches.maker import BatchMaker
from aiotensor.cancellation import finish_if_cancelled
from aiotensor.data.drivers import Driver
from aiotensor.data.position import Loop
from aiotensor.data.resuming import has_own_state
from aiotensor.pipeline.receipts import Receipts
from aiotensor.threads import GRACE

if TYPE_CHECKING:
    from aiotensor.data.loader import DataLoader

# The consumer lets other tasks run this often. A timer needs two turns of the loop to wake its task, and
# should be at most a millisecond late.
_TURN_SECONDS = 0.00025


class Epoch:
    """It holds no reference to the user's iterator, so that dropping the iterator can stop the pass."""

    def __init__(self, maker: BatchMaker, driver: Driver, loop: Loop) -> None:
        self.loop = loop
        self._maker = maker
        self._queue = maker.queue
        self._driver = driver
        self._turn_ends = 0.0
        self._is_awaited = False

    def _take(self, batch: PendingBatch | None) -> PendingBatch | None:
        if batch is not None:
            return batch if self._maker.take(batch) else None
        if not self._queue.closed:
            self.loop.finish()
        return None

    async def next_batch(self) -> Any:
        if self._is_awaited:
            raise RuntimeError("DataLoader: another task is already waiting for this epoch's next batch")
        queue, driver = self._queue, self._driver
        self._is_awaited = True
        try:
            if (asked := perf_counter()) > self._turn_ends:
                await asyncio.sleep(0)
                self._turn_ends = perf_counter() + _TURN_SECONDS
            # One is taken already if the last wait was cancelled.
            while not queue.closed and (
                batch := queue.taken
                or self._take(await driver.next() if driver.suspends else driver.next_blocking())
            ):
                if not queue.is_ready():
                    await self._maker.wait()
                if (result := queue.hand_over(asked)) is not NO_BATCH:
                    self.loop.deliver(self.loop.count, batch.number + 1, batch.mark)
                    return result
        except Exception:
            self.loop.leave(has_failed=True)
            await self.aclose_briefly()
            raise
        finally:
            self._is_awaited = False
        await self.aclose()
        raise StopAsyncIteration

    def next_batch_blocking(self) -> Any:
        queue, asked = self._queue, perf_counter()
        try:
            while not queue.closed and (batch := queue.taken or self._take(self._driver.next_blocking())):
                if not queue.is_ready():
                    self._maker.wait_blocking()
                if (result := queue.hand_over(asked)) is not NO_BATCH:
                    self.loop.deliver(self.loop.count, batch.number + 1, batch.mark)
                    return result
        except BaseException:
            self.loop.leave(has_failed=True)
            self.close(GRACE)
            raise
        self.close(GRACE)
        raise StopIteration

    def stop(self) -> None:
        """Begin the cleanup, from any thread."""
        self._queue.close()
        self.loop.leave()
        self._driver.stop()

    def close(self, timeout: float | None) -> None:
        self.stop()
        self._driver.join(timeout)
        for event in self._queue.unfinished():
            event.wait()

    async def aclose(self) -> None:
        self.stop()
        await self._driver.wait_closed()
        for event in self._queue.unfinished():
            await asyncio.shield(event)

    async def aclose_briefly(self) -> None:
        """`aclose`, but a call of the user's that is stuck is not waited for."""
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE):
                await self.aclose()

    def is_ending(self) -> bool:
        return self._queue.closed and self._driver.is_running()

    def is_over(self) -> bool:
        return self._queue.closed and not self._queue.unfinished() and not self._driver.is_running()


class _Iterator:
    """Its epoch begins when the first batch is asked for, so `iter(loader)` alone moves nothing."""

    _epoch: Epoch | None = None
    _pipeline_receipts: Receipts | None = None
    _is_closed = False

    def __init__(self, loader: "DataLoader") -> None:
        self._loader = loader

    def _begin(self, is_async: bool) -> Epoch | None:
        if not self._is_closed:
            self._epoch = self._loader._begin(is_async)
            self._epoch.loop.defer(self._pipeline_receipts)
        return self._epoch

    def _receipts(self) -> Receipts:
        self._pipeline_receipts = receipts = Receipts()
        if self._epoch is not None:
            self._epoch.loop.defer(receipts)
        return receipts

    def state_dict(self) -> dict[str, Any]:
        """Where this loop is, whatever others are reading the loader. Give it to `load_state_dict` there."""
        position = self._loader._position
        return self._loader._state(position.upcoming if self._epoch is None else self._epoch.loop.place)


class AsyncBatches(_Iterator):
    """One epoch, from `aiter(loader)`. Dropping it stops the epoch."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        """The next batch. Cancelling loses none."""
        try:
            # The thread of a loop that was left may still be moving the sampler or the dataset on.
            if self._epoch is None and (
                (source := self._loader._source).resumables or has_own_state(source.data)
            ):
                for earlier in filter(Epoch.is_ending, self._loader._epochs):
                    await earlier.aclose_briefly()
            if (epoch := self._epoch or self._begin(True)) is None:
                raise StopAsyncIteration
            return await epoch.next_batch()
        finally:
            del self  # a cancelled task keeps its traceback, which would keep the epoch running

    async def aclose(self) -> None:
        """Stop, and wait until nothing of this epoch is running or holds memory."""
        self._is_closed = True
        if self._epoch is not None:
            await finish_if_cancelled(self._epoch.aclose())

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._epoch is not None and not is_exiting():  # by then this module's globals may have gone
            self._epoch.stop()


class Batches(_Iterator):
    """One epoch, from `iter(loader)`. Dropping it stops the epoch, and so does Ctrl-C while it waits."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (epoch := self._epoch or self._begin(False)) is None:
            raise StopIteration
        return epoch.next_batch_blocking()

    def close(self) -> None:
        """Stop, and block until nothing of this epoch is running or holds memory."""
        self._is_closed = True
        if self._epoch is not None:
            self._epoch.close(None)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._epoch is not None and not is_exiting():  # by then this module's globals may have gone
            self._epoch.close(GRACE)
