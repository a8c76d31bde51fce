"""The reads that fill an array from a stored tensor, or from the part of one that an index picks."""

import bisect
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from aiotensor._native.bindings.view import View
from aiotensor._native.io.reader import first_misfit
from aiotensor._native.kernels.checked_cast import all_fit
from aiotensor.arguments import Shape
from aiotensor.dtypes import Array, DType, as_dtype
from aiotensor.files.entries import Entry
from aiotensor.snapshots import Memory
from aiotensor.stores.regions import Box, Region


class Read(NamedTuple):
    """A target is a NumPy array only if no tensor can stand on its memory."""

    entry: Entry
    region: Region
    target: Memory
    checks: bool = False  # that the values fit the target's dtype
    writes: bool = True

    @property
    def is_direct(self) -> bool:
        """Whether it goes straight to the target. Other reads pass through a buffer."""
        return is_dense(self.target) and not self.checks

    @property
    def buffer_dtype(self) -> DType:
        stored = self.entry.dtype
        if not self.checks:
            return as_dtype("load", self.target.dtype)
        return (
            np.dtype(np.float32) if is_floating(stored) and stored.itemsize < 4 else stored
        )  # quick to check

    def check(self, values: Array) -> None:
        wanted = as_dtype("load", self.target.dtype)
        if self.checks and (
            misfit := first_misfit(values.astype(self.buffer_dtype, copy=False).ravel("K"), wanted)
        ):
            raise ValueError(
                f"load: {self.entry.name!r} of {self.entry.source.path} has the value {misfit}, which "
                f"does not fit in {wanted}. Load it as {self.entry.dtype}, and convert it as you mean to"
            )


def is_floating(dtype: DType) -> bool:
    return "float" in dtype.type.__name__


@functools.cache
def _may_not_fit(stored: DType, wanted: DType) -> bool:
    # These two have the same exponents. So the commonest conversion only rounds, and pays for no check.
    return (stored.name, wanted.name) != ("float32", "bfloat16") and not all_fit(stored, wanted)


def is_dense(target: Memory) -> TypeGuard[View]:
    return isinstance(target, View) and target.is_contiguous


def part_of(target: Memory, box: Box) -> Memory:
    if not box:
        return target
    if not isinstance(target, View):
        return target[box]
    part = Region(0, target.shape, target.strides, target.dtype).part(box)
    return target.strided(part.shape, part.strides, part.offset)


def region_of(entry: Entry, key: Any) -> Region:
    return entry.region if key is ... else entry.region.sliced(key)


def reads_for(entry: Entry, key: Any, target: Memory) -> Iterator[Read]:
    """`key` is a basic index that is known to give the target's shape. An empty target needs no reads."""
    if not target.size:
        return
    checks = _may_not_fit(entry.dtype, as_dtype("load", target.dtype))
    if not entry.pieces:
        yield Read(entry, region_of(entry, key), target, checks)
        return
    parts = _spelled_out(key, entry.shape)
    for offsets, piece in entry.pieces:
        if overlap := _overlap(parts, offsets, piece.shape):
            yield Read(piece, piece.region.sliced(overlap[0]), part_of(target, overlap[1]), checks)


def _spelled_out(key: Any, shape: Shape) -> list[range | int | None]:
    """A basic index, with a range or a position for every axis, and None where it adds one."""
    parts = list(key) if isinstance(key, tuple) else [key]
    at = parts.index(...) if ... in parts else len(parts)
    named = sum(part is not None and part is not ... for part in parts)
    parts[at : at + 1] = [slice(None)] * (len(shape) - named)
    extents = iter(shape)
    return [None if part is None else range(next(extents))[part] for part in parts]


def _overlap(
    parts: list[range | int | None], offsets: Shape, lengths: Shape
) -> tuple[tuple[Any, ...], Box] | None:
    """What an index picks from one piece, as an index into that piece, and where that goes in the result."""
    key: list[Any] = []
    box = []
    spans = zip(offsets, lengths, strict=True)
    for part in parts:
        if part is None:
            key.append(None)
            box.append(slice(0, 1))
            continue
        start, length = next(spans)
        picked = part if isinstance(part, range) else range(part, part + 1)
        first, stop = (bisect.bisect_left(picked, edge) for edge in (start, start + length))
        if first == stop:
            return None
        if isinstance(part, range):
            key.append(slice(part[first] - start, part[stop - 1] - start + 1, part.step))
            box.append(slice(first, stop))
        else:
            key.append(part - start)
    return tuple(key), tuple(box)
