"""Who holds memory while waiting for more, and when a wait is given up."""

import asyncio
import threading
from functools import partial

import numpy as np
import pytest

import aiotensor as at
from tests.memory.test_memory_limits import UNIT, pool, units

two_pools = pytest.mark.parametrize("device", ["emulated", "stand-in"], indirect=True)
one_device = pytest.mark.parametrize("device", ["emulated"], indirect=True)


async def by_lease(rt, tensor):
    async with tensor.on_host() as array:
        return int(array[0])


async def by_sync(rt, tensor):
    return int(np.asarray(await tensor.to_host())[0])


async def by_copy(rt, tensor):
    tensor.fill(1)  # so that the copy follows the waiter only through another operation
    copy = rt.empty(tensor.shape, "uint8")
    await copy.copy_from(tensor)
    values = copy[:1].numpy()
    copy.free()
    return int((await values)[0])


@two_pools
@pytest.mark.parametrize("read", [by_lease, by_sync, by_copy])
@pytest.mark.parametrize("second_asks_first", [False, True])
async def test_tasks_that_go_from_one_pool_to_the_other_all_finish(limited, read, second_asks_first):
    rt = limited(8 * UNIT, memory_timeout=None)
    bystander = await units(rt, 3)

    async def handle(count, pauses):
        result = units(rt, count, 1, on_device=True)
        if pauses:
            await asyncio.sleep(0)
        value = await read(rt, result)
        result.free()
        return value

    tasks = asyncio.gather(handle(7, second_asks_first), handle(3, False))
    for _ in range(2):
        await asyncio.sleep(0)
    assert pool(rt).in_use == 3 * UNIT
    bystander.free()
    assert await asyncio.wait_for(tasks, 20) == [1, 1]


async def test_an_operation_takes_no_memory_while_one_that_it_follows_waits(limited):
    rt = limited(8 * UNIT)
    holder, other = await units(rt, 4), rt.empty(UNIT, "uint8")
    waiter = units(rt, 5, 7)
    part, gated = waiter[:UNIT].clone(), other.to_host(after=waiter.fill(7))
    assert (pool(rt).in_use, pool(rt).waiting) == (4 * UNIT, 3)
    holder.free()
    await gated
    assert (await part.numpy() == 7).all()


async def test_another_write_to_the_same_tensor_need_not_wait_with_it(limited):
    rt = limited(8 * UNIT, memory_timeout=None)
    holder = await units(rt, 4, 2)
    waiter, rows = units(rt, 7, 1), rt.empty((2, UNIT // 2), "uint8")
    rows[0].copy_from(waiter[: UNIT // 2])
    rows[1].copy_from(holder[: UNIT // 2])
    holder.free()
    assert (await asyncio.wait_for(rows.numpy(), 20))[:, 0].tolist() == [1, 2]


async def test_what_follows_a_waiter_that_fails_fails_too(limited):
    rt = limited(4 * UNIT, memory_timeout=0.01)
    _holder = await units(rt, 2)
    waiter = units(rt, 3)
    with pytest.raises(at.DependencyError) as caught:
        await asyncio.wait_for(waiter[:UNIT].clone(), 20)
    assert isinstance(caught.value.__cause__, at.OutOfMemoryError)


async def outlast_the_timeout(rt):
    """Returns when a later request for host memory has waited it out, several times over."""
    for _ in range(3):
        with pytest.raises(at.OutOfMemoryError):
            await asyncio.wait_for(rt.empty(pool(rt).limit, "uint8").clear(), 20)


@two_pools
@pytest.mark.parametrize("how", ["a move", "a free", "a later free"])
async def test_a_waiter_outlasts_the_timeout_while_its_memory_is_behind_running_work(limited, how):
    rt = limited(8 * UNIT, memory_timeout=0.02)
    first, _pin, step = await units(rt, 6, on_device=True), await units(rt, 1), threading.Event()
    first.fill(1, after=rt.run(lambda: step.wait(20)))
    if how != "a later free":
        first.to_host(keep_device=False) if how == "a move" else first.free()
    second = units(rt, 6, 2, on_device=True)
    if how == "a later free":
        first.free()
    try:
        await outlast_the_timeout(rt)
    finally:
        step.set()
    assert (await second.numpy() == 2).all()


@pytest.mark.parametrize("device", ["stand-in"], indirect=True)
async def test_another_librarys_stream_counts_as_running_work(limited, stand_in):
    rt = limited(8 * UNIT, memory_timeout=0.02)
    first, _pin, gate = await units(rt, 6, on_device=True), await units(rt, 1), stand_in.gate(0)
    try:
        first.free(after=rt.record())
        second = units(rt, 6, 2, on_device=True)
        await outlast_the_timeout(rt)
    finally:
        stand_in.open_gate(gate)
    assert (await second.numpy() == 2).all()


@one_device
@pytest.mark.parametrize("behind", ["an event", "a lease", "no free at all"])
async def test_a_waiter_fails_if_only_the_program_can_free_its_memory(limited, behind):
    rt = limited(8 * UNIT, memory_timeout=0.01)
    holder, gate, step = await units(rt, 6), rt.event(), threading.Event()

    async def hold():
        async with holder.on_host():
            await gate

    task = asyncio.create_task(hold() if behind == "a lease" else asyncio.sleep(0))
    await asyncio.sleep(0)
    if behind == "no free at all":
        rt.run(lambda: step.wait(30))
    else:
        holder.free(after=gate if behind == "an event" else None)
    with pytest.raises(at.OutOfMemoryError):
        await asyncio.wait_for(units(rt, 6), 20)
    gate.set_result(None)
    step.set()
    await asyncio.gather(task, rt.synchronize())


@one_device
async def test_a_function_that_waits_for_the_memory_that_it_holds_fails(limited):
    rt = limited(8 * UNIT, memory_timeout=0.01)
    holder, gate = await units(rt, 6), rt.event()
    call = rt.run(lambda _: units(rt, 6).wait(20), holder, after=gate)
    holder.free()
    gate.set_result(None)
    with pytest.raises(at.OutOfMemoryError):
        await call


@one_device
async def test_an_export_that_a_running_function_holds_is_expected_back_past_the_claim(limited):
    rt = limited(3 * UNIT, memory_timeout=None)
    step = threading.Event()
    rt.run(partial(lambda array: step.wait(20), np.asarray(units(rt, 2).wait())))
    units(rt, 3).free()
    last = units(rt, 1)
    await asyncio.sleep(0.8)  # a claim is measured in time
    assert pool(rt).waiting == 2
    step.set()
    await asyncio.wait_for(last, 20)
