"""The CUDA back end, on the stand-in: among other users of a card, and when the driver fails."""

import asyncio
import ctypes
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import aiotensor as at
from aiotensor._native.bindings.dlpack import ImportedTensor

MIB = 1 << 20
ILLEGAL_ADDRESS = 700


@pytest.fixture(params=["stand-in"])
def device(stand_in):
    return "cuda:0"


@pytest.fixture
def rt(make_runtime, stand_in):
    yield make_runtime()
    stand_in.reset(2)  # a test that has failed must not leave the teardown waiting at a gate


@pytest.fixture
def stream(stand_in):
    stream = stand_in.new_stream(0)
    yield stream
    stand_in.drop_stream(stream)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


async def let_the_watcher_look(stand_in):
    """Wait for several more polls, so that an event that was ready would have been seen."""
    polls = stand_in.calls("cuEventQuery")
    await until(lambda: stand_in.calls("cuEventQuery") > polls + 10)


def pointer_of(exporter, stream=None):
    return ImportedTensor(exporter.__dlpack__(stream=stream, max_version=(1, 0))).handle


# Streams


async def test_a_lease_ends_when_its_stream_has_passed_the_block(rt, stand_in, stream):
    tensor = rt.full(100, 5, "uint8")
    gate = stand_in.gate(stream)
    async with tensor.on_device(write=True, stream=stream) as handle:
        stand_in.launch(stream, sum(handle.address), sum(handle.address), 100, 2)
    stand_in.drop_stream(stream)  # the handle is not used again
    values = tensor.numpy()
    await let_the_watcher_look(stand_in)
    assert not values.done()
    stand_in.open_gate(gate)
    assert (await values == 7).all()


async def test_a_lease_without_a_stream_waits_for_the_default_one(rt, stand_in):
    source, target = rt.full(100, 5, "uint8"), rt.empty(100, "uint8")
    gate = stand_in.gate(0)
    async with source.on_device() as read, target.on_device(write=True) as written:
        stand_in.launch(0, sum(written.address), sum(read.address), 100, 1)
    cleared = source.clear()
    await let_the_watcher_look(stand_in)
    assert not cleared.done()
    stand_in.open_gate(gate)
    assert (await target.numpy() == 6).all()


async def test_a_lease_keeps_its_stream_alive_and_no_longer(rt, stream):
    class Owner:
        cuda_stream = stream

    owner = Owner()
    alive = weakref.ref(owner)
    lease = rt.zeros(4).on_device(stream=owner)
    del owner
    async with lease:
        assert alive() is not None
    del lease
    assert alive() is None
    await rt.synchronize()


@pytest.mark.parametrize(
    "dress",
    [
        int,
        lambda handle: SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
        lambda handle: SimpleNamespace(cuda_stream=handle),
        lambda handle: SimpleNamespace(ptr=handle),
    ],
    ids=["integer", "protocol", "torch", "cupy"],
)
async def test_record_covers_what_was_queued_so_far(rt, stand_in, stream, dress):
    first = stand_in.gate(stream)
    recorded = rt.record(dress(stream))
    second = stand_in.gate(stream)
    await let_the_watcher_look(stand_in)
    assert not recorded.done()
    stand_in.open_gate(first)
    await recorded
    stand_in.open_gate(second)
    assert stand_in.context_depth() == 0


async def test_a_stalled_stream_holds_up_nothing_else(rt, stand_in, stream):
    gate = stand_in.gate(0)
    stalled = rt.record()
    await rt.record(stream)
    assert (await rt.full(9, 3, on_device=True).numpy() == 3).all()
    assert not stalled.done()
    stand_in.open_gate(gate)
    await stalled


def test_streams_that_cannot_be_watched_are_refused(rt, stand_in, stream):
    elsewhere = stand_in.new_stream(1)
    with pytest.raises(at.DeviceError, match="record: .*CUDA_ERROR_INVALID_HANDLE"):
        rt.record(elsewhere)
    stand_in.drop_stream(elsewhere)
    stand_in.capture(stream, 1)
    with pytest.raises(ValueError, match="record: the stream is capturing"):
        rt.record(stream)
    with pytest.raises(TypeError, match="stream"):
        rt.record(SimpleNamespace(int_ptr=1234, finish=None))
    assert stand_in.context_depth() == 0
    rt.record().wait()


