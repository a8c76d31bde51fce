from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike, NDArray

class RowConversion:
    def __init__(
        self,
        source_dtype: DTypeLike,
        target_dtype: DTypeLike,
        sample_shape: Sequence[int],
        scale: float | None = None,
        mean: NDArray[np.float64] | None = None,
        std: NDArray[np.float64] | None = None,
        axis: int | None = None,
    ) -> None: ...
