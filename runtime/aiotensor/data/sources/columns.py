"""A source of named columns of equal length. A bare array or path is one column, named None."""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import wrap_array
from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.queue import PendingBatch, uniform_batches
from aiotensor.arguments import as_rows
from aiotensor.batches.conversions.base import Conversions
from aiotensor.batches.maker import BatchMaker, BatchSettings, Draft, check_companions
from aiotensor.batches.rows import Field, Samples
from aiotensor.data.columns.base import Column
from aiotensor.data.columns.files import check_pairing
from aiotensor.data.columns.given import as_array_column, is_path
from aiotensor.data.columns.tables.recognize import as_table_column
from aiotensor.data.drivers import Supply
from aiotensor.data.order import IndexRange, Keys
from aiotensor.data.sources.base import IndexedSource, Marks, Picks, Settings, without_threads
from aiotensor.stores.rows import has_epoch_ended

# Threads for the columns that run Python, by default. Each holds its batches' values outside the pool.
_MOST_THREADS = 4
# Behind URLs they mostly wait, so there are enough of them for this many rows to be on their way.
_REMOTE_ROWS = 256
_MOST_REMOTE_THREADS = 32


def as_column(engine: Engine, name: Hashable, given: Any) -> Column:
    column = given if isinstance(given, Column) else as_table_column(name, given)
    return as_array_column(engine, name, given) if column is None else column


def common_length(subject: str, columns: Mapping[Hashable, Column]) -> int:
    """The rows of one source's columns, which must be as many in each, and in step."""
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"{subject} differ in length: {lengths}")
    check_pairing(columns)
    return next(iter(lengths.values()))


class Columns:
    """One loader's columns, with their conversions. With `as_list`, a batch is a list of its fields."""

    def __init__(self, settings: BatchSettings, source: Mapping[Any, Any], as_list: bool = False) -> None:
        if not source:
            raise ValueError("DataLoader: the source has no columns")
        given = dict(source)
        columns = {name: as_column(settings.engine, name, column) for name, column in given.items()}
        self._length = common_length("DataLoader: the columns", columns)
        settings.conversions.check(
            {n: c if isinstance(c, Column) or is_path(c) else id(c) for n, c in given.items()}
        )
        self._fields = [Field(name, "DataLoader", settings.engine) for name in columns]
        self._rows = [settings.bind(field, columns[field.name]._rows(field)) for field in self._fields]
        self._has_names = not as_list and None not in columns
        self._as_list = as_list
        self.name_row = next(iter(columns.values()))._name_row
        constants = {k: v for c in columns.values() for k, v in c._constants.items() if k not in columns}
        self.constants = constants if self._has_names else {}
        self.blocks = any(rows.blocks for rows in self._rows)
        self.is_remote = any(column._is_remote for column in columns.values())
        self.is_uniform = all(rows.is_uniform for rows in self._rows)
        names, build, output = list(columns), self._builder(dict.fromkeys(columns)), settings.output
        self._assemble: Callable[[list[Any]], Any] = lambda views: build(list(map(output, views)))
        if self._has_names and not constants:  # narrow batches spend much of their time here
            self._assemble = lambda views: dict(zip(names, map(output, views)))  # noqa: B905

    def __len__(self) -> int:
        return self._length

    def begin_epoch(self, is_shuffled: bool) -> None:
        for rows in self._rows:
            rows.begin_epoch(is_shuffled)

    def _builder(self, fields: dict[Hashable, list[Any] | None]) -> Callable[[list[Any]], Any]:
        """What makes a batch of its tensors. `fields` has each list's values, and None for each tensor."""
        if self._has_names and not any(fields.values()):
            return lambda tensors: dict(zip(fields, tensors, strict=True)) | self.constants
        if self._has_names:
            return lambda tensors: (
                dict(zip(fields, _merged(fields, iter(tensors)), strict=True)) | self.constants
            )
        return list if self._as_list else lambda tensors: _merged(fields, iter(tensors))[0]

    def draft(self, samples: Samples) -> Draft:
        draft, fields = Draft(), dict[Hashable, list[Any] | None]()
        for field, rows in zip(self._fields, self._rows, strict=True):
            draft.parts.append(part := rows.read(samples))
            draft.counts.append(samples.count)
            fields[field.name] = part.content if isinstance(part.content, list) else None
            if part.companions:
                names = {*fields, *(other.name for other in self._fields)} if self._has_names else None
                check_companions(field, part, names)
                fields |= dict.fromkeys(part.companions)
        draft.build = self._builder(fields)
        return draft

    def batch(
        self, maker: BatchMaker, number: int, samples: Samples, spares: Iterator[Samples] | None = None
    ) -> PendingBatch:
        if self.is_uniform:
            gathers = [rows.gather(samples.order) for rows in self._rows]
            return PendingBatch(number).fill(gathers, samples.step, samples.count, self._assemble)
        others = None if spares is None else (_RowRequest(self, spare) for spare in spares)
        token = has_epoch_ended.set(lambda: maker.queue.closed)
        try:
            return maker.prepare(PendingBatch(number), _RowRequest(self, samples), (), others)
        finally:
            has_epoch_ended.reset(token)

    def uniform_batches(
        self, order: SampleOrder, first: int, size: int, samples: int
    ) -> Iterator[PendingBatch]:
        """Those of an epoch of `samples`, from number `first` on. Only if `is_uniform`."""
        gathers = [rows.gather(order) for rows in self._rows]
        return uniform_batches(gathers, self._assemble, first, min(size, max(samples, 1)), samples)

    def marked_batches(
        self, order: SampleOrder, first: int, size: int, marks: list[Marks]
    ) -> Iterator[PendingBatch]:
        """One for each of `marks`, from step 0 of `order`, numbered from `first` on. Only if `is_uniform`."""
        gathers = [rows.gather(order) for rows in self._rows]
        for index, mark in enumerate(marks):
            batch = PendingBatch(first + index).fill(gathers, index * size, size, self._assemble)
            batch.mark = mark
            yield batch

    def picked(self, order: SampleOrder, step: int, keys: Keys) -> Samples:
        """The samples at these indices, which stand at `step` and after in the epoch."""
        if isinstance(keys, IndexRange):
            return Samples(keys.order, keys.steps.start, len(keys))
        rows = as_rows("DataLoader", "the sampler", keys, self._length).tolist()
        return Samples(order.of_rows(rows, order.positions(step, len(rows))), 0, len(rows))


