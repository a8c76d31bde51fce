"""Wrong arguments raise at the call, name the values, and change nothing."""

import asyncio

import numpy as np
import pytest
from numpy.exceptions import AxisError

import aiotensor as at


def read_only(shape=4):
    array = np.zeros(shape, np.int32)
    array.flags.writeable = False
    return array


def windows():
    """Two rows that share an element."""
    return np.lib.stride_tricks.sliding_window_view(np.zeros(3, np.int32), 2, writeable=True)


# Each is called with a runtime and a tensor of shape (4,), int32.
MISTAKES = {
    "negative shape": (lambda rt, t: rt.zeros((2, -3)), ValueError, r"zeros: shape \(2, -3\) has a negative"),
    "overflowing shape": (lambda rt, t: rt.empty((2**40, 2**40)), ValueError, f"{2**40}.*too large"),
    "overflow beside zero": (lambda rt, t: rt.empty((0, 2**64)), ValueError, "too large"),
    "too many axes": (lambda rt, t: rt.empty((1,) * 65), ValueError, "at most 64 dimensions, got 65"),
    "float shape": (lambda rt, t: rt.zeros((2.0,)), TypeError, r"got \(2.0,\)"),
    "bool shape": (lambda rt, t: rt.zeros(True), TypeError, "got True"),
    "no shape": (lambda rt, t: rt.zeros(None), TypeError, "got None"),
    "object dtype": (lambda rt, t: rt.empty(1, object), TypeError, "dtype object is not supported"),
    "string dtype": (lambda rt, t: t.astype("U3"), TypeError, "astype: dtype <U3"),
    "record dtype": (lambda rt, t: t.view(1, "i4,i4"), TypeError, "view: dtype .* is not supported"),
    "unknown dtype": (lambda rt, t: rt.zeros(1, "float33"), TypeError, "'float33'"),
    "strings": (lambda rt, t: rt.tensor(["a"]), TypeError, "dtype <U1"),
    "objects": (lambda rt, t: t.copy_from(np.array([None] * 4)), TypeError, "copy_from: dtype object"),
    "not awaited": (lambda rt, t: rt.tensor(t.until(t.sync_status)), TypeError, "got a WaitEvent; await it"),
    "not awaited in a tree": (
        lambda rt, t: rt.snapshot([t.until(t.sync_status)]),
        TypeError,
        r"\[0\] is a .*; await it",
    ),
    "ragged list": (lambda rt, t: rt.tensor([[1], [2, 3]]), ValueError, "inhomogeneous"),
    "list out of range": (lambda rt, t: rt.tensor([300], "uint8"), ValueError, "300.*uint8"),
    "fill out of range": (lambda rt, t: t.fill(2**31), ValueError, f"fill: {2**31} does not fit in int32"),
    "fill with nan": (lambda rt, t: t.fill(np.nan), ValueError, "nan does not fit in int32"),
    "fill with text": (lambda rt, t: t.fill("1"), TypeError, "one number, got '1'"),
    "full of a list": (lambda rt, t: rt.full(2, [1, 2]), TypeError, r"full: .* got \[1, 2\]"),
    "view past the end": (
        lambda rt, t: t.view(4, byte_offset=4),
        ValueError,
        r"view: bytes 4..20 do not fit in a tensor of 16 bytes \(shape \(4,\), int32\)",
    ),
    "view past its parent": (lambda rt, t: t[:2].view(3), ValueError, "bytes 0..12 .* of 8 bytes"),
    "view before its parent": (lambda rt, t: t[1:].view(1, byte_offset=-4), ValueError, "bytes -4..0"),
    "view far away": (lambda rt, t: t.view(1, byte_offset=2**64), ValueError, f"bytes {2**64}"),
    "misaligned view": (lambda rt, t: t.view(1, byte_offset=2), ValueError, "byte 2 .*misaligned for int32"),
    "misaligned parent": (lambda rt, t: t.view(8, "uint8", 1).view(1, "int16"), ValueError, "byte 1 "),
    "float offset": (lambda rt, t: t.view(1, byte_offset=4.0), TypeError, "byte_offset .* got 4.0"),
    "reshape": (lambda rt, t: t.reshape((3, -1)), ValueError, r"\(3, -1\) does not hold the 4 elements"),
    "index": (lambda rt, t: t[4], IndexError, "index 4 is out of range for length 4"),
    "negative index": (lambda rt, t: t[-5], IndexError, "index -5"),
    "index of a scalar": (lambda rt, t: t[0][0], IndexError, "0-d"),
    "tuple index": (lambda rt, t: t[0, 1], IndexError, r"too many indices for a 1-d tensor of shape \(4,\)"),
    "step": (lambda rt, t: t[::-2], ValueError, "step must be positive, got -2"),
    "zero step": (lambda rt, t: t[::0], ValueError, "index: slice step cannot be zero"),
    "float key": (lambda rt, t: t[1.0], TypeError, "index must be an integer, got 1.0"),
    "float bound": (lambda rt, t: t[..., :1.5], TypeError, "index: slice indices must be integers"),
    "bool key": (lambda rt, t: t[True], TypeError, "got True"),
    "two ellipses": (lambda rt, t: t[..., ...], IndexError, "only one ellipsis"),
    "too many new axes": (lambda rt, t: t[(None,) * 64], IndexError, "at most 64 dimensions"),
    "view by a list": (lambda rt, t: t[[0, 1]], TypeError, "source_index="),
    "set by a mask": (lambda rt, t: t.__setitem__([True] * 4, 0), TypeError, "must hold integers, got bool"),
    "set past the end": (lambda rt, t: t.__setitem__([0, 4], 0), IndexError, "row 4, out of range"),
    "set by two arrays": (lambda rt, t: t.reshape(2, 2).__setitem__(([0], [1]), 0), IndexError, "one array"),
    "set another shape": (lambda rt, t: t.__setitem__(np.s_[::2], [7] * 3), ValueError, r"\(3,\).*\(2,\)"),
    "set too many rows": (lambda rt, t: t.__setitem__([0], [7, 7]), ValueError, "2 rows to copy from, but 1"),
    "set out of range": (lambda rt, t: t.__setitem__([0], 2**31), ValueError, "does not fit in int32"),
    "transpose an axis twice": (lambda rt, t: t[None].transpose(0, 0), ValueError, "each of the 2 axes"),
    "transpose too few": (lambda rt, t: t[None, None].transpose(0, 1), ValueError, "each of the 3 axes"),
    "transpose no such axis": (lambda rt, t: t.transpose(1), AxisError, "transpose: axis 1 is out of range"),
    "pick along no such axis": (lambda rt, t: t.copy_from(t, index=range(4), axis=-2), AxisError, "axis -2"),
    "copy along no such axis": (lambda rt, t: t.copy_from(t, axis=1), AxisError, "copy_from: axis 1"),
    "reshape with gaps": (lambda rt, t: t[::2].reshape(2, 1), ValueError, r"not contiguous.*clone\(\)"),
    "view with gaps": (lambda rt, t: t[::2].view(1), ValueError, r"view: .*not contiguous.*clone\(\)"),
    "combine a transpose": (
        lambda rt, t: at.combine_tensor_list_contiguous([t.reshape(2, 2).T]),
        ValueError,
        r"not contiguous.*clone\(\)",
    ),
    "concatenate nothing": (lambda rt, t: rt.concatenate([]), ValueError, "the list is empty"),
    "concatenate scalars": (lambda rt, t: rt.concatenate([t[0], t[1]]), AxisError, "for 0 dimensions"),
    "concatenate shapes": (lambda rt, t: rt.concatenate([t[None], t[None, :2]]), ValueError, r"\(1, 2\)"),
    "concatenate dtypes": (lambda rt, t: rt.concatenate([t, np.ones(1)]), TypeError, "item 1 is float64"),
    "fill overlapping": (
        lambda rt, t: rt.wrap(windows()).fill(1),
        ValueError,
        "fill: the elements .*overlap",
    ),
    "copy to overlapping": (
        lambda rt, t: rt.wrap(windows()).copy_from(t.reshape(2, 2)),
        ValueError,
        "overlap",
    ),
    "lease overlapping": (lambda rt, t: rt.wrap(windows()).on_host(write=True), ValueError, "overlap"),
    "run on overlapping": (lambda rt, t: rt.run(print, writes=[rt.wrap(windows())]), ValueError, "overlap"),
    "run a number": (lambda rt, t: rt.run(5, t), TypeError, "must be a function, got int"),
    "run a coroutine": (lambda rt, t: rt.run(asyncio.sleep, 0), TypeError, "cannot be async"),
    "run in no framework": (lambda rt, t: rt.run(print, t, framework="tf"), ValueError, "got 'tf'"),
    "run writing an array": (lambda rt, t: rt.run(print, writes=np.ones(2)), TypeError, "writes is a numpy"),
    "run reading a number": (lambda rt, t: rt.run(print, t, reads=[0]), TypeError, "item of reads is a int"),
    "run on read-only": (lambda rt, t: rt.run(print, writes=rt.wrap(read_only())), ValueError, "read-only"),
    "run after a number": (lambda rt, t: rt.run(print, t, writes=t, after=5), TypeError, "run: after="),
    "shape of an array": (lambda rt, t: t.copy_from(np.ones(3)), ValueError, r"\(3,\).*\(4,\)"),
    "shape of a tensor": (lambda rt, t: t.copy_from(t.reshape((2, 2))), ValueError, r"\(2, 2\).*\(4,\)"),
    "no broadcasting": (lambda rt, t: t.copy_from(1), ValueError, r"shape \(\)"),
    "out of another dtype": (lambda rt, t: t.numpy(np.ones(4)), ValueError, "float64.*int32"),
    "out read-only": (lambda rt, t: t.numpy(read_only()), ValueError, "writable"),
    "out strided": (lambda rt, t: t.numpy(np.ones(8, np.int32)[::2]), ValueError, "C-contiguous"),
    "out a list": (lambda rt, t: t.numpy([0] * 4), TypeError, "got list"),
    "clear read-only": (lambda rt, t: rt.wrap(read_only()).clear(), ValueError, "clear: .*read-only"),
    "fill read-only view": (lambda rt, t: rt.wrap(b"abcd")[1:].fill(1), ValueError, "fill: .*read-only"),
    "copy to read-only": (lambda rt, t: rt.wrap(read_only()).copy_from(t), ValueError, "read-only"),
    "lease read-only": (lambda rt, t: rt.wrap(read_only()).on_host(write=True), ValueError, "read-only"),
    "wrap reversed": (lambda rt, t: rt.wrap(np.ones((2, 3))[::-1]), ValueError, r"\(2, 3\).*not positive"),
    "wrap a list": (lambda rt, t: rt.wrap([1]), TypeError, "wrap: list is not a buffer"),
    "after a number": (lambda rt, t: t.clear(after=5), TypeError, "clear: after= .* got int"),
    "after a tensor": (lambda rt, t: t.free(after=t), TypeError, "free: after= .* got Tensor"),
    "after a mixture": (lambda rt, t: t.to_device(after=[rt.event(), None]), TypeError, "got NoneType"),
    "until a name": (lambda rt, t: t.until("NO_NEED_SYNC"), TypeError, "got 'NO_NEED_SYNC'"),
    "assign an array": (lambda rt, t: t.assign(np.ones(4)), TypeError, "assign: .* is a numpy.ndarray"),
    "equals an array": (lambda rt, t: t.equals(np.ones(4)), TypeError, "equals: .* is a numpy.ndarray"),
    "mark an absent side": (lambda rt, t: rt.empty(1).mark_written(on_device=False), ValueError, "no memory"),
    "stream": (lambda rt, t: t.on_device(stream="default"), TypeError, "got 'default'"),
    "fail with a value": (lambda rt, t: rt.event().set_exception(5), TypeError, "got 5"),
    "make a tensor": (lambda rt, t: at.Tensor([1]), TypeError, "rt.tensor"),
    "make an event": (lambda rt, t: at.WaitEvent(), TypeError, "rt.event"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_argument_raises_at_the_call_and_changes_nothing(rt, mistake):
    call, kind, message = MISTAKES[mistake]
    t = rt.tensor([1, 2, 3, 4], "int32").wait()
    before = rt.stats(), t.sync_status
    with pytest.raises(kind, match=message) as caught:
        call(rt, t)
    assert caught.type is kind
    assert (rt.stats(), t.sync_status) == before
    assert np.asarray(t).tolist() == [1, 2, 3, 4]
    del caught


def test_wrapped_read_only_memory_stays_read_only_in_every_export(rt):
    t = rt.wrap(read_only())
    with t.on_host() as leased:
        for array in (np.asarray(t), np.from_dlpack(t), leased):
            assert not array.flags.writeable


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"device": "tpu"}, ValueError, "unknown device 'tpu'"),
        ({"device": 0}, TypeError, "got 0"),
        ({"host_limit": -1}, ValueError, "host_limit must be at least 0, got -1"),
        ({"host_limit": 1e9}, TypeError, "host_limit must be an integer"),
        ({"device_limit": "lots"}, ValueError, "device_limit='lots'"),
        ({"memory_timeout": -1}, ValueError, "got -1"),
        ({"memory_timeout": float("nan")}, ValueError, "got nan"),
        ({"memory_timeout": "1"}, TypeError, "got '1'"),
        ({"workers": 0}, ValueError, "workers must be at least 1, got 0"),
        ({"workers": 10**6}, ValueError, f"got {10**6}"),
    ],
)
def test_a_runtime_refuses_a_wrong_option(options, kind, message):
    with pytest.raises(kind, match=message):
        at.Runtime(**{"device": "cpu", **options})


def test_each_listed_device_opens_under_its_name():
    devices = {device.name: device for device in at.devices()}
    for name in ("cpu", "emulated"):
        with at.Runtime(devices[name]) as rt:
            assert rt.device == name
    with at.Runtime() as rt:
        assert rt.device in devices and rt.device != "emulated"
