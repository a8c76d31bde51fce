"""Calls a dataset and `collate_fn` for one batch, as PyTorch does, in a worker process or the main one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, Subset, default_collate

from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.small_tensors import SampleStack
from aiotensor.batches.collate.detaching import Detaching
from aiotensor.batches.listed import Unreadable
from aiotensor.data.randomness import SampleScope
from aiotensor.data.resuming import Mark, Reading, Resumable, own_state, restore_own_state
from aiotensor.interop.torch_internals import collates_tensors_as_usual
from aiotensor.torch.convert import ConvertingCollate
from aiotensor.torch.options import LoaderOptions
from aiotensor.torch.order import RowKeys, Task, size_of
from aiotensor.torch.resume import HOW_TO_START_AGAIN, Seed, WorkerPlace


class Recipe(NamedTuple):
    """The part of a loader's options that makes batches, which is what a worker gets."""

    dataset: Any
    collate: Callable[[Any], Any]
    batch_size: int | None  # None if samples are not batched. It counts only for a stream
    drop_last: bool
    share: tuple[int, int]

    @classmethod
    def of(cls, options: LoaderOptions) -> "Recipe":
        size = (options.batch_sampler.batch_size if options.is_stream else 1) if options.is_batched else None
        return cls(options.dataset, options.collate, size, options.drop_last, options.share)


class StreamEnded(Exception):
    """This copy of an iterable dataset has no more batches."""


def positions_of(seed: Seed, share: tuple[int, int]) -> SampleOrder:
    """What `sample_rng` and random conversions are keyed by. Its rows mean nothing."""
    return SampleOrder(0, *share, seed=seed.base, epoch=seed.passes)


def _take(recipe: Recipe, order: SampleOrder, stream: Iterator[Any], number: int) -> list[Any]:
    size, samples, detach = recipe.batch_size or 1, list[Any](), Detaching(False).detacher().detach_last
    with SampleScope(order) as scope:
        try:
            for scope.step in range(number * size, (number + 1) * size):
                if samples:
                    detach(samples)
                samples.append(next(stream))
        except StopIteration:
            return [] if recipe.drop_last else samples
        except Exception as error:  # as in PyTorch, it takes one batch's place, and the stream may go on
            return [Unreadable(error)] * size
    return samples


def _collated(whole: Any) -> Any:
    """What `default_collate` would make of a stack's samples."""
    if type(whole) is dict:
        return {key: default_collate(c) if type(c) is list else c for key, c in whole.items()}
    if type(whole) is tuple:
        return [default_collate(tuple(c)) if type(c) is list else c for c in whole]  # type: ignore[arg-type]
    return whole


class BatchFetcher:
    """Serves one pass of one copy of the dataset, from `place` on. `worker` says which, of how many."""

    def __init__(
        self, recipe: Recipe, seed: Seed, place: WorkerPlace, worker: tuple[int, int] = (0, 1)
    ) -> None:
        self._recipe = recipe
        self._is_stream = isinstance(recipe.dataset, IterableDataset)
        self._order = positions_of(seed, worker if self._is_stream else recipe.share)
        self._detaching = Detaching(False)
        # Never in a worker, which has registered a function that stacks into shared memory.
        self._stacks = recipe.collate is default_collate and collates_tensors_as_usual(dict, tuple)
        self.mark: Mark = {}  # after the last batch, or the end of a stream
        if not self._is_stream:
            restore_own_state(recipe.dataset, place.mark)
            return
        self._stream = Resumable("dataset", recipe.dataset, None, HOW_TO_START_AGAIN)
        reading = Reading(self._stream, recipe.batch_size or 1, place.mark, place.batches, None)
        with SampleScope(self._order):  # a dataset may keep one generator for all its epochs
            self._chunks = reading.chunks(partial(_take, recipe, self._order), closes=False)
        self._to_skip = 0 if self._stream.is_restored_by(place.mark) else place.batches

    def catch_up(self) -> None:
        """Read a stream through to its place. `collate_fn` runs too, as it may share a generator."""
        while self._is_stream and self._to_skip:
            self._to_skip -= 1
            if (chunk := next(self._chunks, None)) is None:
                return
            with suppress(Exception):  # which was raised in its batch's place before the state was saved
                self._collate_chunk(*chunk)

    def fetch(self, task: Task) -> Any:
        if self._is_stream:
            self.catch_up()
            return self._next_of_stream()
        recipe = self._recipe
        keys = task.keys.tolist() if type(task.keys) is RowKeys else task.keys
        steps = range(task.step, task.step + size_of(keys, recipe.batch_size is not None))
        with SampleScope(self._order) as scope:
            scope.step = task.step
            samples = (
                recipe.dataset[keys] if recipe.batch_size is None else self._read_keys(keys, scope, steps)
            )
        self.mark = own_state(recipe.dataset)
        return self._collate(samples, steps)

    def _collate(self, samples: Any, steps: range) -> Any:
        if type(samples) is SampleStack:
            return _collated(samples.whole())
        if isinstance(collate := self._recipe.collate, ConvertingCollate):
            return collate.collate_at(samples, self._order, steps)
        return collate(samples)

    def _read_keys(self, keys: Any, scope: SampleScope, steps: Sequence[int]) -> Any:
        dataset = self._recipe.dataset
        # Subset's own `__getitems__` does just this, but would hide which sample it is at.
        while getattr(getattr(dataset, "__getitems__", None), "__func__", None) is Subset.__getitems__:
            indices = dataset.indices
            dataset, keys = dataset.dataset, [indices[key] for key in keys]
        if read_all := getattr(dataset, "__getitems__", None):
            scope.step = steps
            return read_all(keys)
        samples: list[Any] = []
        detacher = self._detaching.detacher(len(steps) if self._stacks else 0)
        for scope.step, key in zip(steps, keys, strict=True):
            samples.append(dataset[key])
            # The last is collated before the dataset can change it.
            if len(samples) < len(steps) or detacher.is_stacking:
                detacher.detach_last(samples)
        return detacher.finish(samples)

    def _collate_chunk(self, number: int, samples: list[Any], mark: Mark | None) -> Any:
        if type(samples[0]) is Unreadable:
            raise samples[0].error
        size = self._recipe.batch_size
        self.mark, first = mark or {}, number * (size or 1)
        return self._collate(samples if size else samples[0], range(first, first + (size or 1)))

    def _next_of_stream(self) -> Any:
        if (chunk := next(self._chunks, None)) is not None:
            try:
                return self._collate_chunk(*chunk)
            except StopIteration:  # as in PyTorch, it ends this worker's copy and not the others
                self._chunks.close()
        self.mark = self._stream.mark()
        raise StreamEnded
