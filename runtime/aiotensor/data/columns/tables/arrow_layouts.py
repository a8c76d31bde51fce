"""Reads Arrow's memory layouts, one class for each.

pyarrow trusts offsets, and crashes on a mapped file that has shrunk. So it is only asked where the buffers
are. They are read through `Buffers`, which checks every position and survives a truncation.
"""

import json
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from aiotensor._native.io.buffers import Buffers, OutOfBounds
from aiotensor.batches.stored import file_of
from aiotensor.data.columns.tables.arrow_memory import ArrowMemory
from aiotensor.dtypes import Array, DType
from aiotensor.extras import require

_BYTE, _INT32, _INT64 = np.dtype(np.uint8), np.dtype(np.int32), np.dtype(np.int64)
_NO_ROWS = np.empty(0, np.int64)
# A string view has its size, then up to 12 bytes of text, or else a prefix and where the text is.
_VIEW = np.dtype([("size", "i4"), ("prefix", "i4"), ("buffer", "i4"), ("start", "i4")])
_INLINE_BYTES = 12
_FLOAT_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64"}


class UnsupportedType(Exception):
    pass


def _dtype_of(kind: Any) -> DType:
    """Of an integer or floating-point type. Its `to_pandas_dtype` would import pandas."""
    return np.dtype(_FLOAT_NAMES.get(str(kind), str(kind)))


def _as_buffers(arrays: list[Array]) -> Buffers:
    return Buffers(arrays, [file_of(array) for array in arrays])


def _bits_at(bitmaps: Buffers, chunks: Array, slots: Array) -> Array:
    bits: Array = bitmaps.items(chunks, slots >> 3, _BYTE) >> (slots & 7) & 1 == 1
    return bits


def _run_of_bits(bitmaps: Buffers, chunk: int, slot: int, count: int) -> Array:
    lead = slot & 7
    packed = bitmaps.run(chunk, slot >> 3, (lead + count + 7) >> 3, _BYTE)
    return np.unpackbits(packed, bitorder="little")[lead : lead + count].view(np.bool_)


class ArrowLayout(ABC):
    """The chunks of a column, or of one child of a nested column.

    A row is named by its chunk and its number in that chunk. Its slot is its place in the chunk's buffers,
    which differs if the chunk is a slice. Any method may raise OutOfBounds.
    """

    # Whether a row is a number or a bool, or lists of those.
    is_numeric = False
    is_text = False
    is_float = False  # whether a row is a float, and so NaN stands for a null

    def __init__(self, arrays: list[Any], memory: ArrowMemory) -> None:
        self.lengths = np.array([len(array) for array in arrays], np.int64)
        self._first_slots = np.array([array.offset for array in arrays], np.int64)
        self._type = arrays[0].type
        self._memory = memory
        self._raw = [array.buffers() for array in arrays]
        self._has_bitmap = np.array([raw[0] is not None and raw[0].size > 0 for raw in self._raw])
        self._bitmaps = self._buffers(0) if self._has_bitmap.any() else None
        self._open(arrays)

    @abstractmethod
    def _open(self, arrays: list[Any]) -> None: ...

    @abstractmethod
    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        """The values of rows that are not null."""

    def _arrays(self, number: int) -> list[Array]:
        return [self._memory.place(raw[number]) for raw in self._raw]

    def _buffers(self, number: int) -> Buffers:
        return _as_buffers(self._arrays(number))

    def slots(self, chunks: Array, rows: Array) -> Array:
        if ((rows < 0) | (rows >= self.lengths[chunks])).any():
            raise OutOfBounds
        slots: Array = rows + self._first_slots[chunks]
        return slots

    def first_slot(self, chunk: int, start: int, stop: int) -> int:
        if not 0 <= start <= stop <= self.lengths[chunk]:
            raise OutOfBounds
        return int(self._first_slots[chunk]) + start

    def are_valid(self, chunks: Array, slots: Array) -> Array:
        """True for each row that is not null."""
        valid = np.ones(len(slots), np.bool_)
        if self._bitmaps is not None:
            asked = self._has_bitmap[chunks]
            valid[asked] = _bits_at(self._bitmaps, chunks[asked], slots[asked])
        return valid

    def take(self, chunks: Array, rows: Array) -> list[Any]:
        """Rows as Python's own values, with None for a null."""
        slots = self.slots(chunks, rows)
        if self._bitmaps is None or (valid := self.are_valid(chunks, slots)).all():
            return self._take(chunks, slots)
        values = iter(self._take(chunks[valid], slots[valid]))
        return [next(values) if is_valid else None for is_valid in valid.tolist()]

    # The rest is for numeric layouts, and covers the rows from `start` to `stop` of one chunk.

    def may_have_nulls(self, chunk: int) -> bool:
        return bool(self._has_bitmap[chunk]) and not self.is_float

    def null_rows(self, chunk: int, start: int, stop: int) -> Array:
        """The rows that are null or hold a null, in order, counted from `start`."""
        return _NO_ROWS if self.is_float else self._marked_null(chunk, start, stop)

    def _marked_null(self, chunk: int, start: int, stop: int) -> Array:
        if self._bitmaps is None or not self._has_bitmap[chunk]:
            return _NO_ROWS
        slot = self.first_slot(chunk, start, stop)
        return np.flatnonzero(~_run_of_bits(self._bitmaps, chunk, slot, stop - start))

    def numbers(self, chunk: int, start: int, stop: int) -> Array | None:
        """The rows as one array, which may lie in a file. None if they are lists of unequal length."""
        raise NotImplementedError


