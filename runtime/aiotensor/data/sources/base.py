"""What a kind of source implements: a supply of pending batches for each epoch."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.queue import PendingBatch, PrefetchQueue
from aiotensor.batches.maker import BatchMaker, BatchSettings
from aiotensor.data.drivers import Supply
from aiotensor.data.order import IndexRange, Keys, Sampling
from aiotensor.data.position import Place
from aiotensor.data.resuming import Mark, Reading, Resumable, has_own_state, restore_own_state, spent
from aiotensor.data.samplers import Share, process_share, sampler_share, unwrap
from aiotensor.pipeline import Pipeline
from aiotensor.pipeline.stages.source import InPlace

Item = TypeVar("Item")
Marks = dict[str, Mark]  # of the "sampler", the "dataset" and the "mix"

SPARES = 1024  # of an epoch's first samples, which may stand in for a batch that is lost


@dataclass(frozen=True)
class Settings:
    """A loader's arguments, once they are checked."""

    batches: BatchSettings
    sampling: Sampling
    prefetch: int
    sampler: Iterable[Any] | None
    collate: Callable[[list[Any]], Any] | None
    concurrency: int | None

    @property
    def own_rank(self) -> int | None:
        """This rank, if its sampler or its data may differ from the others'."""
        share = sampler_share(self.sampler) or (process_share() if self.sampling.world_size == 1 else None)
        return None if share is None or share.world_size == 1 else share.rank

    @property
    def keeps_steps(self) -> bool:
        """Whether a batch must be given although `on_error` has skipped all its samples."""
        has_peers = self.sampling.world_size > 1 or self.own_rank is not None
        return self.batches.on_error is not None and has_peers and self.sampling.uneven != "keep"


def length_of(given: object) -> int | None:
    try:
        return len(given)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):  # torch's wrappers have a __len__ whatever they wrap
        return None


def without_threads(queue: PrefetchQueue, batches: Iterable[PendingBatch | None]) -> Iterator[PendingBatch]:
    """The supply for `concurrency=0`, which reads nothing until the consumer asks."""
    queue.demand()
    for batch in batches:
        if batch is not None:
            yield batch
            queue.demand()


class SampleSource(ABC):
    is_async = False
    has_exact_length = True  # if it has one at all
    has_fixed_steps = True  # a state holds only for the same size of all ranks' batches together

    def __init__(self, settings: Settings, data: Any) -> None:
        self.settings = settings
        self.data = data
        self.resumables: dict[str, Resumable] = {}
        self._has_begun = False

    @property
    def size(self) -> int | None:
        """The samples that the source has, if that is known."""
        return length_of(self.data)

    @property
    def length(self) -> int | None:
        """The samples of an epoch, over all ranks, if that is known."""
        return self.size if self.settings.sampler is None else length_of(self.settings.sampler)

    def marks(self) -> Marks:
        """For the start of the next epoch."""
        return {name: mark for name, resumable in self.resumables.items() if (mark := resumable.mark())}

    def marks_at(self, place: Place) -> Marks:
        return self.marks() if place.mark is None else place.mark

    def configuration(self) -> dict[str, Any]:
        """What a state must agree in, besides the loader's arguments."""
        return {}

    def adapted(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """`state` as this loader would have saved it. It changes nothing, and raises if that cannot be."""
        return state

    def restore(self, marks: Marks) -> None:
        for name, resumable in self.resumables.items():
            resumable.restore(marks.get(name, {}))

    def asked_epoch(self) -> int | None:
        """The epoch that the user has set since the last call, by some way other than the loader."""
        return None

    def check_resumable(self) -> None:  # noqa: B027
        """Raise if no state could be exact."""

    def skip_epoch(self, first: int, saved: Marks) -> None:  # noqa: B027
        """Go to the end of an epoch whose batches were all delivered. `saved` are the last one's marks."""

    def check_not_spent(self) -> None:
        for resumable in self.resumables.values() if self._has_begun else ():
            # An IterableDataset may be its own iterator, and rewind in __iter__.
            is_iterator = hasattr(resumable.iterable, "__next__") or hasattr(resumable.iterable, "__anext__")
            if is_iterator and not is_iterable_dataset(resumable.iterable):
                raise spent(resumable.name, resumable.iterable)

    def begin(self, maker: BatchMaker, place: Place) -> Supply:
        """The batches from `place` on. Those that are read ahead are offered to the maker's queue as well."""
        self._has_begun = True
        if place.mark is None:
            place.mark, saved = self.marks(), {}  # a look comes back to this place
        else:
            saved = place.mark
            for name, resumable in self.resumables.items():
                resumable.rewind(saved.get(name, {}))
        return self._supply(maker, place.epoch, place.batch, saved)

    @abstractmethod
    def _supply(self, maker: BatchMaker, epoch: int, first: int, saved: Marks) -> Supply: ...

    def _prefetched(self, pipeline: Pipeline[Item], items_per_batch: int = 1) -> Pipeline[Item]:
        prefetch = self.settings.prefetch
        return pipeline.prefetch(prefetch * items_per_batch) if prefetch else pipeline


def is_iterable_dataset(source: object) -> bool:
    return any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)


