"""TensorArray: a list of tensors of one shape and dtype, which grows as it is written.

The slots lie in segments, and growing adds a segment rather than moving the old ones. So growth needs no room
for a second copy, waits for no pending write, and cannot spread one slot's failure to the others.
"""

import bisect
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self, SupportsIndex

from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, allocate
from aiotensor.arguments import MOST_DIMENSIONS, Shape, ShapeLike, as_integer, as_position, as_shape
from aiotensor.array_sources import Source, copy_at_call
from aiotensor.dtypes import DType, DTypeLike, as_dtype
from aiotensor.errors import ClosedError, OutOfMemoryError
from aiotensor.events import After, WaitEvent
from aiotensor.interop.imports import as_source
from aiotensor.runtime import Runtime
from aiotensor.tensor import Tensor

_MOST_SPARE_BYTES = 64 << 20  # nothing is copied on growth, so doubling beyond this would only waste memory
# The Python numbers that each kind of dtype can hold.
_PYTHON_NUMBERS: dict[str, set[type]] = {
    "b": {bool},
    "i": {bool, int},
    "u": {bool, int},
    "f": {bool, int, float},
    "c": {bool, int, float, complex},
}


def _is_made_of(value: Any, types: set[type], depth: int = 0) -> bool:
    if isinstance(value, list | tuple) and depth < MOST_DIMENSIONS:
        return all(_is_made_of(item, types, depth + 1) for item in value)
    return type(value) in types


