"""The loader over columns: values, memory, files that change, and bad input."""

import asyncio
import os
import threading
import time

import numpy as np
import pytest

import aiotensor as at
from tests.data.column_loaders import counting, epoch

MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]


def images(count, shape=(3, 8, 8)):
    return np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)


def saved(path, array):
    np.save(path, array)
    return path


async def test_batches_come_in_order_and_the_last_may_be_short(rt):
    assert await epoch(counting(rt, 5, 2)) == [[0, 1], [2, 3], [4]]
    assert await epoch(counting(rt, 5, 2, drop_last=True, prefetch=0)) == [[0, 1], [2, 3]]
    assert await epoch(counting(rt, 0, 2, shuffle=True)) == []
    assert [len(counting(rt, 5, 2, drop_last=drop)) for drop in (False, True)] == [3, 2]


async def test_columns_stay_paired_and_are_normalised(rt, tmp_path):
    data = images(1000, (3, 32, 32))
    source = {"x": saved(tmp_path / "x.npy", data), "i": np.arange(1000)}
    convert = {"x": at.Convert("float32", scale=1 / 255, mean=MEAN, std=STD, axis=0)}
    expected = (data / 255 - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1))
    seen = []
    async for batch in at.DataLoader(rt, source, 384, shuffle=True, convert=convert):
        rows = await batch["i"].numpy()
        np.testing.assert_allclose(await batch["x"].numpy(), expected[rows], atol=1e-6)
        seen += rows.tolist()
    assert seen != sorted(seen) == list(range(1000))


async def test_a_batch_is_ready_on_the_device_and_has_no_host_copy(rt):
    async for batch in counting(rt, 10, 4):
        assert batch["i"].ready
        assert batch["i"].sync_status is at.SyncStatus.NEED_SYNC_DEVICE_TO_HOST
    assert rt.stats().host.peak == 0 or rt.device == "cpu"
    assert rt.stats().bytes_to_device == (0 if rt.device == "cpu" else 80)


