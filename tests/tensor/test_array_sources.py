"""A copy from another library's array has the values of the moment of the call."""

import mmap

import numpy as np
import pytest

import aiotensor as at


def into(write):
    def call(rt, source, options):
        target = rt.empty(source.shape, "int32", on_device=options["on_device"])
        write(target, source, options["after"])
        return target

    return call


def assign(target, source, after):
    target.clear(after=after)
    target[:] = source


def append(rt, source, options):
    steps = at.TensorArray(rt, source.shape, "int32", on_device=options["on_device"])
    steps.append(source, after=options["after"])
    return steps.read(0)


CALLS = {
    "tensor": lambda rt, source, options: rt.tensor(source, **options),
    "converted": lambda rt, source, options: rt.tensor(source.T, "float64", **options).T,
    "copy_from": into(lambda target, source, after: target.copy_from(source, after=after)),
    "indexed": into(
        lambda t, source, after: t.copy_from(source, index=[1, 0], source_index=[1, 0], after=after)
    ),
    "some rows": into(
        lambda t, source, after: [
            t[n : n + 1].copy_from(source, source_index=[n], after=after) for n in (0, 1)
        ]
    ),
    "columns": into(
        lambda t, source, after: [t[:, n::2].copy_from(source[:, n::2], after=after) for n in (0, 1)]
    ),
    "assignment": into(assign),
    "stack": lambda rt, source, options: rt.stack(source, **options),
    "beside a tensor": lambda rt, source, options: rt.stack([source[0], rt.tensor(source[1])], **options),
    "concatenate": lambda rt, source, options: rt.concatenate([source[:1], source[1:]], **options),
    "TensorArray": append,
}


@pytest.mark.parametrize("call", CALLS)
def test_an_array_may_be_refilled_as_soon_as_the_call_returns(rt, call):
    for columns in 6, 100_000:
        values = np.arange(2 * columns, dtype=np.int32).reshape(2, columns)
        for on_device, is_gated in (False, False), (False, True), (True, False), (True, True):
            source, gate = values.copy(), rt.event()
            made = CALLS[call](rt, source, {"on_device": on_device, "after": [gate] * is_gated})
            source[:] = -1
            gate.set_result()
            assert np.array_equal(made.numpy().wait(), values)


def test_a_call_does_not_wait_for_memory(limited):
    rt, source = limited(1 << 20), np.ones(1 << 20, np.uint8)
    holder = rt.zeros(1 << 20, "uint8").wait()
    waiting = rt.tensor(source)
    source[:] = 2
    holder.free()
    assert (waiting.numpy().wait() == 1).all()


def test_a_read_only_view_of_writable_memory_is_copied_too(rt):
    memory, gate = bytearray(1 << 20), rt.event()
    copy = rt.tensor(memoryview(memory).toreadonly(), after=iter([gate]))
    memory[0] = 1
    assert not copy.ready
    gate.set_result()
    assert not copy.numpy().wait().any()


def test_an_export_of_the_target_is_read_at_the_call(rt):
    values = np.arange(100_000)
    t = rt.tensor(values).wait()
    t.copy_from(np.asarray(t)[::-1])
    assert np.array_equal(t.numpy().wait(), values[::-1])


@pytest.mark.parametrize("how", ["wrap", "read-only mapping"])
def test_a_wrap_and_a_read_only_mapping_are_read_in_the_background(rt, tmp_path, how):
    writable, gate = np.memmap(tmp_path / "file", np.uint8, "w+", shape=1 << 20), rt.event()
    with open(tmp_path / "file", "rb") as file:
        source = rt.wrap(writable) if how == "wrap" else mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    copy = rt.tensor(source, after=gate)
    writable[:] = 7
    gate.set_result()
    assert (copy.numpy().wait() == 7).all()


@pytest.mark.torch
def test_a_torch_tensor_may_be_refilled(rt):
    import torch

    source, gate = torch.zeros(100_000, requires_grad=True), rt.event()
    copy = rt.tensor(source, after=gate)
    source.data += 1
    gate.set_result()
    assert not copy.numpy().wait().any()


def test_a_list_that_contains_itself_is_refused(rt):
    endless = []
    endless += [endless, endless]
    t = rt.zeros(2)
    calls = [rt.tensor, t.copy_from, rt.stack, rt.concatenate, at.TensorArray(rt, 2, "int8").append]
    for call in [*calls, lambda argument: rt.run(len, argument), lambda value: t.__setitem__(0, value)]:
        with pytest.raises(ValueError, match="contains? itself"):
            call(endless)
    for call in t.fill, rt.zeros, t.reshape, t.__getitem__, lambda index: t.copy_from(t, index=index):
        with pytest.raises((TypeError, ValueError)):
            call(endless)
