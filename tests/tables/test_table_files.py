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
from aiotensor.data.columns.tables import formats
from aiotensor.stores import progress
from aiotensor.stores.cache import Cache
from tests.tables.batches import rows
from tests.tables.sample_table import sample_table, write_arrow


def numbers(path, values):
    pq.write_table(pa.table({"x": values}), path)
    return path


@pytest.fixture
def unpacked(monkeypatch):
    """The entries that have been written to a cache."""
    entries, write = [], Cache._write
    monkeypatch.setattr(
        Cache, "_write", lambda self, path, *rest: (entries.append(path), write(self, path, *rest))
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


@pytest.mark.parametrize(
    "shards",
    [
        (pa.array([None]), pa.array(["cat"])),
        (pa.array(["cat"], pa.string_view()), pa.array(["dog"]), pa.array(["ant"]).dictionary_encode()),
        (
            pa.array([[1]], pa.list_(pa.int8())),
            pa.array([[]]),
            pa.array([[3, 400]], pa.large_list(pa.int64())),
        ),
        (pa.array([1]), pa.array([0.5])),
        (pa.array([{"a": None}]), pa.array([{"a": "b"}])),
    ],
    ids=["null", "text", "lists", "numbers", "structs"],
)
def test_types_that_differ_between_files_are_promoted(rt, tmp_path, shards):
    paths = [write_arrow(tmp_path / f"{n}.arrow", pa.table({"x": shard})) for n, shard in enumerate(shards)]
    assert rows(rt, at.Table(paths)["x"]) == [value for shard in shards for value in shard.to_pylist()]


def test_a_column_that_a_file_lacks_is_null_there(rt, tmp_path):
    paths = [
        numbers(tmp_path / "a.parquet", [1]),
        write_arrow(tmp_path / "b.arrow", pa.table({"y": ["b"], "x": [2]})),
    ]
    assert rows(rt, at.Table(paths)) == {"x": [1, 2], "y": [None, "b"]}
    assert rows(rt, at.Table(paths, ["y"])) == {"y": [None, "b"]}


def test_files_that_make_no_one_table_are_named(tmp_path, unpacked):
    ids, floats = numbers(tmp_path / "a.parquet", [2**53 + 1]), numbers(tmp_path / "b.parquet", [0.5])
    with pytest.raises(ValueError, match="'x' is int64 in .*a.parquet, but string in .*c.parquet"):
        at.Table([ids, numbers(tmp_path / "c.parquet", ["text"])])
    with pytest.raises(ValueError, match="d.arrow has no column in common"):
        at.Table([ids, write_arrow(tmp_path / "d.arrow", pa.table({"y": [1]}))])
    with pytest.raises(ValueError, match=r"no column 'typo'; it has \['x'\]"):
        at.Table([ids, floats], ["typo"])
    assert not unpacked
    with pytest.raises(ValueError, match="'x' of .*a.parquet does not fit in double"):
        at.Table([ids, floats])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.csv", b"a,b\n1,2\n", "it is CSV; read it with pandas.read_csv"),
        ("t.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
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
    assert list(map(str, cache_home.rglob("*.entry"))) == unpacked[1:]


def test_a_file_that_is_replaced_by_one_of_the_same_size_time_and_end_is_unpacked_again(rt, tmp_path):
    path, values = tmp_path / "t.parquet", np.arange(20_000)
    for values[1] in (5, 6):
        pq.write_table(pa.table({"x": values}), tmp_path / "new", compression=None, use_dictionary=False)
        os.utime(tmp_path / "new", (1, 1))
        os.replace(tmp_path / "new", path)
        assert rows(rt, at.Table(path)["x"], 20_000)[1] == values[1]


def test_a_file_that_is_rewritten_while_it_is_unpacked_is_refused(rt, tmp_path, monkeypatch):
    path, checked = numbers(tmp_path / "t.parquet", [1, 2]), formats._checked
    with monkeypatch.context() as patch:
        patch.setattr(formats, "_checked", lambda batch: (numbers(path, [3, 4]), checked(batch))[1])
        with pytest.raises(at.FormatError, match="t.parquet changed while it was read"):
            at.Table(path)
    assert rows(rt, at.Table(path)) == {"x": [3, 4]}


def test_only_its_user_can_reach_a_copy(tmp_path, cache_home):
    at.Table(numbers(tmp_path / "t.parquet", [1]))
    (copy,) = cache_home.rglob("*.entry")
    assert copy.parent.parent.stat().st_mode & 0o077 == 0


def test_unpacking_shows_its_progress_on_a_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    at.Table(numbers(tmp_path / "t.parquet", [1]))
    assert "Table: unpacking: 0 of 0 MB (100%)" in capsys.readouterr().err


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
    assert [file.suffix for file in cache.rglob("*.*")] == [".partial"]
    assert rows(rt, at.Table(path, cache_dir=cache)) == {"x": [1, 2]}
    assert [file.suffix for file in cache.rglob("*.*")] == [".entry"]


def test_a_cache_that_cannot_be_written_names_cache_dir(tmp_path):
    path = numbers(tmp_path / "t.parquet", [1])
    with pytest.raises(OSError, match="pass cache_dir="):
        at.Table(path, cache_dir=path / "cache")


@pytest.mark.slow
@pytest.mark.parametrize("short_rows", [0, 16])
def test_unpacking_takes_bounded_memory(tmp_path, short_rows):
    # One row group of 256 MiB, whose stated size is tiny since its value repeats.
    chunk = pa.array([bytes(1 << 16)] * 64)
    pq.write_table(
        pa.table({"x": pa.chunked_array([pa.array([b""] * short_rows, "binary"), *[chunk] * 64])}),
        path := tmp_path / "t.parquet",
    )
    program = (
        "import sys, pyarrow as pa, aiotensor as at\n"
        "print(at.Table(sys.argv[1]).num_rows, pa.default_memory_pool().max_memory())"
    )
    count, peak = map(int, subprocess.check_output([sys.executable, "-c", program, path]).split())
    assert count == 4096 + short_rows
    assert peak < (200 if short_rows else 100) << 20
