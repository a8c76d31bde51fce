"""A source that is a plain or async iterable, here called a stream. Every rank reads all of it."""

import threading
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import closing
from typing import Any

from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.queue import PendingBatch
from aiotensor.batches.collate.collator import Collator, FetchResult
from aiotensor.batches.collate.detaching import Detaching
from aiotensor.batches.maker import BatchMaker, run_now
from aiotensor.data.drivers import Supply
from aiotensor.data.randomness import SampleScope
from aiotensor.data.resuming import Chunk, Reading, Resumable
from aiotensor.data.sources.base import Marks, SampleSource, Settings, without_threads
from aiotensor.errors import ClosedError, add_note
from aiotensor.pipeline import Pipeline


class StreamSource(SampleSource):
    has_exact_length = False  # a stream's __len__ is an estimate: only its end ends the epoch

    def __init__(self, settings: Settings, stream: AsyncIterable[Any] | Iterable[Any]) -> None:
        super().__init__(settings, stream)
        if settings.sampling.is_random or settings.sampler is not None:
            raise ValueError(
                f"DataLoader: {type(stream).__name__} is a stream, with no indices for shuffle=, sampler= "
                "or weights="
            )
        if settings.batches.on_error is not None:
            raise ValueError("DataLoader: a stream that fails has ended, so on_error= has no sample to skip")
        self.is_async = isinstance(stream, AsyncIterable)
        self.resumables["dataset"] = Resumable("source", stream, {"dataset": stream})
        self._detaching = Detaching(settings.collate is None)
        self._reading = threading.Lock()  # an abandoned epoch may still be in a read when the next begins

    def _supply(self, maker: BatchMaker, epoch: int, first: int, saved: Marks) -> Supply:
        settings, sampling, queue = self.settings, self.settings.sampling, maker.queue
        order = SampleOrder(0, seed=sampling.seed, epoch=epoch)  # its steps are positions in the stream
        collator = Collator(maker, order, settings.collate, self._detaching)
        size, detach, is_async = sampling.joint_size, self._detaching.detacher().detach_last, self.is_async
        place = self.resumables["dataset"], size, saved.get("dataset", {}), first, settings.own_rank

        async def take(samples: Any, number: int) -> list[Any]:
            """The batches of all ranks together. For a plain stream it never suspends."""
            joint: list[Any] = []
            with SampleScope(order) as scope:
                try:
                    for scope.step in range(number * size, (number + 1) * size):
                        joint.append(await anext(samples) if is_async else next(samples))
                        detach(joint)
                        if queue.closed:
                            raise ClosedError("DataLoader: the epoch has ended")
                except Exception as error:
                    if not isinstance(error, StopAsyncIteration if is_async else StopIteration):
                        add_note(error, f"while loading sample {scope.step}")
                        raise
            return joint

        def collate(chunk: Chunk) -> PendingBatch | None:
            number, joint, mark = chunk
            if mark is None or not (samples := sampling.share(joint)):
                return None
            positions = sampling.share(list(range(number * size, number * size + len(joint))))
            return collator.offer(
                PendingBatch(number), FetchResult(positions, positions, samples), {"dataset": mark}
            )

        def read_and_collate() -> Iterator[PendingBatch | None]:
            with self._reading:
                chunks = Reading(*place).chunks(lambda *where: run_now(take(*where)))
            with closing(chunks):
                while True:
                    with self._reading:
                        chunk = next(chunks, None)
                    if chunk is None:
                        return
                    yield collate(chunk)

        if is_async:
            return self._prefetched(Pipeline(Reading(*place).chunks_async(take)).map(collate))
        if settings.concurrency == 0:
            return without_threads(queue, read_and_collate())
        return self._prefetched(Pipeline(read_and_collate()))
