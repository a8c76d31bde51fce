"""NumPy's indexing and transposing, as views of a tensor."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from aiotensor._native.bindings.index import Index
from aiotensor._native.bindings.view import View
from aiotensor.arguments import MOST_BYTES, MOST_DIMENSIONS, as_axis, as_position, as_positions
from aiotensor.interop.imports import as_source, is_dlpack_array

_INTEGERS = (int, np.integer)


class Selection(NamedTuple):
    """What a key picks: a view, and the positions along one of its axes if the key held an array."""

    view: View
    picks: Index | None
    axis: int


def as_index(operation: str, name: str, view: View, given: Any, length: int) -> Index:
    """A private copy of the positions that `given` picks out of `length`, for an operation on `view`."""
    if is_dlpack_array(given):
        source = as_source(operation, view.engine, given)
        if not isinstance(source, View):
            given = source
    positions = as_positions(operation, name, given)
    try:
        # The widest unsigned integers could wrap round to negative ones, which count from the end.
        if positions.dtype.kind == "u" and positions.size and (highest := int(positions.max())) >= length:
            raise IndexError(highest)
        return Index(positions.astype(np.int64), length)
    except IndexError as error:
        raise IndexError(f"{operation}: {name} has row {error}, out of range for {length} rows") from None


def _is_array(part: Any) -> bool:
    return isinstance(part, list | tuple | range) or getattr(part, "ndim", 0) > 0


def _spell_out(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """The parts of a key, with a slice after any `...` for each axis that it stands for."""
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, part in enumerate(parts) if part is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("index: a key may hold only one ellipsis (...)")
    used = sum(part is not None and part is not Ellipsis for part in parts)
    if used > len(shape):
        raise IndexError(f"index: too many indices for a {len(shape)}-d tensor of shape {shape}, got {used}")
    place = ellipses[0] + 1 if ellipses else len(parts)
    parts[place:place] = [slice(None)] * (len(shape) - used)
    return parts


def _as_range(part: slice, length: int) -> range:
    try:
        picked = range(length)[part]
    except (TypeError, ValueError) as error:
        raise type(error)(f"index: {error}, got {part!r:.200}") from None
    if picked.step < 0:
        raise ValueError(
            f"index: a view's step must be positive, got {picked.step}. To reverse an axis, copy it with "
            "copy_from(source_index=, axis=)"
        )
    return picked if picked else range(0)


def select(view: View, key: Any, *, takes_array: bool = False) -> Selection:
    """Apply a key of integers, slices, None and `...`, and with `takes_array` of one integer array too."""
    shape: list[int] = []
    strides: list[int] = []
    offset = axis = 0
    picks = None
    picking: list[int] = []  # the places in the key of its integers and its array
    axes = zip(view.shape, view.strides, strict=True)
    for place, part in enumerate(_spell_out(key, view.shape)):
        if part is Ellipsis:
            continue
        length, stride = (1, 0) if part is None else next(axes)
        if isinstance(part, slice):
            picked = _as_range(part, length)
            offset += picked.start * stride
            length, stride = len(picked), min(stride * picked.step, MOST_BYTES)
        elif _is_array(part):
            _check_array(takes_array, picks)
            picks, axis = as_index("index", "the key", view, part, length), len(shape)
            picking.append(place)
        elif part is not None:
            offset += as_position("index", part, length) * stride
            picking.append(place)
            continue
        shape.append(length)
        strides.append(stride)
    if len(shape) > MOST_DIMENSIONS:
        raise IndexError(f"index: a shape has at most {MOST_DIMENSIONS} dimensions, got {len(shape)}")
    if picks is not None and picking[-1] - picking[0] >= len(picking):
        # NumPy's rule: if anything stands between the array and an integer, the array's axis comes first.
        shape.insert(0, shape.pop(axis))
        strides.insert(0, strides.pop(axis))
        axis = 0
    return Selection(view.strided(tuple(shape), tuple(strides), offset if view.size else 0), picks, axis)


def _check_array(takes_array: bool, earlier: Index | None) -> None:
    if not takes_array:
        raise TypeError(
            "index: a view cannot pick by a list or an array. Copy those positions with "
            "rt.empty(...).copy_from(t, source_index=, axis=)"
        )
    if earlier is not None:
        raise IndexError("index: a key may hold only one array")


def view_at(view: View, key: Any) -> View:
    """`view[key]`. A row, or a range of rows, of a contiguous tensor takes a shorter way."""
    if view.is_contiguous and view.shape:
        rows, shape = view.shape[0], view.shape[1:]
        row_bytes = math.prod(shape) * view.itemsize
        if isinstance(key, _INTEGERS):
            return view.alias(shape, view.dtype, as_position("index", key, rows) * row_bytes)
        if type(key) is slice and key.step is None:
            start, stop, _ = key.indices(rows)
            return view.alias((max(stop - start, 0), *shape), view.dtype, start * row_bytes)
    return select(view, key).view


def transposed(view: View, axes: Sequence[Any] | None) -> View:
    ndim = len(view.shape)
    order = list(reversed(range(ndim))) if axes is None else [as_axis("transpose", a, ndim) for a in axes]
    if sorted(order) != list(range(ndim)):
        raise ValueError(
            f"transpose: axes {tuple(axes or ())} must name each of the {ndim} axes of shape {view.shape} "
            "once, as in NumPy"
        )
    return view.strided(tuple(view.shape[a] for a in order), tuple(view.strides[a] for a in order), 0)
