"""The tasks and threads of one pass, and its share of the event loop's time."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from contextlib import suppress
from time import perf_counter
from typing import Any

from aiotensor import threads
from aiotensor.pipeline.receipts import BlindRead, Receipts, blind_read

# While items are always ready nothing has to wait, so a pass yields to the loop after this many seconds.
_SLICE = 0.0004


class TaskGroup:
    """Schedules a pass's pump, shares out its time on the loop, and owns its tasks and threads."""

    def __init__(self, pump: Callable[[], None], abort: Callable[[BaseException], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.pump = pump
        self.woken = False
        self.slice_ends = 0.0
        self.receipts: Receipts | None = None  # the source's, if it wants to hear which items have left
        self.blind_read = BlindRead()
        self._abort = abort
        self._renewing = False
        self._context = contextvars.copy_context()
        self._running: set[asyncio.Future[None]] = set()

    def offer_receipts(self, iterator: object) -> None:
        """Call it in the context in which `iterator` will be read."""
        if (receipts := getattr(iterator, "_receipts", None)) is not None:
            self.receipts = receipts()
        blind_read.set(self.blind_read if receipts is None else None)

    def wake(self) -> None:
        """Have the pump run soon. Any number of calls share one run."""
        if not self.woken:
            self.woken = True
            self.loop.call_soon(self._woke)

    def wake_from_thread(self) -> None:
        if not self.woken:
            self.woken = True
            self.call_from_thread(self._woke)

    def call_from_thread(self, callback: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # The loop has closed, and nobody is left to tell.
            self.loop.call_soon_threadsafe(callback, *args)

    def _woke(self) -> None:
        # Cleared first: what a thread finishes from here on needs a wake-up of its own.
        self.woken = False
        self.pump()

    async def give_turn(self) -> None:
        """Yield to the loop, and start a new time slice. Call it once `slice_ends` has passed."""
        if not self._renewing:
            self._renewing = True
            self.loop.call_soon(self._renew)
        await asyncio.sleep(0)

    def _renew(self) -> None:
        self._renewing = False
        self.slice_ends = perf_counter() + _SLICE

    def start_task(self, work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
        # Not create_task: an eager task factory would run the work in the middle of a step.
        task = asyncio.Task(work, loop=self.loop, name=f"aiotensor {name}", context=self._context.copy())
        self._running.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            self._abort(error)

    def start_thread(self, work: Callable[[], None], name: str) -> None:
        context = self._context.copy()
        joined = self.loop.create_future()

        def main() -> None:
            try:
                context.run(work)
            finally:
                self.call_from_thread(join)

        def join() -> None:
            thread.join()  # Brief: scheduling this was the thread's last act.
            self._running.discard(joined)
            joined.set_result(None)

        def stop() -> None:
            self.call_from_thread(self._abort, RuntimeError("Pipeline: the process is exiting"))

        thread = threads.start_thread(name, main, stop)
        self._running.add(joined)

    async def drain(self) -> None:
        """Wait until every task and thread has ended."""
        while self._running:
            # asyncio.run cancels this task when main returns, but the threads must still be waited for.
            with suppress(asyncio.CancelledError):
                await asyncio.wait(self._running)
