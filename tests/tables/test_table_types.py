"""Every Arrow type gives pyarrow's own values, whether sliced, in chunks, in memory or in a file."""

import datetime as dt
import pickle
import subprocess
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiotensor as at
from tests.tables.batches import epoch, rows
from tests.tables.sample_table import LISTED, TENSORS, in_chunks, sample_table, write_arrow


@pytest.mark.parametrize("place", ["memory", "file", "stream", "zstd"])
def test_every_type_gives_its_values(rt, tmp_path, place):
    table = source = in_chunks(sample_table())
    if place != "memory":
        source = write_arrow(tmp_path / "t.arrow", table, place)
    source = {**pickle.loads(pickle.dumps(at.Table(source))), "row": np.arange(len(table))}
    found = rows(rt, source, 5, shuffle=True)
    order = found.pop("row")
    assert sorted(order) == list(range(len(table))) != order
    assert found == {name: [values[row] for row in order] for name, values in table.to_pydict().items()}

    batch = epoch(rt, source, len(table))[0]
    assert {name: batch[name].dtype.name for name in TENSORS} == {n: d for n, (_, d) in TENSORS.items()}
    assert all(type(batch[name]) is list for name in LISTED)


def test_times_and_decimals_come_as_python_s_own(rt):
    values = {"when": [dt.datetime(2020, 1, 2, tzinfo=dt.UTC), None], "price": [None, Decimal("1.50")]}
    assert rows(rt, pa.table(values)) == values


def test_a_fixed_shape_tensor_keeps_its_shape(rt):
    array = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)
    for given in (array, array.transpose(0, 1, 3, 2)):
        tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(given)
        assert rows(rt, {"x": tensors})["x"] == given.tolist()


def test_convert_applies_to_numbers_and_to_lists_of_one_length(rt):
    table = pa.table({"x": [[1, 2], [3, 4]], "y": [True, False]})
    (batch,) = epoch(rt, table, convert={"x": at.Convert("float32", scale=0.5), "y": at.Convert("float32")})
    assert (batch["x"].tolist(), batch["y"].dtype) == ([[0.5, 1], [1.5, 2]], np.float32)


def test_lists_whose_length_differs_only_between_chunks_come_as_lists(rt):
    assert epoch(rt, {"x": pa.chunked_array([[[1, 2]], [[3]]])}) == [{"x": [[1, 2], [3]]}]


def test_a_collate_gets_the_lists_of_each_sample(rt):
    table = pa.table({"ids": [[1, 2], [3]], "text": ["a", "b"]})
    batches = epoch(rt, table, collate=lambda samples: [f"{s['text']}{s['ids']}" for s in samples])
    assert batches == [["a[1, 2]", "b[3]"]]


@pytest.mark.parametrize(
    ("good", "bad", "kind"),
    [
        (1, None, pa.int32()),
        ([0.5], None, pa.list_(pa.float32())),
        (True, None, pa.bool_()),
        ([1, 2], None, pa.list_(pa.int64())),
        ([], [1, None], pa.list_(pa.int64())),
        ([1, 2], [None, 2], pa.list_(pa.int8(), 2)),
        ([[1]], [[], [None]], pa.list_(pa.list_(pa.int8()))),
        (7, None, "dictionary"),
    ],
    ids=str,
)
def test_a_null_among_numbers_names_its_column_and_row(rt, good, bad, kind):
    values = [bad, *[good] * 12, bad, good]
    array = pa.array(values).dictionary_encode() if isinstance(kind, str) else pa.array(values, kind)
    table = at.Table(pa.table({"x": pa.chunked_array([array[1:4], array[4:]]), "y": np.arange(14)}))
    with pytest.raises(ValueError, match="column 'x' has a null in row 12, .*columns="):
        at.DataLoader(rt, table, 4)
    assert rows(rt, table["y"]) == list(range(14))
    assert rows(rt, pa.table({"x": array[1:13]})) == {"x": [good] * 12}


def test_a_null_among_floats_is_nan_in_files_and_in_lists(rt, tmp_path):
    table = pa.table(
        {"x": [1, None, 0.5], "pair": [[1, None], [None, 2.0], [3, 4]], "ragged": [[], [None], [0.5]]}
    )
    pq.write_table(table, tmp_path / "t.parquet")
    expected = {
        "x": [1, np.nan, 0.5],
        "pair": [[1, np.nan], [np.nan, 2], [3, 4]],
        "ragged": [[], [np.nan], [0.5]],
    }
    for source in (table, tmp_path / "t.parquet", write_arrow(tmp_path / "t.arrow", table)):
        np.testing.assert_equal(rows(rt, at.Table(source)), expected)
        np.testing.assert_equal(
            rows(rt, at.Table(source)["ragged"], convert=at.Pad()), [[0], [np.nan], [0.5]]
        )


