"""The Python threads that aiotensor owns: pools of them, and event loops on them.

All are daemons, so that a stuck call cannot keep the process alive. But a daemon thread that is inside a C++
library when the interpreter ends aborts the process. So at exit each is told to end, and has GRACE to do so.
"""

import asyncio
import contextvars
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")

# Errors, Ctrl-C and exit wait this many seconds for a call on a thread. A stuck one must not hold them up.
GRACE = 1.0

_threads: dict[threading.Thread, Callable[[], object]] = {}  # each with what tells it to end
_exiting: set[int] = set()  # the process, once it has told them


def start_thread(name: str, main: Callable[[], None], stop: Callable[[], object]) -> threading.Thread:
    """A thread for `main` alone. At exit, `stop` is called to tell it to end."""

    def run() -> None:
        try:
            main()
        finally:
            del _threads[thread]

    thread = threading.Thread(target=run, name=f"aiotensor {name}", daemon=True)
    _threads[thread] = stop
    try:
        contextvars.Context().run(thread.start)  # without the GIL, it would inherit the caller's variables
    except RuntimeError:  # the system has no thread to give
        del _threads[thread]
        raise
    return thread


def _join(thread: threading.Thread, timeout: float | None) -> None:
    if thread is not threading.current_thread() and thread.is_alive():
        thread.join(timeout)


def end_threads() -> None:
    """At exit: tell every thread to end, and give them GRACE together."""
    _exiting.add(os.getpid())
    deadline = time.monotonic() + GRACE
    threads = {thread: stop for thread, stop in _threads.copy().items() if thread.is_alive()}
    for stop in threads.values():
        stop()
    for thread in threads:
        _join(thread, max(deadline - time.monotonic(), 0))


def _run(future: Future[Any], call: list[Callable[[], Any]]) -> None:
    """The call is taken out of its list, so that its arguments are let go before its waiter wakes."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call.pop()())
        except BaseException as error:
            future.set_exception(error)
            del future  # the error's traceback holds this frame


class ThreadPool(Executor):
    """Runs calls on at most `size` threads, which start on demand, and begins them in the order given.

    A `ThreadPoolExecutor` would not do. Its `submit` takes a lock of the whole process, which the collector
    may be running under when it calls a finaliser, and one stuck call keeps the interpreter from exiting.
    This takes no lock: each step on its containers is atomic. A forked child finds it empty and usable.

    Args:
        size: The most threads.
        name: What follows "aiotensor " in their names.
        idle_seconds: A thread ends after this long without a call. None keeps it until `shutdown`.
    """

    def __init__(self, size: int, name: str, idle_seconds: float | None = 5) -> None:
        self._size, self._name, self._idle_seconds = size, name, idle_seconds
        self._is_shut_down = False
        self._start_afresh()
        _pools.add(self)

    def _start_afresh(self) -> None:
        self._calls: deque[tuple[Future[Any], list[Callable[[], Any]]]] = deque()
        self._vacancies = [None] * self._size  # one is taken for each thread
        self._idle: dict[SimpleQueue[None], bool] = {}  # what each idle thread sleeps on

    def submit(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        """Queue a call. At exit, if no thread is to be had, it runs at once on the caller's."""
        future: Future[Result] = Future()
        if os.getpid() in _exiting:
            _run(future, [partial(fn, *args, **kwargs)])
            return future
        if self._is_shut_down:
            raise RuntimeError(f"the threads of aiotensor's {self._name} have been shut down")
        self._calls.append((future, [partial(fn, *args, **kwargs)]))
        try:
            self._find_a_thread()
        except RuntimeError:
            if len(self._vacancies) < self._size or not future.cancel():  # it shares those that there are
                return future
            if threading.main_thread().is_alive():
                raise
            future = Future()  # exit has begun, and from Python 3.12 on no thread can start then
            _run(future, [partial(fn, *args, **kwargs)])
        return future

    def _find_a_thread(self) -> None:
        with suppress(KeyError):
            return self._idle.popitem()[0].put(None)  # the last to fall asleep, so that spare ones end
        try:
            self._vacancies.pop()
        except IndexError:
            return
        try:
            start_thread(self._name, self._serve, self._stop)
        except RuntimeError:
            self._vacancies.append(None)
            raise

    def _serve(self) -> None:
        alarm: SimpleQueue[None] = SimpleQueue()
        while True:
            with suppress(IndexError):
                while True:
                    _run(*self._calls.popleft())
            self._idle[alarm] = True
            if not self._calls and not self._is_shut_down:
                with suppress(Empty):
                    alarm.get(timeout=self._idle_seconds)
            if self._idle.pop(alarm, False) and not self._calls:
                self._vacancies.append(None)
                try:
                    if not self._calls:  # one that came just now found neither a sleeper nor a vacancy
                        return
                    self._vacancies.pop()
                except IndexError:
                    return

    def _stop(self) -> None:
        self._is_shut_down = True
        with suppress(KeyError):
            while True:
                self._idle.popitem()[0].put(None)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the threads after the calls that they have. It never waits for the thread that calls it."""
        self._stop()
        with suppress(IndexError):
            while cancel_futures:
                future, _ = self._calls.popleft()
                future.cancel()
                future.set_running_or_notify_cancel()
        if wait:
            self.join(None)

    def join(self, timeout: float | None) -> None:
        """After `shutdown`, wait until the threads have ended, for `timeout` seconds at most."""
        began = time.monotonic()
        for thread, stop in _threads.copy().items():
            if stop == self._stop:
                _join(thread, None if timeout is None else max(began + timeout - time.monotonic(), 0))


_pools: WeakSet[ThreadPool] = WeakSet()
_helpers = ThreadPool(64, "helper")


def map_on_threads(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """`work` of each item, on this thread and up to `threads - 1` more. Raises the earliest item's error.

    It waits only for helpers that have begun, so `work` may call it too. None is at work once it returns.
    """
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}
    indices = itertools.count()  # without the GIL, the iterator of a range may skip or repeat one

    def drain() -> None:
        while not errors and (index := next(indices)) < len(items):
            try:
                results[index] = work(items[index])
            except BaseException as error:
                errors[index] = error

    helpers = []
    with suppress(RuntimeError):  # the system has no more threads, so this one does it all
        for _ in range(min(threads, len(items)) - 1):
            helpers.append(_helpers.submit(drain))
    drain()
    wait([helper for helper in helpers if not helper.cancel()])
    try:
        if errors:
            raise errors[min(errors)]
        return [results[index] for index in range(len(items))]
    finally:  # a cancelled helper is still queued, and holds these
        results.clear()
        errors.clear()
        items = ()


class _TaskFuture(Future[Result]):
    """A task's outcome, for other threads. Cancelling asks the task to stop, and this ends when it has."""

    def __init__(self, call: Callable[[Callable[[], object]], None]) -> None:
        super().__init__()
        self._call = call
        self._task: asyncio.Task[None] | None = None

    def begin(
        self, coroutine: Coroutine[Any, Any, Result], context: contextvars.Context
    ) -> asyncio.Task[None]:
        async def main() -> None:
            try:
                self.set_result(await coroutine)
            except asyncio.CancelledError:
                raise
            except BaseException as error:  # SystemExit too, which would stop the loop
                self.set_exception(error)

        self._task = asyncio.get_running_loop().create_task(main(), context=context)
        return self._task

    def cancel(self) -> bool:
        self._call(lambda: self._task and self._task.cancel())
        return self.cancelled()

    def end(self) -> None:
        self._task = None
        if not self.done():
            super().cancel()
            self.set_running_or_notify_cancel()


