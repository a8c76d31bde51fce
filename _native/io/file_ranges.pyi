from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

MEMBER: np.dtype[Any]

@disjoint_base
class FileRanges:
    has_members: bool
    def __new__(
        cls, paths: bytes, starts: NDArray[np.int64], members: NDArray[Any] | None = None
    ) -> Self: ...

@disjoint_base
class SharedReads:
    def run(self, until_slow: bool = False) -> bool: ...

@disjoint_base
class ByteReads(SharedReads):
    def __new__(cls, ranges: FileRanges, rows: NDArray[np.int64]) -> Self: ...
    def take(self, index: int) -> bytes: ...
