"""Runs loads on a loop of their own, so that each begins at its call and never needs the caller's loop."""

import asyncio
import warnings
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from aiotensor.cancellation import finish
from aiotensor.threads import LoopThread

Progress: TypeAlias = Callable[[int, int], object]
Result = TypeVar("Result")

_loops: dict[None, LoopThread] = {}  # the one loop, in a container whose `setdefault` is atomic


def _loop_thread() -> LoopThread:
    if None in _loops and _loops[None].is_closed:  # by a fork
        _loops.clear()
    if None not in _loops and _loops.setdefault(None, made := LoopThread("files")) is not made:
        made.close(0)
    return _loops[None]


class _Report(NamedTuple):
    done: int
    total: int
    heard: Future[None]


def _uncancellable() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class BackgroundLoad(Generic[Result]):
    """A load under way. One caller waits for it, with `awaitable` or `wait`, and calls its `progress`.

    `work` runs on the loads' loop, and returns the last step, which the caller runs on its own thread. When
    the caller gives up, `work` is cancelled, unless it has called `begin_writing`.
    """

    def __init__(
        self,
        work: Callable[["BackgroundLoad[Result]"], Coroutine[Any, Any, Callable[[], Result]]],
        progress: Progress | None = None,
    ) -> None:
        self.has_written = False
        self._progress = progress
        self._is_given_up = False
        self._task: asyncio.Task[Any] | None = None
        self._reported: Future[_Report | None] = _uncancellable()  # None once the work has ended
        self._heard: Future[None] = _uncancellable()
        self._ended: Future[None] = _uncancellable()
        self._outcome: list[Callable[[], Result] | BaseException] = []  # taken out, so that it keeps nothing
        self._loop = _loop_thread()
        self._loop.submit(self._run(work))

    # On the loads' loop

    async def _run(self, work: Callable[[Any], Coroutine[Any, Any, Callable[[], Result]]]) -> None:
        self._task = asyncio.current_task()
        if self._is_given_up:
            self._stop()
        try:
            self._outcome.append(await work(self))
        except BaseException as error:
            self._outcome.append(error)
        self._task = None
        del work
        self._ended.set_result(None)
        if not self._reported.done():  # else the caller has given up, and waits only for the end
            self._reported.set_result(None)

    async def report(self, done: int, total: int) -> None:
        """Wait until the caller's `progress` has been called."""
        if self._progress is not None and not self._is_given_up:
            heard = self._heard = _uncancellable()
            self._reported.set_result(_Report(done, total, heard))
            await asyncio.wrap_future(heard)

    def begin_writing(self) -> None:
        """Call this before each write to the caller's arrays. From the first on, the load runs to its end."""
        if self._is_given_up and not self.has_written:
            raise asyncio.CancelledError
        self.has_written = True

    def _stop(self) -> None:
        self._is_given_up = True
        if self._task is not None and not self.has_written:
            self._task.cancel()
        elif not self._heard.done():
            self._heard.set_result(None)

    # On the caller's thread

    def _go_on(self, report: _Report) -> None:
        self._reported = _uncancellable()
        report.heard.set_result(None)

    def _result(self) -> Result:
        outcome = self._outcome.pop()
        try:
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome()
        finally:
            del outcome  # the error's traceback holds this frame

    def _wind_up(self) -> None:
        if self.has_written:
            self._result()
        self._outcome.clear()

    def wait(self) -> Result:
        try:
            while report := self._reported.result():
                assert self._progress is not None
                self._progress(report.done, report.total)
                self._go_on(report)
        except BaseException:
            self._loop.call(self._stop)
            self._ended.result()
            self._wind_up()
            raise
        return self._result()

    def awaitable(self) -> Coroutine[Any, Any, Result]:
        return _Started(self._wait())

    async def _wait(self) -> Result:
        try:
            await asyncio.sleep(0)  # `_Started` runs up to here
            while report := await asyncio.wrap_future(self._reported):
                assert self._progress is not None
                self._progress(report.done, report.total)
                await asyncio.sleep(0)  # a cancellation from `progress` arrives before any more is read
                self._go_on(report)
        except GeneratorExit:
            self._loop.call(self._stop)
            raise
        except BaseException:
            self._loop.call(self._stop)
            try:
                await finish(self._ended)
            finally:
                self._wind_up()
            raise
        return self._result()


class _Started(Coroutine[Any, Any, Result], Generator[Any, Any, Result]):
    """A coroutine that is already inside its `try`.

    A task that is cancelled before its first step would not run an ordinary one at all, and the load would
    go on writing after the cancellation had been raised.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Result]) -> None:
        self._coroutine = coroutine
        self._is_used = False
        coroutine.send(None)

    def send(self, value: Any) -> Any:
        self._is_used = True
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        self._is_used = True
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._is_used = True
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Result]:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # asyncio and anyio look at `cr_frame` and the like

    def __del__(self) -> None:
        if not self._is_used:
            warnings.warn("a load was never awaited; in plain code, call at.load_blocking", RuntimeWarning, 2)
