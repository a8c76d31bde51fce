"""Writes the folder version_2: a tree with a Counter, and a checkpoint that two ranks saved.

    python -m tests.compatibility.record_version_2 tests/compatibility/version_2

The tests import what the files must hold from here. Never run it over a folder that is committed.
"""

import collections
import sys

import numpy as np

import aiotensor as at

WEIGHT = np.arange(15, dtype="<f4").reshape(5, 3)


def tree():
    return {"in": WEIGHT, "out": WEIGHT, "milestones": collections.Counter([30, 80, 80])}


def own(rank):
    return {"rng": np.full(2, rank, "u1"), "stream": {"at": 10 + rank, "of": 50}}


def save_as_a_rank(folder):
    import torch
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    model = {f"cut{axis}": distribute_tensor(torch.tensor(WEIGHT), mesh, [Shard(axis)]) for axis in (0, 1)}
    at.save(folder, {"model": model | {"tied": model["cut0"]}, **own(mesh.get_rank())}).wait()


if __name__ == "__main__":
    from tests.compatibility.record_version_2 import save_as_a_rank
    from tests.files.ranks import launch

    at.save(f"{sys.argv[1]}/tree.safetensors", tree()).wait()
    launch((save_as_a_rank, 2, f"{sys.argv[1]}/ranks"))
