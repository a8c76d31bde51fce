"""A column of Arrow arrays, and the form in which it offers its rows."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from aiotensor._native.io.buffers import OutOfBounds
from aiotensor.batches.fetched import Ragged, Values
from aiotensor.batches.listed import Unreadable
from aiotensor.batches.rows import Binder, Field, Rows
from aiotensor.batches.stored import Dense
from aiotensor.data.columns.tables.arrow_layouts import (
    ArrowLayout,
    Lists,
    Scalars,
    Structs,
    UnsupportedType,
    layout_of,
)
from aiotensor.data.columns.tables.arrow_memory import ArrowMemory
from aiotensor.data.columns.tables.stored_column import StoredColumn
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.stores.local import open_regular

_BAD_OFFSETS = "an offset or an index leads outside its buffer"


class ArrowColumn(StoredColumn):
    """One or more arrays of one type, end to end. `origins` names the file of each, or is None."""

    def __init__(
        self, name: Hashable, arrays: list[Any], memory: ArrowMemory, origins: list[str] | None = None
    ) -> None:
        kept = [chunk for chunk, array in enumerate(arrays) if len(array)] or [0]
        self._name = name
        self._arrays = [arrays[chunk] for chunk in kept]
        self._origins = None if origins is None else [origins[chunk] for chunk in kept]
        self._memory = memory
        self._lengths = [len(array) for array in self._arrays]
        self._starts = np.cumsum([0, *self._lengths])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def _layout(self) -> ArrowLayout:
        try:
            return layout_of(self._arrays, self._memory)
        except UnsupportedType as error:
            raise TypeError(
                f"Table: column {self._name!r} holds {error}, which cannot be read; cast it to another type, "
                "or leave it out with columns="
            ) from None
        except UnicodeError as error:
            raise self._damaged(0, "in the name of a field", error) from None

    def _damaged(self, chunk: int, where: str, cause: object) -> FormatError:
        origin = "" if self._origins is None else f" of {self._origins[chunk]}"
        return FormatError(f"Table: column {self._name!r}{origin} is damaged {where}: {cause}")

    @contextmanager
    def _reading(self, chunk: int) -> Iterator[None]:
        try:
            yield
        except OutOfBounds:
            rows = f"in rows {self._starts[chunk]} to {self._starts[chunk + 1] - 1}"
            raise self._damaged(chunk, rows, _BAD_OFFSETS) from None

    def null_rows(self) -> Array:
        layout, found = self._layout, [np.empty(0, np.int64)]
        for chunk, length in enumerate(self._lengths):
            if layout.is_numeric and length and layout.may_have_nulls(chunk):
                with self._reading(chunk):
                    found.append(layout.null_rows(chunk, 0, length) + self._starts[chunk])
        return np.concatenate(found)

    def _rows(self, field: Field) -> Rows:
        layout = self._layout
        if layout.is_numeric:
            if shards := self._shards():
                return Dense(field, shards)
            if isinstance(layout, Lists) and (lists := self._lists(layout)):
                return Ragged(field, self._values, lists)
        if isinstance(layout, Structs) and set(layout.names) == {"bytes", "path"}:
            return _StoredFiles(field, self._values)
        return Values(field, self._values, is_text=layout.is_text)

    def copy_numbers(self) -> Array:
        """All the rows of a column of plain numbers, in memory."""
        layout, parts = self._layout, []
        assert isinstance(layout, Scalars)
        for chunk, length in enumerate(self._lengths):
            chunks = np.full(length, chunk)
            with self._reading(chunk):
                parts.append(layout.pick(chunks, layout.slots(chunks, np.arange(length))))
        return np.concatenate(parts)

    def _shards(self) -> list[Array] | None:
        """An array for each chunk, if all rows have one shape."""
        shards: list[Array] = []
        for chunk, length in enumerate(self._lengths):
            with self._reading(chunk):
                shard = self._layout.numbers(chunk, 0, length)
            if shard is None or (shards and shard.shape[1:] != shards[0].shape[1:]):
                return None
            shards.append(shard)
        return shards

    def _lists(self, layout: Lists) -> list[tuple[Array, Array]] | None:
        """The items and the offsets of each chunk, if all items have one shape."""
        lists = []
        for chunk, length in enumerate(self._lengths):
            with self._reading(chunk):
                offsets = layout.offsets(chunk, 0, length)
                items = layout.items.numbers(chunk, int(offsets[0]), int(offsets[-1]))
            if items is None or not items.flags.c_contiguous:
                return None
            offsets -= offsets[0]
            lists.append((items, offsets))
        model = next((items for items, _ in lists if len(items)), lists[0][0])
        if any(len(items) and items.shape[1:] != model.shape[1:] for items, _ in lists):
            return None
        return [(items if len(items) else model[:0], offsets) for items, offsets in lists]

    def _values(self, rows: Array) -> list[Any]:
        chunks = self._starts[1:].searchsorted(rows, "right")
        try:
            return self._layout.take(chunks, rows - self._starts[chunks])
        except FormatError:  # the file has changed, which is no fault of one sample
            raise
        except (OutOfBounds, ValueError, OverflowError) as error:  # also invalid text and impossible dates
            if len(rows) > 1:
                return [self._values(rows[place : place + 1])[0] for place in range(len(rows))]
            cause = _BAD_OFFSETS if isinstance(error, OutOfBounds) else error
            return [Unreadable(self._damaged(chunks[0], f"in stored row {rows[0]}", cause))]


class _StoredFiles(Values):
    """Hugging Face stores an image as its file's `bytes`, or its `path`. A conversion gets the bytes."""

    def __init__(self, field: Field, read_values: Callable[[Array], list[Any]]) -> None:
        super().__init__(field, read_values)
        self._contents = Values(field, lambda rows: list(map(_contents_of, read_values(rows))))

    def converted(self, field: Field, conversion: Binder) -> Rows:
        return self._contents.converted(field, conversion)


def _contents_of(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    if stored["bytes"] is not None or not isinstance(stored["path"], str):
        return stored["bytes"]
    try:
        with open_regular("Table", stored["path"]) as file:
            return file.read()
    except (OSError, ValueError) as error:
        return Unreadable(error)
