"""The loader against PyTorch's DataLoader, SPDL and Grain, on shuffled and normalised 3x32x32 images.

Each peer's settings are tried first, and its best goes into the race. Worker processes are started
before the clock and kept between epochs. Every epoch's samples and values are checked.
"""

import gc
import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import grain
import numpy as np
import torch
from spdl.pipeline import PipelineBuilder
from torch.utils import data

import aiotensor as at
from harness import OURS, Row, Trial, main, race, set_aside

ROWS, SHAPE, BATCH = 20_480, (3, 32, 32), 256
MEAN, STD = np.array([0.49, 0.48, 0.45]), np.array([0.25, 0.24, 0.26])
# The peers get the two-pass form of (x / 255 - mean) / std.
FACTOR, OFFSET = (np.float32(vector).reshape(3, 1, 1) for vector in (1 / 255 / STD, -MEAN / STD))
CONVERT = {"image": at.Convert("float32", scale=1 / 255, mean=MEAN, std=STD, axis=0)}

Epoch = Callable[[], Iterable[Any]]


def write_columns(folder: Path, rows: int) -> dict[str, Path]:
    paths = {"image": folder / f"images{rows}.npy", "label": folder / f"labels{rows}.npy"}
    images = np.lib.format.open_memmap(paths["image"], "w+", np.uint8, (rows, *SHAPE))
    images.reshape(-1, ROWS, *SHAPE)[:] = np.random.default_rng(0).integers(0, 256, (ROWS, *SHAPE), np.uint8)
    images.flush()
    np.save(paths["label"], np.arange(rows))
    return paths


class Images(data.Dataset):
    """Gives one normalised sample for an index, and one batch for a list of them."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self.images, self.labels = (np.asarray(np.load(paths[key], "r")) for key in ("image", "label"))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        image = self.images[index].astype(np.float32)
        image *= FACTOR
        image += OFFSET
        return {"image": image, "label": self.labels[index]}


class TensorImages(data.Dataset):
    """The same samples, kept ready as tensors, so that all the work is the loader's."""

    def __init__(self, images: Images) -> None:
        whole = images[np.arange(len(images))]
        self.images, self.labels = torch.from_numpy(whole["image"]), torch.from_numpy(whole["label"])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"image": self.images[index], "label": self.labels[index]}


class Consumer:
    """Takes each batch as PyTorch tensors, and checks the epoch once the clock has stopped."""

    def __init__(self, images: Images) -> None:
        self._images = images.images
        self._seen: list[tuple[list[int], torch.Tensor]] = []
        self._began = self._ended = time.perf_counter()

    def take(self, batch: Mapping[str, Any]) -> None:
        image, label = (torch.from_dlpack(batch[key]) for key in ("image", "label"))
        self._seen.append((label.tolist(), image[-1].clone()))
        self._ended = time.perf_counter()  # so that no contender is charged for shutting down

    def finish(self) -> float:
        rows = [row for labels, _ in self._seen for row in labels]
        assert rows != sorted(rows) == list(range(ROWS))
        raw = self._images[[labels[-1] for labels, _ in self._seen]]
        expected = (raw / 255 - MEAN.reshape(3, 1, 1)) / STD.reshape(3, 1, 1)
        np.testing.assert_allclose(torch.stack([image for _, image in self._seen]), expected, atol=1e-5)
        return self._ended - self._began


def plain_trial(images: Images, epoch: Epoch) -> Trial:
    def trial() -> float:
        consumer = Consumer(images)
        for batch in epoch():
            consumer.take(batch)
        return consumer.finish()

    return trial


def async_trial(images: Images, loader: at.DataLoader) -> Trial:
    async def trial() -> float:
        consumer = Consumer(images)
        async for batch in loader:
            consumer.take(batch)
        return consumer.finish()

    return trial


# The peers


