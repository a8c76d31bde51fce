"""JSON Lines gives the values that were written, or names the line that is wrong."""

import json

import pandas as pd
import pyarrow as pa
import pytest

import aiotensor as at
from aiotensor.data.columns.tables import json_lines
from tests.tables.batches import padded, rows

VALUES = {
    "id": [2**63 - 1, -1, 0],
    "text": ["2024-01-02", "007", "naïve \u2028 😀\n"],
    "day": ["2024-01-02"] * 3,
    "ids": [[], [1], [2, 3]],
    "chat": [[], None, [{"role": "user", "ok": True}]],
}
LINES = [json.dumps(row, ensure_ascii=False) for row in pa.table(VALUES).to_pylist()]


@pytest.fixture(params=["one block", "a block for each line"])
def blocks(request, monkeypatch):
    if request.param != "one block":
        monkeypatch.setattr(json_lines, "_BLOCK_BYTES", 1)


def test_what_pandas_and_polars_write_is_read(cpu, tmp_path):
    pd.DataFrame(VALUES).to_json(tmp_path / "a.json.gz", orient="records", lines=True)
    pytest.importorskip("polars").DataFrame(VALUES).write_ndjson(tmp_path / "b.ndjson")
    with pa.output_stream(tmp_path / "c.jsonl.zst") as stream:
        stream.write("\n".join(LINES).encode())
    for name in ("a.json.gz", "b.ndjson", "c.jsonl.zst"):
        assert rows(cpu, table := at.Table(tmp_path / name)) == VALUES
    assert rows(cpu, table["ids"], convert=at.Pad()) == padded(VALUES["ids"])


@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", "\n\n \t\n", "\n\ufeff"], ids=repr)
def test_line_ends_blank_lines_and_byte_order_marks_do_not_matter(cpu, tmp_path, blocks, between):
    (tmp_path / "t.jsonl").write_bytes(("\ufeff" + between.join(LINES) + between).encode())
    assert rows(cpu, at.Table(tmp_path / "t.jsonl")) == VALUES


def test_later_lines_may_widen_types_and_add_keys(cpu, tmp_path, blocks):
    (tmp_path / "t.jsonl").write_text('{"x": 1, "m": {"a": 1}}\n{"m": {"b": "c"}, "x": 0.5, "new": "n"}\n')
    expected = {"x": [1, 0.5], "m": [{"a": 1, "b": None}, {"a": None, "b": "c"}], "new": [None, "n"]}
    assert rows(cpu, at.Table(tmp_path / "t.jsonl")) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"x": 1', "line 3 of .*t.jsonl is not valid JSON"),
        (b"[1]", "line 3 of .*t.jsonl is not an object"),
        (b'{"x": "\xe9"}', "line 3 of .*t.jsonl is not UTF-8"),
        (b"[" * 100_000, "line 3 of .*t.jsonl"),
        (b'{"x": "1"}', "line 3 of .*t.jsonl, 'x' is '1'.*columns="),
        (b'{"x": true}', "line 3 of .*t.jsonl, 'x' is True"),
        (b'{"x": %d}' % 2**70, "line 3 of .*t.jsonl, 'x' is 118"),
        (b'{"x": 0.5}', "t.jsonl, 'x' is .* does not fit"),
        (b'{"y": "\\ud83d"}', "line 3 of .*t.jsonl, 'y'"),
        (json.dumps({"y": dict.fromkeys(range(1001))}).encode(), "line 3 .* over 1,000 different keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, blocks, line, message):
    (tmp_path / "t.jsonl").write_bytes(b'{"x": %d}\n\n%s\n{"x": 2}\n' % (2**53 + 1, line))
    with pytest.raises(at.FormatError, match=message):
        at.Table(tmp_path / "t.jsonl")


@pytest.mark.parametrize("form", ["%s", "[null, %s]", '{"a": [[%s]], "b": 1}'])
def test_a_bool_among_floats_is_refused(tmp_path, blocks, form):
    values = [form % "0.5", "null", form % "true"]
    (tmp_path / "t.jsonl").write_text("".join(f'{{"x": {value}}}\n' for value in values))
    with pytest.raises(at.FormatError, match="line 3 of .*t.jsonl, 'x' is .*True"):
        at.Table(tmp_path / "t.jsonl")


def test_a_column_that_is_left_out_may_hold_anything(cpu, tmp_path):
    (tmp_path / "t.jsonl").write_text('{"x": 1, "meta": 1}\n{"x": 2, "meta": "a"}')
    assert rows(cpu, at.Table(tmp_path / "t.jsonl", ["x"])) == {"x": [1, 2]}
    with pytest.raises(ValueError, match=r"no column 'y'; it has \['x', 'meta'\]"):
        at.Table(tmp_path / "t.jsonl", ["y"])


@pytest.mark.parametrize("options", [{}, {"orient": "records"}, {"indent": 2}], ids=str)
def test_a_whole_document_is_not_taken_for_a_row(tmp_path, options):
    pd.DataFrame({"x": [1, 2]}).to_json(tmp_path / "t.json", **options)
    with pytest.raises(at.FormatError, match="t.json .*pandas.read_json"):
        at.Table(tmp_path / "t.json")


def test_a_compressed_file_that_is_cut_short_is_refused(tmp_path):
    pd.DataFrame({"x": range(100)}).to_json(path := tmp_path / "t.jsonl.gz", orient="records", lines=True)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(at.FormatError, match="t.jsonl.gz is damaged or truncated"):
        at.Table(path)