class Picks(NamedTuple):
    """The indices of one batch."""

    number: int
    keys: Keys
    marks: Marks | None
    spares: Iterator[list[Any]] | None  # indices to try in turn, if none of `keys` can be read


class IndexedSource(SampleSource):
    """A source whose samples can be read in any order."""

    def __init__(self, settings: Settings, data: Any) -> None:
        super().__init__(settings, data)
        if (sampler := settings.sampler) is not None:
            owners = {f"sampler{depth}": inner for depth, inner in enumerate(unwrap(sampler))}
            self.resumables["sampler"] = Resumable("sampler", sampler, owners)

    def _order(self, epoch: int) -> SampleOrder:
        sampling = self.settings.sampling
        if sampling.world_size == 1:  # the rows come from the sampler, and only the random draws from here
            sampling = replace(sampling, **(sampler_share(self.settings.sampler) or Share(0, 1))._asdict())
        return sampling.order(self.size or 0, epoch)

    def _picks(self, order: SampleOrder, epoch: int, first: int, saved: Marks) -> Iterator[Picks]:
        if self.settings.sampler is not None:
            return self._sampled(first, saved.get("sampler", {}))
        sampling, length = self.settings.sampling, len(self.data)
        whole = replace(sampling, rank=0, world_size=1).order(length, epoch)
        head = whole.rows(0, min(length, SPARES)).tolist() if self.settings.keeps_steps else None
        size, samples = sampling.batch_size, sampling.samples(length)

        def picks(number: int) -> Picks:
            keys = IndexRange(order, range(number * size, min((number + 1) * size, samples)))
            return Picks(number, keys, None, None if head is None else spares_among(head, number, len(keys)))

        return map(picks, range(first, sampling.batches(length)))

    def _sampled(self, first: int, saved: Mark) -> Iterator[Picks]:
        settings, sampling, head = self.settings, self.settings.sampling, list[Any]()
        keeps_steps = settings.keeps_steps

        def take(indices: Iterator[Any], number: int) -> list[Any]:
            start, size = number * sampling.joint_size, sampling.joint_size
            if not keeps_steps:
                return list(itertools.islice(indices, size))
            if has_own_state(settings.sampler) or has_own_state(indices):  # which must not be read ahead
                head.extend((joint := list(itertools.islice(indices, size)))[: SPARES - len(head)])
                return joint
            head.extend(itertools.islice(indices, 0 if number else SPARES))
            joint = head[start : start + size]
            return joint + list(itertools.islice(indices, size - len(joint)))

        reading = Reading(self.resumables["sampler"], sampling.joint_size, saved, first, settings.own_rank)
        with closing(reading.chunks(take)) as chunks:
            for number, joint, mark in chunks:
                if mark is not None and (keys := sampling.share(joint)):
                    spares = spares_among(head[:], number, len(keys)) if keeps_steps else None
                    yield Picks(number, keys, {"sampler": mark}, spares)

    def skip_epoch(self, first: int, saved: Marks) -> None:
        restore_own_state(self.data, saved.get("dataset", {}))
        if self.settings.sampler is not None:
            mark = {key: value for key, value in saved.get("sampler", {}).items() if key != "checksum"}
            for _ in self._sampled(first if Resumable.is_restored_by(mark) else 0, mark):
                pass

    def _pipeline_of(self, work: Iterator[Item], items_per_batch: int = 1) -> Pipeline[Item]:
        """Start a pipeline from `work`, which is made from `_picks`."""
        # It must be at hand, since the loop may get only one turn a batch in which to give it out.
        if self.settings.sampler is None:
            return Pipeline(InPlace(work))
        return self._prefetched(Pipeline(work), items_per_batch)  # a sampler is user code, and needs a thread


def spares_among(head: list[Any], number: int, count: int) -> Iterator[list[Any]]:
    """All of `head`, `count` at a time, from a place that differs from batch to batch."""
    for start in range(number * count, number * count + len(head), count):
        yield [head[place % len(head)] for place in range(start, start + count)]
