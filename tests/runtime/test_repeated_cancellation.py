"""A clean-up that awaits is finished, however often its task is cancelled."""

import asyncio

import pytest

from aiotensor.cancellation import finish


async def cancel_for_a_while(task):
    for _ in range(20):
        task.cancel()
        await asyncio.sleep(0)


@pytest.mark.parametrize("fails", [False, True])
async def test_finish_raises_the_cancellation_afterwards_unless_the_work_failed(fails):
    gate = asyncio.Event()

    async def clean_up():
        await gate.wait()
        if fails:
            raise KeyError

    task = asyncio.create_task(finish(clean_up()))
    await asyncio.sleep(0)
    await cancel_for_a_while(task)
    assert not task.done()
    gate.set()
    with pytest.raises(KeyError if fails else asyncio.CancelledError):
        await task


def test_the_end_of_asyncio_run_does_not_cut_a_clean_up_short():
    steps = []

    async def clean_up():
        for step in range(10):
            await asyncio.sleep(0)
            steps.append(step)

    async def main():
        task = asyncio.create_task(finish(clean_up()))
        await asyncio.sleep(0)
        return task

    assert asyncio.run(main()).cancelled() and len(steps) == 10
