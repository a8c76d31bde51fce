"""On the stand-in: what a released block waits for, and that the wait spoils no graph capture."""

import asyncio
import pickle
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import aiotensor as at
from aiotensor._native.bindings.dlpack import ImportedTensor
from aiotensor.interop import frameworks
from tests.devices.test_cuda import MIB, device, let_the_watcher_look, pointer_of, rt, stream, until
from tests.devices.test_cuda_ordering import other_stream

__all__ = ["device", "other_stream", "rt", "stream"]  # fixtures

# Exports to a consumer that we do not know


def in_a_device_lease(tensor):
    with tensor.on_device() as handle:
        pointer_of(handle)


def in_a_host_lease(tensor):
    with tensor.on_host():
        pass


ROUTES = {
    "DLPack": pointer_of,
    "a DLPack copy": lambda tensor: tensor.__dlpack__(copy=True),
    "the array interface": lambda tensor: tensor.__cuda_array_interface__,
    "np.asarray": np.asarray,
    "pickle": pickle.dumps,
    "a device lease": in_a_device_lease,
    "a host lease": in_a_host_lease,
}


def export_and_drop(rt, route):
    ROUTES[route](rt.zeros(256, "uint8").to_device().wait())


def in_use(rt):
    return rt.stats().host.in_use + rt.stats().device.in_use


async def assert_waits_at(rt, stand_in, gate):
    await let_the_watcher_look(stand_in)
    assert in_use(rt)
    stand_in.open_gate(gate)
    await rt.synchronize()
    await rt.trim()
    assert in_use(rt) == 0


@pytest.mark.parametrize("route", ROUTES)
async def test_no_export_spoils_a_capture_or_waits_for_it(rt, stand_in, other_stream, route):
    stand_in.capture(other_stream, 1)
    export_and_drop(rt, route)
    await rt.synchronize()
    await asyncio.wait_for(rt.trim(), 20)
    assert in_use(rt) == stand_in.spoiled_captures() == 0


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["torch", "cupy"])
async def test_an_export_waits_for_a_librarys_current_stream(rt, stand_in, stream, monkeypatch, name, route):
    current = SimpleNamespace(cuda_stream=stream, ptr=stream)
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        current_stream=lambda card: current,
        get_current_stream=lambda card: current,
    )
    gate = stand_in.gate(stream)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, name, SimpleNamespace(cuda=cuda, Tensor=Current, ndarray=Current))
        export_and_drop(rt, route)
    await assert_waits_at(rt, stand_in, gate)


@pytest.mark.parametrize("route", [route for route in ROUTES if route != "a device lease"])
async def test_an_export_waits_for_the_default_stream(rt, stand_in, route):
    gate = stand_in.gate(0)
    export_and_drop(rt, route)
    await assert_waits_at(rt, stand_in, gate)


@pytest.mark.parametrize("how", ["a tensor", "a copy", "a lease"])
async def test_an_export_waits_for_the_stream_that_its_consumer_names(limited, stand_in, stream, how):
    rt = limited(2 * MIB)
    tensor, gate = rt.zeros(MIB, "uint8", on_device=True).wait(), stand_in.gate(stream)

    def consume(exporter):
        array = ImportedTensor(exporter.__dlpack__(stream=stream, copy=how == "a copy"))
        stand_in.launch(stream, array.handle, 0, MIB, 99)

    try:
        if how == "a lease":
            with tensor.on_device() as handle:
                consume(handle)
        else:
            consume(tensor)
        stand_in.drop_stream(stream)  # it has outlived the array, which is enough
        await tensor.free()
        successor = rt.full(2 * MIB, 1, "uint8", on_device=True)
        await let_the_watcher_look(stand_in)
        assert rt.stats().device.waiting == 1
    finally:
        stand_in.open_gate(gate)
    assert (await successor.numpy() == 1).all()


async def test_exports_on_one_stream_keep_one_event(rt, stand_in, stream):
    tensor = rt.zeros(4, on_device=True).wait()
    pointer_of(tensor, stream)
    resources = stand_in.resources()
    for _ in range(10):
        pointer_of(tensor, stream)
    assert stand_in.resources() <= resources


async def test_an_array_that_is_dropped_inside_a_capture_is_fenced_after_it(rt, stand_in, stream):
    array = ImportedTensor(rt.zeros(4, on_device=True).wait().__dlpack__(stream=stream))
    gate, checks = stand_in.gate(stream), stand_in.calls("cuStreamIsCapturing")
    stand_in.capture(stream, 1)
    del array
    await until(lambda: stand_in.calls("cuStreamIsCapturing") > checks + 3)
    stand_in.capture(stream, 0)
    await assert_waits_at(rt, stand_in, gate)
    assert stand_in.spoiled_captures() == 0


