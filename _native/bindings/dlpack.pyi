from collections.abc import Callable
from typing import Self

from typing_extensions import disjoint_base

from aiotensor._native.bindings.export import Export

def to_capsule(
    export: Export,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    element: tuple[int, int],
    device: tuple[int, int],
    versioned: bool,
    copied: bool,
    stream: int = 0,
) -> object: ...

@disjoint_base
class ImportedTensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element: tuple[int, int]
    device: tuple[int, int]
    handle: int
    offset: int
    below: int
    span: int
    read_only: bool
    is_legacy: bool
    guard: Callable[[str], None] | None
    def __new__(cls, capsule: object) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
