"""Rows in arrays and mapped files, which native workers read where they lie."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from aiotensor._native.io.mapped_file import MappedFile
from aiotensor._native.kernels.gather import RowConversion
from aiotensor._native.loader.array_gather import ArrayGather
from aiotensor._native.loader.gather import Gather
from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.rows import RowTable
from aiotensor.batches.rows import Field, UniformRows
from aiotensor.dtypes import Array, DType, as_dtype
from aiotensor.interop.torch_storage import guard_of_array
from aiotensor.system_limits import usable_memory


def file_of(array: Array) -> MappedFile | None:
    """The mapped file that `array` lies in, so that a change to it is an error and not a crash."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        if isinstance(owner, np.memmap) and not isinstance(owner.base, np.ndarray | None):
            name = os.fsencode(owner.filename or "the file of an np.memmap")
            return MappedFile.of_memmap(name, owner.offset + owner.nbytes)
        owner = owner.base
    return owner if type(owner) is MappedFile else None


def table_of(
    field: Field, arrays: Sequence[Array], are_samples: bool = False, offsets: Sequence[Array] | None = None
) -> RowTable:
    """Of the arrays' rows; with `are_samples`, of the arrays; with `offsets`, of the lists that they hold."""
    table = RowTable()
    files: dict[int, MappedFile | None] = {id(None): None}
    for place, array in enumerate(arrays):
        # Samples are mostly rows of a few arrays, and each of those is looked at once.
        if (base := id(array.base)) not in files:
            files[base] = file_of(array)
            if (guard := guard_of_array(array)) is not None:
                guard(field.operation)
                table.guards.append(guard)
        if offsets is not None:
            table.add_lists(array, files[base], offsets[place])
        elif are_samples:
            table.add_row(array, files[base])
        else:
            table.add_rows(array, files[base])
    return table


def begin_epoch(table: RowTable, is_shuffled: bool) -> None:
    # In a shuffled file that does not fit in the page cache, the pages around a row would be read in vain.
    table.begin_epoch(usable_memory() // 2 if is_shuffled else 2**63)


class Dense(UniformRows):
    """Rows of one shape and dtype: those of `arrays`, end to end, or with `are_samples` one for each.

    An array may have any strides. One that lies in a file has a `MappedFile` as its buffer.
    """

    def __init__(self, field: Field, arrays: Sequence[Array], are_samples: bool = False) -> None:
        self.arrays = arrays
        self.shape = arrays[0].shape if are_samples else arrays[0].shape[1:]
        self.dtype = as_dtype(field.subject, arrays[0].dtype)
        self.table = table_of(field, arrays, are_samples)
        self._conversion = RowConversion(self.dtype, self.dtype, (math.prod(self.shape),))

    def through(self, conversion: RowConversion, dtype: DType) -> UniformRows:
        """These rows as `conversion` makes them, in the same pass that gathers them."""
        return _ConvertedDense(self, conversion, dtype)

    def begin_epoch(self, is_shuffled: bool) -> None:
        begin_epoch(self.table, is_shuffled)

    def gather(self, order: SampleOrder) -> Gather:
        return ArrayGather(self.table, self._conversion, self.shape, self.dtype, order)


class _ConvertedDense(UniformRows):
    def __init__(self, rows: Dense, conversion: RowConversion, dtype: DType) -> None:
        self._rows, self._conversion, self._dtype = rows, conversion, dtype

    def begin_epoch(self, is_shuffled: bool) -> None:
        self._rows.begin_epoch(is_shuffled)

    def gather(self, order: SampleOrder) -> Gather:
        return ArrayGather(self._rows.table, self._conversion, self._rows.shape, self._dtype, order)
