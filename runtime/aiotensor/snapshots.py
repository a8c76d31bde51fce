"""Copies of a tree's arrays, out of reach of their owner's later writes, for `rt.snapshot` and saves."""

import contextlib
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

from aiotensor import trees
from aiotensor._native.bindings.array_owner import is_torch_tensor
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, allocate, wrap_array
from aiotensor.dtypes import Array, as_dtype
from aiotensor.errors import ClosedError, DeviceError, OutOfMemoryError
from aiotensor.events import WaitEvent
from aiotensor.interop import imports
from aiotensor.tensor import Tensor

Memory: TypeAlias = View | Array  # an array's own memory, as operations take it


def memory_of(operation: str, engine: Engine, leaf: trees.Leaf, root: str = "tree") -> Memory:
    """The memory of a leaf, with no copy. An error says where in the tree the leaf is."""
    if isinstance(leaf.array, Tensor):
        leaf.array._view.check_usable(operation.encode())
        return leaf.array._view
    where = f"{operation}: {trees.spell_path(leaf.path, root)}"
    if is_torch_tensor(leaf.array) and "sparse" in str(leaf.array.layout):
        raise TypeError(f"{where} is {leaf.array.layout}; pass its to_dense()")
    try:
        return imports.as_source(where, engine, _on_one_device(leaf.array))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, ClosedError | DeviceError) or str(error).startswith(where):
            raise
        raise TypeError(f"{where} is not a dense array whose memory can be reached: {error}") from error


def _on_one_device(array: Any) -> Any:
    """DLPack cannot describe a JAX array that is replicated or sharded."""
    if not hasattr(array, "addressable_shards") or len(array.sharding.device_set) == 1:
        return array
    return np.asarray(array)  # JAX refuses if other processes have parts of it


def identity_of(array: Any, memory: Memory) -> Hashable:
    """Equal for tied arrays: those that are the same elements of the same memory, as long as both live."""
    if not memory.size or hasattr(array, "addressable_shards"):  # the memory of JAX's may be a copy
        return id(array)
    place: Hashable
    if isinstance(memory, np.ndarray):
        place = memory.ctypes.data
    elif isinstance(array, Tensor):
        place = "storage", memory.storage_id, memory.byte_offset
    else:  # each import of a device array is a storage of its own
        imported: Any = memory.owner
        place = imported.device, imported.handle + imported.offset
    return place, memory.shape, memory.strides, memory.dtype


def copy_to_host(
    operation: str, engine: Engine, memory: Memory, in_pool: bool = True
) -> tuple[View, WaitEvent[None]]:
    """Queue a contiguous copy that never waits for memory. What the pool cannot give now, the system does."""
    dtype = as_dtype(operation, memory.dtype)
    copied = None
    if in_pool:
        copy = allocate(engine, memory.shape, dtype, False)
        op = OpBuilder(engine, operation.encode())
        op.copy(copy, memory)
        with contextlib.suppress(OutOfMemoryError):  # it is larger than the limit
            copied = op.submit(None, only_if_free=True)
    if copied is None:
        copy = wrap_array(engine, np.empty(memory.shape, dtype))
        op = OpBuilder(engine, operation.encode())
        op.copy(copy, memory)
        copied = op.submit(None)
    return copy, copied


def snapshot(engine: Engine, tree: Any) -> WaitEvent[Any]:
    """The work of `Runtime.snapshot`."""
    engine.check_open(b"snapshot")
    structure, leaves = trees.flatten("snapshot", tree)
    memories = [memory_of("snapshot", engine, leaf) for leaf in leaves]  # nothing is queued if one is refused
    copies: dict[Hashable, Tensor] = {}
    tensors, events = [], []
    for leaf, memory in zip(leaves, memories, strict=True):
        identity = identity_of(leaf.array, memory)
        if identity not in copies:
            copy, copied = copy_to_host("snapshot", engine, memory)
            copies[identity] = Tensor(copy)
            events.append(copied)
        tensors.append(copies[identity])
    return OpBuilder(engine, b"snapshot", events).submit(trees.unflatten(structure, tensors))
