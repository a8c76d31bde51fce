"""TarShards: tar files in WebDataset's layout, as a column for each ending."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from aiotensor._native.io.tar_index import NO_LABEL
from aiotensor.batches.fetched import Encoded, Values
from aiotensor.batches.listed import Unreadable
from aiotensor.batches.rows import Checked, Field, Reordered, Rows
from aiotensor.batches.stored import Dense
from aiotensor.data.columns import tar_scans
from aiotensor.data.columns.base import Column
from aiotensor.data.columns.remote import RemoteEncoded
from aiotensor.data.columns.tar_index import RemoteMembers, TarIndex
from aiotensor.data.columns.tar_scans import TarShard
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.stores.advice import SAMPLE_BYTES, TAR, advice_for_start
from aiotensor.stores.cache import DEFAULT_LIMIT, Cache
from aiotensor.stores.paths import PackedNames, PathLike, Paths, StorageOptions, as_location, as_paths, is_url
from aiotensor.stores.remote import StoreSession, Url
from aiotensor.stores.rows import at_once, first_bytes
from aiotensor.stores.sources import write_now

_KEY = "__key__"


def _kind(ending: str) -> str:
    return ending.rpartition(".")[2]


class _Members(Column):
    """Each sample's member with the first of `endings` that it has."""

    def __init__(self, index: TarIndex, endings: list[str], remote: RemoteMembers | None) -> None:
        self._index = index
        self._remote = remote
        self._is_remote = remote is not None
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

    def _stored(self, field: Field) -> Values:
        """With a row for each entry of the index."""
        if self._remote is None:
            return Encoded(field, self._index.ranges(), self._index.name_of, self._parse)
        return RemoteEncoded(field, self._remote.read, self._index.name_of, self._parse)

    def _rows(self, field: Field) -> Rows:
        entries = self._entries()
        return self._checked(Reordered.selection(self._stored(field), entries), entries, entries < 0)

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


class _CopiedLabels(_Labels):
    """Labels from an index that was made of a copy, since when they may have been corrected.

    Nothing else need show that: a writer that gives all members one time leaves every header as it was.
    """

    def _rows(self, field: Field) -> Rows:
        entries, stored, labels = self._entries(), self._stored(field), self._index.labels

        def compare(asked: Array) -> dict[int, Exception]:
            found = entries[asked]
            found = found[(found >= 0) & (labels[found] != NO_LABEL)]
            for entry, data in zip(found.tolist(), stored.read_values(found), strict=True):
                if isinstance(data, Unreadable):
                    raise data.error
                with suppress(ValueError):
                    if int(data.decode("utf-8-sig")) == labels[entry]:
                        continue
                raise FormatError(
                    f"TarShards: {self._index.name_of(entry)} has changed since the index was saved. "
                    f"{tar_scans.INDEX_AGAIN}"
                )
            return {}

        return Checked(super()._rows(field), compare, blocks=True)


class _Keys(Column):
    def __init__(self, keys: PackedNames) -> None:
        self._keys = keys

    def __len__(self) -> int:
        return len(self._keys)

    def _rows(self, field: Field) -> Rows:
        return Values(field, lambda rows: [self._keys[row] for row in rows.tolist()], is_text=True)


def _remote_shard(url: Url) -> TarShard:
    version, start = first_bytes(url, SAMPLE_BYTES)
    if advice := advice_for_start(bytes(start), TAR):  # before it is downloaded
        raise FormatError(f"TarShards: {url.name} is not a tar file: {advice}")
    return TarShard(url.name, version.size, url, version)


class TarShards(Mapping[str, Column]):
    """Uncompressed tar files in WebDataset's layout, as a column for each ending, and "__key__".

    The members 0001.jpg and 0001.cls make the sample with the key "0001". "cls" is an integer, "txt" is
    text, "json" is parsed, and any other ending is bytes. `shards["jpg;png"]` is a column of whichever of
    those a sample has. The headers are read once, here, so a loader shuffles across all the files. Behind
    a URL that takes a download of each shard, and the result is cached.

    Args:
        paths: A path or a URL, a pattern such as "train-*.tar" or "train-{000..146}.tar", or a list of those.
        index: What `save_index` wrote, so that the shards need not be read now. It may have more of them.
        storage_options, cache_dir, cache_limit: For URLs: the keyword arguments of `obstore.store.from_url`,
            the folder of the cache, and the most bytes of fetched rows that it keeps.

    Raises:
        FormatError: A file is compressed, truncated or damaged.

    Example:
        shards = at.TarShards("train-*.tar")
        source = {"image": shards["jpg"], "label": shards["cls"]}
        loader = at.DataLoader(rt, source, 256, shuffle=True, convert={"image": at.Image(224)})
    """

    def __init__(
        self,
        paths: Paths,
        *,
        index: PathLike | None = None,
        storage_options: StorageOptions = None,
        cache_dir: PathLike | None = None,
        cache_limit: int | str = DEFAULT_LIMIT,
    ) -> None:
        self._session = session = StoreSession("TarShards", storage_options)
        cache = Cache("TarShards", cache_dir, cache_limit)
        found = as_paths("TarShards", paths, all_patterns=True, session=session)
        if is_url(found[0]):
            self._shards = at_once(_remote_shard, [Url(session, url) for url in found])
        else:
            self._shards = [TarShard(path, os.path.getsize(path)) for path in found]
        if index is None:
            scans, is_exact = tar_scans.scan_shards(self._shards, cache), True
        else:
            scans, is_exact = tar_scans.read_index(
                as_location("TarShards", index, storage_options), self._shards
            )
        self._index = TarIndex([shard.name for shard in self._shards], scans)
        self._is_exact = is_exact
        self._remote = (
            RemoteMembers(self._index, self._shards, not is_exact, cache) if is_url(found[0]) else None
        )
        self._columns: dict[str, Column] = {_KEY: _Keys(self._index.keys)}

    def save_index(self, path: PathLike) -> None:
        """Write the index to a path or a store's URL, for `index=`. It also serves copies of the shards.

        A URL is reached with this object's `storage_options`. It blocks, and replaces the file in one step.
        """
        location = as_location("save_index", path, self._session.options)
        if isinstance(location, Url) and location.is_web:
            raise ValueError(f"save_index: {location.name} can only be read; save to a path or a store's URL")
        data = tar_scans.encode_index(self._shards, self._index.scans(), self._is_exact)
        write_now(location.pending_write(data))

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            wanted = [name] if name in self._index.endings else str(name).lower().split(";")
            if not (endings := [ending for ending in wanted if ending in self._index.endings]):
                raise KeyError(
                    f"TarShards: no member ends in {name!r}; the columns are {list(self)!r:.300}"
                    f"{self._index.dotted_advice(wanted)}"
                )
            if any(_kind(ending) != "cls" for ending in endings):
                self._columns[name] = _Members(self._index, endings, self._remote)
            elif self._is_exact:
                self._columns[name] = _Labels(self._index, endings, None)
            else:
                self._columns[name] = _CopiedLabels(self._index, endings, self._remote)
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
