"""Sharded saves replace a folder's checkpoint as a whole, and loads find the one that a folder means."""

import asyncio
import errno
import io
import json
import os
import resource
import shutil
import subprocess
import time

import numpy as np
import pytest

import aiotensor as at
from aiotensor.files.formats import sharded_index
from aiotensor.stores import leftovers
from aiotensor.stores.local import LocalPath

from .arrays import numbers, plain
from .test_files_load import write_safetensors

INDEX = "model.safetensors.index.json"


def version(step):
    tied = np.full(100, step, "f4")
    return {"step": step, "w": [tied, np.full(100, -step, "f4"), np.full(500, step, "i4"), numbers(1), tied]}


def shards_of(folder):
    return set(json.loads((folder / INDEX).read_text())["weight_map"].values())


async def assert_holds_only(rt, folder, step, *others):
    assert plain(await at.load(rt, folder)) == plain(version(step))
    assert set(os.listdir(folder)) == {INDEX, *shards_of(folder), *others}


async def test_shards_stay_within_the_size_and_the_library_reads_each(rt, tmp_path):
    folder = tmp_path / "new" / "run"
    await at.save(folder, version(1), max_shard_size="1kB", metadata={"note": "mine"}, rt=rt)
    await assert_holds_only(rt, folder, 1)
    load_file = pytest.importorskip("safetensors.numpy").load_file
    held = [sorted(load_file(folder / shard)) for shard in sorted(shards_of(folder))]
    assert held == [["w.0", "w.1"], ["w.2"], ["w.3"]]
    assert await at.load_metadata(folder) == {"total_size": 2804, "note": "mine"}
    for size in (0, -1, "large", 1.5):
        with pytest.raises((TypeError, ValueError), match="save: max_shard_size must be"):
            at.save(folder, version(2), max_shard_size=size)


async def test_a_save_removes_the_last_checkpoint_and_nothing_else(rt, tmp_path):
    for name in ("model.safetensors", "optimizer.safetensors", "config.json"):
        write_safetensors(tmp_path / name, {"old": numbers(1)})
    await at.save(tmp_path, version(1), max_shard_size=1000)
    first = shards_of(tmp_path)
    await at.save(tmp_path, version(2), max_shard_size=1000)
    assert not first & shards_of(tmp_path)
    await assert_holds_only(rt, tmp_path, 2, "optimizer.safetensors", "config.json")


async def test_a_kill_at_any_step_of_a_save_would_leave_a_whole_checkpoint(rt, tmp_path, monkeypatch):
    folder, copies = tmp_path / "run", []
    await at.save(folder, version(1), max_shard_size=1000)

    def copying_first(method):
        def step(self, *arguments):
            if not self.name.endswith(".safetensors") or not arguments:
                copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return method(self, *arguments)

        return step

    for name in ("pending_write", "remove"):
        monkeypatch.setattr(LocalPath, name, copying_first(getattr(LocalPath, name)))
    await at.save(folder, version(2), max_shard_size=1000)
    assert [plain(await at.load(rt, copy)) for copy in copies] == [plain(version(n)) for n in (1, 2, 2, 2)]


async def test_a_name_with_no_ending_is_a_folder_and_missing_folders_are_made(rt, tmp_path):
    for name in ("a/checkpoint", "b/lr-0.01", "c/run.best/"):
        await at.save(f"{tmp_path}/{name}", version(1))
        await assert_holds_only(rt, tmp_path / name, 1)
    await at.save(tmp_path / "d/e/a.npy", numbers(2))
    assert plain(np.load(tmp_path / "d/e/a.npy")) == plain(numbers(2))


async def test_an_index_that_could_not_be_read_is_not_written(rt, tmp_path, monkeypatch):
    await at.save(tmp_path, version(1), max_shard_size=1000)
    monkeypatch.setattr(sharded_index, "MAX_TABLE_BYTES", 5000)
    with pytest.raises(ValueError, match="the index would take"):
        at.save(tmp_path, version(2) | {"log": "x" * 5000}, max_shard_size=1000)
    await assert_holds_only(rt, tmp_path, 1)


