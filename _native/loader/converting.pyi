from typing import Any, Self

import numpy as np
from typing_extensions import disjoint_base

from aiotensor._native.kernels.gather import RowConversion
from aiotensor._native.loader.gather import Gather

@disjoint_base
class ConvertedGather(Gather):
    def __new__(
        cls, inner: Gather, dtype: np.dtype[Any], conversion: RowConversion | None, subject: str, remedy: str
    ) -> Self: ...
