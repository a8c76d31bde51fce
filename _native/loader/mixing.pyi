from collections.abc import Sequence
from typing import Self

from typing_extensions import disjoint_base

from aiotensor._native.loader.order import SampleOrder

@disjoint_base
class MixOrder:
    def __new__(
        cls, sizes: Sequence[int], weights: Sequence[int], before: Sequence[int], shuffled: bool, seed: int
    ) -> Self: ...
    def counts(self) -> list[int]: ...
    def restore(self, counts: Sequence[int]) -> None: ...
    def seek(self, clock: int) -> None: ...
    def take(
        self, epoch: SampleOrder, position: int, batches: int, batch_size: int, rank: int, world_size: int
    ) -> tuple[SampleOrder, list[list[int]]]: ...
