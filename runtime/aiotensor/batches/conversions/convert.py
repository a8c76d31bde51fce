"""Convert: what the workers do to a field while they gather it."""

from functools import partial
from typing import Any

import numpy as np

from aiotensor._native.kernels.checked_cast import all_fit
from aiotensor._native.kernels.gather import RowConversion
from aiotensor._native.loader.converting import ConvertedGather
from aiotensor._native.loader.gather import Gather
from aiotensor.arguments import Shape, as_integer
from aiotensor.batches.conversions.base import Conversion
from aiotensor.batches.fetched import Fetched
from aiotensor.batches.listed import Listed
from aiotensor.batches.rows import Field, Piped, Rows
from aiotensor.batches.stored import Dense
from aiotensor.dtypes import Array, DType, DTypeLike, as_dtype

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


class Convert(Conversion):
    """Casts and normalises samples while native workers write them into a batch.

    It computes `(x * scale - mean) / std` as `dtype`. With none of those three it only casts. A value
    that does not fit in `dtype`, such as 846 or 0.5 in uint8, is a ValueError in the place of its batch.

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
        vectors = {
            name: None if vector is None else vector.tolist() for name, vector in self._vectors.items()
        }
        self._arguments = {
            "dtype": self._dtype.name,
            "scale": float(scales[0]),
            **vectors,
            "axis": self._axis,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Opens the pickles that commits 2679d2f and b29694f stored."""
        scale = 1 if state["_scale"] is None else state["_scale"]
        Convert.__init__(self, state["_dtype"], scale, axis=state["_axis"], **state["_vectors"])

    def _bind(self, field: Field, rows: Rows) -> Rows | None:
        if isinstance(rows, Fetched):
            return None
        if isinstance(rows, Listed):
            rows = rows.dense()
        if isinstance(rows, Dense):
            conversion, dtype = self._unchecked(field, rows.dtype, rows.shape)
            rows = rows.through(conversion, dtype)
            if dtype == self._dtype:
                return rows
        else:
            rows = Piped(rows, partial(self._follow, field))
        return Piped(rows, partial(checked, field, self._dtype, "give Convert a dtype that holds it"))

    def _follow(self, field: Field, gather: Gather) -> Gather:
        conversion, dtype = self._unchecked(field, gather.dtype, gather.sample_shape)
        return ConvertedGather(gather, dtype, conversion, "", "")

    def _unchecked(self, field: Field, source: DType, shape: Shape) -> tuple[RowConversion, DType]:
        """As much of the work as can make no value wrong, and the dtype that it leaves."""
        axis = self._axis
        if axis is not None:
            if not -len(shape) <= axis < len(shape):
                raise ValueError(
                    f"Convert: a sample of {field.name!r} has shape {shape}, with no axis {axis}"
                )
            axis %= len(shape)
            for name, vector in self._vectors.items():
                if vector is not None and len(vector) not in (1, shape[axis]):
                    raise ValueError(
                        f"Convert: {name} has {len(vector)} values, but axis {self._axis} of a sample of "
                        f"{field.name!r} (shape {shape}) has {shape[axis]}"
                    )
        if source.kind == "c" and self._dtype.kind not in "bc":
            raise TypeError(
                f"Convert: {field.name!r} is {source}, and complex numbers cannot be normalised or become "
                f"{self._dtype}; take the real part first"
            )
        if self._always_fits(source):
            dtype = self._dtype
        elif self._normalises:
            dtype = np.promote_types(source if source.kind != "V" else np.float32, np.float32)
        else:
            dtype = source
        mean, std = self._vectors.values()
        return RowConversion(source, dtype, shape, self._scale, mean, std, axis), dtype

    def _always_fits(self, source: DType) -> bool:
        if self._dtype.kind == "b":  # which says whether a number is other than zero
            return True
        if not self._normalises or self._dtype != np.float16:
            return all_fit(source, self._dtype)
        if source.kind not in "biu":
            return False
        mean, std = self._vectors.values()
        largest = 256.0**source.itemsize * abs(1 if self._scale is None else self._scale)
        largest += 0 if mean is None else np.abs(mean).max()
        return bool(largest <= float(np.finfo(np.float16).max) * (1 if std is None else np.abs(std).min()))


def checked(field: Field, dtype: DType, remedy: str, gather: Gather) -> Gather:
    """What `gather` writes, as `dtype`. A value that does not fit fails the batch."""
    return gather if gather.dtype == dtype else ConvertedGather(gather, dtype, None, field.subject, remedy)
