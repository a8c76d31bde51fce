"""A source of named columns of equal length. A bare array or path is one column, named None."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, wrap_array
from aiotensor._native.loader.gather import Gather
from aiotensor._native.loader.prefetch_queue import PendingBatch, PrefetchQueue, uniform_batches
from aiotensor._native.loader.sample_order import SampleOrder
from aiotensor.arguments import as_rows
from aiotensor.data.columns.base import Column, ColumnPart, ColumnReader, Samples
from aiotensor.data.columns.given import as_array_column, keeping_uneven_rows
from aiotensor.data.convert import Conversions, check_companions, check_fields
from aiotensor.data.drivers.base import Feed
from aiotensor.data.sampling import IndexRange, Keys
from aiotensor.data.settings import Settings
from aiotensor.data.sources.base import IndexedSource, without_threads
from aiotensor.data.tables.pad import Pad
from aiotensor.data.tables.recognize import as_table_column

# Threads for the columns that run Python, by default. Each holds its batches' values outside the pool.
_MOST_THREADS = 4


class _Columns:
    def __init__(self, settings: Settings, source: Mapping[Any, Any], conversions: Conversions) -> None:
        if not source:
            raise ValueError("DataLoader: the source has no columns")
        columns = {
            field: self._as_column(settings, field, given, conversions.get(field))
            for field, given in source.items()
        }
        lengths = {field: len(column) for field, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"DataLoader: the columns differ in length: {lengths}")
        check_fields(conversions, list(columns))
        self._length = next(iter(lengths.values()))
        self._has_begun = False
        self.guards = [guard for column in columns.values() for guard in column._guards()]
        self.readers: dict[Hashable, ColumnReader] = {
            field: column._reader(field, conversions.get(field), settings.sampling.is_random)
            for field, column in columns.items()
        }

    @staticmethod
    def _as_column(settings: Settings, field: Hashable, given: Any, conversion: Any) -> Column:
        if isinstance(conversion, Pad):
            given = keeping_uneven_rows(given)
        column = given if isinstance(given, Column) else as_table_column(field, given)
        return as_array_column(settings.engine, field, given) if column is None else column

    def __len__(self) -> int:
        return self._length

    def begin_epoch(self) -> None:
        for reader in self.readers.values():
            reader.begin_epoch(not self._has_begun)
        self._has_begun = True

    def read(self, samples: Samples, careful: bool) -> dict[Hashable, ColumnPart]:
        return {field: reader.read(samples, careful) for field, reader in self.readers.items()}

    def picked(self, order: SampleOrder, step: int, keys: list[Any]) -> Samples:
        """The samples at a sampler's indices, which stand at `step` and after in the epoch."""
        rows = as_rows("DataLoader", "the sampler", keys, self._length).tolist()
        return Samples(order.of_rows(rows, order.positions(step, len(rows))), 0, len(rows))


def _errors_of(parts: dict[Hashable, ColumnPart]) -> dict[int, Exception]:
    """One error for each sample that has any, in the batch's order."""
    errors = {place: error for part in reversed(parts.values()) for place, error in part.errors.items()}
    return dict(sorted(errors.items()))


def _assembler(
    fields: dict[Hashable, list[Any] | None], output: Callable[[View], Any]
) -> Callable[[list[View]], Any]:
    """What makes a batch of its views. `fields` has the values of the lists, and None for each tensor."""
    names = [name for name, values in fields.items() if values is None]
    if None in fields:
        return (lambda views: output(views[0])) if names else lambda views: fields[None]
    if len(names) == len(fields):
        return lambda views: dict(zip(names, map(output, views), strict=True))

    def assemble(views: list[View]) -> Any:
        batch = fields.copy()
        for name in names:
            batch[name] = output(views.pop(0))
        return batch

    return assemble


