"""A load can find the saves that may yet change what it reads."""

import numpy as np

import aiotensor as at
from aiotensor.stores.local import LocalPath
from aiotensor.stores.save_order import OrderedLoad


async def test_saves_are_found_by_any_name_that_leads_to_their_files(rt, tmp_path):
    (tmp_path / "single").mkdir()
    (tmp_path / "latest").symlink_to("sharded")
    gate, tree = rt.event(), {"w": np.ones(2)}
    single = at.save(tmp_path / "single/model.safetensors", tree, rt=rt, after=gate)
    sharded = at.save(tmp_path / "sharded", tree, rt=rt, after=gate, max_shard_size=100)

    def found(name):
        return len(OrderedLoad(LocalPath(f"{tmp_path}/{name}")).earlier_saves)

    assert found("single/model.safetensors") == found("sharded/../single/") == 1
    assert found("latest") == found("latest/model.safetensors.index.json") == 1
    assert found("single/other.safetensors") == found("other") == 0
    gate.set_result()
    await single
    await sharded
    assert found("single") == found("sharded") == 0