async def test_a_batch_exports_writable(make_runtime):
    async for batch in counting(make_runtime("cpu"), 4, 4):
        np.from_dlpack(batch["i"])[:] += 1
        assert (await batch["i"].numpy()).tolist() == [1, 2, 3, 4]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "big-endian": lambda a: a.astype(">i4"),
    "reversed rows": lambda a: a[::-1],
    "every other row": lambda a: a[::2],
    "transposed samples": lambda a: a.transpose(0, 2, 1),
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "empty samples": lambda a: a[:, :0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("as_file", [False, True])
def test_any_layout_gives_the_same_values(rt, tmp_path, layout, as_file):
    data = LAYOUTS[layout](np.arange(20 * 40 * 30, dtype=np.int32).reshape(20, 40, 30))
    source = {"x": saved(tmp_path / "x.npy", data) if as_file else data, "i": np.arange(len(data))}
    for batch in at.DataLoader(rt, source, 7, shuffle=True, convert={"x": at.Convert("float64", scale=2)}):
        assert np.array_equal(batch["x"].numpy().wait(), 2.0 * data[batch["i"].numpy().wait()])


def test_a_sample_may_be_larger_than_a_chunk(rt):
    data = images(3, (3, 700, 701))
    (batch,) = at.DataLoader(rt, data, 3, convert=at.Convert("float32", mean=[1, 2, 3], axis=0))
    assert np.array_equal(batch.numpy().wait(), data - np.float32([1, 2, 3]).reshape(3, 1, 1))


async def test_shards_may_differ_in_length_and_between_columns(rt, tmp_path):
    def shards(name, array, cuts):
        return [saved(tmp_path / f"{name}{i}.npy", part) for i, part in enumerate(np.split(array, cuts))]

    source = {"i": shards("i", np.arange(50), [0, 7, 7, 30]), "j": shards("j", -np.arange(50), [25])}
    seen = []
    async for batch in at.DataLoader(rt, source, 8, shuffle=True):
        rows = await batch["i"].numpy()
        assert np.array_equal(rows, -await batch["j"].numpy())
        seen += rows.tolist()
    assert sorted(seen) == list(range(50))


async def test_text_and_objects_come_as_lists(rt, tmp_path):
    names = [saved(tmp_path / "a.npy", ["é", "bb"]), saved(tmp_path / "b.npy", ["cccc"])]
    source = {"name": names, "i": np.arange(3), "extra": np.array([None, {}, 1.5], object)}
    (batch,) = [batch async for batch in at.DataLoader(rt, source, 3, sampler=[2, 0, 1])]
    assert list(batch) == ["name", "i", "extra"]
    assert (batch["name"], batch["extra"]) == (["cccc", "é", "bb"], [1.5, None, {}])


async def test_a_sampler_sets_the_order_and_a_bad_index_fails_its_batch(rt):
    assert await epoch(counting(rt, 5, 2, sampler=[4, 4, -1, 0, 1])) == [[4, 4], [4, 0], [1]]
    batches = aiter(counting(rt, 5, 1, sampler=[0, 9]))
    await anext(batches)
    with pytest.raises(IndexError, match="row 9"):
        await anext(batches)


async def test_columns_go_through_a_collate_of_the_users(rt):
    loader = counting(rt, 4, 2, collate=lambda rows: {"i": np.array([sum(row["i"] for row in rows)])})
    assert await epoch(loader) == [[1], [5]]


# Memory


@pytest.mark.parametrize("count", [500, 5000])
async def test_memory_stays_within_prefetch_plus_two_batches(rt, count):
    async for _ in at.DataLoader(rt, {"x": images(count)}, 50, shuffle=True, prefetch=3):
        await rt.synchronize()
    assert max(rt.stats().host.peak, rt.stats().device.peak) == (3 + 2) * 50 * 192


async def test_kept_batches_stay_intact(rt):
    kept = [batch["i"] async for batch in counting(rt, 1000, 10)]
    assert np.concatenate([await tensor.numpy() for tensor in kept]).tolist() == list(range(1000))


@pytest.mark.parametrize("room", [2, 3, 5])
async def test_prefetch_gives_way_to_the_consumers_own_tensors(limited, room):
    rt = limited(room * 80, memory_timeout=20)
    seen = []
    async for batch in counting(rt, 100, 10, prefetch=8):
        seen += (await batch["i"].clone().numpy()).tolist()
    assert seen == list(range(100))


async def test_one_batch_of_room_is_enough_if_each_is_freed(limited):
    seen = []
    async for batch in counting(limited(80), 50, 10):
        seen += (await batch["i"].numpy()).tolist()
        batch["i"].free()
    assert seen == list(range(50))


async def test_a_batch_that_can_never_fit_says_so(limited):
    with pytest.raises(at.OutOfMemoryError, match="can never fit"):
        await epoch(counting(limited(79), 50, 10))


async def test_a_cancelled_wait_loses_no_batch(limited):
    rt = limited(16)
    hog = await rt.zeros(16, "uint8", on_device=True)
    batches = aiter(counting(rt, 4, 2))
    waiting = asyncio.ensure_future(anext(batches))
    while not rt.stats().pending:
        await asyncio.sleep(0)
    waiting.cancel()
    await asyncio.wait([waiting])
    hog.free()
    assert (await (await anext(batches))["i"].numpy()).tolist() == [0, 1]


async def test_breaking_out_of_many_epochs_leaves_nothing_behind(rt, tmp_path):
    def counts():
        return np.array([len(os.listdir("/dev/fd")), threading.active_count(), len(asyncio.all_tasks())])

    async with at.DataLoader(rt, {"x": saved(tmp_path / "x.npy", images(100))}, 10, shuffle=True) as loader:
        gate = rt.event()  # the loop's one descriptor is made at its first real wait
        asyncio.get_running_loop().call_soon(gate.set_result, None)
        await gate
        before = counts()
        for _ in range(1000):
            async for _ in loader:
                break
        assert len(loader._epochs) < 100
    del _
    assert (counts() <= before).all()  # idle threads of earlier tests may have ended
    assert rt.stats().host.in_use == rt.stats().device.in_use == rt.stats().pending == 0
    with pytest.raises(at.ClosedError):
        aiter(loader)


async def test_other_tasks_get_a_turn_when_batches_are_always_ready(make_runtime):
    turns = []
    loop = asyncio.get_running_loop()
    async for _ in counting(make_runtime("cpu"), 5, 1):
        assert not turns
        turns.append(loop.call_soon(turns.clear))
        time.sleep(0.001)  # the consumer's own work, which never awaits


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ({"text": ["a cat", "a dog"]}, FileNotFoundError, "column 'text' is read as .npy paths"),
        ({"ids": [[[1, 2]], [[3]]]}, ValueError, "column 'ids'.*inhomogeneous"),
        ("arrays.NPZ", at.FormatError, "only .npy files can be mapped"),
        (["0.npy", "1.npy"], TypeError, "shards of a column"),
    ],
)
def test_a_source_that_is_nearly_columns_says_what_is_amiss(make_runtime, source, error, message):
    with pytest.raises(error, match=message):
        at.DataLoader(make_runtime("cpu"), source, 2)


