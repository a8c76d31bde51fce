"""TarShards: tar files in WebDataset's layout, as a column for each ending."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aiotensor._native.io.tar_index import NO_LABEL
from aiotensor.batches.fetched import Encoded, Values
from aiotensor.batches.rows import Checked, Field, Reordered, Rows
from aiotensor.batches.stored import Dense
from aiotensor.data.columns.base import Column
from aiotensor.data.columns.tar_index import TarIndex
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.stores.paths import PackedNames, Paths, as_paths

_KEY = "__key__"


def _kind(ending: str) -> str:
    return ending.rpartition(".")[2]


class _Members(Column):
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

    def _entries(self) -> Array:
        """The index's entry for each row, or -1."""
        if len(self._found) == len(self):
            return self._found
        entries = np.full(len(self), -1, np.int64)
        entries[self._samples] = self._found
        return entries

    def _rows(self, field: Field) -> Rows:
        entries = self._entries()
        rows = Reordered.selection(
            Encoded(field, self._index.ranges(), self._index.name_of, self._parse), entries
        )
        return self._checked(rows, entries, entries < 0)

    def _checked(self, rows: Rows, entries: Array, is_bad: Array) -> Rows:
        def errors(asked: Array) -> dict[int, Exception]:
            places = np.flatnonzero(is_bad[asked]).tolist()
            return {place: self._error(asked[place], entries[asked[place]]) for place in places}

        return Checked(rows, errors) if is_bad.any() else rows

    def _error(self, row: int, entry: int) -> FormatError:
        if entry >= 0:
            return FormatError(
                f"TarShards: {self._index.name_of(entry)} does not hold one integer; give a label that is "
                "text the ending .txt"
            )
        advice = self._index.dotted_advice(self._endings) or (
            ". Pass on_error= to skip those, or load only the columns that you need, as in "
            "{'image': shards['jpg']}. shards['jpg;png'] takes whichever one a sample has"
        )
        return FormatError(
            f"TarShards: the sample {self._index.keys[row]!r} in {self._index.path_of(row)} has no "
            f"{' or '.join(map(repr, self._endings))} member; {len(self) - len(self._found):,} of "
            f"{len(self):,} samples have none{advice}"
        )

    def _parse(self, entry: int, data: bytes) -> Any:
        kind = _kind(self._index.ending_of(entry))
        try:
            return data.decode("utf-8-sig") if kind == "txt" else json.loads(data) if kind == "json" else data
        except (ValueError, RecursionError) as error:
            expected = "UTF-8 text" if kind == "txt" else "valid JSON"
            raise FormatError(f"TarShards: {self._index.name_of(entry)} is not {expected}: {error}") from None

    def __repr__(self) -> str:
        return f"<column {';'.join(self._endings)!r} of {len(self):,} samples in tar files>"


class _Labels(_Members):
    """Class labels, which were read with the headers."""

    def _rows(self, field: Field) -> Rows:
        entries = self._entries()
        labels = np.where(entries < 0, NO_LABEL, self._index.labels[entries])
        return self._checked(Dense(field, [labels]), entries, labels == NO_LABEL)


class _Keys(Column):
    def __init__(self, keys: PackedNames) -> None:
        self._keys = keys

    def __len__(self) -> int:
        return len(self._keys)

    def _rows(self, field: Field) -> Rows:
        return Values(field, lambda rows: [self._keys[row] for row in rows.tolist()], is_text=True)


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
                raise KeyError(
                    f"TarShards: no member ends in {name!r}; the columns are {list(self)!r:.300}"
                    f"{self._index.dotted_advice(wanted)}"
                )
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
