"""Writes the folder b29694f: the formats that were new in that commit, as its build stored them.

    python -m tests.compatibility.record_b29694f tests/compatibility/b29694f

The tests import what the files must hold from here. Never run it over a folder that is committed.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import aiotensor as at

from .record_2679d2f import write_table


def tree():
    tied = np.arange(6, dtype="<f4").reshape(2, 3)
    return {
        "model": {"embed.weight": tied, "head.weight": tied, "embed": {"weight": np.array([1, -2], "<i2")}},
        "optimizer": {"state": {0: {"step": np.array(3.0)}, "0": None}, "groups": [{"betas": (0.9, 0.999)}]},
        "numbers": [float("inf"), float("-inf"), float("nan"), -0.0, 1.0, 1, True, 2**100, -(2**64)],
        2**70: ["größe", {}, (), np.zeros((0, 2), "?")],
    }


def conversions():
    """Each with samples to convert."""
    pixels = list((np.arange(2 * 12 * 10 * 3) ** 2 % 251).astype(np.uint8).reshape(2, 12, 10, 3))
    return {
        "image": (at.Image((4, 6), resize=8, layout="HWC", mean=(0.5, 0.4, 0.3), std=0.25), pixels),
        "image_random": (at.Image(4, crop="random_resized", flip=True, dtype="uint8"), pixels),
        "pad": (at.Pad(-1, side="left", multiple=4, mask="mask", dtype="int32"), [[1, 2], [3, 4, 5, 6, 7]]),
        "pad_length": (at.Pad(9, length=3), [[1], [2, 3, 4, 5]]),
        "convert": (at.Convert("float16", scale=0.5, mean=[1, 2, 3], std=2, axis=2), pixels),
    }


def converted(conversion, samples):
    with at.Runtime("cpu") as rt:
        dataset = [{"x": sample} for sample in samples]
        [batch] = at.DataLoader(rt, dataset, 2, seed=5, convert={"x": conversion}, framework="numpy")
        return {name: values.tolist() for name, values in batch.items()}


class Drawn:
    """A sampler with a generator of its own."""

    def __init__(self):
        self.generator = np.random.default_rng(3)

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(self.generator.permutation(12).tolist())


class Counting:
    def __iter__(self):
        return iter(range(14))


def loaders(rt):
    rows = np.arange(12)
    return {
        "weights": at.DataLoader(rt, rows, 3, weights=rows + 1, seed=2),
        "always": at.DataLoader(rt, rows, 3, shuffle=True, reshuffle="always"),
        "generator": at.DataLoader(rt, rows, 3, sampler=Drawn()),
        "stream": at.DataLoader(rt, Counting(), 2, rank=1, world_size=2),
    }


def torch_loaders():
    import torch
    from torch.utils.data import DistributedSampler, TensorDataset

    from aiotensor.torch import DataLoader
    from tests.compatibility.streams import Shuffled

    def generator():
        return torch.Generator().manual_seed(4)

    rows = list(range(20))
    return {
        "in_order": DataLoader(rows, 3),
        "generator": DataLoader(rows, 3, shuffle=True, generator=generator()),
        "global": DataLoader(rows, 3, shuffle=True),
        "tensors": DataLoader(TensorDataset(torch.arange(20)), 3, True, num_workers=1, generator=generator()),
        "ranks": DataLoader(rows, 3, sampler=DistributedSampler(rows, 2, 1, seed=9)),
        "stream": DataLoader(Shuffled(), 3, num_workers=2, generator=generator()),
    }


def as_list(batch):
    batch = batch[0] if isinstance(batch, list) else batch
    return (batch.numpy().wait() if isinstance(batch, at.Tensor) else batch).tolist()


def record_loader(loader):
    """The state two batches into the second epoch, and the batches that follow it."""
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    state = loader.state_dict()
    return {"state": state, "rest": list(map(as_list, batches)), "next_epoch": list(map(as_list, loader))}


def main(folder):
    folder.mkdir()
    at.save(folder / "tree.safetensors", tree(), metadata={"note": "kept"}).wait()
    at.save(folder / "sharded", tree(), metadata={"note": "kept"}, max_shard_size=24).wait()
    for name, (conversion, _) in conversions().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(conversion))
    write_table(folder / "converted.json", {name: converted(*case) for name, case in conversions().items()})
    with at.Runtime("cpu") as rt:
        write_table(folder / "loaders.json", {name: record_loader(it) for name, it in loaders(rt).items()})
    write_table(folder / "torch_loaders.json", {n: record_loader(it) for n, it in torch_loaders().items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
