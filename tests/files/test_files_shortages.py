"""Loads and saves keep working when descriptors, threads or the disk are in demand."""

import asyncio
import contextlib
import errno
import io
import os
import resource

import numpy as np
import pytest

import aiotensor as at
from aiotensor.files.formats import npy
from aiotensor.stores.local import FileSource

from .arrays import numbers, plain


@contextlib.contextmanager
def descriptors_left(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_more_saves_and_loads_at_once_than_descriptors(make_runtime, tmp_path):
    rt = make_runtime(workers=2)
    paths = [tmp_path / f"{index}.npy" for index in range(200)]
    paths[-1].touch(0o444)
    gate = rt.event()
    with descriptors_left(64):
        saves = [at.save(path, rt.full(9, index), after=gate) for index, path in enumerate(paths)]
        gate.set_result()
        await asyncio.gather(*saves)
        tensors = await asyncio.gather(*(at.load(rt, path) for path in paths))
        described = await asyncio.gather(*map(at.describe, paths))
        failures = await asyncio.gather(*(at.load(rt, p, names=["a"]) for p in paths), return_exceptions=True)
    assert plain(tensors) == plain([np.full(9, index, "f4") for index in range(200)])
    assert {info[""].shape for info in described} == {(9,)}
    assert {type(failure) for failure in failures} == {ValueError}
    assert paths[-1].stat().st_mode & 0o777 == 0o444


async def test_a_read_does_not_queue_behind_writes(stand_in, tmp_path):
    np.save(tmp_path / "small.npy", numbers(100))
    async with at.Runtime("cuda:0", workers=1) as rt:
        on_device = await rt.zeros(100, on_device=True)
        await at.load(rt, tmp_path / "small.npy")  # the pool now has host memory
        downloads = stand_in.busy_streams()
        stand_in.pause(1)  # the one thread that writes files waits for its download
        try:
            saves = [at.save(tmp_path / f"{index}.npy", on_device) for index in range(2)]
            while stand_in.busy_streams() == downloads:
                await asyncio.sleep(0)
            loaded = await asyncio.wait_for(at.load(rt, tmp_path / "small.npy", framework="numpy"), 30)
            assert not any(save.done() for save in saves)
        finally:
            stand_in.pause(0)
        await asyncio.gather(*saves)
    assert plain(loaded) == plain(numbers(100))


def test_npy_headers_are_parsed_without_the_compiler(monkeypatch):
    # Its state is shared between threads, so that it fails now and then on sound text.
    files = []
    for array in (numbers(2, 3).T, np.zeros(2, [("a'\\\n", ">i2", (2,)), (("title", "é"), [("x", "S3")])])):
        np.save(file := io.BytesIO(), array)
        files.append((file.getvalue(), array))
    from_python_2 = files[0][0].replace(b"(3, 2), }  ", b"(3L, 2L), }")
    assert from_python_2 != files[0][0]
    monkeypatch.setattr("ast.parse", None)
    headers = [
        (npy.read_header(io.BytesIO(data), "a.npy", len(data)), array)
        for data, array in (*files, (from_python_2, files[0][1]))
    ]
    monkeypatch.undo()
    assert all((header.shape, header.dtype) == (array.shape, array.dtype) for header, array in headers)


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "the disk failed")], ids=repr)
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
async def test_only_damage_is_called_damage(rt, tmp_path, monkeypatch, name, error):
    path, read = tmp_path / name, FileSource.read
    np.savez(path, a=numbers(3)) if name == "a.npz" else await at.save(path, numbers(3))

    def fail_once_due(*arguments):
        if next(countdown, None) is None:
            raise error
        return read(*arguments)

    monkeypatch.setattr(FileSource, "read", fail_once_due)
    for sound_reads in range(100):
        countdown = iter(range(sound_reads))
        with contextlib.suppress(type(error)):
            await at.load(rt, path)
            break
    assert 1 < sound_reads < 99
