"""Runs ten million mixed operations. Fails unless resident memory, threads and descriptors stay flat.

python benchmarks/soak.py [--operations N] [DEVICE ...]
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import aiotensor as at

ROWS, WIDTH = 4096, 64
SAMPLES = 20
WARM_UP = 4  # samples, during which pools, threads and Python's own caches reach their size
# Over eight million operations, half a byte each. The smallest block that malloc can leak has 32.
SLACK_BYTES = 4 << 20


class Planted(Exception):
    pass


@dataclass(frozen=True)
class Usage:
    resident: int
    threads: int
    descriptors: int

    @classmethod
    def now(cls) -> "Usage":
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return cls(
            pages * os.sysconf("SC_PAGE_SIZE"), *(len(os.listdir(f"/proc/self/{n}")) for n in ("task", "fd"))
        )


class Workload:
    """Each kind of work checks its result, and returns how many operations it queued."""

    def __init__(self, rt: at.Runtime) -> None:
        self.rt = rt
        self.random = np.random.default_rng(0)
        self.values = self.random.integers(0, 100, (8, WIDTH), np.int32)
        # These last for the whole run, so whatever they remembered of past operations would show.
        self.table = rt.zeros((ROWS, WIDTH), "int32")
        self.source = rt.tensor(self.values)
        self.slots = at.TensorArray(rt, WIDTH, "int32", max_size=8)

    def rows(self, count: int) -> at.Tensor:
        start = int(self.random.integers(ROWS - count))
        return self.table[start : start + count]

    async def copies(self) -> int:
        gate = self.rt.event()
        for _ in range(100):
            rows = self.rows(8)
            rows.fill(1, after=gate)
            rows.copy_from(self.values)
            rows.copy_from(self.source)
            rows.to_device()
            rows.to_host()
        gate.set_result(None)
        assert np.array_equal(await rows.numpy(), self.values)
        return 502

    async def lifetimes(self) -> int:
        for _ in range(25):
            tensor = self.rt.zeros(int(self.random.integers(1, 20_000)), "uint8")
            tensor.to_device(keep_host=False)
            tensor.clone()  # dropped while it is pending
            tensor.astype("int16").free()
            moved = tensor.to_host(keep_device=False)
        assert not np.from_dlpack(await moved).any()
        assert not pickle.loads(pickle.dumps(tensor)).any()
        tensor.__dlpack__()  # never consumed
        return 153

    async def leases(self) -> int:
        for _ in range(5):
            rows = self.rows(8)
            async with rows.on_device(write=True):
                pass
            async with rows.on_host(write=True) as array:
                array[:] = self.values
        assert await rows.equals(self.source)
        return 11

    async def failures(self) -> int:
        gate, rows = self.rt.event(), self.rows(8)
        rows.copy_from(self.values, after=gate)
        readers = [rows.numpy() for _ in range(5)]
        gate.set_exception(Planted())
        errors = await asyncio.gather(*readers, return_exceptions=True)
        assert all(isinstance(error, at.DependencyError) for error in errors)
        rows.clear()
        with contextlib.suppress(Planted):
            async with rows.on_host(write=True):
                raise Planted
        await rows.clear()
        return 10

    async def cancellations(self) -> int:
        gate, rows = self.rt.event(), self.rows(8)
        filled = rows.fill(3, after=gate)

        async def enter() -> None:
            async with rows.on_host(write=True):
                raise AssertionError("it was cancelled")

        never = self.source.until(at.SyncStatus.NEED_SYNC_DEVICE_TO_HOST)
        waits = [
            asyncio.ensure_future(wait) for wait in (filled, rows, enter(), never, self.rt.synchronize())
        ]
        await asyncio.sleep(0)
        for wait in waits:
            wait.cancel()
        await asyncio.wait(waits)
        gate.set_result(None)
        assert (await rows.numpy() == 3).all()
        return 7

    async def collections(self) -> int:
        self.slots.clear()
        for row in self.source:
            self.slots.append(row)
        parts = [self.slots.stack(), self.rt.stack([self.values, self.source])]
        await at.combine_tensor_list_contiguous(parts).tensor.to_device()
        self.rows(8).copy_from(parts[0], index=[7, 0], source_index=[1, 2])
        assert np.array_equal(await parts[0].numpy(), self.values)
        return 15

    async def from_a_thread(self) -> int:
        """On a loop that lasts only this long, beside a runtime that does too."""

        async def visit() -> None:
            async with at.Runtime("emulated") as other:
                assert np.array_equal(await other.tensor(self.source, on_device=True).numpy(), self.values)

        await asyncio.to_thread(at.run, visit())
        return 2

    async def run(self, operations: int) -> None:
        kinds = [
            self.copies,
            self.lifetimes,
            self.leases,
            self.failures,
            self.cancellations,
            self.collections,
        ]
        for kind in itertools.cycle([self.from_a_thread, *kinds * 10]):
            operations -= await kind()
            if operations <= 0:
                break
        await self.rt.synchronize()
        await self.rt.trim()  # which slabs happen to be cached is no leak


def growth(samples: list[Usage]) -> list[str]:
    """The least of the last samples against the most of the warm-up, so that a passing peak is no leak."""
    slack = {"resident": SLACK_BYTES, "threads": 0, "descriptors": 0}
    early = {name: max(getattr(usage, name) for usage in samples[:WARM_UP]) for name in slack}
    late = {name: min(getattr(usage, name) for usage in samples[-WARM_UP:]) for name in slack}
    return [
        f"{name} grew from {early[name]:,} to {late[name]:,}"
        for name in slack
        if late[name] > early[name] + slack[name]
    ]


async def soak(devices: list[str], operations: int) -> list[Usage]:
    samples = []
    async with contextlib.AsyncExitStack() as stack:
        limits = {"host_limit": "2MiB", "device_limit": "2MiB", "workers": 2}
        workloads = [
            Workload(await stack.enter_async_context(at.Runtime(name, **limits))) for name in devices
        ]
        for sample in range(1, SAMPLES + 1):
            await asyncio.gather(*(work.run(operations // SAMPLES // len(devices)) for work in workloads))
            gc.collect()
            samples.append(usage := Usage.now())
            print(
                f"{operations * sample // SAMPLES:>12,} operations: {usage.resident / 2**20:6.1f} MiB "
                f"resident, {usage.threads} threads, {usage.descriptors} descriptors",
                flush=True,
            )
    return samples


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("devices", nargs="*", default=["cpu", "emulated"])
    parser.add_argument("--operations", type=int, default=10_000_000)
    arguments = parser.parse_args()
    if problems := growth(at.run(soak(arguments.devices, arguments.operations))):
        sys.exit("not flat: " + "; ".join(problems))
    print("flat")
