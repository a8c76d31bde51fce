"""A column of a pandas frame, by position. It needs pyarrow only if pandas keeps the column in Arrow."""

import sys
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np

from aiotensor.batches.fetched import Ragged, Values
from aiotensor.batches.rows import Field, Rows
from aiotensor.batches.stored import Dense
from aiotensor.data.columns.tables.arrow_column import ArrowColumn
from aiotensor.data.columns.tables.arrow_memory import ArrowMemory
from aiotensor.data.columns.tables.stored_column import StoredColumn
from aiotensor.dtypes import Array
from aiotensor.interop.python_values import read_list

NUMERIC = "biufc"  # kinds of dtype
_NUMBERS = (int, float, complex, np.number, np.bool_)
_LISTS = (list, tuple, np.ndarray)


def column_of_series(name: Hashable, series: Any, memory: ArrowMemory) -> StoredColumn:
    if isinstance(series.array, sys.modules["pandas"].arrays.ArrowExtensionArray):
        chunked = series.array.__arrow_array__()
        return ArrowColumn(name, chunked.chunks or [chunked.combine_chunks()], memory)
    return PandasColumn(name, series)


class PandasColumn(StoredColumn):
    def __init__(self, name: Hashable, series: Any) -> None:
        self._name = name
        self._series = series  # while it lives, pandas copies the memory before it writes to it

    def __len__(self) -> int:
        return len(self._series)

    @cached_property
    def _missing(self) -> Array:
        """True for each null. NaN among floats is a value."""
        dtype = self._series.dtype
        if isinstance(dtype, np.dtype | sys.modules["pandas"].SparseDtype) and dtype.kind in NUMERIC:
            return np.zeros(len(self), np.bool_)
        missing: Array = self._series.isna().to_numpy(np.bool_, copy=True)
        if dtype == np.dtype(object) and missing.any():
            objects = self._series.to_numpy()
            if any(isinstance(value, float | np.floating) for value in objects[~missing]):
                missing[missing] = [not isinstance(value, float | np.floating) for value in objects[missing]]
        return missing

    @cached_property
    def _numbers(self) -> tuple[Array, Array | None] | None:
        """The rows as one array; or the items of all its lists, and their offsets. None if not numeric."""
        series, missing = self._series, self._missing
        present = series[~missing] if missing.any() else series
        if hasattr(series.dtype, "categories"):
            is_numeric = series.dtype.categories.dtype.kind in NUMERIC
        else:
            is_numeric = series.dtype.kind in NUMERIC
        if is_numeric:
            return _with_gaps(np.asarray(present), missing), None
        if series.dtype != np.dtype(object) or not len(present):
            return None
        objects = present.tolist()
        kinds = set(map(type, objects))
        if all(issubclass(kind, _NUMBERS) for kind in kinds):
            numbers = read_list(f"Table: column {self._name!r}", objects)
            return (_with_gaps(numbers, missing), None) if numbers.dtype.kind in NUMERIC else None
        if all(issubclass(kind, _LISTS) for kind in kinds) and (items := _join(objects)) is not None:
            return items, np.append(0, np.cumsum(_with_gaps(np.array(list(map(len, objects))), missing)))
        return None

    def null_rows(self) -> Array:
        if self._numbers is None or (self._numbers[1] is None and self._numbers[0].dtype.kind in "fc"):
            return np.empty(0, np.int64)
        return np.flatnonzero(self._missing)

    def _rows(self, field: Field) -> Rows:
        if self._numbers is None:
            is_text = sys.modules["pandas"].api.types.infer_dtype(self._series) == "string"
            return Values(field, self._values, is_text=is_text)
        numbers, offsets = self._numbers
        if offsets is not None:
            if (np.diff(offsets) != offsets[1]).any():
                return Ragged(field, self._values, [(numbers, offsets)])
            numbers = numbers.reshape(len(self), offsets[1], *numbers.shape[1:])
        return Dense(field, [numbers])

    def _values(self, rows: Array) -> list[Any]:
        values: list[Any] = self._series.array.take(rows).tolist()
        for place in np.flatnonzero(self._missing[rows]).tolist():
            values[place] = None
        return values


def _with_gaps(present: Array, missing: Array) -> Array:
    """`present`, with NaN, or else a zero, put in for each row that is missing."""
    if len(present) == len(missing):
        return present
    numbers = np.full(len(missing), np.nan if present.dtype.kind in "fc" else 0, present.dtype)
    numbers[~missing] = present
    return numbers


def _join(lists: list[Any]) -> Array | None:
    """The items of all the lists, end to end, if they are numbers, or arrays of numbers of one shape."""
    arrays = []
    try:
        for value in filter(len, lists):
            if isinstance(value, np.ndarray) and value.dtype.kind == "O":
                value = value.tolist()  # pandas reads Parquet's lists of lists as arrays of arrays
            arrays.append(value if type(value) is np.ndarray else read_list("Table", value))
            if arrays[-1].dtype.kind not in NUMERIC or isinstance(value, np.ma.MaskedArray):
                return None
        return np.concatenate(arrays) if arrays else None
    except (TypeError, ValueError):
        return None
