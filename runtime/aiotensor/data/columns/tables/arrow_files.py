"""Opens Arrow and Parquet files as record batches that lie in mapped files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

from aiotensor.data.columns.tables import unpack_cache
from aiotensor.data.columns.tables.arrow_memory import ArrowMemory
from aiotensor.data.columns.tables.column_names import choose_columns, stored_names
from aiotensor.errors import FormatError
from aiotensor.extras import require
from aiotensor.stores.advice import SAMPLE_BYTES, TABLE, advice_for_name, wrong_format
from aiotensor.stores.local import map_file, open_regular
from aiotensor.stores.paths import Paths, as_absolute, as_paths, shard_order

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_BATCH_BYTES = 16 << 20  # what is unpacked at a time
_MOST_BATCH_ROWS = 1 << 16
_PROBE_ROWS = 16


class ArrowFile(NamedTuple):
    """`path` is the user's, also if the batches lie in the cache."""

    path: str
    schema: Any
    batches: list[Any]


def find_files(given: Paths) -> list[str]:
    is_folder = isinstance(given, str | os.PathLike) and os.path.isdir(os.path.expanduser(given))
    paths = [as_absolute("Table", given)] if is_folder else as_paths("Table", given)
    return [file for path in paths for file in _files_of(path)]


def _files_of(path: str) -> list[str]:
    """The path itself; or the tables in a folder, as Spark or `Dataset.save_to_disk` leaves them."""
    if not os.path.isdir(path):
        return [path]
    names = sorted((name for name in os.listdir(path) if not name.startswith((".", "_"))), key=shard_order)
    if any("=" in name and os.path.isdir(os.path.join(path, name)) for name in names):
        raise ValueError(
            f"Table: {path} is partitioned, with columns in the names of its folders. Pass the glob "
            f"'{path}/**/*.parquet' to do without those columns, or else pyarrow.parquet.read_table(path)"
        )
    if "state.json" in names:  # datasets keeps the results of later `map` calls there too
        names = [name for name in names if not name.startswith("cache-")]
    if not (files := [os.path.join(path, name) for name in names if name.lower().endswith(TABLE.endings)]):
        raise ValueError(f"Table: the folder {path} has no Parquet or Arrow file; pass a subfolder or a glob")
    return files


def open_file(path: str, columns: list[Any] | None, cache_dir: str, memory: ArrowMemory) -> ArrowFile:
    with open_regular("Table", path) as file:
        start = file.read(SAMPLE_BYTES)
        if not start.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
            raise _not_a_table(path, start)
        if start.startswith(_PARQUET):
            return _open_parquet(file, path, columns, cache_dir, memory)
        with _blaming(path):
            if opened := _map_batches(file, path, memory):
                return opened
            schema, batches = _read_arrow(file)
        # It is compressed, as Feather files are by default, or has the other byte order.
        names = choose_columns(path, schema.names, stored_names(schema), columns)
        unpacked = (batch.select(names) for batch in _checked(path, batches))
        return _open_unpacked(file, path, _select(schema, names), unpacked, None, cache_dir, memory)


def _not_a_table(path: str, start: bytes) -> FormatError:
    cause = f"it starts with {start[:8]!r}. Read any other format with pandas, and pass the frame"
    return wrong_format(
        f"Table: {path}", "a Parquet or Arrow file", start, advice_for_name(path, TABLE) or cause
    )


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    """Turn what pyarrow says of a bad file into a FormatError."""
    pa = require("Table", "pyarrow")
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno is not None:  # the system's, not the parser's
            raise
        raise FormatError(f"Table: {path} is damaged or truncated: {str(error)[:300]}") from None


def _select(schema: Any, names: list[Any]) -> Any:
    return require("Table", "pyarrow").schema([schema.field(name) for name in names])


