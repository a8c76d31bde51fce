"""Reads a table's files as Arrow arrays of one schema, which lie in mapped files."""

import os
from collections.abc import Hashable
from contextlib import suppress
from typing import IO, Any

import numpy as np

from aiotensor.data.columns.tables import formats, json_lines
from aiotensor.data.columns.tables.arrow_column import ArrowColumn
from aiotensor.data.columns.tables.arrow_memory import ArrowMemory
from aiotensor.data.columns.tables.finding import FoundFile, partition_values
from aiotensor.data.columns.tables.schemas import choose_columns, common_type, load_pandas_types, stored_names
from aiotensor.data.columns.tables.table_file import TableFile, blaming, download_all
from aiotensor.errors import FormatError
from aiotensor.extras import require
from aiotensor.stores.cache import Cache
from aiotensor.stores.local import map_file
from aiotensor.stores.paths import is_url
from aiotensor.stores.progress import ProgressLine
from aiotensor.stores.remote import StoreSession, Url


def read_files(
    found: list[FoundFile], wanted: list[Hashable] | None, session: StoreSession, cache: Cache
) -> dict[Any, ArrowColumn]:
    pa = require("Table", "pyarrow")
    if is_url(found[0].path):
        files = download_all([Url(session, path) for path, _ in found], cache)
    else:
        files = [TableFile(path, path, os.path.realpath(path)) for path, _ in found]
    texts = list(filter(formats.is_json, files))
    with ProgressLine("Table: parsing", sum(file.size for file in texts)) as progress:
        parsed = {file: json_lines.as_arrow(file, wanted, cache, progress) for file in texts}
    files = [parsed.get(file, file) for file in files]

    schemas = list(map(formats.read_schema, files))
    stored = dict.fromkeys(name for schema in schemas for name in schema.names)
    partitions = {name: values for name, values in partition_values(found).items() if name not in stored}
    owner = files[0].name + f", with the {len(files) - 1:,} files after it," * (len(files) > 1)
    names = choose_columns(owner, [*stored, *partitions], stored_names([*stored, *partitions]), wanted)
    # If only partitions are asked for, a stored column still has to count the rows.
    schema = _common_schema(files, schemas, [name for name in names if name in stored] or list(stored)[:1])

    memory, chunks = ArrowMemory(), []
    with ProgressLine("Table: unpacking", sum(file.size for file in files)) as progress:
        for number, (file, own) in enumerate(zip(files, schemas, strict=True)):
            chunks += [(number, batch) for batch in _open(file, own, schema, cache, memory, progress)]
    origins = [files[number].name for number, _ in chunks] or [files[0].name]
    # The indices of every partition's rows. Pages of zeros take no memory.
    zeros = np.zeros(max((len(batch) for _, batch in chunks), default=0) if partitions else 0, np.int8)

    def column(name: Any) -> ArrowColumn:
        if (values := partitions.get(name)) is None:
            arrays = [batch.column(name) for _, batch in chunks]
        else:
            repeat = pa.DictionaryArray.from_arrays
            arrays = [repeat(zeros[: len(batch)], values.slice(number, 1)) for number, batch in chunks]
        kind = (schema.field(name) if values is None else values).type
        return ArrowColumn(name, arrays or [pa.nulls(0, kind)], memory, origins)

    return {name: column(name) for name in names}


def _common_schema(files: list[TableFile], schemas: list[Any], names: list[Any]) -> Any:
    pa = require("Table", "pyarrow")
    types: dict[str, dict[Any, str]] = {name: {} for name in names}  # with the first file that has each
    seen: set[str] = set()
    for file, schema in zip(files, schemas, strict=True):
        present = schema.names
        if seen and present and seen.isdisjoint(present):
            raise ValueError(
                f"Table: {file.name} has no column in common with the files before it, such as "
                f"{files[0].name}, so it is another table; pass a glob or a list that leaves it out"
            )
        seen.update(present)
        if chosen := [name for name in present if name in types]:
            fields = pa.schema(map(schema.field, choose_columns(file.name, present, chosen, None)))
            for field in pa.ipc.read_schema(fields.serialize()) if load_pandas_types(fields) else fields:
                if field.type not in (kinds := types[field.name]):
                    kinds[field.type] = file.name

    def common(name: str) -> Any:
        try:
            return common_type(list(types[name]))
        except pa.ArrowException:
            found = ", but ".join(f"{kind} in {path}" for kind, path in list(types[name].items())[:4])
            raise ValueError(
                f"Table: column {name!r} is {found}. Save the files with one schema, or leave the column out "
                "with columns="
            ) from None

    return pa.schema({name: common(name) for name in names})


def _open(
    file: TableFile, own: Any, schema: Any, cache: Cache, memory: ArrowMemory, progress: ProgressLine
) -> list[Any]:
    """Batches with the columns of `schema`: in the file itself if possible, or else in a plain copy."""
    present = set(own.names)
    fits = all(field.name in present and own.field(field.name).type == field.type for field in schema)
    if fits and not formats.is_parquet(file) and (batches := _map(file, memory)) is not None:
        return batches

    def read(path: str) -> list[Any] | None:
        with suppress(FormatError):
            if (copy := TableFile(path, path, None)).is_whole_stream:
                return _map(copy, memory, is_ours=True)
        return None

    def write(target: IO[bytes]) -> None:
        names = [name for name in schema.names if name in present] or own.names[:1]
        # Arrow's stream format, since its file format allows only one dictionary for a categorical column.
        with require("Table", "pyarrow.ipc").new_stream(target, schema) as writer:
            for batch in formats.read_batches(file, names, progress):
                writer.write_batch(_conformed(file, batch, schema))

    least_room = file.size if present <= set(schema.names) else 0
    version = file.version, schema.serialize().to_pybytes()
    return cache.entry((file.identity, schema.names), version, read, write, least_room)


def _conformed(file: TableFile, batch: Any, schema: Any) -> Any:
    pa, arrays, present = require("Table", "pyarrow"), [], set(batch.schema.names)
    for field in schema:
        array = batch.column(field.name) if field.name in present else pa.nulls(len(batch), field.type)
        try:
            array = array if array.type == field.type else array.cast(field.type)
        except pa.ArrowException as error:
            raise ValueError(
                f"Table: column {field.name!r} of {file.name} does not fit in {field.type}, which the other "
                f"files need: {error}. Save them with one schema, or leave the column out with columns="
            ) from None
        if array.null_count and pa.types.is_floating(field.type):  # here, so that no loader has to copy them
            array = pa.array(array.to_numpy(zero_copy_only=False))
        arrays.append(array)
    return pa.record_batch(arrays, schema=schema)


def _map(file: TableFile, memory: ArrowMemory, is_ours: bool = False) -> list[Any] | None:
    """The batches where they lie in the file. None if it is compressed, or has the other byte order."""
    pa = require("Table", "pyarrow")

    def parse() -> list[Any] | None:
        addresses, batches = range(whole.address, whole.address + whole.size), []
        for batch in formats.read_arrow(pa.BufferReader(whole))[1]:
            batch.validate()  # the sizes of its buffers; offsets are checked when they are used
            buffers = (buffer for array in batch.columns for buffer in array.buffers() if buffer)
            if not is_ours and any(buffer.address not in addresses for buffer in buffers):
                return None
            batches.append(batch)
        return batches

    with file.open() as opened, blaming(file.name):
        mapped = map_file(opened, file.path)
        whole = pa.py_buffer(mapped)
        batches: list[Any] | None = mapped.lend(parse)
    if batches is not None:
        memory.add(mapped, file.path, whole)
    return batches
