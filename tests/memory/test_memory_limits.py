"""Rule 7: at the limit allocation waits, in call order, and a program that fits serially never deadlocks."""

import asyncio
import contextlib
import dataclasses
import random
import time

import numpy as np
import pytest

import aiotensor as at
from aiotensor._native.bindings.op_builder import OpBuilder

UNIT = 4096
both_sides = pytest.mark.parametrize("on_device", [False, True])


def pool(rt, on_device=False):
    return rt.stats().device if on_device and rt.device != "cpu" else rt.stats().host


def units(rt, count, value=0, **options):
    return rt.full(count * UNIT, value, "uint8", **options)


@both_sides
async def test_allocation_waits_until_memory_comes_back(limited, on_device):
    rt = limited(2 * UNIT)
    holder = await units(rt, 2, on_device=on_device)
    waiter = units(rt, 1, 7, on_device=on_device)
    assert not waiter.ready
    figures = pool(rt, on_device)
    assert (figures.in_use, figures.limit, figures.waiting) == (2 * UNIT, 2 * UNIT, 1)
    del holder
    assert (await waiter.numpy() == 7).all()
    figures = pool(rt, on_device)
    assert (figures.in_use, figures.peak, figures.waiting) == (UNIT, 2 * UNIT, 0)


async def test_a_later_request_does_not_take_what_an_earlier_one_is_about_to_get(limited):
    rt = limited(3 * UNIT)
    gate = rt.event()
    units(rt, 2).free(after=gate)
    large, small = units(rt, 3), units(rt, 1)
    assert (pool(rt).in_use, pool(rt).waiting) == (2 * UNIT, 2)
    gate.set_result(None)
    await large
    assert not small.ready
    large.free()
    await small


async def test_a_later_request_passes_one_that_would_not_have_fitted_serially_either(limited):
    rt = limited(3 * UNIT)
    gate = rt.event()
    holder = units(rt, 2, after=gate)
    large, small = units(rt, 2), units(rt, 1)
    assert pool(rt).waiting == 1
    gate.set_result(None)
    await small
    assert not large.ready
    holder.free()
    await large


@both_sides
async def test_a_clone_is_not_starved_by_a_later_allocation(limited, on_device):
    rt = limited(2 * UNIT)
    gate = rt.event()
    a = units(rt, 1, 1, on_device=on_device, after=gate)
    b = a.clone()
    a.free()
    c = units(rt, 1, 3, on_device=on_device)
    gate.set_result(None)
    assert [set(await t.numpy()) for t in (b, c)] == [{1}, {3}]


async def test_an_operation_gets_all_that_it_needs_at_once_or_nothing(limited):
    rt = limited(2 * UNIT)
    holder = await units(rt, 1)
    copy = rt.empty(UNIT, "uint8").copy_from(rt.empty(UNIT, "uint8"))
    assert (pool(rt).in_use, pool(rt).waiting) == (UNIT, 1)
    holder.free()
    await copy


@pytest.mark.parametrize("seed", range(3))
async def test_random_programs_that_fit_serially_never_deadlock(limited, seed):
    choose, room = random.Random(seed), 8
    rt = limited(room * UNIT, memory_timeout=20)
    live, gates, reads = [], [], []

    def gate():
        gates.append(rt.event())
        return gates[-1]

    for value in range(200):
        spare = room - sum(t.nbytes // UNIT for t, _ in live)
        t, held = choose.choice(live) if live else (None, None)
        action = choose.choice(["make", "clone", "sync", "free"]) if live else "make"
        if action == "make" and spare:
            made = units(rt, choose.randint(1, spare), value, on_device=choose.random() < 0.5, after=gate())
            live.append((made, value))
        elif action == "clone" and t.nbytes <= spare * UNIT:
            live.append((t.clone(after=gate()), held))
        elif action == "sync":
            choose.choice([t.to_host, t.to_device])(choose.random() < 0.5, after=gate())
        else:
            reads.append((t.numpy(after=gate()), held))
            t.free(after=gate())
            live.remove((t, held))
    choose.shuffle(gates)
    for event in gates:
        event.set_result(None)
    for read, value in reads:
        assert (await read == value).all()
    await rt.synchronize()
    assert max(rt.stats().host.peak, rt.stats().device.peak) <= room * UNIT


@both_sides
async def test_a_request_that_can_never_fit_raises_at_once_and_names_the_holders(limited, on_device):
    rt = limited(2 * UNIT)
    holder = await units(rt, 1, on_device=on_device)
    with pytest.raises(
        at.OutOfMemoryError, match=f"full: needs {3 * UNIT} bytes.*tensor {holder.id}: {UNIT}"
    ):
        units(rt, 3, on_device=on_device)
    assert (rt.stats().pending, pool(rt, on_device).waiting) == (0, 0)


@both_sides
async def test_a_wait_in_vain_times_out_and_names_the_holders(limited, on_device):
    rt = limited(2 * UNIT, memory_timeout=0.01)
    holder = await units(rt, 2, on_device=on_device)
    waiter = units(rt, 1, on_device=on_device)
    with pytest.raises(
        at.OutOfMemoryError, match=f"none came back in 0.01 s.*tensor {holder.id}: {2 * UNIT}"
    ):
        await waiter
    await holder.free()
    assert (await (await waiter.fill(4)).numpy() == 4).all()


async def test_the_message_says_when_an_export_is_the_holder(limited):
    rt = limited(UNIT, memory_timeout=0)
    array = np.asarray(await units(rt, 1))
    with pytest.raises(at.OutOfMemoryError, match="in an exported array"):
        await units(rt, 1)
    assert not array.any()


async def test_a_cancelled_wait_for_memory_keeps_its_place(limited):
    rt = limited(UNIT)
    holder, t = await units(rt, 1), rt.empty(UNIT, "uint8")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(t.fill(5), 0.001)
    holder.free()
    assert (await t.numpy() == 5).all()


@both_sides
async def test_the_cache_gives_way(limited, on_device):
    rt = limited(4 << 20)
    for nbytes in (1 << 20, 3 << 20, 4 << 20):
        await (await rt.zeros(nbytes, "uint8", on_device=on_device)).free()
        assert pool(rt, on_device).reserved <= 4 << 20


async def test_empty_and_wrapped_tensors_count_against_no_limit(limited):
    rt = limited(UNIT)
    unused, wrapped = rt.empty(1 << 40), rt.wrap(np.zeros(10 * UNIT))
    await wrapped.fill(1)
    assert unused.ready and pool(rt).peak == 0


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [(1000, 1000), ("1000", 1000), ("512MiB", 512 << 20), ("1.5 kB", 1500), ("2gib", 2 << 30)],
)
def test_limits_are_bytes_or_text(limited, given, nbytes):
    assert limited(given).stats().host.limit == nbytes


