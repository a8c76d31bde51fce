"""A tree is saved as it is at the call, as plain safetensors, and comes back the same."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import aiotensor as at
from aiotensor import private_runtimes

from .arrays import Foreign, numbers, plain
from .test_files_damaged import NPY, archive, field, npy, safetensors


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.safetensors"


def stored_names(path):
    with pytest.importorskip("safetensors").safe_open(path, "np") as file:
        return set(file.keys())


TREES = {
    "nested": {"a": {0: numbers(2, 3), "0": [numbers(4, dtype="i8"), (None, True, 2**130, "é")]}, "lr": 1e-3},
    "not finite": [float("inf"), float("nan"), -0.0, numbers()],
    "one array": numbers(3),
    "no array": {"step": 7, "empty": [{}, ()]},
    "nothing": {},
    "odd names": {"__metadata__": numbers(1), "\ud800": numbers(2), "": numbers(3)},
    "empty arrays": [np.zeros((0, 3)), np.zeros((0, 3))],
    "odd layouts": [numbers(5, 6).T, numbers(9)[::-2], np.broadcast_to(numbers(3), (2, 3))],
}


@pytest.mark.parametrize("name", TREES)
async def test_a_tree_comes_back_equal_from_a_file_and_from_bytes(rt, path, name):
    tree = TREES[name]
    await at.save(path, tree, rt=rt, metadata={"note": "mine"})
    assert plain(await at.load(rt, path)) == plain(tree)
    assert await at.load_metadata(path) == {"note": "mine"}
    assert stored_names(path) == set(await at.describe(path))
    data = await at.dumps(tree, metadata={"note": "mine"})
    assert type(data) is bytes and data == path.read_bytes()
    assert plain(await at.loads(rt, data, framework="numpy")) == plain(tree)


async def test_names_that_collide_once_dotted_stay_distinct(rt, path):
    tree = {"a.0": numbers(1), "a": {0: numbers(2), "0": numbers(3)}, "a.0#2": numbers(4)}
    await at.save(path, tree)
    shapes = {name: info.shape for name, info in (await at.describe(path)).items()}
    assert shapes == {"a.0": (1,), "a.0#3": (2,), "a.0#4": (3,), "a.0#2": (4,)}
    into = {"a": {"0": np.zeros(3, "f4"), 0: np.zeros(2, "f4")}}
    assert plain(await at.load(rt, path, into=into)) == plain(tree)


async def test_tied_arrays_are_stored_once_and_come_back_as_one(rt, path):
    weight, tensor = numbers(4, 4), rt.tensor([1, 2])
    tree = {"in": weight, "out": weight[:], "other": weight.T, "t": [tensor, tensor.reshape(2)]}
    await at.save(path, tree)
    assert stored_names(path) == {"in", "other", "t.0"}
    assert (await at.describe(path))["out"] == ((4, 4), np.float32)
    loaded = await at.load(rt, path)
    assert plain(loaded) == plain(tree)
    assert loaded["in"] is loaded["out"] and loaded["t"][0] is loaded["t"][1]
    assert plain(await at.load(rt, path, names=["t.1", "out"])) == plain({"t.1": tensor, "out": weight})


async def test_a_flat_dict_has_no_structure_and_tensors_tie_as_arrays_do(rt):
    assert b"__metadata__" not in await at.dumps({"a": rt.tensor(numbers(3)), "b": numbers(3)})
    tensor, array = rt.tensor(numbers(3)), numbers(3)
    assert await at.dumps({"a": tensor, "b": tensor}) == await at.dumps({"a": array, "b": array})


async def test_any_array_saves_as_npy(tmp_path):
    array = numbers(3, 4, dtype=">i4").T
    await at.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), array)


@pytest.mark.parametrize("leaf", [object(), b"x", 1j, np.array(["x"]), np.ma.zeros(2), np.zeros(2, "c16")])
async def test_another_kind_of_leaf_is_named_and_nothing_is_written(rt, path, leaf):
    with pytest.raises(TypeError, match=r"save: .*(tree\['a'\]\[1\]|'a.1')"):
        at.save(path, {"a": [numbers(9), leaf]}, rt=rt)
    await rt.synchronize()
    assert (os.listdir(path.parent), rt.stats().host.peak) == ([], 0)


# The copy


@pytest.mark.parametrize("room", ["plenty", "too little ever", "none now"])
async def test_other_libraries_arrays_are_copied_at_the_call_without_waiting_for_memory(limited, path, room):
    rt = limited(1000 if room == "too little ever" else 8 << 20, memory_timeout=None)
    held = await rt.zeros(8 << 20 if room == "none now" else 1, "uint8")
    state = {f"w{index}": np.zeros(100_000, "f4") for index in range(10)}
    gate = rt.event()
    saved = at.save(path, {name: Foreign(array) for name, array in state.items()}, rt=rt, after=gate)
    for array in reversed(state.values()):
        array += 1
    assert (rt.stats().host.in_use > held.nbytes) == (room == "plenty")
    assert not path.exists()
    gate.set_result()
    await saved
    loaded = await at.load(rt, path, into=state)
    assert not any(array.any() for array in loaded.values())


async def test_a_tensor_that_is_not_ready_holds_up_only_the_writing(rt, path):
    gate, array = rt.event(), np.zeros(3)
    tensor = rt.full(3, 5, on_device=True, after=gate)
    saved = at.save(path, [tensor, array])
    array += 1
    tensor.fill(6)
    gate.set_result()
    await saved
    assert plain(await at.load(rt, path)) == plain([np.full(3, 5, "f4"), np.zeros(3)])


async def test_a_snapshot_is_the_same_tree_of_tensors(limited):
    rt = limited(5000, memory_timeout=None)
    small, large, tensor = numbers(10), numbers(100, 100).T, rt.tensor([1, 2], on_device=True)
    tree = {"tied": (small, small), 1: large, "tensor": tensor, "step": 3}
    expected = plain(tree)
    taken = rt.snapshot(tree)
    tensor.fill(0)
    snapshot = await taken
    small[:], large[:] = 0, 0
    assert plain(snapshot) == expected
    assert snapshot["tied"][0] is snapshot["tied"][1] and type(snapshot[1]) is at.Tensor
    with pytest.raises(TypeError, match=r"snapshot: tree\[0\] is a set"):
        rt.snapshot([set()])


async def test_arrays_on_several_cards_need_no_runtime(stand_in, path, monkeypatch):
    monkeypatch.setattr(private_runtimes, "_runtimes", opened := {})
    with at.Runtime("cuda:0") as one, at.Runtime("cuda:1") as other:
        first, second = await one.full(999, 1, on_device=True), await other.full(999, 2, on_device=True)
        try:
            tree = [Foreign(first), Foreign(second), Foreign(first)]
            data, saved = await at.dumps(tree), at.save(path, tree)
            await second.fill(9)
            await saved
        finally:
            for runtime in opened.values():
                runtime.close()
        assert stored_names(path) == {"0", "1"} and path.read_bytes() == data
        assert plain(await at.load(one, path)) == plain([np.full(999, n, "f4") for n in (1, 2, 1)])


def test_the_private_runtime_serves_a_forked_child_and_finishes_saves_at_exit(tmp_path):
    program = """
