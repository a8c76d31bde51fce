"""Batches that native threads gather from tensors or columns, at the indices that the sampler gives."""

from collections import deque
from concurrent.futures import Future
from typing import Any, TypeAlias

import numpy as np
from torch.utils.data import SequentialSampler

from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.queue import PendingBatch
from aiotensor.arguments import as_rows
from aiotensor.batches.maker import BatchMaker, BatchSettings
from aiotensor.batches.rows import Samples
from aiotensor.data.sources.columns import Columns
from aiotensor.threads import ThreadPool
from aiotensor.torch.convert import batch_settings
from aiotensor.torch.feeds.base import Delivery, Feed, timed_out
from aiotensor.torch.fetch import BatchFetcher, Recipe, positions_of
from aiotensor.torch.native import RowMap, native_rows
from aiotensor.torch.options import LoaderOptions
from aiotensor.torch.order import RowKeys, Task, Tasks
from aiotensor.torch.placement import Placement
from aiotensor.torch.resume import Seed, WorkerPlace

_IN_TURN = SampleOrder(2**63)
_MOST_AHEAD = 4  # batches in memory. PyTorch holds more only to keep each of its processes busy

# What reading a task gave. None if the dataset's own code must make that batch.
Read: TypeAlias = PendingBatch | Exception | None


class _RowReader:
    """Reads the columns of one row map at any keys, and offers the batches to a maker of its own."""

    def __init__(self, settings: BatchSettings, row_map: RowMap, positions: SampleOrder, depth: int) -> None:
        self.columns = Columns(settings, row_map.columns(settings.engine), as_list=row_map.has_tensors)
        if len(self.columns) != row_map.total:  # native threads would read past their end
            raise ValueError(
                f"DataLoader: the columns had {row_map.total} rows when their dataset was made, and now have "
                f"{len(self.columns)}. Make a new loader"
            )
        self.row_map = row_map
        self.addresses = row_map.addresses()
        self.maker = BatchMaker(settings, depth)
        self._looks_ahead = depth > 0
        self._positions = positions

    def read(self, number: int, task: Task) -> Read:
        rows, selection = task.keys, self.row_map.selection
        if type(rows) is not RowKeys:
            try:
                rows = as_rows("DataLoader", "the sampler", rows, self.row_map.length)
            except (IndexError, TypeError, ValueError):
                return None
            if not len(rows):
                return None
        if selection is not None:
            rows = selection[rows]
        if self.maker.settings.conversions.chains:  # whose random choices depend on the positions
            order = self._positions.of_rows(rows.tolist(), self._positions.positions(task.step, len(rows)))
        else:
            order = _IN_TURN.through(rows.view(np.int64))
        try:
            batch = self.columns.batch(self.maker, number, Samples(order, 0, len(rows)))
            return self.maker.queue.offer(batch) if self._looks_ahead else batch
        except Exception as error:
            return error


class NativeFeed(Feed):
    """With `num_workers=0` nothing is read ahead, as in PyTorch. Otherwise threads stand in for processes."""

    def __init__(
        self, options: LoaderOptions, row_map: RowMap, tasks: Tasks, seed: Seed, place: Placement
    ) -> None:
        self._options = options
        self._tasks = tasks
        self._place = place
        self._positions = positions_of(seed, options.share)
        self._fetcher = BatchFetcher(Recipe.of(options), seed, WorkerPlace())
        engine = None if options.runtime is None else options.runtime._engine
        self._settings = batch_settings(engine, getattr(options.collate, "conversions", None))
        self._depth = min(options.lookahead, _MOST_AHEAD)
        self._drawn: deque[Task] = deque()
        self._reads: deque[Read | Future[Read]] = deque()  # of the first tasks in `_drawn`
        self._open(row_map)
        self._threads = None
        if self._depth and self._reader and self._reader.columns.blocks:
            self._threads = ThreadPool(min(options.num_workers, self._depth), "loader")
        for _ in range(options.lookahead):
            self._draw()
        self._read_ahead(self._depth)

    def _open(self, row_map: RowMap | None) -> None:
        self._reader: _RowReader | None = None
        if row_map is not None:
            self._reader = _RowReader(self._settings, row_map, self._positions, self._depth)
            self._reader.columns.begin_epoch(not isinstance(self._options.samplers[-1], SequentialSampler))
        self._reads.clear()
        self._count = 0  # of the reads, which the queue needs numbered without gaps

    def _draw(self) -> None:
        if (task := self._tasks.next()) is not None:
            self._drawn.append(task)

    def _read_ahead(self, depth: int) -> None:
        reader, reads = self._reader, self._reads
        while len(reads) < min(depth, len(self._drawn)):
            task = self._drawn[len(reads)]
            if reader is not None and self._threads is not None:
                reads.append(self._threads.submit(reader.read, self._count, task))
            else:
                reads.append(None if reader is None else reader.read(self._count, task))
            self._count += 1

    def next(self) -> Delivery | None:
        if not self._drawn:
            self._draw()
            if not self._drawn:
                return None
        if (reader := self._reader) is not None and reader.addresses != reader.row_map.addresses():
            reader.maker.queue.close()
            row_map = native_rows(self._options)
            self._open(row_map if row_map and row_map.length >= reader.row_map.length else None)
        self._read_ahead(1)
        task = self._drawn[0]
        try:
            delivery = Delivery(task.number, self._finish(task, self._reads[0]))
        except Exception as error:
            if isinstance(error, TimeoutError) and self._options.timeout:
                raise timed_out(self._options.timeout, f"batch {task.number}") from None
            delivery = Delivery(task.number, error=error)
        self._drawn.popleft()
        self._reads.popleft()
        if self._depth:
            self._draw()
            self._read_ahead(self._depth)
        return delivery

    def _finish(self, task: Task, read: Read | Future[Read]) -> Any:
        reader, timeout = self._reader, self._options.timeout
        if isinstance(read, Future):
            read = read.result(timeout)
        if isinstance(read, Exception):
            raise read
        if read is not None and reader is not None:
            return self._place.pin(reader.maker.finish(read, timeout))
        return self._place(self._fetcher.fetch(task))

    def interrupt(self) -> None:
        if self._reader is not None:
            self._reader.maker.queue.close()

    def close(self) -> None:
        self.interrupt()
        if self._threads is not None:
            self._threads.shutdown(wait=False, cancel_futures=True)
        self._reads.clear()
