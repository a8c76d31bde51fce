from typing import Any, Self, TypeAlias

import numpy as np
from typing_extensions import disjoint_base

from aiotensor._native.io.mapped_file import MappedFile

_Array: TypeAlias = np.ndarray[Any, Any]

class OutOfBounds(Exception): ...

@disjoint_base
class Buffers:
    def __new__(cls, arrays: list[_Array], files: list[MappedFile | None]) -> Self: ...
    def items(self, numbers: _Array, indices: _Array, dtype: np.dtype[Any]) -> _Array: ...
    def run(self, number: int, start: int, count: int, dtype: np.dtype[Any]) -> _Array: ...
    def pieces(self, numbers: _Array, starts: _Array, sizes: _Array) -> list[bytes]: ...
