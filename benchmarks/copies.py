"""Awaited copies, from 4 KiB to 256 MiB, against a thread pool, TensorStore and NumPy."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np
import tensorstore

import aiotensor as at
import floors
from harness import OURS, Row, Trial, main, race, set_aside

KIB, MIB = 1 << 10, 1 << 20
EXECUTOR = "run_in_executor"
BLOCKING = "np.copyto, blocking the loop"


def aligned(nbytes: int, value: int) -> np.ndarray:
    """Page-aligned, on huge pages and touched: NumPy's best case."""
    array = floors.fresh(nbytes)
    array[:] = value
    return array


def check_and_clear(copied: np.ndarray) -> None:
    assert copied.min() == copied.max() == 7
    copied[...] = 0


async def check_tensor(tensor: at.Tensor) -> None:
    async with tensor.on_host(write=True) as array:
        check_and_clear(array)


async def pair(rt: at.Runtime, shape: int | tuple[int, ...]) -> tuple[at.Tensor, at.Tensor]:
    return await rt.zeros(shape, "uint8"), await rt.full(shape, 7, "uint8")


async def one_at_a_time(rt: at.Runtime, pool: ThreadPoolExecutor, nbytes: int, target: float) -> Row:
    ours_to, ours_from = await pair(rt, nbytes)
    to, source = aligned(nbytes, 0), aligned(nbytes, 7)
    store = tensorstore.array(to, copy=False, write=True)
    loop, repeats = asyncio.get_running_loop(), 2000

    async def ours() -> float:
        started = perf_counter()
        for _ in range(repeats):
            await ours_to.copy_from(ours_from)
        seconds = perf_counter() - started
        await check_tensor(ours_to)
        return seconds / repeats

    def peer(submit: Trial) -> Trial:
        async def trial() -> float:
            started = perf_counter()
            for _ in range(repeats):
                await submit()
            seconds = perf_counter() - started
            check_and_clear(to)
            return seconds / repeats

        return trial

    def floor() -> float:
        started = perf_counter()
        for _ in range(repeats):
            np.copyto(to, source)
        seconds = perf_counter() - started
        check_and_clear(to)
        return seconds / repeats

    timings = await race(
        {
            OURS: ours,
            EXECUTOR: peer(lambda: loop.run_in_executor(pool, np.copyto, to, source)),
            "TensorStore": peer(lambda: store.write(source, can_reference_source_data_indefinitely=True)),
            BLOCKING: floor,
        }
    )
    return Row(f"await a {nbytes // KIB} KiB copy", timings, target, set_aside(timings, BLOCKING))


async def gated(rt: at.Runtime, pool: ThreadPoolExecutor) -> Row:
    shape = (1000, 4 * KIB)
    ours_to, ours_from = await pair(rt, shape)
    ours_pairs = list(zip(ours_to, ours_from, strict=True))
    to, source = (aligned(1000 * 4 * KIB, value).reshape(shape) for value in (0, 7))
    pairs = list(zip(to, source, strict=True))
    loop = asyncio.get_running_loop()

    async def ours() -> float:
        started = perf_counter()
        gate = rt.event()
        copies = [target.copy_from(row, after=gate) for target, row in ours_pairs]
        gate.set_result(None)
        await asyncio.gather(*copies)
        seconds = perf_counter() - started
        await check_tensor(ours_to)
        return seconds

    async def executor() -> float:
        started = perf_counter()
        await asyncio.gather(*[loop.run_in_executor(pool, np.copyto, target, row) for target, row in pairs])
        seconds = perf_counter() - started
        check_and_clear(to)
        return seconds

    def floor() -> float:
        started = perf_counter()
        for target, row in pairs:
            np.copyto(target, row)
        seconds = perf_counter() - started
        check_and_clear(to)
        return seconds

    timings = await race({OURS: ours, EXECUTOR: executor, BLOCKING: floor}, 21)
    return Row("1,000 gated 4 KiB copies, then gather", timings, 6, set_aside(timings, BLOCKING))


async def large(rt: at.Runtime, pool: ThreadPoolExecutor) -> list[Row]:
    ours_to, ours_from = await pair(rt, (4, 256 * MIB))
    ours_small_to, ours_small_from = await pair(rt, 4 * KIB)
    to, source = (aligned(1024 * MIB, value).reshape(4, -1) for value in (0, 7))
    small_to, small_from = aligned(4 * KIB, 0), aligned(4 * KIB, 7)
    loop = asyncio.get_running_loop()

    async def ours() -> float:
        started = perf_counter()
        await ours_to[0].copy_from(ours_from[0])
        seconds = perf_counter() - started
        await check_tensor(ours_to[0])
        return seconds

    def numpy() -> float:
        started = perf_counter()
        np.copyto(to[0], source[0])
        seconds = perf_counter() - started
        check_and_clear(to[0])
        return seconds

    def floor() -> float:
        seconds = floors.copy(to[0], source[0])
        check_and_clear(to[0])
        return seconds

    async def ours_behind() -> float:
        ahead = [target.copy_from(row) for target, row in zip(ours_to, ours_from, strict=True)]
        started = perf_counter()
        await ours_small_to.copy_from(ours_small_from)
        seconds = perf_counter() - started
        await asyncio.gather(*ahead)
        await check_tensor(ours_small_to)
        return seconds

    async def executor_behind() -> float:
        ahead = [loop.run_in_executor(pool, np.copyto, *rows) for rows in zip(to, source, strict=True)]
        started = perf_counter()
        await loop.run_in_executor(pool, np.copyto, small_to, small_from)
        seconds = perf_counter() - started
        await asyncio.gather(*ahead)
        check_and_clear(small_to)
        return seconds

    timings = await race({OURS: ours, "np.copyto": numpy, floors.BARE_C: floor})
    return [
        Row("await a 256 MiB copy", timings, 1.3, set_aside(timings, floors.BARE_C)),
        Row(
            "a 4 KiB copy behind 1 GiB of unrelated copies",
            await race({OURS: ours_behind, EXECUTOR: executor_behind}),
            50,
        ),
    ]


async def from_an_array(rt: at.Runtime) -> Row:
    to, source = aligned(64 * MIB, 0), aligned(64 * MIB, 7)
    wrapped = "rt.tensor(rt.wrap(array))"

    def ours(given: np.ndarray | at.Tensor) -> Trial:
        async def trial() -> float:
            started = perf_counter()
            tensor = rt.tensor(given)
            seconds = perf_counter() - started
            await check_tensor(tensor)
            return seconds

        return trial

    def numpy() -> float:
        started = perf_counter()
        np.copyto(to, source)
        seconds = perf_counter() - started
        check_and_clear(to)
        return seconds

    timings = await race({OURS: ours(source), "np.copyto": numpy, wrapped: ours(rt.wrap(source))}, 15)
    return Row("how long rt.tensor(array) of 64 MiB holds the loop", timings, 1, set_aside(timings, wrapped))


async def measure() -> list[Row]:
    async with at.Runtime("cpu") as rt:
        with ThreadPoolExecutor(rt.workers) as pool:
            return [
                await one_at_a_time(rt, pool, 4 * KIB, 30),
                await one_at_a_time(rt, pool, 256 * KIB, 3),
                await gated(rt, pool),
                await from_an_array(rt),
                *await large(rt, pool),
            ]


if __name__ == "__main__":
    main(measure)
