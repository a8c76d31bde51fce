"""at.save writes what NumPy and the safetensors library read, and never harms the old file."""

import asyncio
import errno
import os
import resource
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import aiotensor as at

both_sides = pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])


@pytest.fixture
def old(tmp_path):
    np.save(tmp_path / "a.npy", [1, 2, 3])
    return tmp_path / "a.npy"


def assert_only_file_holds(path, values):
    assert os.listdir(path.parent) == [path.name]
    assert np.load(path).tolist() == values


@both_sides
async def test_numpy_reads_back_npy(rt, tmp_path, on_device):
    arrays = [np.arange(6).reshape(2, 3).astype(dtype) for dtype in ("?", "u1", "i8", "f2", "c16")]
    for array in (*arrays, np.array(2.5), np.zeros((0, 3)), np.arange(1_300_001)):
        await at.save(tmp_path / "A.NPY", rt.tensor(array, on_device=on_device))
        np.testing.assert_array_equal(np.load(tmp_path / "A.NPY"), array, strict=True)


@both_sides
async def test_the_safetensors_library_reads_back_safetensors(rt, tmp_path, on_device):
    safetensors = pytest.importorskip("safetensors")
    arrays = {
        dtype: np.arange(15).reshape(3, 5).astype(dtype) for dtype in ("?", "i2", "f8", "u1", "f4", "c8")
    }
    arrays |= {"skalär": np.array(1.5), "empty": np.zeros((2, 0))}
    tensors = {name: rt.tensor(array, on_device=on_device) for name, array in arrays.items()}
    tensors["tied"], arrays["tied"] = tensors["f4"][1:], arrays["f4"][1:]
    await at.save(tmp_path / "a.safetensors", tensors, metadata={"step": "7"})
    with safetensors.safe_open(tmp_path / "a.safetensors", "np") as file:
        assert (file.metadata(), sorted(file.keys())) == ({"step": "7"}, sorted(arrays))
        for name, array in arrays.items():
            np.testing.assert_array_equal(file.get_tensor(name), array, strict=True)
    assert list(await at.load(rt, tmp_path / "a.safetensors")) == list(arrays)


async def test_narrow_floats_keep_their_type(rt, tmp_path):
    safetensors = pytest.importorskip("safetensors")
    codes = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
    arrays = {code: np.arange(5).astype(getattr(ml_dtypes, name)) for code, name in codes.items()}
    await at.save(tmp_path / "a.safetensors", {code: rt.tensor(array) for code, array in arrays.items()})
    assert dict(safetensors.deserialize((tmp_path / "a.safetensors").read_bytes())) == {
        code: {"dtype": code, "shape": [5], "data": array.tobytes()} for code, array in arrays.items()
    }


async def test_each_range_is_saved_from_its_current_side_with_no_second_copy(rt, tmp_path):
    tensor = rt.full(1000, 1, "int32")
    await tensor.to_device()
    tensor[100:200].fill(2)
    await tensor
    before, status = rt.stats(), tensor.sync_status
    await at.save(tmp_path / "a.npy", tensor)
    assert np.load(tmp_path / "a.npy").tolist() == [1] * 100 + [2] * 100 + [1] * 800
    assert (rt.stats().host.peak, tensor.sync_status) == (before.host.peak, status)


@both_sides
async def test_the_values_are_those_at_the_call(rt, old, on_device):
    gate = rt.event()
    tensor = rt.full(2, 5, on_device=on_device, after=gate)
    saved = at.save(old, tensor)
    tensor.fill(6)
    tensor.free()
    assert_only_file_holds(old, [1, 2, 3])
    gate.set_result()
    await saved
    assert_only_file_holds(old, [5, 5])


@pytest.mark.parametrize("spelling", ["as it is", "through a link", "through its parent"])
async def test_of_two_saves_to_one_path_the_later_call_wins(rt, old, spelling, tmp_path_factory):
    gate, link = rt.event(), tmp_path_factory.mktemp("elsewhere") / "latest"
    link.symlink_to(old.parent)
    folders = {"through a link": link, "through its parent": old.parent / ".." / old.parent.name}
    first = at.save(folders.get(spelling, old.parent) / old.name, rt.tensor([1]), after=gate)
    await at.save(old, rt.tensor([2]))
    gate.set_result()
    await first
    assert_only_file_holds(old, [2])


