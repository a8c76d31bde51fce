"""Pad: makes one tensor of lists of unequal length."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View
from aiotensor._native.loader.gather import Gather
from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.padding import Padder, PadGather
from aiotensor._native.loader.rows import RowTable
from aiotensor.arguments import Shape, as_integer, as_shape
from aiotensor.batches.conversions.base import Conversion
from aiotensor.batches.fetched import Ragged
from aiotensor.batches.listed import Listed, Unreadable, as_source, on_host
from aiotensor.batches.rows import Binder, Field, Part, Rows, Samples
from aiotensor.batches.stored import Dense, begin_epoch, table_of
from aiotensor.dtypes import Array, DType, DTypeLike, as_dtype
from aiotensor.tensor import Tensor


class Pad(Conversion):
    """A conversion that pads lists of unequal length, such as token ids, into one tensor.

    It takes a list column of a `Table`, a column of arrays, or a dataset's lists, arrays or tensors. Samples
    of several dimensions are padded along their first.

    Args:
        value: What fills the gap.
        side: `"right"` puts the padding after each list, and `"left"` before it.
        length: Pad to this length. By default a batch is as wide as its longest list.
        truncate: Keep the first `length` items of a longer list, which is otherwise a ValueError.
        multiple: Round the batch's width up to a multiple of this.
        mask: The name of a bool field to add to the batch, which is True where a list has an item.
        dtype: The batch's dtype; by default the lists' own. A value that does not fit in it is a ValueError.

    Example:
        convert = {"input_ids": at.Pad(pad_id, multiple=8, mask="attention_mask", dtype="int64")}
        loader = at.DataLoader(rt, at.Table("train.parquet"), 32, convert=convert, framework="torch")
    """

    def __init__(
        self,
        value: float = 0,
        *,
        side: Literal["right", "left"] = "right",
        length: int | None = None,
        truncate: bool = False,
        multiple: int = 1,
        mask: Hashable | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        number: Any = value.item() if getattr(value, "ndim", None) == 0 else value  # type: ignore[attr-defined]
        if not isinstance(number, int | float | complex):
            hint = ". A tokenizer may have no pad_token_id; use its eos_token_id" if value is None else ""
            raise TypeError(f"Pad: value must be one number, got {value!r:.60}{hint}")
        if side not in ("right", "left"):
            raise ValueError(f"Pad: side must be 'right' or 'left', got {side!r}")
        if isinstance(mask, bool) or not isinstance(mask, Hashable):
            raise TypeError(f"Pad: mask is the name of a field to add, like 'attention_mask'; got {mask!r}")
        self._value = number
        self._side = side
        self._length = None if length is None else as_integer("Pad", "length", length, 1)
        self._multiple = as_integer("Pad", "multiple", multiple, 1)
        self._truncates = bool(truncate)
        self._mask = mask
        self._dtype = None if dtype is None else as_dtype("Pad", dtype)
        if self._length is not None and self._length % self._multiple:
            raise ValueError(f"Pad: length {length} is not a multiple of {multiple}; give only one of them")
        if truncate and length is None:
            raise ValueError("Pad: truncate needs the length= to cut lists to")
        as_shape("Pad", self._length or self._multiple, 16)
        if self._dtype is not None:
            self._value_as(self._dtype)
        self._arguments = {
            "value": number,
            "side": side,
            "length": self._length,
            "truncate": self._truncates,
            "multiple": self._multiple,
            "mask": mask,
            "dtype": None if self._dtype is None else self._dtype.name,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Opens the pickles that commit b29694f stored, in which a length meant truncating."""
        arguments = {name.removeprefix("_"): value for name, value in state.items()}
        Pad.__init__(self, **arguments, truncate=arguments["length"] is not None)

    def _value_as(self, dtype: DType) -> bytes:
        value = self._value
        try:
            with np.errstate(all="ignore"):
                element = np.array(value, dtype)
            stored = element.item()
            # A float may be rounded, but a finite one stays finite, and any other stays what it is.
            rounds = dtype.kind not in "biu" and np.isfinite(stored) and np.isfinite(complex(value))
            if rounds or stored == value or (stored != stored and value != value):
                return element.tobytes()
        except (OverflowError, TypeError, ValueError):
            pass
        raise ValueError(f"Pad: the value {value!r} does not fit in {dtype}; give Pad a dtype= that holds it")

    def _bind(self, field: Field, rows: Rows) -> Rows | None:
        noun = "Pad: stored row" if field.name is None else f"Pad: in column {field.name!r}, stored row"
        if isinstance(rows, Listed):
            return self._bind_values(field, rows)
        if isinstance(rows, Ragged):
            items, offsets = zip(*rows.chunks, strict=True)
            longest = max(int(np.diff(chunk).max(initial=0)) for chunk in offsets) if self._length else None
            table = table_of(field, items, offsets=offsets)
            return _Padded(self, table, *self._item_type(noun, items[:1]), noun, longest)
        if isinstance(rows, Dense):
            if not rows.shape:
                raise ValueError(
                    f"Pad: a sample of {field.name!r} is a single number; only lists can be padded"
                )
            dtype = rows.dtype if self._dtype is None else self._dtype
            return _Padded(self, rows.table, rows.shape[1:], dtype, noun, rows.shape[0])
        return None

    def _bind_values(self, field: Field, rows: Listed) -> Rows:
        where = "" if field.name is None else f"in field {field.name!r}, "
        noun = f"stack: {where}sample" if field.is_stack else f"Pad: {where}the batch's sample"
        sources = [_as_list(field, f"{noun} {place}", value) for place, value in enumerate(rows.values)]
        if any(type(source) is Unreadable for source in sources):
            return Listed(field, sources, rows.keys)
        item_shape, dtype = self._item_type(noun, sources)
        empty = np.empty((0, *item_shape), dtype)
        sources = [empty if source is None or not source.shape[0] else source for source in sources]
        padded = _PaddedValues(self, field, sources, item_shape, dtype, noun)
        if field.is_stack and View in map(type, sources) and all(s.dtype == dtype for s in sources):
            return padded
        return padded.on_host()

    def _item_type(self, noun: str, sources: Sequence[Array | View | None]) -> tuple[Shape, DType]:
        """The shape of an item, and the batch's dtype. Empty samples have no say, unless all are empty."""
        typed = {place: source for place, source in enumerate(sources) if source is not None}
        typed = {place: source for place, source in typed.items() if source.shape[0]} or typed
        first, item_shape = next(((place, source.shape[1:]) for place, source in typed.items()), (0, ()))
        for place, source in typed.items():
            if source.shape[1:] != item_shape:
                raise ValueError(
                    f"{noun} {place} has shape {source.shape}, but sample {first} has {typed[first].shape}. "
                    "Only the first axis can be padded"
                )
        if self._dtype is not None:
            return item_shape, self._dtype
        dtypes = {source.dtype for source in typed.values()} or {np.asarray(self._value).dtype}
        dtype = np.result_type(*dtypes)
        if dtype.kind == "f" and all(given.kind in "biu" for given in dtypes):
            dtype = np.dtype(np.int64)  # NumPy would round uint64 beside signed integers to float64
        return item_shape, as_dtype("Pad", dtype)