def _read_arrow(source: Any) -> tuple[Any, Iterator[Any]]:
    """The schema and the batches of Arrow's file format, or of its stream format."""
    ipc = require("Table", "pyarrow.ipc")
    source.seek(0)
    is_stream = source.read(len(_ARROW_FILE)) != _ARROW_FILE
    source.seek(0)
    options = ipc.IpcReadOptions(use_threads=False)
    if is_stream:
        stream = ipc.open_stream(source, options=options)
        return stream.schema, iter(stream)
    reader = ipc.open_file(source, options=options)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _map_batches(file: BinaryIO, path: str, memory: ArrowMemory, is_ours: bool = False) -> ArrowFile | None:
    """The batches where they lie in the file. None if they cannot be used from there."""
    mapped = map_file(file, path)
    whole = require("Table", "pyarrow").py_buffer(mapped)
    if (parsed := mapped.lend(lambda: _parse_in_place(whole, is_ours))) is None:
        return None
    memory.add(mapped, path, whole)
    return ArrowFile(path, *parsed)


def _parse_in_place(whole: Any, is_ours: bool) -> tuple[Any, list[Any]] | None:
    addresses = range(whole.address, whole.address + whole.size)
    schema, stored = _read_arrow(require("Table", "pyarrow").BufferReader(whole))
    _ = schema.names, str(schema)  # they raise if a name is not UTF-8
    batches = []
    for batch in stored:
        batch.validate()  # the sizes of its buffers; offsets are checked when they are used
        buffers = (buffer for array in batch.columns for buffer in array.buffers() if buffer)
        if not is_ours and any(buffer.address not in addresses for buffer in buffers):
            return None
        batches.append(batch)
    return schema, batches


def _checked(path: str, batches: Iterator[Any]) -> Iterator[Any]:
    """Arrow's writer follows offsets without checking them."""
    with _blaming(path):
        for batch in batches:
            batch.validate(full=True)
            yield batch


def _open_parquet(
    file: BinaryIO, path: str, columns: list[Any] | None, cache_dir: str, memory: ArrowMemory
) -> ArrowFile:
    pq = require("Table", "pyarrow.parquet")
    with _blaming(path):
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        schema, rows = parquet.schema_arrow, parquet.metadata.num_rows
        _ = str(schema)  # raises if a name is not UTF-8
        names = choose_columns(path, schema.names, stored_names(schema), columns)
    batches = _checked(path, _read_parquet(parquet, path, names))
    return _open_unpacked(file, path, _select(schema, names), batches, rows, cache_dir, memory)


def _read_parquet(parquet: Any, path: str, names: list[Any]) -> Iterator[Any]:
    rows = 0
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        options = {"row_groups": [number], "columns": names, "use_threads": False}
        # The stated size is that of the encoded values, and repeated ones unpack to far more.
        probe = next(parquet.iter_batches(_PROBE_ROWS, **options), None)
        probed = 0 if probe is None else probe.get_total_buffer_size() // max(probe.num_rows, 1)
        row_bytes = max(probed, group.total_byte_size // max(group.num_rows, 1), 1)
        for batch in parquet.iter_batches(min(_BATCH_BYTES // row_bytes + 1, _MOST_BATCH_ROWS), **options):
            rows += batch.num_rows
            yield batch.select(names)
    if rows != parquet.metadata.num_rows:
        raise FormatError(f"Table: {path} is damaged: it claims {parquet.metadata.num_rows} rows, not {rows}")


def _open_unpacked(
    file: BinaryIO,
    path: str,
    schema: Any,
    batches: Iterator[Any],
    rows: int | None,
    cache_dir: str,
    memory: ArrowMemory,
) -> ArrowFile:
    """Map the cache's plain copy of a file. It is written from `batches` unless a sound one is there."""
    target = unpack_cache.entry_for(file, path, schema.names, cache_dir)

    def open_copy() -> ArrowFile | None:
        with suppress(OSError, FormatError), open(target, "rb") as copy, _blaming(target):
            if unpack_cache.is_whole(copy) and (opened := _map_batches(copy, target, memory, is_ours=True)):
                found = sum(batch.num_rows for batch in opened.batches)
                if opened.schema.names == schema.names and rows in (None, found):
                    return opened._replace(path=path)
        return None

    if opened := open_copy():
        return opened
    with unpack_cache.exclusively(target):
        if opened := open_copy():  # another process has written it meanwhile
            return opened
        unpack_cache.write(target, schema, batches)
        if opened := open_copy():
            return opened
    raise FormatError(f"Table: {path} was unpacked to {target}, which cannot be read back")
