"""What a kind of column implements."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any

from aiotensor.batches.rows import Field, Rows


class Column(ABC):
    """Rows that a loader reads by their numbers. A source is a mapping of names to these."""

    _is_remote = False  # its rows take requests, so a loader reads more batches at once
    _constants: Mapping[Hashable, Any] = {}  # more fields that come with it, the same in every batch

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _rows(self, field: Field) -> Rows:
        """Its rows for one loader, in the form that leaves the most to native workers."""

    def _name_row(self, row: int) -> str:
        return f"row {row}"
