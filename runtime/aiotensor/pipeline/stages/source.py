"""The first stage: reads a collection in place, a plain iterable on a thread, an async one in a task."""

import asyncio
import reprlib
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from time import perf_counter
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from aiotensor.pipeline.functions import stepwise
from aiotensor.pipeline.stages.base import STRIDE, Stage, deliverable
from aiotensor.pipeline.stats import StageStats
from aiotensor.pipeline.task_group import TaskGroup


class InPlace:
    """Marks an iterator as quick and never blocking, so that it is read on the loop like a collection."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator


# Exact types, because a subclass may do anything in __iter__.
_NEVER_BLOCK = frozenset(
    {list, tuple, range, str, bytes, set, frozenset, dict, deque, InPlace}
    | {type({}.keys()), type({}.values()), type({}.items())}
)


class Input:
    """The user's iterable, and whether it has another pass in it. Shared by the pipelines built on it."""

    def __init__(self, iterable: Any) -> None:
        if not isinstance(iterable, Iterable | AsyncIterable) and not hasattr(type(iterable), "__getitem__"):
            remedy = "; call it, and pass what it returns" if callable(iterable) else ""
            raise TypeError(
                f"Pipeline: source must be a plain or async iterable, not {reprlib.repr(iterable)}{remedy}"
            )
        self.iterable = iterable
        self._claimed = False

    def start(self, group: TaskGroup) -> Stage:
        if isinstance(self.iterable, Iterator | AsyncIterator):
            if self._claimed:
                raise self._spent()
            self._claimed = True
        if isinstance(self.iterable, AsyncIterable):
            return _AsyncReader(group, self)
        if type(self.iterable) in _NEVER_BLOCK:
            return _CollectionReader(group, self.iterable)
        return _ThreadReader(group, self)

    def check_fresh(self, iterator: object) -> None:
        """Refuse a generator that has ended, which would give an empty pass in silence."""
        if isinstance(iterator, GeneratorType) and iterator.gi_frame is None:
            raise self._spent()
        if isinstance(iterator, AsyncGeneratorType) and iterator.ag_frame is None:
            raise self._spent()

    def _spent(self) -> RuntimeError:
        return RuntimeError(
            f"Pipeline: the source ({type(self.iterable).__name__}) can be read only once and is spent; "
            "build a pipeline on a new one, or pass an object whose __iter__ or __aiter__ starts afresh"
        )


class _CollectionReader(Stage):
    def __init__(self, group: TaskGroup, collection: Iterable[Any]) -> None:
        super().__init__("source", group, None, STRIDE)
        self.held_back = True
        self._iterator = iter(collection)

    def step(self) -> bool:
        before = len(self.ready)
        if before > STRIDE // 2:
            return False
        try:
            self.ready.extend(islice(self._iterator, STRIDE - before))
        except RuntimeError as error:  # A dict, set or deque was changed meanwhile.
            self.end(error)
        self._items += len(self.ready) - before
        if len(self.ready) < STRIDE:
            self.end()
        return True

    def _waiting(self) -> tuple[float, float]:
        return 0.0, 1.0


class _Reader(Stage):
    """A source whose reads take time. It is busy while a read computes, and starved while a read waits."""

    def __init__(self, group: TaskGroup, source: Input) -> None:
        super().__init__("source", group, None, 2)
        self._source = source
        self._reading_since: float | None = None

    def _unfinished_seconds(self, now: float) -> float:
        since = self._reading_since
        return 0.0 if since is None else max(now - since, 0.0)

    @abstractmethod
    def _seconds_waited(self, now: float, reading: float) -> float:
        """How many of the `reading` seconds so far were spent waiting for input."""

    def stats(self, now: float, elapsed: float) -> StageStats:
        stats = super().stats(now, elapsed)
        waited = min(max(self._seconds_waited(now, stats.busy * elapsed) / elapsed, 0.0), stats.busy)
        return replace(stats, busy=stats.busy - waited, starved=waited)

    def _finish(self, error: BaseException | None) -> None:
        if not self.ended:
            self._failed += error is not None
            self.end(None if error is None else deliverable(error, "the source"))
            self._group.wake()

    def _stop_clock(self) -> None:
        self._busy_seconds += self._unfinished_seconds(perf_counter())
        self._reading_since = None


