from collections.abc import Callable
from typing import Any, Self

from typing_extensions import disjoint_base

from aiotensor._native.loader.small_tensors import SampleStack

@disjoint_base
class Detacher:
    def __new__(
        cls, detach_other: Callable[[Self, Any, bool, bool, int], Any], stack: SampleStack | None = None
    ) -> Self: ...
    @property
    def is_stacking(self) -> bool: ...
    def finish(self, samples: list[Any]) -> list[Any] | SampleStack: ...
    def detach_last(self, samples: list[Any]) -> None: ...
    def detach(self, value: Any, is_shared: bool, in_list: bool, depth: int) -> Any: ...
