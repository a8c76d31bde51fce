"""`Batcher`: gathers single requests into batches for one function, and gives each caller its answer."""

import asyncio
import contextvars
import logging
import math
import sys
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, Generic, Self, TypeVar

from aiotensor.arguments import as_integer
from aiotensor.cancellation import finish, finish_if_cancelled
from aiotensor.errors import ClosedError
from aiotensor.pipeline.checks import as_seconds, as_weight, check_callable, check_weight_function
from aiotensor.pipeline.stages.base import MISLEADING_ERRORS, as_failure
from aiotensor.serving.batch_function import BatchFunction
from aiotensor.serving.batch_queue import LengthQueue, Request, RequestQueue
from aiotensor.serving.batch_times import BatchTimes
from aiotensor.serving.batcher_stats import RECENT, BatcherStats, Percentiles

Item = TypeVar("Item")

# An async call of `fn` is cancelled this long after its last caller has gone. Not at once, since a thread
# that it awaits would go on using the model, beside the next batch.
ABANDONED_SECONDS = 30.0

logger = logging.getLogger("aiotensor")


class _Worker:
    """The state of a task that makes one call of `fn` after another, for as long as a batch is due."""

    def __init__(self) -> None:
        self.batch: list[Request] = []  # what `fn` has now
        self.size: float = 0
        self.began = 0.0
        self.abandoned: asyncio.TimerHandle | None = None  # cancels the task; set once its callers have gone
        self._cancelled = False

    def cancel(self, task: asyncio.Task[None]) -> None:
        if not self._cancelled:  # a second cancellation would cut short the clean-up in `fn`
            self._cancelled = task.cancel()


