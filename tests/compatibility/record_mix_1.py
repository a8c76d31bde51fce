"""Writes the folder mix_1: states of a Mix, in version 1, and of a Packed, with the rows that follow them.

    python -m tests.compatibility.record_mix_1 tests/compatibility/mix_1

The tests import the loaders from here. Never run it over a folder that is committed.
"""

import itertools
import sys
from pathlib import Path

import numpy as np

import aiotensor as at

from .record_2679d2f import write_table

NAMES = ("sizes", "in_order", "reweighted", "packed")


def loader(rt, name, is_resumed=True):
    sources = [{"input_ids": 10_000 * n + np.arange(size)} for n, size in enumerate([5, 300, 5000])]
    source = {
        "sizes": lambda: at.Mix(sources, length=40),
        "in_order": lambda: at.Mix(sources, [1 / 3, 0.25, 0.1], length=40),
        "reweighted": lambda: at.Mix(sources, [5, 3, 2] if is_resumed else [1, 0, 1], length=40),
        "packed": lambda: at.Packed([[n] * (n * n % 7) for n in range(90)], 4),
    }[name]()
    options = {"shuffle": name != "in_order", "seed": 3, "rank": 1, "world_size": 2}
    return at.DataLoader(rt, source, 4, framework="numpy", **options)


def take(batches, count=None):
    return [batch["input_ids"].tolist() for batch in itertools.islice(batches, count)]


def record(rt, name):
    with loader(rt, name, is_resumed=False) as first, loader(rt, name) as second:
        first.set_epoch(2)
        take(first, 2)
        second.load_state_dict(first.state_dict())
        take(batches := iter(second), 2)
        return {"state": second.state_dict(), "rest": take(batches), "next_epoch": take(second)}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    with at.Runtime("cpu") as rt:
        write_table(folder / "loaders.json", {name: record(rt, name) for name in NAMES})
