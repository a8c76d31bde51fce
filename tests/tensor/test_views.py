"""Views alias exactly their own bytes, and copies give what NumPy gives, however they overlap."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

import aiotensor as at

both_sides = pytest.mark.parametrize("on_device", [False, True])


def test_a_tensor_describes_itself_as_an_array_does(rt):
    t = rt.empty((5, 2, 3), "bfloat16")[1:]
    assert (t.shape, t.ndim, t.size, t.itemsize, t.nbytes, t.byte_offset) == ((4, 2, 3), 3, 24, 2, 48, 12)
    assert t.dtype == np.dtype(ml_dtypes.bfloat16) and len(t) == 4
    assert [rt.empty(shape).shape for shape in (3, np.int64(3), [2, 0], ())] == [(3,), (3,), (2, 0), ()]
    assert rt.empty(1).dtype == rt.zeros(1).dtype == rt.full(1, 1).dtype == np.float32


def test_tensors_are_hashed_and_compared_by_identity(rt):
    t = rt.zeros(2)
    twin = t[:]
    assert t != twin and t.id != twin.id and len({t, twin, t}) == 2


GRID = np.arange(24, dtype=np.int32).reshape(2, 3, 4)


@both_sides
async def test_tensor_copies_data_of_any_layout(rt, on_device):
    layouts = [GRID.T, GRID[::-1, :, ::2], np.broadcast_to(GRID, (2, 2, 3, 4)), GRID.astype(">i4"), GRID[:0]]
    for data in (GRID, *layouts, [[1, 2], [3, 4]], 2.5, True, np.float16(1)):
        for dtype in (None, "float32"):
            expected = np.asarray(data, dtype)
            values = await rt.tensor(data, dtype, on_device=on_device).numpy()
            assert values.dtype == expected.dtype.newbyteorder("=") and np.array_equal(values, expected)


async def test_a_copy_is_independent_of_its_source(rt):
    array = np.ones(2)
    t = await rt.tensor(array)
    copy = rt.tensor(t)
    array[:] = 2
    t[0].clear()
    assert ((await t.numpy()).tolist(), (await copy.numpy()).tolist()) == ([0, 1], [1, 1])


@both_sides
@pytest.mark.parametrize("offset", [1, 4, 129])
async def test_clearing_a_view_three_deep_changes_only_its_bytes(rt, on_device, offset):
    for length in (0, 1, 67):
        t = rt.full(1024, 255, "uint8", on_device=on_device)
        view = t.view(800, byte_offset=offset).view(400, byte_offset=offset).view(length, byte_offset=offset)
        assert view.byte_offset == 3 * offset
        await view.clear()
        assert np.flatnonzero(await t.numpy() == 0).tolist() == list(range(3 * offset, 3 * offset + length))


@both_sides
async def test_fill_sets_each_element_whatever_its_width(rt, on_device):
    cases = [("bool", True), ("int16", -2), ("bfloat16", 1.5), ("float8_e4m3fn", 2), ("uint64", 2**64 - 2)]
    for dtype, value in [*cases, ("complex128", 1 - 2j)]:
        t = rt.zeros(9, dtype, on_device=on_device)
        t[1:-1].fill(value)
        assert (await t.numpy()).tolist() == [0, *[value] * 7, 0]


@both_sides
@pytest.mark.parametrize("size", [9, (5 << 20) + 3])
async def test_overlapping_copies_give_what_numpy_gives(rt, on_device, size):
    model = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    t = await rt.tensor(model, on_device=on_device)
    for target, source in [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:]), (np.s_[:], np.s_[:])]:
        t[target].copy_from(t[source])
        model[target] = model[source]
        assert np.array_equal(await t.numpy(), model)


@both_sides
async def test_a_conversion_may_overlap_its_source(rt, on_device):
    values = np.arange(4096).astype(np.uint8)
    t = rt.tensor(values, on_device=on_device)
    wide = t.view(1024, "int32")
    assert np.array_equal(await (await wide.copy_from(t[:1024])).numpy(), values[:1024])


async def test_a_source_array_may_be_an_export_of_the_target(rt):
    t = await rt.tensor(np.arange(1000))
    await t.copy_from(np.asarray(t)[::-1])
    assert np.array_equal(await t.numpy(), np.arange(1000)[::-1])


@both_sides
async def test_copy_from_converts_as_astype_does(rt, on_device):
    values = np.array([-1.75, 0, 2.5, 100])
    for dtype in ("bool", "int8", "float16", "bfloat16", "complex64"):
        t = rt.empty(4, dtype, on_device=on_device)
        for source in (values, rt.tensor(values), rt.tensor(values, on_device=True)):
            t.clear()
            t.copy_from(source)
            assert np.array_equal(await t.numpy(), values.astype(t.dtype))


async def test_indexing_and_reshaping_alias_as_in_numpy(rt):
    t = rt.tensor(GRID)
    for key in (0, -1, np.int8(1), np.s_[1:], np.s_[:-1], np.s_[5:], np.s_[1:0], np.s_[-9:9]):
        assert np.array_equal(await t[key].numpy(), GRID[key])
    assert [t.reshape(shape).shape for shape in (24, -1, (4, -1))] == [(24,), (24,), (4, 6)]
    assert [row.byte_offset for row in t] == [0, 48]
    t.reshape(-1)[23].fill(-1)
    assert (await t[1][2][3].numpy()).item() == -1


async def test_a_view_may_reinterpret_the_bytes(rt):
    t = rt.tensor([0, 1], "float32")
    assert (await t.view((), "uint32", 4).numpy()).item() == 0x3F800000


async def test_assign_rebinds_one_handle(rt):
    t, other = rt.zeros(4), rt.full((1, 2), 7, "int8")
    earlier = t[:]
    assert t.assign(other) is t
    assert (t.shape, t.dtype) == ((1, 2), np.int8) and t.is_alias(other) and t != other
    t.fill(8)
    assert ((await other.numpy()).tolist(), (await earlier.numpy()).tolist()) == ([[8, 8]], [0] * 4)


def test_is_alias_needs_the_same_bytes_shape_and_dtype(rt):
    t = rt.zeros(4)
    assert t.is_alias(t[:]) and t[1:].is_alias(t.view(3, byte_offset=4))
    assert not any(t.is_alias(other) for other in (t.clone(), t.reshape((2, 2)), t.view(4, "int32"), t[:3]))
    assert not t[:2].is_alias(t[2:])


async def test_a_comparison_that_reads_no_values_is_refused(rt):
    zeros, ones = rt.zeros(3), rt.full(3, 1)
    for unequal in (ones, ones[1:]):
        with pytest.raises(TypeError, match="await it"):
            bool(event := zeros.equals(unequal))
        await ones.fill(1, after=event)
        assert await asyncio.gather(asyncio.wait_for(event, 30)) == [False]
    with pytest.raises(TypeError, match="numpy"):
        _ = ones[0] == 1
    assert ones == ones != zeros and [None, zeros, ones].index(ones) == 2


@both_sides
async def test_equals_needs_the_same_shape_dtype_and_values(rt, on_device):
    t = rt.zeros(1 << 19, on_device=on_device)
    other = rt.full(t.shape, -0.0)
    same = t.equals(other)
    other[-1].fill(1)
    assert await same is True
    for unequal in (other, t.reshape((2, -1)), t.view(t.shape, "int32")):
        assert await t.equals(unequal) is False
    nan = rt.full(1, np.nan, on_device=on_device)
    assert not await nan.equals(nan)


@both_sides
async def test_a_tensor_of_no_elements_does_everything_and_takes_no_memory(limited, on_device):
    rt = limited(0)
    t = rt.zeros((0, 3), on_device=on_device)
    await (await t.clone().copy_from(t.astype("int8"))).to_device(keep_host=False)
    async with t.on_host(write=True) as array:
        assert array.shape == np.asarray(t).shape == (await t.numpy()).shape == (0, 3)
    assert await t.equals(t) and t.sync_status is at.SyncStatus.NO_NEED_SYNC
    await t.free()
