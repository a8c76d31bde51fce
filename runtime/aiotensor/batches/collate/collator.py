"""Makes pending batches of the samples that a Python source gave, with the user's `collate` or without."""

import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import CoroutineType
from typing import Any, Self

from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.queue import PendingBatch
from aiotensor._native.loader.small_tensors import SampleStack
from aiotensor.batches.collate.collation import Collation
from aiotensor.batches.collate.detaching import Detaching
from aiotensor.batches.listed import describe
from aiotensor.batches.maker import BatchMaker, Draft
from aiotensor.dtypes import Array
from aiotensor.errors import ClosedError, add_note
from aiotensor.events import WaitEvent

_LOOK_SECONDS = 0.05  # between looks at whether a tensor that waits for memory is still wanted


@dataclass
class FetchResult:
    """The samples that came, with their keys and their steps in the epoch, and the errors of the others."""

    keys: list[Any] = field(default_factory=list)
    steps: Sequence[int] = ()
    samples: Any = field(default_factory=list)  # a list, a `SampleStack`, or what `__getitems__` gave
    errors: list[Exception] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        columns = zip(*((part.keys, part.steps, part.samples, part.errors) for part in parts), strict=True)
        return cls(*(list(itertools.chain.from_iterable(column)) for column in columns))

    def without(self, places: Container[int]) -> "FetchResult":
        kept = [place for place in range(len(self.keys)) if place not in places]
        keys, steps, samples = ([row[i] for i in kept] for row in (self.keys, self.steps, list(self.samples)))
        return FetchResult(keys, steps, samples, self.errors)


def _refuse_coroutines(samples: Any) -> None:
    given = samples if isinstance(samples, list) else [samples]
    if CoroutineType in set(map(type, given)):
        for sample in given:
            if isinstance(sample, CoroutineType):
                sample.close()
        raise TypeError("DataLoader: the source gave a coroutine; await it in an `async def __getitem__`")


class Collator:
    """Serves one epoch. It is called on threads, and may block them."""

    def __init__(
        self,
        maker: BatchMaker,
        order: SampleOrder,
        collate: Callable[[Any], Any] | None,
        detaching: Detaching,
    ) -> None:
        self._maker = maker
        self._order = order
        self.collate = collate
        self._detaching = detaching
        self._pooled_bytes = 0  # the most that `collate` has taken from the runtime for a batch

    def offer(
        self,
        batch: PendingBatch,
        fetched: FetchResult,
        mark: Any = None,
        spares: Iterator[FetchResult] | None = None,
    ) -> PendingBatch:
        """Fill `batch` with the samples, and let it be made ahead."""
        queue = self._maker.queue
        if self._pooled_bytes and self.collate is not None:
            queue.wait_for_room(batch.number, self._pooled_bytes)
        if queue.closed:
            return batch
        others = None if spares is None else map(self._request, spares)
        self._maker.prepare(batch, self._request(fetched), fetched.errors, others)
        batch.mark = mark
        return queue.offer(batch)

    def _request(self, fetched: FetchResult) -> "_SampleRequest":
        _refuse_coroutines(fetched.samples)
        if self.collate is not None and fetched.keys:
            try:
                made = [self.collate(fetched.samples)]
            except Exception as error:
                add_note(error, f"while collating the samples {fetched.keys!r:.200}")
                raise
            self._detaching.detacher().detach_last(made)
            fetched = replace(fetched, samples=made[0])
        return _SampleRequest(self, fetched)

    def _wait(self, values: WaitEvent[Array]) -> Array:
        while not self._maker.queue.closed:
            with suppress(TimeoutError):
                return values.wait(_LOOK_SECONDS)
        raise ClosedError("DataLoader: the epoch has ended")

    def draft(self, fetched: FetchResult) -> Draft:
        keys, samples, has_pending = fetched.keys, fetched.samples, self._detaching.has_pending
        collation = Collation(self._maker.settings, self._order, keys, fetched.steps, self._wait, has_pending)
        if self.collate is not None:
            build = collation.adopt(samples)
        elif type(samples) is SampleStack:
            build = collation.stacked(samples.whole())
        elif isinstance(samples, Sized) and not isinstance(samples, Mapping) and len(samples) == len(keys):
            build = collation.stack(list(samples))  # type: ignore[call-overload]
        else:
            raise ValueError(
                f"DataLoader: __getitems__ gave {describe(samples)} for {len(keys)} indices. If that is a "
                "finished batch, pass collate=lambda batch: batch"
            )
        self._pooled_bytes = max(self._pooled_bytes, collation.pooled_bytes)
        return collation.draft(build)


@dataclass(slots=True)
class _SampleRequest:
    collator: Collator
    fetched: FetchResult

    def __len__(self) -> int:
        return len(self.fetched.keys)

    def draft(self) -> Draft:
        return self.collator.draft(self.fetched)

    def without(self, places: Container[int]) -> "_SampleRequest":
        return _SampleRequest(self.collator, self.fetched.without(places))

    def name(self, place: int) -> str | None:
        return f"sample {self.fetched.keys[place]!r}" if self.collator.collate is None else None
