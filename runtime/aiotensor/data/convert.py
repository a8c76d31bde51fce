"""Convert: what the workers do to a field while they gather it."""

from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, allocate
from aiotensor._native.kernels.gather import RowConversion
from aiotensor._native.loader.array_gather import RowConverter
from aiotensor.arguments import Shape, as_integer, as_shape
from aiotensor.copying import add_stack
from aiotensor.data.columns.arrays import ArrayReader, source_dtype
from aiotensor.data.columns.base import ColumnPart, FieldConversion, Samples
from aiotensor.dtypes import Array, DTypeLike, as_dtype
from aiotensor.events import After
from aiotensor.interop.python_values import read_list

_NORMALISED = ("float16", "bfloat16", "float32", "float64")


def _as_vector(name: str, given: Any) -> Array | None:
    if given is None:
        return None
    if np.asarray(given).dtype.kind not in "iuf":
        raise TypeError(f"Convert: {name} must be a number or a vector of numbers, got {given!r}")
    vector = np.atleast_1d(np.asarray(given).astype(np.float64))
    if vector.ndim != 1 or not vector.size or not np.isfinite(vector).all():
        raise ValueError(f"Convert: {name} must be a finite number or a vector of them, got {given!r}")
    return vector


class Convert(FieldConversion):
    """Casts and normalises samples while native workers write them into a batch.

    It computes `(x * scale - mean) / std` as `dtype`. With none of those three it is `astype`.

    Args:
        dtype: The batch's dtype. It must be a float of 16 bits or more for `scale`, `mean` or `std`.
        scale: One number.
        mean, std: A number, or a vector with a value for each entry of `axis`.
        axis: The axis of one sample, not of the batch, that vectors run along.

    Example:
        normalise = at.Convert("float32", scale=1 / 255, mean=[0.5, 0.4, 0.3], std=0.25, axis=0)
        loader = at.DataLoader(rt, {"image": "images.npy"}, 256, convert={"image": normalise})
    """

    def __init__(
        self,
        dtype: DTypeLike = "float32",
        scale: float = 1,
        mean: Any = None,
        std: Any = None,
        axis: int | None = None,
    ) -> None:
        self._dtype = as_dtype("Convert", dtype)
        if np.ndim(scale) or (scales := _as_vector("scale", scale)) is None:
            raise TypeError(f"Convert: scale must be one number, got {scale!r}")
        self._scale = None if scales[0] == 1 else float(scales[0])
        self._vectors = {"mean": _as_vector("mean", mean), "std": _as_vector("std", std)}
        self._axis = None if axis is None else as_integer("Convert", "axis", axis)
        self._normalises = self._scale is not None or mean is not None or std is not None

        if self._normalises and self._dtype.name not in _NORMALISED:
            raise TypeError(f"Convert: scale, mean and std need one of {_NORMALISED}, got {self._dtype}")
        if (deviations := self._vectors["std"]) is not None and not deviations.all():
            raise ValueError(f"Convert: std has a zero, which nothing can be divided by: {std!r}")
        for name, vector in self._vectors.items():
            if vector is not None and len(vector) > 1 and axis is None:
                raise ValueError(
                    f"Convert: {name} has {len(vector)} values, so axis= must say along which axis"
                )

    def _conversion(self, field: Hashable, source: np.dtype[Any], shape: Shape) -> RowConversion:
        axis = self._axis
        if axis is not None:
            if not -len(shape) <= axis < len(shape):
                raise ValueError(f"Convert: a sample of {field!r} has shape {shape}, with no axis {axis}")
            axis %= len(shape)
            for name, vector in self._vectors.items():
                if vector is not None and len(vector) not in (1, shape[axis]):
                    raise ValueError(
                        f"Convert: {name} has {len(vector)} values, but axis {self._axis} of a sample of "
                        f"{field!r} (shape {shape}) has {shape[axis]}"
                    )
        if self._normalises and source.kind == "c":
            raise TypeError(f"Convert: {field!r} is {source}, and complex numbers cannot be normalised")
        mean, std = self._vectors.values()
        return RowConversion(source, self._dtype, shape, self._scale, mean, std, axis)

    def _array_reader(self, field: Hashable, shards: list[Array], samples: bool = False) -> ArrayReader:
        shape = shards[0].shape if samples else shards[0].shape[1:]
        conversion = self._conversion(field, source_dtype(field, shards[0]), shape)
        return ArrayReader(field, shards, (conversion, self._dtype), samples=samples)

    def _read_values(
        self, field: Hashable, values: Sequence[Any], samples: Samples, careful: bool
    ) -> ColumnPart:
        rows = read_list(f"DataLoader: field {field!r}", values)
        return self._array_reader(field, [rows]).read(samples, careful)

    def _stack(self, engine: Engine, samples: list[Any], on_device: bool, after: After) -> View:
        # Stacked first, which checks the samples and takes them from any device, library or layout.
        stacking = OpBuilder(engine, b"stack", after)
        stacked = add_stack(stacking, engine, samples, None, False)
        converter = RowConverter(self._conversion("the stack", stacked.dtype, stacked.shape[1:]))
        target = allocate(
            engine, as_shape("stack", stacked.shape, self._dtype.itemsize), self._dtype, on_device
        )
        stacking.submit(None)
        converting = OpBuilder(engine, b"stack")
        converting.run(converter, target, stacked, 0, target.size)
        converting.submit(None)
        return target

    def __repr__(self) -> str:
        given = {name: vector.tolist() for name, vector in self._vectors.items() if vector is not None}
        options = {"scale": self._scale, **given, "axis": self._axis}
        shown = "".join(f", {name}={value}" for name, value in options.items() if value is not None)
        return f"Convert({self._dtype.name!r}{shown})"


Conversions = Mapping[Hashable, FieldConversion]


def as_conversions(given: Mapping[Any, FieldConversion] | FieldConversion | None) -> Conversions:
    """By field. A sample that is one bare array has the field None."""
    conversions = {} if given is None else {None: given} if isinstance(given, FieldConversion) else given
    if not isinstance(conversions, Mapping) or not all(
        isinstance(c, FieldConversion) for c in conversions.values()
    ):
        raise TypeError(
            f"DataLoader: convert must map field names to at.Convert, at.Image or at.Pad, got {given!r}"
        )
    return dict(conversions)


def check_fields(conversions: Conversions, fields: Collection[Hashable]) -> None:
    for field in conversions:
        if field not in fields:
            named = "no field, as convert={field: conversion} would" if field is None else repr(field)
            raise ValueError(f"DataLoader: convert names {named}, but the numeric fields are {list(fields)}")


def check_companions(field: Hashable, part: ColumnPart, siblings: Container[Hashable] | None) -> None:
    """`siblings` are the names in use in the mapping that holds `field`; None if no mapping does."""
    for name in part.companions:
        if siblings is None:
            raise ValueError(
                f"DataLoader: the conversion adds the field {name!r}, which needs a batch with named fields. "
                "Pass a dict of columns, or samples that are dicts"
            )
        if name in siblings:
            raise ValueError(
                f"DataLoader: converting {field!r} adds the field {name!r}, but there is one already"
            )