async def test_plain_for_works_under_a_running_loop(rt):
    assert [batch["i"].numpy().wait().tolist() for batch in counting(rt, 3, 2)] == [[0, 1], [2]]


# Files that change


def test_on_error_does_not_excuse_a_column_file_that_a_collate_reads(rt, tmp_path):
    path, excused = saved(tmp_path / "rows.npy", np.arange(4096)), []
    loader = at.DataLoader(rt, path, 1024, collate=np.array, on_error=excused.append)
    os.truncate(path, 200)
    with pytest.raises(at.FormatError, match="truncated"):
        list(loader)
    assert not excused


@pytest.mark.parametrize("cut", [8, 4096 * 5])
async def test_a_file_truncated_during_an_epoch_fails_the_next_batch(rt, tmp_path, cut):
    path = saved(tmp_path / "rows.npy", np.arange(8 * 1024).reshape(8, 1024))
    seen = 0
    with pytest.raises(at.FormatError, match="rows.npy: the file was truncated"):
        async for batch in at.DataLoader(rt, {"x": path}, 1, prefetch=0):
            assert (await batch["x"].numpy())[0, 0] == 1024 * seen
            seen += 1
            if seen == 6:
                os.truncate(path, path.stat().st_size - cut)
    assert seen == 6


async def test_batches_before_a_damaged_shard_come_once_each(rt, tmp_path):
    paths = [saved(tmp_path / f"{i}.npy", np.full((1, 2048), i)) for i in range(9)]
    loader = at.DataLoader(rt, {"x": paths}, 1)
    for index in (5, 6):
        os.truncate(paths[index].rename(tmp_path / f"moved{index}"), 0)  # only the fault can tell now
    seen = []
    with pytest.raises(at.FormatError, match="5.npy: part of the file could not be read"):
        async for batch in loader:
            seen.append((await batch["x"].numpy())[0, 0])
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("values", [[1, 2], ["a", "b"]])
async def test_a_rewritten_file_is_an_error_and_a_replaced_one_is_not(rt, tmp_path, values):
    path = saved(tmp_path / "x.npy", values)
    os.utime(path, (0, 0))
    loader = at.DataLoader(rt, path, 2)
    np.save(path, values[::-1])
    with pytest.raises(at.FormatError, match="x.npy: the file was changed"):
        await anext(aiter(loader))

    loader = at.DataLoader(rt, path, 2)
    saved(tmp_path / "new.npy", values).replace(path)
    batch = await anext(aiter(loader))
    assert list(batch if isinstance(batch, list) else await batch.numpy()) == values[::-1]


