"""On the stand-in: work queued behind other libraries' streams, and what a released block waits for."""

import asyncio
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import aiotensor as at
from aiotensor._native.bindings.dlpack import ImportedTensor
from aiotensor.interop import frameworks
from tests.devices.test_cuda import MIB, device, let_the_watcher_look, pointer_of, rt, stream, until

__all__ = ["device", "rt", "stream"]  # fixtures


@pytest.fixture
def other_stream(stand_in):
    stream = stand_in.new_stream(0)
    yield stream
    stand_in.drop_stream(stream)


async def add(stand_in, tensor, stream, addend):
    async with tensor.on_device(write=True, stream=stream) as handle:
        stand_in.launch(stream, sum(handle.address), sum(handle.address), tensor.nbytes, addend)


# Behind streams


@pytest.mark.parametrize("strided", [False, True])
async def test_later_leases_begin_at_once_and_keep_their_order(rt, stand_in, stream, other_stream, strided):
    tensor, copy = rt.zeros((2, 1 << 16), "uint8", on_device=True), rt.zeros(64, "uint8", on_device=True)
    gate = stand_in.gate(stream)
    async with asyncio.timeout(20):
        for _ in range(3):
            await add(stand_in, tensor, stream, 1)
        part = tensor[:, : 1 << 15] if strided else tensor
        async with part.on_device(stream=other_stream) as read, copy.on_device(True, other_stream) as written:
            stand_in.launch(other_stream, sum(written.address), sum(read.address), 64, 0)
        await add(stand_in, tensor, stream, 10)
    values = copy.numpy()
    await let_the_watcher_look(stand_in)
    assert not values.done()
    stand_in.open_gate(gate)
    assert (await values == 3).all() and (await tensor.numpy() == 13).all()


async def test_a_lease_does_not_pass_what_is_not_on_a_stream(rt, stand_in, stream):
    tensor, unset = rt.zeros(64, "uint8", on_device=True), rt.event()
    gate = stand_in.gate(stream)
    await add(stand_in, tensor, stream, 1)
    tensor[:8].fill(5, after=unset)
    second = asyncio.create_task(add(stand_in, tensor, stream, 1))
    await let_the_watcher_look(stand_in)
    assert not second.done()
    unset.set_result()
    stand_in.open_gate(gate)
    await second
    assert (await tensor.numpy()).tolist() == [6] * 8 + [2] * 56


async def test_a_lease_that_failed_is_waited_for(rt, stand_in, stream):
    tensor = rt.zeros(64, "uint8", on_device=True)
    gate = stand_in.gate(stream)
    with pytest.raises(KeyError):
        async with tensor.on_device(write=True, stream=stream):
            raise KeyError
    second = asyncio.create_task(add(stand_in, tensor, stream, 1))
    await let_the_watcher_look(stand_in)
    assert not second.done()
    stand_in.open_gate(gate)
    with pytest.raises(at.DependencyError):
        await second


async def test_a_cancelled_entry_leaves_later_work_behind_the_stream(rt, stand_in, stream):
    tensor = await rt.zeros(64, "uint8", on_device=True)
    gate = stand_in.gate(stream)
    await add(stand_in, tensor, stream, 1)
    stand_in.capture(stream, 1)
    with pytest.raises(ValueError, match="on_device: the stream is capturing"):
        await add(stand_in, tensor, stream, 1)
    stand_in.capture(stream, 0)
    values = tensor.numpy()
    await let_the_watcher_look(stand_in)
    stand_in.open_gate(gate)
    assert (await values == 1).all()


async def test_a_consumer_on_another_stream_is_ordered_too(rt, stand_in, stream, other_stream):
    tensor, seen = rt.zeros(64, "uint8", on_device=True), await rt.zeros(64, "uint8", on_device=True)
    gate = stand_in.gate(stream)
    await add(stand_in, tensor, stream, 1)
    async with tensor.on_device(stream=stream) as handle:
        assert handle.__cuda_array_interface__["stream"] == stream
        pointer = ImportedTensor(handle.__dlpack__(stream=other_stream)).handle
        stand_in.launch(other_stream, pointer_of(seen), pointer, 64, 0)
    read = rt.record(other_stream)
    await let_the_watcher_look(stand_in)
    assert not read.done()
    stand_in.open_gate(gate)
    assert (await seen.numpy(after=read) == 1).all()


