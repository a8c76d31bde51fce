"""`Batcher`: gathers single requests into batches for one function, and gives each caller its answer."""

import asyncio
import contextvars
import logging
import math
import sys
from collections import OrderedDict, deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, Generic, Self, TypeAlias, TypeVar

from aiotensor.arguments import as_integer
from aiotensor.errors import ClosedError
from aiotensor.pipeline.checks import as_seconds, as_weight, check_callable, check_weight_function
from aiotensor.pipeline.stages.base import MISLEADING_ERRORS, as_failure
from aiotensor.serving.batch_function import BatchFunction
from aiotensor.serving.batcher_stats import RECENT, BatcherStats, Percentiles

Item = TypeVar("Item")
_Reply: TypeAlias = asyncio.Future[Any]  # done once its caller has been answered, or has given up
_Request: TypeAlias = tuple[_Reply, Any, float, float]  # with the item, its weight, and when it came

logger = logging.getLogger("aiotensor")


class Batcher(Generic[Item]):
    """Turns a function of a list into an async function of one item: `await batcher(item)`.

    Items go to `fn` in the order of the calls. A batch leaves when it is full or its oldest item has waited
    `max_wait`, and keeps filling until `fn` is free, so batches grow with the load. Every caller gets exactly
    one answer or error. One who gives up before the batch leaves is left out of it.

    A batcher serves one event loop at a time. Close it with `async with` or `aclose()`.

    Args:
        fn: Takes a list of items. Returns a list, an array or anything else of the same `len()`, which is
            split by iterating. An answer that is an exception is raised to its caller. An async `fn` runs
            on the loop and a plain one on a thread; a result that can be awaited is.
        max_size: The most items in a batch, or with `weight` the most total weight.
        max_wait: Seconds that an item may wait for others while `fn` is free.
        max_pending: The most callers who may be waiting, those in `fn`'s batches included. None is no limit.
        weight: Gives an item's size, such as its tokens, and is called on the loop. An item that is heavier
            than `max_size` goes alone.
        concurrency: How many calls of `fn` may run at once.
        isolate: If `fn` raises, try each item of that batch alone, so that only the bad ones fail. By
            default, all of the batch's callers get the error.

    Example:
        def embed(texts):
            return model.encode(texts)  # an array with a row for each text

        async with at.Batcher(embed, 32, max_wait=0.002, max_pending=256) as batcher:
            vector = await batcher("a sentence")  # in each request's handler
    """

    def __init__(
        self,
        fn: Callable[[list[Item]], Any],
        max_size: int,
        *,
        max_wait: float = 0,
        max_pending: int | None = None,
        weight: Callable[[Item], float] | None = None,
        concurrency: int = 1,
        isolate: bool = False,
    ) -> None:
        check_callable("Batcher", "fn", fn)
        self._max_size = as_integer("Batcher", "max_size", max_size, least=1)
        self._max_wait = as_seconds("Batcher", "max_wait", max_wait)
        self._max_pending = (
            sys.maxsize if max_pending is None else as_integer("Batcher", "max_pending", max_pending, least=1)
        )
        if weight is not None:
            check_weight_function("Batcher", weight)
        self._weigh = weight
        self._concurrency = as_integer("Batcher", "concurrency", concurrency, least=1)
        if not isinstance(isolate, bool):
            raise TypeError(f"Batcher: isolate must be True or False, got {isolate!r:.100}")
        self._isolate = isolate
        self._fn = BatchFunction(fn, self._concurrency)
        self._context = contextvars.copy_context()  # a batch belongs to none of its callers

        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False
        self._queue: OrderedDict[_Reply, _Request] = OrderedDict()
        self._queued_weight: float = 0
        self._timer: asyncio.TimerHandle | None = None
        self._overdue = -math.inf  # requests that came by this time have waited `max_wait`
        # A worker answers batches for as long as one is due. Each is listed with the batch that it has.
        self._workers: dict[asyncio.Task[None], list[_Request]] = {}
        self._free_workers = 0  # those that will look at the queue in the loop's next turn

        self._pending = self._answered = self._failed = self._refused = self._cancelled = 0
        self._batches = self._retries = 0
        self._sizes: deque[int] = deque(maxlen=RECENT)
        self._latencies: deque[float] = deque(maxlen=RECENT)

    async def __call__(self, item: Item) -> Any:
        """The answer for `item`. Cancelling withdraws the item, or drops its answer if `fn` has it.

        Raises:
            asyncio.QueueFull: `max_pending` callers are waiting already.
            ClosedError: The batcher is closed.
            ValueError: `fn` returned the wrong number of answers.
            Exception: Whatever `fn` or `weight` raised, or `fn` gave as this item's answer.
        """
        if self._closed:
            raise ClosedError("Batcher: it is closed, and takes no more items")
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._move_to(loop)
        if self._pending >= self._max_pending:
            self._refused += 1
            raise asyncio.QueueFull(f"Batcher: max_pending={self._max_pending} callers are waiting already")
        weight: float = 1
        if self._weigh is not None:  # capped, since an infinite one could not be taken off the total again
            weight = min(as_weight("Batcher", self._weigh(item)), self._max_size + 1)
        reply = loop.create_future()
        self._queue[reply] = (reply, item, weight, perf_counter())
        self._queued_weight += weight
        self._pending += 1
        if not self._free_workers:
            self._schedule()
        try:
            return await reply
        except asyncio.CancelledError:
            self._cancelled += reply.cancelled()
            if self._queue.pop(reply, None):
                self._dequeued(weight)
            raise
        finally:
            self._pending -= 1
            del reply  # its error's traceback holds this frame, and the cycle would keep tensors alive

    def _move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._pending or self._workers:
            raise RuntimeError(
                "Batcher: it is in use on another event loop; call it there with run_coroutine_threadsafe"
            )
        self._loop = loop

    def _dequeued(self, weight: float) -> None:
        self._queued_weight -= weight
        if not self._queue:
            self._queued_weight = 0  # sheds rounding errors
            self._cancel_timer()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _oldest(self) -> _Request:
        return next(iter(self._queue.values()))

    def _is_due(self) -> bool:
        if not self._queue:
            return False
        if not self._max_wait or self._closed or self._queued_weight >= self._max_size:
            return True
        return self._oldest()[3] <= max(self._overdue, perf_counter() - self._max_wait)

    def _schedule(self) -> None:
        """If `fn` is free, start a worker for the next batch, or the timer for when that is due."""
        if self._free_workers or len(self._workers) == self._concurrency or not self._queue:
            return
        assert self._loop is not None
        if self._is_due():
            batch: list[_Request] = []
            # Not create_task: an eager task factory would send the batch off before this turn's calls join.
            worker = asyncio.Task(
                self._work(batch), loop=self._loop, name="aiotensor batcher", context=self._context.copy()
            )
            self._workers[worker] = batch
            self._free_workers += 1
            worker.add_done_callback(self._worker_ended)
        elif self._timer is None and self._max_wait < math.inf:
            came = self._oldest()[3]
            self._timer = self._loop.call_later(came + self._max_wait - perf_counter(), self._expire, came)

    def _expire(self, came: float) -> None:
        self._timer = None
        self._overdue = came  # the loop's clock is coarser than ours, so it may seem early
        self._schedule()

    async def _work(self, batch: list[_Request]) -> None:
        while self._is_due():
            self._take(batch)
            if batch:
                self._free_workers -= 1
                self._schedule()
                await self._answer(batch)
                batch.clear()
                self._free_workers += 1
                await asyncio.sleep(0)  # the callers resume first, and their next items can join

    def _worker_ended(self, worker: asyncio.Task[None]) -> None:
        batch = self._workers.pop(worker)
        if not batch:
            self._free_workers -= 1
        if worker.cancelled():
            error = RuntimeError("Batcher: its task was cancelled from outside the batcher")
            self._deliver(batch, error)
        elif (escaped := worker.exception()) is not None:  # SystemExit and its like
            self._deliver(batch, as_failure(escaped, f"Batcher: {self._fn.name}"))
        self._schedule()

    def _take(self, batch: list[_Request]) -> None:
        queue = self._queue
        room: float = self._max_size
        while queue and room > 0:
            reply, request = queue.popitem(False)
            if reply.done():  # a cancelled caller withdraws only when its task next runs
                self._queued_weight -= request[2]
            elif request[2] <= room or not batch:
                batch.append(request)
                room -= request[2]
            else:
                queue[reply] = request
                queue.move_to_end(reply, last=False)
                break
        self._dequeued(self._max_size - room)

    async def _answer(self, batch: list[_Request]) -> None:
        self._batches += 1
        self._sizes.append(len(batch))
        outcome = await self._fn.call([request[1] for request in batch])
        if isinstance(outcome, list) or not self._isolate or len(batch) == 1:
            self._deliver(batch, outcome)
            del outcome  # in Python 3.12 its traceback reaches this frame, which would make a cycle
            return
        logger.info(
            "Batcher: a batch of %d failed with %s; trying each item alone", len(batch), repr(outcome)
        )
        del outcome  # its traceback may hold the memory that the retries need
        for request in batch:
            if not request[0].done():
                self._retries += 1
                self._deliver([request], await self._fn.call([request[1]]))
                await asyncio.sleep(0)  # even if `fn` never waits

    def _deliver(self, batch: list[_Request], outcome: list[Any] | Exception) -> None:
        """Give each caller who still waits an answer, or give them all one error."""
        answers = outcome if isinstance(outcome, list) else [outcome] * len(batch)
        now, note_latency = perf_counter(), self._latencies.append
        for (reply, _, _, came), answer in zip(batch, answers, strict=True):
            if reply.done():
                continue
            note_latency(now - came)
            if not isinstance(answer, BaseException):
                self._answered += 1
                reply.set_result(answer)
                continue
            self._failed += 1
            if isinstance(answer, MISLEADING_ERRORS) or not isinstance(answer, Exception):
                answer = as_failure(answer, f"Batcher: {self._fn.name}")
            reply.set_exception(answer)

    def stats(self) -> BatcherStats:
        """Counts of callers and batches so far, with percentiles of batch size and latency."""
        return BatcherStats(
            pending=self._pending,
            answered=self._answered,
            failed=self._failed,
            refused=self._refused,
            cancelled=self._cancelled,
            batches=self._batches,
            retries=self._retries,
            batch_size=Percentiles.of(self._sizes),
            latency=Percentiles.of(self._latencies),
        )

    async def aclose(self) -> None:
        """Refuse new items with ClosedError, and wait until those already taken have been answered.

        They no longer wait for `max_wait`. If this wait is cancelled, they are still answered.
        """
        self._closed = True
        self._schedule()
        while self._workers:
            await asyncio.wait(list(self._workers))
        self._fn.close()

    async def __aenter__(self) -> Self:
        if self._closed:
            raise ClosedError("Batcher: it is closed; make a new one")
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{self._pending} pending"
        return f"<Batcher({self._fn.name}, {self._max_size}) {state}>"
