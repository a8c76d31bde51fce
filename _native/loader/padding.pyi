from typing import Any, Self

import numpy as np
from typing_extensions import disjoint_base

from aiotensor._native.loader.gather import Gather
from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.rows import RowTable

@disjoint_base
class Padder:
    def __new__(
        cls,
        rows: RowTable,
        item_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        value: bytes,
        on_left: bool,
        noun: str,
    ) -> Self: ...

@disjoint_base
class PadGather(Gather):
    def __new__(cls, padder: Padder, order: SampleOrder, width: int, is_mask: bool) -> Self: ...