@pytest.mark.parametrize(
    ("operation", "command"),
    [
        (lambda t: t.numpy(), "cuMemcpyDtoHAsync"),
        (lambda t: t.to_host(), "cuMemcpyDtoHAsync"),
        (lambda t: t.clone(), "cuMemcpyDtoDAsync"),
        (lambda t: t[::2].clone(), "cuLaunchKernel"),
    ],
    ids=["numpy", "to_host", "clone", "strided"],
)
async def test_an_operation_is_queued_behind_the_stream(rt, stand_in, stream, operation, command):
    tensor = rt.zeros(5 * MIB, "uint8", on_device=True)  # more than the first chunk
    await tensor[:99:2].clone()
    commands, gate = stand_in.calls(command), stand_in.gate(stream)
    await add(stand_in, tensor, stream, 3)
    result = operation(tensor)
    await until(lambda: stand_in.calls(command) > commands)
    assert (await rt.full(9, 4, on_device=True).numpy() == 4).all()  # its wait holds up no other work
    stand_in.open_gate(gate)
    result = await result
    assert ((result if isinstance(result, np.ndarray) else await result.numpy()) == 3).all()


async def test_more_operations_than_followers_wait_on_the_host(rt, stand_in, stream):
    tensor = rt.zeros(64, "uint8", on_device=True)
    gate = stand_in.gate(stream)
    await add(stand_in, tensor, stream, 3)
    reads = [tensor.numpy() for _ in range(6)]
    tensor.clear()
    await until(lambda: stand_in.calls("cuStreamWaitEvent") == 2)
    stand_in.open_gate(gate)
    assert (np.stack(await asyncio.gather(*reads)) == 3).all() and not (await tensor.numpy()).any()


async def test_ordinary_memory_is_not_read_before_the_stream_has_passed(rt, stand_in, stream):
    source, gate = np.zeros(64, np.uint8), stand_in.gate(stream)
    tensor = rt.tensor(rt.wrap(source), on_device=True, after=rt.record(stream))
    await let_the_watcher_look(stand_in)
    source[:] = 9  # as a download on that stream would
    stand_in.open_gate(gate)
    assert (await tensor.numpy() == 9).all()


# Releasing a block


class Library(frameworks.Framework):
    """A library with CUDA arrays, which are imported capsules, and a current stream."""

    def _has_cuda(self):
        return True

    def _current_stream(self, card):
        return self._library.stream, self._library

    def _array(self, view, export, on_device):
        return ImportedTensor(frameworks.exports.plain_capsule(view, export, on_device))


class Current(SimpleNamespace):
    pass  # which can be referred to weakly


@pytest.fixture
def library(monkeypatch, stream):
    current = Current(stream=stream)
    monkeypatch.setattr(frameworks, "_open", lambda name: Library(current))
    return current


def device_fences(stand_in):
    return stand_in.calls("cuCtxRecordEvent") + stand_in.calls("cuCtxSynchronize")


async def test_a_batch_waits_for_its_own_stream_and_no_other(limited, stand_in, library, other_stream):
    rt = limited(MIB)
    [batch] = at.DataLoader(rt, np.zeros((1, MIB), np.uint8), 1, framework="torch")
    own, unrelated = stand_in.gate(library.stream), stand_in.gate(other_stream)
    stand_in.launch(library.stream, batch.handle, 0, MIB, 99)
    del batch
    successor = rt.full(MIB, 1, "uint8", on_device=True)
    await let_the_watcher_look(stand_in)
    assert rt.stats().device.waiting == 1
    stand_in.open_gate(own)
    assert (await successor.numpy() == 1).all()
    stand_in.open_gate(unrelated)
    assert device_fences(stand_in) == 0


