"""Tells a table's file formats apart, and reads Parquet and Arrow a bounded batch at a time."""

import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from aiotensor.data.columns.tables import json_lines
from aiotensor.data.columns.tables.schemas import with_leaves
from aiotensor.data.columns.tables.table_file import TableFile, blaming
from aiotensor.errors import FormatError
from aiotensor.extras import require
from aiotensor.stores.advice import TABLE, advice_for_name, advice_for_start, wrong_format
from aiotensor.stores.progress import ProgressLine

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_OLD_STREAM = re.compile(rb"...\0[\x04-\x20]\0\0\0", re.DOTALL)  # before Arrow 0.15: two small lengths
_BATCH_BYTES = 16 << 20  # what is unpacked at a time
_MOST_ROWS = 1 << 16  # that are decoded at a time
_MOST_UNEVEN_ROWS = 512  # the same for text and lists, since nothing tells how long the next rows are
_PROBE_ROWS = 16


def is_parquet(file: TableFile) -> bool:
    return file.start.startswith(_PARQUET)


def is_json(file: TableFile) -> bool:
    """False for Parquet and Arrow. Raises for anything else."""
    name, start = file.name, file.start
    if start.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
        return False
    if name.lower().endswith(TABLE.endings) and _OLD_STREAM.match(start):
        return False
    if json_lines.has_ending(name, (".jsonl", ".ndjson", ".json")):
        if not start or json_lines.codec_of(name) or not advice_for_start(start):
            return True
    elif re.match(rb'\s*\{\s*"', start):
        return True
    cause = f"it starts with {start[:8]!r}. Read any other format with pandas, and pass the frame"
    expected = "a Parquet, Arrow or JSON Lines file"
    raise wrong_format(f"Table: {name}", expected, start, advice_for_name(name, TABLE) or cause)


def _open_parquet(opened: BinaryIO) -> Any:
    return require("Table", "pyarrow.parquet").ParquetFile(
        opened,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # Spark's times; in nanoseconds, those after 2262 wrap around
    )


def read_arrow(source: Any) -> tuple[Any, Iterator[Any]]:
    """The schema and the batches of Arrow's file format, or of its stream format."""
    ipc = require("Table", "pyarrow.ipc")
    is_stream = source.read(len(_ARROW_FILE)) != _ARROW_FILE
    source.seek(0)
    options = ipc.IpcReadOptions(use_threads=False)
    if is_stream:
        stream = ipc.open_stream(source, options=options)
        return stream.schema, iter(stream)
    reader = ipc.open_file(source, options=options)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def read_schema(file: TableFile) -> Any:
    with file.open() as opened, blaming(file.name):
        schema = _open_parquet(opened).schema_arrow if is_parquet(file) else read_arrow(opened)[0]
        _ = schema.names, str(schema)  # they raise if a name is not UTF-8
    return schema


def read_batches(file: TableFile, names: list[Any], progress: ProgressLine) -> Iterator[Any]:
    """Batches that have at least these columns, and whose offsets are sound."""
    with file.open() as opened, blaming(file.name):
        if is_parquet(file):
            yield from _read_parquet(file, _open_parquet(opened), names, progress)
            return
        position = 0
        for batch in read_arrow(opened)[1]:
            yield _checked(batch.select(names))
            progress.advance(opened.tell() - position)
            position = opened.tell()


def _checked(batch: Any) -> Any:
    """Arrow's writer follows offsets without checking them."""
    pa = require("Table", "pyarrow")

    def as_bytes(kind: Any) -> Any:
        """Sound files have values that pyarrow's check objects to, such as a date with a time of day."""
        is_limited = pa.types.is_date(kind) or pa.types.is_time(kind) or pa.types.is_decimal(kind)
        return pa.binary(kind.byte_width) if is_limited else kind

    try:
        batch.validate(full=True)
    except pa.ArrowInvalid:
        batch.validate()
        for array in batch.columns:
            kind = with_leaves(array.type, as_bytes)
            (array if kind == array.type else array.view(kind)).validate(full=True)
    return batch


def _read_parquet(file: TableFile, parquet: Any, names: list[Any], progress: ProgressLine) -> Iterator[Any]:
    pa, schema, claimed = require("Table", "pyarrow"), parquet.schema_arrow, parquet.metadata.num_rows
    kinds = [schema.field(name).type for name in names]
    is_even = all(pa.types.is_primitive(kind) or pa.types.is_dictionary(kind) for kind in kinds)
    rows = 0
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        options = {"row_groups": [number], "columns": names, "use_threads": False}
        # The stated size is that of the encoded values, and repeated ones unpack to far more.
        probe = next(parquet.iter_batches(_PROBE_ROWS, **options), None)
        probed = 0 if probe is None else probe.get_total_buffer_size() // max(probe.num_rows, 1)
        row_bytes = max(probed, group.total_byte_size // max(group.num_rows, 1), 1)
        count = min(_BATCH_BYTES // row_bytes + 1, _MOST_ROWS if is_even else _MOST_UNEVEN_ROWS)
        for batch in _joined(_checked(part.select(names)) for part in parquet.iter_batches(count, **options)):
            rows += batch.num_rows
            yield batch
            progress.advance(file.size * batch.num_rows // max(claimed, 1))
    if rows != claimed:
        raise FormatError(f"Table: {file.name} is damaged: it claims {claimed} rows, not {rows}")


def _joined(batches: Iterator[Any]) -> Iterator[Any]:
    """Fewer and larger batches, since opening a table takes time for each."""
    for first in batches:
        parts, nbytes = [first], first.get_total_buffer_size()
        while nbytes < _BATCH_BYTES and (batch := next(batches, None)) is not None:
            parts.append(batch)
            nbytes += batch.get_total_buffer_size()
        yield from require("Table", "pyarrow").Table.from_batches(parts).combine_chunks().to_batches()
