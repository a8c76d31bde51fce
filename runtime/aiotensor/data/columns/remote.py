"""Columns whose rows lie behind URLs: encoded samples, and the rows of flat arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiotensor.arguments import Shape
from aiotensor.batches.conversions.images.image import Image
from aiotensor.batches.fetched import Fetched, Values
from aiotensor.batches.listed import Listed, Unreadable
from aiotensor.batches.rows import Binder, Field, Rows
from aiotensor.batches.stored import Dense
from aiotensor.data.columns.base import Column
from aiotensor.dtypes import Array, DType
from aiotensor.errors import FormatError
from aiotensor.stores.cache import Cache
from aiotensor.stores.remote import RemoteObject, Url
from aiotensor.stores.requests import ObjectVersion
from aiotensor.stores.rows import RemoteRanges, first_bytes
from aiotensor.stores.sources import SourceStream

_START_BYTES = 8192  # which hold a file's header


class RemoteEncoded(Values):
    """As `Encoded`, but `read` gives the rows' bytes, or the error of each row that has none."""

    def __init__(
        self,
        field: Field,
        read: Callable[[Array], list[Any]],
        name: Callable[[int], str],
        parse: Callable[[int, bytes], Any] = lambda row, data: data,
    ) -> None:
        def values(rows: Array, value_of: Callable[[int, Any], Any]) -> list[Any]:
            found = []
            for row, data in zip(rows.tolist(), read(rows), strict=True):
                try:
                    found.append(Unreadable(data) if isinstance(data, Exception) else value_of(row, data))
                except FormatError as error:
                    found.append(Unreadable(error.with_traceback(None)))
            return found

        super().__init__(field, lambda rows: values(rows, lambda row, data: parse(row, bytes(data))))
        # An image is decoded where it arrived, and its errors name it.
        self._images: Callable[[Array], list[Any]] = lambda rows: values(
            rows, lambda row, data: {"bytes": data, "path": name(row)}
        )

    def converted(self, field: Field, conversion: Binder) -> Rows:
        if not isinstance(conversion, Image):
            return super().converted(field, conversion)
        images = self._images
        return Fetched(lambda rows: Listed(field, images(rows), rows).converted(field, conversion))


def open_start(url: Url) -> tuple[ObjectVersion, Any]:
    """The object's version, and that as a file from which to read a header."""
    version, start = first_bytes(url, _START_BYTES)
    return version, SourceStream(RemoteObject(url, version, start))


class StoredArray(NamedTuple):
    """`count` rows in an object: the first at `offset`, and each `stride` bytes after the last."""

    url: Url
    version: ObjectVersion
    offset: int
    count: int  # type: ignore[assignment]
    stride: int
    dtype: DType


class RemoteArrays(Column):
    """The rows of `shards`, end to end. Each has `shape`, and is in C order."""

    _is_remote = True

    def __init__(self, shards: Sequence[StoredArray], shape: Shape, cache: Cache) -> None:
        self._shards, self._shape = shards, shape
        self._starts = np.cumsum([0, *(shard.count for shard in shards)])
        self._offsets, self._strides = np.array([(shard.offset, shard.stride) for shard in shards]).T
        self._row_bytes = math.prod(shape) * shards[0].dtype.itemsize
        layout = self._offsets.tolist(), self._strides.tolist(), self._row_bytes
        self._ranges = RemoteRanges([(shard.url, shard.version) for shard in shards], layout, cache)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _rows(self, field: Field) -> Rows:
        return Fetched(lambda rows: Dense(field, [self._read(rows)]))

    def _read(self, rows: Array) -> Array:
        shards = self._starts.searchsorted(rows, "right") - 1
        begins = self._offsets[shards] + (rows - self._starts[shards]) * self._strides[shards]
        found = self._ranges.read(rows, shards, begins, begins + self._row_bytes)
        batch = np.empty((len(rows), *self._shape), self._shards[0].dtype.newbyteorder("="))
        for place, (data, shard) in enumerate(zip(found, shards.tolist(), strict=True)):
            batch[place] = np.ndarray(self._shape, self._shards[shard].dtype, data)
        return batch
