"""Python's own numbers, and lists of them, as arrays. An integer is never rounded or wrapped on the way."""

from typing import Any

import numpy as np

from aiotensor.dtypes import Array, DType


def read_list(operation: str, data: Any, dtype: DType | None = None) -> Array:
    """`dtype`, if given, is what the result is about to be converted to."""
    try:
        guess = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{operation}: got lists of uneven length ({error})") from None
    if guess.dtype.kind not in "iufO":
        return guess
    if dtype is not None and dtype.kind in "iu":  # a later cast would wrap silently
        return _read_as(operation, data, dtype)
    if dtype is not None and guess.dtype.kind == "O" and _are_all(guess, int | float):
        return _read_as(operation, data, np.dtype(np.float64))  # they have more than 64 bits
    # NumPy makes floats of integers that lie on both sides of 2**63.
    may_be_rounded = dtype is None and guess.dtype == np.float64 and guess.max(initial=0) >= 2**63
    if may_be_rounded and _are_all(np.asarray(data, object), int):
        return _read_as(operation, data, np.dtype(np.uint64))
    return guess


def _are_all(items: Array, kinds: Any) -> bool:
    return all(isinstance(item, kinds) for item in items.flat)


def _read_as(operation: str, data: Any, dtype: DType) -> Array:
    try:
        return np.asarray(data, dtype)
    except OverflowError as error:
        raise ValueError(f"{operation}: {error}") from None
