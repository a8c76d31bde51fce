"""Columns of arrays, in memory or in mapped files."""

from typing import Any

import numpy as np

from aiotensor._native.io.mapped_file import MappedFile
from aiotensor.batches.fetched import Values
from aiotensor.batches.rows import Field, Rows
from aiotensor.batches.stored import Dense, file_of
from aiotensor.data.columns.base import Column
from aiotensor.dtypes import Array

TEXT = "SU"  # kinds of dtype
LISTED = TEXT + "OT"  # those whose rows come as lists


class ArrayColumn(Column):
    """The rows of `shards`, end to end, which agree in dtype and sample shape.

    A shard that lies in a file is an `np.ndarray` whose buffer is a `MappedFile`. It may have any strides.
    """

    def __init__(self, shards: list[Array]) -> None:
        self._shards = shards
        self._ends = np.cumsum([len(shard) for shard in shards])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def _rows(self, field: Field) -> Rows:
        if (kind := self._shards[0].dtype.kind) not in LISTED:
            return Dense(field, self._shards)
        files = [file for shard in self._shards if (file := file_of(shard)) is not None]
        return Values(field, self._values, files, is_text=kind != "O")

    def _values(self, rows: Array) -> list[Any]:
        """Rows of text or objects, as Python's own values."""
        values, files = [], set()
        for row, index in zip(rows.tolist(), self._ends.searchsorted(rows, "right").tolist(), strict=True):
            shard = self._shards[index]
            row -= int(self._ends[index]) - len(shard)
            if isinstance(file := shard.base, MappedFile):
                files.add(file)
                row_bytes = shard.nbytes // len(shard)
                data = file.read(len(memoryview(file)) - shard.nbytes + row * row_bytes, row_bytes)
                values.append(np.ndarray(shard.shape[1:], shard.dtype, data).tolist())
            else:
                values.append(shard[row : row + 1].tolist()[0])
        for file in files:
            file.check()
        return values
