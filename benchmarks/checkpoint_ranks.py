"""What each rank does in the sharded rows of checkpoint.py. Rank 0 writes the figures to the folder."""

import json
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed import checkpoint
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

import aiotensor as at

ROUNDS = 3  # after one to warm up


def sharded(path: str) -> dict[str, DTensor]:
    """Cut along the first axis, as FSDP does."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weights = load_file(path).items()
    return {name: distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None) for name, weight in weights}


def slowest(value: float) -> float:
    dist.all_reduce(shared := torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX)
    return shared.item()


def in_turns(trials: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    rounds = [{name: slowest(trial()) for name, trial in trials.items()} for _ in range(ROUNDS + 1)]
    return {name: [seconds[name] for seconds in rounds[1:]] for name in trials}


def report(file: Path, figures: object) -> None:
    if dist.get_rank() == 0:
        file.write_text(json.dumps(figures))


def save(path: str, folder: str) -> None:
    state = sharded(path)

    def blocked(begin: Callable[[], Callable[[], object]]) -> float:
        np.ones(Path(path).stat().st_size, np.uint8)  # see `wake_pages`
        dist.barrier()
        start = time.perf_counter()
        wait = begin()
        seconds = time.perf_counter() - start
        wait()
        return seconds

    trials = {
        "aiotensor": lambda: blocked(lambda: at.save(f"{folder}/ours", state).wait),
        "torch.distributed.checkpoint.async_save": lambda: blocked(
            lambda: checkpoint.async_save(state, checkpoint_id=f"{folder}/theirs").result
        ),
    }
    report(Path(folder, "save.json"), in_turns(trials))


def bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def load(path: str, folder: str) -> None:
    expected = sharded(path)
    state = {name: torch.zeros_like(weight) for name, weight in expected.items()}
    own = sum(weight.to_local().nbytes for weight in state.values())
    shares = []

    def timed(fill: Callable[[], object]) -> float:
        for weight in state.values():
            weight.to_local().zero_()
        dist.barrier()
        start = time.perf_counter()
        fill()
        seconds = time.perf_counter() - start
        dist.barrier()
        assert all(torch.equal(state[name].to_local(), expected[name].to_local()) for name in state)
        return seconds

    def ours() -> None:
        before = bytes_read()
        at.load_blocking(rt, f"{folder}/ours", into=state)
        shares.append((bytes_read() - before) / own)

    with at.Runtime("cpu") as rt:
        reader = checkpoint.HuggingFaceStorageReader
        seconds = in_turns(
            {
                "aiotensor": lambda: timed(ours),
                "torch.distributed.checkpoint.load, from its own format": lambda: timed(
                    lambda: checkpoint.load(state, checkpoint_id=f"{folder}/theirs")
                ),
                "torch.distributed.checkpoint.load, from our files": lambda: timed(
                    lambda: checkpoint.load(state, storage_reader=reader(f"{folder}/ours"))
                ),
            }
        )
    report(Path(folder, "load.json"), [seconds, slowest(max(shares[1:]))])
