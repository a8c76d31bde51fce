"""The kinds of source. Each feeds a window with drafts, itself or through a pipeline."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiotensor._native.engine import Engine
from aiotensor.data.collate import SampleDraft
from aiotensor.data.columns import ColumnDraft, Columns, is_path
from aiotensor.data.convert import Conversions
from aiotensor.data.fetch import Assembly, Fetcher, Part, is_async_dataset
from aiotensor.data.order import Order
from aiotensor.data.pipeline import Pipeline
from aiotensor.data.window import Window

_ASYNC_CONCURRENCY = 16

# A pipeline's items are the numbers of the drafts that it has put in the window, in order, or None.
# A plain iterator's are the same, and it never waits.
Feed = Pipeline[int | None] | Iterator[int]


@dataclass(frozen=True)
class Settings:
    engine: Engine
    order: Order
    prefetch: int
    conversions: Conversions
    sampler: Iterable[Any] | None
    collate: Callable[[list[Any]], Any] | None
    concurrency: int | None
    skips: bool


class Source(ABC):
    is_async = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def length(self) -> int | None:
        """The samples of an epoch, over all ranks, if that is known."""

    @abstractmethod
    def feed(self, window: Window, epoch: int, first: int) -> Feed:
        """The batches of `epoch` from number `first` on."""

    def _ahead(self, pipeline: Pipeline[int | None], parts: int = 1) -> Pipeline[int | None]:
        return pipeline.prefetch(self.settings.prefetch * parts) if self.settings.prefetch else pipeline


class IndexedSource(Source):
    def __init__(self, settings: Settings, data: Sized) -> None:
        super().__init__(settings)
        self._data = data

    @property
    def length(self) -> int | None:
        indices = self._data if self.settings.sampler is None else self.settings.sampler
        return len(indices) if isinstance(indices, Sized) else None

    def _batches(self, epoch: int, first: int) -> Iterator[tuple[int, list[Any]]]:
        """The number and the indices of each batch."""
        order, sampler = self.settings.order, self.settings.sampler
        if sampler is None:
            length = len(self._data)
            itinerary, samples = order.itinerary(length, epoch), order.samples(length)
            for number in range(first, order.batches(length)):
                start = number * order.batch_size
                yield number, itinerary.rows(start, min(order.batch_size, samples - start))
            return
        indices = itertools.islice(sampler, first * order.step_size, None)
        for number in itertools.count(first):
            if not (keys := order.share(list(itertools.islice(indices, order.step_size)))):
                return
            yield number, keys


class ColumnSource(IndexedSource):
    def __init__(self, settings: Settings, columns: Columns) -> None:
        super().__init__(settings, columns)
        self._columns = columns

    def feed(self, window: Window, epoch: int, first: int) -> Feed:
        if self.settings.sampler is None and self._columns.is_native:
            return self._feed_natively(window, epoch, first)

        def draft(batch: tuple[int, list[Any]]) -> int | None:
            window.add(self._columns.draft(*batch))
            return batch[0]

        return self._ahead(Pipeline(self._batches(epoch, first)).map(draft))

    def _feed_natively(self, window: Window, epoch: int, first: int) -> Iterator[int]:
        order, columns, ahead = self.settings.order, self._columns, self.settings.prefetch
        gathers = columns.gathers(order.itinerary(columns.length, epoch))
        size, samples, last = order.batch_size, order.samples(columns.length), order.batches(columns.length)
        for number in range(first, last + ahead):
            if number < last:
                start = number * size
                window.put(ColumnDraft(number, columns, gathers, start, min(size, samples - start)))
            if number - ahead >= first:
                yield number - ahead


class DatasetSource(IndexedSource):
    def __init__(self, settings: Settings, dataset: Any) -> None:
        super().__init__(settings, dataset)
        self.is_async = is_async_dataset(dataset)
        self._concurrency = settings.concurrency or (_ASYNC_CONCURRENCY if self.is_async else 1)
        batched = getattr(dataset, "__getitems__", None) is not None
        self._parts = 1 if batched else min(self._concurrency, settings.order.batch_size)

    def _parts_of(self, epoch: int, first: int) -> Iterator[Part]:
        for number, keys in self._batches(epoch, first):
            assembly = Assembly(number, keys, self._parts)
            yield from ((assembly, part) for part in range(self._parts))

    def feed(self, window: Window, epoch: int, first: int) -> Feed:
        settings = self.settings
        fetcher = Fetcher(self._data, settings.skips, lambda: window.closed)

        def collate(part: Part) -> int | None:
            # Whichever part ends last makes the draft; the one that is last in order announces it.
            assembly = part[0]
            if assembly.complete() and not window.closed:
                errors = assembly.errors
                kept = [position for position in range(len(assembly.keys)) if position not in errors]
                skipped = {id(errors[position]): errors[position] for position in sorted(errors)}
                draft = SampleDraft(assembly.number, settings.engine, list(skipped.values()))
                if kept:
                    samples, keys = (
                        [values[i] for i in kept] for values in (assembly.samples, assembly.keys)
                    )
                    draft.fill(samples, keys, settings.conversions, settings.collate)
                window.add(draft)
            return assembly.number if part[1] == assembly.parts - 1 else None

        def fetch_and_collate(part: Part) -> int | None:
            return collate(fetcher.fetch(part))

        parts = Pipeline(self._parts_of(epoch, first))
        if self.is_async:
            return self._ahead(parts.map(fetcher.fetch_async, self._concurrency).map(collate), self._parts)
        # One stage, so that its threads carry on while the consumer computes and the loop stands still.
        return self._ahead(parts.map(fetch_and_collate, self._concurrency), self._parts)


class StreamSource(Source):
    def __init__(self, settings: Settings, stream: AsyncIterable[Any] | Iterable[Any]) -> None:
        super().__init__(settings)
        if settings.order.shuffle or settings.sampler is not None:
            raise ValueError(
                f"DataLoader: {type(stream).__name__} is a stream, with no indices for shuffle= or sampler="
            )
        if settings.skips:
            raise ValueError("DataLoader: a stream that fails has ended, so on_error= has no sample to skip")
        self.is_async = isinstance(stream, AsyncIterable)
        self._stream = stream
        self._spent = False

    @property
    def length(self) -> int | None:
        return len(self._stream) if isinstance(self._stream, Sized) else None

    def feed(self, window: Window, epoch: int, first: int) -> Feed:
        if self._spent:
            raise RuntimeError(
                f"DataLoader: the source ({type(self._stream).__name__}) is spent, since an iterator gives "
                "one epoch only. Pass an object whose __aiter__ or __iter__ starts afresh"
            )
        self._spent = isinstance(self._stream, AsyncIterator | Iterator)
        settings, numbers = self.settings, itertools.count()
        order = settings.order

        def collate(step: list[Any]) -> int | None:
            number, samples = next(numbers), order.share(step)
            if number < first or not samples:  # a stream can only be read through to where it was
                return None
            keys = order.share(list(range(number * order.step_size, number * order.step_size + len(step))))
            draft = SampleDraft(number, settings.engine)
            draft.fill(samples, keys, settings.conversions, settings.collate)
            window.add(draft)
            return number

        return self._ahead(Pipeline(self._stream).batch(order.step_size).map(collate))


def open_source(source: Any, settings: Settings) -> Source:
    if is_path(source) or isinstance(source, np.ndarray):
        source = {None: source}
    if isinstance(source, Mapping):
        # With a collate of the user's, conversions apply to what it returns.
        conversions = settings.conversions if settings.collate is None else {}
        columns = Columns(settings.engine, source, conversions, settings.order.shuffle)
        return (
            ColumnSource(settings, columns) if settings.collate is None else DatasetSource(settings, columns)
        )
    # torch's IterableDataset inherits a __getitem__ that only raises.
    is_iterable_dataset = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)
    indexable = hasattr(source, "__getitem__") and (isinstance(source, Sized) or settings.sampler is not None)
    if indexable and not is_iterable_dataset:
        return DatasetSource(settings, source)
    if isinstance(source, AsyncIterable | Iterable):
        return StreamSource(settings, source)
    raise TypeError(
        "DataLoader: the source must be a dict of columns, a dataset with __len__ and __getitem__, or an "
        f"iterable, got {type(source).__name__}"
    )
