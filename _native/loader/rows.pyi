from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from aiotensor._native.io.mapped_file import MappedFile
from aiotensor._native.loader.order import SampleOrder

@disjoint_base
class RowTable:
    dtypes: set[np.dtype[Any]]
    guards: list[Callable[[str], None]]
    def add_rows(self, array: NDArray[Any], file: MappedFile | None) -> None: ...
    def add_row(self, array: NDArray[Any], file: MappedFile | None) -> None: ...
    def add_lists(self, items: NDArray[Any], file: MappedFile | None, offsets: NDArray[Any]) -> None: ...
    def watch(self, file: MappedFile) -> None: ...
    def begin_epoch(self, cached_bytes: int) -> None: ...
    def longest(self, order: SampleOrder, step: int, count: int) -> int: ...
