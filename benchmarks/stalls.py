"""How long each call keeps the loop, at 1 MiB and at 1 GiB, and how late a heartbeat is meanwhile."""

import asyncio
import inspect
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import aiotensor as at
import floors
from harness import Heartbeat, Row, duration, main

ROUNDS = 5
CONTROL = "for comparison, NumPy filling fresh memory on threads"


def touch_fresh_memory(nbytes: int) -> None:
    """No aiotensor code runs here, so this shows what the kernel, and a hypervisor, add by themselves."""
    memory = floors.fresh(nbytes)
    floors.on_every_core(lambda core: memory[floors.share(nbytes, core)].fill(1))


async def one_round(rt: at.Runtime, array: np.ndarray, file: Path, figures: dict[str, list[Any]]) -> None:
    async def timed(name: str, call: Callable[[], Any]) -> Any:
        async with Heartbeat() as heartbeat:
            started = perf_counter()
            result = call()
            seconds = perf_counter() - started
            if inspect.isawaitable(result):
                result = await result
        figures.setdefault(name, []).append((seconds, heartbeat.worst))
        return result

    tensor = await timed("zeros, in fresh memory", lambda: rt.zeros(array.shape, "uint8"))
    await timed("copy_from a wrapped array", lambda: tensor.copy_from(rt.wrap(array)))
    await timed("to_device, giving up the host copy", lambda: tensor.to_device(keep_host=False))
    copies = [await timed("clone", tensor.clone)]
    await timed("clear", tensor.clear)
    values = await timed("numpy", copies[0].numpy)
    assert values[0] == values[-1] == 1
    await timed("free", tensor.free)
    await timed("dropping the last reference", copies.clear)
    await timed("trim", rt.trim)
    copies.append(await timed("load", lambda: at.load(rt, file)))
    copies.clear()
    await rt.trim()
    await timed(CONTROL, lambda: asyncio.to_thread(touch_fresh_memory, array.nbytes))
    assert rt.stats().host.reserved == rt.stats().device.reserved == 0


async def measure() -> list[Row]:
    by_size: list[dict[str, list[Any]]] = []
    async with at.Runtime("emulated") as rt:
        for nbytes in (1 << 20, 1 << 30):
            by_size.append({})
            array = np.ones(nbytes, np.uint8)
            with tempfile.TemporaryDirectory() as folder:
                np.save(Path(folder, "ones.npy"), array)
                for _ in range(ROUNDS):
                    await one_round(rt, array, Path(folder, "ones.npy"), by_size[-1])

    def call_time(rounds: list[Any]) -> str:
        return duration(statistics.median(seconds for seconds, _ in rounds))

    small, large = by_size
    legend = "the call's time at 1 MiB and at 1 GiB; the worst lateness of a heartbeat"
    return [Row("Each line", {}, note=legend)] + [
        Row(
            name,
            {},
            note=f"{call_time(small[name])} and {call_time(rounds)}; "
            f"{duration(max(late for _, late in rounds))} late",
        )
        for name, rounds in large.items()
    ]


if __name__ == "__main__":
    main(measure)
