import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiotensor as at

SIDES = [False, True]


def table(rows=16, width=8, dtype="int32", start=0):
    return np.arange(start, start + rows * width).reshape(rows, width).astype(dtype)


def values(tensor):
    return tensor.numpy().wait(30)


def crossed(rt):
    return np.array([rt.stats().bytes_to_device, rt.stats().bytes_to_host])


@pytest.mark.parametrize("target_side", SIDES)
@pytest.mark.parametrize("source_side", SIDES)
def test_only_the_picked_rows_cross(rt, source_side, target_side):
    source = rt.tensor(table(), on_device=source_side).wait()
    target = rt.tensor(table(start=1000), on_device=target_side).wait()
    before = crossed(rt)
    assert target.copy_from(source, index=[9, 2, 3, -1], source_index=[0, 7, 8, 0]).wait(30) is target
    moved = 4 * 32 * (rt.device != "cpu")
    assert (crossed(rt) - before).tolist() == [
        moved * (target_side > source_side),
        moved * (source_side > target_side),
    ]
    expected = table(start=1000)
    expected[[9, 2, 3, -1]] = table()[[0, 7, 8, 0]]
    assert_array_equal(values(target), expected)


@pytest.mark.parametrize("target_side", SIDES)
@pytest.mark.parametrize("source_side", SIDES)
def test_only_the_picked_rows_cross_between_runtimes(make_runtime, source_side, target_side):
    one, other = make_runtime(), make_runtime()
    gate = one.event()
    source = one.tensor(table(), on_device=source_side).wait()
    source[5].fill(-1, after=gate)
    target = other.zeros((16, 8), "int32", on_device=target_side)
    before = crossed(one)
    copied = target.copy_from(source, index=[1, 12, 4], source_index=[5, 3, 15])
    source.clear()
    gate.set_result()
    copied.wait(30)
    moved = 3 * 32 * (one.device != "cpu")
    assert (crossed(one) - before).tolist() == [0, moved * source_side]
    assert crossed(other).tolist() == [moved * target_side, 0]
    expected = np.zeros((16, 8), "int32")
    expected[1], expected[[12, 4]] = -1, table()[[3, 15]]
    assert_array_equal(values(target), expected)


def test_a_later_sync_moves_only_the_written_rows(rt):
    target = rt.tensor(table())
    target.to_device()
    target.copy_from(table(2), index=[3, 11])
    target.to_host().wait(30)
    assert rt.stats().bytes_to_host == 2 * 32 * (rt.device != "cpu")


@pytest.mark.parametrize("on_device", SIDES)
@pytest.mark.parametrize(
    "array",
    [table(), table(dtype="float16"), table(dtype=">i4"), table(32, 16)[::-2, ::2], table(8, 16).T],
    ids=["plain", "converted", "swapped", "strided", "transposed"],
)
def test_gathers_and_scatters_from_any_array(rt, array, on_device):
    gathered = rt.empty((4, 8), "int32", on_device=on_device)
    gathered.copy_from(array, source_index=np.array([15, 1, 2, 15], "uint8"))
    assert_array_equal(values(gathered), array[[15, 1, 2, 15]])
    scattered = rt.zeros((16, 8), "float64", on_device=on_device)
    scattered.copy_from(gathered, index=range(12, 0, -3))
    expected = np.zeros((16, 8))
    expected[12:0:-3] = array[[15, 1, 2, 15]]
    assert_array_equal(values(scattered), expected)


@pytest.mark.parametrize("on_device", SIDES)
def test_overlapping_views_give_what_numpy_gives(rt, on_device):
    rng = np.random.default_rng(0)
    model = table().reshape(-1)
    tensor = rt.tensor(model.copy(), on_device=on_device)
    for step in range(200):
        first, second = rng.choice([0, 0, 0, 3, 8, 32], 2)
        count = rng.integers(0, 8)
        index, source_index = rng.integers(-12, 12, (2, count))
        target, source = (tensor[start : start + 96].reshape((12, 8)) for start in (first, second))
        target.copy_from(source, index=index, source_index=source_index)
        rows = model[second : second + 96].reshape(12, 8)[source_index]
        model[first : first + 96].reshape(12, 8)[index] = rows
        tensor[step % 128].fill(-step)  # or the rows would soon all be alike
        model[step % 128] = -step
        if step % 20 == 0:
            assert_array_equal(values(tensor), model)
    assert_array_equal(values(tensor), model)


def test_a_wrapped_array_may_be_its_own_source(rt):
    array = table()
    rt.wrap(array).copy_from(array, source_index=np.arange(16)[::-1]).wait(30)
    assert_array_equal(array, table()[::-1])


