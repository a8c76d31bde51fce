from typing import Any, Literal, Self, TypeAlias, TypeVar, overload

import numpy as np
from typing_extensions import disjoint_base

from aiotensor._native.aio.wait_event import WaitEvent
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.host_kernels import HostKernelOwner
from aiotensor._native.bindings.index import Index
from aiotensor._native.bindings.view import View

_Value = TypeVar("_Value")
_Array: TypeAlias = np.ndarray[Any, Any]

@disjoint_base
class OpBuilder:
    def __new__(cls, engine: Engine, name: bytes, after: object = None) -> Self: ...
    def copy(self, target: View | _Array, source: View | _Array, start: int = 0) -> None: ...
    def copy_rows(
        self,
        target: View,
        source: View | _Array,
        target_index: Index | None,
        source_index: Index | None,
        axis: int,
    ) -> None: ...
    def fill_rows(self, target: View, pattern: bytes, index: Index, axis: int) -> None: ...
    def fill(self, target: View, pattern: bytes, start: int = 0, count: int | None = None) -> None: ...
    def run(
        self, owner: HostKernelOwner, target: View | None, source: View | None, position: int, count: int
    ) -> None: ...
    @overload
    def submit(self, value: _Value, only_if_free: Literal[False] = False) -> WaitEvent[_Value]: ...
    @overload
    def submit(self, value: _Value, only_if_free: bool) -> WaitEvent[_Value] | None: ...
    def is_ready(self) -> bool: ...
    def submit_if_ready(self, value: _Value) -> WaitEvent[_Value] | None: ...
