"""Parquet and Arrow files, and the cache that Parquet is unpacked into."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import aiotensor as at
from aiotensor.data.columns.tables import unpack_cache
from tests.tables.batches import rows
from tests.tables.sample_table import sample_table, write_arrow


def numbers(path, values):
    pq.write_table(pa.table({"x": values}), path)
    return path


@pytest.fixture
def unpacked(monkeypatch):
    """The entries that have been written to a cache."""
    entries, write = [], unpack_cache.write
    monkeypatch.setattr(
        unpack_cache, "write", lambda entry, *rest: (entries.append(entry), write(entry, *rest))
    )
    return entries


def test_parquet_gives_pyarrow_s_values(rt, tmp_path):
    table = sample_table().drop_columns(["text view", "binary view", "list view"])
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=4)
    assert rows(rt, at.Table(tmp_path / "t.parquet")) == table.to_pydict()
    assert list(rows(rt, at.Table(tmp_path / "t.parquet", ["text", "int"]))) == ["text", "int"]


def test_a_column_s_name_may_look_like_a_nested_field(rt, tmp_path):
    pq.write_table(pa.table({"a": [{"b": 1, "c": 2}], "a.b": [3]}), tmp_path / "t.parquet")
    assert rows(rt, at.Table(tmp_path / "t.parquet", ["a.b"])) == {"a.b": [3]}


def test_images_are_decoded_from_binary_and_from_hugging_face_s_structs(rt, tmp_path):
    paths = [tmp_path / f"{level}.png" for level in (10, 20)]
    for path in paths:
        Image.new("L", (4, 4), int(path.stem)).save(path)
    stored = [
        {"bytes": paths[0].read_bytes(), "path": "elsewhere.png"},
        {"bytes": None, "path": str(paths[1])},
        {"bytes": None, "path": str(tmp_path / "missing.png")},
        None,
    ]
    binary = [paths[0].read_bytes(), paths[1].read_bytes(), b"no image", None]
    pq.write_table(pa.table({"struct": stored, "binary": binary}), tmp_path / "t.parquet")
    for column in at.Table(tmp_path / "t.parquet").values():
        errors, convert = [], at.Image(1, mode="L", dtype="uint8")
        assert rows(rt, column, convert=convert, on_error=errors.append) == [[[[10]]], [[[20]]]]
        assert len(errors) == 2


def test_the_index_that_pandas_saves_is_no_column(tmp_path):
    pd.DataFrame({"x": [1, 2, 3]}, [4, 9, 2]).to_parquet(tmp_path / "t.parquet")
    assert list(at.Table(tmp_path / "t.parquet")) == ["x"]


def test_files_are_joined_from_a_list_a_glob_or_a_folder(rt, tmp_path):
    (folder := tmp_path / "table").mkdir()
    paths = [numbers(folder / "0.parquet", [1, 2]), numbers(folder / "1.parquet", np.empty(0, int))]
    paths.append(write_arrow(folder / "2.arrow", pa.table({"x": [3]})))
    for junk in ("_SUCCESS", "._0.parquet", "README.md"):
        (folder / junk).write_text("junk")
    for source in (paths, iter(paths), set(paths), folder, str(folder / "?.*")):
        assert rows(rt, at.Table(source)) == {"x": [1, 2, 3]}
    assert rows(rt, at.Table([paths[2], paths[0], paths[2]])) == {"x": [3, 1, 2, 3]}


def test_files_whose_columns_differ_are_named(rt, tmp_path):
    first, floats = numbers(tmp_path / "a.parquet", [1]), numbers(tmp_path / "b.parquet", [0.5])
    wider = write_arrow(tmp_path / "c.arrow", pa.table({"y": [3], "x": [2]}))
    with pytest.raises(ValueError, match="'x' is int64 in .*a.parquet, but double in .*b.parquet"):
        at.Table([first, floats])
    with pytest.raises(ValueError, match="c.arrow has the column 'y'.*columns="):
        at.Table([first, wider])
    assert rows(rt, at.Table([first, wider], ["x"])) == {"x": [1, 2]}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.csv", b"a,b\n1,2\n", "it is CSV; read it with pandas.read_csv"),
        ("t.jsonl", b'{"a": 1}\n', "pandas.read_json"),
        ("t.parquet", b"", "it is empty"),
        ("t.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("t.parquet", b"PAR1 and no more", "damaged or truncated"),
        ("t.arrow", b"ARROW1\0\0", "damaged or truncated"),
        ("t.data", b"something else", "pass the frame"),
    ],
)
def test_a_file_that_is_no_table_says_what_to_do(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(at.FormatError, match=f"Table: .*{name}.*{message}"):
        at.Table(tmp_path / name)


def test_a_folder_that_is_no_table_says_what_to_do(tmp_path):
    with pytest.raises(ValueError, match="no Parquet or Arrow file"):
        at.Table(tmp_path)
    (tmp_path / "year=2020").mkdir()
    with pytest.raises(ValueError, match="is partitioned"):
        at.Table(tmp_path)


def test_a_plain_arrow_file_is_mapped_where_it_is(tmp_path, unpacked):
    for form in ("file", "stream"):
        at.Table(write_arrow(tmp_path / form, sample_table(), form))
    assert not unpacked


def test_a_file_is_unpacked_once_and_again_when_it_changes(rt, tmp_path, cache_home, unpacked):
    path = numbers(tmp_path / "t.parquet", [1, 2])
    before, status = at.Table(path), path.stat()
    assert (rows(rt, at.Table(path)), len(unpacked)) == ({"x": [1, 2]}, 1)
    os.utime(numbers(path, [3, 4]), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (rows(rt, at.Table(path)), rows(rt, before)) == ({"x": [3, 4]}, {"x": [1, 2]})
    assert list(map(str, cache_home.rglob("*.arrow"))) == unpacked[1:]


@pytest.mark.parametrize("size", [0, 200, -8])
def test_a_truncated_copy_is_unpacked_again(rt, tmp_path, unpacked, size):
    at.Table(path := numbers(tmp_path / "t.parquet", [1, 2]))
    os.truncate(unpacked[0], size % os.path.getsize(unpacked[0]))
    assert rows(rt, at.Table(path)) == {"x": [1, 2]}


def test_ranks_that_open_a_file_at_once_unpack_it_once(rt, tmp_path, unpacked):
    path = numbers(tmp_path / "t.parquet", np.arange(200_000))
    with ThreadPoolExecutor(4) as ranks:
        tables = list(ranks.map(lambda _: at.Table(path, cache_dir=tmp_path / "new" / "cache"), range(4)))
    assert len(unpacked) == 1
    assert all(rows(rt, table["x"], 200_000) == list(range(200_000)) for table in tables)


def test_a_rank_that_is_killed_while_it_unpacks_leaves_nothing_in_the_way(rt, tmp_path):
    path, cache = numbers(tmp_path / "t.parquet", [1, 2]), tmp_path / "cache"
    program = (
        "import os, signal, sys, aiotensor as at\n"
        "os.fsync = lambda descriptor: signal.raise_signal(signal.SIGKILL)\n"
        "at.Table(sys.argv[1], cache_dir=sys.argv[2])"
    )
    assert subprocess.run([sys.executable, "-c", program, path, cache]).returncode == -signal.SIGKILL
    assert sorted(file.suffix for file in cache.iterdir()) == [".lock", ".partial"]
    assert rows(rt, at.Table(path, cache_dir=cache)) == {"x": [1, 2]}
    assert sorted(file.suffix for file in cache.iterdir()) == [".arrow", ".lock"]


def test_a_cache_that_cannot_be_written_names_cache_dir(tmp_path):
    path = numbers(tmp_path / "t.parquet", [1])
    with pytest.raises(OSError, match="pass cache_dir="):
        at.Table(path, cache_dir=path / "cache")


@pytest.mark.slow
def test_unpacking_takes_bounded_memory(tmp_path):
    # One row group of 256 MiB, whose stated size is tiny since its value repeats.
    chunk = pa.array([bytes(1 << 16)] * 64)
    pq.write_table(pa.table({"x": pa.chunked_array([chunk] * 64)}), path := tmp_path / "t.parquet")
    program = (
        "import sys, pyarrow as pa, aiotensor as at\n"
        "print(at.Table(sys.argv[1]).num_rows, pa.default_memory_pool().max_memory())"
    )
    count, peak = map(int, subprocess.check_output([sys.executable, "-c", program, path]).split())
    assert count == 4096
    assert peak < 100 << 20
