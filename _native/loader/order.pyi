from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

@disjoint_base
class SampleOrder:
    def __init__(
        self,
        length: int,
        rank: int = 0,
        world_size: int = 1,
        shuffled: bool = False,
        seed: int = 0,
        epoch: int = 0,
        cumulative_weights: NDArray[np.float64] | None = None,
    ) -> None: ...
    def of_rows(self, rows: Iterable[int], positions: Iterable[int]) -> SampleOrder: ...
    def through(self, selection: NDArray[np.int64]) -> SampleOrder: ...
    def redrawn(self, number: int) -> SampleOrder: ...
    def rows(self, step: int, count: int) -> NDArray[np.int64]: ...
    def positions(self, step: int, count: int) -> list[int]: ...
    def random_key(self, step: int) -> int: ...
