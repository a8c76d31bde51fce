"""Files: a column with a file for each row."""

import os
from typing import Self

from aiotensor._native.io.file_ranges import FileRanges
from aiotensor.batches.fetched import Encoded
from aiotensor.batches.rows import Field, Rows
from aiotensor.data.columns.base import Column
from aiotensor.stores.paths import PackedNames, Paths, as_paths, pack


class Files(Column):
    """A column of files. A batch of it is a list of their bytes, or, converted by an `Image`, a tensor.

    No file is opened until its batch is read, so one that is missing is an error in that batch's place.

    Args:
        paths: A list of paths, whose order is kept; or a pattern such as "photos/**/*.jpg", whose matches
            are sorted.

    Example:
        source = {"image": at.Files(frame["path"]), "label": frame["label"].to_numpy()}
        loader = at.DataLoader(rt, source, 64, convert={"image": at.Image(224)})
    """

    def __init__(self, paths: Paths) -> None:
        self._paths = PackedNames(pack(as_paths("Files", paths, order=str)))

    @classmethod
    def _of_packed(cls, paths: bytes) -> Self:
        files = cls.__new__(cls)
        files._paths = PackedNames(paths)
        return files

    @property
    def paths(self) -> list[str]:
        """The absolute path of each row, in a new list."""
        return os.fsdecode(self._paths.data).split("\0")[:-1]

    def __len__(self) -> int:
        return len(self._paths)

    def _rows(self, field: Field) -> Rows:
        return Encoded(field, FileRanges(self._paths.data, self._paths.starts), self._paths.__getitem__)

    def __repr__(self) -> str:
        return f"Files({len(self):,} paths, from {self._paths[0]!r} on)"