import os, numpy as np, aiotensor as at
at.save("first.npy", np.ones(3)).wait()
if os.fork():
    assert os.wait()[1] == 0
    at.save("parent.npy", np.ones(1 << 20))
    at.save("folder", [np.ones(1 << 20)], max_shard_size=1)
else:
    at.save("child.npy", np.ones(1 << 20))
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], cwd=tmp_path, check=True, timeout=60)
    assert sorted(os.listdir(tmp_path)) == ["child.npy", "first.npy", "folder", "parent.npy"]
    assert np.load(tmp_path / "parent.npy").all() and np.load(tmp_path / "child.npy").all()
    assert asyncio.run(at.describe(tmp_path / "folder"))["0"].shape == (1 << 20,)


# Bytes


async def test_dumps_gives_bytes_that_later_writes_do_not_reach(rt):
    tensor = rt.full(60_000, 1, "uint8", on_device=True)
    data = await at.dumps(tensor)
    await tensor.fill(2)
    assert data.endswith(b"\1" * 60_000)


async def test_loads_reads_any_buffer_and_keeps_none(rt):
    expected = np.arange(24, dtype="f4").reshape(4, 6)
    for data in (NPY, memoryview(b"x" + NPY)[1:], np.frombuffer(NPY, "u4")):
        assert plain(await at.loads(rt, data, on_device=True)) == plain(expected)
    body = bytearray(npy(shape=(6, 4), fortran_order=True, data=expected.tobytes()))
    tensor = await at.loads(rt, body)
    body.clear()
    assert plain(tensor) == plain(expected.T)
    with pytest.raises(TypeError, match="at.load takes a path"):
        await at.loads(rt, "a.npy")


