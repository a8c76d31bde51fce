"""Drivers: where a source's supply of batches runs while the consumer reads it."""

import asyncio
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import TypeAlias

from aiotensor._native.loader.queue import PendingBatch, PrefetchQueue
from aiotensor.pipeline import Pipeline
from aiotensor.pipeline.driven import DrivenPass
from aiotensor.pipeline.stages.base import as_failure
from aiotensor.threads import LoopThread

# One epoch's batches, in order. The consumer itself runs an iterator. A pipeline runs beside it, and gives
# None for work that completes no batch.
Supply: TypeAlias = Iterator[PendingBatch] | Pipeline[PendingBatch | None]


class Driver(ABC):
    """Runs one supply. A driver that serves only one kind of `for` need not give batches to the other."""

    suspends = False  # under `async for`, batches come from `next` and not from `next_blocking`

    def next_blocking(self) -> PendingBatch | None:
        """The next batch, or None after the last."""
        raise NotImplementedError

    async def next(self) -> PendingBatch | None:
        """The same, without blocking. Cancelling loses no batch."""
        raise NotImplementedError

    @abstractmethod
    def stop(self) -> None:
        """Begin to end the supply, from any thread, without waiting."""

    def is_running(self) -> bool:
        """Whether a task or thread of the supply is left."""
        return False

    def join(self, timeout: float | None) -> None:  # noqa: B027
        """After `stop`, block until the supply has ended, if it can do so while this thread waits."""

    async def wait_closed(self) -> None:  # noqa: B027
        """After `stop`, wait until the supply has ended."""


class ConsumerDriver(Driver):
    """Runs an iterator on the consumer's own thread, when it asks for a batch."""

    def __init__(self, batches: Iterator[PendingBatch], queue: PrefetchQueue) -> None:
        self._batches = batches
        self._queue = queue

    def next_blocking(self) -> PendingBatch | None:
        try:
            return next(self._batches, None)
        except BaseException as error:
            self._queue.close()  # or, to a consumer that went on, the dead generator would look finished
            if isinstance(error, StopAsyncIteration):
                raise as_failure(error, "DataLoader: the source or collate") from error
            raise

    def stop(self) -> None:
        self._batches = iter(())  # which closes the generator, once it is not running


class LoopDriver(Driver):
    """Runs a pipeline on the loop of the `async for` that reads it."""

    suspends = True

    def __init__(self, pipeline: Pipeline[PendingBatch | None], queue: PrefetchQueue) -> None:
        self._pass = DrivenPass(pipeline)
        self._queue = queue
        self._loop: asyncio.AbstractEventLoop | None = None

    async def next(self) -> PendingBatch | None:
        self._loop = asyncio.get_running_loop()
        self._queue.demand()
        async for batch in self._pass.items:
            if batch is not None:
                self._pass.refill()
                return batch
        return None

    def stop(self) -> None:
        self._pass.stop()

    def is_running(self) -> bool:
        return self._pass.is_running()

    async def wait_closed(self) -> None:
        if self._loop is asyncio.get_running_loop():
            await self._pass.items.aclose()


class ThreadDriver(Driver):
    """Runs a pipeline for plain `for`, one batch ahead, on `lasting` or else on a loop thread of its own."""

    def __init__(
        self, pipeline: Pipeline[PendingBatch | None], queue: PrefetchQueue, lasting: LoopThread | None
    ) -> None:
        self._pass = DrivenPass(pipeline)
        self._queue = queue
        self._answers: SimpleQueue[PendingBatch | BaseException | None] = SimpleQueue()
        self._taken = asyncio.Semaphore(0)
        self._is_stopped = False
        self._thread = lasting or LoopThread("loader")
        self._owns_thread = lasting is None
        queue.demand()
        self._served = self._thread.submit(self._serve())
        self._ended: Future[None] = self._thread.ended if self._owns_thread else self._served

    async def _serve(self) -> None:
        try:
            async for batch in self._pass.items:
                if batch is not None and not self._is_stopped:
                    self._answers.put(batch)
                    del batch
                    await self._taken.acquire()
        except BaseException as error:
            self._answers.put(error)
        self._answers.put(None)
        try:
            await self._pass.items.aclose()
        except Exception as error:  # the consumer may have gone, so it cannot be raised there
            logging.getLogger("aiotensor").error("DataLoader: closing the source failed", exc_info=error)
        finally:
            if self._owns_thread:
                self._thread.close()

    def next_blocking(self) -> PendingBatch | None:
        self._queue.demand()
        answer = self._answers.get()
        if isinstance(answer, BaseException):
            raise answer
        self._thread.call(self._taken.release)
        return answer

    def stop(self) -> None:
        self._is_stopped = True
        self._thread.call(self._pass.stop)
        self._thread.call(self._taken.release)

    def is_running(self) -> bool:
        return not self._ended.done()

    def join(self, timeout: float | None) -> None:
        # The collector may drop an epoch on any thread, one of those that this would wait for too.
        is_ours = threading.current_thread().name.startswith("aiotensor ")
        if not is_ours and wait([self._ended], timeout).done and self._owns_thread:
            self._thread.close()  # it has only to return

    async def wait_closed(self) -> None:
        await asyncio.wait([asyncio.wrap_future(self._ended)])
        if self._owns_thread:
            self._thread.close()


def open_driver(
    supply: Supply, queue: PrefetchQueue, loop_thread: Callable[[], LoopThread | None] | None
) -> Driver:
    """For plain `for`, which may ask `loop_thread` for a lasting one; or with None, for `async for`."""
    if not isinstance(supply, Pipeline):
        return ConsumerDriver(supply, queue)
    return LoopDriver(supply, queue) if loop_thread is None else ThreadDriver(supply, queue, loop_thread())
