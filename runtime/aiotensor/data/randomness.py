"""`sample_rng`: random numbers that belong to a sample, whichever thread, task or rank loads it."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Self

import numpy as np

from aiotensor._native.loader.order import SampleOrder
from aiotensor.arguments import as_position


class SampleScope:
    """While it is entered, `sample_rng` serves `step`: one step of `order`, or those of a `__getitems__`."""

    __slots__ = ("_generators", "_order", "_outer", "step")

    def __init__(self, order: SampleOrder) -> None:
        self.step: int | Sequence[int] = 0
        self._order = order
        self._generators: dict[int, np.random.Generator] = {}

    def __enter__(self) -> Self:
        self._outer = _scope.get()
        _scope.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _scope.set(self._outer)

    def generator(self, index: int | None) -> "np.random.Generator":
        steps = [self.step] if isinstance(self.step, int) else self.step
        if index is None and not isinstance(self.step, int):
            raise TypeError("sample_rng: __getitems__ loads several samples; call sample_rng(i) for the i-th")
        step = steps[as_position("sample_rng", index or 0, len(steps))]
        if step not in self._generators:
            self._generators[step] = np.random.Generator(np.random.PCG64(self._order.random_key(step)))
        return self._generators[step]


_scope: ContextVar[SampleScope | None] = ContextVar("aiotensor sample", default=None)


def sample_rng(index: int | None = None) -> "np.random.Generator":
    """The random generator of the sample that a loader is asking your dataset for.

    It is seeded by the loader's seed, the epoch, and the sample's position in that epoch. So augmentation
    that draws from it is the same at any `concurrency`, on any number of ranks, and after a resume. Calls
    for the same sample give the same generator.

    Args:
        index: In `__getitems__`, which of the list's samples is meant. Leave it out elsewhere.

    Raises:
        RuntimeError: No loader is asking for a sample here.

    Example:
        def __getitem__(self, index):
            return self.rows[index] + at.sample_rng().normal(0, 0.1, self.width)
    """
    scope = _scope.get()
    if scope is None:
        raise RuntimeError(
            "sample_rng: no at.DataLoader is loading a sample here. Call it inside a dataset's __getitem__ "
            "or __iter__, and read that dataset through the loader"
        )
    return scope.generator(index)
