from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import DTypeLike, NDArray
from typing_extensions import disjoint_base

@disjoint_base
class RowConversion:
    def __new__(
        cls,
        source_dtype: DTypeLike,
        target_dtype: DTypeLike,
        sample_shape: Sequence[int],
        scale: float | None = None,
        mean: NDArray[np.float64] | None = None,
        std: NDArray[np.float64] | None = None,
        axis: int | None = None,
    ) -> Self: ...
