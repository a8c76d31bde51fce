"""aiotensor.torch.DataLoader beside PyTorch's, on the same datasets, each at its best `num_workers`.

Workers are persistent on both sides, so that starting them does not count.
"""

import time
from typing import Any

import torch
from torch.utils import data

from aiotensor.system_limits import usable_cores
from aiotensor.torch import DataLoader
from harness import OURS, Row, Trial, main, race, set_aside

CORES = min(usable_cores(), 8)


class Images(data.Dataset[Any]):
    """Samples of 600 KB, as a decoder would leave them, and a label."""

    def __init__(self) -> None:
        self.images = torch.rand(64, 3, 224, 224)

    def __len__(self) -> int:
        return 1024

    def __getitem__(self, index: int) -> Any:
        return self.images[index % 64].clone(), index


class Parsed(data.Dataset[Any]):
    """Pure Python for each sample, which holds the GIL throughout."""

    def __len__(self) -> int:
        return 2048

    def __getitem__(self, index: int) -> Any:
        return torch.tensor([sum(ord(c) for c in f"{index} {word}" * 8) for word in range(64)]), index


def epoch(loader: data.DataLoader[Any], samples: int) -> Trial:
    def trial() -> float:
        start = time.perf_counter()
        labels = [batch[1] for batch in loader]
        seconds = time.perf_counter() - start
        assert torch.equal(torch.cat(labels).sort().values, torch.arange(samples))
        return seconds

    return trial


async def compare(work: str, dataset: Any, batch_size: int, target: float, rounds: int) -> Row:
    trials = {}
    for name, kind in ((OURS, DataLoader), ("PyTorch", data.DataLoader)):
        for workers in sorted({0, CORES // 2, CORES}):
            loader = kind(dataset, batch_size, True, num_workers=workers, persistent_workers=workers > 0)
            trials[f"{name}, num_workers={workers}"] = epoch(loader, len(dataset))
    timings = await race(trials, rounds)
    ours = set_aside(timings, *(name for name in trials if name.startswith(OURS)))
    best = min(ours, key=lambda name: ours[name].median)
    note = f"{len(dataset) / ours[best].median:,.0f} samples/s by {best}"
    return Row(f"{work}, batches of {batch_size}", {OURS: ours.pop(best), **timings}, target, ours, note)


async def measure() -> list[Row]:
    rows = data.TensorDataset(torch.rand(50_000, 32), torch.arange(50_000))
    return [
        await compare("TensorDataset, 50,000 shuffled rows of 128 bytes", rows, 256, 20, 5),
        await compare("1,024 samples of 600 KB", Images(), 32, 2, 5),
        await compare("2,048 samples that hold the GIL", Parsed(), 32, 1, 5),
    ]


if __name__ == "__main__":
    main(measure)