class TensorArray:
    """A growing list of tensors of one shape and dtype, such as the outputs of a loop's steps.

    Each call queues its work and returns at once, and results are those of running the calls one by one.
    It may be used from several threads. Negative indices count from the end.

    Args:
        rt: The runtime whose memory it uses.
        element_shape: The shape of each element.
        dtype: The dtype of each element.
        max_size: The most elements that it may hold, or None for no limit.
        on_device: Keep the elements on the device rather than on the host.

    Example:
        steps = at.TensorArray(rt, (2,), "float32")
        steps.append([1, 2])
        steps.append(rt.full(2, 5))
        print(await steps.stack().numpy())  # [[1. 2.] [5. 5.]]
    """

    def __init__(
        self,
        rt: Runtime,
        element_shape: ShapeLike,
        dtype: DTypeLike,
        *,
        max_size: int | None = None,
        on_device: bool = False,
    ) -> None:
        if not isinstance(rt, Runtime):
            raise TypeError(f"TensorArray: the first argument is a Runtime, got {type(rt).__name__}")
        self._runtime = rt
        self._engine = rt._engine
        self._dtype = as_dtype("TensorArray", dtype)
        self._shape = as_shape("TensorArray", element_shape, self._dtype.itemsize)
        self._max_size = None if max_size is None else as_integer("TensorArray", "max_size", max_size, 0)
        self._on_device = bool(on_device)
        self._slot_size = math.prod(self._shape)
        self._slot_bytes = self._slot_size * self._dtype.itemsize
        self._lock = threading.RLock()  # re-entrant, because a call may run finalisers
        self._length = 0
        # The first segment has no slots and is never removed, so it records whether the array was freed.
        self._segments = [self._new_slots("TensorArray", 0)]
        self._ends = [0]  # the slot after each segment

    @property
    def element_shape(self) -> Shape:
        """The shape of each element."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """The dtype of each element."""
        return self._dtype

    @property
    def max_size(self) -> int | None:
        """The most elements that it may hold, or None for no limit."""
        return self._max_size

    @property
    def on_device(self) -> bool:
        """Whether the elements are kept on the device."""
        return self._on_device

    @property
    def allocated(self) -> int:
        """How many slots it can hold before it next grows."""
        return self._ends[-1]

    def __len__(self) -> int:
        return self._length

    def write(self, index: SupportsIndex, value: Any, *, after: After = None) -> WaitEvent[Self]:
        """Copy `value` into a slot. Slots that this skips past the end become zeros.

        `value` may be reused at once. If the write fails, that slot alone stays failed until it is rewritten.

        Args:
            index: The slot. The array grows to reach it.
            value: A tensor or an array of exactly the elements' shape and dtype, or Python numbers.
            after: Events that must end first.

        Returns:
            An event that gives this array once the value has been copied.

        Raises:
            IndexError: `index` is `max_size` or more, or counts back past the first slot.
            TypeError: `value` has another dtype.
            ValueError: `value` has another shape.
            OutOfMemoryError: That many slots can never fit in the runtime's limit.
        """
        slot = as_integer("write", "an index", index)
        source = self._as_element("write", value)
        with self._lock:
            self._check_usable("write")
            if slot < 0:
                slot = as_position("write", slot, self._length)
            return self._write("write", slot, value, source, after)

    def append(self, value: Any, *, after: After = None) -> WaitEvent[Self]:
        """Copy `value` into a new slot at the end. See `write`."""
        source = self._as_element("append", value)
        with self._lock:
            self._check_usable("append")
            return self._write("append", self._length, value, source, after)

    def read(self, index: SupportsIndex, *, after: After = None) -> Tensor:
        """A new tensor with a slot's value at this point, which later writes do not change."""
        op = OpBuilder(self._engine, b"read", after)
        with self._lock:
            self._check_usable("read")
            segment, row = self._locate(as_position("read", index, self._length))
            element = allocate(self._engine, self._shape, self._dtype, self._on_device)
            op.copy(element, segment.alias(self._shape, self._dtype, row * self._slot_bytes))
            op.submit(None)
        return Tensor(element)

    def stack(self, pad: bool = False, *, after: After = None) -> Tensor:
        """A new tensor with a row for each slot at this point. `pad` adds rows of zeros up to `max_size`."""
        if pad and self._max_size is None:
            raise ValueError("stack: pad=True fills up to max_size, and this TensorArray has none")
        op = OpBuilder(self._engine, b"stack", after)
        with self._lock:
            self._check_usable("stack")
            stacked = self._new_slots("stack", (self._max_size or 0) if pad else self._length)
            position = 0
            for run in self._runs(0, self._length):
                op.copy(stacked, run, position)
                position += run.size
            op.fill(stacked, b"\0", position)
            op.submit(None)
        return Tensor(stacked)

    def clear(self, *, after: After = None) -> WaitEvent[Self]:
        """Make the length 0, at the call, and keep the memory. Earlier reads still get their values."""
        op = OpBuilder(self._engine, b"clear", after)
        with self._lock:
            self._check_usable("clear")
            cleared = op.submit(self)
            self._length = 0
        return cleared

    def free(self, *, after: After = None) -> WaitEvent[None]:
        """Give the memory back after earlier operations. Later use raises ClosedError; twice is harmless."""
        if isinstance(after, Iterator):
            after = list(after)
        with self._lock:
            whole, *segments = self._segments
            freed = whole.free([segment.free(after) for segment in segments] or after)
            self._segments, self._ends, self._length = [whole], [0], 0
        return freed

    def __repr__(self) -> str:
        state = "closed" if self._segments[0].freed else f"len={self._length}, allocated={self.allocated}"
        return f"TensorArray({self._shape}, {self._dtype}, max_size={self._max_size}, {state})"

    def _check_usable(self, operation: str) -> None:
        if self._segments[0].freed:
            self._engine.check_open(operation.encode())
            raise ClosedError(f"{operation}: this TensorArray was freed; clear() is what keeps one usable")

    def _as_element(self, operation: str, value: Any) -> Source:
        # Python's numbers have a kind but no width, so they take the array's, as they do in NumPy.
        if _is_made_of(value, _PYTHON_NUMBERS.get(self._dtype.kind, _PYTHON_NUMBERS["f"])):
            source = as_source(operation, self._engine, value, self._dtype)
        else:
            source = as_source(operation, self._engine, value)
            if (given := as_dtype(operation, source.dtype)) != self._dtype:
                raise TypeError(
                    f"{operation}: the value is {given}, but the elements are {self._dtype}; convert it first"
                )
        if source.shape != self._shape:
            raise ValueError(
                f"{operation}: the value has shape {source.shape}, but the elements have {self._shape}"
            )
        return source

    def _write(self, operation: str, slot: int, data: Any, source: Source, after: After) -> WaitEvent[Self]:
        if self._max_size is not None and slot >= self._max_size:
            raise IndexError(f"{operation}: index {slot} is out of range for max_size {self._max_size}")
        allocated = self._ends[-1]
        if slot < allocated:
            segment, row = self._locate(slot)
        else:
            segment, row = self._new_slots(operation, self._growth(operation, slot + 1)), slot - allocated

        def describe(op: OpBuilder, sources: Sequence[Source]) -> None:
            op.copy(segment, sources[0], row * self._slot_size)

        # The last step that can raise, so the array is changed only after it.
        written = copy_at_call(segment, operation.encode(), after, [data], [source], describe, self)

        if slot >= allocated:
            self._segments.append(segment)
            self._ends.append(allocated + segment.shape[0])
        if slot > self._length:  # an operation of its own, so that a failed value leaves the zeros good
            gap = OpBuilder(self._engine, operation.encode())
            for run in self._runs(self._length, slot):
                gap.fill(run, b"\0")
            gap.submit(None)
        self._length = max(self._length, slot + 1)
        return written

    def _growth(self, operation: str, length: int) -> int:
        """How many slots to add, to hold `length` at least."""
        side = "device" if self._on_device and not self._engine.unified else "host"
        pool = getattr(self._runtime.stats(), side)
        if length * self._slot_bytes > pool.limit:
            raise OutOfMemoryError(
                f"{operation}: {length} slots of {self._slot_bytes} bytes can never fit in the {pool.limit} "
                f"bytes of {side} memory. Stack and clear the array sooner, or raise {side}_limit"
            )
        allocated = self._ends[-1]
        needed = length - allocated
        # Spare slots take at most a quarter of the free memory, so that other tensors still fit.
        room = pool.limit - max(pool.in_use, allocated * self._slot_bytes) - needed * self._slot_bytes
        spare = max(0, min(room // 4, _MOST_SPARE_BYTES)) // max(self._slot_bytes, 1)
        wanted = max(needed, min(allocated, needed + spare))
        return wanted if self._max_size is None else min(wanted, self._max_size - allocated)

    def _new_slots(self, operation: str, count: int) -> View:
        shape = as_shape(operation, (count, *self._shape), self._dtype.itemsize)
        return allocate(self._engine, shape, self._dtype, self._on_device)

    def _locate(self, slot: int) -> tuple[View, int]:
        number = bisect.bisect_right(self._ends, slot)
        return self._segments[number], slot - self._ends[number - 1]

    def _runs(self, start: int, stop: int) -> Iterator[View]:
        """The slots from `start` to `stop`, as one view for each segment that they lie in."""
        while start < stop:
            segment, row = self._locate(start)
            count = min(stop - start, segment.shape[0] - row)
            yield segment.alias((count, *self._shape), self._dtype, row * self._slot_bytes)
            start += count
