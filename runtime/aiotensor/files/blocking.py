"""Runs a coroutine for plain code, whose thread may have a loop running already."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

Result = TypeVar("Result")


def run_to_the_end(start: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
    """The result of `await start()`, on a new loop. Ctrl-C cancels it, and is raised once it has stopped."""
    outcome: list[Result] = []  # not the task's result, of which asyncio takes a repr on the main thread

    async def main() -> None:
        outcome.append(await start())

    if asyncio._get_running_loop() is None:
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.run(main())
    else:
        _run_on_a_thread(main())
    return outcome.pop()


def _run_on_a_thread(main: Coroutine[Any, Any, None]) -> None:
    loop = uvloop.new_event_loop()
    task = loop.create_task(main, context=contextvars.copy_context())
    ended = threading.Event()  # a join that Ctrl-C has interrupted may take the thread for dead

    def serve() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    thread = threading.Thread(target=serve, name="aiotensor load")
    try:
        thread.start()  # the load may be under way before this returns
        ended.wait()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # it has just ended, and its loop is closed
            loop.call_soon_threadsafe(task.cancel)
        raise
    finally:
        if thread.is_alive():
            thread.join()
    task.result()
