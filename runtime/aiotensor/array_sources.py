"""Other libraries' arrays as the sources of a copy, which has the values of the moment of the call.

The scheduler cannot hold back a write to such an array, so the array is read before the call returns. The
call waits for nothing but that read, so where it goes depends on the copy:

    it can start at once, into host memory     straight into the result
    it can start at once, and is an upload     into pinned memory of the pool, which the upload then reads
    it must wait for something, or is small    into a private array, outside the limits

An `OpBuilder` that is used directly reads its arrays in the background.
"""

import mmap
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

import numpy as np

from aiotensor._native.bindings.array_owner import owner_of
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, allocate
from aiotensor.dtypes import Array, as_dtype
from aiotensor.events import After, WaitEvent

Value = TypeVar("Value")
Source: TypeAlias = View | Array

_SMALL = 256 << 10  # bytes that take less time to copy than to hand to a worker
_ALIGNMENT = 64


def can_change(data: Any, source: Source) -> bool:
    """Whether something that the scheduler does not see can write `source`, which was made of `data`."""
    if type(data) is np.ndarray:
        if data.base is None:
            return True
    elif type(data).__module__.startswith("jax"):
        return False
    if isinstance(source, View):  # a Tensor's, or one that was made for another library's device array
        return data is not source and not hasattr(data, "_view")
    owner = owner_of(source)
    if isinstance(owner, mmap.mmap):
        return not memoryview(owner).readonly
    return type(owner) is not bytes


def copy_at_call(
    target: View,
    name: bytes,
    after: After,
    given: Sequence[Any],
    sources: Sequence[Source],
    describe: Callable[[OpBuilder, Sequence[Source]], object],
    value: Value,
) -> WaitEvent[Value]:
    """Submit what `describe(op, sources)` adds, which writes `target`. The sources were made of `given`."""
    engine, sources = target.engine, list(sources)
    changing, nbytes, has_device_array = [], 0, False
    for place, source in enumerate(sources):
        if can_change(given[place], source):
            changing.append(place)
            nbytes += source.nbytes
            has_device_array |= type(source) is View
    if nbytes <= _SMALL and not has_device_array:
        for place in changing:
            sources[place] = sources[place].copy()  # type: ignore[union-attr]
    else:
        after = list(after) if isinstance(after, Iterator) else after
        op = OpBuilder(engine, name, after)
        describe(op, sources)
        uploads = target.on_device and not engine.unified and not has_device_array
        if not uploads and len(changing) == len(sources) and (event := op.submit_if_ready(value)):
            event.wait()
            return event
        # A copy that waits must not hold the pool's memory, which may be what it or an earlier one waits for.
        arrays = [sources[place] for place in changing]
        copies = uploads and op.is_ready() and _copy_to_pool(engine, name, arrays)
        for place, copy in zip(changing, copies or _copy_to_system(engine, name, arrays), strict=True):
            sources[place] = copy
    op = OpBuilder(engine, name, after)
    describe(op, sources)
    return op.submit(value)


def _copy_to_pool(engine: Engine, name: bytes, arrays: list[Source]) -> Sequence[Source]:
    """No copies, if the pool has no room for them now."""
    offsets = [0, *accumulate(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)]
    stage = allocate(engine, (offsets[-1],), np.dtype(np.uint8), False)
    op, copies = OpBuilder(engine, name), []
    for array, offset in zip(arrays, offsets, strict=False):
        copies.append(stage.alias(array.shape, as_dtype(name.decode(), array.dtype), offset))
        op.copy(copies[-1], array)
    if (event := op.submit_if_ready(None)) is None:
        return []
    event.wait()
    return copies


def _copy_to_system(engine: Engine, name: bytes, arrays: list[Source]) -> Sequence[Source]:
    copies = [np.empty(array.shape, as_dtype(name.decode(), array.dtype)) for array in arrays]
    op = OpBuilder(engine, name)
    for copy, array in zip(copies, arrays, strict=True):
        op.copy(copy, array)
    op.submit(None).wait()
    return copies
