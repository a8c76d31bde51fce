"""aiotensor's columns as one of PyTorch's datasets."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import (
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from aiotensor.data.columns.base import Column
from aiotensor.data.columns.given import is_path
from aiotensor.data.samplers import counted_by, unwrap
from aiotensor.data.sources import check_meaning, is_mapping_of_columns
from aiotensor.data.sources.columns import ColumnSamples
from aiotensor.data.sources.mix import Mix, misplaced
from aiotensor.interop import torch_internals
from aiotensor.private_runtimes import private_engine
from aiotensor.trees import is_array


@dataclass(frozen=True)
class Constant:
    """A field that all samples share, as `use_cache`. `default_collate` gives its value, and not a tensor."""

    value: Any

    def __bool__(self) -> bool:
        return bool(self.value)


torch_internals.collate_functions[Constant] = lambda samples, **options: samples[0].value


class ColumnDataset(Dataset[Any]):
    """Columns as a map-style dataset, whose length is the number of rows and whose samples are dicts.

    `DataLoader` wraps columns in this by itself. Do it yourself for anything else that needs the length,
    such as `random_split` or a `DistributedSampler`: `len()` of an `ImageFolder` counts its columns.

    Args:
        source: An `ImageFolder`, `TarShards` or `Table`, or a mapping of names to columns (arrays, .npy
            paths, `Files`, `Tokens`). Or one column, whose rows are then the samples.

    Example:
        dataset = ColumnDataset(at.ImageFolder("train"))
        train, validation = torch.utils.data.random_split(dataset, [0.9, 0.1])
        loader = DataLoader(train, 256, shuffle=True, convert={"image": at.Image(224)})
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self._readers: dict[int, ColumnSamples] = {}  # by process: a runtime does not survive a fork
        self._length = len(self._samples())

    @property
    def _columns(self) -> Mapping[Hashable, Any]:
        return self.source if isinstance(self.source, Mapping) else {None: self.source}

    def _samples(self) -> ColumnSamples:
        if (samples := self._readers.get(os.getpid())) is None:
            samples = self._readers[os.getpid()] = ColumnSamples(private_engine("cpu"), self._columns)
            samples.constants = {name: Constant(value) for name, value in samples.constants.items()}
            samples.begin_epoch(True)
        return samples

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._samples().__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return self._samples().__getitems__(indices)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}


def _names_arrays(source: Any) -> bool:
    def is_column(value: Any) -> bool:
        return is_array(value) or is_path(value) or isinstance(value, list)

    if type(source) is not dict or not source:
        return False
    return all(isinstance(name, str) and is_column(value) for name, value in source.items())


def _gives_rows(sampler: Any, given: Any) -> bool:
    """Whether it is known to give numbers of rows. Any other sampler could ask a dict for its own keys."""
    if type(sampler) in (SequentialSampler, RandomSampler, WeightedRandomSampler, DistributedSampler):
        return True
    # Lightning makes its sampler from `loader.dataset`, and a new loader from the original argument.
    return any(isinstance(used, ColumnDataset) and used.source is given for used in counted_by(sampler))


def as_dataset(given: Any, sampler: Any) -> Any:
    """`given`, wrapped if it is columns."""
    if any(kind.__name__ in ("IterDataPipe", "MapDataPipe") for kind in type(given).__mro__):
        raise TypeError(
            "DataLoader: DataPipes are not supported, since only PyTorch's own loader shards and seeds them. "
            "Use that, or write an IterableDataset that takes its share by get_worker_info()"
        )
    if isinstance(given, Mix):
        raise misplaced()
    samplers = unwrap(sampler)
    is_columns = isinstance(given, Column) or is_mapping_of_columns(given)
    is_columns |= _names_arrays(given) and (not samplers or _gives_rows(samplers[-1], given))
    check_meaning(given, sampler, is_columns)
    return ColumnDataset(given) if is_columns else given
