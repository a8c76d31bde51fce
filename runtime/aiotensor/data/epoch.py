"""One pass over a source, for `async for` and for plain `for`."""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Self, TypeVar

from aiotensor.data.pipeline import Pipeline
from aiotensor.data.sources import Feed
from aiotensor.data.window import Draft, Window
from aiotensor.events import run

Result = TypeVar("Result")

# A timer needs two turns of the loop to wake its task, and the promise is one millisecond.
_TURN_SECONDS = 0.00025


@dataclass
class Position:
    """Where a loader is. An epoch keeps the one it was given, so a stale epoch cannot move the loader."""

    epoch: int
    batch: int = 0
    restored: bool = False


class Trail:
    """What an epoch may leave running once it has been dropped."""

    def __init__(self, window: Window, feed: Feed) -> None:
        self.window = window
        self.pipeline = feed if isinstance(feed, Pipeline) else None
        self.loop: asyncio.AbstractEventLoop | None = None  # where the pipeline runs

    async def aclose(self) -> None:
        self.window.close()
        if self.pipeline is not None and self.loop is asyncio.get_running_loop():
            await self.pipeline.aclose()
        await self.wait_for_memory()

    async def wait_for_memory(self) -> None:
        for event in self.window.unfinished():
            await asyncio.shield(event)

    def is_over(self) -> bool:
        is_running = self.pipeline is not None and self.pipeline._is_running()
        return self.window.closed and not self.window.unfinished() and not is_running


class Epoch:
    """Cancelling a wait for the next batch loses none. Dropping the epoch stops it."""

    def __init__(
        self, trail: Trail, feed: Feed, position: Position, on_error: Callable[[Exception], object] | None
    ) -> None:
        self._trail = trail
        self._window = trail.window
        self._numbers: Any = aiter(feed) if isinstance(feed, Pipeline) else feed
        self._position = position
        self._on_error = on_error
        self._turn_ends = 0.0

    def _stop(self) -> None:
        self._numbers = None
        self._window.close()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._stop()

    def _take(self, number: int | None) -> Draft | None:
        """The draft of the next batch, or None at the end."""
        if self._window.closed:
            return None
        if number is None:
            self._position.epoch += 1
            self._position.batch = 0
            return None
        draft = self._window.take(number)
        if self._on_error is not None:
            for error in draft.skipped:
                self._on_error(error)
        return draft

    def _delivered(self, draft: Draft) -> None:
        self._window.taken = None
        self._position.batch = draft.number + 1

    async def _next_number(self) -> int | None:
        self._trail.loop = asyncio.get_running_loop()
        async for number in self._numbers:
            if number is not None:
                return int(number)
        return None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        window = self._window
        try:
            if perf_counter() > self._turn_ends:
                await asyncio.sleep(0)
                self._turn_ends = perf_counter() + _TURN_SECONDS
            while not window.closed:
                if (draft := window.taken) is None:
                    direct = self._trail.pipeline is None
                    draft = self._take(next(self._numbers, None) if direct else await self._next_number())
                if draft is None:
                    break
                views = draft.views or []
                for view in views:
                    if not window.closed and not view.is_ready():
                        await view.wait_event(None)
                if not window.closed:
                    self._delivered(draft)
                    if not draft.is_empty:
                        return draft.assemble(views)
        except Exception:
            self._stop()
            await self._trail.wait_for_memory()
            raise
        await self.aclose()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Stop, and wait until nothing of this epoch is running or holds memory."""
        self._stop()
        await self._trail.aclose()

    def blocking(self) -> Generator[Any, None, None]:
        helper = None if self._trail.pipeline is None else _HelperLoop()
        try:
            while not self._window.closed:
                number = next(self._numbers, None) if helper is None else helper.call(self._next_number())
                if (draft := self._take(number)) is None:
                    break
                for view in draft.views or ():
                    view.wait_event(None).wait()
                self._delivered(draft)
                if not draft.is_empty:
                    yield draft.assemble(draft.views or [])
        finally:
            if not sys.is_finalizing():  # by then the helper's thread can no longer run
                self._window.close()
                if helper is not None:
                    helper.close(self.aclose())
                self._stop()
                for event in self._window.unfinished():
                    event.wait()


class _HelperLoop:
    """A loop on a thread of its own, since the caller's thread may have one running already, or none."""

    def __init__(self) -> None:
        started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

        async def serve() -> None:
            done = asyncio.Event()
            started.set_result((asyncio.get_running_loop(), done))
            await done.wait()

        self._thread = threading.Thread(target=lambda: run(serve()), name="aiotensor loader", daemon=True)
        self._thread.start()
        self._loop, self._done = started.result()

    def call(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def close(self, last: Coroutine[Any, Any, None]) -> None:
        ended = asyncio.run_coroutine_threadsafe(last, self._loop)
        ended.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._done.set))
        # The collector may close an abandoned epoch on any thread, one of those that this would wait for too.
        if not threading.current_thread().name.startswith("aiotensor "):
            self._thread.join()
