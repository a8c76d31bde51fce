from typing import Self

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from aiotensor._native.loader.gather import Gather
from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.rows import RowTable

def best_fit(sizes: NDArray[np.int64], length: int) -> NDArray[np.int64]: ...

@disjoint_base
class PackedGather(Gather):
    def __new__(
        cls,
        row_starts: NDArray[np.int64],
        pieces: NDArray[np.int64],
        length: int,
        documents: RowTable | None,
        padding: int,
        masked: int,
        order: SampleOrder,
    ) -> Self: ...
