"""Copies, fills, conversions and gathers give NumPy's answers, with and without vector instructions."""

import functools
import os
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest

import aiotensor as at
from aiotensor._native.kernels.features import vector_instructions

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
FLOAT8S = [
    f"float8_{name}"
    for name in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
]
REALS = ["bool", *INTEGERS, *FLOATS, *FLOAT8S]
DTYPES = [*REALS, "complex64", "complex128"]
PORTABLE = os.environ.get("AIOTENSOR_PORTABLE") == "1"


@pytest.fixture(scope="module")
def rt():
    with at.Runtime("cpu") as runtime:
        yield runtime


def astype(array, dtype):
    with warnings.catch_warnings(action="ignore"):
        try:
            return array.astype(dtype)
        except TypeError:  # ml_dtypes has no direct cast for the pair
            return array.astype("float32").astype(dtype)


def random_bits(dtype, count):
    return (
        np.random.default_rng(count).integers(0, 256, count * np.dtype(dtype).itemsize, "uint8").view(dtype)
    )


@functools.cache
def hard_values(name):
    """Every value of a narrow type. Of a wide one: ties of the narrow floats, their neighbours, and noise."""
    dtype = np.dtype(name)
    if name == "bool":
        return np.arange(67) % 3 == 0
    if dtype.kind == "c":
        parts = hard_values(f"float{dtype.itemsize * 4}")
        return np.stack([parts, np.roll(parts, 1)], axis=1).view(dtype).ravel()
    unsigned = np.dtype(f"u{dtype.itemsize}")
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(unsigned).view(dtype)
    if dtype.kind == "f":
        ties = np.concatenate([np.arange(0, 2**32, 2**18), np.arange(0, 2**32, 2**12)[::251]])
        centres = astype(ties.astype("uint32").view("float32"), dtype).view(unsigned)
    else:
        shifts = np.arange(8 * dtype.itemsize - 8, dtype=unsigned)
        centres = (np.arange(512, dtype=unsigned)[:, None] << shifts).ravel()
    return np.concatenate([centres, centres + 1, centres - 1, random_bits(unsigned, 1001)]).view(dtype)


def has_defined_cast(values, target):
    """NumPy's answer for a float that an integer cannot hold depends on the processor."""
    if target not in INTEGERS or values.dtype.name not in ("float16", "float32", "float64", *DTYPES[-2:]):
        return np.ones(len(values), bool)
    limits, reals = np.iinfo(target), astype(values.real, "float64")
    return (reals >= limits.min) & (reals < limits.max + 1)


def assert_same_bits(actual, expected, label=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(
            *(np.frombuffer(x.tobytes(), "uint8") for x in (actual, expected)), label
        )


def load(rt, samples, convert=None):
    loader = at.DataLoader(rt, {"x": samples}, len(samples), convert=convert and {"x": convert})
    (batch,) = [batch["x"].numpy().wait() for batch in loader]
    return batch


@pytest.mark.parametrize("source", DTYPES)
def test_astype_matches_numpy_bit_for_bit(rt, source):
    values = hard_values(source)
    tensor = rt.tensor(values)
    for target in DTYPES:
        defined = has_defined_cast(values, target)
        converted = tensor.astype(np.dtype(target)).numpy().wait()
        assert_same_bits(converted[defined], astype(values, target)[defined], f"{source} to {target}")


@pytest.mark.parametrize("target", ["float16", "bfloat16", "float64", "int32", "float8_e4m3fn"])
def test_conversion_handles_every_tail(rt, target):
    for count in range(1, 70):
        values = np.linspace(-100, 100, count, dtype="float32")
        assert_same_bits(rt.tensor(values).astype(np.dtype(target)).numpy().wait(), values.astype(target))


@pytest.mark.parametrize("dtype", ["datetime64[s]", "U3", object])
def test_an_unsupported_dtype_is_named(rt, dtype):
    with pytest.raises(TypeError) as caught:
        rt.tensor(np.zeros(3, dtype))
    assert str(np.dtype(dtype)) in str(caught.value)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "transposed": lambda a: a.reshape(-1, 70).T,
    "channels last": lambda a: a.transpose(1, 2, 0),
    "reversed": lambda a: a[::-1, ::-1, ::-1],
    "stepped": lambda a: a[::2, 1::3, ::-5],
    "cropped": lambda a: a[:, 3:-3, 5:-5],
    "broadcast": lambda a: np.broadcast_to(a[:, :1, :, None], (3, 4, 70, 5)),
    "scalar": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:, :0],
    "unaligned": lambda a: np.frombuffer(b"-" + a.tobytes(), a.dtype, offset=1),
    "odd strides": lambda a: np.ndarray(50, a.dtype, np.frombuffer(a.tobytes(), "uint8"), 0, a.itemsize + 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_packed_in_c_order(rt, layout):
    for dtype in ("uint8", "bfloat16", "float32", "int64", "complex128"):
        array = LAYOUTS[layout](random_bits(dtype, 3 * 90 * 70).reshape(3, 90, 70))
        assert_same_bits(rt.tensor(array).numpy().wait(), array, dtype)
        assert_same_bits(rt.tensor(array, "float16").numpy().wait(), astype(array, "float16"), dtype)


@pytest.mark.parametrize("dtype", ["int16", "float32", "float64", "complex64", "complex128"])
def test_the_other_byte_order_is_swapped(rt, dtype):
    native = random_bits(dtype, 6000).reshape(60, 100)
    swapped = native.byteswap().view(native.dtype.newbyteorder())
    assert_same_bits(rt.tensor(swapped).numpy().wait(), native)
    assert_same_bits(rt.tensor(swapped.T).numpy().wait(), native.T)


def test_a_strided_array_may_be_cut_into_chunks_anywhere(rt):
    array = random_bits("int32", 101 * 103 * 107).reshape(101, 103, 107).transpose(2, 0, 1)[::-1]
    assert_same_bits(rt.tensor(array).numpy().wait(), array)


@pytest.mark.parametrize("nbytes", [1, 63, 64, 65, 255, 321, 4097, (33 << 20) + 5])
def test_a_copy_writes_its_range_and_nothing_else(rt, nbytes):
    source = np.resize(random_bits("uint8", 251), nbytes)
    for offset in (0, 1, 16, 63) if nbytes < 1 << 20 else (17,):
        tensor = rt.zeros(nbytes + 128, "uint8")
        tensor[offset : offset + nbytes].copy_from(source)
        assert_same_bits(tensor.numpy().wait(), np.pad(source, (offset, 128 - offset)))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint8", 7), ("int16", -2), ("float32", 0.1), ("float64", 0.1), ("complex128", 0.1 - 3j)],
)
def test_a_fill_writes_its_range_and_nothing_else(rt, dtype, value):
    for start, count in [(0, 1), (1, 3), (3, 64), (5, 1001), (1, 300_001)]:
        tensor = rt.zeros(start + count + 70, dtype)
        tensor[start : start + count].fill(value)
        assert_same_bits(tensor.numpy().wait(), np.pad(np.full(count, value, dtype), (start, 70)))


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 63, 64, 256, 1000, 5000])
def test_rows_of_any_width_are_gathered(rt, width):
    samples = random_bits("uint8", 40 * width).reshape(40, width)
    assert_same_bits(load(rt, samples), samples)
    for target in ("float32", "bfloat16", "int64"):
        assert_same_bits(load(rt, samples, at.Convert(target)), samples.astype(target))


