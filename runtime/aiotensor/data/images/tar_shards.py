"""TarShards: tar files in WebDataset's layout, as a column for each ending."""

import json
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from aiotensor._native.images.file_ranges import ByteReads, FileRanges
from aiotensor._native.images.tar_index import NO_LABEL
from aiotensor.data.columns.arrays import ArrayColumn
from aiotensor.data.columns.base import (
    Column,
    ColumnPart,
    ColumnReader,
    FieldConversion,
    Samples,
    ValueReader,
)
from aiotensor.data.images.files import StoredColumn
from aiotensor.data.images.tar_index import TarIndex
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.stores.paths import PackedNames, Paths, as_paths

_KEY = "__key__"


def _kind(ending: str) -> str:
    return ending.rpartition(".")[2]


class _Members(StoredColumn):
    """Each sample's member with the first of `endings` that it has."""

    def __init__(self, index: TarIndex, endings: list[str]) -> None:
        self._index = index
        self._endings = endings
        entries = np.concatenate([index.entries_of(ending) for ending in endings])
        # Only the samples that have one are listed, so a stray file's column takes no room.
        self._samples, first = np.unique(index.samples[entries], return_index=True)
        self._found = entries[first]

    def __len__(self) -> int:
        return len(self._index.keys)

    def _ranges(self) -> FileRanges:
        return self._index.ranges()

    def _name(self, entry: int) -> str:
        return self._index.name_of(entry)

    def _for_pillow(self, entry: int) -> memoryview:
        reads = ByteReads(self._ranges(), np.array([entry], np.int64))
        reads.run()
        return memoryview(reads.take(0))

    def _entries(self, rows: Array) -> tuple[Array, dict[int, Exception]]:
        if len(self._found) == len(self):
            return self._found[rows], {}
        nearest = self._samples.searchsorted(rows).clip(max=len(self._samples) - 1)
        lacking = np.flatnonzero(self._samples[nearest] != rows).tolist()
        return self._found[nearest], {place: self._lacks(rows[place]) for place in lacking}

    def _lacks(self, row: int) -> FormatError:
        return FormatError(
            f"TarShards: the sample {self._index.keys[row]!r} in {self._index.path_of(row)} has no "
            f"{' or '.join(map(repr, self._endings))} member; {len(self) - len(self._found):,} of "
            f"{len(self):,} samples have none. Pass on_error= to skip those, or load only the columns that "
            "you need, as in {'image': shards['jpg']}. shards['jpg;png'] takes whichever one a sample has"
        )

    def _parse(self, entry: int, data: bytes) -> Any:
        kind = _kind(self._index.ending_of(entry))
        try:
            return data.decode("utf-8-sig") if kind == "txt" else json.loads(data) if kind == "json" else data
        except (ValueError, RecursionError) as error:
            expected = "UTF-8 text" if kind == "txt" else "valid JSON"
            raise FormatError(f"TarShards: {self._name(entry)} is not {expected}: {error}") from None

    def __repr__(self) -> str:
        return f"<column {';'.join(self._endings)!r} of {len(self):,} samples in tar files>"


class _Labels(_Members):
    """Class labels, which were read with the headers."""

    def _reader(self, field: Hashable, conversion: FieldConversion | None, shuffled: bool) -> ColumnReader:
        labels = np.full(len(self), NO_LABEL, np.int64)
        labels[self._samples] = self._index.labels[self._found]
        reader = ArrayColumn([labels])._reader(field, conversion, shuffled)
        return _CheckedLabels(self, reader) if (labels == NO_LABEL).any() else reader

    def _errors(self, rows: Array) -> dict[int, Exception]:
        entries, errors = self._entries(rows)
        for place in np.flatnonzero(self._index.labels[entries] == NO_LABEL).tolist():
            message = (
                f"TarShards: {self._name(entries[place])} does not hold one integer; give a label that is "
                "text the ending .txt"
            )
            errors.setdefault(place, FormatError(message))
        return errors


class _CheckedLabels(ColumnReader):
    def __init__(self, column: _Labels, reader: ColumnReader) -> None:
        self._column = column
        self._reader = reader

    def read(self, samples: Samples, careful: bool) -> ColumnPart:
        errors = self._column._errors(samples.rows())
        return ColumnPart(None, errors=errors) if errors else self._reader.read(samples, careful)


class _Keys(Column):
    def __init__(self, keys: PackedNames) -> None:
        self._keys = keys

    def __len__(self) -> int:
        return len(self._keys)

    def _reader(self, field: Hashable, conversion: FieldConversion | None, shuffled: bool) -> ColumnReader:
        return ValueReader(field, lambda rows: [self._keys[row] for row in rows.tolist()], conversion)


class TarShards(Mapping[str, Column]):
    """Uncompressed tar files in WebDataset's layout, as a column for each ending, and "__key__".

    The members 0001.jpg and 0001.cls make the sample with the key "0001". "cls" is an integer, "txt" is
    text, "json" is parsed, and any other ending is bytes. `shards["jpg;png"]` is a column of whichever of
    those a sample has. The headers are read once, here, so a loader shuffles across all the files.

    Args:
        paths: A path, a pattern such as "train-*.tar" or "train-{000..146}.tar", or a list of those.

    Raises:
        FormatError: A file is compressed, truncated or damaged.

    Example:
        shards = at.TarShards("train-*.tar")
        source = {"image": shards["jpg"], "label": shards["cls"]}
        loader = at.DataLoader(rt, source, 256, shuffle=True, convert={"image": at.Image(224)})
    """

    def __init__(self, paths: Paths) -> None:
        self._index = TarIndex(as_paths("TarShards", paths, all_patterns=True))
        self._columns: dict[str, Column] = {_KEY: _Keys(self._index.keys)}

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            wanted = [name] if name in self._index.endings else str(name).lower().split(";")
            if not (endings := [ending for ending in wanted if ending in self._index.endings]):
                raise KeyError(f"TarShards: no member ends in {name!r}; the columns are {list(self)!r:.300}")
            are_labels = all(_kind(ending) == "cls" for ending in endings)
            self._columns[name] = (_Labels if are_labels else _Members)(self._index, endings)
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter([_KEY, *self._index.endings])

    def __len__(self) -> int:
        return 1 + len(self._index.endings)

    def __repr__(self) -> str:
        return (
            f"TarShards({len(self._index.keys):,} samples in {len(self._index.paths):,} files, with the "
            f"endings {self._index.endings!r:.300})"
        )
