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
        if isinstance(source.dtype, np.dtype) and source.dtype.kind in NUMERIC:
            return {None: source.to_numpy()}
        # Its values may be whole samples, such as dicts. With this index, a label is a position.
        return source.reset_index(drop=True)
    return None


def as_table_column(field: Hashable, given: Any) -> Column | None:
    """The column for a series or an Arrow array; None for anything else, and for what NumPy should read.

    NumPy reads a series of numbers without pyarrow, and gives NaN for its nulls.
    """
    if is_instance(given, "pandas", "Series", "Index") or is_instance(
        given, "pandas.api.extensions", "ExtensionArray"
    ):
        categories = getattr(given.dtype, "categories", given)
        if categories.dtype.kind in NUMERIC and np.asarray(given).dtype.kind in NUMERIC:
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
        if is_number and np.asarray(given).dtype.kind in NUMERIC:
            return None
        return Table(given.to_frame(_label(field)))[_label(field)]
    if is_instance(given, "datasets", "Column") and is_instance(given.source, "datasets", "Dataset"):
        kind = given.source.data.schema.field(given.column_name).type
        is_stored_text = str(kind) in ("string", "large_string") and given.source.format["type"] != "custom"
        return Table(given.source, [given.column_name])[given.column_name] if is_stored_text else None
    if is_instance(given, "pyarrow", "ChunkedArray"):
        types = require("DataLoader", "pyarrow").types
        kind = given.type.value_type if types.is_dictionary(given.type) else given.type
        if given.null_count and (types.is_integer(kind) or types.is_floating(kind)):
            return None
    return _arrow_column(field, given) if is_instance(given, "pyarrow", "Array", "ChunkedArray") else None


def _label(field: Hashable) -> str:
    """Arrow's names are text."""
    return "values" if field is None else str(field)


def _arrow_column(field: Hashable, array: Any) -> Column:
    name = _label(field)
    return Table(require("DataLoader", "pyarrow").table({name: array}), [name])[name]
