"""Nobody waits in vain: a request passes the earlier waiters exactly when that costs them nothing."""

import asyncio
import random

import numpy as np
import pytest

from tests.memory.test_memory_limits import UNIT, both_sides, pool, units


@both_sides
@pytest.mark.parametrize("handlers", [2, 5])
async def test_a_task_allocates_inside_its_lease_while_others_wait(limited, on_device, handlers):
    rt = limited(8 * UNIT, memory_timeout=None)
    all_asked = asyncio.Event()

    async def handler(value):
        large = await units(rt, 5, on_device=on_device)
        async with large.on_device() if on_device else large.on_host():
            await all_asked.wait()
            waiting = pool(rt, on_device).waiting
            small = rt.full(16, value, "uint8", on_device=on_device)
            assert pool(rt, on_device).waiting == waiting
            assert (await small.numpy() == value).all()
        large.free()

    tasks = [asyncio.create_task(handler(value)) for value in range(handlers)]
    await asyncio.sleep(0)
    assert pool(rt, on_device).waiting == handlers - 1
    all_asked.set()
    await asyncio.wait_for(asyncio.gather(*tasks), 20)


@pytest.mark.parametrize("behind", ["an event", "a lease"])
@pytest.mark.parametrize("waiter_is_freed", [False, True])
async def test_a_queued_free_counts_as_memory_on_its_way_back(limited, behind, waiter_is_freed):
    rt = limited(8 * UNIT)
    holder, gate, entered = await units(rt, 4), rt.event(), asyncio.Event()

    async def hold():
        async with holder.on_host():
            entered.set()
            await gate

    if behind == "a lease":
        task = asyncio.create_task(hold())
        await entered.wait()
    holder.free(after=gate if behind == "an event" else None)
    waiter = units(rt, 6)
    if waiter_is_freed:
        waiter.free()
    harmless, harmful = units(rt, 2), units(rt, 1)
    assert (pool(rt).in_use, pool(rt).waiting) == (6 * UNIT, 2)
    await harmless
    gate.set_result(None)
    if behind == "a lease":
        await task
    if not waiter_is_freed:
        (await waiter).free()
    await harmful


async def test_a_request_respects_every_waiter_and_not_just_the_oldest(limited):
    rt = limited(8 * UNIT)
    gate = rt.event()
    units(rt, 6).free(after=gate)
    first = units(rt, 3)
    first.free()
    second = units(rt, 8)
    second.free()
    last = units(rt, 1)
    assert pool(rt).waiting == 3
    gate.set_result(None)
    await asyncio.wait_for(last, 20)


async def test_an_array_that_outlives_its_tensor_delays_no_request(limited):
    rt = limited(12 * UNIT)
    weights = np.asarray(await units(rt, 4))
    holder = await units(rt, 5)
    async with holder.on_host():
        waiter, small = units(rt, 5), units(rt, 1)
        assert pool(rt).waiting == 1
        await small
    holder.free()
    await waiter
    assert not weights.any()


@pytest.mark.parametrize("size", [6, 7, 8])
async def test_an_export_that_no_call_holds_is_not_expected_back(limited, size):
    rt = limited(12 * UNIT, memory_timeout=None)
    weights, holder = np.asarray(await units(rt, 4)), await units(rt, 5)
    async with holder.on_host():
        rt.tensor(np.zeros(size * UNIT, np.uint8)).free()
        await asyncio.wait_for(units(rt, 1).free(), 20)
    holder.free()
    await asyncio.wait_for(rt.synchronize(), 20)
    assert not weights.any()


@pytest.mark.parametrize("other_work", [False, True])
async def test_the_array_of_a_lease_that_has_just_ended_is_expected_back(limited, other_work):
    rt = limited(3 * UNIT, memory_timeout=None)
    holder, gate, entered, asked = await units(rt, 2), rt.event(), asyncio.Event(), asyncio.Event()
    if other_work:
        rt.empty(0).clear(after=gate)

    async def hold():
        async with holder.on_host() as array:
            entered.set()
            await asked.wait()
        return array.sum()

    task = asyncio.create_task(hold())
    await entered.wait()
    holder.free()
    units(rt, 3).free()
    last = units(rt, 1)
    asked.set()
    assert await task == 0
    gate.set_result(None)
    await asyncio.wait_for(asyncio.gather(last, rt.synchronize()), 20)


