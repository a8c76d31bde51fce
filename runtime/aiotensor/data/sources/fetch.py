"""Calls a dataset for its samples, and finds out which of them an error belongs to."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

from aiotensor._native.loader.order import SampleOrder
from aiotensor.batches.collate.collator import FetchResult
from aiotensor.batches.collate.detaching import Detaching
from aiotensor.data.randomness import SampleScope
from aiotensor.data.samplers import wrapped_by
from aiotensor.errors import add_note
from aiotensor.pipeline.stages.base import as_failure
from aiotensor.pipeline.stages.map import is_async


def _reads_batches(dataset: Any) -> bool:
    """A wrapper's `__getitems__` counts only if it has one to call; else it hides which sample it is at."""
    wrapped = wrapped_by(dataset)
    return callable(getattr(dataset, "__getitems__", None)) and (
        not wrapped or any(map(_reads_batches, wrapped))
    )


def _wraps_async(dataset: Any) -> bool:
    """Subset and ConcatDataset are plain, but hand on the coroutines of what they wrap."""
    wrapped = wrapped_by(dataset) if type(dataset).__name__ != "StackDataset" else []
    return bool(wrapped) and all(is_async(inner.__getitem__) or _wraps_async(inner) for inner in wrapped)


class SampleFetcher:
    """Written once, as coroutines. For a plain dataset they never suspend, and `run_now` runs them."""

    def __init__(self, dataset: Any, skips: bool, detaching: Detaching) -> None:
        wraps_async = _wraps_async(dataset)
        self.is_batched = not wraps_async and _reads_batches(dataset)
        self._call: Callable[[Any], Any] = dataset.__getitems__ if self.is_batched else dataset.__getitem__
        self.is_async = wraps_async or is_async(self._call)
        self._skips = skips
        self._detaching = detaching
        self.stacks = False  # whether a fetch may give a `SampleStack`

    def fetch(
        self, order: SampleOrder, keys: list[Any], steps: Sequence[int], stopped: Callable[[], bool]
    ) -> Coroutine[Any, Any, FetchResult]:
        return (self._together if self.is_batched else self._one_by_one)(order, keys, steps, stopped)

    def _raise_or_skip(self, error: Exception, what: str) -> Exception:
        """Raise `error`, or return it for `on_error`."""
        if isinstance(error, StopIteration | StopAsyncIteration):
            error = as_failure(error, "DataLoader: the dataset")
        add_note(error, f"while loading {what}")
        if not self._skips:
            raise error
        return error

    async def _one_by_one(
        self, order: SampleOrder, keys: list[Any], steps: Sequence[int], stopped: Callable[[], bool]
    ) -> FetchResult:
        call, is_batched, awaits = self._call, self.is_batched, self.is_async
        detacher = self._detaching.detacher(len(keys) if self.stacks else 0)
        detach = detacher.detach_last
        samples: list[Any] = []
        errors = {}
        with SampleScope(order) as scope:
            for scope.step, key in zip(steps, keys, strict=True):
                if stopped():
                    return FetchResult()
                try:
                    place, asked = len(samples), [key] if is_batched else key
                    samples.append(await call(asked) if awaits else call(asked))
                    detach(samples)
                except Exception as error:
                    errors[place] = self._raise_or_skip(error, f"sample {key!r}")
                    samples[place:] = [None]
        fetched = FetchResult(keys, steps, detacher.finish(samples), list(errors.values()))
        return fetched.without(errors) if errors else fetched

    async def _together(
        self, order: SampleOrder, keys: list[Any], steps: Sequence[int], stopped: Callable[[], bool]
    ) -> FetchResult:
        try:
            with SampleScope(order) as scope:
                scope.step = steps
                given = [await self._call(keys) if self.is_async else self._call(keys)]
            self._detaching.detacher().detach_last(given)
            return FetchResult(keys, steps, given[0])
        except Exception as error:
            failure = error
        # Each sample is asked for alone, to learn which it was. If none fails alone, they all have.
        alone = await self._one_by_one(order, keys, steps, stopped)
        if not alone.errors:
            return FetchResult(errors=[self._raise_or_skip(failure, f"the samples {keys!r:.200}")])
        rest = await self._together(order, alone.keys, alone.steps, stopped) if alone.keys else FetchResult()
        return replace(rest, errors=alone.errors + rest.errors)
