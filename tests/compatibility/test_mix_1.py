"""The stored states of a Mix, in version 1, and of a Packed still lead to the same rows."""

import json
from pathlib import Path

import pytest

import aiotensor as at

from . import record_mix_1 as record

LOADERS = json.loads((Path(__file__).with_name("mix_1") / "loaders.json").read_text())


@pytest.mark.parametrize("name", record.NAMES)
def test_a_stored_state_gives_the_same_order(name):
    stored = LOADERS[name]
    with at.Runtime("cpu") as rt, record.loader(rt, name) as loader:
        loader.load_state_dict(stored["state"])
        assert record.take(loader) == stored["rest"]
        assert record.take(loader) == stored["next_epoch"]
