"""What happens when the process ends, a child of `multiprocessing` too: queued work that can end is finished.

1. The callbacks of `before_exit` stop whatever would go on queuing work.
2. Queued work runs for as long as any of it can, and our Python threads are ended (see threads.py).
3. What is left waits for something that will never come, such as an unset event. Closing fails it.
4. The callbacks of `after_work` report what was lost, and may call `fail`.

Ctrl-C abandons the rest.
"""

import atexit
import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import parent_process, util
from typing import NoReturn, TypeVar

# This also ends its threads at exit. Handlers run last first, so it must be imported before ours is added.
import aiotensor._native.bindings.function_threads  # noqa: F401
from aiotensor._native.bindings.engine import all_work, fail_at_exit, is_running_before
from aiotensor.threads import end_threads

Callback = TypeVar("Callback", bound=Callable[[], object])

_POLL_SECONDS = 0.005
_PATIENCE = 10.0  # seconds, after which the user is told what holds up the exit

_logger = logging.getLogger("aiotensor")
_before: dict[Callable[[], object], int] = {}  # each with the process that it is for
_after: list[Callable[[], object]] = []
_finished: set[int] = set()  # processes, since a forked child inherits these
_failed: set[int] = set()


def before_exit(callback: Callable[[], object]) -> None:
    """Have `callback` called first at this process's exit, unless it is given to `forget` before then."""
    _before[callback] = os.getpid()


def forget(callback: Callable[[], object]) -> None:
    _before.pop(callback, None)


def after_work(callback: Callback) -> Callback:
    """A decorator: call this at exit, in forked children too, once every queued operation has ended."""
    _after.append(callback)
    return callback


def fail() -> None:
    """Turn an exit status of 0 into 1. Python's own clean-up still runs."""
    _failed.add(os.getpid())
    fail_at_exit()


def _call(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception:
        _logger.exception("A clean-up failed at exit")


def _wait_for_work(close: bool) -> None:
    """Until it has all ended. Without `close`, also until none of it is running."""
    warn_at = time.monotonic() + _PATIENCE
    for event in all_work(close):
        idle_polls = 0  # one is not enough, since memory that has come back may be about to start more
        while not event.done() and idle_polls < 3:
            idle_polls = 0 if close or is_running_before(event) else idle_polls + 1
            time.sleep(_POLL_SECONDS)
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                _logger.warning("Exit is waiting for queued work, which Ctrl-C abandons: %r", event)


@atexit.register
def _finish() -> None:
    if os.getpid() in _finished:
        return
    _finished.add(os.getpid())
    try:
        for callback, process in reversed(_before.copy().items()):
            if process == os.getpid():
                _call(callback)
        _wait_for_work(close=False)
        end_threads()
        _wait_for_work(close=False)  # for what those threads have set free
        _wait_for_work(close=True)
    except KeyboardInterrupt:
        fail()
        raise
    finally:
        for callback in _after:
            _call(callback)


def _finish_before_os_exit() -> None:
    """A forked child of `multiprocessing` runs no handler of ours: it joins its threads and calls `os._exit`.

    This runs once its target has returned, so that no `os._exit` of the user's own is held up.
    """
    os_exit = os._exit

    def finish_and_exit(status: int) -> NoReturn:
        try:
            _finish()
            for stream in sys.stdout, sys.stderr:
                with suppress(AttributeError, ValueError):
                    stream.flush()
        finally:
            os_exit(status or int(os.getpid() in _failed))

    os._exit = finish_and_exit


def _watch_child(_: object = None) -> None:
    util.Finalize(None, _finish_before_os_exit, exitpriority=0)


util.register_after_fork(_watch_child, _watch_child)
if parent_process() is not None:
    _watch_child()
