"""Frames and datasets as users have them, read by position."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import aiotensor as at
from tests.tables.batches import epoch, padded, rows, token_lists

TEXTS = ["a", None, "007"]


@pytest.mark.parametrize(
    "index",
    [[2, 0, 1], [5, 5, 5], list("xyz"), pd.MultiIndex.from_tuples([(1, 1), (0, 1), (0, 0)])],
    ids=["shuffled", "repeated", "text", "multiple"],
)
def test_a_frame_and_its_series_are_read_by_position(rt, index):
    frame = pd.DataFrame({1: [10, 20, 30], 0: TEXTS, "x": [{"n": 1}, {"n": 2}, {"n": 3}]}, index)
    expected = {1: [10, 20, 30], 0: TEXTS, "x": [{"n": 1}, {"n": 2}, {"n": 3}]}
    assert rows(rt, frame) == rows(rt, {name: frame[name] for name in frame}) == expected
    assert rows(rt, pickle.loads(pickle.dumps(at.Table(frame, [0])))) == {0: TEXTS}
    assert rows(rt, frame[1]) == [10, 20, 30]
    assert rows(rt, frame[0].iloc[::2]) == ["a", "007"]
    assert rows(rt, frame["x"]) == {"n": [1, 2, 3]}  # a series of samples is a dataset


@pytest.mark.parametrize(
    ("values", "kind", "dtype"),
    [
        ([1, 2, 3], "uint8", "uint8"),
        ([1, 2, 3], "Int16", "int16"),
        ([1, 2, 3], "int32[pyarrow]", "int32"),
        ([1, 2, 3], "category", "int64"),
        ([1, 2, 2**62 + 1], object, "int64"),
        ([1.5, np.nan, 3], "float32", "float32"),
        ([1.5, np.nan, 3], "Sparse[float64]", "float64"),
        ([1.5, np.nan, 3], object, "float64"),
        ([1.5, 2, 3], "Float32", "float32"),
        ([True, False, True], "boolean", "bool"),
        ([True, False, True], "bool[pyarrow]", "bool"),
        ([[1, 2], [3, 4], [5, 6]], object, "int64"),
        (list(np.ones((3, 2, 2), np.float32)), object, "float32"),
    ],
    ids=lambda value: "" if isinstance(value, list) else None,
)
def test_numbers_keep_their_dtype_and_nan_is_a_number(rt, values, kind, dtype):
    (batch,) = epoch(rt, pd.DataFrame({"x": pd.Series(values, dtype=kind)})[::-1])
    np.testing.assert_array_equal(batch["x"], np.array(values[::-1], dtype), strict=True)


@pytest.mark.parametrize("kind", ["str", object, "string[python]", "string[pyarrow]", "category"])
def test_text_comes_as_lists_with_none_for_what_is_missing(rt, kind):
    series = pd.Series(["a", np.nan, "007"], dtype=kind)
    assert epoch(rt, series.to_frame("x")) == [{"x": TEXTS}]
    assert epoch(rt, {"x": series, ("y", 0): series.array}) == [{"x": TEXTS, ("y", 0): TEXTS}]


@pytest.mark.parametrize("kind", ["str", object])
def test_converting_text_is_refused_before_any_sample_is_skipped(rt, kind):
    with pytest.raises(ValueError, match="'x', but that column holds text"):
        at.DataLoader(rt, pd.DataFrame({"x": TEXTS}, dtype=kind), 2, convert={"x": at.Pad()}, on_error=print)


def test_polars_objects_are_refused():
    frame = pl.DataFrame({"x": pl.Series([object()], dtype=pl.Object), "y": [1]})
    assert at.Table(frame, ["y"]).num_rows == 1
    with pytest.raises(TypeError, match="'x' holds Object.*columns="):
        at.Table(frame)


def test_times_come_as_lists(rt):
    times = pd.Series(pd.to_datetime(["2020-01-01 00:00:00.000000001", None], utc=True))
    assert rows(rt, times.to_frame("t")) == {"t": [times[0], None]}


@pytest.mark.parametrize(
    ("value", "kind"),
    [(1, "Int64"), (1, "int64[pyarrow]"), (1, "category"), (True, object), ([1], object)],
    ids=str,
)
def test_a_null_among_numbers_names_its_column_and_position(rt, value, kind):
    frame = pd.DataFrame({"x": pd.Series([value, value, None], [7, 8, 9], kind)})
    with pytest.raises(ValueError, match="column 'x' has a null in row 2"):
        at.DataLoader(rt, frame, 2)


def routes(values, kind):
    """Each way to give the loader these numbers, as the field "x"."""
    arrow = pa.table({"x": pa.array(values, kind.lower())})
    polars = pl.from_arrow(arrow)
    yield from (arrow, polars, {"x": arrow["x"]}, {"x": arrow["x"].chunk(0)}, {"x": polars["x"]}, polars["x"])
    yield from ({"x": arrow["x"].dictionary_encode()}, {"x": polars})
    for dtype in (kind, f"{kind.lower()}[pyarrow]", "category"):
        series = pd.Series(values, dtype=dtype, name="x")
        yield from (series, series.to_frame(), {"x": series}, {"x": series.array})
    yield pd.DataFrame({"x": values}, dtype=object)
    yield {"x": pd.DataFrame({"x": values}, dtype=kind)}


def test_a_null_is_an_error_among_integers_and_nan_among_floats_by_every_route(rt):
    for source in routes([2**53 + 1, None], "Int64"):
        with pytest.raises(ValueError, match="has a null"):
            at.DataLoader(rt, source, 2)
    for source in routes([0.5, None], "Float64"):
        (batch,) = epoch(rt, source)
        values = batch["x"] if isinstance(batch, dict) else batch
        np.testing.assert_array_equal(values.ravel(), np.array([0.5, np.nan]), strict=True)


def test_a_series_of_numbers_is_the_column_that_numpy_makes_of_it(rt):
    for series in (
        pd.Series([1, 2], dtype="Int64"),
        pd.Series([1, 2], dtype="category"),
        pl.Series([1.5, None]),
        pl.Series([[1, 2], [3, 4]], dtype=pl.Array(pl.Int8, 2)),
        pd.DataFrame({"a": [1, 2], "b": [0.5, 1]}),
    ):
        np.testing.assert_array_equal(epoch(rt, {"x": series})[0]["x"], np.asarray(series), strict=True)


def test_changing_a_frame_leaves_its_table_as_it_was(rt):
    frame = pd.DataFrame({"x": [1, 2], "y": [3, 4]})
    table = at.Table(frame)
    frame.iloc[0, 0] = 9
    del frame["y"]
    assert rows(rt, table) == rows(rt, pickle.loads(pickle.dumps(table))) == {"x": [1, 2], "y": [3, 4]}


def test_a_polars_frame_is_read_eager_or_lazy(rt):
    values = {
        "n": [1, 2, 3],
        "text": ["more than twelve bytes", None, ""],
        "ids": [[1], [], [2, 3]],
        "*": TEXTS,
    }
    frame = pl.DataFrame(values).with_columns(label=pl.Series(TEXTS, dtype=pl.Categorical))
    frame = pl.concat([frame, frame], rechunk=False)[3:]
    assert rows(rt, frame) == rows(rt, frame.lazy()) == values | {"label": TEXTS}
    assert rows(rt, at.Table(frame, ["ids", "n"]), convert={"ids": at.Pad()})["ids"] == padded(values["ids"])
    assert rows(rt, {"x": frame["text"]}) == {"x": values["text"]}


@pytest.mark.slow
def test_a_hugging_face_dataset_keeps_its_selection(rt, tmp_path):
    import datasets

    lists = token_lists(30)
    stored = {"row": list(range(30)), "ids": lists, "score": [None if n % 3 else n for n in range(30)]}
    datasets.Dataset.from_dict(stored).save_to_disk(tmp_path / "saved", num_shards=2)
    whole = datasets.load_from_disk(tmp_path / "saved")
    dataset = whole.filter(lambda row: row["score"] is not None).shuffle(seed=0).select([4, 1, 1, 7, 0])
    table = pickle.loads(pickle.dumps(at.Table(dataset)))
    assert rows(rt, table) == dataset.to_dict()
    assert rows(rt, table, 5, convert={"ids": at.Pad()})["ids"] == padded(list(dataset["ids"]))
    named = dataset.add_column("name", list("abcde")).select([3, 0])
    assert rows(rt, {"name": named["name"]}) == {"name": ["d", "a"]}
    assert rows(rt, at.Table(whole.select(range(14, 17)), ["row"])) == {"row": [14, 15, 16]}
    assert rows(rt, at.Table(tmp_path / "saved", ["row"])) == {"row": stored["row"]}
    assert list(at.Table(whole.with_format("numpy", columns=["ids"]))) == ["ids"]
    assert epoch(rt, at.Table(whole.filter(lambda row: False))) == []
    with pytest.raises(ValueError, match="'score' has a null in row 2,"):
        at.DataLoader(rt, at.Table(whole.select([3, 0, 4])), 2)

    with pytest.raises(ValueError, match="'score' has a null in row 1 "):
        at.DataLoader(rt, {"score": whole.with_format("numpy")["score"]}, 2)
    features = datasets.Features(meta=datasets.Json())
    documents = datasets.Dataset.from_dict({"meta": [{"a": 1}, {"a": [None]}]}, features)
    assert rows(rt, at.Table(documents)) == {"meta": list(documents["meta"])}
    whole.select([7, 8]).save_to_disk(tmp_path / "again", num_shards=2)
    whole.select([9]).save_to_disk(tmp_path / "again")
    assert rows(rt, at.Table(tmp_path / "again")["row"]) == [9]
    datasets.DatasetDict(seen=whole, unseen=whole).save_to_disk(tmp_path / "splits")
    with pytest.raises(ValueError, match="several splits.*'seen/.*'unseen/"):
        at.Table(tmp_path / "splits")

    doubled = whole.with_transform(lambda batch: {"row": [2 * row for row in batch["row"]]})
    assert rows(rt, doubled)["row"][:3] == [0, 2, 4]  # straight to the loader, it is a Python dataset
    with pytest.raises(ValueError, match="pass over its transform"):
        at.Table(doubled)
    with pytest.raises(TypeError, match=r"one of its splits, \['train'\]"):
        at.Table(datasets.DatasetDict(train=whole))

    table = at.Table(whole, ["ids"])
    os.truncate(whole.cache_files[0]["filename"], 0)
    with pytest.raises(at.FormatError, match="data-00000.*truncated"):
        epoch(rt, table)


@pytest.mark.slow
def test_frames_need_no_pyarrow():
    program = """
import sys
sys.modules["pyarrow"] = None
import aiotensor as at, pandas as pd, polars as pl
frame = pd.DataFrame({"n": [1, 2], "text": ["a", "b"], "ids": [[1], [2, 3]]}, [1, 0])
source = {**at.Table(frame), "polars": pl.Series([5, 6]), "pandas": frame["n"].astype("Int8")}
with at.Runtime("cpu") as rt:
    (batch,) = at.DataLoader(rt, source, 2, convert={"ids": at.Pad()}, framework="numpy")
    print([list(map(str, values)) for values in batch.values()])
try:
    at.Table(pl.DataFrame({"n": [1]}))
except ModuleNotFoundError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        "[['1', '2'], ['a', 'b'], ['[1 0]', '[2 3]'], ['5', '6'], ['1', '2']]",
        "Table: needs pyarrow; install it with pip install 'aiotensor[arrow]'",
    ], result.stderr
