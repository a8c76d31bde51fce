"""What a Table asks of its columns, whichever library's memory they are in."""

from abc import abstractmethod

from aiotensor.data.columns.base import Column
from aiotensor.dtypes import Array


class StoredColumn(Column):
    """All the rows that are stored, before any selection."""

    @abstractmethod
    def null_rows(self) -> Array:
        """If the column is numbers or lists of them, the rows that are null or hold a null, in order.

        A reader may give anything for those. A null in the place of a float is NaN, and does not count. Any
        other column has none, and gives None for a null.
        """
