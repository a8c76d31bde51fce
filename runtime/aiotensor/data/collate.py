"""Turns Python samples into a batch. Their arrays are read where they lie, straight into pooled memory."""

import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiotensor import exchange
from aiotensor._native.columns import Column, ColumnGather, Itinerary, submit_batch
from aiotensor._native.engine import Engine
from aiotensor._native.view import View
from aiotensor.data.convert import Conversions, check_fields, make_column
from aiotensor.data.window import Draft
from aiotensor.dtypes import Array
from aiotensor.tensor import Tensor

Path = tuple[Hashable, ...]
# Makes one part of the batch from the tensors of all its numeric fields.
Builder = Callable[[list[Tensor]], Any]


def _field(path: Path) -> Hashable:
    """What `convert` and messages call a field: its key or position, or a tuple of those if it is nested."""
    return None if not path else path[0] if len(path) == 1 else path


def _is_number(value: Any) -> bool:
    if isinstance(value, np.generic):
        return value.dtype.kind not in "SUOMm" and value.dtype.names is None
    return isinstance(value, numbers.Complex) and type(value).__module__ == "builtins"


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "SUOTMm" and value.dtype.names is None
    return hasattr(value, "__dlpack__")


def _is_numbers(value: Any) -> bool:
    """A number, or a list of them such as token ids, or a list of such lists."""
    while (
        isinstance(value, list)
        and value
        and all(type(item) is type(value[0]) or _is_number(item) for item in value)
    ):
        value = value[0]
    return _is_number(value)


def _rebuild(model: Any, parts: list[Any]) -> Any:
    if isinstance(model, list):
        return parts
    return type(model)(*parts) if hasattr(model, "_fields") else tuple(parts)


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"the fields {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if _is_array(value):
        return f"shape {tuple(value.shape)} and dtype {value.dtype}"
    return f"{type(value).__name__} {value!r:.40}"


@dataclass
class Collation:
    """Walks samples, or what the user's `collate` made of them, and makes a column of each numeric field."""

    engine: Engine
    conversions: Conversions
    keys: Sequence[Any]

    def __post_init__(self) -> None:
        self.fields: list[Hashable] = []
        self.columns: list[Column] = []
        self.counts: list[int] = []

    def _mismatch(self, path: Path, values: Sequence[Any], position: int) -> ValueError:
        where = f"in field {_field(path)!r}, " if path else ""
        return ValueError(
            f"DataLoader: {where}sample {self.keys[position]} has {_describe(values[position])}, but sample "
            f"{self.keys[0]} has {_describe(values[0])}. To pad or merge samples, pass collate="
        )

    def _require(self, path: Path, values: Sequence[Any], agrees: Callable[[Any], bool]) -> None:
        if not all(map(agrees, values)):
            raise self._mismatch(path, values, list(map(agrees, values)).index(False))

    def _as_array(self, path: Path, value: Any) -> Array:
        if type(value) is np.ndarray:
            return value
        source = exchange.as_source(f"DataLoader: field {_field(path)!r}", self.engine, value)
        return Tensor(source).numpy().wait() if isinstance(source, View) else source

    def _add(self, path: Path, arrays: list[Array], samples: bool) -> Builder:
        position, field = len(self.columns), _field(path)
        self.fields.append(field)
        self.columns.append(make_column(field, arrays, self.conversions.get(field), samples=samples))
        self.counts.append(len(arrays) if samples else len(arrays[0]))
        return lambda tensors: tensors[position]

    def stack(self, values: Sequence[Any], path: Path = ()) -> Builder:
        first = values[0]
        if isinstance(first, Mapping):
            self._require(
                path, values, lambda value: isinstance(value, Mapping) and value.keys() == first.keys()
            )
            named = {key: self.stack([value[key] for value in values], (*path, key)) for key in first}
            return lambda tensors: {key: build(tensors) for key, build in named.items()}
        if _is_number(first):
            if len(set(map(type, values))) > 1:
                # Python's own numbers widen, as in a list; NumPy's have a dtype, which must agree.
                own = not isinstance(first, np.generic)
                self._require(path, values, lambda v: type(v) is type(first) or (own and _is_number(v)))
            return self._add(path, [np.array(values)], samples=False)
        if _is_array(first) or _is_numbers(first):
            self._require(path, values, lambda v: type(v) is type(first) or _is_array(v) or _is_numbers(v))
            arrays = [self._as_array(path, value) for value in values]
            shape, dtype = arrays[0].shape, arrays[0].dtype
            self._require(path, arrays, lambda array: array.shape == shape and array.dtype == dtype)
            return self._add(path, arrays, samples=True)
        if isinstance(first, tuple) or (isinstance(first, list) and (not path or any(map(_is_array, first)))):
            self._require(
                path, values, lambda value: isinstance(value, tuple | list) and len(value) == len(first)
            )
            parts = [self.stack(part, (*path, i)) for i, part in enumerate(zip(*values, strict=True))]
            return lambda tensors: _rebuild(first, [build(tensors) for build in parts])
        return lambda tensors: list(values)

    def adopt(self, value: Any, path: Path = ()) -> Builder:
        """The arrays in a finished batch become tensors; all else stays as it is."""
        if isinstance(value, Mapping):
            named = {key: self.adopt(part, (*path, key)) for key, part in value.items()}
            return lambda tensors: {key: build(tensors) for key, build in named.items()}
        if isinstance(value, tuple | list):
            parts = [self.adopt(part, (*path, i)) for i, part in enumerate(value)]
            return lambda tensors: _rebuild(value, [build(tensors) for build in parts])
        if not _is_array(value):
            return lambda tensors: value
        array = self._as_array(path, value)
        build = self._add(path, [np.atleast_1d(array)], samples=False)
        return build if array.ndim else lambda tensors: build(tensors)[0]


class SampleDraft(Draft):
    """It keeps the samples until the batch is delivered, so that the batch can give way and be made again."""

    def __init__(self, number: int, engine: Engine, skipped: Sequence[Exception] = ()) -> None:
        super().__init__(number)
        self.skipped = skipped
        self.is_empty = True
        self._engine = engine
        self._gathers: list[ColumnGather] = []
        self._counts: list[int] = []

    def fill(
        self,
        samples: list[Any],
        keys: Sequence[Any],
        conversions: Conversions,
        collate: Callable[..., Any] | None,
    ) -> None:
        collation = Collation(self._engine, conversions, keys)
        self._build = collation.stack(samples) if collate is None else collation.adopt(collate(samples))
        check_fields(conversions, collation.fields)
        self._counts = collation.counts
        in_order = Itinerary.of_epoch(max(self._counts, default=0), 0, 1, False, 0, 0)
        self._gathers = [ColumnGather(column, in_order) for column in collation.columns]
        self.is_empty = False

    def submit(self, only_if_free: bool) -> list[View] | None:
        return submit_batch(self._engine, self._gathers, 0, self._counts, only_if_free)

    def assemble(self, views: list[View]) -> Any:
        return self._build([Tensor(view) for view in views])
