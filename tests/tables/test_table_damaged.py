"""No file crashes the process: not one that is damaged, nor one that is truncated while it is read."""

import os
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiotensor as at
from aiotensor.data.columns.tables import formats
from tests.tables.batches import epoch, rows
from tests.tables.sample_table import in_chunks, sample_table, write_arrow

FUZZ_ROUNDS = int(os.environ.get("AIOTENSOR_FUZZ_ROUNDS", "60"))


def with_offsets(path, array, offsets):
    """A file of `array`, in which its offsets are replaced."""
    data = write_arrow(path, pa.table({"x": array})).read_bytes()
    sound = array.buffers()[1].to_pybytes()[: 4 * len(offsets)]
    assert data.count(sound) == 1
    path.write_bytes(data.replace(sound, np.array(offsets, np.int32).tobytes()))
    return path


@pytest.mark.parametrize("middle", [2**31 - 1, -(2**31), 7])
def test_offsets_are_not_trusted(rt, tmp_path, middle):
    lists = at.Table(with_offsets(tmp_path / "lists", pa.array([[9] * 3, [9] * 2, [9]]), [0, middle, 5, 6]))
    for convert in (None, {"x": at.Pad()}):
        with pytest.raises(at.FormatError, match="'x' of .*lists is damaged in rows 0 to 2"):
            epoch(rt, lists, convert=convert)

    text = at.Table(with_offsets(tmp_path / "text", pa.array(["abc", "de", "f"]), [0, middle, 5, 6]))
    with pytest.raises(at.FormatError, match="'x' of .*text is damaged in stored row 0"):
        epoch(rt, text)
    errors = []
    assert rows(rt, text, on_error=errors.append) == {"x": ["f"]}
    assert len(errors) == 2


def test_text_that_is_not_utf8_names_its_row(rt, tmp_path):
    path = write_arrow(tmp_path / "t.arrow", pa.table({"x": ["good", "spoilt"]}))
    path.write_bytes(path.read_bytes().replace(b"spoilt", b"spoil\xff"))
    with pytest.raises(at.FormatError, match="row 1: 'utf-8'"):
        epoch(rt, at.Table(path))


def test_a_nested_name_that_is_not_utf8_is_damage(rt, tmp_path):
    path = write_arrow(tmp_path / "t.arrow", pa.table({"x": [{"spoilt": 1}]}))
    path.write_bytes(path.read_bytes().replace(b"spoilt", b"spoil\xff"))
    with pytest.raises(at.FormatError, match="t.arrow is damaged in the name of a field"):
        epoch(rt, at.Table(path))


def test_a_parquet_page_with_a_wrong_checksum_is_refused(tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"x": ["a", "sound", "z"]}), path, compression=None, write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"sound", b"wrong"))
    with pytest.raises(at.FormatError, match="t.parquet is damaged"):
        at.Table(path)


@pytest.mark.parametrize("mapper", ["aiotensor", "pyarrow"])
@pytest.mark.parametrize("when", ["before the loader", "after the loader"])
def test_a_truncated_file_is_an_error_for_every_type(rt, tmp_path, mapper, when):
    path = write_arrow(tmp_path / "t.arrow", sample_table().drop_columns("nothing"))
    table = at.Table(path if mapper == "aiotensor" else pa.ipc.open_file(pa.memory_map(str(path))).read_all())
    sources = [(table[name], None) for name in table] + [(table["ragged"], at.Pad())]

    def load(column, convert):
        return at.DataLoader(rt, column, 8, convert=convert, framework="numpy", on_error=print)

    loaders = [load(*source) for source in sources] if when == "after the loader" else None
    os.truncate(path, 0)
    for place, source in enumerate(sources):
        if loaders and source[0]._name in ("bool", "flags", "category"):
            assert len(list(loaders[place])) == 3  # these are decoded into memory when the loader is made
            continue
        with pytest.raises(at.FormatError, match="t.arrow.*truncated"):
            list(loaders[place] if loaders else load(*source))


@pytest.mark.parametrize("form", ["file", "stream"])
def test_a_file_that_is_truncated_while_pyarrow_parses_it_is_an_error(tmp_path, monkeypatch, form):
    path, read_arrow = (
        write_arrow(tmp_path / "t.arrow", in_chunks(sample_table()), form),
        formats.read_arrow,
    )

    def read_and_truncate(source):
        opened = read_arrow(source)
        if isinstance(source, pa.BufferReader):  # the mapped file
            os.truncate(path, 0)
        return opened

    monkeypatch.setattr(formats, "read_arrow", read_and_truncate)
    with pytest.raises(at.FormatError, match="t.arrow changed while it was read"):
        at.Table(path)


def spoil(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 4])):
        place = rng.randrange(len(data) - 8)
        extreme = rng.choice([-1, 0, 2**31 - 1, -(2**31), 2**63 - 1, rng.randrange(64)])
        if rng.random() < 0.5:
            data[place] = rng.randrange(256)
        else:
            size = 8 if extreme >> 32 > 0 else 4
            place -= place % size
            data[place : place + size] = extreme.to_bytes(size, "little", signed=True)
    return data[: rng.randrange(len(data))] if rng.random() < 0.05 else data


@pytest.mark.parametrize("form", ["file", "stream", "lz4", "parquet"])
def test_a_spoilt_file_is_read_or_refused(rt, tmp_path, form):
    rng, whole, outcomes = random.Random(form), in_chunks(sample_table()), set()
    for attempt in range(FUZZ_ROUNDS):
        name = whole.column_names[attempt % whole.num_columns]
        path = tmp_path / f"{attempt}.table"
        if form == "parquet":
            pq.write_table(whole.select(["text" if "view" in name else name]), path, compression=None)
        else:
            write_arrow(path, whole.select([name]), form)
        path.write_bytes(spoil(path.read_bytes(), rng))
        try:
            for column in at.Table(path).values():
                convert = at.Pad() if name in ("ragged", "equal", "fixed") else None
                next(
                    iter(at.DataLoader(rt, column, 32, convert=convert, framework="numpy", prefetch=0)), None
                )
            outcomes.add("read")
        except (ValueError, TypeError) as error:
            assert str(error).startswith(("Table: ", "Pad: ", "DataLoader: "))
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
