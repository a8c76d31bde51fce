"""Transfers on "cuda:0", beside PyTorch in the same process. It needs a real GPU."""

import asyncio
import itertools
from time import perf_counter

import numpy as np
import torch

import aiotensor as at
from aiotensor.backends import missing_drivers
from harness import OURS, Row, main, race

DEVICE = "cuda:0"
LARGE = 256 << 20
PAGE = 4096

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
    side = 4096
    factor, product = rt.full((side, side), 1, on_device=True), rt.zeros((side, side), on_device=True)
    their_factor, their_product = torch.ones((2, side, side), device=DEVICE)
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
        assert (await product[-1].numpy() == side).all()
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
    repeats = 1000

    async def ours() -> float:
        started = perf_counter()
        for _ in range(repeats):
            values = await tensor.numpy()
        seconds = perf_counter() - started
        assert (values == 7).all()
        return seconds / repeats

    async def theirs() -> float:
        started = perf_counter()
        for _ in range(repeats):
            values = await asyncio.to_thread(their_tensor.cpu)
        seconds = perf_counter() - started
        assert (values == 7).all()
        return seconds / repeats

    return Row("await a 4 KiB download", await race({OURS: ours, "to_thread(tensor.cpu)": theirs}), target=2)


async def measure() -> list[Row]:
    print(f"{require_gpu()}; PyTorch {torch.__version__}")
    async with at.Runtime(DEVICE) as rt:
        up, down = Crossing(rt, upwards=True), Crossing(rt, upwards=False)
        return [
            await pinned(up),
            await pinned(down),
            await pageable(rt),
            await overlapped(rt, up, down),
            await small_download(rt),
        ]


if __name__ == "__main__":
    main(measure)
