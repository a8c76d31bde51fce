"""1,000 tensors of 1 KiB on the emulated device, synced as one block and one by one."""

import asyncio
import time
from functools import partial

import aiotensor as at
from harness import OURS, Row, main, race

COUNT, NBYTES, REPEATS = 1000, 1024, 10


async def sync(rt: at.Runtime, tensors: list[at.Tensor], up: bool, in_turn: bool = False) -> float:
    for tensor in tensors:
        tensor.mark_written(on_device=not up)
    await rt.synchronize()
    move = at.Tensor.to_device if up else at.Tensor.to_host
    before = rt.stats()

    start = time.perf_counter()
    if in_turn:
        for tensor in tensors:
            await move(tensor)
    else:
        for event in [move(tensor) for tensor in tensors]:  # quicker than asyncio.gather
            await event
    seconds = time.perf_counter() - start

    after = rt.stats()
    crossed = after.bytes_to_device - before.bytes_to_device + after.bytes_to_host - before.bytes_to_host
    assert crossed == COUNT * NBYTES
    return seconds


async def syncs(rt: at.Runtime, tensors: list[at.Tensor], up: bool, in_turn: bool = False) -> float:
    """The mean of several, as in a training loop. A lone sync would mostly time the waking of a core."""
    return sum([await sync(rt, tensors, up, in_turn) for _ in range(REPEATS)]) / REPEATS


async def small_tensors(rt: at.Runtime) -> list[at.Tensor]:
    return await asyncio.gather(*[rt.full(NBYTES, number % 256, "uint8") for number in range(COUNT)])


async def combine(rt: at.Runtime) -> float:
    tensors = await small_tensors(rt)
    start = time.perf_counter()
    block = await at.combine_tensor_list_contiguous(tensors)
    seconds = time.perf_counter() - start
    assert (await block[-1].numpy())[0] == (COUNT - 1) % 256
    return seconds


async def measure() -> list[Row]:
    async with at.Runtime("emulated") as rt:
        apart = await small_tensors(rt)
        block = at.combine_tensor_list_contiguous(await small_tensors(rt)).tensor
        for tensor in [block, *apart]:
            await tensor.to_device()
        once = await race({"combining them, which is done once": partial(combine, rt)})
        rows = []
        for name, up in ("upload", True), ("download", False):
            trials = {
                OURS: partial(syncs, rt, [block], up),
                "one by one, all queued first": partial(syncs, rt, apart, up),
                "one by one, each awaited": partial(syncs, rt, apart, up, in_turn=True),
            }
            work = f"{name} 1,000 tensors of 1 KiB as one block (emulated)"
            rows.append(Row(work, await race(trials, rounds=15), target=10, floors=once if up else {}))
        return rows


if __name__ == "__main__":
    main(measure)
