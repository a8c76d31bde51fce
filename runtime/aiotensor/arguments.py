"""Checks of shapes, indices and counts."""

import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from aiotensor.dtypes import Array

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

MOST_DIMENSIONS = 64  # as NumPy
MOST_BYTES = 2**62


def as_integer(operation: str, name: str, value: Any, least: int | None = None) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{operation}: {name} must be an integer, got {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{operation}: {name} must be at least {least}, got {number}")
    return number


def as_extents(operation: str, given: Any) -> Shape:
    if type(given) is int:
        return (given,)
    extents = given if isinstance(given, tuple | list) or np.ndim(given) else (given,)
    try:
        if bool in map(type, extents):
            raise TypeError
        return tuple(map(operator.index, extents))
    except TypeError:
        raise TypeError(f"{operation}: a shape is an integer or a sequence of them, got {given!r}") from None


def as_shape(operation: str, given: ShapeLike, itemsize: int) -> Shape:
    shape = as_extents(operation, given)
    if len(shape) > MOST_DIMENSIONS:
        raise ValueError(f"{operation}: a shape has at most {MOST_DIMENSIONS} dimensions, got {len(shape)}")
    if shape and min(shape) < 0:
        raise ValueError(f"{operation}: shape {shape} has a negative dimension")
    if math.prod(filter(None, shape)) * itemsize > MOST_BYTES:
        raise ValueError(
            f"{operation}: shape {shape} of {itemsize}-byte elements is too large (over 2**62 bytes)"
        )
    return shape


def reshaped(given: ShapeLike, old: Shape, itemsize: int) -> Shape:
    """The shape that `given`, which may have one -1, means for a tensor of shape `old`."""
    wanted = shape = as_extents("reshape", given)
    size = math.prod(old)
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        shape = tuple(size // known if extent == -1 else extent for extent in shape)
    if math.prod(as_shape("reshape", shape, itemsize)) != size:
        raise ValueError(f"reshape: shape {wanted} does not hold the {size} elements of shape {old}")
    return shape


def as_position(operation: str, index: Any, length: int) -> int:
    """An index into `length` things, where negative ones count from the end."""
    position = as_integer(operation, "an index", index)
    if not -length <= position < length:
        raise IndexError(f"{operation}: index {position} is out of range for length {length}")
    return position % length


def as_bounds(operation: str, key: slice, length: int) -> tuple[int, int]:
    start, stop, step = key.indices(length)
    if step != 1:
        raise ValueError(f"{operation}: a slice is contiguous, so its step must be 1, got {step}")
    return start, max(start, stop)


def as_axis(operation: str, given: Any, ndim: int) -> int:
    """One of `ndim` axes, where negative ones count from the last."""
    axis = as_integer(operation, "an axis", given)
    if not -ndim <= axis < ndim:  # NumPy's AxisError is both a ValueError and an IndexError
        raise np.exceptions.AxisError(f"{operation}: axis {axis} is out of range for {ndim} dimensions")
    return axis % ndim


def as_positions(operation: str, name: str, given: Any) -> Array:
    """`given` as a one-dimensional array of integers, which may be the caller's own."""
    if isinstance(given, list | tuple) and not {list, tuple}.isdisjoint(map(type, given)):
        raise ValueError(
            f"{operation}: {name} must be one-dimensional, got nested lists"
        )  # perhaps endlessly
    positions = np.asarray(given)
    if positions.size and positions.dtype.kind not in "iu":
        raise TypeError(f"{operation}: {name} must hold integers, got {positions.dtype}")
    if positions.ndim != 1:
        raise ValueError(f"{operation}: {name} must be one-dimensional, got shape {positions.shape}")
    return positions


def as_rows(operation: str, name: str, given: Any, length: int) -> Array:
    """A private array of the rows, out of `length`, that `given` picks."""
    rows = as_positions(operation, name, given)
    for extreme in (rows.min(), rows.max()) if rows.size else ():
        if not -length <= int(extreme) < length:
            raise IndexError(f"{operation}: {name} has row {extreme}, out of range for {length} rows")
    rows = rows.astype(np.longlong)
    rows[rows < 0] += length
    return rows