async def test_calls_return_and_directions_overlap_while_the_device_is_busy(rt, stand_in):
    up = await rt.full(MIB, 1, "uint8")
    down, filled = [await rt.full(MIB, 2, "uint8", on_device=True) for _ in range(2)]
    stand_in.pause(1)
    events = [up.to_device(), down.to_host(), filled.fill(3)]
    await until(lambda: stand_in.busy_streams() == 3)
    assert not any(event.done() for event in events)
    stand_in.pause(0)
    await asyncio.gather(*events)
    assert (np.asarray(down) == 2).all()


async def test_staging_and_chunks_run_ahead_of_the_bus(make_runtime, stand_in):
    rt = make_runtime(workers=2)
    stand_in.pause(1)
    tensor = rt.tensor(bytes(16 * MIB), on_device=True)
    try:
        await until(lambda: stand_in.calls("cuMemcpyHtoDAsync") == 8)  # four pieces on each of two streams
        assert stand_in.busy_streams() == 2
    finally:
        stand_in.pause(0)
    await tensor


async def test_an_array_may_be_refilled_while_its_upload_waits_for_the_bus(rt, stand_in):
    source = np.ones(4 * MIB, np.uint8)
    stand_in.pause(1)
    tensor = rt.tensor(source, on_device=True)
    source[:] = 2
    stand_in.pause(0)
    assert (await tensor.numpy() == 1).all() and rt.stats().host.in_use == 0


# Exchange


async def test_memory_that_was_never_exported_is_pooled_without_a_fence(rt, stand_in):
    for _ in range(20):
        await (await rt.zeros(1000).to_device()).free()
    assert stand_in.calls("cuMemAlloc") == stand_in.calls("cuMemHostAlloc") == 1
    assert stand_in.calls("cuStreamIsCapturing") == 0  # it comes with each fence


async def test_both_protocols_give_the_views_own_pointer(make_runtime, stand_in):
    whole = await make_runtime("cuda:1").zeros((4, 3), "int16", on_device=True)
    row = whole[1:]
    assert row.__dlpack_device__() == (2, 1)
    assert row.__cuda_array_interface__ == {
        "version": 3,
        "shape": (3, 3),
        "typestr": "<i2",
        "data": (pointer_of(whole) + 6, False),
        "strides": None,
        "stream": None,
    }
    for stream in (None, -1, 1, 2, stand_in.new_stream(1)):
        assert ImportedTensor(row.__dlpack__(stream=stream)).handle == pointer_of(whole) + 6
    with pytest.raises(ValueError, match="stream=0"):
        row.__dlpack__(stream=0)


@pytest.mark.parametrize("leased", [False, True])
def test_the_array_interface_keeps_its_bytes_while_the_exporter_lives(rt, leased):
    exporter = tensor = rt.zeros(256, "uint8", on_device=True).wait()
    if leased:
        with tensor.on_device() as exporter:
            assert exporter.__cuda_array_interface__["data"][0]
    else:
        assert exporter.__cuda_array_interface__["data"][0]
    tensor.free().wait()
    rt.trim().wait()
    assert rt.stats().device.in_use == 256
    del exporter, tensor
    rt.trim().wait()
    assert rt.stats().device.in_use == 0


class Producer:
    """Another library's array. Asked for a capsule, it queues the kernel that writes its values."""

    def __init__(self, tensor, stand_in):
        self.tensor, self.stand_in = tensor, stand_in
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, *, stream, max_version):
        self.gate = self.stand_in.gate(stream)
        self.stand_in.launch(stream, pointer_of(self.tensor), 0, self.tensor.nbytes, 42)
        return self.tensor.__dlpack__(max_version=max_version)


