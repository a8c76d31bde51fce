"""Pad gives the same batches from every kind of source, and never changes a value silently."""

import os
import pickle

import numpy as np
import pyarrow as pa
import pytest

import aiotensor as at
from tests.tables.batches import epoch, padded, rows, token_lists

LISTS = token_lists(50)
OPTIONS = [
    {},
    {"value": -100, "side": "left"},
    {"length": 4, "truncate": True},
    {"value": 258, "length": 5, "truncate": True, "side": "left"},
    {"multiple": 8},
]


def arrow(kind):
    whole = pa.array([[7, 7], *LISTS], kind)
    return pa.table({"ids": pa.chunked_array([whole[1:4], whole[4:4], whole[4:]]), "row": np.arange(50)})


SOURCES = {
    "list": lambda: arrow(pa.list_(pa.int32())),
    "large list": lambda: arrow(pa.large_list(pa.int64())),
    "list view": lambda: arrow(pa.list_view(pa.int32())),
    "frame": lambda: arrow(pa.list_(pa.int32())).to_pandas(),
    "a column of lists": lambda: {"ids": LISTS, "row": np.arange(50)},
    "a column of arrays": lambda: {"ids": [np.array(ids, "int32") for ids in LISTS], "row": np.arange(50)},
    "python lists": lambda: [{"ids": ids, "row": row} for row, ids in enumerate(LISTS)],
    "strided arrays": lambda: [{"ids": np.repeat(ids, 2)[::2], "row": row} for row, ids in enumerate(LISTS)],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_lists_are_padded_and_masked(rt, kind):
    for options in OPTIONS:
        convert = {"ids": at.Pad(**options, mask="mask")}
        batches = epoch(rt, SOURCES[kind](), 16, shuffle=True, convert=convert)
        assert sorted(row for batch in batches for row in batch["row"]) == list(range(50))
        for batch in batches:
            lists = [LISTS[row] for row in batch["row"]]
            assert batch["ids"].tolist() == padded(lists, **options)
            assert batch["ids"].dtype.kind == "i"
            assert batch["mask"].dtype == bool
            assert batch["mask"].tolist() == padded(
                [[1] * len(ids) for ids in lists], **options | {"value": 0}
            )


async def test_padded_batches_follow_ranks_a_resume_and_a_sampler(rt):
    def loader(**options):
        return at.DataLoader(rt, SOURCES["list"](), 5, convert={"ids": at.Pad()}, **options)

    seen = []
    for rank in range(2):
        first, resumed = (loader(shuffle=True, rank=rank, world_size=2) for _ in range(2))
        batches = []
        async for batch in first:
            batches.append(batch)
            if len(batches) == 2:
                resumed.load_state_dict(first.state_dict())
                break
        for batch in [*batches, *[batch async for batch in resumed]]:
            picked = (await batch["row"].numpy()).tolist()
            assert (await batch["ids"].numpy()).tolist() == padded([LISTS[row] for row in picked])
            seen += picked
    assert sorted(seen) == list(range(50))
    (batch,) = [batch async for batch in loader(sampler=[7, 7, -1], framework="numpy")]
    assert batch["ids"].tolist() == padded([LISTS[7], LISTS[7], LISTS[-1]])


def test_a_batch_that_workers_share_is_padded_as_a_small_one_is(rt):
    lists = token_lists(301, longest=1001)
    table = pa.table({"ids": pa.array(lists, pa.list_(pa.int32()))})
    for options in ({"side": "left", "value": 300}, {"length": 999}):
        (batch,) = epoch(rt, table, 301, convert={"ids": at.Pad(**options, dtype="int64")})
        assert np.array_equal(batch["ids"], padded(lists, **options))


def test_samples_of_several_dimensions_are_padded_along_the_first(rt):
    frames = [np.full((size, 3), size + 0.5, np.float32) for size in (2, 0, 4)]
    expected = np.array(padded([frame.tolist() for frame in frames], [-1.0] * 3))
    lists = [frame.tolist() for frame in frames]
    nested = pa.chunked_array([lists[1:2], lists[:1]], pa.list_(pa.list_(pa.float32())))
    fixed = pa.array(lists, pa.list_(pa.list_(pa.float32(), 3)))
    convert = {"x": at.Pad(-1, mask="mask")}
    for source in ({"x": fixed}, [{"x": frame} for frame in frames], [{"x": items} for items in lists]):
        (batch,) = epoch(rt, source, convert=convert)
        assert np.array_equal(batch["x"], expected)
        assert batch["mask"].sum(1).tolist() == [2, 0, 4]
    assert np.array_equal(epoch(rt, {"x": nested}, convert=convert)[0]["x"], expected[[1, 0], :2])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
def test_a_column_of_arrays_is_cut_or_padded(rt, tmp_path, order, dtype):
    array = np.arange(30).reshape(6, 5).astype(dtype, order=order)
    np.save(tmp_path / "ids.npy", array)
    for source in (array, tmp_path / "ids.npy"):
        for options in OPTIONS:
            assert rows(rt, source, convert=at.Pad(**options)) == padded(array.tolist(), **options)


@pytest.mark.torch
def test_a_dataset_may_give_pytorch_s_tensors(rt):
    import torch

    samples = [{"ids": torch.tensor(ids, dtype=torch.int32)} for ids in LISTS]
    convert = {"ids": at.Pad(mask="mask", dtype=torch.int64)}
    (batch,) = at.DataLoader(rt, samples, 50, convert=convert, framework="torch")
    assert (batch["ids"].dtype, batch["mask"].dtype) == (torch.int64, torch.bool)
    assert batch["ids"].tolist() == padded(LISTS)


def test_a_batch_of_empty_lists_has_no_width(rt):
    for source in ({"ids": pa.array([[], []], pa.list_(pa.int64()))}, [{"ids": []}] * 2):
        (batch,) = epoch(rt, source, convert={"ids": at.Pad(mask="mask")})
        assert (batch["ids"].shape, batch["ids"].dtype, batch["mask"].shape) == ((2, 0), np.int64, (2, 0))


@pytest.mark.parametrize(
    ("source", "target", "fits", "misfit"),
    [
        ("int32", "uint16", 65535, 65536),
        ("int32", "int16", -32768, -32769),
        ("int8", "uint64", 127, -1),
        ("uint64", "int64", 2**63 - 1, 2**63),
        ("int64", "bool", 1, 2),
        ("float32", "int32", -(2**31), 0.5),
        ("float64", "int64", 2**62, float("nan")),
        ("float32", "float16", float("inf"), 70000),
        ("int32", "float16", 65504, 70000),
    ],
)
def test_a_value_that_does_not_fit_is_an_error(rt, source, target, fits, misfit):
    pad = at.Pad(dtype=target)
    good, bad = (np.array([1] * 600 + [last], source) for last in (fits, misfit))
    assert rows(rt, {"x": pa.array([good])}, convert={"x": pad})["x"][0][-1] == fits
    message = f"1 has the value {misfit}, which does not fit in {target}"
    for given in ({"x": pa.array([good, bad])}, [{"x": good}, {"x": bad}]):
        with pytest.raises(ValueError, match=f"'x'.* {message}"):
            epoch(rt, given, convert={"x": pad})
    for samples in ([good, bad], [rt.tensor(good), bad], [good, rt.tensor(bad)]):
        with pytest.raises((ValueError, at.DependencyError), match=f"sample {message}"):
            rt.stack(samples, convert=pad).numpy().wait()


def test_a_padding_value_that_does_not_fit_is_an_error(rt):
    for value, dtype in [
        (-100, "uint16"),
        (0.5, "int64"),
        (float("nan"), "int32"),
        (1e9, "float16"),
        (2, bool),
    ]:
        with pytest.raises(ValueError, match="does not fit in .*dtype="):
            at.Pad(value, dtype=dtype)
    with pytest.raises(ValueError, match="-100 does not fit in uint16"):
        epoch(rt, np.ones((2, 2), np.uint16), convert=at.Pad(-100))
    assert rows(rt, [[0.5], []], convert=at.Pad(-np.inf, dtype="float16")) == [[0.5], [-np.inf]]


def test_a_sample_that_is_no_list_is_an_error_and_may_be_skipped(rt):
    samples = [{"ids": ids} for ids in (None, [1, 2], "text", 5, [3])]
    errors = []
    assert rows(rt, samples, 5, convert={"ids": at.Pad()}, on_error=errors.append) == {
        "ids": [[1, 2], [3, 0]]
    }
    assert len(errors) == 3
    with pytest.raises(TypeError, match="'ids'.* is 'text'.*tokenize"):
        epoch(rt, samples[1:], convert={"ids": at.Pad()})
    with pytest.raises(ValueError, match="'x' is a single number"):
        epoch(rt, {"x": np.arange(3)}, convert={"x": at.Pad()})


def test_a_mask_cannot_replace_a_field(rt):
    with pytest.raises(ValueError, match="row"):
        epoch(rt, SOURCES["list"](), convert={"ids": at.Pad(mask="row")})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": None}, "eos_token_id"),
        ({"value": [0]}, "one number"),
        ({"side": "both"}, "'right' or 'left'"),
        ({"length": 0}, "at least 1"),
        ({"truncate": True}, "needs the length"),
        ({"length": 2**70}, "too large"),
        ({"multiple": 1.5}, "integer"),
        ({"length": 10, "multiple": 8}, "not a multiple"),
        ({"mask": True}, "name of a field"),
        ({"dtype": "str"}, "not supported"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=f"Pad: .*{message}"):
        at.Pad(**options)


def test_a_pad_can_be_pickled():
    pad = pickle.loads(pickle.dumps(at.Pad(np.int64(3), side="left", length=8, mask="m", dtype="int32")))
    assert repr(pad) == "Pad(3, side='left', length=8, mask='m', dtype='int32')"


def test_a_truncated_file_is_an_error(rt, tmp_path):
    np.save(tmp_path / "ids.npy", np.ones((64, 1024), np.int32))
    loader = at.DataLoader(rt, tmp_path / "ids.npy", 64, convert=at.Pad(), framework="numpy")
    os.truncate(tmp_path / "ids.npy", 4096)
    with pytest.raises(at.FormatError, match="ids.npy.*truncated"):
        list(loader)


# rt.stack


@pytest.mark.parametrize("on_device", [False, True])
async def test_stack_pads_lists_arrays_and_tensors(rt, on_device):
    lists = [[1, 2, 3], [], [4, 5, 6, 7, 8, 9], [10], [], [11, 12]]
    mixed = [
        rt.tensor(np.array(lists[0], np.int64), on_device=True),
        [],
        rt.tensor(np.array(lists[2], np.int32)),
        np.array(lists[3], np.uint8),
        rt.tensor(np.empty(0, np.int64)),
        lists[5],
    ]
    for options in OPTIONS:
        for samples in (lists, mixed):
            batch = await rt.stack(samples, convert=at.Pad(**options), on_device=on_device).numpy()
            assert (batch.tolist(), batch.dtype) == (padded(lists, **options), np.int64)


async def test_stack_pads_strided_tensors(rt):
    grid = rt.tensor(np.arange(6, dtype=np.int32).reshape(3, 2), on_device=True)
    for dtype in (None, "int16"):
        batch = rt.stack([grid[:, 1], grid[:1, 0]], convert=at.Pad(-1, length=2, truncate=True, dtype=dtype))
        assert (await batch.numpy()).tolist() == [[1, 3], [0, -1]]


async def test_stack_reads_arrays_at_the_call_and_tensors_in_their_turn(rt):
    gate, array, tensor = rt.event(), np.zeros(2, np.int64), rt.tensor([0, 0, 0])
    tensor.fill(6, after=gate)
    batches = [rt.stack(samples, convert=at.Pad(), after=gate) for samples in ([array], [array, tensor])]
    array[:] = 5
    gate.set_result(None)
    assert [(await batch.numpy()).tolist() for batch in batches] == [[[0, 0]], [[0, 0, 0], [6, 6, 6]]]


async def test_stack_keeps_large_integers_of_mixed_sign_exact(rt):
    samples = [np.array([2**62 + 1], np.uint64), [-1]]
    assert (await rt.stack(samples, convert=at.Pad()).numpy()).tolist() == [[2**62 + 1], [-1]]


@pytest.mark.parametrize(
    ("samples", "pad", "message"),
    [
        ([[1]], at.Pad(mask="mask"), "needs a batch with named fields"),
        ([], at.Pad(), "no samples"),
        ([[1], 2], at.Pad(), "sample 1 is a single number"),
        ([[1], b"ab"], at.Pad(), "sample 1 is b'ab'"),
        ([np.ones((2, 3)), np.ones((2, 4))], at.Pad(), "sample 1 has shape .*Only the first axis"),
    ],
)
def test_stack_refuses_what_cannot_be_padded(rt, samples, pad, message):
    with pytest.raises((TypeError, ValueError), match=f"stack: .*{message}"):
        rt.stack(samples, convert=pad)