class LoopThread:
    """A uvloop event loop on a thread of its own, for plain code, whose thread may have a loop running too.

    It runs until `close`, or exit. `ended` is a future for the end of its thread. In a forked child it is
    closed.
    """

    def __init__(self, name: str) -> None:
        import uvloop  # here, since it is slow to import

        self._loop = uvloop.new_event_loop()
        self._process = os.getpid()
        self._is_closed = False
        self._closing = asyncio.Event()
        self._unfinished: dict[_TaskFuture[Any], Coroutine[Any, Any, Any]] = {}
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()  # so that a waiter's cancellation does not reach it
        try:
            self._thread = start_thread(name, self._main, self._stop)
        except RuntimeError:
            self._loop.close()
            raise

    def _main(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._closing.wait())
        finally:
            for future in self._unfinished.copy():
                self._end(future)
            self.ended.set_result(None)

    def _end(self, future: _TaskFuture[Any]) -> None:
        if (coroutine := self._unfinished.pop(future, None)) is not None:
            future.end()
            coroutine.close()  # it may never have begun

    @property
    def is_closed(self) -> bool:
        return self._is_closed or self._process != os.getpid()

    def call(self, callback: Callable[[], object]) -> None:
        """Have the loop call `callback` soon. Once the loop has ended, this does nothing."""
        if self._process == os.getpid():
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(callback)

    def submit(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Run `coroutine` as a task, in a copy of the caller's context.

        The future's `cancel()` cancels the task, and the future ends only once the task has.
        """
        future: _TaskFuture[Result] = _TaskFuture(self.call)
        context = contextvars.copy_context()

        def begin() -> None:
            if not self._closing.is_set() and future in self._unfinished:
                future.begin(coroutine, context).add_done_callback(lambda _: self._end(future))

        self._unfinished[future] = coroutine
        if self.is_closed:
            self._end(future)
            raise RuntimeError(f"the event loop of {self._thread.name} is closed")
        self.call(begin)
        return future

    def run(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """Block for the result of `coroutine`. Ctrl-C cancels it, and is raised once it has stopped."""
        future = self.submit(coroutine)
        try:
            return future.result()
        finally:
            if not future.done():
                future.cancel()
                wait([future])
            del future  # the error's traceback holds this frame

    def _stop(self) -> None:
        self._is_closed = True
        self.call(self._closing.set)

    def close(self, timeout: float | None = None) -> None:
        """Cancel the tasks that are left, and wait `timeout` seconds at most for them and the thread.

        It may be called again, and from any thread. On the loop's own, it does not wait.
        """
        self._stop()
        if self._process != os.getpid() or self._thread is threading.current_thread():
            return
        if wait([self.ended], timeout).done:  # a join that Ctrl-C interrupts may take the thread for dead
            _join(self._thread, None)


def _after_fork() -> None:
    for pool in _pools:
        pool._start_afresh()


os.register_at_fork(after_in_child=_after_fork)