async def test_a_per_thread_stream_is_waited_for_through_the_legacy_one(rt, stand_in):
    per_thread = stand_in.new_blocking_stream(0)  # as a consumer's own thread sees it
    gate = stand_in.gate(per_thread)
    stand_in.drop_stream(per_thread)
    pointer_of(rt.zeros(4, on_device=True).wait(), 2)
    await assert_waits_at(rt, stand_in, gate)
    assert device_fences(stand_in) == 0


async def test_released_blocks_share_a_fence(rt, stand_in):
    tensors = [rt.zeros(256, "uint8", on_device=True).wait() for _ in range(50)]
    for tensor in tensors:
        pointer_of(tensor)
    gate, records = rt.event(), stand_in.calls("cuEventRecord")
    await asyncio.sleep(0)
    frees = [tensor.free(after=gate) for tensor in tensors]
    gate.set_result(None)
    await asyncio.gather(*frees)
    await rt.trim()
    assert in_use(rt) == 0 and stand_in.calls("cuEventRecord") == records + 1


async def test_what_jax_borrows_is_kept_until_its_arrays_are_ready(rt, monkeypatch):
    waiting, ready = threading.Event(), threading.Event()
    result = SimpleNamespace(is_ready=waiting.set, block_until_ready=lambda: ready.wait(20))
    jax = SimpleNamespace(live_arrays=lambda: [result], effects_barrier=lambda: None)
    from_dlpack = eval("lambda array: array.__dlpack__(stream=1)", {"__name__": "jax._src.dlpack"})
    tensor = rt.zeros((4, 64), "uint8", on_device=True).wait()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "jax", jax)
        borrowed = ImportedTensor(from_dlpack(tensor[1:]))
    assert borrowed.handle == pointer_of(tensor) + 64
    del tensor, borrowed
    await until(lambda: in_use(rt) == 0 or waiting.is_set())
    await rt.trim()
    assert in_use(rt) == 256
    ready.set()
    await until(lambda: in_use(rt) == 0)


# A capture that begins between our check and our event


@pytest.mark.parametrize("ends_at_once", [False, True])
async def test_a_fence_that_lands_in_a_capture_is_taken_again(rt, stand_in, library, ends_at_once):
    [batch] = at.DataLoader(rt, np.zeros((1, 256), np.uint8), 1, framework="torch")
    gate, checks = stand_in.gate(library.stream), stand_in.calls("cuStreamIsCapturing")
    stand_in.capture_at_next_record(library.stream, ends_at_once)
    del batch
    await until(lambda: stand_in.calls("cuStreamIsCapturing") > checks + 3)
    stand_in.capture(library.stream, 0)
    await assert_waits_at(rt, stand_in, gate)
    assert stand_in.spoiled_captures() == device_fences(stand_in) == 0


async def test_the_default_streams_fence_spoils_no_capture_on_a_blocking_stream(rt, stand_in):
    tensor, blocking = rt.zeros(4, on_device=True).wait(), stand_in.new_blocking_stream(0)
    pointer_of(tensor)
    stand_in.capture_at_next_record(blocking, False)
    await tensor.free()
    await asyncio.wait_for(rt.trim(), 20)
    stand_in.drop_stream(blocking)
    assert in_use(rt) == stand_in.spoiled_captures() == 0


def test_a_record_that_lands_in_a_capture_is_refused(rt, stand_in, stream):
    stand_in.capture_at_next_record(stream, False)
    with pytest.raises(ValueError, match="record: the stream is capturing"):
        rt.record(stream)
    rt.synchronize().wait()
    assert stand_in.spoiled_captures() == 0


# `framework=`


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
    return stand_in.calls("cuCtxSynchronize")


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


async def test_a_stream_that_the_driver_rejects_is_covered_by_the_whole_device(rt, stand_in, library):
    tensor = await rt.zeros(4, on_device=True)
    await rt.run(id, tensor, framework="torch")
    gate = stand_in.gate(library.stream)
    stand_in.fail("cuEventRecord", 400, 1)
    await tensor.free()
    await until(lambda: device_fences(stand_in))
    assert in_use(rt)
    stand_in.open_gate(gate)
    await rt.trim()
    assert in_use(rt) == 0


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