def _merged(fields: Mapping[Hashable, list[Any] | None], tensors: Iterator[Any]) -> list[Any]:
    return [next(tensors) if values is None else values for values in fields.values()]


@dataclass(slots=True)
class _RowRequest:
    columns: Columns
    samples: Samples

    def __len__(self) -> int:
        return self.samples.count

    def draft(self) -> Draft:
        return self.columns.draft(self.samples)

    def without(self, places: Container[int]) -> "_RowRequest":
        return _RowRequest(self.columns, self.samples.without(places))

    def name(self, place: int) -> str:
        return self.columns.name_row(self.samples.rows()[place])


class ColumnSource(IndexedSource):
    def __init__(self, settings: Settings, source: Mapping[Any, Any]) -> None:
        self._columns = Columns(settings.batches, source)
        super().__init__(settings, self._columns)

    def _uniform_batches(
        self, order: SampleOrder, epoch: int, first: int, saved: Marks
    ) -> Iterator[PendingBatch]:
        sampling, columns = self.settings.sampling, self._columns
        return columns.uniform_batches(order, first, sampling.batch_size, sampling.samples(len(columns)))

    def _supply(self, maker: BatchMaker, epoch: int, first: int, saved: Marks) -> Supply:
        settings, sampling, columns = self.settings, self.settings.sampling, self._columns
        order, queue = self._order(epoch), maker.queue
        columns.begin_epoch(sampling.is_random or settings.sampler is not None)
        if settings.sampler is None and columns.is_uniform:
            return queue.read_ahead(self._uniform_batches(order, epoch, first, saved))

        def read(picks: Picks) -> PendingBatch:
            step = picks.number * sampling.batch_size
            spares = None if picks.spares is None else map(partial(columns.picked, order, step), picks.spares)
            batch = columns.batch(maker, picks.number, columns.picked(order, step, picks.keys), spares)
            batch.mark = picks.marks
            return batch

        picks = self._picks(order, epoch, first, saved)
        if settings.sampler is None and not columns.blocks:
            return queue.read_ahead(map(read, picks))
        if settings.concurrency == 0:
            return without_threads(queue, map(read, picks))
        threads = min(settings.batches.engine.workers, _MOST_THREADS)
        if columns.is_remote:
            threads = min(max(_REMOTE_ROWS // sampling.batch_size, _MOST_THREADS), _MOST_REMOTE_THREADS)
        threads = settings.concurrency or threads
        return self._prefetched(self._pipeline_of(picks).map(lambda batch: queue.offer(read(batch)), threads))


class ColumnSamples:
    """Columns as a dataset, for a `collate` of the user's. Conversions apply to what that returns."""

    def __init__(self, engine: Engine, source: Mapping[Any, Any]) -> None:
        self._engine = engine
        self._columns = Columns(BatchSettings(engine, Conversions("DataLoader", None)), source)
        self.begin_epoch = self._columns.begin_epoch
        self.constants = self._columns.constants  # what every sample has besides its row

    def __len__(self) -> int:
        return len(self._columns)

    def __getitems__(self, keys: list[Any]) -> list[Any]:
        draft = self._columns.draft(self._columns.picked(SampleOrder(0), 0, keys))
        if errors := draft.prepare():
            raise errors[min(errors)]
        op, arrays = OpBuilder(self._engine, b"DataLoader"), []
        for part in draft.parts:
            if (writer := part.content) is not None and not isinstance(writer, list):
                # Into an ordinary array: samples that are fetched ahead must not wait for the pool.
                arrays.append(np.empty((len(keys), *writer.sample_shape), writer.dtype))
                writer.add_to(op, wrap_array(self._engine, arrays[-1]), part.step)
        op.submit(None).wait()
        if not isinstance(batch := draft.build(arrays), dict):
            return list(batch)
        batch |= {name: [value] * len(keys) for name, value in self.constants.items()}
        return [dict(zip(batch, sample, strict=True)) for sample in zip(*batch.values(), strict=True)]