async def test_a_loader_a_function_and_a_repr_spoil_no_capture(rt, stand_in, library, other_stream):
    stand_in.capture(other_stream, 1)
    async for _ in at.DataLoader(rt, np.zeros((40, 8)), 4, framework="torch"):
        await rt.run(id, rt.zeros(4, on_device=True), framework="torch")
        await rt.run(id, rt.zeros(4), framework="torch")
        assert "0., 0." in repr(await rt.zeros(2))
    del _
    await asyncio.sleep(0)
    await rt.trim()
    assert rt.stats().device.in_use == rt.stats().host.in_use == 0
    assert device_fences(stand_in) == stand_in.spoiled_captures() == 0


async def test_a_block_whose_own_stream_is_capturing_waits_for_that_to_end(rt, stand_in, library):
    [batch] = at.DataLoader(rt, np.zeros((1, 256), np.uint8), 1, framework="torch")
    stand_in.capture(library.stream, 1)
    del batch
    await until(lambda: stand_in.calls("cuStreamIsCapturing") > 2)
    assert rt.stats().device.in_use == 256
    stand_in.capture(library.stream, 0)
    await rt.trim()
    assert rt.stats().device.in_use == stand_in.spoiled_captures() == 0


async def test_a_block_waits_for_each_stream_that_it_was_given_on(rt, stand_in, library, other_stream):
    tensor, first = rt.zeros(256, "uint8", on_device=True), library.stream
    await rt.run(id, tensor, framework="torch")
    library.stream = other_stream
    await rt.run(id, tensor, framework="torch")
    gates = [stand_in.gate(other_stream), stand_in.gate(first)]
    await tensor.free()
    for gate in gates:
        await let_the_watcher_look(stand_in)
        assert rt.stats().device.in_use == 256
        stand_in.open_gate(gate)
    await rt.trim()
    assert rt.stats().device.in_use == 0


@pytest.mark.parametrize("blocking", [False, True])
async def test_what_is_loaded_waits_for_the_callers_stream(
    rt, stand_in, stream, monkeypatch, tmp_path, blocking
):
    class PerThread(threading.local):
        stream = 0

    current, path = PerThread(), tmp_path / "weights.npy"
    current.stream = stream
    monkeypatch.setattr(frameworks, "_open", lambda name: Library(current))
    np.save(path, np.zeros(4096, np.uint8))
    options = {"on_device": True, "framework": "numpy"}  # a library that has been imported
    weights = at.load_blocking(rt, path, **options) if blocking else await at.load(rt, path, **options)
    gate = stand_in.gate(stream)
    del weights
    await let_the_watcher_look(stand_in)
    assert rt.stats().device.in_use == 4096
    stand_in.open_gate(gate)


async def test_a_stream_lasts_until_its_blocks_are_back(rt, stream):
    tensor, current = await rt.zeros(4, on_device=True), Current(stream=stream)
    batch, alive = Library(current).adopt(tensor._view), weakref.ref(current)
    del current, tensor
    assert alive() is not None
    del batch
    await asyncio.sleep(0)
    await rt.trim()
    assert rt.stats().device.in_use == 0 and alive() is None


@pytest.mark.parametrize("trouble", ["per-thread stream", "refused event", "DLPack too"])
async def test_where_one_stream_is_not_enough_the_whole_device_is_fenced(rt, stand_in, library, trouble):
    tensor = await rt.zeros(4, on_device=True)
    if trouble == "per-thread stream":
        library.stream = 2
    await rt.run(id, tensor, framework="torch")
    if trouble == "refused event":
        stand_in.fail("cuEventRecord", 400, 1)
    elif trouble == "DLPack too":
        pointer_of(tensor)
    await tensor.free()
    await rt.trim()
    assert rt.stats().device.in_use == 0 and device_fences(stand_in) == 1


def test_jax_gets_a_copy_and_our_memory_is_kept_until_that_is_made():
    jax = pytest.importorskip("jax")
    with at.Runtime("cpu") as rt:
        borrowed = jax.dlpack.from_dlpack(tensor := rt.full((4, 3), 7).wait())
        copy = frameworks.as_framework("test", "jax")._own_copy(borrowed)
        assert copy.unsafe_buffer_pointer() != borrowed.unsafe_buffer_pointer()
        alive = weakref.ref(borrowed)
        del borrowed
        for thread in threading.enumerate():
            if thread.name == "aiotensor jax":
                thread.join()
        assert alive() is None
        tensor.clear().wait()
        assert (np.asarray(copy) == 7).all()
