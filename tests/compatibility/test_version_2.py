"""Trees of version 2, and the checkpoints of several ranks, still open."""

from pathlib import Path

import pytest

import aiotensor as at
from aiotensor.files import loading
from tests.files.arrays import plain

from . import record_version_2 as record

STORED = Path(__file__).with_name("version_2")


async def test_a_tree_with_a_counter_opens(rt):
    assert plain(await at.load(rt, STORED / "tree.safetensors")) == plain(record.tree())
    assert await at.load_metadata(STORED / "tree.safetensors") == {}


@pytest.mark.parametrize("rank", [0, 1])
async def test_each_rank_gets_the_whole_model_and_its_own_values(rt, monkeypatch, rank):
    model = dict.fromkeys(["cut0", "cut1", "tied"], record.WEIGHT)
    assert plain(await at.load(rt, STORED / "ranks", names=["model"])) == plain({"model": model})
    monkeypatch.setattr(loading, "rank_and_world_size", lambda: (rank, 2))
    assert plain(await at.load(rt, STORED / "ranks")) == plain({"model": model, **record.own(rank)})
