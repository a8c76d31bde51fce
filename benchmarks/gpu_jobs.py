"""Whole jobs on "cuda:0", each beside the way that it is usually written. It needs a real GPU.

The checkpoint needs 15 GB in the temporary folder. Accelerate is left out if it is not installed.
"""

import copy
import importlib.util
import itertools
import os
import tempfile
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from time import perf_counter

import safetensors.torch
import torch
from torch import nn

import aiotensor as at
from aiotensor.system_limits import usable_cores
from aiotensor.torch import Offload
from gpu import require_gpu
from harness import OURS, Row, Trial, race
from images import IMAGENET, PeerFolder, find_jpegs
from offloading import RESIDENT, calling, decoder, size_of

DEVICE = "cuda:0"
ROUNDS = 2
IMAGES, BATCH_SIZE, LOADER_WORKERS, CHANNELS = 12_288, 256, usable_cores(), 64
CHECKPOINT_BYTES, CHECKPOINT_TENSORS = 5 * 10**9, 100
DEPTH, WIDTH = 16, 3072  # 3.6 GB in bfloat16
PREFILL = (16, 2048)  # sequences and tokens: enough for compute to outlast the upload on an H100


# Offloading


async def offloading(rt: at.Runtime) -> AsyncIterator[Row]:
    with torch.device(DEVICE):
        resident = decoder(DEPTH, WIDTH).bfloat16()
    size, models = size_of(resident), {RESIDENT: resident}
    if importlib.util.find_spec("accelerate"):
        import accelerate

        models["Accelerate's cpu_offload"] = accelerate.cpu_offload(copy.deepcopy(resident), DEVICE)

    def trials(shape: tuple[int, int], calls: int) -> dict[str, Trial]:
        x = torch.randn((*shape, WIDTH), dtype=torch.bfloat16, device=DEVICE)
        with torch.no_grad():
            expected = resident(x)
        return {name: calling(model, x, expected, calls) for name, model in models.items()}

    with Offload(rt, size // 3) as device:
        before = rt.stats().host.reserved
        models[OURS] = device.add(copy.deepcopy(resident))
        pinned = (rt.stats().host.reserved - before) / size
        yield Row("pinned memory for an offloaded model", {}, note=f"{pinned:.3f}x the weights (target 1.05)")

        work = f"{size / 1e9:.1f} GB of weights in a third of that"
        floors = await race(trials(PREFILL, 2), ROUNDS)
        timings = {name: floors.pop(name) for name in (OURS, RESIDENT)}
        yield Row(f"{work}, {PREFILL[0] * PREFILL[1]:,} tokens a call", timings, 0.97, floors)

        # Here the bus is the bound, so the peer is a bare copy of as many bytes as a call uploads.
        decoding, before = trials((1, 1), 4), device.stats().bytes_to_device
        decoding[OURS]()
        uploaded = (device.stats().bytes_to_device - before) // 5
        source = torch.zeros(uploaded, dtype=torch.uint8, pin_memory=True)
        target = torch.empty(uploaded, dtype=torch.uint8, device=DEVICE)

        def bare_copy() -> float:
            started = perf_counter()
            target.copy_(source, non_blocking=True)
            torch.cuda.synchronize()
            return perf_counter() - started

        floors = await race(decoding | {"the bus": bare_copy}, ROUNDS)
        timings = {name: floors.pop(name) for name in (OURS, "the bus")}
        yield Row(
            f"{work}, 1 token a call", timings, 0.95, floors, f"{uploaded / 1e9:.2f} GB cross in a call"
        )


# JPEGs into ResNet-18


def convolution(inputs: int, outputs: int, side: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.path(x) + self.shortcut(x)).relu()


def resnet18() -> nn.Module:
    widths = [CHANNELS * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = [convolution(3, CHANNELS, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)]
    return nn.Sequential(*stem, *itertools.starmap(Residual, itertools.pairwise(widths)), *head)


async def training(rt: at.Runtime, folder: Path) -> Row:
    jpegs, note = find_jpegs()
    for number, jpeg in enumerate(jpegs):
        (folder / f"{number}.jpg").write_bytes(jpeg)
    paths = [str(folder / f"{number % len(jpegs)}.jpg") for number in range(IMAGES)]
    model = resnet18().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def epoch(batches: Iterable[dict[str, torch.Tensor]]) -> float:
        started, seen = perf_counter(), []
        for batch in batches:
            image, number = (batch[name].to(DEVICE, non_blocking=True) for name in ("image", "label"))
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(image), number % 1000)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen.append(number.clone())
        assert torch.cat(seen).sort().values.tolist() == list(range(IMAGES)) and loss.isfinite()
        return perf_counter() - started

    columns = {"image": at.Files(paths), "label": torch.arange(IMAGES)}
    ours = at.DataLoader(
        rt, columns, BATCH_SIZE, shuffle=True, convert={"image": IMAGENET}, framework="torch"
    )
    theirs = torch.utils.data.DataLoader(
        PeerFolder(paths), BATCH_SIZE, shuffle=True, num_workers=LOADER_WORKERS, pin_memory=True,
        persistent_workers=LOADER_WORKERS > 0,
    )  # fmt: skip
    image = torch.randn((BATCH_SIZE, 3, 224, 224), device=DEVICE)
    ready = [
        {"image": image, "label": numbers}
        for numbers in torch.arange(IMAGES, device=DEVICE).split(BATCH_SIZE)
    ]
    trials = {OURS: ours, "PyTorch's DataLoader with Pillow": theirs, "the steps alone": ready}
    timings = await race(
        {name: lambda batches=batches: epoch(batches) for name, batches in trials.items()}, ROUNDS
    )
    floors = {"the steps alone": timings.pop("the steps alone")}
    return Row(f"train ResNet-18 on {IMAGES:,} JPEGs", timings, floors=floors, note=note)


# A checkpoint


async def checkpoint(rt: at.Runtime, folder: Path) -> AsyncIterator[Row]:
    length = CHECKPOINT_BYTES // CHECKPOINT_TENSORS // 2
    state = {
        f"w{n}": torch.randn(length, dtype=torch.bfloat16, device=DEVICE) for n in range(CHECKPOINT_TENSORS)
    }
    model = {name: torch.empty_like(weight) for name, weight in state.items()}
    ours, theirs = folder / "ours.safetensors", folder / "theirs.safetensors"

    async def our_save() -> float:
        started = perf_counter()
        await at.save(ours, state, rt=rt)
        return perf_counter() - started

    def their_save() -> float:
        started = perf_counter()
        safetensors.torch.save_file(state, theirs)
        with theirs.open("rb") as file:
            os.fsync(file.fileno())  # as ours does
        return perf_counter() - started

    def loaded_since(started: float) -> float:
        torch.cuda.synchronize()
        seconds = perf_counter() - started
        for name, weight in model.items():
            assert torch.equal(weight, state[name])
            weight.zero_()
        torch.cuda.synchronize()
        return seconds

    async def our_load() -> float:
        started = perf_counter()
        await at.load(rt, ours, into=model)
        return loaded_since(started)

    def their_load() -> float:
        started = perf_counter()
        for name, weight in safetensors.torch.load_file(theirs, DEVICE).items():
            model[name].copy_(weight)
        return loaded_since(started)

    size = f"{CHECKPOINT_BYTES / 1e9:g} GB"
    yield Row(f"save {size} from the card", await race({OURS: our_save, "safetensors": their_save}, ROUNDS))
    yield Row(f"load {size} into a model", await race({OURS: our_load, "safetensors": their_load}, ROUNDS))


async def measure_on(rt: at.Runtime) -> AsyncIterator[Row]:
    async for row in offloading(rt):
        yield row
    await rt.trim()
    with tempfile.TemporaryDirectory() as folder:
        yield await training(rt, Path(folder))
        async for row in checkpoint(rt, Path(folder)):  # last, since a slow disk may use up the time
            yield row


async def main() -> None:
    print(f"{require_gpu()}; PyTorch {torch.__version__}")
    async with at.Runtime(DEVICE) as rt:
        async for row in measure_on(rt):
            print(row, flush=True)


if __name__ == "__main__":
    at.run(main())