async def test_wrap_follows_the_producers_queued_work(rt, make_runtime, stand_in):
    producer = Producer(await make_runtime().zeros(64, "uint8", on_device=True), stand_in)
    wrapped = rt.wrap(producer)
    values = wrapped.numpy()
    await let_the_watcher_look(stand_in)
    assert not values.done()
    stand_in.open_gate(producer.gate)
    assert (await values == 42).all()
    assert pointer_of(wrapped) == pointer_of(producer.tensor)
    assert rt.stats().device.in_use == 0
    with pytest.raises(ValueError, match="cannot reach"):
        make_runtime("cuda:1").wrap(producer)
    stand_in.open_gate(producer.gate)


def test_copies_between_cards(make_runtime):
    source = make_runtime("cuda:0").tensor(np.arange(1000), on_device=True)
    assert make_runtime("cuda:1").tensor(source, on_device=True).numpy().wait().tolist() == list(range(1000))


# Faults


async def test_a_sticky_error_fails_every_waiter(rt, stand_in, stream):
    tensor, small = await rt.zeros(MIB, "uint8"), await rt.zeros(4)
    stand_in.pause(1)
    stand_in.gate(stream)
    unset = rt.event()
    waiters = [tensor.to_device(), tensor.fill(1), tensor.numpy(), rt.record(stream), unset]
    waiters.append(small.clear(after=unset))
    await until(lambda: stand_in.calls("cuMemcpyHtoDAsync"))
    stand_in.lose(ILLEGAL_ADDRESS)
    errors = await asyncio.gather(*waiters, return_exceptions=True)
    assert {type(error) for error in errors} == {at.DeviceError}
    (first_cause,) = {str(error) for error in errors}  # although a worker and the watcher each met it
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in first_cause
    assert "the process must restart" in first_cause
    with pytest.raises(at.DeviceError, match="must restart"):
        rt.zeros(1)
    with pytest.raises(at.DeviceError, match="must restart"):
        at.Runtime("cuda:0")
    await rt.aclose()


async def test_a_sticky_error_met_inside_a_call_fails_the_waiters_too(rt, stand_in):
    unset = rt.event()
    stand_in.lose(ILLEGAL_ADDRESS)
    with pytest.raises(at.DeviceError, match="must restart"):
        rt.record()
    with pytest.raises(at.DeviceError, match="must restart"):
        await asyncio.wait_for(unset, 20)


@pytest.mark.parametrize("awaited", [False, True])
async def test_a_sticky_error_is_reported_once(stand_in, stream, logged, awaited):
    async def lose_the_card():
        async with at.Runtime("cuda:0") as rt:
            stand_in.gate(stream)
            points = [rt.record(stream) for _ in range(3)]
            stand_in.lose(ILLEGAL_ADDRESS)
            await until(lambda: all(point.done() for point in points))
            if awaited:
                with pytest.raises(at.DeviceError, match="must restart"):
                    await points[-1]

    def is_reported():
        gc.collect()
        at.Runtime("cpu").close()  # a call on any runtime logs what is due
        return awaited or logged

    await lose_the_card()
    await until(is_reported)
    assert len(logged) == (0 if awaited else 1)
    logged.clear()


async def test_a_kernel_that_faults_in_a_lease_fails_its_readers(rt, stand_in, stream):
    tensor = rt.zeros(8)
    async with tensor.on_device(write=True, stream=stream):
        stand_in.gate(stream)
    values = tensor.numpy()
    stand_in.lose(ILLEGAL_ADDRESS)
    with pytest.raises(at.DeviceError, match="must restart"):
        await values


@pytest.mark.parametrize("call", ["cuStreamCreate", "cuEventCreate", "cuMemcpyHtoDAsync", "cuEventRecord"])
async def test_a_refused_call_fails_only_its_operation(rt, stand_in, call):
    tensor = await rt.full(1000, 4)
    stand_in.fail(call, 1, 1)
    with pytest.raises(at.DeviceError, match=f"{call} failed with CUDA_ERROR_INVALID_VALUE"):
        await tensor.to_device()
    await tensor.to_device(keep_host=False)
    assert (await tensor.numpy() == 4).all()


