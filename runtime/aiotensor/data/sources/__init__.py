"""The kinds of source, a file for each, and which kind an argument is."""

from collections.abc import AsyncIterable, Iterable, Mapping, Sized
from typing import Any

import numpy as np

from aiotensor.data.columns.base import Column
from aiotensor.data.columns.given import is_path
from aiotensor.data.columns.tables.recognize import as_table
from aiotensor.data.samplers import counted_by, unwrap, with_wrapped, wrapped_by
from aiotensor.data.sources.base import SampleSource, Settings, is_iterable_dataset
from aiotensor.data.sources.columns import ColumnSamples, ColumnSource
from aiotensor.data.sources.dataset import DatasetSource
from aiotensor.data.sources.mix import Mix
from aiotensor.data.sources.mixing import open_mix
from aiotensor.data.sources.stream import StreamSource


def _lists_npy_files(source: object) -> bool:
    if not isinstance(source, list | tuple) or not source:
        return False
    return all(is_path(item) and str(item).lower().endswith(".npy") for item in source)


def is_mapping_of_columns(source: Any) -> bool:
    # Any other mapping may be a dataset that loads each value when it is asked for.
    if type(source) is dict:
        return any(isinstance(value, Column) for value in source.values())
    packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    return isinstance(source, Mapping) and "aiotensor" in packages


def check_meaning(source: Any, sampler: Any, is_columns: bool) -> None:
    """Refuse what could be meant as columns and as samples alike, since the wrong way raises no error."""
    if isinstance(source, tuple) and len(source) > 1:
        lengths = {tuple(getattr(item, "shape", ()))[:1] for item in source}
        if len(lengths) == 1 and lengths != {()}:
            raise ValueError(
                f"DataLoader: the source is a tuple of {len(source)} arrays. If they are columns, pass "
                "{'x': X, 'y': y}; if each is one sample, pass list(source)"
            )
    counted = [(inner, used) for inner in unwrap(sampler) for used in counted_by(inner)]
    counted += [(outer, used) for outer in with_wrapped(source) for used in wrapped_by(outer)]
    for user, used in counted:
        if is_mapping_of_columns(used) or (is_columns and used is source and isinstance(source, Mapping)):
            raise TypeError(
                f"DataLoader: the {type(user).__name__} was made from a {type(used).__name__}, whose len() "
                "counts columns and not samples. Make it from one of the columns, or from "
                "aiotensor.torch.ColumnDataset(source)"
            )


def _check_keys(source: Mapping[Any, Any]) -> None:
    if source and all(key == place for place, key in enumerate(source)):
        values = list(source.values())
        shapes = {getattr(value, "shape", None) for value in values}
        if len(shapes) == 1 and not any(is_path(value) or isinstance(value, Column) for value in values):
            raise ValueError(
                f"DataLoader: the source is a mapping with the keys 0 to {len(values) - 1}. If its values "
                "are samples, pass list(source.values()); if they are columns, name them: {'x': X, 'y': y}"
            )


def open_source(source: Any, settings: Settings) -> SampleSource:
    if isinstance(source, Mix):
        return open_mix(source, settings)
    check_meaning(source, settings.sampler, isinstance(source, Mapping))
    if isinstance(source, Mapping):
        _check_keys(source)
    if is_path(source) or isinstance(source, np.ndarray | Column):
        source = {None: source}
    elif (table := as_table(source)) is not None:
        source = table
    if isinstance(source, Mapping):
        if settings.collate is None:
            return ColumnSource(settings, source)
        # A bad file is not a bad sample, so `on_error` does not excuse it.
        return DatasetSource(settings, ColumnSamples(settings.batches.engine, source), skips=False)
    if settings.collate is None and _lists_npy_files(source):
        raise TypeError(
            "DataLoader: the source is a list of .npy paths. For the shards of a column, pass "
            "{'name': paths}; for a sample in each file, pass a collate= that reads them"
        )
    has_samples = hasattr(source, "__getitem__") or hasattr(source, "__getitems__")
    indexable = has_samples and (isinstance(source, Sized) or settings.sampler is not None)
    # torch's IterableDataset inherits a __getitem__ that only raises.
    if indexable and not is_iterable_dataset(source):
        return DatasetSource(settings, source, skips=settings.batches.on_error is not None)
    if isinstance(source, AsyncIterable | Iterable):
        return StreamSource(settings, source)
    raise TypeError(
        "DataLoader: the source must be a dict of columns, a dataset with __len__ and __getitem__, or an "
        f"iterable, got {type(source).__name__}"
    )
