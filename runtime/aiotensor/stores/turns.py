"""Limits how many loads have files or connections open, so that any number can be started at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Hashable
from concurrent.futures import Executor
from weakref import WeakValueDictionary

from aiotensor.stores.remote import MOST_REQUESTS
from aiotensor.stores.sources import Location
from aiotensor.threads import ThreadPool

# A load holds a descriptor for each batch under way, and a process often has only 1,024.
_MOST_LOADS = 32
_MOST_REMOTE_LOADS = 16

_turns: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()


@contextlib.asynccontextmanager
async def taking_a_turn(location: Location, group: Hashable) -> AsyncIterator[Executor | None]:
    """Waits while too many loads of `group` are under way. Gives the threads for what blocks on `location`.

    Loads wait for memory during their turn, so each runtime has a group of its own.
    """
    turns = _turns.setdefault(
        (asyncio.get_running_loop(), group, location.is_remote),
        asyncio.Semaphore(_MOST_REMOTE_LOADS if location.is_remote else _MOST_LOADS),
    )
    async with turns:
        if not location.is_remote:
            yield None
            return
        threads = ThreadPool(MOST_REQUESTS, "load")  # a slow server must not fill the loop's
        try:
            yield threads
        finally:
            location.give_up()
            threads.shutdown(wait=False)
