"""Recognises other libraries' frames and columns when they are given straight to the loader."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from aiotensor.data.columns.base import Column
from aiotensor.data.columns.tables.pandas_column import NUMERIC
from aiotensor.data.columns.tables.table import Table, is_instance
from aiotensor.extras import require


def as_table(source: Any) -> Any:
    """What to read in place of a frame, an Arrow table or a lone series; None for any other source.

    That is a mapping of columns, in which a lone one is named None, or else a dataset of a series' values.
    """
    if (
        is_instance(source, "pandas", "DataFrame")
        or is_instance(source, "polars", "DataFrame", "LazyFrame")
        or is_instance(source, "pyarrow", "Table", "RecordBatch")
    ):
        return Table(source)
    if is_instance(source, "pyarrow", "Array", "ChunkedArray"):
        return {None: _arrow_column(None, source)}
    if is_instance(source, "pandas", "Series"):
        if _kind_of(source) in NUMERIC:
            return {None: source}
        # Its values may be whole samples, such as dicts. With this index, a label is a position.
        return source.reset_index(drop=True)
    if is_instance(source, "polars", "Series") and source.dtype.is_numeric() and source.has_nulls():
        return {None: source}
    return None


def _kind_of(series: Any) -> str:
    """NumPy's letter for the values of a pandas series."""
    return str(getattr(series.dtype, "categories", series).dtype.kind)


def _has_null_integers(series: Any) -> bool:
    """NumPy would read such a pandas or Polars series as floats, which cannot hold every id."""
    if not is_instance(series, "polars", "Series"):
        return _kind_of(series) in "iu" and bool(series.isna().any())
    while is_instance(series.dtype, "polars", "Array"):
        series = series.explode()
    return bool(series.dtype.is_integer() and series.has_nulls())


def as_table_column(field: Hashable, given: Any) -> Column | None:
    """The column for a series or an Arrow array; None for anything else, and for what NumPy should read.

    NumPy reads a series of numbers without pyarrow, and a frame as one array.
    """
    if is_instance(given, "pandas", "DataFrame") or is_instance(given, "polars", "DataFrame"):
        for series in (
            given.get_columns() if hasattr(type(given), "get_columns") else dict(given.items()).values()
        ):
            if _has_null_integers(series):
                raise ValueError(
                    f"DataLoader: in the frame for {field!r}, column {series.name!r} has a null among its "
                    "integers, and a tensor cannot hold one. Fill or drop the nulls first"
                )
    if is_instance(given, "pandas", "Series", "Index") or is_instance(
        given, "pandas.api.extensions", "ExtensionArray"
    ):
        if _kind_of(given) in NUMERIC and np.asarray(given).dtype.kind == _kind_of(given):
            return None
        pandas = sys.modules["pandas"]
        frame = pandas.Series(given, copy=False).to_frame("values")
        frame.columns = pandas.Index([field], dtype=object, tupleize_cols=False)
        return Table(frame)[field]
    if is_instance(given, "polars", "Series"):
        kind = given.dtype
        while is_instance(kind, "polars", "Array"):
            kind = kind.inner
        is_number = kind.is_numeric() or is_instance(kind, "polars", "Boolean")
        if is_number and not _has_null_integers(given) and np.asarray(given).dtype.kind in NUMERIC:
            return None
        return Table(given.to_frame(_label(field)))[_label(field)]
    if is_instance(given, "datasets", "Column") and is_instance(given.source, "datasets", "Dataset"):
        stored = given.source.data.column(given.column_name)
        has_gaps = stored.null_count and str(stored.type).startswith(
            ("int", "uint", "float", "double", "bool")
        )
        if (has_gaps or str(stored.type) in ("string", "large_string")) and given.source.format[
            "type"
        ] != "custom":
            return Table(given.source, [given.column_name])[given.column_name]
    return _arrow_column(field, given) if is_instance(given, "pyarrow", "Array", "ChunkedArray") else None


def _label(field: Hashable) -> str:
    """Arrow's names are text."""
    return "values" if field is None else str(field)


def _arrow_column(field: Hashable, array: Any) -> Column:
    name = _label(field)
    return Table(require("DataLoader", "pyarrow").table({name: array}), [name])[name]