class Batcher(Generic[Item]):
    """Turns a function of a list into an async function of one item: `await batcher(item)`.

    A batch leaves when it is full or its oldest item has waited `max_wait`, and keeps filling until `fn` is
    free, so batches grow with the load. The oldest item is always in the next batch. Every caller gets
    exactly one answer or error. One who gives up before the batch leaves is left out of it.

    A batcher serves one event loop at a time. Close it with `async with` or `aclose()`.

    Args:
        fn: Takes a list of items, and returns a list or an array with an answer for each. An answer that is
            an exception is raised to its caller. An async `fn` runs on the loop and a plain one on a thread;
            a result that can be awaited is.
        max_size: The most items in a batch. With `length` it bounds rows x longest instead, and with
            `weight` the total weight. An item that exceeds it goes alone.
        max_wait: Seconds that an item may wait for others while `fn` is free.
        max_pending: The most callers who may be waiting, those in `fn`'s batches included. None is no limit.
        length: For a `fn` that pads: gives an item's length, on the loop. Items of similar length then go
            together, so that at most a fifth of a batch is padding.
        weight: For a `fn` that does not pad: gives an item's cost, such as a graph's nodes, on the loop.
        concurrency: How many calls of `fn` may run at once.
        isolate: If `fn` raises, try each half of the batch, and so on, until only the bad items fail. So
            `fn` may see an item again. A TimeoutError or ConnectionError, which no item caused, goes to all
            of the batch's callers, as every error does if this is False.

    Example:
        def embed(texts):
            return model.encode(texts)  # an array with a row for each text

        async with at.Batcher(embed, 8192, length=len, max_pending=256) as batcher:
            vector = await batcher("a sentence", timeout=1)  # in each request's handler
    """

    def __init__(
        self,
        fn: Callable[[list[Item]], Any],
        max_size: int,
        *,
        max_wait: float = 0,
        max_pending: int | None = None,
        length: Callable[[Item], float] | None = None,
        weight: Callable[[Item], float] | None = None,
        concurrency: int = 1,
        isolate: bool = True,
    ) -> None:
        check_callable("Batcher", "fn", fn)
        self._max_size = as_integer("Batcher", "max_size", max_size, least=1)
        self._max_wait = as_seconds("Batcher", "max_wait", max_wait)
        self._max_pending = (
            sys.maxsize if max_pending is None else as_integer("Batcher", "max_pending", max_pending, least=1)
        )
        if length is not None and weight is not None:
            raise ValueError("Batcher: give length if fn pads its items, or weight if it does not; not both")
        self._measure, self._measure_name = (weight, "weight") if length is None else (length, "length")
        if self._measure is not None:
            check_weight_function("Batcher", self._measure, self._measure_name)
        self._concurrency = as_integer("Batcher", "concurrency", concurrency, least=1)
        if not isinstance(isolate, bool):
            raise TypeError(f"Batcher: isolate must be True or False, got {isolate!r:.100}")
        self._isolate = isolate
        self._fn = BatchFunction(fn, self._concurrency)
        self._context = contextvars.copy_context()  # a batch belongs to none of its callers

        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False
        self._queue = RequestQueue() if length is None else LengthQueue()
        self._halves: list[list[Request]] = []  # of failed batches; the last goes next, before the queue
        self._timer: asyncio.TimerHandle | None = None
        self._overdue = -math.inf  # requests that came by this time wait no longer for others
        self._workers: dict[asyncio.Task[None], _Worker] = {}
        self._free_workers = 0  # those that will look at the queue in the loop's next turn
        self._times = BatchTimes()
        self._with_deadline = 0  # how many of the pending callers have one

        self._pending = self._answered = self._failed = self._refused = self._timed_out = self._cancelled = 0
        self._batches = self._retries = 0
        self._sizes: deque[int] = deque(maxlen=RECENT)
        self._latencies: deque[float] = deque(maxlen=RECENT)
        self._queue_times: deque[float] = deque(maxlen=RECENT)
        self._function_times: deque[float] = deque(maxlen=RECENT)

    async def __call__(self, item: Item, timeout: float | None = None) -> Any:
        """The answer for `item`. Cancelling withdraws the item, or drops its answer if `fn` has it.

        Args:
            timeout: Seconds within which the answer is wanted. An item that cannot be answered in time,
                going by recent batches, is turned away early and costs no work. One that finds `fn` idle
                is always tried.

        Raises:
            TimeoutError: The answer did not, or would not, come within `timeout`.
            asyncio.QueueFull: `max_pending` callers are waiting already.
            ClosedError: The batcher is closed.
            TypeError, ValueError: `fn` did not return one answer for each item.
            Exception: Whatever `fn`, `length` or `weight` raised, or `fn` gave as this item's answer.
        """
        if self._closed:
            raise ClosedError("Batcher: it is closed, and takes no more items")
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._move_to(loop)
        if self._pending >= self._max_pending:
            self._refused += 1
            raise asyncio.QueueFull(f"Batcher: max_pending={self._max_pending} callers are waiting already")
        size: float = 1
        if self._measure is not None:  # capped, since an infinite one could not be taken off the total again
            size = min(as_weight("Batcher", self._measure(item), self._measure_name), self._max_size + 1)
        request = Request(loop.create_future(), item, size, perf_counter())
        if timeout is not None and (timeout := as_seconds("Batcher", "timeout", timeout)) < math.inf:
            self._admit(request, timeout)
        self._queue.add(request)
        self._pending += 1
        try:
            if not self._free_workers:
                self._schedule()
            if request.deadline < math.inf:
                self._with_deadline += 1
                self._watch(request)
            return await request.reply
        except asyncio.CancelledError:
            self._cancelled += request.reply.cancelled()
            self._withdraw(request)
            raise
        finally:
            self._pending -= 1
            if request.timer is not None:
                self._with_deadline -= 1
                request.timer.cancel()
                request.timer = None
            del request  # its error's traceback holds this frame, and the cycle would keep tensors alive

    def _move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._pending or self._workers:
            raise RuntimeError(
                "Batcher: it is in use on another event loop; call it there with run_coroutine_threadsafe"
            )
        self._loop = loop

    # Deadlines, and callers who leave

    def _admit(self, request: Request, timeout: float) -> None:
        """Give `request` its deadline, or raise TimeoutError if there is too much work before it."""
        now, queued = request.came, self._queue.total
        busy = [worker for worker in self._workers.values() if worker.batch]
        free = self._concurrency - len(busy)
        slots = [max(worker.began + self._times.seconds(worker.size) - now, 0) for worker in busy]
        needed = self._times.until_answered(request.size, queued, self._max_size, slots + [0] * free)
        # If every request could be turned away, no batch would ever correct a prediction that is too high.
        request.found_idle = queued < (free - len(self._halves)) * self._max_size
        request.deadline = now + timeout
        if needed > timeout and not request.found_idle:
            raise self._timeout_error(request)
        if timeout - needed < 2 * self._max_wait:
            self._overdue = now  # it has no time to wait for others

    def _time_to_spare(self, request: Request) -> float:
        may_be_dropped = request in self._queue.requests and not request.found_idle
        return request.deadline - perf_counter() - may_be_dropped * self._times.seconds(request.size)

    def _watch(self, request: Request) -> None:
        delay = max(self._time_to_spare(request), 0.001)  # uvloop's timers count in milliseconds
        request.timer = request.reply.get_loop().call_later(delay, self._check_deadline, request)

    def _check_deadline(self, request: Request) -> None:
        if request.reply.done():
            return
        if self._time_to_spare(request) > 0:
            self._watch(request)
        else:
            self._time_out(request)

    def _timeout_error(self, request: Request) -> TimeoutError:
        self._timed_out += 1
        return TimeoutError(
            f"Batcher: {self._fn.name} cannot answer within timeout={request.deadline - request.came:.3g} "
            f"seconds; it takes about {self._times.seconds(request.size):.3g} for this item alone, and "
            f"{self._pending} callers are waiting"
        )

    def _time_out(self, request: Request) -> None:
        request.reply.set_exception(self._timeout_error(request))
        self._withdraw(request)

    def _withdraw(self, request: Request) -> None:
        if request in self._queue.requests:
            self._dequeue([request])
        else:
            self._cancel_abandoned_calls()

    def _cancel_abandoned_calls(self) -> None:
        for task, worker in self._workers.items():
            # Newest first, since they tend to leave last.
            if worker.batch and all(request.reply.done() for request in reversed(worker.batch)):
                if worker.abandoned is None:
                    worker.abandoned = task.get_loop().call_later(ABANDONED_SECONDS, worker.cancel, task)
                if self._closed:
                    worker.cancel(task)

    # Batches

    def _dequeue(self, batch: list[Request]) -> None:
        self._queue.remove(batch)
        if self._timer is not None and not self._queue.requests:
            self._timer.cancel()
            self._timer = None

    def _is_due(self) -> bool:
        if self._halves:
            return True
        if not self._queue.requests:
            return False
        if not self._max_wait or self._closed or self._queue.fills(self._max_size):
            return True
        return next(iter(self._queue.requests)).came <= max(self._overdue, perf_counter() - self._max_wait)

    def _schedule(self) -> None:
        """If `fn` is free, start a worker for the next batch, or the timer for when that is due."""
        if self._free_workers or len(self._workers) == self._concurrency or self._loop is None:
            return
        if self._is_due():
            worker = _Worker()
            # Not create_task: an eager task factory would send the batch off before this turn's calls join.
            task = asyncio.Task(
                self._work(worker), loop=self._loop, name="aiotensor batcher", context=self._context.copy()
            )
            self._workers[task] = worker
            self._free_workers += 1
            task.add_done_callback(self._worker_ended)
        elif self._queue.requests and self._timer is None and self._max_wait < math.inf:
            came = next(iter(self._queue.requests)).came
            self._timer = self._loop.call_later(came + self._max_wait - perf_counter(), self._expire, came)

    def _expire(self, came: float) -> None:
        self._timer = None
        self._overdue = max(self._overdue, came)  # the loop's clock is coarser, so it may seem early to ours
        self._schedule()

    async def _work(self, worker: _Worker) -> None:
        # No local holds a request or an error. From Python 3.12, an error's traceback reaches this frame.
        while worker.abandoned is None and self._is_due():
            (self._take_half if self._halves else self._take)(worker)
            if worker.batch:
                worker.size = self._queue.size_of(worker.batch)
                self._free_workers -= 1
                self._schedule()
                self._settle(worker, await self._fn.call([request.item for request in worker.batch]))
                self._free_workers += 1
            await asyncio.sleep(0)  # the callers resume first, and their next items can join

    def _worker_ended(self, task: asyncio.Task[None]) -> None:
        worker = self._workers.pop(task)
        batch, worker.batch = worker.batch, []
        if not batch:
            self._free_workers -= 1
        if worker.abandoned is not None:
            worker.abandoned.cancel()
        if task.cancelled():
            self._deliver(batch, RuntimeError("Batcher: its task was cancelled from outside the batcher"))
        elif (escaped := task.exception()) is not None:  # SystemExit and its like
            self._deliver(batch, as_failure(escaped, f"Batcher: {self._fn.name}"))
        self._schedule()

    def _take_half(self, worker: _Worker) -> None:
        worker.began = perf_counter()
        while self._halves and not worker.batch:
            worker.batch = [request for request in self._halves.pop() if not request.reply.done()]
        self._retries += bool(worker.batch)

    def _take(self, worker: _Worker) -> None:
        """Give `worker` the next batch, which is empty if its callers have all gone."""
        worker.began = now = perf_counter()
        batch = self._queue.next_batch(self._max_size)
        if self._with_deadline:
            while late := self._times.too_late(batch, self._queue.size_of(batch), now):
                for request in late:
                    self._time_out(request)
                batch = self._queue.next_batch(self._max_size)
            if (room := self._times.room(batch, now)) < self._queue.size_of(batch):
                batch = self._queue.next_batch(room)
        if batch:
            worker.batch = batch
            self._dequeue(batch)
            self._batches += 1
            self._sizes.append(len(batch))
            for request in batch:
                self._queue_times.append(now - request.came)

    def _settle(self, worker: _Worker, outcome: list[Any] | Exception) -> None:
        """Answer the callers of `worker`'s batch, or set its halves aside to be tried again."""
        batch, worker.batch = worker.batch, []
        self._function_times.append(seconds := perf_counter() - worker.began)
        if isinstance(outcome, list):
            self._times.note(worker.size, seconds)
        elif self._isolate and len(batch) > 1 and not isinstance(outcome, TimeoutError | ConnectionError):
            # Not the error itself, whose traceback may hold the memory that the halves need.
            logger.info("Batcher: a batch of %d failed with %s; halving it", len(batch), repr(outcome))
            middle = (len(batch) + 1) // 2
            self._halves += batch[middle:], batch[:middle]
            return
        self._deliver(batch, outcome)

    def _deliver(self, batch: list[Request], outcome: list[Any] | Exception) -> None:
        """Give each caller who still waits an answer, or give them all one error."""
        answers = outcome if isinstance(outcome, list) else [outcome] * len(batch)
        now, note_latency = perf_counter(), self._latencies.append
        for request, answer in zip(batch, answers, strict=True):
            if (reply := request.reply).done():
                continue
            note_latency(now - request.came)
            if not isinstance(answer, BaseException):
                self._answered += 1
                reply.set_result(answer)
                continue
            self._failed += 1
            if isinstance(answer, MISLEADING_ERRORS) or not isinstance(answer, Exception):
                answer = as_failure(answer, f"Batcher: {self._fn.name}")
            reply.set_exception(answer)

    def stats(self) -> BatcherStats:
        """Counts of callers and batches so far, with percentiles of batch size and of times."""
        return BatcherStats(
            pending=self._pending,
            answered=self._answered,
            failed=self._failed,
            refused=self._refused,
            timed_out=self._timed_out,
            cancelled=self._cancelled,
            batches=self._batches,
            retries=self._retries,
            batch_size=Percentiles.of(self._sizes),
            latency=Percentiles.of(self._latencies),
            queue_time=Percentiles.of(self._queue_times),
            function_time=Percentiles.of(self._function_times),
        )

    async def aclose(self) -> None:
        """Refuse new items with ClosedError, and wait until those already taken have been answered.

        They no longer wait for `max_wait`, and an async call whose callers have all gone is cancelled. If
        this wait is cancelled, they are still answered. Leaving `async with` waits for that in any case.
        """
        self._refuse_more()
        await finish_if_cancelled(self._drain())

    def _refuse_more(self) -> None:
        self._closed = True
        self._cancel_abandoned_calls()
        self._schedule()

    async def _drain(self) -> None:
        while self._workers:
            await asyncio.wait(list(self._workers))
        self._fn.close()

    async def __aenter__(self) -> Self:
        if self._closed:
            raise ClosedError("Batcher: it is closed; make a new one")
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._refuse_more()
        await finish(self._drain())

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{self._pending} pending"
        return f"<Batcher({self._fn.name}, {self._max_size}) {state}>"
