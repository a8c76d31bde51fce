"""Table: the columns of Parquet, Arrow or JSON Lines files, of a frame, or of a Hugging Face dataset."""

import os
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from operator import getitem
from typing import Any

import numpy as np

from aiotensor.batches.rows import Field, Reordered, Rows
from aiotensor.data.columns.base import Column
from aiotensor.data.columns.tables.arrow_column import ArrowColumn
from aiotensor.data.columns.tables.arrow_files import read_files
from aiotensor.data.columns.tables.arrow_memory import ArrowMemory
from aiotensor.data.columns.tables.finding import FoundFile, find_files
from aiotensor.data.columns.tables.pandas_column import column_of_series
from aiotensor.data.columns.tables.schemas import choose_columns, load_pandas_types, stored_names
from aiotensor.data.columns.tables.stored_column import StoredColumn
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.extras import require
from aiotensor.stores.cache import DEFAULT_LIMIT, Cache
from aiotensor.stores.paths import StorageOptions
from aiotensor.stores.remote import StoreSession

Columns = Mapping[Hashable, StoredColumn]


class _Files(list[FoundFile]):
    """What a table of files is pickled with, so that its copy does not look for them again."""


def is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance` that imports nothing: a library that nobody has imported has no objects."""
    kinds: list[Any] = [getattr(sys.modules.get(module), name, ()) for name in names]
    return isinstance(value, tuple(kinds))


class Table(Mapping[Hashable, Column]):
    """A table as a source for `DataLoader`: a mapping of names to columns, whose rows are read by position.

    Numbers, bools and lists that all have one length come as tensors. Lists of unequal length do too, with
    `Pad`. Text, binary and everything else come as Python lists. A null among floats is NaN; among
    integers or bools it is a ValueError when the loader is made.

    Args:
        source: Parquet, Arrow or JSON Lines files (a path or URL, a glob, a folder or a list); a pandas or
            Polars frame; a Hugging Face `Dataset`, with its `select`, `filter` and `shuffle`; or anything
            else that has `__arrow_c_stream__`. Files are mapped, and memory is borrowed.
        columns: The names to read, in this order; by default all.
        storage_options: The credentials and settings for URLs.
        cache_dir: Where files are downloaded and unpacked, once, to be mapped; by default
            `~/.cache/aiotensor`. The call blocks meanwhile.
        cache_limit: As for the other columns. It bounds fetched rows, and a table's whole files are not that.

    Raises:
        FormatError: A file is damaged, is of another format, or changes while it is read.
        ValueError: A column is missing, or the files' types for it have nothing in common; or a folder
            holds several splits, or a table that only its own log describes, such as Delta's.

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
        storage_options: StorageOptions = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str = DEFAULT_LIMIT,
    ) -> None:
        wanted = None if columns is None else _as_names(columns)
        session, cache = StoreSession("Table", storage_options), Cache("Table", cache_dir, cache_limit)
        self._options: dict[str, Any] = {"storage_options": session.options, "cache_dir": cache.cache_dir}
        self._selection: Array | None = None
        if is_instance(source, "pandas", "DataFrame"):
            source = source.copy(deep=False)  # so that columns that are dropped later can still be pickled
            self._columns = _columns_of_frame(source, wanted)
        elif is_instance(source, "datasets", "Dataset"):
            self._columns, self._selection = _columns_of_dataset(source, wanted), _selection_of(source)
        elif hasattr(source, "__arrow_c_stream__") or is_instance(source, "polars", "LazyFrame"):
            source = _read_stream(source, wanted)
            self._columns = _columns_of_arrow(source, stored_names(source.column_names), wanted)
        elif isinstance(source, str | os.PathLike | list | tuple | set | frozenset | Iterator):
            source = source if isinstance(source, _Files) else _Files(find_files(source, session))
            self._columns = read_files(source, wanted, session, cache)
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
        return partial(Table, **self._options), (self._source, self._wanted)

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
    pa, memory = require("Table", "pyarrow"), ArrowMemory.of_process()
    table = table.select(choose_columns("the table", table.column_names, default, wanted))
    if load_pandas_types(table.schema):
        table = pa.RecordBatchReader.from_stream(table).read_all()
    return {
        name: ArrowColumn(name, chunked.chunks or [_no_rows(chunked.type)], memory)
        for name, chunked in zip(table.column_names, table.columns, strict=True)
    }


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
