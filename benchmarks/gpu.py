"""Transfers, kernels and a loader on "cuda:0", beside PyTorch in the same process. It needs a real GPU."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from time import perf_counter

import numpy as np
import torch

import aiotensor as at
from aiotensor.backends import missing_drivers
from harness import OURS, Row, race

DEVICE = "cuda:0"
LARGE = 256 << 20
PAGE = 4096
SIDE = 4096  # of the matrices that stand for a model's work
IMAGES, BATCH_SIZE, LOADER_WORKERS = 4096, 256, 8
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
REPEATS = 1000  # of work that takes microseconds

# Each round marks every page with a new value, so that a transfer that did not happen shows.
stamps = itertools.cycle(range(1, 256))


def require_gpu() -> str:
    card = next((device for device in at.devices() if device.name == DEVICE), None)
    if card is None:
        raise SystemExit(f"This benchmark needs a GPU: {missing_drivers()['cuda']}")
    if "stand-in" in card.description:
        raise SystemExit("This benchmark refuses to run on the CUDA stand-in, whose timings mean nothing")
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a PyTorch that was built with CUDA")
    return card.description


def stamp(array: torch.Tensor) -> int:
    value = next(stamps)
    array[::PAGE] = value
    torch.cuda.synchronize()
    return value


def check(array: torch.Tensor, value: int) -> None:
    assert bool((array[::PAGE] == value).all())


class Crossing:
    """One direction of a pinned transfer, for us and for PyTorch."""

    def __init__(self, rt: at.Runtime, upwards: bool) -> None:
        self.upwards = upwards
        self.tensor = rt.zeros(LARGE, "uint8")
        self.start = self.tensor.to_device if upwards else self.tensor.to_host
        host = torch.zeros(LARGE, dtype=torch.uint8, pin_memory=True)
        device = torch.zeros(LARGE, dtype=torch.uint8, device=DEVICE)
        self.source, self.target = (host, device) if upwards else (device, host)
        self.stream = torch.cuda.Stream()

    async def prepare(self) -> None:
        async with (self.tensor.on_host if self.upwards else self.tensor.on_device)(write=True) as source:
            self.value = stamp(torch.from_dlpack(source))
        await self.tensor

    async def check(self) -> None:
        assert self.tensor.sync_status is at.SyncStatus.NO_NEED_SYNC
        async with (self.tensor.on_device if self.upwards else self.tensor.on_host)() as target:
            check(torch.from_dlpack(target), self.value)

    async def ours(self) -> float:
        await self.prepare()
        started = perf_counter()
        await self.start()
        seconds = perf_counter() - started
        await self.check()
        return seconds

    def start_theirs(self) -> None:
        with torch.cuda.stream(self.stream):
            self.target.copy_(self.source, non_blocking=True)

    def theirs(self) -> float:
        value = stamp(self.source)
        started = perf_counter()
        self.start_theirs()
        self.stream.synchronize()
        seconds = perf_counter() - started
        check(self.target, value)
        return seconds


async def pinned(crossing: Crossing) -> Row:
    timings = await race({OURS: crossing.ours, "PyTorch, pinned": crossing.theirs})
    work = f"{'upload' if crossing.upwards else 'download'} 256 MiB, pinned"
    return Row(work, timings, target=0.95, note=f"{LARGE / timings[OURS].median / 1e9:.1f} GB/s")


async def pageable(rt: at.Runtime) -> Row:
    array = np.ones(LARGE, np.uint8)
    source = torch.from_numpy(array)

    async def ours() -> float:
        value = stamp(source)
        started = perf_counter()
        tensor = await rt.tensor(array, on_device=True)
        seconds = perf_counter() - started
        check(torch.from_dlpack(tensor), value)
        return seconds

    def theirs() -> float:
        value = stamp(source)
        started = perf_counter()
        tensor = source.to(DEVICE)
        torch.cuda.synchronize()
        seconds = perf_counter() - started
        check(tensor, value)
        return seconds

    return Row(
        "upload 256 MiB, pageable", await race({OURS: ours, 'PyTorch .to("cuda")': theirs}), target=1.5
    )


async def overlapped(rt: at.Runtime, up: Crossing, down: Crossing) -> Row:
    factor, product = rt.full((SIDE, SIDE), 1, on_device=True), rt.zeros((SIDE, SIDE), on_device=True)
    their_factor, their_product = torch.ones((2, SIDE, SIDE), device=DEVICE)
    stream, repeats = torch.cuda.Stream(), 1

    def multiply(factor: torch.Tensor, product: torch.Tensor) -> None:
        for _ in range(repeats):
            torch.mm(factor, factor, out=product)

    async def compute() -> None:
        async with factor.on_device(stream=stream) as read, product.on_device(True, stream) as written:
            with torch.cuda.stream(stream):
                multiply(torch.from_dlpack(read), torch.from_dlpack(written))
        await product

    async def check_product() -> None:
        assert (await product[-1].numpy() == SIDE).all()
        await product.clear()

    async def compute_alone() -> float:
        started = perf_counter()
        await compute()
        seconds = perf_counter() - started
        await check_product()
        return seconds

    async def together() -> float:
        await up.prepare()
        await down.prepare()
        started = perf_counter()
        await asyncio.gather(up.start(), down.start(), compute())
        seconds = perf_counter() - started
        await up.check()
        await down.check()
        await check_product()
        return seconds

    def by_hand() -> float:
        values = stamp(up.source), stamp(down.source)
        started = perf_counter()
        up.start_theirs()
        down.start_theirs()
        with torch.cuda.stream(stream):
            multiply(their_factor, their_product)
        torch.cuda.synchronize()
        seconds = perf_counter() - started
        check(up.target, values[0])
        check(down.target, values[1])
        return seconds

    # Overlap is hardest when the three take equally long.
    alone = {"upload alone": up.ours, "download alone": down.ours, "compute alone": compute_alone}
    trial = await race(alone, rounds=3)
    repeats = max(1, round(trial["upload alone"].median / trial["compute alone"].median))
    floors = await race({OURS: together, "PyTorch, three streams by hand": by_hand} | alone)
    longest = max((floors[name] for name in alone), key=lambda timing: timing.median)
    timings = {OURS: floors.pop(OURS), "the longest alone": longest}
    return Row("upload, compute and download together", timings, target=round(1 / 1.15, 3), floors=floors)


async def small_download(rt: at.Runtime) -> Row:
    tensor = await rt.full(PAGE, 7, "uint8", on_device=True)
    their_tensor = torch.full((PAGE,), 7, dtype=torch.uint8, device=DEVICE)

    async def ours() -> float:
        started = perf_counter()
        for _ in range(REPEATS):
            values = await tensor.numpy()
        seconds = perf_counter() - started
        assert (values == 7).all()
        return seconds / REPEATS

    async def theirs() -> float:
        started = perf_counter()
        for _ in range(REPEATS):
            values = await asyncio.to_thread(their_tensor.cpu)
        seconds = perf_counter() - started
        assert (values == 7).all()
        return seconds / REPEATS

    return Row("await a 4 KiB download", await race({OURS: ours, "to_thread(tensor.cpu)": theirs}), target=2)


async def loading(rt: at.Runtime) -> Row:
    images = torch.randint(256, (IMAGES, 3, 224, 224), dtype=torch.uint8)
    labels = torch.arange(IMAGES)
    mean, std = (torch.tensor(values, device=DEVICE).view(3, 1, 1) for values in (MEAN, STD))
    convert = {"image": at.Convert("float32", 1 / 255, MEAN, STD, axis=0)}
    columns = {"image": images, "label": labels}
    our_loader = at.DataLoader(rt, columns, BATCH_SIZE, shuffle=True, convert=convert, framework="torch")
    their_loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(images, labels), BATCH_SIZE, shuffle=True, num_workers=LOADER_WORKERS,
        pin_memory=True, persistent_workers=LOADER_WORKERS > 0,
    )  # fmt: skip
    expected = (images[:, :, 0, 0].to(DEVICE) / 255 - mean.view(3)) / std.view(3)

    def consume(batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
        corners = torch.zeros_like(expected)
        started = perf_counter()
        for image, label in batches:
            corners[label] = image[:, :, 0, 0]
        torch.cuda.synchronize()
        seconds = perf_counter() - started
        assert torch.allclose(corners, expected, atol=1e-5)
        return seconds

    def theirs() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for image, label in their_loader:
            image = image.to(DEVICE, non_blocking=True).float().sub_(255 * mean).div_(255 * std)
            yield image, label.to(DEVICE, non_blocking=True)

    trials = {
        OURS: lambda: consume((batch["image"], batch["label"]) for batch in our_loader),
        "PyTorch, pinned and normalised on the card": lambda: consume(theirs()),
    }
    return Row(f"an epoch of {IMAGES:,} uint8 images, as float32", await race(trials, 3), target=3)


async def kernel(
    work: str, ours: Callable[[], Awaitable[at.Tensor]], theirs: Callable[[], torch.Tensor]
) -> Row:
    expected = theirs()

    async def our_trial() -> float:
        started = perf_counter()
        result = await ours()
        seconds = perf_counter() - started
        assert torch.equal(torch.from_dlpack(result), expected)
        await result.clear()
        return seconds

    def their_trial() -> float:
        started = perf_counter()
        theirs()
        torch.cuda.synchronize()
        return perf_counter() - started

    return Row(work, await race({OURS: our_trial, "PyTorch": their_trial}), target=round(1 / 1.5, 3))


async def kernels(rt: at.Runtime) -> list[Row]:
    table = torch.rand((LARGE // 4096, 1024), device=DEVICE)
    tensor = await rt.tensor(table, on_device=True)
    index = torch.randint(len(table), (10_000,))
    rows = rt.empty((len(index), 1024), on_device=True)
    return [
        await kernel("astype of 256 MiB to float16", lambda: tensor.astype("float16"), table.half),
        await kernel(
            "gather 10,000 rows of 4 KiB, by an index on the host",
            lambda: rows.copy_from(tensor, source_index=index.numpy()),
            lambda: table.index_select(0, index.to(DEVICE)),
        ),
    ]


async def decoding(rt: at.Runtime) -> Row:
    # Layers, then blocks. The step uses the first half of the blocks, and the rest swap out and in.
    cache = rt.zeros((8, 64, LARGE // 8 // 64 // 4), on_device=True)
    active, idle, swapped = cache[:, :32], list(range(32, 64, 4)), rt.zeros((8, 8, cache.shape[2]))
    weights, steps = torch.eye(SIDE, device=DEVICE), 0

    def step(blocks: torch.Tensor) -> None:
        hidden = torch.ones((32, SIDE), device=DEVICE)
        for _ in range(64):
            hidden = hidden @ weights
        blocks += hidden[0, 0]

    async def swap_for_ever() -> None:
        while True:
            swapped.copy_from(cache, source_index=idle, axis=1)
            await cache.copy_from(swapped, index=idle, axis=1)

    async def trial(swaps: bool) -> float:
        nonlocal steps
        swapping = asyncio.create_task(swap_for_ever() if swaps else asyncio.sleep(0))
        started = perf_counter()
        for _ in range(20):
            await rt.run(step, active, writes=active, framework="torch")
        seconds = perf_counter() - started
        swapping.cancel()
        await rt.synchronize()
        steps += 20
        assert (await cache[0, 31:33, 0].numpy()).tolist() == [steps, 0]
        return seconds / 20

    timings = await race({OURS: lambda: trial(True), "the step alone": lambda: trial(False)})
    return Row("a decode step beside swaps", timings, target=0.95)


async def measure_on(rt: at.Runtime) -> AsyncIterator[Row]:
    up, down = Crossing(rt, upwards=True), Crossing(rt, upwards=False)
    yield await pinned(up)
    yield await pinned(down)
    yield await pageable(rt)
    yield await overlapped(rt, up, down)
    yield await small_download(rt)
    for row in await kernels(rt):
        yield row
    yield await decoding(rt)
    yield await loading(rt)


async def main() -> None:
    print(f"{require_gpu()}; PyTorch {torch.__version__}")
    async with at.Runtime(DEVICE) as rt:
        async for row in measure_on(rt):
            print(row, flush=True)  # each as it comes, in case the time runs out


if __name__ == "__main__":
    at.run(main())
