"""Rows that Python fetches for each batch. Two forms also let a conversion read them where they lie."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from aiotensor._native.io.file_ranges import ByteReads, FileRanges, SharedReads
from aiotensor._native.io.mapped_file import MappedFile
from aiotensor._native.loader.rows import RowTable
from aiotensor.batches.listed import Listed, Unreadable
from aiotensor.batches.rows import Binder, Field, Part, Rows, Samples
from aiotensor.batches.stored import begin_epoch
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.threads import map_on_threads

DISK_THREADS = 16  # they mostly wait, so their number does not depend on the cores


class Fetched(Rows):
    """`fetch` takes the numbers of a batch's rows, and gives just those, in any form, as rows 0, 1, 2 ...

    An error that it raises ends the epoch. `files` are the mapped files that it reads.
    """

    def __init__(self, fetch: Callable[[Array], Rows], files: Iterable[MappedFile] = ()) -> None:
        self.fetch = fetch
        self._files = list(files)
        self._table = RowTable()
        for file in self._files:
            self._table.watch(file)

    def begin_epoch(self, is_shuffled: bool) -> None:
        begin_epoch(self._table, is_shuffled)

    def read(self, samples: Samples) -> Part:
        return self.fetch(samples.rows()).read(samples.listed())

    def converted(self, field: Field, conversion: Binder) -> Rows:
        if (rows := conversion._bind(field, self)) is not None:
            return rows
        return Fetched(lambda rows: self.fetch(rows).converted(field, conversion), self._files)


class Values(Fetched):
    """Python's own values, which `read_values` gives for an array of rows. Any may be `Unreadable`."""

    def __init__(
        self,
        field: Field,
        read_values: Callable[[Array], list[Any]],
        files: Iterable[MappedFile] = (),
        *,
        is_text: bool = False,
    ) -> None:
        super().__init__(lambda rows: Listed(field, read_values(rows), rows), files)
        self.read_values = read_values
        self._is_text = is_text

    def converted(self, field: Field, conversion: Binder) -> Rows:
        if self._is_text:  # refused now, or else every sample would fail, and `on_error` would skip them all
            raise ValueError(
                f"{field.operation}: convert names {field.name!r}, but that column holds text. Tokenize it "
                "first; or, if it holds the paths of files, pass at.Files(paths)"
            )
        return super().converted(field, conversion)


class Ragged(Values):
    """Lists of numbers. Each chunk is its lists' items, end to end, and the checked offsets into those."""

    def __init__(
        self, field: Field, read_values: Callable[[Array], list[Any]], chunks: Sequence[tuple[Array, Array]]
    ) -> None:
        super().__init__(field, read_values)
        self.chunks = chunks


class Encoded(Values):
    """Files, or parts of files. `name` says what an error calls a row, and `parse` makes its value."""

    def __init__(
        self,
        field: Field,
        ranges: FileRanges,
        name: Callable[[int], str],
        parse: Callable[[int, bytes], Any] = lambda row, data: data,
    ) -> None:
        def read_values(rows: Array) -> list[Any]:
            run_reads(reads := ByteReads(ranges, rows))
            values = []
            for place, row in enumerate(rows.tolist()):
                try:
                    values.append(parse(row, reads.take(place)))
                except (FormatError, MemoryError, OSError) as error:
                    values.append(Unreadable(error.with_traceback(None)))
            return values

        super().__init__(field, read_values)
        self.ranges = ranges
        self.name = name


def run_reads(reads: SharedReads) -> None:
    """Files in the page cache are read quickest by one thread; those on a slow disk, by many at once."""
    if not reads.run(until_slow=True):
        map_on_threads(lambda _: reads.run(), range(DISK_THREADS), DISK_THREADS)
