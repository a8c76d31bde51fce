from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from typing_extensions import disjoint_base

from aiotensor._native.bindings.host_kernels import HostKernelOwner

@disjoint_base
class SourceFile:
    size: int
    fingerprint: tuple[int, ...]
    def __new__(cls, path: str, name: str) -> Self: ...
    def read(self, offset: int, count: int) -> bytes: ...
    def close(self) -> None: ...

@disjoint_base
class PrivateMapping:
    def __new__(cls, source: SourceFile) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@disjoint_base
class ReadKernel(HostKernelOwner):
    def __new__(
        cls,
        source: SourceFile,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: np.dtype[Any],
        target_dtype: np.dtype[Any],
    ) -> Self: ...

def first_misfit(values: np.ndarray[Any, Any], target_dtype: np.dtype[Any]) -> str: ...