def with_tree(**changes):
    tree = {"version": 1, "tree": [{"array": 0}], "names": ["a"], "ties": {}} | changes
    return safetensors({"__metadata__": {"aiotensor.tree": json.dumps(tree)}, "a": field()}, 4)


LIES = {
    "truncated": safetensors({"a": field(0, 1 << 42, [1 << 40])}, 4),
    "overlaps": safetensors({name: field() for name in "abc"}, 4),
    "only 0 follow": npy(shape=(1 << 30,)),
    "pickled": npy(descr="|O"),
    "it is empty": b"",
    "zip archive": archive(("a.npy", NPY)),
    "not a safetensors file": b'{"weight_map": {"a": "model.safetensors"}}',
    "refers to array 1": with_tree(tree={"array": 1}),
    "tensor 'b'": with_tree(names=["a", "b"]),
    "tensor 'a'": with_tree(names=[], tree=None),
    "tensor 'c'": with_tree(names=["a", "b"], ties={"b": "c"}),
    "of its own": with_tree(ties={"a": "a"}),
    "needs a version": with_tree(names=[["a"]]),
    "over the limit of 1000000": safetensors({"a": [[]] * 600_000}, 0),
    "later release": with_tree(version=3),
    "levels deep": with_tree(tree=json.loads("[" * 200 + "]" * 200)),
}


@pytest.mark.parametrize("cause", LIES)
async def test_a_header_that_lies_is_refused_before_any_allocation(rt, cause):
    with pytest.raises(at.FormatError, match=f"^the data.*{cause}"):
        await at.loads(rt, LIES[cause])
    assert rt.stats().host.peak == 0


async def test_names_loads_the_tensors_of_a_tree_that_cannot_be_read(rt):
    assert plain(await at.loads(rt, LIES["later release"], names=["a"])) == plain({"a": np.zeros(1, "f4")})


# Plain code


def test_load_blocking_works_with_or_without_a_running_loop(rt, path):
    at.save(path, TREES["nested"]).wait()

    async def notebook_cell(path):
        return at.load_blocking(rt, path)

    assert plain(at.load_blocking(rt, path)) == plain(TREES["nested"])
    assert plain(asyncio.run(notebook_cell(path))) == plain(TREES["nested"])
    with pytest.raises(FileNotFoundError):
        asyncio.run(notebook_cell(path.with_stem("gone")))


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_ctrl_c_cancels_load_blocking(limited, path, in_a_loop):
    rt = limited(6000, memory_timeout=None)
    at.save(path, numbers(1000)).wait()
    held = rt.zeros(1000).wait()

    def interrupt():
        while not rt.stats().host.waiting:
            os.sched_yield()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    async def notebook_cell():
        at.load_blocking(rt, path)

    thread, loop = threading.Thread(target=interrupt), asyncio.new_event_loop()
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(notebook_cell()) if in_a_loop else at.load_blocking(rt, path)
    thread.join()
    loop.close()
    rt.synchronize().wait()
    assert (rt.stats().host.waiting, rt.stats().host.in_use) == (0, held.nbytes)
