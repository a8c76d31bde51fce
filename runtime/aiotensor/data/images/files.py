"""Columns whose rows are read from files: `Files`, and what it shares with the members of tar files."""

import os
from abc import abstractmethod
from collections.abc import Hashable
from functools import partial
from typing import Any, Self

from aiotensor._native.images.file_ranges import ByteReads, FileRanges
from aiotensor._native.images.gather import ImageBatch
from aiotensor.data.columns.base import (
    Column,
    ColumnPart,
    ColumnReader,
    FieldConversion,
    Samples,
    Unreadable,
    ValueReader,
)
from aiotensor.data.images.decoding import Origins, as_part
from aiotensor.data.images.image import Image
from aiotensor.data.images.threads import run_reads
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.extras import require
from aiotensor.stores.paths import PackedNames, Paths, as_paths, pack


class StoredColumn(Column):
    """Each row is an entry of a `FileRanges`: a file, or a part of one."""

    @abstractmethod
    def _ranges(self) -> FileRanges: ...

    @abstractmethod
    def _name(self, entry: int) -> str:
        """What an error calls it."""

    @abstractmethod
    def _for_pillow(self, entry: int) -> str | memoryview: ...

    def _entries(self, rows: Array) -> tuple[Array, dict[int, Exception]]:
        """The entry of each row; and, by their place, an error for the rows that have none."""
        return rows, {}

    def _parse(self, entry: int, data: bytes) -> Any:
        return data

    def _reader(self, field: Hashable, conversion: FieldConversion | None, shuffled: bool) -> ColumnReader:
        if isinstance(conversion, Image):
            return _ImageReader(self, conversion)
        return ValueReader(field, partial(self._values, self._ranges()), conversion)

    def _values(self, ranges: FileRanges, rows: Array) -> list[Any]:
        entries, errors = self._entries(rows)
        reads = ByteReads(ranges, entries)
        run_reads(reads)
        values = []
        for place, entry in enumerate(entries.tolist()):
            try:
                values.append(
                    Unreadable(errors[place]) if place in errors else self._parse(entry, reads.take(place))
                )
            except (FormatError, MemoryError, OSError) as error:
                values.append(Unreadable(error.with_traceback(None)))
        return values


class _ImageReader(ColumnReader):
    """Leaves the bytes in the page cache, from where a worker reads them just before it decodes them.

    So the batches that are read ahead hold no memory, however large the files are.
    """

    def __init__(self, column: StoredColumn, conversion: Image) -> None:
        require("Image", "PIL.Image")
        self._column = column
        self._ranges = column._ranges()
        self._conversion = conversion

    def read(self, samples: Samples, careful: bool) -> ColumnPart:
        column = self._column
        entries, errors = column._entries(samples.rows())
        if errors:
            return ColumnPart(None, errors=errors)
        batch = ImageBatch(self._conversion._transform, samples.order, samples.step, samples.count)
        batch.set_files(self._ranges, entries)
        origins = Origins(
            lambda place: f"Image: {column._name(entries[place])}",
            lambda place: column._for_pillow(entries[place]),
        )
        return as_part(batch, samples.count, self._conversion._mode, origins, careful)


class Files(StoredColumn):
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

    def _ranges(self) -> FileRanges:
        return FileRanges(self._paths.data, self._paths.starts)

    def _name(self, entry: int) -> str:
        return self._paths[entry]

    def _for_pillow(self, entry: int) -> str:
        return self._paths[entry]

    def __repr__(self) -> str:
        return f"Files({len(self):,} paths, from {self._paths[0]!r} on)"