@pytest.mark.parametrize("target", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((3, 32, 32), 0),
        ((3, 17, 19), 0),
        ((17, 19, 3), 2),
        ((9, 9, 4), 2),
        ((4, 5, 7), 1),
        ((2, 3, 301), 1),
        ((70,), 0),
    ],
)
def test_normalising_is_one_float32_multiply_and_one_add(rt, shape, axis, target):
    rng = np.random.default_rng(0)
    mean, std = rng.uniform(0.2, 0.6, (2, shape[axis]))
    spread = (-1,) + (1,) * (len(shape) - axis - 1)
    gain, bias = (x.reshape(spread).astype("float32") for x in (0.25 / std, -mean / std))
    convert = at.Convert(target, scale=0.25, mean=mean, std=std, axis=axis)
    for source in ("uint8", "int8", "uint16", "int16", "float16", "float32"):
        least, most = (0, 40_000) if source == "uint16" else (-300, 300)  # the results must fit in float16
        samples = rng.integers(least, most, (5, *shape)).astype(source)
        expected = astype(samples.astype("float32") * gain + bias, target)
        assert_same_bits(load(rt, samples, convert), expected, source)


def test_a_long_row_keeps_its_channels_across_chunks(rt):
    samples = random_bits("uint8", 2 * 701 * 703 * 3).reshape(2, 701, 703, 3)
    mean = np.array([1, 20, 300], "float32")
    assert_same_bits(load(rt, samples, at.Convert("float32", mean=mean, axis=2)), samples - mean)
    planar = samples.reshape(2, 3, 701, 703)
    assert_same_bits(load(rt, planar, at.Convert("float32", mean=mean, axis=0)), planar - mean[:, None, None])


@pytest.mark.parametrize("source", REALS)
def test_any_real_type_is_normalised_to_any_float(rt, source):
    samples = np.random.default_rng(1).uniform(1, 15, (3, 600)).astype(source)
    expected = (samples.astype("float64") * 3 + 2) / 7
    for target in FLOATS:
        batch = load(rt, samples, at.Convert(target, scale=3, mean=-2, std=7))
        assert batch.dtype == target
        np.testing.assert_allclose(
            batch.astype("float64"), expected, rtol=3 * float(ml_dtypes.finfo(target).eps)
        )


@pytest.mark.parametrize("source", ["int32", "uint32", "int64", "uint64", "float64"])
def test_a_large_mean_does_not_cost_a_wide_source_its_low_bits(rt, source):
    offsets = np.arange(100).reshape(2, 50)
    batch = load(rt, (offsets + 2**30).astype(source), at.Convert("float32", mean=2**30))
    assert_same_bits(batch, offsets.astype("float32"))


def test_a_scale_beyond_float32_still_applies(rt):
    samples = np.full((2, 9), 2.0**-100, "float32")
    assert (load(rt, samples, at.Convert("float32", scale=2.0**140)) == 2.0**40).all()


def test_the_portable_loops_pass_these_tests_too():
    if PORTABLE:
        assert vector_instructions() == "portable"
        return
    if vector_instructions() == "portable":
        pytest.skip("this processor has run nothing else")
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(
        command, env=os.environ | {"AIOTENSOR_PORTABLE": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
