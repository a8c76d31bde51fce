"""`convert=` for samples that Python code gives. It is part of collating, and runs where that does."""

import zlib
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from aiotensor import trees
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.queue import PendingBatch
from aiotensor.batches.collate.collation import Collation
from aiotensor.batches.conversions.base import Conversions
from aiotensor.batches.listed import describe
from aiotensor.batches.maker import BatchMaker, BatchSettings, Draft
from aiotensor.data.samplers import process_share
from aiotensor.interop.frameworks import as_framework
from aiotensor.private_runtimes import private_engine

Path = tuple[Hashable, ...]


def batch_settings(engine: Engine | None, conversions: Conversions | None) -> BatchSettings:
    """For making PyTorch's tensors, on the host if `engine` is None."""
    conversions = conversions or Conversions("DataLoader", None)
    return BatchSettings(engine or private_engine("cpu"), conversions, as_framework("DataLoader", "torch"))


def _path_of(field: Hashable) -> Path:
    return () if field is None else field if isinstance(field, tuple) else (field,)


def _get(tree: Any, field: Hashable) -> Any:
    for key in _path_of(field):
        is_position = isinstance(tree, list | tuple) and isinstance(key, int) and 0 <= key < len(tree)
        if not (is_position or (isinstance(tree, Mapping) and key in tree)):
            raise ValueError(f"DataLoader: convert names {field!r}, but where it looks is {describe(tree)}")
        tree = tree[key]
    return tree


def _with(tree: Any, path: Path, value: Any, companions: Mapping[Hashable, Any]) -> Any:
    """A copy of `tree` with `value` at `path`, and `companions` beside it."""
    if not path:
        return value
    item = _with(tree[path[0]], path[1:], value, companions)
    if isinstance(tree, Mapping):
        return trees.rebuilt(tree, {**tree, path[0]: item, **({} if path[1:] else companions)})
    return trees.rebuilt(tree, [item if place == path[0] else other for place, other in enumerate(tree)])


@dataclass
class _Fields:
    """The values of the converted fields, as the batch maker's request. No sample is ever left out of it."""

    collation: Collation
    values: dict[Hashable, Any]
    batch: Any  # the rest, collated
    are_samples: bool  # or else each value is a part of what the user's `collate_fn` made

    def __len__(self) -> int:
        return 1

    def draft(self) -> Draft:
        collation, builders = self.collation, []
        for field, values in self.values.items():
            path = _path_of(field)
            parent = _get(self.batch, path[:-1]) if path else None
            walk = collation.stack if self.are_samples else collation.adopt
            build = walk(values, path, parent if isinstance(parent, Mapping) else None)
            builders.append((path, build, collation.take_companions()))

        def build_batch(tensors: list[Any]) -> Any:
            batch = self.batch
            for path, build, companions in builders:
                beside = {name: build_other(tensors) for name, build_other in companions.items()}
                batch = _with(batch, path, build(tensors), beside)
            return batch

        return collation.draft(build_batch)

    def without(self, places: Container[int]) -> "_Fields":
        raise NotImplementedError

    def name(self, place: int) -> None:
        return None


class ConvertingCollate:
    """A `collate_fn` followed by conversions. Any loader can call it."""

    def __init__(self, collate: Callable[[Any], Any], conversions: Conversions) -> None:
        # A copy of a loader is made with both its `collate_fn` and its `convert`.
        if isinstance(collate, ConvertingCollate):
            collate = collate.collate
        self.collate: Callable[[Any], Any] = collate
        self.conversions = conversions
        self._last_seed, self._calls = 0, 0

    def __call__(self, samples: Any) -> Any:
        # Another loader says nothing of positions. Random choices follow from the state of PyTorch's
        # generator, which is only read: a draw would change the model's dropout, unless a resume repeated it.
        seed = zlib.crc32(torch.get_rng_state().numpy().data) | process_share().rank << 32
        self._last_seed, self._calls = seed, self._calls + 1 if seed == self._last_seed else 0
        count = len(samples) if isinstance(samples, list) else 1
        return self.collate_at(samples, SampleOrder(0, seed=seed, epoch=self._calls), range(count))

    def collate_at(self, samples: Any, order: SampleOrder, steps: Sequence[int]) -> Any:
        """Collate the samples that stand at `steps` of `order`."""
        fields = self.conversions.chains
        if are_samples := self.collate is default_collate:
            values = {field: [_get(sample, field) for sample in samples] for field in fields}
            for path in map(_path_of, fields):  # text is what `default_collate` leaves alone
                samples = [_with(sample, path, "", {}) for sample in samples]
            if len(samples) != len(steps):  # a `__getitems__` may give any number
                steps = range(steps[0], steps[0] + len(samples))
        batch = self.collate(samples)
        if not are_samples:
            values = {field: _get(batch, field) for field in fields}
        maker = BatchMaker(batch_settings(None, self.conversions))
        request = _Fields(Collation(maker.settings, order, steps, steps), values, batch, are_samples)
        try:
            return maker.finish(maker.prepare(PendingBatch(0), request))
        finally:
            maker.queue.close()
