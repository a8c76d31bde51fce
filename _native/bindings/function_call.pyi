from collections.abc import Callable
from typing import Self, TypeVar

from typing_extensions import disjoint_base

from aiotensor._native.aio.wait_event import WaitEvent
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.export import Export
from aiotensor._native.bindings.view import View

_Result = TypeVar("_Result")

@disjoint_base
class FunctionCall:
    def __new__(cls, engine: Engine, name: bytes) -> Self: ...
    def declare(self, view: View, on_device: bool, reads: bool, writes: bool) -> None: ...
    def touches(self, views: list[View]) -> list[tuple[bool, bool]]: ...
    def give(self, view: View, on_device: bool, reads: bool, writable: bool) -> None: ...
    def submit(self, function: Callable[[list[Export]], _Result], after: object) -> WaitEvent[_Result]: ...
