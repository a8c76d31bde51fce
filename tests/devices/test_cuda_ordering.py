"""On the stand-in: work queued behind other libraries' streams."""

import asyncio

import numpy as np
import pytest

import aiotensor as at
from aiotensor._native.bindings.dlpack import ImportedTensor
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
