"""Which samples one rank gets, in what order, and in which batches."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from aiotensor._native.loader.order import SampleOrder
from aiotensor.arguments import as_integer
from aiotensor.dtypes import Array

Uneven: TypeAlias = Literal["repeat", "drop", "keep"]
Item = TypeVar("Item")


def as_key(name: str, value: Any) -> int:
    """A seed or an epoch: half of the permutation's key."""
    number = as_integer("DataLoader", name, value, least=0)
    if number >= 2**64:
        raise ValueError(f"DataLoader: {name} must be below 2**64, got {number}")
    return number


def as_cumulative_weights(given: Any) -> Array:
    """The running sums of the weights, scaled so that the last is exactly 1."""
    try:
        weights = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        raise TypeError(
            f"DataLoader: weights must be numbers, one for each sample, got {given!r:.100}"
        ) from None
    if weights.ndim != 1:
        raise ValueError(f"DataLoader: weights needs one number for each sample, got shape {weights.shape}")
    if (bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        raise ValueError(
            f"DataLoader: the weight of sample {bad[0]} is {weights[bad[0]]}. A weight is a finite number, "
            "0 or more; use 0 for a sample that must never be drawn"
        )
    if not weights.any():
        raise ValueError("DataLoader: no weight is above 0, so there is no sample to draw")
    sums = np.cumsum(weights / weights.max())
    sums /= sums[-1]
    return sums


class IndexRange:
    """The rows at some steps of an order. They are worked out when it is sliced."""

    def __init__(self, order: SampleOrder, steps: range) -> None:
        self.order = order
        self.steps = steps

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, part: slice) -> list[int]:
        steps = self.steps[part]
        rows: list[int] = self.order.rows(steps.start, len(steps)).tolist()
        return rows


Keys: TypeAlias = list[Any] | IndexRange


@dataclass(frozen=True)
class Sampling:
    """Ranks take the positions of the epoch in turn, so together they make the batches of one large rank."""

    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    rank: int
    world_size: int
    uneven: Uneven
    cumulative_weights: Array | None

    def __post_init__(self) -> None:
        if self.uneven not in ("repeat", "drop", "keep"):
            raise ValueError(f"DataLoader: uneven must be 'repeat', 'drop' or 'keep', got {self.uneven!r}")

    def samples(self, length: int) -> int:
        """How many of `length` samples this rank gets."""
        each, extra = divmod(length, self.world_size)
        if self.uneven == "repeat":
            each += extra > 0
        elif self.uneven == "keep":
            each += self.rank < extra
        return each - each % self.batch_size if self.drop_last else each

    def batches(self, length: int) -> int:
        return -(-self.samples(length) // self.batch_size)

    @property
    def is_random(self) -> bool:
        return self.shuffle or self.cumulative_weights is not None

    def check_weights(self, length: int | None) -> None:
        if self.cumulative_weights is not None and len(self.cumulative_weights) != length:
            raise ValueError(
                f"DataLoader: there are {len(self.cumulative_weights)} weights for {length} samples"
            )

    def order(self, length: int, epoch: int) -> SampleOrder:
        self.check_weights(length)  # a dataset may have grown
        weights = self.cumulative_weights
        return SampleOrder(length, self.rank, self.world_size, self.shuffle, self.seed, epoch, weights)

    @property
    def joint_size(self) -> int:
        """How many samples the batches of all ranks have together."""
        return self.batch_size * self.world_size

    def share(self, joint: list[Item]) -> list[Item]:
        """This rank's batch, out of the samples of all ranks. It may be empty if those are the last."""
        return [
            joint[(i * self.world_size + self.rank) % len(joint)] for i in range(self.samples(len(joint)))
        ]
