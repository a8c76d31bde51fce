"""Where the elements of an array, or of a slice of one, lie in a file."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aiotensor.arguments import Shape
from aiotensor.dtypes import DType

Box: TypeAlias = tuple[slice, ...]  # a range of each leading axis, with its start and stop given


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    """The strides of C order."""
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=itemsize))[::-1] if shape else ()


class Region(NamedTuple):
    """An array inside a file. Strides are in bytes and never negative; `dtype` has the file's byte order."""

    offset: int
    shape: Shape
    strides: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The offset just past the last element, of a region that has one."""
        return self.offset + self._span_from(0)

    @property
    def is_in_c_order(self) -> bool:
        """Whether reading it in C order goes forwards through the file. Otherwise its transpose does."""
        strides = [stride for extent, stride in zip(self.shape, self.strides, strict=True) if extent > 1]
        return strides == sorted(strides, reverse=True)

    def _span_from(self, axis: int) -> int:
        """The bytes that enclose what remains when the axes before `axis` are fixed."""
        strides = self.strides[axis:]
        return sum(map(operator.mul, self.shape[axis:], strides)) - sum(strides) + self.dtype.itemsize

    def transposed(self) -> "Region":
        return Region(self.offset, self.shape[::-1], self.strides[::-1], self.dtype)

    def part(self, box: Box) -> "Region":
        offset = self.offset + sum(cut.start * stride for cut, stride in zip(box, self.strides, strict=False))
        shape = (*(cut.stop - cut.start for cut in box), *self.shape[len(box) :])
        return Region(offset, shape, self.strides, self.dtype)

    def boxes(self, most_bytes: int) -> Iterator[Box]:
        """Cut a region that is in C order into consecutive parts, each within `most_bytes` of the file."""
        axis = next(axis for axis in itertools.count() if self._span_from(axis) <= most_bytes) - 1
        if axis < 0:
            yield ()
            return
        extent = self.shape[axis]
        step = (most_bytes - self._span_from(axis + 1)) // self.strides[axis] + 1
        for *corner, start in itertools.product(*map(range, self.shape[:axis]), range(0, extent, step)):
            yield (*(slice(index, index + 1) for index in corner), slice(start, min(start + step, extent)))

    def sliced(self, key: Any) -> "Region":
        """What a basic NumPy index picks. Raises IndexError, with the cause, for any other key."""
        parts = key if isinstance(key, tuple) else (key,)
        for part in parts:
            if isinstance(part, bool) or not (
                part is None or part is ... or isinstance(part, slice | int | np.integer)
            ):
                raise IndexError(f"it may hold only integers, slices, ... and None, got {part!r:.100}")
        # NumPy does the arithmetic, on an array whose memory is never touched.
        whole = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.shape, self.strides)
        try:
            picked = whole[parts if ... in parts else (*parts, ...)]
        except (TypeError, ValueError) as error:
            raise IndexError(str(error)) from None
        if any(isinstance(part, slice) and (part.step or 1) < 0 for part in parts):
            raise IndexError("its steps must be positive")
        strides = [stride * (extent > 1) for extent, stride in zip(picked.shape, picked.strides, strict=True)]
        offset = self.offset + picked.ctypes.data - whole.ctypes.data
        return Region(offset, picked.shape, tuple(strides), self.dtype)
