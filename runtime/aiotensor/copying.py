"""Operations that copy several pieces at once: picked rows, concatenated tensors and stacked samples."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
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
from aiotensor.interop.imports import as_element, as_source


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


def list_samples(given: Iterable[Any]) -> list[Any]:
    if isinstance(given, Mapping):
        raise TypeError(f"stack: needs a list of samples, got {type(given).__name__}; pass its values()")
    return list(given)


def _as_samples(engine: Engine, samples: list[Any]) -> list[Source]:
    # An empty list has no dtype, nor a shape for its rows, so it takes those of the other samples.
    sources = [
        None if isinstance(sample, list | tuple) and not sample else as_source("stack", engine, sample)
        for sample in samples
    ]
    model = next((source for source in sources if source is not None), np.empty(0))
    return [np.empty((0, *model.shape[1:]), model.dtype) if source is None else source for source in sources]


def _new_stack(engine: Engine, sources: list[Source], pad_value: Any, on_device: bool) -> tuple[View, bytes]:
    """The result for these samples, and the element that pads them."""
    if not sources:
        raise ValueError("stack: there are no samples, so there is no shape or dtype to give the result")
    shape, dtype = sources[0].shape, as_dtype("stack", sources[0].dtype)
    padded = pad_value is not None and bool(shape)
    for position, source in enumerate(sources):
        if source.dtype != dtype and as_dtype("stack", source.dtype) != dtype:
            raise TypeError(f"stack: sample {position} is {source.dtype}, but sample 0 is {dtype}")
        if source.shape != shape and not (padded and source.shape and source.shape[1:] == shape[1:]):
            remedy = (
                "Only the first axis can be padded" if padded else "Pass pad_value= to pad the first axis"
            )
            raise ValueError(
                f"stack: sample {position} has shape {source.shape}, but sample 0 has {shape}. {remedy}"
            )
    if padded:
        shape = (max(source.shape[0] for source in sources), *shape[1:])
    padding = as_element("stack", pad_value, dtype) if padded else b""

    target = allocate(engine, as_shape("stack", (len(sources), *shape), dtype.itemsize), dtype, on_device)
    return target, padding


def _add_samples(target: View, padding: bytes, op: OpBuilder, sources: Sequence[Source]) -> None:
    length = target.size // len(sources)
    for position, source in enumerate(sources):
        op.copy(target, source, position * length)
        if source.size < length:
            op.fill(target, padding, position * length + source.size, length - source.size)


def stack(engine: Engine, samples: Iterable[Any], pad_value: Any, on_device: bool, after: After) -> View:
    samples = list_samples(samples)
    sources = _as_samples(engine, samples)
    target, padding = _new_stack(engine, sources, pad_value, on_device)
    copy_at_call(target, b"stack", after, samples, sources, partial(_add_samples, target, padding), None)
    return target


def add_stack(op: OpBuilder, engine: Engine, samples: Iterable[Any], pad_value: Any, on_device: bool) -> View:
    """`stack`, as part of `op`, which reads the arrays in the background."""
    sources = _as_samples(engine, list_samples(samples))
    target, padding = _new_stack(engine, sources, pad_value, on_device)
    _add_samples(target, padding, op, sources)
    return target
