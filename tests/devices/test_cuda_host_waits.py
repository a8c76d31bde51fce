"""On the stand-in: long copies and runs of short ones are queued without returning to the host between."""

import asyncio
import random

import numpy as np
import pytest

import aiotensor as at
from tests.devices.test_cuda import ILLEGAL_ADDRESS, MIB, device, rt, until

__all__ = ["device", "rt"]  # fixtures

ROWS, WIDTH = 1000, 4096


def host_waits(stand_in):
    """A worker records one event for each wait."""
    return stand_in.calls("cuEventRecord")


def numbered_rows(rt, **options):
    values = np.repeat(np.arange(ROWS, dtype=np.int32), WIDTH // 4).reshape(ROWS, -1)
    return rt.tensor(values, **options).wait(), values


async def test_a_long_copy_takes_a_wait_for_each_64_mib(rt, stand_in):
    tensor = await rt.full(129 * MIB, 7, "uint8")
    await tensor[-1:].fill(9)
    await tensor.to_device(keep_host=False)
    assert host_waits(stand_in) == 3 and stand_in.calls("cuMemcpyHtoDAsync") == 33
    await tensor.to_host()
    assert host_waits(stand_in) == 6 and stand_in.calls("cuMemcpyDtoHAsync") == 33
    assert (np.asarray(tensor)[:-1:4093] == 7).all() and np.asarray(tensor)[-1] == 9


@pytest.mark.parametrize("uploads", [False, True])
async def test_short_work_gets_in_front_of_long_copies(make_runtime, stand_in, uploads):
    rt = make_runtime(workers=1)
    long = [await rt.zeros(8 * MIB, "uint8", on_device=not uploads) for _ in range(3)]
    short = await rt.full(MIB, 5, "uint8", on_device=not uploads)
    gate = stand_in.gate_copies(4 * MIB)
    try:
        events = [tensor.to_device() if uploads else tensor.to_host() for tensor in long]
        await until(lambda: stand_in.calls("cuMemcpyHtoDAsync" if uploads else "cuMemcpyDtoHAsync"))
        await asyncio.wait_for(short.to_device(False) if uploads else short.to_host(False), 20)
        assert (await asyncio.wait_for(short.numpy(), 20) == 5).all()
        assert not any(event.done() for event in events)
    finally:
        stand_in.open_gate(gate)
    await asyncio.gather(*events)


@pytest.mark.parametrize("workers", [1, 16])
@pytest.mark.parametrize("way", ["up", "down", "to arrays", "within"])
async def test_a_thousand_short_copies_in_flight_share_their_waits(make_runtime, stand_in, workers, way):
    rt = make_runtime(workers=workers)
    source, values = numbered_rows(rt, on_device=way != "up")
    target = await rt.zeros(values.shape, "int32", on_device=way in ("up", "within"))
    out, before = np.zeros_like(values), host_waits(stand_in)
    stand_in.pause(1)
    for row in range(ROWS):
        source[row].numpy(out[row]) if way == "to arrays" else target[row].copy_from(source[row])
    stand_in.pause(0)
    await rt.synchronize()
    assert host_waits(stand_in) - before <= 25
    assert np.array_equal(out if way == "to arrays" else await target.numpy(), values)


@pytest.mark.parametrize("crosses", [False, True])
async def test_a_chain_of_a_thousand_takes_a_few_waits(rt, stand_in, crosses):
    last = await rt.full(WIDTH, 7, "uint8", on_device=True)
    links = [await rt.zeros((ROWS // 2, WIDTH), "uint8", on_device=side) for side in (not crosses, True)]
    gate, before = rt.event(), host_waits(stand_in)
    for number in range(ROWS):
        link = links[number % 2][number // 2]
        link.copy_from(last, after=None if number else gate)
        last = link
    gate.set_result(None)
    await rt.synchronize()
    assert host_waits(stand_in) - before == 4
    assert (await last.numpy() == 7).all()


@pytest.mark.parametrize("seed", range(4))
async def test_a_run_gives_what_one_copy_at_a_time_gives(rt, seed):
    """Pinned, pageable and device rows, since a staged download reaches its target only after the wait."""
    choose, values = random.Random(seed), np.arange(3 * 4 * 16, dtype=np.int32).reshape(3, 4, 16)
    places = [
        await rt.tensor(values[0], on_device=True),
        await rt.tensor(values[1]),
        rt.wrap(values[2].copy()),
    ]
    gate, reads = rt.event(), []
    places[0].copy_from(places[0].clone(after=gate))
    for _ in range(400):
        (to, row), (origin, source_row) = ((choose.choice([0, 0, 1, 2]), choose.randrange(4)) for _ in "ab")
        step = choose.choice([1, 1, 2])
        if choose.random() < 0.1:
            values[to, row] = value = choose.randrange(1000)
            places[to][row].fill(value)
        elif (to, row) != (origin, source_row):
            values[to, row, ::step] = values[origin, source_row, ::step]
            places[to][row, ::step].copy_from(places[origin][source_row, ::step])
        if choose.random() < 0.2:
            reads.append((places[to][row].numpy(), values[to, row].copy()))
    gate.set_result(None)
    for read, expected in [*reads, *zip((place.numpy() for place in places), values, strict=True)]:
        assert np.array_equal(await read, expected)


async def queue_a_run(rt):
    """Behind a gate: two uploads, a copy that follows the first and one that follows the second."""
    source, target = await rt.full(WIDTH, 7, "uint8"), await rt.zeros((4, WIDTH), "uint8", on_device=True)
    await target[0].copy_from(source)  # so that the lane's queue is open
    gate = rt.event()
    uploads = [target[row].copy_from(source, after=gate) for row in (0, 1)]
    return gate, target, [*uploads, target[2].copy_from(target[0]), target[3].copy_from(target[1])]


@pytest.mark.parametrize(
    ("call", "outcomes"),
    [
        ("cuMemcpyHtoDAsync", [at.DeviceError, None, at.DependencyError, None]),
        ("cuMemcpyDtoDAsync", [None, None, at.DeviceError, None]),
    ],
)
async def test_a_refused_command_fails_only_its_own_part_of_a_run(make_runtime, stand_in, call, outcomes):
    gate, target, events = await queue_a_run(make_runtime(workers=1))
    stand_in.fail(call, 1, 1)
    gate.set_result(None)
    errors = await asyncio.gather(*events, return_exceptions=True)
    assert [type(error) if isinstance(error, Exception) else None for error in errors] == outcomes
    assert (await target[3].numpy() == 7).all()


@pytest.mark.parametrize("trouble", ["a refused wait", "a lost device"])
async def test_a_wait_that_fails_fails_the_whole_run(make_runtime, stand_in, trouble):
    gate, _target, events = await queue_a_run(make_runtime(workers=1))
    stand_in.fail("cuEventRecord", 1 if trouble == "a refused wait" else ILLEGAL_ADDRESS, 1)
    gate.set_result(None)
    errors = await asyncio.gather(*events, return_exceptions=True)
    assert all(isinstance(error, at.DeviceError | at.DependencyError) for error in errors)
