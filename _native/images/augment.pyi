from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

MOST_PICKS: int
OPERATIONS: tuple[str, ...]
INTERPOLATIONS: tuple[str, ...]

@disjoint_base
class Steps:
    def __new__(cls, numbered: Iterable[tuple[int, Any]]) -> Self: ...
    def apply(self, planes: NDArray[np.uint8], key: int, view: int) -> None: ...
    def drawn(self, key: int, view: int = 0) -> list[tuple[str, float]]: ...
