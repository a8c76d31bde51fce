"""What commit 2679d2f stored still opens."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import aiotensor as at

from . import record_2679d2f as record

RELEASE = Path(__file__).with_name("2679d2f")
LOADERS = json.loads((RELEASE / "loaders.json").read_text())


def unpickled(name):
    return pickle.loads((RELEASE / f"{name}.pickle").read_bytes())


def assert_same(array, expected):
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    assert array.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", LOADERS)
def test_a_stored_loader_state_gives_the_same_order(name):
    stored = LOADERS[name]
    with at.Runtime("cpu") as rt, record.open_loader(rt, **stored["options"]) as loader:
        loader.load_state_dict(stored["state"])
        assert record.order_of(loader) == stored["rest"]
        assert record.order_of(loader) == stored["next_epoch"]


async def test_stored_files_load(rt):
    expected = record.arrays()
    tensors = await at.load(rt, RELEASE / "flat.safetensors")
    assert set(tensors) == set(expected)
    for name, tensor in tensors.items():
        assert_same(await tensor.numpy(), expected[name])
    assert await at.load_metadata(RELEASE / "flat.safetensors") == {"step": "12"}
    for name in ("float32", "scalar", "empty"):
        assert_same(await (await at.load(rt, RELEASE / f"{name}.npy")).numpy(), expected[name])


@pytest.mark.parametrize("protocol", record.PROTOCOLS)
def test_pickled_tensors_open(protocol):
    arrays = unpickled(f"tensors_{protocol}")
    assert list(arrays) == list(record.arrays())
    for name, expected in record.arrays().items():
        assert_same(arrays[name], expected)


def test_a_pickled_convert_converts():
    samples = np.arange(12, dtype=np.uint8).reshape(2, 3, 2)
    with at.Runtime("cpu") as rt:
        [batch] = at.DataLoader(rt, samples, 2, convert=unpickled("convert"))
        assert_same(batch.numpy().wait(), ((samples * 0.5 - [[1], [2], [3]]) / 2).astype(np.float16))


@pytest.mark.parametrize("name", record.values())
def test_a_pickled_value_opens_in_a_process_that_has_imported_nothing(name):
    code = "import pickle, sys; print(repr(pickle.load(sys.stdin.buffer)), end='')"
    stored = (RELEASE / f"{name}.pickle").read_bytes()
    result = subprocess.run([sys.executable, "-c", code], input=stored, capture_output=True)
    assert result.stdout.decode() == repr(record.values()[name]), result.stderr.decode()