class Scalars(ArrowLayout):
    """Numbers or bools."""

    is_numeric = True

    @abstractmethod
    def pick(self, chunks: Array, slots: Array) -> Array: ...

    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        return self.pick(chunks, slots).tolist()  # type: ignore[no-any-return]


class Numbers(Scalars):
    def _open(self, arrays: list[Any]) -> None:
        self._dtype = _dtype_of(self._type)
        self.is_float = self._dtype.kind == "f"
        self._data = self._arrays(1)
        self._guarded = _as_buffers(self._data)

    def pick(self, chunks: Array, slots: Array) -> Array:
        return self._guarded.items(chunks, slots, self._dtype)

    def numbers(self, chunk: int, start: int, stop: int) -> Array:
        size = self._dtype.itemsize
        first = self.first_slot(chunk, start, stop) * size
        data = self._data[chunk][first : first + (stop - start) * size]
        if len(data) != (stop - start) * size:
            raise OutOfBounds
        if not self.is_float or not len(nulls := self._marked_null(chunk, start, stop)):
            return data.view(self._dtype)
        filled: Array = self._guarded.run(chunk, first // size, stop - start, self._dtype)
        filled[nulls] = np.nan
        return filled


class ByteBools(Numbers):
    """Arrow's `bool8`."""

    def pick(self, chunks: Array, slots: Array) -> Array:
        return super().pick(chunks, slots).astype(np.bool_)

    def numbers(self, chunk: int, start: int, stop: int) -> Array:
        return self.pick(
            np.full(stop - start, chunk), self.first_slot(chunk, start, stop) + np.arange(stop - start)
        )


class Bools(Scalars):
    def _open(self, arrays: list[Any]) -> None:
        self._bits = self._buffers(1)

    def pick(self, chunks: Array, slots: Array) -> Array:
        return _bits_at(self._bits, chunks, slots)

    def numbers(self, chunk: int, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, np.bool_)
        return _run_of_bits(self._bits, chunk, self.first_slot(chunk, start, stop), stop - start)


class FixedWidth(ArrowLayout):
    """Times, dates, decimals and fixed-size binary, which pyarrow turns into objects from a copy."""

    def _open(self, arrays: list[Any]) -> None:
        self._item = np.dtype((np.void, self._type.byte_width))
        self._data = self._buffers(1)

    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        pa = require("Table", "pyarrow")
        data = pa.py_buffer(self._data.items(chunks, slots, self._item).tobytes())
        return pa.Array.from_buffers(self._type, len(slots), [None, data]).to_pylist()  # type: ignore[no-any-return]


class Nulls(ArrowLayout):
    def _open(self, arrays: list[Any]) -> None:
        pass

    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        return [None] * len(slots)


class WithOffsets(ArrowLayout):
    """A row lies between its own offset and the next."""

    def _open(self, arrays: list[Any]) -> None:
        self._offsets = self._buffers(1)
        self._offset_dtype = _INT64 if str(self._type).startswith("large_") else _INT32

    def _spans(self, chunks: Array, slots: Array) -> tuple[Array, Array]:
        """The start and the size of each row."""
        pairs = self._offsets.items(np.tile(chunks, 2), np.append(slots, slots + 1), self._offset_dtype)
        starts, stops = pairs.astype(np.int64).reshape(2, -1)
        return starts, stops - starts


def _decoded(is_text: bool, pieces: list[bytes]) -> list[Any]:
    return list(map(bytes.decode, pieces)) if is_text else pieces


class Strings(WithOffsets):
    """Text or binary."""

    def _open(self, arrays: list[Any]) -> None:
        super()._open(arrays)
        self._data = self._buffers(2)
        self.is_text = "string" in str(self._type)

    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        return _decoded(self.is_text, self._data.pieces(chunks, *self._spans(chunks, slots)))


class StringViews(ArrowLayout):
    """Text or binary as Polars keeps it. Each chunk has a buffer of views, then any number of long texts."""

    def _open(self, arrays: list[Any]) -> None:
        self.is_text = "string" in str(self._type)
        self._counts = np.array([len(raw) - 1 for raw in self._raw], np.int64)
        self._firsts = np.cumsum(self._counts) - self._counts
        self._data = _as_buffers([self._memory.place(buffer) for raw in self._raw for buffer in raw[1:]])

    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        views = self._data.items(self._firsts[chunks], slots, _VIEW)
        is_long = views["size"] > _INLINE_BYTES
        numbers = np.where(is_long, views["buffer"].astype(np.int64) + 1, 0)
        if ((numbers < is_long) | (numbers >= self._counts[chunks])).any():
            raise OutOfBounds
        starts = np.where(is_long, views["start"], slots * _VIEW.itemsize + _INT32.itemsize)
        pieces = self._data.pieces(self._firsts[chunks] + numbers, starts, views["size"].astype(np.int64))
        return _decoded(self.is_text, pieces)


def _take_lists(items: ArrowLayout, chunks: Array, starts: Array, sizes: Array) -> list[Any]:
    if ((starts < 0) | (sizes < 0) | (sizes > items.lengths[chunks] - starts)).any():
        raise OutOfBounds
    bounds = np.append(0, np.cumsum(sizes))
    values = items.take(chunks.repeat(sizes), np.arange(bounds[-1]) + (starts - bounds[:-1]).repeat(sizes))
    if items.is_float and None in values:
        values = [math.nan if value is None else value for value in values]
    return [values[start:stop] for start, stop in pairwise(bounds.tolist())]


def _as_rows(items: Array | None, count: int, size: int) -> Array | None:
    return None if items is None else items.reshape(count, size, *items.shape[1:])


class Lists(WithOffsets):
    def _open(self, arrays: list[Any]) -> None:
        super()._open(arrays)
        self.items = layout_of([array.values for array in arrays], self._memory)
        self.is_numeric = self.items.is_numeric

    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        return _take_lists(self.items, chunks, *self._spans(chunks, slots))

    def offsets(self, chunk: int, start: int, stop: int) -> Array:
        """A checked copy of the rows' offsets into `items`, and of the one after the last."""
        if start == stop:
            return np.zeros(1, self._offset_dtype)
        slot = self.first_slot(chunk, start, stop)
        offsets = self._offsets.run(chunk, slot, stop - start + 1, self._offset_dtype)
        if offsets[0] < 0 or offsets[-1] > self.items.lengths[chunk] or (offsets[1:] < offsets[:-1]).any():
            raise OutOfBounds
        return offsets

    def may_have_nulls(self, chunk: int) -> bool:
        return super().may_have_nulls(chunk) or self.items.may_have_nulls(chunk)

    def null_rows(self, chunk: int, start: int, stop: int) -> Array:
        own = super().null_rows(chunk, start, stop)
        if not self.items.may_have_nulls(chunk):
            return own
        offsets = self.offsets(chunk, start, stop)
        inner = self.items.null_rows(chunk, int(offsets[0]), int(offsets[-1])) + offsets[0]
        return np.union1d(own, offsets.searchsorted(inner, "right") - 1)

    def numbers(self, chunk: int, start: int, stop: int) -> Array | None:
        offsets = self.offsets(chunk, start, stop)
        first, last = int(offsets[0]), int(offsets[-1])
        size = (last - first) // max(stop - start, 1)
        if (np.diff(offsets) != size).any():
            return None
        return _as_rows(self.items.numbers(chunk, first, last), stop - start, size)


class Maps(Lists):
    """Lists of (key, value) pairs, as pyarrow gives them."""

    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        rows = super()._take(chunks, slots)
        return [[entry and tuple(entry.values()) for entry in entries] for entries in rows]


class ListViews(WithOffsets):
    """Lists that each have an offset and a size, in any order."""

    def _open(self, arrays: list[Any]) -> None:
        super()._open(arrays)
        self._sizes = self._buffers(2)
        self._items = layout_of([array.values for array in arrays], self._memory)

    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        starts = self._offsets.items(chunks, slots, self._offset_dtype).astype(np.int64)
        sizes = self._sizes.items(chunks, slots, self._offset_dtype).astype(np.int64)
        return _take_lists(self._items, chunks, starts, sizes)


class FixedLists(ArrowLayout):
    def _open(self, arrays: list[Any]) -> None:
        self._size = self._type.list_size
        self._items = layout_of([array.values for array in arrays], self._memory)
        self.is_numeric = self._items.is_numeric

    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        return _take_lists(self._items, chunks, slots * self._size, np.full(len(slots), self._size))

    def _item_range(self, chunk: int, start: int, stop: int) -> tuple[int, int]:
        slot = self.first_slot(chunk, start, stop)
        return slot * self._size, (slot + stop - start) * self._size

    def may_have_nulls(self, chunk: int) -> bool:
        return super().may_have_nulls(chunk) or self._items.may_have_nulls(chunk)

    def null_rows(self, chunk: int, start: int, stop: int) -> Array:
        inner = self._items.null_rows(chunk, *self._item_range(chunk, start, stop))
        return np.union1d(super().null_rows(chunk, start, stop), inner // max(self._size, 1))

    def numbers(self, chunk: int, start: int, stop: int) -> Array | None:
        items = self._items.numbers(chunk, *self._item_range(chunk, start, stop))
        return _as_rows(items, stop - start, self._size)


class FixedTensors(FixedLists):
    """Arrow's `fixed_shape_tensor`: flat lists, whose type gives them a shape."""

    def __init__(self, arrays: list[Any], memory: ArrowMemory) -> None:
        super().__init__([array.storage for array in arrays], memory)
        self._shape = arrays[0].type.shape
        self._axes = arrays[0].type.permutation or range(len(self._shape))

    def numbers(self, chunk: int, start: int, stop: int) -> Array | None:
        if (flat := super().numbers(chunk, start, stop)) is None:
            return None
        return flat.reshape(len(flat), *self._shape).transpose(0, *(axis + 1 for axis in self._axes))


class Structs(ArrowLayout):
    def _open(self, arrays: list[Any]) -> None:
        self.names = [field.name for field in self._type]
        self._fields = [
            layout_of([array.field(number) for array in arrays], self._memory)
            for number in range(len(self.names))
        ]

    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        rows = slots - self._first_slots[chunks]  # `field()` has sliced the children already
        fields = [field.take(chunks, rows) for field in self._fields]
        return [dict(zip(self.names, row, strict=True)) for _, *row in zip(rows, *fields, strict=True)]


class Dictionary(ArrowLayout):
    """A categorical: each row is an index into its chunk's own values."""

    def _open(self, arrays: list[Any]) -> None:
        self._indices = self._buffers(1)
        self._index_dtype = _dtype_of(self._type.index_type)
        self._values = layout_of([array.dictionary for array in arrays], self._memory)
        self.is_numeric = isinstance(self._values, Scalars)
        self.is_text, self.is_float = self._values.is_text, self._values.is_float

    def _look_up(self, chunks: Array, slots: Array) -> Array:
        return self._indices.items(chunks, slots, self._index_dtype).astype(np.int64)

    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        return self._values.take(chunks, self._look_up(chunks, slots))

    def _entries(self, chunk: int, start: int, stop: int) -> tuple[Array, Array, Array]:
        """Which rows have an index that is not null; and the chunk and the slot of each one's value."""
        chunks, slots = (
            np.full(stop - start, chunk),
            self.first_slot(chunk, start, stop) + np.arange(stop - start),
        )
        has_index = self.are_valid(chunks, slots)
        chunks = chunks[has_index]
        return has_index, chunks, self._values.slots(chunks, self._look_up(chunks, slots[has_index]))

    def may_have_nulls(self, chunk: int) -> bool:
        return super().may_have_nulls(chunk) or self._values.may_have_nulls(chunk)

    def _marked_null(self, chunk: int, start: int, stop: int) -> Array:
        valid, chunks, slots = self._entries(chunk, start, stop)
        valid[valid.copy()] = self._values.are_valid(chunks, slots)
        return np.flatnonzero(~valid)

    def numbers(self, chunk: int, start: int, stop: int) -> Array:
        assert isinstance(self._values, Scalars)
        has_index, chunks, slots = self._entries(chunk, start, stop)
        values = self._values.pick(chunks, slots)
        numbers = np.zeros(stop - start, values.dtype)
        numbers[has_index] = values
        if self.is_float:
            numbers[self._marked_null(chunk, start, stop)] = np.nan
        return numbers


class Extension(ArrowLayout):
    """An extension type, whose stored values stand for others."""

    def _open(self, arrays: list[Any]) -> None:
        self._stored = layout_of([array.storage for array in arrays], self._memory)
        self._meaning = _MEANINGS[self._type.extension_name]

    def _take(self, chunks: Array, slots: Array) -> list[Any]:
        return [self._meaning(self._type, value) for value in self._stored._take(chunks, slots)]


def _as_uuid(kind: Any, stored: bytes) -> object:
    import uuid

    return uuid.UUID(bytes=stored)


_MEANINGS: dict[str, Callable[[Any, Any], object]] = {
    "arrow.uuid": _as_uuid,
    "arrow.json": lambda kind, text: json.loads(text),
    "pandas.period": lambda kind, number: sys.modules["pandas"].Period(ordinal=number, freq=kind.freq),
    "pandas.interval": lambda kind, ends: sys.modules["pandas"].Interval(**ends, closed=kind.closed),
}


# By the names of pyarrow.types' predicates, without their "is_". The first match wins.
_LAYOUTS: dict[type[ArrowLayout], str] = {
    Numbers: "integer floating",
    Bools: "boolean",
    Strings: "string large_string binary large_binary",
    StringViews: "string_view binary_view",
    Maps: "map",
    Lists: "list large_list",
    ListViews: "list_view large_list_view",
    FixedLists: "fixed_size_list",
    Structs: "struct",
    Dictionary: "dictionary",
    FixedWidth: "timestamp date time duration decimal fixed_size_binary",
    Nulls: "null",
}


def layout_of(arrays: list[Any], memory: ArrowMemory) -> ArrowLayout:
    """The layout of one or more Arrow arrays of one type. Raises UnsupportedType if there is none."""
    pa, kind = require("Table", "pyarrow"), arrays[0].type
    if isinstance(kind, pa.FixedShapeTensorType):
        return FixedTensors(arrays, memory)
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name in _MEANINGS:
            return Extension(arrays, memory)
        stored = [array.storage for array in arrays]
        return (
            ByteBools(stored, memory) if kind.extension_name == "arrow.bool8" else layout_of(stored, memory)
        )
    for layout, names in _LAYOUTS.items():
        if any(getattr(pa.types, f"is_{name}")(kind) for name in names.split()):
            return layout(arrays, memory)
    raise UnsupportedType(kind)