@pytest.mark.parametrize("device", ["stand-in"], indirect=True)
async def test_a_dropped_tensor_that_waits_for_its_fence_is_expected_back(limited, stand_in):
    rt = limited(3 * UNIT, memory_timeout=None)
    holder, gate = units(rt, 2).wait(), stand_in.gate(0)
    try:
        assert not np.asarray(holder).any()
        del holder
        units(rt, 3).free()
        last = units(rt, 1)
        assert pool(rt).waiting == 2
    finally:
        stand_in.open_gate(gate)
    await asyncio.wait_for(last, 20)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
async def test_the_array_of_a_lease_is_expected_back_by_a_waiter_that_is_not_the_oldest(limited):
    rt = limited(5 * UNIT, memory_timeout=None)
    gate, entered, leave = rt.event(), asyncio.Event(), asyncio.Event()
    holder = await units(rt, 2)
    units(rt, 2).free(after=gate)
    units(rt, 2).free()  # the oldest waiter

    async def hold():
        async with holder.on_host() as array:
            entered.set()
            await leave.wait()
        return array

    task = asyncio.create_task(hold())
    await entered.wait()
    holder.free()
    units(rt, 5).free()
    last = units(rt, 1)
    await asyncio.sleep(0.6)  # a claim is measured in time
    leave.set()
    array = await task
    assert pool(rt).waiting == 3
    del array, task
    gate.set_result(None)
    await asyncio.wait_for(last, 20)


async def copy_from_a_wrap(rt, target, array, gate):
    wrap = rt.wrap(array)
    await target.copy_from(wrap, after=gate)


KEEPERS = {
    "an array": lambda rt, target, array, gate: target.copy_from(array, after=gate),
    "a reversed array": lambda rt, target, array, gate: target.copy_from(array[::-1], after=gate),
    "picked rows": lambda rt, target, array, gate: target[:1].copy_from(array, source_index=[0], after=gate),
    "a wrap": lambda rt, target, array, gate: target.copy_from(rt.wrap(array), after=gate),
    "a wrap in a variable": copy_from_a_wrap,
    "the free of a wrap": lambda rt, target, array, gate: rt.wrap(array).free(after=gate),
    "a function": lambda rt, target, array, gate: rt.run(lambda: array.sum(), after=gate),
}


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize("of_another_runtime", [False, True])
async def test_an_export_that_a_call_holds_is_expected_back(
    limited, make_runtime, keeper, of_another_runtime
):
    rt = limited((3 if of_another_runtime else 5) * UNIT, memory_timeout=None)
    borrower = make_runtime() if of_another_runtime else rt
    gate, target = borrower.event(), units(borrower, 2).wait()

    async def use(array):
        await KEEPERS[keeper](borrower, target, array, gate)

    task = asyncio.create_task(use(np.asarray(units(rt, 2).wait())))
    await asyncio.sleep(0)
    units(rt, 3).free()
    last = units(rt, 1)
    assert pool(rt).waiting == 2
    gate.set_result(None)
    await asyncio.wait_for(asyncio.gather(task, last), 20)


async def test_later_leases_keep_no_request_behind_a_stuck_waiter(limited):
    rt = limited(12 * UNIT + 500, memory_timeout=None)
    weights, holder = np.asarray(await units(rt, 4)), await units(rt, 5)
    traffic = [await rt.zeros(1, "uint8") for _ in range(500)]

    async def lease_one():
        async with traffic[-1].on_host() as array:
            await asyncio.sleep(0.01)  # the doubt is measured in time
        traffic.pop().free()
        assert not array.any()

    await lease_one()
    units(rt, 6).free()
    request = units(rt, 2)
    while traffic and not request.ready:
        await lease_one()
    assert request.ready
    holder.free()
    await rt.synchronize()
    assert not weights.any()