async def test_cancelling_ends_the_wait_and_not_the_save(rt, old):
    gate = rt.event()
    saved = at.save(old, rt.tensor([9]), after=gate)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(saved, 0)
    gate.set_result()
    await rt.synchronize()
    assert_only_file_holds(old, [9])


def test_closing_finishes_a_save_that_nobody_awaited(device, old, monkeypatch):
    with at.Runtime(device) as rt:
        monkeypatch.chdir(old.parent)
        at.save("a.npy", rt.tensor([4]).wait())
        monkeypatch.undo()
    assert_only_file_holds(old, [4])


async def test_a_failed_tensor_leaves_the_old_file(rt, old):
    gate = rt.event()
    saved = at.save(old, rt.zeros(4, after=gate))
    gate.set_exception(KeyError("lost"))
    with pytest.raises(at.DependencyError, match="lost"):
        await saved
    assert_only_file_holds(old, [1, 2, 3])


@both_sides
async def test_running_out_of_room_leaves_the_old_file(rt, old, on_device):
    tensor = await rt.zeros(1 << 20, on_device=on_device)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, limits[1]))
    try:
        with pytest.raises(OSError, match="a.npy") as caught:
            await at.save(old, tensor)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert_only_file_holds(old, [1, 2, 3])
    assert not (await tensor.numpy()).any()


def test_a_kill_in_the_middle_leaves_a_whole_file(old):
    program = """
import os, signal, sys, aiotensor as at
ones = at.Runtime("cpu").full(1 << 23, 1)
while True:
    saved = at.save(sys.argv[1], ones)
    while not saved.done():
        if len(os.listdir(os.path.dirname(sys.argv[1]))) > 1:
            os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", program, old], timeout=60).returncode == -signal.SIGKILL
    values = np.load(old)
    assert np.array_equal(values, [1, 2, 3]) or np.array_equal(values, np.ones(1 << 23))


async def test_system_errors_name_the_path(rt, tmp_path):
    with pytest.raises(NotADirectoryError, match="null/runs"):
        at.save("/dev/null/runs/a.npy", rt.zeros(1))
    (tmp_path / "folder.npy").mkdir()
    with pytest.raises(IsADirectoryError, match="folder.npy"):
        await at.save(tmp_path / "folder.npy", rt.zeros(1))
    assert os.listdir(tmp_path) == ["folder.npy"]


@pytest.mark.parametrize("mode", [0o600, 0o666])
async def test_the_new_file_has_the_old_ones_permissions(rt, old, mode):
    old.chmod(mode)
    await at.save(old, rt.zeros(1))
    assert old.stat().st_mode & 0o777 == mode


async def test_wrong_arguments_raise_at_the_call(make_runtime, tmp_path):
    rt = make_runtime()
    tensor, freed = rt.empty(1), rt.empty(1)
    await freed.free()
    for error, message, name, data, metadata in [
        (ValueError, "must end in", "a.pt", tensor, None),
        (ValueError, "null character", "a\0.npy", tensor, None),
        (TypeError, "one tensor", "a.npy", {"a": tensor}, None),
        (ValueError, "cannot hold metadata", "a.npy", tensor, {}),
        (TypeError, "cannot name the dtype bfloat16", "a.npy", rt.empty(1, "bfloat16"), None),
        (ValueError, "is reserved", "a.safetensors", {"a": tensor}, {"aiotensor.tree": "{}"}),
        (TypeError, "strings to strings", "a.safetensors", {"a": tensor}, {"step": 7}),
        (TypeError, "complex128", "a.safetensors", {"a": rt.empty(1, "complex128")}, None),
        (ValueError, "several runtimes", "a.safetensors", {"a": tensor, "b": make_runtime().empty(1)}, None),
        (at.ClosedError, "was freed", "a.safetensors", {"a": tensor, "b": freed}, None),
    ]:
        with pytest.raises(error, match=message):
            at.save(tmp_path / name, data, metadata=metadata)
    await rt.synchronize()
    assert not os.listdir(tmp_path)