class ColumnSource(IndexedSource):
    def __init__(self, settings: Settings, source: Mapping[Any, Any]) -> None:
        self._columns = _Columns(settings, source, settings.conversions)
        self._output = settings.output
        super().__init__(settings, self._columns)

    def feed(self, queue: PrefetchQueue, epoch: int, first: int) -> Feed:
        settings, order, readers = self.settings, self._order(epoch), self._columns.readers
        self._columns.begin_epoch()
        queue.guards = self._columns.guards

        def read(batch: tuple[int, Keys]) -> PendingBatch:
            number, keys = batch
            step = number * settings.sampling.batch_size
            if isinstance(keys, IndexRange):
                return self._read(number, Samples(order, step, len(keys)), False)
            return self._read(number, self._columns.picked(order, step, keys), False)

        batches = self._batch_keys(order, first)
        if settings.sampler is None and not any(reader.blocks for reader in readers.values()):
            gathers = [gather for reader in readers.values() if (gather := reader.gather_for_epoch(order))]
            if len(gathers) < len(readers):
                return queue.read_ahead(map(read, batches))
            assemble = _assembler(dict.fromkeys(readers), self._output)
            samples = settings.sampling.samples(len(self._columns))
            size = min(settings.sampling.batch_size, max(samples, 1))
            return queue.read_ahead(uniform_batches(gathers, assemble, first, size, samples))
        if settings.concurrency == 0:
            return without_threads(queue, map(read, batches))
        threads = settings.concurrency or min(settings.engine.workers, _MOST_THREADS)
        return self._prefetched(
            self._pipeline_of(batches).map(lambda batch: queue.offer(read(batch)), threads)
        )

    def _read(self, number: int, samples: Samples, careful: bool) -> PendingBatch:
        batch = PendingBatch(number)
        skipped: list[Exception] = []
        while samples.count and (errors := _errors_of(parts := self._columns.read(samples, careful))):
            if not self.settings.skips:
                raise next(iter(errors.values()))
            skipped += errors.values()
            samples = samples.without(errors)
        batch.skipped = skipped
        if not samples.count:
            return batch

        fields: dict[Hashable, list[Any] | None] = {}
        gathers, steps = [], []
        for field, part in parts.items():
            check_companions(field, part, None if field is None else parts.keys() | fields.keys())
            for name, content in ((field, part.content), *part.companions.items()):
                fields[name] = None if isinstance(content, Gather) else content
                if isinstance(content, Gather):
                    gathers.append(content)
                    steps.append(part.step)
        batch.checks = [part.is_complete for part in parts.values() if part.is_complete is not None]
        batch.redo = partial(self._read, number, samples, True)
        return batch.fill(gathers, steps, samples.count, _assembler(fields, self._output))


class ColumnSamples:
    """Columns as a dataset, for a `collate` of the user's. Conversions apply to what that returns."""

    def __init__(self, settings: Settings, source: Mapping[Any, Any]) -> None:
        self._engine = settings.engine
        self._columns = _Columns(settings, source, {})
        self.begin_epoch = self._columns.begin_epoch

    def __len__(self) -> int:
        return len(self._columns)

    def __getitems__(self, keys: list[Any]) -> list[Any]:
        for guard in self._columns.guards:
            guard("DataLoader")
        parts = self._columns.read(self._columns.picked(SampleOrder(0), 0, keys), True)
        if errors := _errors_of(parts):
            raise next(iter(errors.values()))
        fields: dict[Hashable, Any] = {}
        op = OpBuilder(self._engine, b"DataLoader")
        for field, part in parts.items():
            fields[field] = gather = part.content
            if isinstance(gather, Gather):
                # Into an ordinary array: samples that are fetched ahead must not wait for the pool.
                fields[field] = np.empty((len(keys), *gather.sample_shape), gather.dtype)
                gather.add_to(op, wrap_array(self._engine, fields[field]), part.step)
        op.submit(None).wait()
        if None in fields:
            return list(fields[None])
        return [dict(zip(fields, sample, strict=True)) for sample in zip(*fields.values(), strict=True)]
