from collections.abc import Sequence
from typing import Self

from typing_extensions import disjoint_base

from aiotensor._native.loader.gather import Gather

@disjoint_base
class InterleavedGather(Gather):
    def __new__(
        cls, gathers: list[Gather], steps: Sequence[int], places: Sequence[Sequence[int]]
    ) -> Self: ...
