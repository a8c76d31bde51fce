from collections.abc import Callable
from typing import Any, Self

from typing_extensions import disjoint_base

@disjoint_base
class Detacher:
    def __new__(cls, detach_other: Callable[[Self, Any, bool, bool, int], Any]) -> Self: ...
    def detach_last(self, samples: list[Any]) -> None: ...
    def detach(self, value: Any, is_shared: bool, in_list: bool, depth: int) -> Any: ...