@pytest.mark.parametrize("old", ["", "model.safetensors"])
async def test_a_private_checkpoint_stays_private(tmp_path, old):
    await at.save(tmp_path / old, version(1))
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    await at.save(tmp_path, version(2), max_shard_size=1000)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


async def test_a_save_clears_what_dead_saves_left_and_nothing_else(rt, tmp_path, monkeypatch):
    def token(**faked):
        with monkeypatch.context() as patch:
            for name, value in faked.items():
                patch.setattr(name, lambda value=value: value)
            return leftovers.new_token()

    (ended := subprocess.Popen(["true"])).wait()
    elsewhere = {"aiotensor.stores.leftovers._machine": "0" * 8, "os.getpid": ended.pid}
    dead = [token(**{"os.getpid": ended.pid}), token(**elsewhere, **{"time.time": time.time() - 1e5})]
    alive = [token(**{"os.getpid": os.getppid()}), token(**elsewhere)]
    shard, temporary = "model-{}-00001-of-00001.safetensors".format, ".aiotensor-{}.tmp".format
    kept = [*map(shard, alive), *map(temporary, alive), shard(dead[0]).replace("1.", "2."), shard("mine")]
    for name in (*kept, *map(shard, dead), *map(temporary, dead)):
        (tmp_path / name).touch()
    (tmp_path / "best.index.json").write_text(json.dumps({"weight_map": {"w": kept[-2]}}))
    await at.save(tmp_path, version(1))
    await assert_holds_only(rt, tmp_path, 1, *kept, "best.index.json")

    (tmp_path / temporary(dead[0])).touch()
    await at.save(tmp_path / "a.npy", numbers(1))
    await assert_holds_only(rt, tmp_path, 1, *kept, "best.index.json", "a.npy")


async def test_a_save_clears_its_own_shards_whose_index_another_process_replaced(rt, tmp_path):
    await at.save(tmp_path / "ours", version(1))
    await at.save(tmp_path / "theirs", version(2))
    shutil.copytree(tmp_path / "theirs", tmp_path / "ours", dirs_exist_ok=True)
    await at.save(tmp_path / "ours", version(3))
    await assert_holds_only(rt, tmp_path / "ours", 3)


async def test_a_load_that_a_save_overtakes_fails_rather_than_mix(rt, tmp_path):
    await at.save(tmp_path, version(1), max_shard_size=1000)
    with pytest.raises(FileNotFoundError, match="model-.*-00001-of-00003"):
        await at.load(
            rt, tmp_path, progress=lambda *_: at.save(tmp_path, version(2), max_shard_size=1000).wait()
        )


async def test_of_two_saves_to_one_folder_the_later_call_wins(rt, tmp_path):
    gate = rt.event()
    first = at.save(tmp_path, version(1), max_shard_size=1000, rt=rt, after=gate)
    await at.save(f"{tmp_path}/", version(2), max_shard_size=1000)
    gate.set_result()
    await first
    await assert_holds_only(rt, tmp_path, 2)


def test_closing_finishes_a_sharded_save(device, tmp_path):
    with at.Runtime(device) as rt:
        at.save(tmp_path, version(1), max_shard_size=1000, rt=rt)
    with at.Runtime("cpu") as rt:
        asyncio.run(assert_holds_only(rt, tmp_path, 1))


