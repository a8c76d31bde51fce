"""Allocating 64 MiB, touching each page and freeing it, against NumPy and pyarrow's pool."""

from collections.abc import Callable
from time import perf_counter

import numpy as np
import pyarrow

import aiotensor as at
from harness import OURS, Row, Trial, main, race, set_aside

NBYTES, PAGE, REPEATS = 64 << 20, 4096, 20


def touching(allocate: Callable[[], np.ndarray]) -> Trial:
    def trial() -> float:
        started = perf_counter()
        for value in range(REPEATS):
            array = allocate()
            array[::PAGE] = value
            assert array[-PAGE] == value
            del array
        return (perf_counter() - started) / REPEATS

    return trial


async def measure() -> list[Row]:
    async with at.Runtime("cpu") as rt:

        async def ours() -> float:
            started = perf_counter()
            for value in range(REPEATS):
                tensor = rt.empty(NBYTES, "uint8")
                async with tensor.on_host(write=True) as array:
                    array[::PAGE] = value
                    assert array[-PAGE] == value
                del array
                await tensor.free()
            return (perf_counter() - started) / REPEATS

        kept = np.zeros(NBYTES, np.uint8)
        floors = {
            "pyarrow's pool": touching(lambda: np.frombuffer(pyarrow.allocate_buffer(NBYTES), np.uint8)),
            "touching alone": touching(lambda: kept),
        }
        timings = await race({OURS: ours, "np.empty": touching(lambda: np.empty(NBYTES, np.uint8)), **floors})
    return [Row("allocate 64 MiB, touch each page, free", timings, 20, set_aside(timings, *floors))]


if __name__ == "__main__":
    main(measure)