@pytest.mark.parametrize("on_device", SIDES)
def test_other_rows_of_one_tensor_need_no_spare_memory(limited, on_device):
    expected = table()
    tensor = limited(expected.nbytes).tensor(table(), on_device=on_device)
    tensor.copy_from(tensor, index=[0, 9], source_index=[4, 1])
    expected[[0, 9]] = expected[[4, 1]]
    assert_array_equal(values(tensor), expected)


def test_rows_that_are_not_picked_neither_wait_nor_fail(rt):
    gate = rt.event()
    source, target = rt.tensor(table()), rt.zeros((16, 8), "int32")
    source[2].clear(after=gate)
    target[2].clear(after=gate)
    target.copy_from(source, index=[1, 3], source_index=[3, 1]).wait(30)
    gate.set_exception(KeyError("lost"))
    target.copy_from(source, index=[5], source_index=[2])
    for failed in target[2], target[5]:
        with pytest.raises(at.DependencyError):
            failed.wait(30)
    assert_array_equal(values(target[3:5]), [table()[1], [0] * 8])


def test_the_indices_may_be_changed_after_the_call(rt):
    gate, index = rt.event(), np.array([0, 2])
    target = rt.zeros(3, "int8")
    target.copy_from([5, 6], index=index, after=gate)
    index[:] = 1
    gate.set_result()
    assert values(target).tolist() == [5, 0, 6]


def test_a_bad_index_raises_at_the_call_and_queues_nothing(rt):
    target, source = rt.tensor(table(4)).wait(), table(2)
    for error, message, indices in [
        (IndexError, "index has row 4, out of range for 4 rows", {"index": [0, 4]}),
        (IndexError, "row -5", {"index": [0, -5]}),
        (IndexError, "row 18446744073709551615", {"index": np.array([0, 2**64 - 1], "uint64")}),
        (IndexError, "source_index has row 2", {"index": [0], "source_index": [2]}),
        (ValueError, "2 rows to copy from, but 3 to copy to", {"index": [0, 1, 2]}),
        (ValueError, "1 rows to copy from, but 4", {"source_index": [0]}),
        (ValueError, "one-dimensional", {"index": [[0, 1]]}),
        (TypeError, "integers", {"index": [0.0, 1.0]}),
        (TypeError, "integers", {"index": [True, False]}),
    ]:
        with pytest.raises(error, match=message):
            target.copy_from(source, **indices)
    for other in table(2, 7), np.int32(1):
        with pytest.raises(ValueError, match="indices pick rows"):
            target.copy_from(other, index=[0, 1])
    assert rt.stats().pending == 0
    assert_array_equal(values(target), table(4))


def test_no_rows_and_rows_of_no_bytes(rt):
    target = rt.tensor(table())
    target.copy_from(table(0), index=[]).wait(30)
    assert_array_equal(values(target), table())
    rt.empty((4, 0)).copy_from(rt.empty((2, 0)), index=[3, 1]).wait(30)
    target.free()
    with pytest.raises(at.ClosedError):
        target.copy_from(table(0), index=[])


def test_a_hundred_thousand_rows_are_one_operation(rt):
    rng = np.random.default_rng(1)
    array = table(200_000, 4)
    index, source_index = rng.permutation(200_000)[:100_000], rng.integers(0, 200_000, 100_000)
    source, target = rt.tensor(array).wait(), rt.zeros(array.shape, "int32", on_device=True).wait()
    gate = rt.event()
    target.copy_from(source, index=index, source_index=source_index, after=gate)
    assert rt.stats().pending == 1
    gate.set_result()
    expected = np.zeros_like(array)
    expected[index] = array[source_index]
    assert_array_equal(values(target), expected)


@pytest.mark.parametrize("rows", [2, 5000], ids=["dense", "sparse"])
async def test_a_source_row_is_not_read_if_a_later_pair_overwrites_it(rt, rows):
    source, target, gate = rt.full((2, 4), 7), rt.zeros((rows, 4)), rt.event()
    spoilt = source[0].fill(1, after=gate)
    await target.copy_from(source, index=[1, 1])
    gate.set_exception(ValueError("planted"))
    await target.copy_from(source, index=[0, 0], source_index=[0, 1])
    assert (await target[:2].numpy() == 7).all()
    for event in (spoilt, target.copy_from(source, index=[0, 0], source_index=[1, 0])):
        with pytest.raises(at.DependencyError, match="planted"):
            await event


async def test_pairs_that_are_overwritten_take_no_room_in_an_overlapping_copy(limited):
    array = np.arange(256, dtype=np.float32).reshape(4, 64)
    tensor = limited(array.nbytes + 2 * array[0].nbytes, memory_timeout=0).tensor(array)
    await tensor.copy_from(tensor, index=[0, 1] * 50, source_index=[3, 2] * 49 + [1, 0])
    assert_array_equal(await tensor.numpy(), array[[1, 0, 2, 3]])
