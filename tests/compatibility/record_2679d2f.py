"""Writes the folder 2679d2f: the formats that were new in that commit, as its build stored them.

    python -m tests.compatibility.record_2679d2f tests/compatibility/2679d2f

The tests import what the files must hold from here. Never run it over a folder that is committed.
"""

import json
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import aiotensor as at

LOADERS = {
    "in_order": {"samples": 23, "batch_size": 4},
    "shuffled": {"samples": 1000, "batch_size": 64, "shuffle": True, "seed": 7},
    "few_samples": {"samples": 5, "batch_size": 1, "shuffle": True},
    "large_seed": {"samples": 97, "batch_size": 10, "shuffle": True, "seed": 2**64 - 1, "drop_last": True},
    "sampler": {"samples": 12, "batch_size": 2, "sampler": [11, 3, 3, 7, 0, 5, 9, 1, 2]},
    **{
        f"ranks_{uneven}": {
            "samples": 50, "batch_size": 4, "shuffle": True, "rank": 2, "world_size": 3, "uneven": uneven,
        }
        for uneven in ("repeat", "drop", "keep")
    },
}  # fmt: skip
PROTOCOLS = (2, 4, 5)


def arrays():
    """What the stored tensors hold."""
    counting = np.arange(24).reshape(2, 3, 4)
    dtypes = ("bool", "int8", "uint16", "int64", "float16", "float32", "complex64", ml_dtypes.bfloat16)
    return {np.dtype(dtype).name: counting.astype(dtype) for dtype in dtypes} | {
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), np.float32),
    }


def values():
    """What the other stored pickles hold."""
    pool = at.PoolStats(1, 2, 3, 4, 5)
    return {
        "convert": at.Convert("float16", scale=0.5, mean=[1, 2, 3], std=2, axis=0),
        "status": at.SyncStatus.NEED_SYNC_DEVICE_TO_HOST,
        "device": at.Device("cpu", "host memory"),
        "stats": at.Stats(pool, pool, 6, 7, 8),
        "pipeline_stats": at.PipelineStats((at.StageStats("source", items=3),), 1.5, 0.25),
        "error": at.FormatError("damaged"),
    }


def open_loader(rt, samples, **options):
    return at.DataLoader(rt, np.arange(samples), **options)


def order_of(loader):
    return [batch.numpy().wait().tolist() for batch in loader]


def record_loader(rt, options):
    loader = open_loader(rt, **options)
    loader.set_epoch(3)
    batches = iter(loader)
    next(batches), next(batches)
    state = loader.state_dict()
    return {"options": options, "state": state, "rest": order_of(batches), "next_epoch": order_of(loader)}


def write_table(path, table):
    rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    path.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def main(folder):
    folder.mkdir()
    with at.Runtime("cpu") as rt:
        write_table(folder / "loaders.json", {name: record_loader(rt, o) for name, o in LOADERS.items()})
        tensors = {name: rt.tensor(array).wait() for name, array in arrays().items()}
        at.save(folder / "flat.safetensors", tensors, metadata={"step": "12"}).wait()
        for name in ("float32", "scalar", "empty"):
            at.save(folder / f"{name}.npy", tensors[name]).wait()
        for protocol in PROTOCOLS:
            (folder / f"tensors_{protocol}.pickle").write_bytes(pickle.dumps(tensors, protocol))
    for name, value in values().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