def test_stats_are_frozen(rt):
    stats = rt.stats()
    t = rt.zeros(4).wait()
    assert (stats.host.in_use, rt.stats().host.in_use) == (0, t.nbytes)
    assert stats.host.limit > 0 and "16 B" in str(rt.stats())
    for figures, name in ((stats, "pending"), (stats.host, "in_use")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(figures, name, 1)


def borrowing_the_only_export(rt, borrower, lend):
    """Half of `rt`'s memory is kept only by a held operation of `borrower`. Returns its gate and target."""
    gate, target = borrower.event(), units(borrower, 2).wait()
    lent = lend(np.asarray(units(rt, 2).wait()))
    op = OpBuilder(borrower._engine, b"copy_from", gate)  # as a loader's gather does, it borrows an array
    op.copy(target._view, getattr(lent, "_view", lent))
    op.submit(None)
    return gate, target


def poll(is_done):
    deadline = time.monotonic() + 10
    while not is_done():
        assert time.monotonic() < deadline


def succeeds(call, argument):
    with contextlib.suppress(TimeoutError, at.NotReadyError):
        return call(argument) is not None


WAYS_TO_WAIT = {
    "await": lambda tensor, event: at.run(asyncio.wait_for(event, 10)),
    "wait": lambda tensor, event: event.wait(10),
    "wait(0)": lambda tensor, event: poll(lambda: succeeds(event.wait, 0)),
    "done": lambda tensor, event: poll(event.done),
    "ready": lambda tensor, event: poll(lambda: tensor.ready),
    "export": lambda tensor, event: poll(lambda: succeeds(np.asarray, tensor)),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("by_another_runtime", [False, True])
def test_an_export_that_was_only_borrowed_comes_back_to_a_waiter(
    limited, make_runtime, way, wrapped, by_another_runtime
):
    rt = limited((2 if by_another_runtime else 4) * UNIT)
    borrower = make_runtime() if by_another_runtime else rt
    gate, _target = borrowing_the_only_export(rt, borrower, borrower.wrap if wrapped else np.asarray)
    waiter = rt.empty(2 * UNIT, "uint8")
    filled = waiter.fill(7)
    assert pool(rt).waiting == 1
    gate.set_result(None)
    WAYS_TO_WAIT[way](waiter, filled)
    assert (waiter.numpy().wait(10) == 7).all()


async def test_nobody_passes_a_waiter_whose_memory_is_only_borrowed(limited):
    rt = limited(5 * UNIT)
    gate, _target = borrowing_the_only_export(rt, rt, np.asarray)
    large = units(rt, 3)
    large.free()
    small = units(rt, 1, 7)
    gate.set_result(None)
    await asyncio.wait_for(rt.synchronize(), 10)
    assert (await small.numpy() == 7).all()


def test_a_request_passes_a_stuck_one_while_python_makes_no_call(limited):
    rt = limited(4 * UNIT)
    gate, holder, out = rt.event(), units(rt, 2).wait(), np.zeros(UNIT, np.uint8)
    holder.fill(1, after=gate)
    _stuck = units(rt, 3)
    units(rt, 1, 7).numpy(out)
    gate.set_result(None)
    poll(lambda: out[-1] == 7)
    holder.free()


def test_the_finaliser_of_a_borrowed_object_may_wait_for_a_request_that_passes(limited):
    class Finalised(bytearray):
        def __del__(self):
            passed.append(small.wait(10))

    rt = limited(4 * UNIT)
    gate, holder, passed = rt.event(), units(rt, 2).wait(), []
    export = np.asarray(holder)
    holder.copy_from(rt.wrap(np.frombuffer(Finalised(2 * UNIT), np.uint8)), after=gate)
    _stuck, small = units(rt, 3), units(rt, 1)
    gate.set_result(None)
    poll(lambda: rt.stats() and passed)
    assert passed == [small] and not export.any()
    holder.free()
    passed.clear()


def test_an_error_names_the_largest_of_very_many_holders(limited):
    rt = limited(4 << 20)
    _small = [rt.zeros(1) for _ in range(1500)]
    large = rt.zeros(2 << 20, "uint8")
    rt.synchronize().wait(30)
    with pytest.raises(at.OutOfMemoryError, match=rf"held by tensor {large.id}: .* and over 1000 more"):
        rt.zeros(5 << 20, "uint8")
