"""Loads GPT-2's checkpoint, from the page cache into fresh memory, against both safetensors loaders."""

import asyncio
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download

import aiotensor as at
import floors
from harness import OURS, Heartbeat, Row, Trial, duration, main, race, set_aside

TARGET = 2
MOST_DELAY = 0.010
MOST_MEMORY = 1.1  # times the file's size
FLOOR = "one pread on every core, into fresh memory"

# A process of its own, since the kernel keeps one high-water mark for each.
MEMORY_PROBE = """
import sys, aiotensor as at
print(open("/proc/self/status").read())
with at.Runtime("cpu") as rt:
    at.run(at.load(rt, sys.argv[1]))
print(open("/proc/self/status").read())
"""


def torch_and_clone(path: str) -> dict[str, Any]:
    from safetensors.torch import load_file

    # Without the clone its tensors are a mapping of the file, and nothing has been read.
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def peak_memory(path: str) -> int:
    """By how many bytes resident memory rose, at its highest, during a load."""
    report = subprocess.check_output([sys.executable, "-c", MEMORY_PROBE, path], text=True)
    before = re.findall(r"VmRSS:\s*(\d+) kB", report)[0]
    highest = re.findall(r"VmHWM:\s*(\d+) kB", report)[-1]
    return (int(highest) - int(before)) * 1024


def wake_pages(nbytes: int) -> None:
    """Touch pages and free them. A hypervisor may take idle ones back, and whoever came next would pay."""
    np.ones(nbytes, np.uint8)


def verdict(met: bool) -> str:
    return "" if met else ", MISSED"


async def measure() -> list[Row]:
    path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    size = os.path.getsize(path)
    expected = safetensors.numpy.load_file(path)
    delays: dict[str, list[float]] = {}

    def check(name: str, tensors: dict[str, Any], heartbeat: Heartbeat) -> None:
        delays.setdefault(name, []).append(heartbeat.worst)
        assert tensors.keys() == expected.keys()
        assert all(np.array_equal(np.asarray(tensors[key]), expected[key]) for key in expected)

    async def ours() -> float:
        wake_pages(2 * size)
        async with at.Runtime("cpu") as rt:  # a new one each round, so that no page comes from its cache
            async with Heartbeat() as heartbeat:
                start = time.perf_counter()
                tensors = await at.load(rt, path)
                seconds = time.perf_counter() - start
            check(OURS, tensors, heartbeat)
        return seconds

    def peer(name: str, load: Callable[[str], dict[str, Any]]) -> dict[str, Trial]:
        async def trial() -> float:
            wake_pages(2 * size)
            async with Heartbeat() as heartbeat:
                start = time.perf_counter()
                tensors = await asyncio.to_thread(load, path)
                seconds = time.perf_counter() - start
            check(name, tensors, heartbeat)
            return seconds

        return {name: trial}

    def floor() -> float:
        wake_pages(2 * size)
        target = floors.fresh(size)
        seconds = floors.read(path, target)
        assert np.array_equal(target, np.memmap(path, mode="r"))
        return seconds

    timings = await race(
        {
            OURS: ours,
            **peer("safetensors.numpy.load_file", safetensors.numpy.load_file),
            **peer("safetensors.torch.load_file + clone", torch_and_clone),
            FLOOR: floor,
        }
    )
    worst = {name: max(rounds[1:]) for name, rounds in delays.items()}  # the first round warms up
    memory = peak_memory(path) / size
    notes = [
        f"{size / timings[OURS].median / 1e9:.1f} GB/s; the peers run on a thread",
        f"peak memory {memory:.3f}x the file (target {MOST_MEMORY}x{verdict(memory <= MOST_MEMORY)})",
        f"worst loop delay {duration(worst[OURS])} "
        f"(target {duration(MOST_DELAY)}{verdict(worst.pop(OURS) <= MOST_DELAY)})",
        *(f"worst loop delay with {name}: {duration(delay)}" for name, delay in worst.items()),
    ]
    work = f"load GPT-2 ({size / 1e6:.0f} MB)"
    return [Row(work, timings, TARGET, set_aside(timings, FLOOR), "\n    ".join(notes))]


if __name__ == "__main__":
    main(measure)
