"""A lease is an operation whose body is the user's block."""

import asyncio
import threading

import numpy as np
import pytest

import aiotensor as at
from aiotensor.interop import exports

both_sides = pytest.mark.parametrize("side", ["on_host", "on_device"])


async def queued(lease, until=None):
    """A task that has queued the lease, and stays in its block until `until` has ended."""

    async def hold():
        async with lease:
            if until is not None:
                await until

    task = asyncio.create_task(hold())
    await asyncio.sleep(0)
    return task


async def elsewhere(call):
    """What `call` returns in a task that holds no lease."""

    async def make():
        return [call()]

    return (await asyncio.create_task(make()))[0]


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_lease_syncs_first_and_what_it_writes_is_kept(rt):
    t = rt.full((2, 2), 1, "int16", on_device=True)
    async with t[1].on_host(write=True) as array:
        assert (array.tolist(), array.dtype) == ([1, 1], np.int16)
        array += 1
    assert (await t.numpy()).tolist() == [[1, 1], [2, 2]]


def test_a_plain_with_blocks_a_thread_and_needs_no_loop(rt):
    gate = rt.event()
    t = rt.full(2, 1, on_device=True, after=gate)
    setter = threading.Thread(target=gate.set_result)
    setter.start()
    with t.on_host() as array:
        assert array.tolist() == [1, 1]
    setter.join()


async def test_a_device_lease_gives_a_handle_for_the_length_of_its_block(rt):
    t = rt.full((2, 3), 1, "int16")
    async with t.on_device(write=True) as handle:
        assert (handle.shape, handle.dtype, handle.nbytes) == ((2, 3), np.int16, 12)
        if on_host := handle.__dlpack_device__() == (1, 0):
            np.from_dlpack(handle)[:] += 1
    assert (await t.numpy() == 1 + on_host).all()
    with pytest.raises(at.ClosedError, match="has ended"):
        handle.__dlpack__()