async def test_a_failed_save_leaves_the_old_checkpoint(rt, tmp_path):
    await at.save(tmp_path, version(1), max_shard_size=1000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for tree in (version(2), {"w": numbers(1), "text that fills the index": "x" * 2000}):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
        try:
            with pytest.raises(OSError, match=str(tmp_path)) as caught:
                await at.save(tmp_path, tree, max_shard_size=1000, rt=rt)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        await assert_holds_only(rt, tmp_path, 1)

    gate = rt.event()
    saved = at.save(tmp_path, [numbers(1000), rt.zeros(1, after=gate)], max_shard_size=1000)
    gate.set_exception(KeyError("lost"))
    with pytest.raises(at.DependencyError, match="lost"):
        await saved
    await assert_holds_only(rt, tmp_path, 1)


# What other tools leave

FP16_SHARDS = ["model.fp16-00001-of-00002.safetensors", "model.fp16-00002-of-00002.safetensors"]
DIFFUSERS = "diffusion_pytorch_model"


@pytest.mark.parametrize(
    ("meant", "others"),
    [
        ("model.safetensors.index.fp16.json", FP16_SHARDS),
        ("model.safetensors", ["model.fp16.safetensors"]),
        ("model.safetensors", ["model.safetensors.index.fp16.json", *FP16_SHARDS]),
        ("model.safetensors", ["consolidated.safetensors"]),
        (INDEX, ["model.fp16.safetensors", "model.safetensors.index.fp16.json"]),
        (INDEX, ["consolidated.safetensors.index.json"]),
        (f"{DIFFUSERS}.safetensors", [f"{DIFFUSERS}.fp16.safetensors", f"{DIFFUSERS}.non_ema.safetensors"]),
        (f"{DIFFUSERS}.fp16.safetensors", ["config.json"]),
        ("model.fp16.safetensors", ["optimizer.safetensors"]),
        (None, ["model.fp16.safetensors", "model.bf16.safetensors"]),
        (None, [*FP16_SHARDS, "optimizer.safetensors"]),
    ],
)
async def test_which_file_a_folder_means(rt, tmp_path, meant, others):
    for name in others:
        (tmp_path / name).touch()
    if meant is None:
        with pytest.raises(at.FormatError, match="pass the path of the one to load"):
            await at.load(rt, tmp_path)
        return
    write_safetensors(tmp_path / ("shard" if meant.endswith(".json") else meant), {"a": numbers(2)})
    if meant.endswith(".json"):
        (tmp_path / meant).write_text(json.dumps({"weight_map": {"a": "shard"}}))
    assert plain(await at.load(rt, tmp_path)) == plain({"a": numbers(2)})


async def test_a_single_file_comes_before_an_index_as_in_from_pretrained(rt, tmp_path):
    await at.save(tmp_path, {"a": numbers(2)}, max_shard_size=1000)
    await at.save(tmp_path / "model.safetensors", {"b": numbers(2)})
    assert list(await at.load(rt, tmp_path)) == ["b"]


async def test_a_file_with_no_ending_is_known_by_its_start(rt, tmp_path):
    blob = write_safetensors(tmp_path / "248dfc3911869ec4", {"a": numbers(2)})
    assert plain(await at.load(rt, blob)) == plain({"a": numbers(2)})
    with open(blob, "wb") as file:
        np.save(file, numbers(2))
    assert plain(await at.load(rt, blob)) == plain(numbers(2))


async def test_damage_inside_a_stored_npz_member_is_found_before_into_is_touched(rt, tmp_path):
    np.savez(file := io.BytesIO(), a=np.ones(100_000))
    data = bytearray(file.getvalue())
    data[400_000:400_512] = bytes(512)
    (tmp_path / "a.npz").write_bytes(data)
    into = {"a": np.zeros(100_000)}
    with pytest.raises(at.FormatError, match="a.npz, member 'a.npy' is damaged.*CRC"):
        await at.load(rt, tmp_path / "a.npz", into=into)
    assert not into["a"].any()


async def test_mistakes_get_a_short_message_that_names_the_way(rt, tmp_path):
    np.savez(tmp_path / "a.npz", x=numbers(2), labels=np.array(["cat"]))
    with pytest.raises(at.FormatError, match=r"'labels.npy'.*names=.*\['x'\]"):
        await at.load(rt, tmp_path / "a.npz")
    for body in (bytes(1 << 20), b"x" * (1 << 20), await at.dumps(numbers(1)), bytearray(9), io.BytesIO()):
        with pytest.raises((TypeError, ValueError), match="at.loads reads bytes") as caught:
            await at.load(rt, body)
        assert len(str(caught.value)) < 250
