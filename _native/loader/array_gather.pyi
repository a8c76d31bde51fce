from typing import Any, Self

import numpy as np
from typing_extensions import disjoint_base

from aiotensor._native.kernels.gather import RowConversion
from aiotensor._native.loader.gather import Gather
from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.rows import RowTable

@disjoint_base
class ArrayGather(Gather):
    def __new__(
        cls,
        rows: RowTable,
        conversion: RowConversion,
        sample_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        order: SampleOrder,
    ) -> Self: ...
