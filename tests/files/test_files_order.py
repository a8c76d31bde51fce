"""Loads and saves take effect in the order of their calls, and keep their word when cancelled or at exit."""

import asyncio
import gc
import os
import subprocess
import sys

import anyio
import numpy as np
import pytest

import aiotensor as at
from aiotensor.files import transfer

from .arrays import plain

both_kinds = pytest.mark.parametrize("name", ["a.safetensors", "folder"])
both_sides = pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])


def version(step):
    return {"w": np.full(1000, step, "f4")}


@pytest.fixture
def path(tmp_path):
    at.save(tmp_path / "old.safetensors", version(1)).wait()
    return tmp_path / "old.safetensors"


@both_kinds
async def test_each_load_gives_the_save_before_it(rt, tmp_path, name):
    gate, loads = rt.event(), []
    for step in range(40):  # more than there are threads for functions
        at.save(tmp_path / name, version(step), rt=rt, after=() if step else gate)
        loads.append(asyncio.create_task(at.load(rt, tmp_path / name, into={"w": rt.empty(1000)})))
    described = at.describe(tmp_path / name)
    gate.set_result()
    assert plain(await asyncio.gather(*loads)) == plain([version(step) for step in range(40)])
    assert list(await described) == ["w"]


async def test_a_load_of_a_folder_waits_for_a_file_in_it_though_that_wait_was_cancelled(rt, tmp_path):
    gate = rt.event()
    at.save(tmp_path / "model.safetensors", version(1), after=gate).cancel()
    loading = at.load(rt, tmp_path)
    gate.set_result()
    assert plain(await loading) == plain(version(1))


@both_kinds
async def test_a_load_needs_no_turn_of_the_callers_loop(rt, tmp_path, name):
    at.save(tmp_path / name, version(1))
    tensor = rt.zeros(1000)
    loading = at.load(rt, tmp_path / name, into={"w": tensor})
    at.save(tmp_path / name, version(2)).wait(30)
    assert tensor.numpy().wait(30).min() == 1
    await loading


@both_sides
@pytest.mark.parametrize("from_bytes", [False, True])
async def test_a_load_takes_its_place_among_the_operations_on_its_tensors(rt, path, on_device, from_bytes):
    gate, body = rt.event(), bytearray(path.read_bytes())
    into = {"w": rt.full(1000, 5, on_device=on_device, after=gate)}
    before = into["w"].clone()
    task = asyncio.create_task(at.loads(rt, body, into=into) if from_bytes else at.load(rt, path, into=into))
    body[-4000:] = bytes(4000)
    after = into["w"].clone()
    into["w"][:500].fill(7)
    gate.set_result()
    await task
    assert plain([before, after]) == plain([version(5)["w"], version(1)["w"]])
    assert (await into["w"].numpy()).tolist() == [7] * 500 + [1] * 500


async def test_dumps_has_the_values_at_its_call(rt):
    tensor, array = rt.full(1 << 20, 1), np.ones(1 << 20, "f4")
    task = asyncio.create_task(at.dumps([tensor, array]))
    array[-1] = 2
    tensor.fill(2)
    assert [part.max() for part in await at.loads(rt, await task, framework="numpy")] == [1, 1]


async def test_a_refused_load_leaves_tensors_as_they_were_and_a_good_one_mends_them(rt, path):
    gate = rt.event()
    sound, failed = rt.full(3, 5), rt.zeros(1000, after=gate)
    gate.set_exception(KeyError("lost"))
    for into in ({"w": sound}, {"other": failed}):
        with pytest.raises(ValueError, match="into"):
            await at.load(rt, path, into=into)
    assert (await sound.numpy()).tolist() == [5] * 3
    with pytest.raises(at.DependencyError, match="lost"):
        await failed
    await at.load(rt, path, into={"w": failed})
    assert plain(failed) == plain(version(1)["w"])


# Cancelling


@pytest.mark.parametrize("has_begun", [False, True])
async def test_cancelling_before_the_first_write_changes_nothing(rt, path, has_begun):
    gate = rt.event()
    saved = at.save(path, [version(2), version(2)], after=gate)
    into = [version(0), {"w": rt.zeros(1000)}]
    task = asyncio.create_task(at.load(rt, path, into=into))
    if has_begun:
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    gate.set_result()
    await saved
    await at.load(rt, path)
    assert plain(into) == plain([version(0), version(0)])


async def test_after_the_first_write_a_load_runs_to_its_end_however_often_it_is_cancelled(
    rt, path, monkeypatch
):
    monkeypatch.setattr(transfer, "_BATCH_BYTES", 64)
    into = version(0)
    with anyio.CancelScope() as scope:
        await at.load(rt, path, into=into, progress=lambda done, total: done and scope.cancel())
    assert scope.cancelled_caught and into["w"].all()
    async with anyio.create_task_group() as group:
        group.start_soon(at.load, rt, path)
        group.cancel_scope.cancel()


