"""What commit b29694f stored still opens."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import aiotensor as at
from tests.files.arrays import plain

from . import record_b29694f as record

RELEASE = Path(__file__).with_name("b29694f")
CONVERTED, LOADERS, TORCH_LOADERS = (
    json.loads((RELEASE / f"{name}.json").read_text()) for name in ("converted", "loaders", "torch_loaders")
)


@pytest.mark.parametrize("name", ["tree.safetensors", "sharded"])
async def test_a_stored_tree_opens(rt, name):
    tree = await at.load(rt, RELEASE / name)
    assert plain(tree) == plain(record.tree())
    assert tree["model"]["embed.weight"] is tree["model"]["head.weight"]
    assert (await at.describe(RELEASE / name))["model.embed.weight#2"].shape == (2,)
    assert (await at.load_metadata(RELEASE / name))["note"] == "kept"


async def test_a_plain_tree_is_still_written_as_version_1():
    written = await at.dumps(record.tree(), metadata={"note": "kept"})
    assert written == (RELEASE / "tree.safetensors").read_bytes()


@pytest.mark.parametrize("name", CONVERTED)
def test_a_pickled_conversion_gives_the_same_batch(name):
    conversion = pickle.loads((RELEASE / f"{name}.pickle").read_bytes())
    assert record.converted(conversion, record.conversions()[name][1]) == CONVERTED[name]


@pytest.mark.parametrize("name", ["image", "pad", "convert"])
def test_a_pickled_conversion_opens_in_a_process_that_has_imported_nothing(name):
    code = "import pickle, sys; print(repr(pickle.load(sys.stdin.buffer)), end='')"
    stored = (RELEASE / f"{name}.pickle").read_bytes()
    result = subprocess.run([sys.executable, "-c", code], input=stored, capture_output=True)
    assert result.stdout.decode() == repr(record.conversions()[name][0]), result.stderr.decode()


@pytest.mark.parametrize("name", LOADERS)
def test_a_stored_loader_state_gives_the_same_order(name):
    stored = LOADERS[name]
    with at.Runtime("cpu") as rt, record.loaders(rt)[name] as loader:
        loader.load_state_dict(stored["state"])
        assert list(map(record.as_list, loader)) == stored["rest"]
        assert list(map(record.as_list, loader)) == stored["next_epoch"]


@pytest.mark.torch
@pytest.mark.parametrize("name", TORCH_LOADERS)
def test_a_stored_state_of_the_pytorch_loader_gives_the_same_order(name):
    stored, loader = TORCH_LOADERS[name], record.torch_loaders()[name]
    loader.load_state_dict(stored["state"])
    assert list(map(record.as_list, loader)) == stored["rest"]
    if name != "global":  # whose next epoch comes from a generator that the user restores
        assert list(map(record.as_list, loader)) == stored["next_epoch"]
