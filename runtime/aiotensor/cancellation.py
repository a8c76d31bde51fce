"""Finishing a clean-up, however often the task that waits for it is cancelled.

asyncio cancels a task once, so an `await` in a `finally` usually runs to its end. anyio's scopes, and so
FastAPI, cancel it again at every `await` until it has left the scope, which would cut that clean-up short.
"""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")

_running: set[asyncio.Future[Any]] = set()  # a loop holds its tasks weakly


class _CleanUp(asyncio.Task[Result]):
    def cancel(self, msg: Any = None) -> bool:
        # `asyncio.run` cancels every task that is left when its loop has stopped, and then waits for them.
        return self.get_loop().is_running() and super().cancel(msg)


def _as_future(work: Awaitable[Result] | concurrent.futures.Future[Result]) -> asyncio.Future[Result]:
    if isinstance(work, concurrent.futures.Future):
        return asyncio.wrap_future(work)
    if not isinstance(work, Coroutine):
        return asyncio.ensure_future(work)
    task = _CleanUp(work, name="aiotensor clean-up")
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


async def finish(work: Awaitable[Result] | concurrent.futures.Future[Result]) -> Result:
    """Await `work` to its end. A cancellation never reaches it, and is raised after it has ended.

    An error of `work` is raised instead, as in a `finally`. A coroutine runs as a task of its own, so it may
    bound itself with `asyncio.timeout`.
    """
    future = _as_future(work)
    cancelled = None
    try:
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancelled = error
        result = future.result()
        if cancelled is not None:
            raise cancelled
        return result
    finally:
        del work, future, cancelled  # the error's traceback holds this frame, and a cycle would keep tensors


async def finish_if_cancelled(work: Awaitable[Result]) -> Result:
    """For an `aclose()`: `finish` in a task that has been cancelled, and else a wait that can time out."""
    task = asyncio.current_task()
    return await (finish(work) if task is not None and task.cancelling() else work)
