"""Shuffled epochs of samples and labels, from two .npy files into NumPy arrays, against hand-tuned NumPy."""

import asyncio
import os
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import aiotensor as at
import floors
from harness import OURS, Heartbeat, Row, Timing, Trial, main, race, set_aside

BATCH, PREFETCH = 256, 4
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
THREADED = "NumPy, two threads"
CACHED_BYTES = 384 << 10  # of output at a time, so that the second pass over it finds it in the cache

Batch = dict[str, np.ndarray]


@dataclass(frozen=True)
class Work:
    name: str
    shape: tuple[int, ...]
    dtype: str
    channel_axis: int | None  # None: the samples come as they are
    target: float


WORKS = [
    Work("3x32x32 uint8 to float32", (50_000, 3, 32, 32), "uint8", 0, 3),
    Work("32x32x3 uint8 to float32", (50_000, 32, 32, 3), "uint8", 2, 3),
    Work("3x224x224 uint8 to float32", (4096, 3, 224, 224), "uint8", 0, 2.5),
    Work("224x224x3 uint8 to float32", (4096, 224, 224, 3), "uint8", 2, 2.5),
    Work("3x32x32 uint8 as it is", (50_000, 3, 32, 32), "uint8", None, 1.3),
    Work("1M x 64 float32", (1_000_000, 64), "float32", None, 1.5),
]


def make_data(work: Work) -> np.ndarray:
    size = int(np.prod(work.shape))
    return np.random.default_rng(0).integers(0, 256, size, np.uint8).astype(work.dtype).reshape(work.shape)


class HandTuned:
    """Buffers made once, no bounds checks, one multiply and one add, and blocks that stay in the cache."""

    def __init__(self, files: dict[str, Path], axis: int | None) -> None:
        data, self.labels = (np.load(path, mmap_mode="r").view(np.ndarray) for path in files.values())
        self.rows = data.reshape(len(data), -1)
        self.normalises = axis is not None
        width = self.rows.shape[1]
        dtype = np.float32 if self.normalises else data.dtype
        self.block = max(CACHED_BYTES // (4 * width), 1)
        self.outputs = [np.zeros((BATCH, width), dtype) for _ in range(PREFETCH + 1)]
        self.scratch = [np.zeros((self.block, width), data.dtype) for _ in self.outputs]
        if axis is not None:
            along = [3 if i == axis else 1 for i in range(data.ndim - 1)]
            self.gain, self.bias = (
                np.broadcast_to(vector.reshape(along), data.shape[1:]).astype(np.float32).ravel()
                for vector in (1 / 255 / STD, -MEAN / STD)
            )

    def batch(self, slot: int, rows: np.ndarray) -> Batch:
        return {"x": self.samples(slot, rows), "row": self.labels.take(rows, mode="clip")}

    def samples(self, slot: int, rows: np.ndarray) -> np.ndarray:
        output = self.outputs[slot][: len(rows)]
        if not self.normalises:
            return self.rows.take(rows, 0, output, "clip")
        for start in range(0, len(rows), self.block):
            part = output[start : start + self.block]
            part[:] = self.rows.take(
                rows[start : start + self.block], 0, self.scratch[slot][: len(part)], "clip"
            )
            part *= self.gain
            part += self.bias
        return output

    def batches(self) -> list[np.ndarray]:
        order = np.random.default_rng(1).permutation(len(self.rows))
        return [order[start : start + BATCH] for start in range(0, len(order), BATCH)]

    async def on_the_loop(self) -> AsyncIterator[Batch]:
        for rows in self.batches():
            yield self.batch(0, rows)

    async def on_threads(self, pool: ThreadPoolExecutor) -> AsyncIterator[Batch]:
        loop, ahead = asyncio.get_running_loop(), deque()
        for number, rows in enumerate(self.batches()):
            ahead.append(loop.run_in_executor(pool, self.batch, number % len(self.outputs), rows))
            if len(ahead) > PREFETCH:
                yield await ahead.popleft()
        while ahead:
            yield await ahead.popleft()


def make_loader(rt: at.Runtime, source: dict[str, Any], axis: int | None) -> at.DataLoader:
    convert = None if axis is None else {"x": at.Convert("float32", 1 / 255, MEAN, STD, axis)}
    return at.DataLoader(
        rt, source, BATCH, shuffle=True, prefetch=PREFETCH, convert=convert, framework="numpy"
    )


async def check_values(loader: at.DataLoader, numpy: HandTuned) -> None:
    seen = np.zeros(len(numpy.rows), int)
    async for batch in loader:
        rows = batch["row"]
        seen[rows] += 1
        assert np.allclose(batch["x"].reshape(len(rows), -1), numpy.samples(0, rows), atol=1e-5)
    assert (seen == 1).all()


async def measure_work(rt: at.Runtime, pool: ThreadPoolExecutor, work: Work, folder: Path) -> list[Row]:
    files, length = {"x": folder / "samples.npy", "row": folder / "labels.npy"}, work.shape[0]
    np.save(files["x"], make_data(work))
    np.save(files["row"], np.arange(length))
    os.sync()  # or the writing would go on beside the race
    numpy, loader = HandTuned(files, work.channel_axis), make_loader(rt, files, work.channel_axis)
    await check_values(loader, numpy)

    def epoch(start: Callable[[], Any]) -> Trial:
        async def trial() -> float:
            started, samples = perf_counter(), 0
            async for batch in start():
                samples += len(batch["row"])
            assert samples == length
            return perf_counter() - started

        return trial

    def beside_heartbeat(trial: Trial) -> Trial:
        async def lateness() -> float:
            async with Heartbeat() as heartbeat:
                while len(heartbeat.delays) < 200:
                    await trial()
            return heartbeat.p99

        return lateness

    trials = {
        OURS: epoch(lambda: loader),
        THREADED: epoch(lambda: numpy.on_threads(pool)),
        "NumPy, on the loop": epoch(numpy.on_the_loop),
        floors.BARE_C: floors.gathering(numpy.rows, numpy.normalises, BATCH),
    }
    timings = await race(trials, 15)
    rate = f"{length / timings[OURS].median:,.0f} samples/s"
    lateness: dict[str, Timing] = await race(
        {name: beside_heartbeat(trials[name]) for name in (OURS, THREADED)}, 5
    )
    return [
        Row(f"loader, {work.name}", timings, work.target, set_aside(timings, floors.BARE_C), rate),
        Row(f"heartbeat, {work.name}", lateness, 1),
    ]


async def peak_in_batches(device: str, samples: int) -> str:
    async with at.Runtime(device) as rt:
        async for _ in make_loader(rt, {"x": np.zeros((samples, 3, 32, 32), np.uint8)}, 0):
            pass
        peaks = [pool.peak / (BATCH * 3 * 32 * 32 * 4) for pool in (rt.stats().host, rt.stats().device)]
    assert max(peaks) <= PREFETCH + 2
    return f"{max(peaks):g} for {samples:,} samples on {device}"


async def measure() -> list[Row]:
    rows = []
    async with at.Runtime("cpu") as rt:
        with ThreadPoolExecutor(2) as pool:
            for work in WORKS:
                with tempfile.TemporaryDirectory() as folder:
                    rows += await measure_work(rt, pool, work, Path(folder))
    peaks = [await peak_in_batches(device, n) for device in ("cpu", "emulated") for n in (50_000, 500_000)]
    memory = Row(
        f"peak pooled memory of the loader in batches, prefetch={PREFETCH}", {}, note="; ".join(peaks)
    )
    return [*rows[::2], *rows[1::2], memory]


if __name__ == "__main__":
    main(measure)
