"""Packed: documents packed into full rows, as the models of transformers take them."""

from collections.abc import Iterator, Mapping
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from aiotensor._native.loader.gather import Gather
from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.packing import PackedGather, best_fit
from aiotensor._native.loader.rows import RowTable
from aiotensor.arguments import as_integer, as_shape
from aiotensor.batches.fetched import Ragged
from aiotensor.batches.rows import Field, Reordered, Rows, Samples, UniformRows
from aiotensor.batches.stored import Dense, begin_epoch, table_of
from aiotensor.data.columns.base import Column
from aiotensor.data.columns.tables.table import Table, is_instance
from aiotensor.data.sources.columns import as_column
from aiotensor.dtypes import Array
from aiotensor.private_runtimes import private_engine

_IGNORED = -100  # the label that PyTorch's losses leave out


class _Documents(NamedTuple):
    table: RowTable
    stored: Array  # each one's row in the table
    sizes: Array


class _Contents(NamedTuple):
    """What a `PackedGather` needs besides the rows' starts and length."""

    pieces: Array
    table: RowTable | None
    padding: int
    masked: int


class Packed(Mapping[str, Column]):
    """Documents packed into rows of `length` tokens, for training a causal language model with no padding.

    It is a source with the int64 columns `input_ids`, `labels` and `position_ids`. Positions start again with
    each document, and a batch also has `use_cache=False`. By those, `model(**batch)` of transformers keeps
    the documents apart. Labels are -100 on padding and at each document's first token.

    The longest documents are placed first, each in the fullest row that has room. Tokens stay where they are
    until a batch needs them.

    Args:
        ids: A column of lists of token ids, such as `table["input_ids"]`.
        length: The tokens in a row.
        labels: A column of lists of the same lengths, with -100 for what is not to be learnt. By default
            they are `ids`.
        pad: The id that fills the rest of a row.
        split: A document that is longer than a row is cut into several with True, and loses its end with
            False. By default it is cut, unless there are `labels`, which makes it a ValueError.

    Example:
        table = at.Table("chats.parquet")
        packed = at.Packed(table["input_ids"], 2048, labels=table["labels"])
        for batch in at.DataLoader(rt, packed, 8, shuffle=True, framework="torch"):
            model(**batch).loss.backward()
    """

    def __init__(
        self, ids: Any, length: int, *, labels: Any = None, pad: int = 0, split: bool | None = None
    ) -> None:
        self._length = length = as_integer("Packed", "length", length, 1)
        as_shape("Packed", length, 8)
        if pad is None:
            raise TypeError("Packed: pad is None. A tokenizer may have no pad_token_id; use its eos_token_id")
        if not 0 <= (pad := as_integer("Packed", "pad", pad)) < 2**63:
            raise ValueError(f"Packed: pad must be a token's id, got {pad}")
        if not isinstance(split, bool | None):
            raise TypeError(f"Packed: split must be True, False or None, got {split!r}")
        self._remake = partial(Packed, labels=labels, pad=pad, split=split), (ids, length)
        inputs = targets = _documents("ids", ids)
        if labels is not None:
            targets = _documents("labels", labels)
            _check_labels(inputs.sizes, targets.sizes, length if split is None else None)
        sizes = np.minimum(inputs.sizes, length) if split is False else inputs.sizes
        if not sizes.any():
            raise ValueError(f"Packed: there are no tokens in the {len(sizes)} documents of ids")
        self._tokens = int(sizes.sum())
        self._row_starts, pieces = _pack(sizes, length)

        def contents(documents: _Documents, padding: int, masked: int) -> _Contents:
            stored = np.column_stack([documents.stored[pieces[:, 0]], pieces[:, 1:]])
            return _Contents(pieces if (stored == pieces).all() else stored, documents.table, padding, masked)

        self._contents = {
            "input_ids": contents(inputs, pad, 0),
            "labels": contents(targets, _IGNORED, 1),
            "position_ids": _Contents(pieces, None, 0, 0),
        }

    @property
    def num_rows(self) -> int:
        """The number of rows. As for any mapping, `len(packed)` is the number of columns."""
        return len(self._row_starts) - 1

    def __getitem__(self, name: str) -> Column:
        if name not in self._contents:
            raise KeyError(f"Packed: there is no column {name!r}, only {list(self)}")
        return _PackedColumn(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._remake

    def __repr__(self) -> str:
        full = self._tokens / (self.num_rows * self._length)
        return f"<Packed: {self.num_rows} rows of {self._length} tokens, {full:.1%} full>"


class _PackedColumn(Column, UniformRows):
    def __init__(self, packed: Packed, name: str) -> None:
        self._packed, self._name = packed, name
        self._contents = packed._contents[name]
        if name == "position_ids":  # which transformers reads for the documents' borders only without a cache
            self._constants = {"use_cache": False}

    def __len__(self) -> int:
        return self._packed.num_rows

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, (self._packed, self._name)

    def _rows(self, field: Field) -> Rows:
        return self

    def begin_epoch(self, is_shuffled: bool) -> None:
        if self._contents.table is not None:
            begin_epoch(self._contents.table, True)  # a row's documents lie anywhere

    def gather(self, order: SampleOrder) -> Gather:
        pieces, table, padding, masked = self._contents
        return PackedGather(
            self._packed._row_starts, pieces, self._packed._length, table, padding, masked, order
        )


def _pack(sizes: Array, length: int) -> tuple[Array, Array]:
    """Where each row's pieces start, and for each piece its document, its first token there, and its size."""
    counts = -(-sizes // length)
    documents = np.repeat(np.arange(len(sizes)), counts)
    numbers = np.arange(len(documents))
    firsts = (numbers - (counts.cumsum() - counts)[documents]) * length
    sizes = np.minimum(sizes[documents] - firsts, length)
    longest_first = np.argsort((length - sizes).astype(np.min_scalar_type(length)), kind="stable")
    rows = np.empty_like(numbers)
    rows[longest_first] = best_fit(sizes[longest_first], length)
    # Rows come in the order of their first pieces, or an unshuffled epoch would go from long to short.
    leaders = np.full(rows.max() + 1, len(rows))
    np.minimum.at(leaders, rows, numbers)
    in_rows = np.argsort(leaders[rows], kind="stable")
    starts = np.flatnonzero(np.diff(rows[in_rows], prepend=-1, append=-1))
    return starts, np.column_stack([documents, firsts, sizes])[in_rows]


def _check_labels(sizes: Array, label_sizes: Array, most: int | None) -> None:
    if len(sizes) != len(label_sizes):
        raise ValueError(f"Packed: ids has {len(sizes)} documents, but labels has {len(label_sizes)}")
    for row in np.flatnonzero(sizes != label_sizes)[:1]:
        raise ValueError(
            f"Packed: document {row} has {sizes[row]} ids, but {label_sizes[row]} labels. Give a label for "
            "each token, not shifted, with -100 for those that are not to be learnt"
        )
    if most is not None and len(long := np.flatnonzero(sizes > most)):
        raise ValueError(
            f"Packed: {len(long)} documents do not fit in a row of {most} tokens; document {long[0]} has "
            f"{sizes[long[0]]}. Cutting one may part an answer from its prompt, so raise the length to "
            f"{sizes.max()}, or pass split=True to cut them, or split=False to drop their ends"
        )


def _documents(name: str, given: Any) -> _Documents:
    is_name = isinstance(given, str) and given.isidentifier()
    if is_name or isinstance(given, Mapping) or hasattr(given, "columns") or hasattr(given, "column_names"):
        raise TypeError(f"Packed: {name} is one column, such as table['input_ids'], got {given!r:.100}")
    if is_instance(given, "datasets", "Column") and is_instance(given.source, "datasets", "Dataset"):
        given = Table(given.source, [given.column_name])[given.column_name]
    field = Field(name, "Packed", private_engine("cpu"))
    column = as_column(field.engine, name, given)
    rows, count = column._rows(field), len(column)
    order = SampleOrder(count)
    if isinstance(rows, Reordered) and isinstance(rows.inner, Ragged | Dense):
        order, rows = rows.reorder(order), rows.inner
    if isinstance(rows, Dense):
        _check_ids(name, rows.dtype, rows.shape)
        arrays = [
            a if a.strides[1] == a.itemsize and a.dtype.isnative else a.astype(rows.dtype, "C")
            for a in rows.arrays
        ]
        return _Documents(table_of(field, arrays), order.rows(0, count), np.full(count, rows.shape[0]))
    items, offsets = zip(
        *(rows.chunks if isinstance(rows, Ragged) else [_read(name, rows, count)]), strict=True
    )
    _check_ids(name, items[0].dtype, items[0].shape)
    stored, sizes = (
        order.rows(0, count),
        np.concatenate([np.diff(chunk) for chunk in offsets], dtype=np.int64),
    )
    return _Documents(table_of(field, items, offsets=offsets), stored, sizes[stored])


def _read(name: str, rows: Rows, count: int) -> tuple[Array, Array]:
    """The items and offsets of lists that only Python can read, copied into memory."""
    part = rows.read(Samples(SampleOrder(count), 0, count))
    for error in part.errors.values():
        raise error
    if not isinstance(part.content, list):
        raise TypeError(f"Packed: {name} must be a column of a Table, a list of lists, or a local array")
    lists = list(map(np.asarray, part.content))
    for row, ids in enumerate(lists):
        if ids.size:
            _check_ids(f"document {row} of {name}", ids.dtype, ids.shape)
    items = np.concatenate([ids for ids in lists if ids.size] or [np.empty(0, np.int64)])
    return items, np.cumsum([0, *(ids.size for ids in lists)])


def _check_ids(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    if dtype.kind in "SU":
        raise TypeError(f"Packed: {name} holds text; tokenize it first")
    if dtype.kind not in "iu" or len(shape) != 1:
        raise TypeError(
            f"Packed: a document is a flat list of integers, but {name} has {len(shape)}-d {dtype}. "
            "For one long array of tokens, use at.Tokens"
        )