def torch_epoch(dataset: data.Dataset, workers: int, batched: bool = False) -> Epoch:
    sampler = data.RandomSampler(dataset)
    loader = data.DataLoader(
        dataset,
        None if batched else BATCH,
        sampler=data.BatchSampler(sampler, BATCH, False) if batched else sampler,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    return lambda: loader


def spdl_epoch(images: Images, threads: int) -> Epoch:
    random = np.random.default_rng(0)

    def epoch() -> Iterator[Any]:
        builder = PipelineBuilder().add_source(random.permutation(ROWS).reshape(-1, BATCH))
        builder = builder.pipe(images.__getitem__, concurrency=threads).add_sink(4)
        pipeline = builder.build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def grain_epoch(images: Images, threads: int, shuffles_itself: bool) -> Epoch:
    """Whole batches are read at once, in Grain's own order or, which is quicker, in one of NumPy's."""
    seeds = itertools.count()

    def epoch() -> Iterable[Any]:
        if shuffles_itself:
            indices = grain.MapDataset.range(ROWS).shuffle(next(seeds)).batch(BATCH)
        else:
            indices = grain.MapDataset.source(
                np.random.default_rng(next(seeds)).permutation(ROWS).reshape(-1, BATCH)
            )
        return indices.map(images.__getitem__).to_iter_dataset(grain.ReadOptions(threads, 2 * threads))

    return epoch


async def best(trials: Mapping[str, Trial]) -> dict[str, Trial]:
    timings = await race(trials, rounds=2)
    name = min(timings, key=lambda name: timings[name].median)
    return {name: trials[name]}


def torch_trials(images: Images, dataset: data.Dataset, batched: bool = False) -> dict[str, Trial]:
    how = "batched" if batched else "per item"
    return {
        f"PyTorch, {how}, {workers} workers": plain_trial(images, torch_epoch(dataset, workers, batched))
        for workers in (0, 2)
    }


# The rows


async def columns(rt: at.Runtime, paths: Mapping[str, Path]) -> Row:
    images = Images(paths)
    spdl = {f"SPDL, {n} threads": plain_trial(images, spdl_epoch(images, n)) for n in (1, 2, 4)}
    grains = {
        f"Grain, {n} threads, {'its' if own else 'a NumPy'} shuffle": plain_trial(
            images, grain_epoch(images, n, own)
        )
        for n in (0, 2, 4)
        for own in (True, False)
    }
    async with at.DataLoader(rt, paths, BATCH, shuffle=True, convert=CONVERT) as loader:
        trials = {OURS: async_trial(images, loader)} | await best(spdl) | await best(grains)
        trials |= torch_trials(images, images) | torch_trials(images, images, batched=True)
        return Row(f"An epoch of {ROWS} images from .npy columns", await race(trials, 5), target=1)


async def per_item(rt: at.Runtime, images: Images, dataset: data.Dataset, what: str) -> Row:
    """`for` is shown beside `async for`."""
    async with at.DataLoader(rt, dataset, BATCH, shuffle=True) as loader:
        plain = f"{OURS}, plain for"
        trials = {OURS: async_trial(images, loader), plain: plain_trial(images, lambda: loader)}
        timings = await race(trials | torch_trials(images, dataset), 5)
    floors = set_aside(timings, plain)
    return Row(f"An epoch from the same per-item Dataset, {what}", timings, target=1, floors=floors)


async def growth(small: Mapping[str, Path], large: Mapping[str, Path]) -> Row:
    async def start(rt: at.Runtime, paths: Mapping[str, Path]) -> float:
        began = time.perf_counter()
        async with at.DataLoader(rt, paths, BATCH, shuffle=True, convert=CONVERT) as loader:
            batch = await anext(aiter(loader))
            seconds = time.perf_counter() - began
        assert batch["image"].shape == (BATCH, *SHAPE)
        return seconds

    async def peak(paths: Mapping[str, Path]) -> int:
        async with at.Runtime("cpu") as rt:
            async for _ in at.DataLoader(rt, paths, BATCH, shuffle=True, convert=CONVERT):
                await rt.synchronize()
            return rt.stats().host.peak

    async with at.Runtime("cpu") as rt:
        larger = f"{OURS}, {10 * ROWS} rows"
        timings = await race({OURS: lambda: start(rt, small), larger: lambda: start(rt, large)}, 21)
    peaks = [f"{await peak(paths) / 2**20:.2f} MiB" for paths in (small, large)]
    note = f"pooled memory at its peak: {peaks[0]}, and {peaks[1]} at ten times the rows"
    floors = set_aside(timings, larger)
    return Row(f"From opening {ROWS} rows to the first batch", timings, floors=floors, note=note)


async def measure() -> list[Row]:
    gc.freeze()  # the race collects before each trial, and need not walk what the imports made
    with tempfile.TemporaryDirectory() as folder:
        small, large = (write_columns(Path(folder), rows) for rows in (ROWS, 10 * ROWS))
        images = Images(small)
        async with at.Runtime("cpu") as rt:
            return [
                await columns(rt, small),
                await per_item(rt, images, images, "which normalises in NumPy"),
                await per_item(rt, images, TensorImages(images), "which indexes PyTorch tensors"),
                await growth(small, large),
            ]


if __name__ == "__main__":
    main(measure)
