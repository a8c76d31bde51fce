"""The keys of each batch, drawn from the sampler when PyTorch would draw them.

A sampler may share a generator with the training loop, so not only the order of its draws must be PyTorch's
but also their moment. Nothing here reads further ahead than it is asked to.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from aiotensor.data.resuming import own_state, restore_own_state
from aiotensor.dtypes import Array
from aiotensor.torch.options import LoaderOptions
from aiotensor.torch.resume import Progress

_END = object()


class Task(NamedTuple):
    """One batch to make."""

    number: int
    step: int  # how many samples came before it
    keys: Any  # a single key, if samples are not batched


def size_of(keys: Any, is_batched: bool) -> int:
    """The samples of a task. A `__getitems__` may take keys that do not say, such as a slice."""
    return len(keys) if is_batched and isinstance(keys, Sized) else 1


def draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


class RowKeys(np.ndarray[Any, Any]):
    """Keys that would have been a list of Python's integers. They are known to be rows of the dataset."""


def _shuffled_rows(sampler: Any, length: int, size: int, drop_last: bool) -> Iterator[Array]:
    generator = sampler.generator
    private = torch.Generator().manual_seed(draw_seed(None)) if generator is None else None
    rows = torch.randperm(length, generator=private or generator).numpy().view(RowKeys)
    whole = length - length % size
    for start in range(0, whole, size):
        yield rows[start : start + size]
    if private is None:
        torch.randperm(length, generator=generator)  # RandomSampler ends with one that it takes nothing from
    if whole < length and not drop_last:
        yield rows[whole:]


def _sequential_rows(length: int, size: int, drop_last: bool) -> Iterator[Array]:
    for start in range(0, length - length % size if drop_last else length, size):
        yield np.arange(start, min(start + size, length), dtype=np.int64).view(RowKeys)


def iterate_sampler(options: LoaderOptions, rows: int = 0) -> Iterator[Any]:
    """Over a dataset of so many `rows`, the default samplers give `RowKeys`, as lists are slow."""
    batches: Any = options.index_sampler
    if rows and type(batches) is BatchSampler:
        sampler: Any = batches.sampler
        cut = batches.batch_size, batches.drop_last
        if type(sampler) is SequentialSampler and len(sampler) == rows:
            return _sequential_rows(rows, *cut)
        is_permutation = type(sampler) is RandomSampler and not sampler.replacement
        if is_permutation and len(sampler) == len(sampler.data_source) == rows:
            return _shuffled_rows(sampler, rows, *cut)
    keys: Iterator[Any] = iter(batches)
    return keys


class Tasks:
    """Numbers the keys that a sampler gives, and records the draws in `progress`, under `lock`."""

    def __init__(
        self,
        keys: Iterator[Any],
        options: LoaderOptions,
        progress: Progress,
        lock: AbstractContextManager[Any],
    ) -> None:
        self._keys: Iterator[Any] | None = keys
        self._options = options
        self._progress = progress
        self._lock = lock
        self._step = 0
        self._replayed: deque[Task] = deque()
        self._stateful = options.stateful_sampler

    def next(self) -> Task | None:
        """None after the last."""
        with self._lock:
            return self._replayed.popleft() if self._replayed else self._draw()

    def _draw(self) -> Task | None:
        progress, batches, is_batched = self._progress, self._options.index_sampler, self._options.is_batched
        if self._keys is None:
            return None
        if progress.at_first_draw is None:
            progress.at_first_draw = self._options.generators().snapshot()
        keys: Any = next(self._keys, _END)
        if keys is _END and self._stateful is not None and not progress.draws:
            self._keys = iter(batches)  # restored to the end of the last epoch, it gave the rest of that one
            keys = next(self._keys, _END)
        number, progress.draws = progress.draws, progress.draws + 1
        if keys is _END:
            self._keys = None
            self._mark(number, True)
            return None
        # A sampler may fill the same list again for its next batch.
        if is_batched and (
            type(keys) is list or (isinstance(keys, Iterable) and not isinstance(keys, Sized))
        ):
            keys = list(keys)
        progress.last_keys = keys
        task = Task(number, self._step, keys)
        self._step += size_of(keys, is_batched)
        if self._stateful is not None:
            self._mark(number + 1, batches is not self._stateful and len(keys) < batches.batch_size)
        return self._draw() if number in progress.later else task

    def _mark(self, number: int, has_ended: bool) -> None:
        """Keep the sampler's own state, for going on at batch `number`."""
        if mark := own_state(self._stateful):
            if isinstance(mark["own"], dict):  # a state made of `vars()` has the method that we gave it
                mark["own"].pop("set_epoch", None)
            self._progress.sampler_marks[number] = mark | {"step": self._step, "has_ended": has_ended}

    def skip_to(self, saved: Progress) -> None:
        """Go on after the batches that were delivered, from the sampler's own state."""
        progress = self._progress
        progress.draws, progress.batch, progress.later = saved.batch, saved.batch, set(saved.later)
        progress.sampler_marks[saved.batch] = mark = saved.sampler_marks[saved.batch]
        restore_own_state(self._stateful, mark)
        self._keys = None if mark["has_ended"] else iter(self._options.index_sampler)
        self._step = mark["step"]

    def replay(self, saved: Progress) -> None:
        """Draw all that the saved pass had drawn, and keep the tasks that it had not delivered."""
        for _ in range(saved.draws):
            if (task := self._draw()) is None:
                break
            if task.number >= saved.batch and task.number not in saved.later:
                self._replayed.append(task)
        self._progress.batch, self._progress.later = saved.batch, set(saved.later)