async def test_a_request_that_is_harmless_whatever_an_export_does_passes_in_the_end(limited):
    rt = limited(12 * UNIT, memory_timeout=None)
    weights, gate = np.asarray(await units(rt, 4)), rt.event()
    holder = units(rt, 5, after=gate)
    rt.run(lambda: None, after=gate)  # for all that the runtime knows, it holds the export
    units(rt, 5).free()  # with a later free pending, a wrong guess about the export could matter
    await asyncio.wait_for(units(rt, 1), 20)
    gate.set_result(None)
    holder.free()
    await rt.synchronize()
    assert not weights.any()


@pytest.mark.parametrize("keeper", ["an export", "a failed move"])
async def test_a_program_that_fits_survives_memory_that_does_not_come_back_after_all(limited, keeper):
    rt = limited(6 * UNIT, memory_timeout=None)
    first, second = rt.event(), rt.event()
    stays = await units(rt, 2)
    if keeper == "an export":
        export = np.asarray(stays)
        stays.free(after=first)
    else:
        moved = stays.to_device(keep_host=False, after=first)
    units(rt, 2).free(after=second)
    units(rt, 4).free()
    last = units(rt, 1)
    assert pool(rt).waiting == 2
    if keeper == "an export":
        first.set_result(None)
        assert not export.any()
    else:
        first.set_exception(KeyError("lost"))
        await asyncio.gather(moved, return_exceptions=True)
    second.set_result(None)
    await asyncio.wait_for(asyncio.gather(last, rt.synchronize()), 20)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
async def test_a_waiter_for_both_pools_is_served_when_the_second_has_room(limited):
    rt = limited(2 * UNIT)
    on_host, on_device = await units(rt, 2), await units(rt, 2, on_device=True)
    copy = rt.empty(UNIT, "uint8", on_device=True).copy_from(rt.empty(UNIT, "uint8"))
    on_device.free()
    on_device = await units(rt, 2, on_device=True)  # the copy could not have run anyway
    on_host.free()
    await units(rt, 2).free()
    assert not copy.done()
    on_device.free()
    await asyncio.wait_for(copy, 20)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
async def test_a_waiter_is_found_behind_many_that_also_wait_for_the_other_pool(limited):
    rt = limited(2 * UNIT, memory_timeout=None)
    on_host, on_device = await units(rt, 2), await units(rt, 2, on_device=True)
    pairs = [(rt.empty(UNIT, "uint8", on_device=True), rt.empty(UNIT, "uint8")) for _ in range(200)]
    copies = [target.copy_from(source) for target, source in pairs]
    last = units(rt, 2)
    on_host.free()
    (await asyncio.wait_for(last, 20)).free()
    on_device.free()
    for copy, pair in zip(copies, pairs, strict=True):
        await asyncio.wait_for(copy, 20)
        for tensor in pair:
            await tensor.free()


class Rule:
    """The rule, as slowly as it is stated. Every free is queued behind one gate."""

    def __init__(self, limit):
        self.available = limit
        self.calls = []  # ("wait" or "free", size), in call order

    def ask(self, size):
        slack, harmless = self.available, size <= self.available
        for kind, amount in self.calls:
            slack += amount if kind == "free" else -amount
            if kind == "wait" and slack < 0:
                break
            harmless &= kind == "free" or size <= slack
        if harmless:
            self.available -= size
        else:
            self.calls.append(("wait", size))
        return harmless


@pytest.mark.parametrize("seed", range(10))
def test_a_request_is_granted_at_its_call_just_when_the_rule_says(limited, seed):
    choose, room = random.Random(seed), 200
    rt, rule = limited(room * UNIT), Rule(room)
    gate, live = rt.event(), []
    for _ in range(120):
        if live and choose.random() < 0.47:
            tensor = live.pop(choose.randrange(len(live)))
            tensor.free(after=gate)
            rule.calls.append(("free", tensor.nbytes // UNIT))
            continue
        size, waiting = choose.choice([1, 2, 3, 5, 20, 60]), pool(rt).waiting
        live.append(units(rt, size))
        assert (pool(rt).waiting == waiting) == rule.ask(size)
        assert pool(rt).in_use == (room - rule.available) * UNIT
    rt.close()
