from collections.abc import Callable
from typing import Any, Self

from typing_extensions import disjoint_base

from aiotensor.dtypes import Array, DType, Element

SMALL_BYTES: int

def copy_if_small(producer: Any, dtype_of: Callable[[Element], DType | None]) -> Array | None: ...

@disjoint_base
class TensorColumn: ...

@disjoint_base
class SampleStack:
    def __new__(
        cls, capacity: int, new_column: Callable[[Any, Element, int], tuple[Any, int] | None]
    ) -> Self: ...
    def whole(self) -> Any: ...
    def __len__(self) -> int: ...
    def __getitem__(self, row: int, /) -> Any: ...
