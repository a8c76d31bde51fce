"""One batch's values of one field, as Python has them, and how numbers among those become dense rows."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from aiotensor._native.bindings.view import View
from aiotensor.batches.rows import Binder, Field, Part, Rows, Samples
from aiotensor.batches.stored import Dense
from aiotensor.dtypes import Array
from aiotensor.interop import imports
from aiotensor.interop.python_values import read_list

_NOT_NUMERIC = "SUOTMm"  # kinds of dtype
_layout_of = attrgetter("shape", "dtype")


class Unreadable(NamedTuple):
    """Stands among the values for a sample that could not be read."""

    error: Exception


def is_number(value: Any) -> bool:
    """One of Python's own, which have no dtype and widen as they do in a list."""
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in _NOT_NUMERIC and value.dtype.names is None
    return hasattr(value, "__dlpack__")


def _is_scalar(value: Any) -> bool:
    return is_number(value) or (isinstance(value, np.generic) and is_array(value))


def is_numeric(value: Any) -> bool:
    """An array, a number, or a list of numbers such as token ids, or a list of such lists."""
    if not isinstance(value, list):
        return is_number(value) or is_array(value)
    kinds = dict(zip(map(type, value), value, strict=True))
    return bool(kinds) and (
        all(map(_is_scalar, kinds.values())) or (set(kinds) == {list} and all(map(is_numeric, value)))
    )


def describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"the fields {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if is_array(value):
        return f"shape {tuple(value.shape)} and dtype {value.dtype}"
    return f"{type(value).__name__} {value!r:.40}"


def without_mask(value: Any) -> Any:
    """A masked array in which nothing is masked is as good as a plain one."""
    is_subclass = type(value) is not np.ndarray and isinstance(value, np.ndarray)
    return value.data if is_subclass and np.ma.isMaskedArray(value) and not np.ma.is_masked(value) else value


def as_source(field: Field, value: Any) -> Array | View:
    """The memory of any library's array, or an array of a list's numbers."""
    return imports.as_source(field.subject, field.engine, without_mask(value))


def on_host(field: Field, source: Array | View) -> Array:
    if not isinstance(source, View):
        return source
    if field.to_host is None:
        raise TypeError(f"{field.subject} must be in host memory; pass `await tensor.numpy()`")
    return field.to_host(source)


class Listed(Rows):
    """Row i is `values[i]`, which an error calls sample `keys[i]`. It is always read whole."""

    def __init__(self, field: Field, values: Sequence[Any], keys: Sequence[Any] | Array) -> None:
        self.field = field
        self.values = values
        self.keys = keys

    def read(self, samples: Samples) -> Part:
        if Unreadable not in set(map(type, self.values)):
            return Part(list(self.values))
        return Part(None, errors={i: v.error for i, v in enumerate(self.values) if type(v) is Unreadable})

    def converted(self, field: Field, conversion: Binder) -> Rows:
        return self if Unreadable in set(map(type, self.values)) else super().converted(field, conversion)

    def require(self, agrees: Callable[[Any], bool], values: Sequence[Any] | None = None) -> None:
        """Raise for the first value that does not go with the others."""
        values = self.values if values is None else values
        for key, value in zip(self.keys, values, strict=False):
            if not agrees(value):
                operation, name = self.field.operation, self.field.name
                where = "" if name is None else f"in field {name!r}, "
                merging = "" if self.field.is_stack else "; to merge samples in another way, pass collate="
                raise ValueError(
                    f"{operation}: {where}sample {key} has {describe(value)}, but sample {self.keys[0]} has "
                    f"{describe(values[0])}. Give all samples the same fields and dtypes, and pad lists of "
                    f"unequal length with at.Pad{merging}"
                )

    def dense(self) -> Dense:
        """The values, which must be numbers or arrays of one shape and dtype."""
        field, values = self.field, self.values
        kinds = set(map(type, values))
        dtypes = {kind for kind in kinds if issubclass(kind, np.generic)}
        if len(dtypes) <= 1 and _is_scalar(values[0]) and (len(kinds) == 1 or all(map(_is_scalar, values))):
            # Beside one NumPy type, Python's numbers take that type if they are of its kind.
            dtype = np.result_type(*values) if dtypes and len(kinds) > 1 else None
            whole = read_list(field.subject, values, dtype)
            with np.errstate(over="raise"), suppress(FloatingPointError):  # then they keep their own
                whole = whole if dtype is None else whole.astype(dtype)
            return Dense(field, [whole])
        if kinds != {np.ndarray}:
            if all(isinstance(value, list | tuple) or is_number(value) for value in values):
                with suppress(ValueError):  # they differ, which is put into words below
                    if is_array(whole := read_list(field.subject, values)):
                        return Dense(field, [whole])
            self.require(lambda value: is_numeric(value) or isinstance(value, tuple | bytes | memoryview))
            values = [on_host(field, as_source(field, value)) for value in values]
        if len(set(map(_layout_of, values))) > 1:
            first = values[0].shape, values[0].dtype.newbyteorder("=")
            self.require(lambda array: (array.shape, array.dtype.newbyteorder("=")) == first, values)
        return Dense(field, values, are_samples=True)
