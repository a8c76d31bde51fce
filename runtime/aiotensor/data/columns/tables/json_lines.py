"""Converts JSON Lines, an object on each line, to an Arrow stream in the cache.

pyarrow's own reader would turn text that looks like a date into a time, round large integers, and fail on a
column that nobody asked for.
"""

import codecs
import io
import json
import os
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from aiotensor.data.columns.tables.schemas import common_type
from aiotensor.data.columns.tables.table_file import TableFile, blaming
from aiotensor.errors import FormatError
from aiotensor.extras import require
from aiotensor.stores.cache import Cache
from aiotensor.stores.progress import ProgressLine

_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
_BLOCK_BYTES = 2 << 20  # of text, which is converted at a time
_MOST_FIELDS = 1000  # of a line or a column. Every row takes room for each, whether it has it or not
_OTHER_JSON = "For JSON that is not an object on each line, use pandas.read_json, and pass the frame"

Block = dict[int, dict[str, Any]]  # rows by the numbers of their lines


def codec_of(name: str) -> str | None:
    return _CODECS.get(os.path.splitext(name.lower())[1])


def has_ending(name: str, endings: str | tuple[str, ...] = (".jsonl", ".ndjson")) -> bool:
    return (os.path.splitext(name)[0] if codec_of(name) else name).lower().endswith(endings)


def as_arrow(file: TableFile, wanted: list[Any] | None, cache: Cache, progress: ProgressLine) -> TableFile:
    """Columns that are not `wanted` are kept only by name."""
    source = file.identity, "JSON Lines", wanted

    def read(path: str) -> TableFile | None:
        copy = TableFile(file.name, path, source)
        return copy if copy.is_whole_stream else None

    def write(target: IO[bytes]) -> None:
        types: dict[str, Any] = {}
        while not _write(file, wanted, types, target, progress):
            progress.advance(-file.size)
            target.seek(0)
            target.truncate()

    return cache.entry(source, file.version, read, write)


def _write(
    file: TableFile,
    wanted: list[Any] | None,
    types: dict[str, Any],
    target: IO[bytes],
    progress: ProgressLine,
) -> bool:
    """Widens `types` to fit every line. False if the first block's were too narrow, so it must run again."""
    pa = require("Table", "pyarrow")
    writer = schema = None
    for block in _blocks(file, progress):
        types |= {name: pa.null() for row in block.values() for name in row if name not in types}
        if len(types) > _MOST_FIELDS:
            raise FormatError(f"Table: the lines of {file.name} have over {_MOST_FIELDS:,} different keys")
        arrays = [
            _column(file, block, name, kind) if wanted is None or name in wanted else pa.nulls(len(block))
            for name, kind in types.items()
        ]
        batch = pa.record_batch(arrays, list(types))
        types |= zip(types, batch.schema.types, strict=True)
        if writer is None:
            writer, schema = pa.ipc.new_stream(target, batch.schema), batch.schema
        if batch.schema == schema:
            writer.write_batch(batch)
    assert writer is not None
    writer.close()
    return bool(batch.schema == schema)


def _blocks(file: TableFile, progress: ProgressLine) -> Iterator[Block]:
    """At least one, which may be empty."""
    pa, codec = require("Table", "pyarrow"), codec_of(file.name)
    block: Block = {}
    nbytes = rows = position = 0
    with file.open() as stored, blaming(file.name), open(stored.fileno(), "rb", closefd=False) as raw:
        lines = (
            io.BufferedReader(pa.CompressedInputStream(raw, codec)) if codec else raw
        )  # which closes `raw`
        for number, line in enumerate(chain.from_iterable(map(bytes.splitlines, lines)), 1):
            if nbytes >= _BLOCK_BYTES:
                yield block
                progress.advance(raw.tell() - position)
                block, nbytes, position = {}, 0, raw.tell()
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                block[number] = _parse(file, number, line)
                nbytes, rows = nbytes + len(line), rows + 1
    # Spark's files may have one row. In any other, a whole data set would pass for a row.
    if rows == 1 and not has_ending(file.name) and not os.path.basename(file.name).startswith("part-"):
        raise FormatError(
            f"Table: {file.name} is one JSON document; if it is a row, name it .jsonl. {_OTHER_JSON}"
        )
    progress.advance(file.size - position)
    yield block


def _parse(file: TableFile, number: int, line: bytes) -> dict[str, Any]:
    try:
        if isinstance(row := json.loads(line.decode()), dict):
            return row
        cause = f"is not an object: it starts with {line[:20]!r}. {_OTHER_JSON}"
    except UnicodeError as error:
        cause = f"is not UTF-8 ({error}); save the file in that encoding"
    except json.JSONDecodeError as error:
        cause = (
            f"is not valid JSON: {error.msg}, at character {error.pos + 1}. Mend or remove it. {_OTHER_JSON}"
        )
    except (ValueError, RecursionError) as error:
        cause = f"cannot be read: {error}"
    raise FormatError(f"Table: line {number} of {file.name} {cause}")


def _count_fields(kind: Any) -> int:
    return sum(1 + _count_fields(kind.field(number).type) for number in range(kind.num_fields))


def _has_bool_among_floats(pa: Any, values: list[Any], kind: Any) -> bool:
    """pyarrow refuses one among integers, but makes 1.0 of it here."""
    if pa.types.is_floating(kind):
        return bool in set(map(type, values))
    if pa.types.is_struct(kind):
        return any(
            _has_bool_among_floats(pa, [value.get(field.name) for value in values if value], field.type)
            for field in kind
        )
    return bool(kind.num_fields) and _has_bool_among_floats(
        pa, list(chain.from_iterable(filter(None, values))), kind.value_type
    )


def _column(file: TableFile, block: Block, name: str, earlier: Any) -> Any:
    """An array whose type holds both these rows' values and those of the `earlier` type."""
    pa = require("Table", "pyarrow")
    values = [row.get(name) for row in block.values()]

    def convert(count: int) -> Any:
        """The array of the first `count` values, or why there is none."""
        try:
            kind = common_type([earlier, pa.infer_type(values[:count]) if count else earlier])
            if _count_fields(kind) > _MOST_FIELDS:
                return f"its objects have over {_MOST_FIELDS:,} different keys"
            array = pa.array(values[:count], kind)
            return (
                "true and false are not numbers"
                if _has_bool_among_floats(pa, values[:count], kind)
                else array
            )
        except (pa.ArrowException, OverflowError, UnicodeError, RecursionError) as error:
            return str(error)

    if not isinstance(array := convert(len(values)), str):
        return array
    place = bisect_left(range(len(values)), True, key=lambda last: isinstance(convert(last + 1), str))
    before = next((f", after {value!r:.80}" for value in reversed(values[:place]) if value is not None), "")
    raise FormatError(
        f"Table: in line {list(block)[place]} of {file.name}, {name!r} is {values[place]!r:.80}{before}, "
        f"which does not fit in one column ({convert(place + 1):.200}). Give it one type in every line, with "
        "null for no value and integers within 64 bits, or leave it out with columns="
    )
