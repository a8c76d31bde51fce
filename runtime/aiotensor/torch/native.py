"""Decides whether native threads can make a loader's batches, and finds the columns that they read."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from aiotensor._native.bindings.engine import Engine
from aiotensor.arguments import as_rows
from aiotensor.data.columns.arrays import ArrayColumn
from aiotensor.dtypes import Array, as_dtype
from aiotensor.interop import imports, torch_internals
from aiotensor.torch.columns import ColumnDataset
from aiotensor.torch.convert import ConvertingCollate
from aiotensor.torch.options import LoaderOptions


class RowMap(NamedTuple):
    """A dataset as rows of `leaves`, which are laid end to end: TensorDatasets, or one ColumnDataset."""

    leaves: list[Any]
    total: int  # the rows of all leaves
    selection: Array | None  # the row of each of the dataset's samples; None if it has all, in order

    @property
    def length(self) -> int:
        return self.total if self.selection is None else len(self.selection)

    @property
    def has_tensors(self) -> bool:
        return isinstance(self.leaves[0], TensorDataset)

    def addresses(self) -> list[Any]:
        """Where the tensors' values are now. `share_memory_()`, for one, moves them."""
        leaves = self.leaves if self.has_tensors else []
        return [(tensor.data_ptr(), tensor.shape) for leaf in leaves for tensor in leaf.tensors]

    def columns(self, engine: Engine) -> Mapping[Hashable, Any]:
        if not self.has_tensors:
            return self.leaves[0]._columns  # type: ignore[no-any-return]
        fields = zip(*(leaf.tensors for leaf in self.leaves), strict=True)
        shards: list[Any] = [[imports.as_source("DataLoader", engine, t) for t in field] for field in fields]
        return dict(enumerate(map(ArrayColumn, shards)))


def is_plain(tensor: Any) -> bool:
    """Whether a tensor is nothing but its shape and the values in its host memory."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    return not (is_special or tensor.is_conj() or tensor.is_neg())


def can_import(tensor: Any) -> bool:
    try:
        return is_plain(tensor) and as_dtype("DataLoader", tensor.dtype) is not None
    except TypeError:
        return False


def _reads_as(dataset: Any, kind: type) -> bool:
    """Whether it is a `kind`, and no subclass has changed how it reads its samples."""
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None) and name not in vars(dataset)
        for name in ("__getitem__", "__getitems__", "__len__")
    )


def _select(inner: RowMap, indices: Any) -> RowMap | None:
    if not isinstance(indices, list | tuple | range | np.ndarray | torch.Tensor):
        return None
    if isinstance(indices, range):
        indices = np.arange(indices.start, indices.stop, indices.step)
    try:
        rows = as_rows("DataLoader", "the Subset", indices, inner.length)
    except (IndexError, TypeError, ValueError):
        return None  # PyTorch's own code says what those indices mean, when it comes to them
    return inner._replace(selection=rows if inner.selection is None else inner.selection[rows])


def _concatenate(parts: list[RowMap]) -> RowMap:
    starts = np.cumsum([0] + [part.total for part in parts])
    selection = None
    if any(part.selection is not None for part in parts):
        rows = [np.arange(part.total) if part.selection is None else part.selection for part in parts]
        selection = np.concatenate([own + start for own, start in zip(rows, starts[:-1], strict=True)])
    return RowMap([leaf for part in parts for leaf in part.leaves], int(starts[-1]), selection)


def _row_map_of(dataset: Any) -> RowMap | None:
    if _reads_as(dataset, ColumnDataset):
        return RowMap([dataset], len(dataset), None)
    if _reads_as(dataset, TensorDataset):
        tensors = dataset.tensors
        if tensors and all(can_import(t) and t.ndim and len(t) == len(tensors[0]) for t in tensors):
            return RowMap([dataset], len(dataset), None)
    elif _reads_as(dataset, Subset):
        if inner := _row_map_of(dataset.dataset):
            return _select(inner, dataset.indices)
    elif _reads_as(dataset, ConcatDataset):
        parts = [part for part in map(_row_map_of, dataset.datasets) if part and part.has_tensors]
        kinds = {tuple((t.dtype, t.shape[1:]) for t in part.leaves[0].tensors) for part in parts}
        ends = np.cumsum([part.length for part in parts]).tolist()
        if len(kinds) == 1 and ends == dataset.cumulative_sizes:
            return _concatenate(parts)
    return None


def native_rows(options: LoaderOptions) -> RowMap | None:
    """None if user code has a say in the batches."""
    collate = options.collate.collate if isinstance(options.collate, ConvertingCollate) else options.collate
    row_map = _row_map_of(options.dataset) if options.is_batched and collate is default_collate else None
    if row_map and row_map.has_tensors:
        is_usual = torch_internals.collates_tensors_as_usual(tuple)
        # A `worker_init_fn` may change its worker's copy of the dataset.
        if not is_usual or (options.num_workers and options.worker_init):
            return None
    return row_map