def test_thousands_of_shards_need_no_descriptors(make_runtime, tmp_path):
    resource = pytest.importorskip("resource")
    paths = [saved(tmp_path / "x.npy", [7])] * 5000
    rt, limits = make_runtime(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert (
            sum(
                batch["x"].numpy().wait().sum()
                for batch in at.DataLoader(rt, {"x": paths}, 512, shuffle=True)
            )
            == 35000
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_data_larger_than_memory_is_read_page_by_page(rt, tmp_path, monkeypatch):
    monkeypatch.setattr("aiotensor.batches.stored.usable_memory", lambda: 1000)
    data = images(100)
    for batch in at.DataLoader(
        rt, {"x": saved(tmp_path / "x.npy", data), "i": np.arange(100)}, 32, shuffle=True
    ):
        assert np.array_equal(batch["x"].numpy().wait(), data[batch["i"].numpy().wait()])


# Bad input


def test_bad_files_are_refused_at_the_call(rt, tmp_path):
    short = saved(tmp_path / "short.npy", np.arange(100))
    os.truncate(short, 500)
    (tmp_path / "empty.npy").touch()
    ints, floats = saved(tmp_path / "ints.npy", [1]), saved(tmp_path / "floats.npy", [1.0])
    for column, error, message in [
        (tmp_path / "missing.npy", FileNotFoundError, "missing.npy"),
        (short, at.FormatError, "short.npy is truncated"),
        (tmp_path / "empty.npy", at.FormatError, "empty.npy"),
        (tmp_path, IsADirectoryError, tmp_path.name),
        (saved(tmp_path / "objects.npy", np.array([{}])), at.FormatError, "pickled"),
        (saved(tmp_path / "scalar.npy", 1), ValueError, "0-d"),
        ([ints, floats], ValueError, "floats.npy has samples of shape .* and dtype float64"),
        ([], ValueError, "empty list"),
        (np.zeros(3, "datetime64[s]"), TypeError, "datetime64"),
    ]:
        with pytest.raises(error, match=message):
            at.DataLoader(rt, {"x": column}, 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"source": {"a": np.zeros(3), "b": np.zeros(4)}}, ValueError, "'a': 3, 'b': 4"),
        ({"source": {}}, ValueError, "no columns"),
        ({"source": 5}, TypeError, "got int"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1, got 0"),
        ({"batch_size": 2.5}, TypeError, "batch_size must be an integer, got 2.5"),
        ({"prefetch": -1}, ValueError, "prefetch"),
        ({"seed": 2**64}, ValueError, "seed"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank 2 must be below world_size 2"),
        ({"uneven": "pad"}, ValueError, "'pad'"),
        ({"sampler": [0], "shuffle": True}, ValueError, "sampler"),
        ({"convert": {"y": at.Convert()}}, ValueError, "convert names 'y'"),
        ({"convert": {"x": "float32"}}, TypeError, "at.Convert"),
        ({"convert": {"x": at.Convert(mean=[1, 2], axis=0)}}, ValueError, "mean has 2 values, but axis 0"),
        ({"convert": {"x": at.Convert(mean=MEAN, axis=3)}}, ValueError, "no axis 3"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(rt, options, error, message):
    with pytest.raises(error, match=message):
        at.DataLoader(rt, **{"source": {"x": images(4)}, "batch_size": 2, **options})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mean": MEAN}, ValueError, "axis="),
        ({"std": [1, 0], "axis": 0}, ValueError, "zero"),
        ({"dtype": "int8", "scale": 2}, TypeError, "int8"),
        ({"mean": float("nan")}, ValueError, "finite"),
        ({"scale": [1, 2]}, TypeError, "one number"),
        ({"dtype": "U3"}, TypeError, "not supported"),
    ],
)
def test_a_bad_conversion_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        at.Convert(**options)
