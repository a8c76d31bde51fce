"""The cost of one operation, from its call to its end, with 1,000 to 100,000 of them pending."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter

import numpy as np

import aiotensor as at
from aiotensor.events import UserEvent
from harness import Row, duration, main, race

COUNTS = (1_000, 10_000, 100_000)
WIDTH = 64  # bytes in a row: so few that the bookkeeping is all that is timed
ROOM = 8  # tensors that fit under a limit
FLAT = 3  # the graph outgrows the processor's caches, which alone costs about twice as much

# Each shape queues `count` operations behind the gate, opens it, waits for them and checks their result.
Shape = Callable[[at.Runtime, UserEvent[None], int], Awaitable[None]]


async def all_are(value: int, tensor: at.Tensor) -> None:
    assert (await tensor.numpy() == value).all()


async def one_chain(rt: at.Runtime, gate: UserEvent[None], count: int) -> None:
    last, spare = rt.full(WIDTH, 7, "uint8", after=gate), rt.empty(WIDTH, "uint8")
    for _ in range(count):
        spare.copy_from(last)
        last, spare = spare, last
    gate.set_result(None)
    await all_are(7, last)


async def one_chain_awaiting_each(rt: at.Runtime, gate: UserEvent[None], count: int) -> None:
    tensor = rt.zeros(WIDTH, "uint8", after=gate)
    events = [tensor.fill(7) for _ in range(count)]
    gate.set_result(None)
    for event in events:
        await event
    await all_are(7, tensor)


async def one_source(rt: at.Runtime, gate: UserEvent[None], count: int) -> None:
    source = rt.full(WIDTH, 7, "uint8", after=gate)
    clones = [source.clone() for _ in range(count)]
    gate.set_result(None)
    await rt.synchronize()
    await all_are(7, clones[-1])


async def separate_ranges(rt: at.Runtime, gate: UserEvent[None], count: int) -> None:
    table = rt.empty((count, WIDTH), "uint8")
    for row in np.random.default_rng(0).permutation(count).tolist():
        table[row].fill(7, after=gate)
    gate.set_result(None)
    await all_are(7, table)


async def one_source_then_its_rows(rt: at.Runtime, gate: UserEvent[None], count: int) -> None:
    table = rt.zeros((count // 2, WIDTH), "uint8", after=gate)
    for _ in range(count // 2):
        table.to_device()  # reads all of it, and only the first has bytes to move
    for row in table:
        row.fill(7)
    gate.set_result(None)
    await all_are(7, table)


async def a_watcher_on_each_row(rt: at.Runtime, gate: UserEvent[None], count: int) -> None:
    table = rt.full((count // 2, WIDTH), 7, "uint8", after=gate)
    watchers = [row.until(at.SyncStatus.NO_NEED_SYNC) for row in table]
    for row in table:
        row.to_device()
    gate.set_result(None)
    for watcher in watchers:
        await watcher
    assert table.sync_status is at.SyncStatus.NO_NEED_SYNC


async def watchers_on_all_rows(rt: at.Runtime, gate: UserEvent[None], count: int) -> None:
    table = rt.empty((count // 2, WIDTH), "uint8")
    downloading = table.until(at.SyncStatus.NEED_SYNC_DEVICE_TO_HOST)
    for row in table:
        row.fill(7, after=gate)
    watchers = [table.until(at.SyncStatus.NO_NEED_SYNC) for _ in range(count // 4)]
    for start in range(0, len(table), 2):
        table[start : start + 2].to_device()
    gate.set_result(None)
    for watcher in watchers:
        await watcher
    assert table.sync_status is at.SyncStatus.NO_NEED_SYNC and not downloading.done()


async def waiting_for_memory(rt: at.Runtime, gate: UserEvent[None], count: int) -> None:
    """Each tensor's memory is what the next one waits for, and only the program can give it back."""
    tensors = [rt.full(WIDTH, 7, "uint8", after=gate) for _ in range(count)]
    gate.set_result(None)
    for tensor in tensors:
        assert np.asarray(await tensor)[0] == 7
        tensor.free()
    assert rt.stats().host.peak == ROOM * WIDTH


async def rows_among_whole_reads(rt: at.Runtime, gate: UserEvent[None], count: int) -> None:
    """One call in eleven reads all the rows. A row is one byte, so that little has to be copied."""
    rows = count * 10 // 11
    table, seen = rt.zeros(rows, "uint8"), rt.empty(rows, "uint8")
    for position, row in enumerate(np.random.default_rng(0).permutation(rows).tolist()):
        table[row].fill(7, after=gate)
        if position % 10 == 0:
            seen.copy_from(table)
    gate.set_result(None)
    await all_are(7, await seen.copy_from(table))


async def tasks_of_mixed_sizes(rt: at.Runtime, gate: UserEvent[None], count: int) -> None:
    async def task(nbytes: int) -> None:
        tensor = await rt.full(nbytes, 7, "uint8")
        await asyncio.sleep(0)
        assert np.asarray(tensor)[-1] == 7
        tensor.free()

    await asyncio.gather(*(task(1 + number % WIDTH) for number in range(count)))
    assert rt.stats().host.peak <= ROOM * WIDTH


async def tasks_that_need_both_pools(rt: at.Runtime, gate: UserEvent[None], count: int) -> None:
    """One pair fits at a time, and the pools take turns at getting their half of it back first."""

    async def task(number: int) -> None:
        pair = [rt.empty(ROOM * WIDTH, "uint8", on_device=side) for side in (False, True)]
        await pair[1].copy_from(pair[0])
        for tensor in pair[::-1] if number % 2 else pair:
            await tensor.free()

    await asyncio.gather(*map(task, range(count)))
    assert rt.stats().device.peak == ROOM * WIDTH


SHAPES: dict[str, Shape] = {
    "one chain": one_chain,
    "one chain, awaiting each": one_chain_awaiting_each,
    "one shared source": one_source,
    "separate ranges of one storage": separate_ranges,
    "one shared source, then written row by row": one_source_then_its_rows,
    "an until() on each row": a_watcher_on_each_row,
    "many until() on a storage that changes row by row": watchers_on_all_rows,
    "waiting for memory at the limit": waiting_for_memory,
    "tasks of mixed sizes at the limit": tasks_of_mixed_sizes,
    "tasks at the limits of both pools": tasks_that_need_both_pools,
    "rows written among reads of the whole": rows_among_whole_reads,
}


async def trial(shape: Shape, count: int) -> float:
    is_limited = shape in (waiting_for_memory, tasks_of_mixed_sizes, tasks_that_need_both_pools)
    limit = ROOM * WIDTH if is_limited else None
    device = "emulated" if shape is tasks_that_need_both_pools else "cpu"
    async with at.Runtime(device, host_limit=limit, device_limit=limit) as rt:
        started = perf_counter()
        await shape(rt, rt.event(), count)
        return (perf_counter() - started) / count


async def measure() -> list[Row]:
    legend = f"the time for one of {COUNTS[-1]:,} pending operations, and against one of {COUNTS[0]:,}"
    rows = [Row("Each line", {}, note=legend)]
    for work, shape in SHAPES.items():
        timings = await race(
            {f"{count:,} pending": partial(trial, shape, count) for count in COUNTS}, rounds=3
        )
        fewest, *_, most = timings.values()
        growth = most.median / fewest.median
        note = f"{duration(most.median)}, {growth:.2f}x{'' if growth <= FLAT else ', NOT FLAT'}"
        rows.append(Row(work, {}, note=note))
    return rows


if __name__ == "__main__":
    main(measure)