class _ThreadReader(_Reader):
    def __init__(self, group: TaskGroup, source: Input) -> None:
        super().__init__(group, source)
        self._room = threading.Event()
        self._cpu_clock: int | None = None  # the thread's, while it reads
        self._cpu_seconds = 0.0
        group.start_thread(self._main, "source")

    def _seconds_waited(self, now: float, reading: float) -> float:
        if (clock := self._cpu_clock) is not None:
            with suppress(OSError):  # the thread has just ended
                return reading - time.clock_gettime(clock)
        return reading - self._cpu_seconds

    def step(self) -> bool:
        self._fit_window()
        if not self._room.is_set() and len(self.ready) < self.capacity:
            self._room.set()
        return False

    def _halt(self) -> None:
        self._room.set()

    def _main(self) -> None:
        iterator = failure = None
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._reading_since = perf_counter()
        try:
            iterator = iter(self._source.iterable)
            self._source.check_fresh(iterator)
            self._group.offer_receipts(iterator)
            self._read(iterator)
        except BaseException as error:
            failure = error
        self._stop_clock()
        self._cpu_seconds, self._cpu_clock = time.thread_time(), None
        self._group.call_from_thread(self._finish, failure)
        # Closed here, because its `finally` may block, or need the thread that its body ran on.
        if isinstance(iterator, Generator):
            try:
                iterator.close()
            except BaseException as error:
                self.cleanup_error = deliverable(error, "closing the source")

    def _read(self, iterator: Iterator[Any]) -> None:
        ready, group = self.ready, self._group
        began = self._reading_since = perf_counter()
        for item in iterator:
            self._reading_since = None
            self._busy_seconds += perf_counter() - began
            if self.ended:
                return
            ready.append(item)
            del item
            self._items += 1
            if not group.woken:
                group.wake_from_thread()
            while len(ready) >= self._window + self.lent and not self.ended:
                self._room.clear()
                # Checked again, since the clear may have wiped out the news of room.
                if len(ready) >= self.capacity and not self.ended:
                    self._room.wait()
            if self.ended:
                return
            began = self._reading_since = perf_counter()


class _AsyncReader(_Reader):
    def __init__(self, group: TaskGroup, source: Input) -> None:
        super().__init__(group, source)
        self.may_widen = False
        self._room = asyncio.Event()
        self._suspended_since: float | None = None  # within a read
        self._suspended_seconds = 0.0
        self._task = group.start_task(self._main(), "source")
        self._task.add_done_callback(self._task_ended)

    def step(self) -> bool:
        if len(self.ready) < self.capacity:
            self._room.set()
        return False

    def _note_suspended(self) -> None:
        if self._reading_since is not None:
            self._suspended_since = perf_counter()

    def _note_resumed(self) -> None:
        if self._suspended_since is not None:
            self._suspended_seconds += perf_counter() - self._suspended_since
            self._suspended_since = None

    def _seconds_waited(self, now: float, reading: float) -> float:
        return self._suspended_seconds + (
            0.0 if self._suspended_since is None else now - self._suspended_since
        )

    def _halt(self) -> None:
        self._room.set()
        # Only a read is interrupted. At any other time the cancellation could land in the source's cleanup.
        if self._reading_since is not None:
            self._task.cancel()

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self._finish(asyncio.CancelledError())

    async def _main(self) -> None:
        iterable = self._source.iterable
        iterator = failure = None
        try:
            iterator = aiter(iterable)
            self._source.check_fresh(iterator)
            self._group.offer_receipts(iterator)
            await stepwise(self._read(iterator), self._note_resumed, self._note_suspended)
        except GeneratorExit:
            raise
        except BaseException as error:
            failure = error
        self._stop_clock()
        if self.ended and isinstance(failure, Exception):
            self.cleanup_error = failure
        self._finish(failure)
        # An iterator that is the user's own object, such as a connection, is theirs to close.
        ours = iterator is not iterable or isinstance(iterator, AsyncGenerator)
        if ours and (aclose := getattr(iterator, "aclose", None)) is not None:
            try:
                await aclose()
            except Exception as error:
                self.cleanup_error = error

    async def _read(self, iterator: AsyncIterator[Any]) -> None:
        ready, group, read = self.ready, self._group, iterator.__anext__
        while not self.ended:
            began = self._reading_since = perf_counter()
            try:
                ready.append(await read())
            except StopAsyncIteration:
                return
            now = perf_counter()
            self._reading_since = None
            self._busy_seconds += now - began
            self._items += 1
            if not group.woken:
                group.wake()
            if len(ready) >= self._window + self.lent:
                await self._wait_for_room()
            if now > group.slice_ends:
                self.held_back = True  # Or a deadline would cut a batch short in the middle of a backlog.
                await group.give_turn()
                self.held_back = False
                group.wake()
        ready.clear()

    async def _wait_for_room(self) -> None:
        self.held_back = True
        self._group.pump()  # Often makes room, and saves going round the loop for it.
        while len(self.ready) >= self.capacity and not self.ended:
            self._room.clear()
            await self._room.wait()
        self.held_back = False
        self._group.wake()
