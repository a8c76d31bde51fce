"""Gives a sample the values that it was returned with, whatever its dataset does next.

A dataset may refill one buffer for every sample, and a sample is read some batches later. So each part that
the dataset can still reach is copied as it arrives. A part that is new, as most large ones are, is not.
"""

import array
import sys
from collections import UserDict
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from aiotensor import array_sources, trees
from aiotensor._native.loader.detaching import Detacher
from aiotensor._native.loader.small_tensors import SMALL_BYTES, SampleStack, copy_if_small
from aiotensor.dtypes import Array, DType, Element, from_dlpack_element
from aiotensor.events import WaitEvent
from aiotensor.interop.torch_storage import check_array, guard_of_tensor
from aiotensor.tensor import Tensor


class PendingArray(np.ndarray[Any, Any]):
    """Stands for a tensor of a sample. It has the values once `event` has ended."""

    event: WaitEvent[Array]


@cache
def _dtype_of(element: Element) -> DType | None:
    try:
        return from_dlpack_element("DataLoader", element)
    except TypeError:
        return None


class Detaching:
    """With `unpacks`, no code of the user's will see the samples, so any array may become one of NumPy's.

    Our own tensors then leave the pool too. If they waited there ahead of their batch, they could hold the
    memory that it needs.
    """

    def __init__(self, unpacks: bool) -> None:
        self._unpacks = unpacks
        self.has_pending = False

    def detacher(self, stacked: int = 0) -> Detacher:
        """For one thread or task. With `stacked`, for one batch of that many, which it tries to stack."""
        return Detacher(self._detach, SampleStack(stacked, self._new_column) if stacked else None)

    def _new_column(self, tensor: Any, element: Element, rows: int) -> tuple[Any, int] | None:
        if not self._unpacks:
            column = tensor.new_empty((rows, *tensor.shape))
            return (column, column.data_ptr()) if type(column) is type(tensor) and column.is_cpu else None
        if (dtype := _dtype_of(element)) is None:
            return None
        array = np.empty((rows, *tensor.shape), dtype)
        return array, array.ctypes.data

    def _detach(self, detacher: Detacher, value: Any, is_shared: bool, in_list: bool, depth: int) -> Any:
        torch: Any = sys.modules.get("torch")
        if torch is not None and type(value) is torch.Tensor:
            return self._detach_tensor(value, is_shared, in_list)
        if isinstance(value, np.ndarray):
            check_array("DataLoader", value)
            return value.copy(order="K") if array_sources.can_change(value, value) else value
        if isinstance(value, Tensor) and self._unpacks:
            pending = np.empty(value.shape, value.dtype).view(PendingArray)
            pending.event = value.numpy(pending.view(np.ndarray))
            self.has_pending = True
            return pending
        if isinstance(value, bytearray | array.array):
            return value[:] if is_shared else value
        if isinstance(value, memoryview) and not value.readonly:
            return np.array(value).data
        if isinstance(value, dict | UserDict) or (self._unpacks and isinstance(value, Mapping)):
            return trees.rebuilt(value, detacher.detach(dict(value), True, in_list, depth + 1))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return trees.rebuilt(value, detacher.detach(tuple(value), True, in_list, depth + 1))
        return value

    def _detach_tensor(self, tensor: Any, is_shared: bool, in_list: bool) -> Any:
        try:
            becomes_array = self._unpacks and not in_list
            if becomes_array and (copy := copy_if_small(tensor, _dtype_of)) is not None:
                return copy
            is_large = tensor.nbytes > SMALL_BYTES
        except (BufferError, RuntimeError):  # it is sparse or nested, or has no memory
            return tensor
        if is_large and not is_shared:
            from aiotensor.interop.torch_internals import shares_storage

            if tensor.is_nested or not shares_storage(tensor):
                return tensor
        if self._unpacks:  # or else it is the user's `collate` that reads it, and PyTorch that judges it
            guard_of_tensor("DataLoader", tensor)
        return tensor.clone()
