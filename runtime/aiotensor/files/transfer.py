"""Moves the bytes of a load, with a bounded number of batches under way at any time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor
from typing import Any, TypeVar

import numpy as np

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import wrap_array
from aiotensor.cancellation import finish
from aiotensor.dtypes import Array
from aiotensor.files import decoding
from aiotensor.files.reads import Read, is_dense, part_of
from aiotensor.stores.remote import MOST_REQUESTS
from aiotensor.stores.sources import ByteSource

Result = TypeVar("Result")

_BATCH_BYTES = 16 << 20  # of the file
_REQUEST_BYTES = 8 << 20
_MOST_GAP = 1 << 20  # unwanted bytes that are cheaper to download than a request of their own
_BATCH_TENSORS = 128  # planning them takes a fraction of a millisecond
_LEAST_WINDOW = 4  # batches
_BUFFERED_COST = 4  # what passes through a buffer goes in batches this much smaller, to save memory


class Transfer:
    """Carries out reads whose targets have their memory.

    Args:
        threads: They run what blocks.
        report: Awaited with the bytes done and the bytes in all.
        on_write: For targets that the caller's code can reach: called before each write. A transfer
            that has one also waits for its writes under way before it raises.
    """

    def __init__(
        self,
        engine: Engine,
        reads: list[Read],
        threads: Executor,
        report: Callable[[int, int], Awaitable[None]] | None = None,
        on_write: Callable[[], None] | None = None,
    ) -> None:
        self._engine = engine
        self._reads = reads
        self._threads = threads
        self._report = report
        self._on_write = on_write
        self._total = sum(read.target.size * read.entry.dtype.itemsize for read in reads)
        self._done = 0
        self._batches: dict[asyncio.Task[int], ByteSource] = {}
        self._writes: set[asyncio.Future[Any]] = set()  # all that may yet change a target

    async def run(self) -> None:
        by_file: dict[ByteSource, list[Read]] = {}
        for read in self._reads:
            by_file.setdefault(read.entry.source, []).append(read)
        try:
            await self._advance(0)
            for source, reads in by_file.items():
                await self._read_file(source, sorted(reads, key=lambda read: read.region.offset))
            while self._batches:
                await self._retire_one()
        except BaseException:
            await self._give_up()
            raise

    async def _give_up(self) -> None:
        for batch, source in self._batches.items():
            batch.cancel()
            batch.add_done_callback(_ignore_error)
            source.close()
        if self._on_write is not None and self._writes:
            await finish(asyncio.wait(set(self._writes)))

    async def _read_file(self, source: ByteSource, reads: list[Read]) -> None:
        if source.is_suspended:
            source = await self._on_thread(source.resume)
        if reads[0].entry.blocks is not None:
            await self._step_through(decoding.verify(reads))
        window = MOST_REQUESTS if source.is_remote else max(_LEAST_WINDOW, self._engine.workers)
        in_place = (read for read in reads if not decoding.needs_decoding(read))
        for pieces in _batched(in_place, _REQUEST_BYTES if source.is_remote else _BATCH_BYTES):
            if len(self._batches) >= window:
                await self._retire_one()
            self._batches[asyncio.create_task(self._read_batch(source, pieces))] = source
        for read in filter(decoding.needs_decoding, reads):
            self._begin_writing()
            await self._step_through(decoding.decode(self._engine, read))

    async def _read_batch(self, source: ByteSource, pieces: list[Read]) -> int:
        if source.is_remote:
            source = await self._on_thread(source.fetch, pieces[0].region.offset, pieces[-1].region.end)
        op = OpBuilder(self._engine, b"load")
        buffered: list[tuple[Read, Array]] = []
        for piece in pieces:
            if is_dense(piece.target) and piece.is_direct:
                source.add_read(op, piece.target, piece.region)
            else:  # outside the limit, which the targets themselves may fill
                buffered.append((piece, np.empty(piece.target.shape, piece.buffer_dtype)))
                source.add_read(op, wrap_array(self._engine, buffered[-1][1]), piece.region)
        self._begin_writing()
        await self._write(op.submit(None))
        if buffered:
            await self._write(self._on_thread(decoding.store, self._engine, buffered))
        return sum(piece.region.nbytes for piece in pieces)

    async def _step_through(self, steps: Iterator[int]) -> None:
        while (nbytes := await self._write(self._on_thread(next, steps, None))) is not None:
            await self._advance(nbytes)

    def _begin_writing(self) -> None:
        if self._on_write is not None:
            self._on_write()

    def _on_thread(self, function: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def _write(self, work: asyncio.Future[Result]) -> Result:
        """Wait for work that goes on even if this wait is cancelled."""
        self._writes.add(work)
        work.add_done_callback(_ignore_error)
        await asyncio.wait([work])
        self._writes.remove(work)
        return work.result()

    async def _retire_one(self) -> None:
        # Unlike a plain await, this always gives the loop a turn.
        await asyncio.wait(self._batches, return_when=asyncio.FIRST_COMPLETED)
        batch = next(batch for batch in self._batches if batch.done())
        nbytes = batch.result()
        del self._batches[batch]
        await self._advance(nbytes)

    async def _advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._report is not None:
            await self._report(self._done, self._total)


def _ignore_error(work: asyncio.Future[Any]) -> None:
    """Keeps it out of the log: the first error of a load speaks for the rest."""
    if not work.cancelled():
        work.exception()


def _batched(reads: Iterator[Read], nbytes: int) -> Iterator[list[Read]]:
    """Groups of pieces that follow each other closely, and cover under twice `nbytes` of the file.

    Most cover `nbytes` at least. Workers would share a smaller operation, and both clear the same huge page.
    """
    batch: list[Read] = []
    reached = weight = 0
    for read in reads:
        cost = 1 if read.is_direct else _BUFFERED_COST
        for box in read.region.boxes(max(nbytes // cost, read.entry.dtype.itemsize)):
            piece = read._replace(region=read.region.part(box), target=part_of(read.target, box))
            gap = piece.region.offset - reached
            if batch and (weight >= nbytes or len(batch) == _BATCH_TENSORS or not 0 <= gap <= _MOST_GAP):
                yield batch
                batch, weight = [], 0
            reached = piece.region.end
            weight += (reached - piece.region.offset) * cost + (gap if batch else 0)
            batch.append(piece)
    if batch:
        yield batch
