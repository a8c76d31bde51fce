"""A source that is a plain or async iterable, here called a stream. Every rank reads all of it."""

import threading
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import closing
from typing import Any

from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.queue import PendingBatch
from aiotensor.batches.collate.collator import Collator, FetchResult
from aiotensor.batches.collate.detaching import Detaching
from aiotensor.batches.maker import BatchMaker
from aiotensor.data.drivers import Supply
from aiotensor.data.randomness import SampleScope
from aiotensor.data.resuming import Chunk, Resumable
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
        stream, size = self.resumables["dataset"], sampling.joint_size
        place = saved.get("dataset", {}), first, settings.own_rank
        detach = self._detaching.detacher().detach_last
        has_ended = False  # in a short batch. An iterator may start again if it is asked again

        # These two take the batches of all ranks together. They give no short batch before an error.

        def take(samples: Iterator[Any], number: int) -> list[Any]:
            nonlocal has_ended
            joint: list[Any] = []
            with SampleScope(order) as scope:
                try:
                    for scope.step in () if has_ended else range(number * size, (number + 1) * size):
                        joint.append(next(samples))
                        detach(joint)
                        if queue.closed:
                            raise ClosedError("DataLoader: the epoch has ended")
                except StopIteration:
                    has_ended = bool(joint)
                except Exception as error:
                    add_note(error, f"while loading sample {scope.step}")
                    raise
            return joint

        async def take_async(samples: AsyncIterator[Any], number: int) -> list[Any]:
            nonlocal has_ended
            joint: list[Any] = []
            with SampleScope(order) as scope:
                try:
                    for scope.step in () if has_ended else range(number * size, (number + 1) * size):
                        joint.append(await anext(samples))
                        detach(joint)
                except StopAsyncIteration:
                    has_ended = bool(joint)
                except Exception as error:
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
            with closing(stream.read(take, *place)) as chunks:
                while True:
                    with self._reading:
                        chunk = next(chunks, None)
                    if chunk is None:
                        return
                    yield collate(chunk)

        if self.is_async:
            return self._prefetched(Pipeline(stream.read_async(take_async, *place)).map(collate))
        if settings.concurrency == 0:
            return without_threads(queue, read_and_collate())
        return self._prefetched(Pipeline(read_and_collate()))
