"""Operations that copy several pieces at once: picked rows, concatenated tensors and stacked samples."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.index import Index
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, allocate, wrap_array
from aiotensor.arguments import Shape, as_axis, as_shape
from aiotensor.array_sources import Source, Value, can_change, copy_at_call
from aiotensor.dtypes import as_dtype
from aiotensor.events import After, WaitEvent
from aiotensor.indexing import as_index
from aiotensor.interop.imports import as_source


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def copy_rows(
    target: View,
    data: Any,
    source: Source,
    index: Any,
    source_index: Any,
    axis: Any,
    after: After,
    value: Value,
) -> WaitEvent[Value]:
    """Copy the positions along `axis` that the two indices pick. `index` may be an Index already."""
    if source.shape and len(source.shape) == len(target.shape):
        axis = as_axis("copy_from", axis, len(target.shape))
    if (
        not source.shape
        or len(source.shape) != len(target.shape)
        or _without(source.shape, axis) != _without(target.shape, axis)
    ):
        raise ValueError(
            f"copy_from: indices pick rows along axis {axis}, and those of shape {source.shape} are not "
            f"those of {target.shape}"
        )
    if index is not None and type(index) is not Index:
        index = as_index("copy_from", "index", target, index, target.shape[axis])
    if source_index is not None:
        source_index = as_index("copy_from", "source_index", target, source_index, source.shape[axis])
    written = target.shape[axis] if index is None else index.length
    read = source.shape[axis] if source_index is None else source_index.length
    if written != read:
        raise ValueError(f"copy_from: {read} rows to copy from, but {written} to copy to")
    if read < source.shape[axis] and can_change(data, source):  # or a private copy would have every row
        shape = (*source.shape[:axis], read, *source.shape[axis + 1 :])
        rows = wrap_array(target.engine, np.empty(shape, as_dtype("copy_from", source.dtype)))
        op = OpBuilder(target.engine, b"copy_from")
        op.copy_rows(rows, source, None, source_index, axis)
        op.submit(None).wait()
        data, source, source_index = rows, rows, None

    def describe(op: OpBuilder, sources: Sequence[Source]) -> None:
        op.copy_rows(target, sources[0], index, source_index, axis)

    return copy_at_call(target, b"copy_from", after, [data], [source], describe, value)


def concatenate(engine: Engine, parts: Iterable[Any], axis: Any, on_device: bool, after: After) -> View:
    if isinstance(parts, Mapping) or not isinstance(parts, Iterable):
        raise TypeError(f"concatenate: needs a list of tensors, got {type(parts).__name__}")
    parts = list(parts)
    sources = [as_source("concatenate", engine, part) for part in parts]
    if not sources:
        raise ValueError("concatenate: the list is empty, so there is no shape or dtype to give the result")
    first, dtype = sources[0].shape, as_dtype("concatenate", sources[0].dtype)
    axis = as_axis("concatenate", axis, len(first))
    for position, source in enumerate(sources):
        if as_dtype("concatenate", source.dtype) != dtype:
            raise TypeError(f"concatenate: item {position} is {source.dtype}, but item 0 is {dtype}")
        if len(source.shape) != len(first) or _without(source.shape, axis) != _without(first, axis):
            raise ValueError(
                f"concatenate: item {position} has shape {source.shape}, but item 0 has {first}. They may "
                f"differ only along axis {axis}"
            )
    shape = (*first[:axis], sum(source.shape[axis] for source in sources), *first[axis + 1 :])
    target = allocate(engine, as_shape("concatenate", shape, dtype.itemsize), dtype, on_device)

    def describe(op: OpBuilder, sources: Sequence[Source]) -> None:
        offset = 0
        for source in sources:
            op.copy(target.strided(source.shape, target.strides, offset if source.size else 0), source)
            offset += source.shape[axis] * target.strides[axis]

    copy_at_call(target, b"concatenate", after, parts, sources, describe, None)
    return target


def stack(engine: Engine, samples: Sequence[Any], on_device: bool, after: After) -> View:
    sources = [as_source("stack", engine, sample) for sample in samples]
    shape, dtype = sources[0].shape, as_dtype("stack", sources[0].dtype)
    for position, source in enumerate(sources):
        if source.shape != shape:
            raise ValueError(
                f"stack: sample {position} has shape {source.shape}, but sample 0 has {shape}. Pass "
                "pad_value= or an at.Pad to pad the first axis"
            )
        if source.dtype != dtype and as_dtype("stack", source.dtype) != dtype:
            raise TypeError(f"stack: sample {position} is {source.dtype}, but sample 0 is {dtype}")
    target = allocate(engine, as_shape("stack", (len(sources), *shape), dtype.itemsize), dtype, on_device)

    def describe(op: OpBuilder, sources: Sequence[Source]) -> None:
        for position, source in enumerate(sources):
            op.copy(target, source, position * source.size)

    copy_at_call(target, b"stack", after, samples, sources, describe, None)
    return target
