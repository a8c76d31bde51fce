"""Pickles whatever a `collate_fn` returns, with the bytes of its tensors and arrays out of band.

PyTorch's own way gives each tensor a file in /dev/shm and sends a descriptor for it.
"""

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from aiotensor._native.bindings.dlpack import ImportedTensor
from aiotensor.interop.torch_internals import typed_storage, untyped_storage
from aiotensor.torch.native import is_plain


def storage_on(buffer: Any) -> torch.UntypedStorage:
    """A storage that keeps `buffer` alive."""
    data = torch.frombuffer(buffer, dtype=torch.uint8) if len(buffer) else torch.empty(0, device="cpu")
    return data.untyped_storage()


def tensor_on(buffer: Any, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    """`geometry` is the offset, the shape and perhaps the strides, in elements."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage_on(buffer), *geometry)


def _typed_storage_on(buffer: Any, dtype: torch.dtype) -> Any:
    return typed_storage(storage_on(buffer), dtype)


def _bytes_of(storage: torch.UntypedStorage) -> pickle.PickleBuffer:
    # `numpy()` would forbid resizing the storage, and `np.from_dlpack` of older PyTorch is read-only.
    tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return pickle.PickleBuffer(ImportedTensor(to_dlpack(tensor)) if storage.nbytes() else bytearray())


class _Pickler(ForkingPickler):
    """What it does not know, such as a CUDA tensor, goes as it would through PyTorch's queues."""

    is_shared: Callable[[int, int], bool]

    def reducer_override(self, value: Any) -> Any:
        if is_plain(value):
            storage = value.untyped_storage()
            # A view of a large tensor must not bring all of that along.
            if storage.nbytes() > value.nbytes and not self.is_shared(storage.data_ptr(), storage.nbytes()):
                value = value.clone()
            geometry = value.storage_offset(), tuple(value.shape), value.stride()
            return tensor_on, (_bytes_of(value.untyped_storage()), value.dtype, *geometry)
        # Sparse tensors, parameters and subclasses come down to storages.
        if type(value) is torch.TypedStorage and untyped_storage(value).device.type == "cpu":
            return _typed_storage_on, (_bytes_of(untyped_storage(value)), value.dtype)
        if type(value) is torch.UntypedStorage and value.device.type == "cpu":
            return storage_on, (_bytes_of(value),)
        if type(value) is np.ndarray and not value.flags.writeable:
            return value.copy(order="K").__reduce_ex__(5)  # PyTorch's come writable
        return NotImplemented


def dumps(
    value: Any,
    in_band: Callable[[pickle.PickleBuffer], bool] | None = None,
    is_shared: Callable[[int, int], bool] = lambda address, nbytes: False,
) -> memoryview:
    """`in_band` is pickle's `buffer_callback`. `is_shared` knows the memory that needs no copy."""
    file = io.BytesIO()
    pickler = _Pickler(file, 5, True, in_band)
    pickler.is_shared = is_shared
    pickler.dump(value)
    return file.getbuffer()