@pytest.mark.parametrize("is_tensor", [False, True])
async def test_a_failed_read_says_that_it_left_a_mixture(rt, path, monkeypatch, is_tensor):
    monkeypatch.setattr(transfer, "_BATCH_BYTES", 64)
    into = {"w": rt.zeros(1000)} if is_tensor else version(0)
    with pytest.raises(at.FormatError, match="changed while it was read.*a mixture of old and new"):
        await at.load(rt, path, into=into, progress=lambda done, total: done and os.truncate(path, 1000))
    assert rt.stats().pending == 0
    if is_tensor:
        with pytest.raises(RuntimeError, match="the load into this tensor failed"):
            await into["w"]


async def test_a_load_that_is_never_awaited_warns(rt, path):
    with pytest.warns(RuntimeWarning, match="never awaited.*load_blocking"):
        at.load(rt, path)
    await at.save(path, 1)


# Saves that pile up


@both_kinds
async def test_a_waiting_save_gives_up_its_copy_to_a_later_one(rt, tmp_path, name):
    gate = rt.event()
    saves = [at.save(tmp_path / name, version(step), rt=rt, after=gate) for step in range(12)]
    assert rt.stats().host.in_use == 4000
    gate.set_result()
    await saves[0]
    assert plain(await at.load(rt, tmp_path / name)) == plain(version(11))
    await asyncio.gather(*saves)


@pytest.mark.parametrize("names", [("model.safetensors", ""), ("", "model.safetensors")])
async def test_the_later_save_wins_between_a_folder_and_its_single_file(rt, tmp_path, names):
    gate = rt.event()
    first = at.save(tmp_path / names[0], {"w": rt.full(1000, 1)}, after=gate)
    await at.save(tmp_path / names[1], version(2))
    gate.set_result()
    await first
    assert plain(await at.load(rt, tmp_path)) == plain(version(2))


async def test_a_save_keeps_its_copy_if_the_later_one_waits_for_more(rt, path):
    first, second = rt.event(), rt.event()
    saves = [at.save(path, version(step), after=gate) for step, gate in [(2, first), (3, second)]]
    for step, gate, saved in zip((2, 3), (first, second), saves, strict=True):
        gate.set_result()
        await saved
        assert path.read_bytes() == await at.dumps(version(step))


# Failures that nobody sees


def test_a_failed_save_is_logged_once_nobody_can_see_it(rt, tmp_path, logged):
    (tmp_path / "a.npy").mkdir()
    saved = at.save(tmp_path / "a.npy", np.ones(1), rt=rt)
    rt.synchronize().wait()
    assert not logged
    del saved
    gc.collect()
    assert "a.npy was not stored" in logged.pop().getMessage()
    (tmp_path / "a.npy").rmdir()
    at.save(tmp_path / "a.npy", np.ones(1)).wait()  # or this process would end with status 1


EXITS = {
    "finished": ("at.save('a.npy', big); at.save('folder', big, rt=rt)", 0, ""),
    "dropped": ("limit(); at.save('a.npy', big)", 1, "File too large"),
    "kept": ("limit(); saved = at.save('folder', big)", 1, "File too large"),
    "seen": ("limit()\ntry: at.save('a.npy', big).wait()\nexcept OSError: pass", 0, ""),
    "not the last": (
        "limit(); at.save('a.npy', big); rt.synchronize().wait(); at.save('a.npy', big[:1])",
        0,
        "large",
    ),
    "gated": (
        "gate = rt.event(); saved = at.save('a.npy', big, rt=rt, after=gate)",
        1,
        "a.npy was not stored",
    ),
    "child": (
        "child = get_context('fork').Process(target=lambda: (limit(), at.save('a.npy', big)))\n"
        "child.start(); child.join(); raise SystemExit(10 + child.exitcode)",
        11,
        "File too large",
    ),
}


@pytest.mark.parametrize("case", EXITS)
def test_exit_finishes_saves_and_tells_of_lost_ones(tmp_path, case):
    lines, status, message = EXITS[case]
    program = f"""
import resource, numpy as np, aiotensor as at
from multiprocessing import get_context
rt = at.Runtime("cpu")
big = rt.zeros(1 << 20) if {case == "not the last"} else np.ones(1 << 20)
limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
{lines}
"""
    command = [sys.executable, "-W", "ignore", "-c", program]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stderr.count("was not stored")) == (status, bool(message)), ran.stderr
    assert message in ran.stderr
    if case == "finished":
        assert np.load(tmp_path / "a.npy").all() and at.run(at.describe(tmp_path / "folder"))