def _as_list(field: Field, subject: str, value: Any) -> Any:
    """An array or a view; None for an empty list, which has no dtype; or else `Unreadable`."""
    if isinstance(value, list | tuple) and not value:
        return None
    try:
        if value is None or isinstance(value, str | bytes):
            hint = "" if value is None else "; tokenize the text first"
            raise TypeError(f"{subject} is {value!r:.40}, and Pad needs a list of numbers{hint}")
        if not (source := as_source(field, value)).shape:
            raise ValueError(f"{subject} is a single number, and only lists can be padded")
    except (TypeError, ValueError) as error:
        return Unreadable(error)
    return source


class _Padded(Rows):
    """`longest` is the most items of any row, if that is known."""

    blocks = False  # the lengths of the rows are in memory

    def __init__(
        self,
        pad: Pad,
        table: RowTable,
        item_shape: Shape,
        dtype: DType,
        noun: str,
        longest: int | None = None,
    ) -> None:
        self._pad, self._table, self._noun = pad, table, noun
        self._padder = Padder(table, item_shape, dtype, pad._value_as(dtype), pad._side == "left", noun)
        self._all_fit = pad._truncates or (longest is not None and longest <= (pad._length or -1))
        self.is_uniform = self._all_fit and pad._mask is None

    def begin_epoch(self, is_shuffled: bool) -> None:
        begin_epoch(self._table, is_shuffled)

    def gather(self, order: SampleOrder) -> Gather:
        return PadGather(self._padder, order, self._pad._length or 0, False)

    def read(self, samples: Samples) -> Part:
        pad, (order, step, count) = self._pad, samples
        longest = 0 if self._all_fit else self._table.longest(order, step, count)
        width = pad._length or -(-longest // pad._multiple) * pad._multiple
        if longest > width:
            return Part(None, errors=self._too_long(samples, width))
        return self._part(order, step, width)

    def _part(self, order: SampleOrder, step: int, width: int) -> Part:
        name, widen = self._pad._mask, partial(self._part, order, step)
        mask = {} if name is None else {name: PadGather(self._padder, order, width, True)}
        return Part(PadGather(self._padder, order, width, False), step, mask, widen=widen)

    def _too_long(self, samples: Samples, width: int) -> dict[int, Exception]:
        return {
            place: ValueError(
                f"{self._noun} {row} has {items} items, but Pad's length is {width}. Raise that, or pass "
                f"truncate=True to keep the first {width} of each list"
            )
            for place, row in enumerate(samples.rows().tolist())
            if (items := self._table.longest(samples.order, samples.step + place, 1)) > width
        }


class _PaddedValues(Rows):
    """Pads arrays and tensors of the batch's dtype by copies and fills, which need not leave the device."""

    def __init__(
        self, pad: Pad, field: Field, sources: list[Any], item_shape: Shape, dtype: DType, noun: str
    ) -> None:
        self._pad, self._field, self._sources = pad, field, sources
        self._item_shape, self.dtype, self._noun = item_shape, dtype, noun

    def _padded(self, arrays: list[Array]) -> Rows:
        table = table_of(self._field, arrays, are_samples=True)
        return _Padded(self._pad, table, self._item_shape, self.dtype, self._noun)

    def on_host(self) -> Rows:
        return self._padded([on_host(self._field, source) for source in self._sources])

    def converted(self, field: Field, conversion: Binder) -> Rows:
        return self.on_host().converted(field, conversion)

    def read(self, samples: Samples) -> Part:
        # The width, the mask and the errors depend on the lengths alone.
        part = self._padded([np.empty((s.shape[0], 0), self.dtype) for s in self._sources]).read(samples)
        if isinstance(part.content, Gather):
            self.sample_shape, part.content = part.content.sample_shape, self
        return part

    def add_to(self, op: OpBuilder, target: View, step: int) -> None:
        batch, width, padding = Tensor(target), self.sample_shape[0], self._pad._value_as(self.dtype)
        for place, source in enumerate(self._sources):
            row, kept = batch[place], min(source.shape[0], width)
            lead = width - kept if self._pad._side == "left" else 0
            if kept < width:
                op.fill((row[:lead] if lead else row[kept:])._view, padding)
            items = Tensor(source)[:kept]._view if isinstance(source, View) else source[:kept]
            op.copy(row[lead : lead + kept]._view, items)