def test_extension_types_give_the_values_that_were_saved(rt, tmp_path):
    values = {
        "id": [uuid.UUID(int=1), None],
        "month": [None, pd.Period("2024-01", "M")],
        "bin": [pd.Interval(0, 1, "left"), pd.Interval(1, 5, "left")],
    }
    pd.DataFrame(values).to_parquet(tmp_path / "t.parquet")
    assert rows(rt, at.Table(tmp_path / "t.parquet")) == values
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 2], pa.int8()))
    np.testing.assert_array_equal(epoch(rt, flags)[0], np.array([False, True]), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["sys.argv[1]", "pq.ParquetFile(sys.argv[1]).read()"])
def test_periods_are_known_in_a_process_that_has_not_used_pandas(tmp_path, source):
    pd.DataFrame({"x": [pd.Period("2024-01", "M")]}).to_parquet(tmp_path / "t.parquet")
    program = (
        "import sys, pyarrow.parquet as pq, aiotensor as at\n"
        f"with at.Runtime('cpu') as rt: print(*at.DataLoader(rt, at.Table({source})['x'], 1))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "t.parquet"], text=True)
    assert output == "[Period('2024-01', 'M')]\n"


def test_spark_s_times_do_not_wrap_around(rt, tmp_path):
    times = {"x": [dt.datetime(1, 1, 1), dt.datetime(9999, 12, 31, 1, 2, 3, 4)]}
    pq.write_table(pa.table(times), tmp_path / "t.parquet", flavor="spark", store_schema=False)
    assert rows(rt, at.Table(tmp_path / "t.parquet")) == times


@pytest.mark.parametrize("options", [{"compression": "zstd"}, {"use_legacy_format": True}], ids=str)
def test_unusual_but_sound_files_are_read(rt, tmp_path, options):
    days = pa.array([1_700_000_000_000]).view(pa.date64())  # with a time of day
    table = pa.table({"day": days, "days": pa.ListArray.from_arrays([0, 1], days)})
    with pa.ipc.new_stream(
        tmp_path / "t.arrows", table.schema, options=pa.ipc.IpcWriteOptions(**options)
    ) as writer:
        writer.write_table(table)
    assert rows(rt, at.Table(tmp_path / "t.arrows")) == table.to_pydict()


def test_a_type_that_cannot_be_read_says_so_only_if_it_is_asked_for(rt):
    runs = pa.RunEndEncodedArray.from_arrays([2], [7])
    table = at.Table(pa.table({"x": [1, 2], "runs": runs}))
    assert rows(rt, table["x"]) == [1, 2]
    with pytest.raises(TypeError, match="column 'runs' holds run_end_encoded.*columns="):
        at.DataLoader(rt, table, 2)


def test_a_table_without_rows_has_no_batches(rt, tmp_path):
    empty = sample_table().schema.empty_table()
    for source in (empty, pa.Table.from_batches([], empty.schema), write_arrow(tmp_path / "t.arrow", empty)):
        assert epoch(rt, at.Table(source), convert={"ragged": at.Pad()}) == []


def test_a_stream_is_read_once_and_kept(rt):
    table = at.Table(pa.table({"a": [1, 2], "b": [3, 4], "c": [5, 6]}).to_reader(1), ["c", "a"])
    assert (list(table), table.num_rows, "b" in table) == (["c", "a"], 2, False)
    assert rows(rt, table) == {"c": [5, 6], "a": [1, 2]}
    assert rows(rt, pickle.loads(pickle.dumps(table["a"]))) == [1, 2]


def test_arrow_arrays_are_columns_and_sources(rt):
    text, holes = pa.array(["a", None]), pa.chunked_array([[1], [None]], pa.float64())
    assert rows(rt, text) == ["a", None]
    found = rows(rt, {3: text, 1: pa.array([True, False]), 2: holes})
    assert (found[3], found[1]) == (["a", None], [True, False])
    assert np.array_equal(found[2], np.asarray(holes), equal_nan=True)


def test_wrong_arguments_say_what_to_do():
    table = pa.table([[1], [2], [3]], names=["a", "b", "b"])
    for arguments, kind, message in [
        ((table, ["c"]), ValueError, r"no column 'c'; it has \['a', 'b', 'b'\]"),
        ((table,), ValueError, "2 columns named 'b'"),
        ((table, "a"), TypeError, r"such as \['a'\]"),
        ((table, []), ValueError, "columns is empty"),
        ((pa.table({}),), ValueError, "no columns"),
        (({"a": [1]},), TypeError, "straight to the loader"),
        ((table["a"],), TypeError, "single column"),
        ((5,), TypeError, "__arrow_c_stream__"),
    ]:
        with pytest.raises(kind, match=f"Table: .*{message}"):
            at.Table(*arguments)
    with pytest.raises(KeyError, match=r"no column 'b', only \['a'\]"):
        at.Table(table, ["a"])["b"]
