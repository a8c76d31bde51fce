"""Functions and callers that the batcher's tests share."""

import asyncio
import threading

import pytest

from tests.pipeline.stages import turns


class Model:
    """Doubles its items once `gate` is open, and fails on a negative one."""

    def __init__(self):
        self.batches = []
        self.gate = asyncio.Event()

    async def __call__(self, items):
        self.batches.append(list(items))
        await self.gate.wait()
        return double(items)


def double(items):
    if min(items) < 0:
        raise ArithmeticError(min(items))
    return [2 * item for item in items]


async def start(batcher, *items, timeout=None):
    tasks = [asyncio.create_task(batcher(item, timeout)) for item in items]
    await turns(5)
    return tasks


def outcomes(calls):
    return asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 10)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("aiotensor batcher")]