async def test_the_array_is_writable_only_inside_a_write_lease(rt):
    t = rt.zeros(2)
    async with t.on_host() as array:
        assert not array.flags.writeable
    async with t.on_host(write=True) as array:
        array[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        array[1] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    assert (await t.numpy()).tolist() == [1, 0]


@both_sides
async def test_a_read_lease_holds_up_writes_alone(rt, side):
    t = rt.full(2, 1)
    async with getattr(t, side)():
        await (await queued(t.on_host()))
        assert (await t.numpy()).tolist() == [1, 1]
        fill = await elsewhere(lambda: t.fill(2))
        await rt.zeros(1 << 20).numpy()
        assert not fill.done()
    await fill


async def test_a_write_lease_holds_up_its_own_bytes_alone(rt):
    t = rt.zeros(4)
    async with t[:2].on_host(write=True) as array:
        await t[2:].fill(2)
        read = await elsewhere(t.numpy)
        array[:] = 1
    assert (await read).tolist() == [1, 1, 2, 2]


@both_sides
@pytest.mark.parametrize("write", [False, True])
async def test_the_holder_gets_deadlock_error_for_a_conflicting_call(rt, side, write):
    t, other = await rt.full(4, 1), await rt.zeros(4)
    writes = [t.clear, t[3:].clear, t.free, rt.synchronize, lambda: t.copy_from(other)]
    writes += [lambda: t.to_host(keep_device=False), t.on_host(write=True).__enter__]
    reads = [t.numpy, t.clone, t.to_device, t.wait, lambda: other.copy_from(t), t.on_host().__enter__]
    async with getattr(t, side)(write):
        pending = rt.stats().pending
        for call in writes + reads * write:
            with pytest.raises(
                at.DeadlockError, match=f"lease that you hold on bytes 0..16 of tensor {t.id}"
            ):
                call()
        assert rt.stats().pending == pending
    assert (await t.numpy()).tolist() == [1] * 4


async def test_the_holder_gets_deadlock_error_for_work_that_waits_for_it_by_way_of_other_work(rt):
    t = rt.zeros(2)
    async with t.on_host():
        fill = await elsewhere(lambda: t.fill(1))
        barrier = await elsewhere(rt.synchronize)
        read, last = t.numpy(), rt.empty(1).clear(after=barrier)
        for event in (fill, read, barrier, last):
            with pytest.raises(at.DeadlockError):
                await event
    assert (await read).tolist() == [1, 1]


async def test_blocking_the_thread_of_a_task_that_holds_a_lease_is_a_deadlock_error(rt):
    leave, t = rt.event(), await rt.zeros(2)
    task = await queued(t.on_host(write=True), until=leave)
    for event in (t.numpy(), rt.synchronize()):
        with pytest.raises(at.DeadlockError):
            event.wait(5)
    leave.set_result(None)
    await task


@both_sides
@pytest.mark.parametrize("write", [False, True])
async def test_a_cancelled_entry_changes_nothing(rt, side, write):
    gate, t = rt.event(), await rt.full(2, 1, on_device=side == "on_host")
    status = t.sync_status
    await cancel(await queued(getattr(t, side)(write, after=gate)))
    await rt.synchronize()
    assert t.sync_status is status
    assert (await t.numpy()).tolist() == [1, 1]
    assert (await t.fill(2)).sync_status is status  # so it is placed as it was
    assert not gate.done()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
async def test_a_tensor_is_placed_until_the_last_of_its_queued_device_leases_is_cancelled(rt, order):
    gate, t = rt.event(), await rt.full(4, 1)
    tasks = [await queued(t[i].on_device(after=gate)) for i in range(2)]
    await cancel(tasks[order[0]])
    assert (await t[2].fill(2)).sync_status is at.SyncStatus.NEED_SYNC_DEVICE_TO_HOST
    await cancel(tasks[order[1]])
    assert (await t[3].fill(2)).sync_status is at.SyncStatus.NEED_SYNC_HOST_TO_DEVICE


async def test_a_cancelled_entry_does_not_undo_a_later_placing(rt):
    gate, t = rt.event(), await rt.full(2, 1)
    task = await queued(t[0].on_device(after=gate))
    await t[1].to_device()
    await cancel(task)
    assert (await t.fill(2)).sync_status is at.SyncStatus.NEED_SYNC_DEVICE_TO_HOST


@both_sides
async def test_a_lease_fails_when_its_event_is_dropped_unset(rt, side):
    gate, t = rt.event(), await rt.full(2, 1)
    task = await queued(getattr(t, side)(after=[gate]))
    del gate
    with pytest.raises(at.DependencyError, match="dropped before it was set"):
        await asyncio.wait_for(task, 10)


@both_sides
def test_a_wrong_after_raises_before_the_lease_is_entered(rt, side):
    with pytest.raises(TypeError, match=f"{side}: after= takes a WaitEvent"):
        getattr(rt.zeros(2), side)(after=3)


@both_sides
async def test_operations_behind_a_cancelled_entry_run(rt, side):
    gate = rt.event()
    t = rt.full(2, 1, on_device=side == "on_host", after=gate)
    task = await queued(getattr(t, side)(write=True))
    read, fill = t.numpy(), t[0].fill(2)
    await cancel(task)
    gate.set_result(None)
    assert (await read).tolist() == [1, 1]
    await fill
    assert (await t.numpy()).tolist() == [2, 1]


async def test_an_entry_cancelled_as_its_turn_comes_holds_nothing(rt):
    gate, t = rt.event(), await rt.full(2, 1)
    task = await queued(t.on_host(write=True, after=gate))
    gate.set_result(None)
    await cancel(task)
    assert rt.stats().pending == 0 and np.asarray(t).tolist() == [1, 1]


async def test_a_cancelled_entry_stops_waiting_for_memory(limited):
    rt = limited(16)
    holder, t = await rt.zeros(4), rt.empty(4)
    task = await queued(t.on_host(write=True))
    assert rt.stats().host.waiting == 1
    await cancel(task)
    assert (rt.stats().host.waiting, rt.stats().pending) == (0, 0)
    holder.free()
    assert (await (await t.fill(1)).numpy()).tolist() == [1] * 4


def test_an_interrupt_just_before_the_block_ends_the_lease(rt, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    t = rt.full(2, 1)
    monkeypatch.setattr(exports, "as_array", interrupt)
    with pytest.raises(KeyboardInterrupt), t.on_host(write=True):
        pass
    assert t.numpy().wait(5).tolist() == [1, 1]


@both_sides
async def test_an_exception_that_leaves_a_write_lease_fails_its_range(rt, side):
    t = rt.zeros(4)
    with pytest.raises(KeyError) as raised:
        async with getattr(t[:2], side)(write=True):
            raise KeyError("half written")
    with pytest.raises(at.DependencyError) as caught:
        await t
    assert caught.value.__cause__ is raised.value
    assert (await t[2:].numpy()).tolist() == [0, 0]
    assert (await (await t.fill(1)).numpy()).tolist() == [1] * 4
    del raised, caught


async def test_a_task_cancelled_inside_a_write_lease_fails_its_range(rt):
    t = await rt.zeros(2)
    await cancel(await queued(t.on_host(write=True), until=rt.event()))
    with pytest.raises(at.DependencyError, match="CancelledError"):
        await t.numpy()


async def test_an_exception_that_leaves_a_read_lease_harms_nothing(rt):
    t = rt.zeros(2)
    with pytest.raises(KeyError):
        async with t.on_host():
            raise KeyError
    assert (await t.numpy()).tolist() == [0, 0]


def test_a_write_lease_that_is_dropped_inside_its_block_fails_its_range(rt):
    t = rt.zeros(2)
    t.on_host(write=True).__enter__()
    with pytest.raises(at.DependencyError, match="dropped inside its block"):
        t.wait(5)


async def test_one_lease_object_serves_one_block_at_a_time(rt):
    lease = rt.zeros(2).on_host()
    for _ in range(2):
        async with lease:
            with pytest.raises(RuntimeError, match="in use"):
                await lease.__aenter__()


@pytest.mark.parametrize("is_freed", [False, True])
async def test_an_await_behind_a_cancelled_write_lease_hears_of_the_write_before(rt, is_freed):
    tensor, write_gate, lease_gate = rt.zeros(4), rt.event(), rt.event()
    tensor.fill(1, after=write_gate)
    entering = asyncio.ensure_future(tensor.on_host(write=True, after=lease_gate).__aenter__())
    await asyncio.sleep(0)
    waiting = asyncio.ensure_future(tensor)
    await asyncio.sleep(0)
    if is_freed:
        tensor.free()
    entering.cancel()
    await asyncio.wait([entering])
    write_gate.set_exception(KeyError("first"))
    with pytest.raises(at.DependencyError, match="first"):
        await waiting
