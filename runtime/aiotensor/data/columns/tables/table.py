"""Table: the columns of Parquet or Arrow files, of a frame, or of a Hugging Face dataset."""

import os
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from operator import getitem
from typing import Any

import numpy as np

from aiotensor.batches.rows import Field, Reordered, Rows
from aiotensor.data.columns.base import Column
from aiotensor.data.columns.tables import arrow_files, unpack_cache
from aiotensor.data.columns.tables.arrow_column import ArrowColumn
from aiotensor.data.columns.tables.arrow_memory import ArrowMemory
from aiotensor.data.columns.tables.column_names import choose_columns, stored_names
from aiotensor.data.columns.tables.pandas_column import column_of_series
from aiotensor.data.columns.tables.stored_column import StoredColumn
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.extras import require

Columns = dict[Hashable, StoredColumn]


def is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance` that imports nothing: a library that nobody has imported has no objects."""
    kinds: list[Any] = [getattr(sys.modules.get(module), name, ()) for name in names]
    return isinstance(value, tuple(kinds))


class Table(Mapping[Hashable, Column]):
    """A table as a source for `DataLoader`: a mapping of names to columns, whose rows are read by position.

    Numbers, bools and lists that all have one length come as tensors. Lists of unequal length do too, with
    `Pad`. Text, binary and everything else come as Python lists. A null among numbers is a ValueError when
    the loader is made.

    Args:
        source: Parquet or Arrow files (a path, a glob, a folder or a list); a pandas or Polars frame; a
            Hugging Face `Dataset`, with its `select`, `filter` and `shuffle`; or anything else that has
            `__arrow_c_stream__`. Files are mapped, and memory is borrowed.
        columns: The names to read, in this order; by default all.
        cache_dir: Where Parquet and compressed Arrow files are unpacked, once, to be mapped; by default
            `~/.cache/aiotensor/tables`. The call blocks while it unpacks.

    Raises:
        FormatError: A file is damaged, or is neither Parquet nor Arrow.
        ValueError: A column is missing, or the files' columns differ.

    Example:
        table = at.Table("train/*.parquet", ["embedding", "label"])
        for batch in at.DataLoader(rt, table, 256, shuffle=True, framework="torch"):
            train_step(batch["embedding"], batch["label"])
    """

    def __init__(
        self,
        source: Any,
        columns: Iterable[Hashable] | None = None,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        wanted = None if columns is None else _as_names(columns)
        folder = unpack_cache.default_folder() if cache_dir is None else os.path.expanduser(cache_dir)
        self._cache_dir = os.path.abspath(folder)
        self._selection: Array | None = None
        if is_instance(source, "pandas", "DataFrame"):
            source = source.copy(deep=False)  # so that columns that are dropped later can still be pickled
            self._columns = _columns_of_frame(source, wanted)
        elif is_instance(source, "datasets", "Dataset"):
            self._columns, self._selection = _columns_of_dataset(source, wanted), _selection_of(source)
        elif hasattr(source, "__arrow_c_stream__") or is_instance(source, "polars", "LazyFrame"):
            source = _read_stream(source, wanted)
            self._columns = _columns_of_arrow(source, stored_names(source.schema), wanted)
        elif isinstance(source, str | os.PathLike | list | tuple | set | frozenset | Iterator):
            source = arrow_files.find_files(source)
            self._columns = _columns_of_files(source, wanted, self._cache_dir)
        else:
            raise _unknown_source(source)
        self._source, self._wanted = source, wanted

    @property
    def num_rows(self) -> int:
        """The number of rows. As for any mapping, `len(table)` is the number of columns."""
        return len(next(iter(self._columns.values())) if self._selection is None else self._selection)

    def __getitem__(self, name: Hashable) -> Column:
        if name not in self._columns:
            raise KeyError(f"Table: there is no column {name!r}, only {list(self._columns)!r:.500}")
        return _TableColumn(self, name)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Table, cache_dir=self._cache_dir), (self._source, self._wanted)

    def __repr__(self) -> str:
        return f"<Table: {self.num_rows} rows of {list(self._columns)!r:.500}>"


class _TableColumn(Column):
    """A stored column, through its table's selection."""

    def __init__(self, table: Table, name: Hashable) -> None:
        self._table = table
        self._name = name

    def __len__(self) -> int:
        return self._table.num_rows

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, (self._table, self._name)

    def __repr__(self) -> str:
        return f"<column {self._name!r} of a Table: {len(self)} rows>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TableColumn) and other._table is self._table and other._name == self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def _rows(self, field: Field) -> Rows:
        stored, selection = self._table._columns[self._name], self._table._selection
        nulls = stored.null_rows()
        if selection is not None and len(nulls):
            nulls = np.flatnonzero(np.isin(selection, nulls))
        if len(nulls):
            more = f" (and in {len(nulls) - 1} more)" if len(nulls) > 1 else ""
            raise ValueError(
                f"Table: column {self._name!r} has a null in row {nulls[0]}{more}, and a tensor cannot hold "
                "one. Fill or drop the nulls first, or leave the column out with columns="
            )
        rows = stored._rows(field)
        return rows if selection is None else Reordered.selection(rows, selection)


def _as_names(columns: Iterable[Hashable]) -> list[Hashable]:
    if isinstance(columns, str | bytes) or not isinstance(columns, Iterable):
        raise TypeError(f"Table: columns must be a list of names, such as [{columns!r}]")
    if not (names := list(dict.fromkeys(columns))):
        raise ValueError("Table: columns is empty; leave it out to read them all")
    return names


def _unknown_source(source: Any) -> TypeError:
    if is_instance(source, "datasets", "DatasetDict"):
        remedy = f"pass one of its splits, {list(source)}"
    elif is_instance(source, "datasets", "IterableDataset") or isinstance(source, Mapping):
        remedy = "give it straight to the loader"
    else:
        remedy = "it takes paths, a frame, a Hugging Face Dataset, or anything with __arrow_c_stream__"
    return TypeError(f"Table: cannot read a {type(source).__name__}; {remedy}")


def _columns_of_frame(frame: Any, wanted: list[Hashable] | None) -> Columns:
    available = frame.columns.tolist()
    places = {name: place for place, name in enumerate(available)}
    memory = ArrowMemory.of_process()
    return {
        name: column_of_series(name, frame.iloc[:, places[name]], memory)
        for name in choose_columns("the frame", available, available, wanted)
    }


def _read_stream(source: Any, wanted: list[Hashable] | None) -> Any:
    """An Arrow table on the producer's own memory."""
    pa = require("Table", "pyarrow")
    if isinstance(source, pa.Table):
        return source
    if is_instance(source, "polars", "DataFrame", "LazyFrame"):
        # Columns that are left out are then neither computed nor exported.
        available = source.collect_schema().names()
        names = choose_columns("the frame", available, available, wanted)
        if len(names) < len(available):  # by position, since Polars takes some names for patterns
            source = source.select(sys.modules["polars"].nth([available.index(name) for name in names]))
        source = source.lazy().collect()
        for name, kind in source.schema.items():
            # Arrow has no such types. Polars would export its objects as their addresses.
            if str(kind) in ("Object", "Int128", "UInt128"):
                raise TypeError(
                    f"Table: column {name!r} holds {kind}, which cannot be read; cast it to another type, "
                    "or leave it out with columns="
                )
    try:
        reader = pa.RecordBatchReader.from_stream(source)
    except pa.ArrowInvalid as error:
        raise TypeError(
            f"Table: cannot read a {type(source).__name__} as a table ({error}). If it is a single column, "
            "give it to the loader in a dict"
        ) from None
    return reader.read_all()


def _columns_of_arrow(table: Any, default: list[Hashable], wanted: list[Hashable] | None) -> Columns:
    memory, columns = ArrowMemory.of_process(), Columns()
    for name in choose_columns("the table", table.column_names, default, wanted):
        chunked = table.column(name)
        columns[name] = ArrowColumn(name, chunked.chunks or [_no_rows(chunked.type)], memory)
    return columns


def _no_rows(kind: Any) -> Any:
    return require("Table", "pyarrow").nulls(0, kind)


def _columns_of_dataset(dataset: Any, wanted: list[Hashable] | None) -> Columns:
    form = dataset.format
    if form["type"] == "custom":
        raise ValueError(
            "Table: reads a Dataset's stored rows, and would pass over its transform. Give the Dataset "
            "straight to the loader to keep the transform, or pass dataset.with_format(None) to do without"
        )
    shown = dataset.column_names if form["output_all_columns"] else form["columns"]
    return _columns_of_arrow(dataset.data.table, [n for n in dataset.column_names if n in shown], wanted)


def _selection_of(dataset: Any) -> Array | None:
    """The stored rows that `select`, `filter`, `sort` and `shuffle` have left, in their order."""
    if dataset._indices is None:  # datasets has no public way to ask
        return None
    chunks = dataset._indices.column(0).chunks or [_no_rows("uint64")]
    rows = ArrowColumn("indices", chunks, ArrowMemory.of_process()).copy_numbers().astype(np.int64)
    if len(rows) and not 0 <= rows.min() <= rows.max() < dataset.data.num_rows:
        raise FormatError("Table: the Dataset selects rows that it does not have; its cache is damaged")
    return rows


def _columns_of_files(paths: list[str], wanted: list[Hashable] | None, cache_dir: str) -> Columns:
    memory, files = ArrowMemory(), []
    for path in paths:
        files.append(file := arrow_files.open_file(path, wanted, cache_dir, memory))
        names = choose_columns(path, file.schema.names, stored_names(file.schema), wanted)
        if len(files) == 1:
            types = {name: file.schema.field(name).type for name in names}
        elif differing := [name for name in (*types, *names) if name not in types or name not in names]:
            raise ValueError(
                f"Table: only one of {paths[0]} and {path} has the column {differing[0]!r}; name those that "
                "all the files have in columns="
            )
        for name, kind in types.items():
            if (found := file.schema.field(name).type) != kind:
                raise ValueError(
                    f"Table: column {name!r} is {kind} in {paths[0]}, but {found} in {path}. Save the files "
                    "with one schema, or leave the column out with columns="
                )
    origins = [file.path for file in files for _ in file.batches] or paths[:1]
    columns = Columns()
    for name, kind in types.items():
        arrays = [batch.column(name) for file in files for batch in file.batches] or [_no_rows(kind)]
        columns[name] = ArrowColumn(name, arrays, memory, origins)
    return columns