async def test_a_full_card_makes_allocation_wait(rt, stand_in):
    stand_in.limit(0, 64 * MIB)
    tensor = rt.full(MIB, 1, "uint8", on_device=True)
    await until(lambda: stand_in.calls("cuMemAlloc") > 2)
    assert not tensor.ready
    stand_in.limit(MIB, 64 * MIB)  # less than a whole slab
    assert (await tensor.numpy() == 1).all()


async def test_the_cache_gives_way_on_a_full_card(rt, stand_in):
    stand_in.limit(7 * MIB, 64 * MIB)
    await rt.zeros(4 * MIB, "uint8", on_device=True).free()
    await rt.zeros(6 * MIB, "uint8", on_device=True)
    assert stand_in.calls("cuMemFree") == 1


@pytest.mark.parametrize("on_device", [False, True])
async def test_memory_that_never_comes_is_an_error(make_runtime, stand_in, on_device):
    rt = make_runtime(memory_timeout=0.01)
    stand_in.limit(0, 0)
    with pytest.raises(at.OutOfMemoryError):
        await rt.zeros(100, on_device=on_device)
    stand_in.limit(64 * MIB, 64 * MIB)
    await rt.zeros(100, on_device=on_device)


async def test_no_pinned_memory_for_staging_fails_only_that_copy(rt, stand_in):
    stand_in.limit(64 * MIB, 0)
    with pytest.raises(at.OutOfMemoryError, match="cuMemHostAlloc"):
        await rt.tensor(np.ones(10), on_device=True)
    stand_in.limit(64 * MIB, 64 * MIB)
    assert (await rt.tensor(np.ones(10), on_device=True).numpy() == 1).all()


async def test_closing_gives_everything_back_once_the_exports_are_gone(stand_in):
    gc.collect()
    before = stand_in.resources()
    async with at.Runtime("cuda") as rt:
        tensor = rt.tensor(np.arange(1000), on_device=True)
        tensor[1:].copy_from(tensor[:-1])
        async with tensor.on_device():
            array = np.asarray(await tensor.to_host())
    assert array[-1] == 998
    assert stand_in.resources() > before
    del array
    await until(lambda: stand_in.resources() <= before)


# The stand-in itself: were it lax, the tests above would prove little.


def test_the_stand_in_reports_broken_rules(stand_in, stream):
    at.Runtime("cuda").close()
    cu, word = stand_in.library, ctypes.c_size_t
    block, pageable, context = stand_in.allocate(64), np.zeros(8, np.uint8), ctypes.c_void_p()
    cu.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)

    def misbehave():
        cu.cuMemsetD8Async(word(block), 0, word(8), word(stream))
        cu.cuCtxPushCurrent(context)
        cu.cuStreamSynchronize(word(stream))
        ctypes.CDLL(None).prctl(15, b"at-test")  # PR_SET_NAME
        cu.cuMemcpyHtoDAsync(word(block), word(pageable.ctypes.data), word(8), word(stream))
        cu.cuMemsetD32Async(word(block + 2), 0, word(1), word(stream))
        cu.cuMemsetD8Async(word(block + 60), 0, word(8), word(stream))
        cu.cuMemcpyDtoDAsync(word(block), word(block + 4), word(8), word(stream))
        gate = stand_in.gate(stream)
        cu.cuMemsetD8Async(word(block), 0, word(8), word(stream))
        cu.cuMemFree(word(block))
        stand_in.open_gate(gate)
        cu.cuStreamSynchronize(word(stream))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(misbehave).result()
    reader, writer = os.pipe()
    assert ctypes.CDLL(None).write(writer, word(block), word(1)) == -1  # the host cannot read device memory
    os.close(reader)
    os.close(writer)
    stand_in.free(block)
    assert stand_in.broken_rules() == [
        "cuMemsetD8Async: no current context",
        "cuStreamSynchronize: may block a Python thread",
        "cuMemcpyHtoDAsync: pageable host memory",
        "cuMemsetD32Async: misaligned",
        "cuMemsetD8Async: not inside an allocation of this card",
        "cuMemcpyDtoDAsync: the ranges overlap",
        "cuMemFree: freed under queued work",
    ]
