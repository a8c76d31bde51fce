"""Sharing the cores with the user's compute: an overlapped upload, a training step, and an idle runtime."""

import asyncio
import time
from collections.abc import Iterable
from time import perf_counter

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import aiotensor as at
from harness import OURS, Row, Trial, duration, main, race, set_aside

BATCH, STEPS = 256, 60


async def upload_beside_compute() -> Row:
    async with at.Runtime("emulated", workers=1) as rt:
        tensor = await rt.full(256 << 20, 7, "uint8")
        angles = np.linspace(0, 1, 4096)
        repeats = 0

        def compute() -> None:
            for _ in range(repeats):
                np.sin(angles)

        def trial(overlapped: bool) -> Trial:
            async def run() -> float:
                await tensor.mark_written(on_device=False)
                before, started = rt.stats().bytes_to_device, perf_counter()
                upload = tensor.to_device()
                if not overlapped:
                    await upload
                compute()
                await upload
                seconds = perf_counter() - started
                assert rt.stats().bytes_to_device - before == tensor.nbytes
                return seconds

            return run

        upload_seconds = (await race({OURS: trial(False)}, 5))[OURS].median
        repeats, started = 1000, perf_counter()
        compute()
        repeats = round(repeats * upload_seconds / (perf_counter() - started))
        timings = await race({OURS: trial(True), "the two in turn": trial(False)})
    return Row('upload and equally long compute, "emulated", one worker', timings, 1.5)


async def training() -> Row:
    torch.set_num_threads(2)
    images = np.random.default_rng(0).integers(0, 256, (BATCH * STEPS, 3, 32, 32), np.uint8)
    labels = np.arange(len(images)) % 10
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(3072, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.001)

    def train(batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
        started, samples = perf_counter(), 0
        for x, y in batches:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            samples += len(y)
        assert samples == len(images) and loss.isfinite()
        return perf_counter() - started

    def torch_loader(workers: int) -> Trial:
        dataset = TensorDataset(torch.from_numpy(images), torch.from_numpy(labels))
        sampler = BatchSampler(RandomSampler(dataset), BATCH, drop_last=False)
        loader = DataLoader(
            dataset, None, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
        )
        return lambda: train((x.float().mul_(2 / 255).sub_(1), y) for x, y in loader)

    async with at.Runtime("cpu") as rt:
        convert = {"x": at.Convert("float32", 2 / 255, mean=1)}
        ours = at.DataLoader(rt, {"x": images, "y": labels}, BATCH, shuffle=True, convert=convert)
        alone = "the steps alone, on one batch"
        ready = (torch.randn(BATCH, 3, 32, 32), torch.from_numpy(labels[:BATCH]))
        timings = await race(
            {
                OURS: lambda: train((torch.from_dlpack(b["x"]), torch.from_dlpack(b["y"])) for b in ours),
                "PyTorch, batched, 0 workers": torch_loader(0),
                "PyTorch, batched, 2 workers": torch_loader(2),
                alone: lambda: train([ready] * STEPS),
            }
        )
    return Row("an epoch of two-thread torch training steps", timings, 1, set_aside(timings, alone))


async def idle() -> Row:
    async def processor_time() -> float:
        started = time.process_time()
        await asyncio.sleep(1)
        return time.process_time() - started

    without = await processor_time()
    async with at.Runtime("emulated") as rt:
        await rt.zeros(1 << 24).to_device()
        used = await processor_time()
    return Row(
        "processor time in an idle second", {}, note=f"{duration(used)}; {duration(without)} with no runtime"
    )


async def measure() -> list[Row]:
    return [await idle(), await upload_beside_compute(), await training()]


if __name__ == "__main__":
    main(measure)
