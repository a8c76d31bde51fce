"""Rule 5: cancelling ends a wait, never the work."""

import asyncio
import weakref

import numpy as np
import pytest


async def waiting(awaitable):
    async def wait():
        return await awaitable

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)
    return task


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_cancelled_wait_returns_at_once_and_the_work_still_runs(rt):
    gate, t = rt.event(), rt.zeros(4)
    fill = t.fill(1, after=gate)
    await cancel(await waiting(fill))
    assert fill.cancelled() and not t.ready
    gate.set_result(None)
    assert (await t.numpy()).tolist() == [1] * 4


async def test_a_timeout_leaves_the_work_queued(rt):
    gate, t = rt.event(), rt.zeros(4)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(t.fill(1, after=gate), 0.001)
    with pytest.raises(TimeoutError, match="still pending"):
        t.wait(0.001)
    gate.set_result(None)
    assert (await t.numpy()).tolist() == [1] * 4


async def test_tasks_that_share_a_tensor_never_cancel_each_other(rt):
    gate = rt.event()
    t = rt.zeros(4, after=gate)
    quitter, stayer = await waiting(t), await waiting(t)
    await cancel(quitter)
    gate.set_result(None)
    assert await stayer is t


async def test_a_cancelled_event_still_orders_work_and_can_still_be_set(rt):
    gate = rt.event()
    before = rt.full(2, 1, after=gate)
    assert gate.cancel()
    after = rt.full(2, 2, after=gate)
    assert not before.ready and not after.ready
    gate.set_result("value")
    assert [(await t.numpy()).tolist() for t in (before, after)] == [[1, 1], [2, 2]]
    assert gate.cancelled() and gate.wait() == "value"


@pytest.mark.parametrize("size", [1, 1 << 20])
async def test_a_wrapped_source_is_kept_until_the_work_has_ended_and_no_longer(rt, size):
    gate, t, source = rt.event(), rt.empty(size, "uint8"), np.full(size, 7, np.uint8)
    borrowed = weakref.ref(source)
    await cancel(await waiting(t.copy_from(rt.wrap(source), after=gate)))
    del source
    assert borrowed() is not None
    gate.set_result(None)
    assert (await t.numpy() == 7).all()
    assert borrowed() is None


async def test_a_cancelled_read_still_fills_its_array(rt):
    gate, out = rt.event(), np.zeros(4, np.float32)
    await cancel(await waiting(rt.full(4, 1).numpy(out, after=gate)))
    gate.set_result(None)
    await rt.synchronize()
    assert out.tolist() == [1] * 4


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("in_one_tick", [False, True])
async def test_two_cancelled_operations_free_their_tensor_once(rt, order, in_one_tick):
    neighbour, t = await rt.full(100, 9, "uint8"), await rt.zeros(1000, "uint8")
    gates = [rt.event(), rt.event()]
    tasks = [await waiting(t[:500].fill(1, after=gates[0])), await waiting(t[500:].fill(2, after=gates[1]))]
    for task in tasks:
        await cancel(task)
    free = t.free()
    for index in order:
        assert rt.stats().host.in_use == 1100
        gates[index].set_result(None)
        if not in_one_tick:
            await rt.empty(0).numpy()
            await asyncio.sleep(0)
    await free
    assert rt.stats().host.in_use == 100
    first, second = rt.full(1000, 3, "uint8"), rt.full(1000, 4, "uint8")
    assert [set(await each.numpy()) for each in (neighbour, first, second)] == [{9}, {3}, {4}]


async def test_a_task_cancelled_as_its_work_ends_is_cancelled(rt):
    gate = rt.event()
    task = await waiting(gate)
    gate.set_result(1)
    await cancel(task)
    assert gate.result() == 1


async def test_a_cancelled_wait_lets_go_of_its_tensor(rt):
    gate = rt.event()
    t = rt.zeros(4, after=gate)
    handle = weakref.ref(t)
    fill = t.fill(1)
    assert (await asyncio.wait([fill], timeout=0.001))[1] == {fill}
    del t, fill
    assert handle() is None
    gate.set_result(None)
