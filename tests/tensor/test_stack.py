import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiotensor as at


def values(tensor):
    return tensor.numpy().wait(30).tolist()


@pytest.mark.parametrize("on_device", [False, True])
def test_samples_come_from_anywhere(rt, make_runtime, on_device):
    samples = [
        np.array([0, 1]),
        np.array([3, 0, 2])[::-2],
        np.array([4, 5], ">i8"),
        [6, 7],
        rt.tensor([8, 9]),
        rt.tensor([10, 11], on_device=True),
        make_runtime().tensor([12, 13], on_device=True),
    ]
    stacked = rt.stack(iter(samples), on_device=on_device)
    assert_array_equal(stacked.numpy().wait(30), np.arange(14).reshape(7, 2), strict=True)
    status = at.SyncStatus.NEED_SYNC_DEVICE_TO_HOST if on_device else at.SyncStatus.NEED_SYNC_HOST_TO_DEVICE
    assert stacked.sync_status is status


def test_scalars_and_empty_samples(rt):
    assert values(rt.stack([1.5, 2.5])) == [1.5, 2.5]
    assert rt.stack([np.zeros((0, 3))] * 2).wait().shape == (2, 0, 3)
    assert rt.stack([[], []], pad_value=0).wait().shape == (2, 0)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("dtype", ["int8", ml_dtypes.bfloat16, "float32", "int64", "complex128"])
def test_padding(rt, dtype, on_device):
    samples = [np.ones((length, 2), dtype) for length in (1, 3, 0)]
    stacked = rt.stack([rt.tensor(samples[0]), *samples[1:]], pad_value=-100, on_device=on_device)
    expected = np.full((3, 3, 2), -100, dtype)
    expected[0, :1] = expected[1] = 1
    assert_array_equal(stacked.numpy().wait(30), expected, strict=True)


def test_an_empty_list_takes_the_dtype_of_the_others(rt):
    stacked = rt.stack([[], [1, 2], (3,)], pad_value=-1)
    assert (stacked.dtype, values(stacked)) == (np.int64, [[-1, -1], [1, 2], [3, -1]])


def test_it_takes_the_values_in_call_order(rt):
    gate, later = rt.event(), rt.event()
    sample = rt.full(2, 1, "int8", after=gate)
    stacked = rt.stack([sample, sample], after=later)
    sample.fill(2)
    gate.set_result()
    assert not stacked.ready
    later.set_result()
    assert (values(stacked), values(sample)) == ([[1, 1], [1, 1]], [2, 2])


def test_a_failed_sample_fails_the_result_alone(rt):
    gate, good = rt.event(), rt.tensor([1.0])
    stacked = rt.stack([good, rt.zeros(1, "float64", after=gate)])
    gate.set_exception(KeyError("lost"))
    with pytest.raises(at.DependencyError, match="lost"):
        stacked.wait(30)
    assert values(good) == [1]


def test_wrong_samples_raise_at_the_call(limited):
    rt = limited(1024)
    for error, message, samples, pad_value in [
        (ValueError, "no samples", [], None),
        (TypeError, "sample 1 is float64, but sample 0 is int64", [[1], [1.5]], None),
        (ValueError, "pad_value=", [[1], [1, 2]], None),
        (ValueError, "first axis", [[[1]], [[1, 2]]], 0),
        (ValueError, "sample 1 is a single number", [[1], 1], 0),
        (ValueError, "does not fit in uint8", [np.zeros(1, "uint8")], -1),
        (TypeError, "one number", [[1]], [0]),
        (TypeError, "not supported", ["text"], None),
        (TypeError, "got dict; pass its values", {0: [5], 1: [6]}, None),
        (at.OutOfMemoryError, "never fit", [np.zeros(100)] * 2, None),
    ]:
        with pytest.raises(error, match=message):
            rt.stack(samples, pad_value=pad_value)
    assert rt.stats().pending == 0
