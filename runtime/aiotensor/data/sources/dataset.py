"""A source with `__len__` and a plain or async `__getitem__` or `__getitems__`."""

import asyncio
import threading
from collections.abc import Iterator
from typing import Any

from aiotensor._native.loader.queue import PendingBatch
from aiotensor.batches.collate.collator import Collator, FetchResult
from aiotensor.batches.collate.detaching import Detaching
from aiotensor.batches.maker import BatchMaker, run_now
from aiotensor.data.drivers import Supply
from aiotensor.data.resuming import has_own_state, own_state, restore_own_state
from aiotensor.data.sources.base import IndexedSource, Marks, Picks, Settings, without_threads
from aiotensor.data.sources.columns import ColumnSamples
from aiotensor.data.sources.fetch import SampleFetcher

# Calls to an async dataset that are under way at once, by default.
_ASYNC_SAMPLES = 16
_ASYNC_BATCHES = 4


class _Pieces:
    """One batch, cut into pieces so that several of its samples can be fetched at once."""

    def __init__(self, picks: Picks, first_step: int, count: int) -> None:
        self.picks = picks
        self.count = min(count, len(picks.keys))
        self.steps = range(first_step, first_step + len(picks.keys))
        self.marks = picks.marks
        self.batch = PendingBatch(picks.number)
        self._fetched: dict[int, FetchResult] = {}
        self._lock = threading.Lock()

    def samples(self, piece: int) -> tuple[list[Any], range]:
        """The keys of a piece, and their steps in the epoch."""
        size = len(self.steps)
        cut = slice(size * piece // self.count, size * (piece + 1) // self.count)
        return self.picks.keys[cut], self.steps[cut]

    def add(self, piece: int, fetched: FetchResult) -> FetchResult | None:
        """The whole batch, if this was the last piece to come."""
        if self.count == 1:
            return fetched
        with self._lock:
            self._fetched[piece] = fetched
            if len(self._fetched) < self.count:
                return None
        return FetchResult.joined([self._fetched.pop(piece) for piece in range(self.count)])


class DatasetSource(IndexedSource):
    def __init__(self, settings: Settings, dataset: Any, skips: bool) -> None:
        super().__init__(settings, dataset)
        self._detaching = Detaching(settings.collate is None)
        self._fetcher = fetcher = SampleFetcher(dataset, skips, self._detaching)
        self.is_async = fetcher.is_async
        self._has_state = has_own_state(dataset)
        usual = _ASYNC_BATCHES if fetcher.is_batched else _ASYNC_SAMPLES
        self._concurrency = settings.concurrency or (usual if self.is_async else 1)
        self._piece_count = 1 if fetcher.is_batched else min(self._concurrency, settings.sampling.batch_size)
        # A stack serves only as a whole batch. Pieces, a `collate` and conversions would take it apart again.
        is_plain = settings.collate is None and not settings.batches.conversions.chains
        fetcher.stacks = is_plain and not fetcher.is_batched and self._piece_count == 1
        # Shared by the epochs, since an abandoned one may still be in a call when the next begins.
        self._calls = threading.Semaphore(self._concurrency)

    def check_resumable(self) -> None:
        if self._has_state and self._concurrency > 1:
            raise RuntimeError(
                f"state_dict: the {type(self.data).__name__} has a state of its own, and with "
                f"{self._concurrency} calls at once none belongs to one batch. Pass concurrency=1"
            )

    def marks(self) -> Marks:
        return super().marks() | ({"dataset": own_state(self.data)} if self._has_state else {})

    def _supply(self, maker: BatchMaker, epoch: int, first: int, saved: Marks) -> Supply:
        settings, fetcher, order, queue = self.settings, self._fetcher, self._order(epoch), maker.queue
        collator = Collator(maker, order, settings.collate, self._detaching)
        loops: list[asyncio.AbstractEventLoop] = []  # the one that an async dataset is called on
        restore_own_state(self.data, saved.get("dataset", {}))
        if isinstance(self.data, ColumnSamples):
            self.data.begin_epoch(settings.sampling.is_random or settings.sampler is not None)

        def cut() -> Iterator[tuple[_Pieces, int]]:
            for picks in self._picks(order, epoch, first, saved):
                pieces = _Pieces(picks, picks.number * settings.sampling.batch_size, self._piece_count)
                yield from ((pieces, piece) for piece in range(pieces.count))

        async def fetch(work: tuple[_Pieces, int]) -> tuple[_Pieces, int, FetchResult]:
            pieces, piece = work
            if self.is_async:
                loops[:] = [asyncio.get_running_loop()]
            fetched = await fetcher.fetch(order, *pieces.samples(piece), queue.is_closed)
            if self._has_state and self._concurrency == 1:
                pieces.marks = (pieces.marks or {}) | {"dataset": own_state(self.data)}
            return pieces, piece, fetched

        def fetch_spare(steps: range, keys: list[Any]) -> FetchResult:
            fetching = fetcher.fetch(order, keys, steps, queue.is_closed)
            if self.is_async:
                return asyncio.run_coroutine_threadsafe(fetching, loops[0]).result()
            with self._calls:
                return run_now(fetching)

        def collate(work: tuple[_Pieces, int, FetchResult]) -> PendingBatch | None:
            # Whichever piece ends last fills the batch. Results leave in order, so the last piece yields it.
            pieces, piece, fetched = work
            if (whole := pieces.add(piece, fetched)) is not None:
                spares = pieces.picks.spares
                others = None if spares is None else (fetch_spare(pieces.steps, keys) for keys in spares)
                collator.offer(pieces.batch, whole, pieces.marks, others)
            return pieces.batch if piece == pieces.count - 1 else None

        def fetch_and_collate(work: tuple[_Pieces, int]) -> PendingBatch | None:
            with self._calls:
                fetched = run_now(fetch(work))
            return collate(fetched)

        if settings.concurrency == 0:
            return without_threads(queue, (fetch_and_collate(work) for work in cut()))
        work = self._pipeline_of(cut(), self._piece_count)
        if self.is_async:
            return self._prefetched(work.map(fetch, self._concurrency).map(collate), self._piece_count)
        # One stage, so that its threads carry on while the consumer computes and the loop stands still.
        return self._prefetched(work.map(fetch_and_collate, self._concurrency), self._piece_count)
