"""The index of a set of tar files: where each member lies, and which sample and ending it belongs to."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from aiotensor._native.io.file_ranges import MEMBER, FileRanges
from aiotensor._native.io.tar_index import FOUND, MOST_ENDINGS, fingerprint
from aiotensor.data.columns.tar_scans import INDEX_AGAIN, TarScan, TarShard
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.stores.cache import Cache
from aiotensor.stores.paths import PackedNames, pack
from aiotensor.stores.rows import RemoteRanges

_HEADER_BYTES = 512


class TarIndex:
    """An entry is one member. `members`, `samples`, `ending_numbers` and `labels` have a row for each."""

    def __init__(self, paths: list[str], shards: Sequence[TarScan]) -> None:
        self.paths = PackedNames(pack(paths))
        self.keys = PackedNames(b"".join(keys for _, keys, _ in shards))
        self.endings = list(dict.fromkeys(ending for _, _, endings in shards for ending in endings))
        if not self.endings:
            raise FormatError(f"TarShards: {paths[0]} has no samples; members must be named like 0001.jpg")
        if len(self.endings) > MOST_ENDINGS:
            raise FormatError(
                f"TarShards: the members have more than {MOST_ENDINGS:,} different endings, such as "
                f"{self.endings[-1]!r:.100}. An ending begins at the first dot of a file's name, so rename "
                "the files to have no other"
            )
        count = sum(len(found) for found, _, _ in shards)
        self.members = np.empty(count, MEMBER)
        self.samples = np.empty(count, np.int64)
        self.ending_numbers = np.empty(count, np.uint16)
        self.labels = np.empty(count, np.int64)
        numbers = {ending: number for number, ending in enumerate(self.endings)}
        first_entry = first_sample = 0
        for file, (found, keys, endings) in enumerate(shards):
            entries = slice(first_entry, first_entry + len(found))
            for name in ("offset", "size", "fingerprint"):
                self.members[name][entries] = found[name]
            self.members["file"][entries] = file
            self.samples[entries] = found["sample"].astype(np.int64) + first_sample
            self.ending_numbers[entries] = np.array([numbers[e] for e in endings], np.uint16)[found["ending"]]
            self.labels[entries] = found["label"]
            first_entry += len(found)
            first_sample += keys.count(0)
        self._ends = np.cumsum([keys.count(0) for _, keys, _ in shards])

    def scans(self) -> list[TarScan]:
        """What it was made of."""
        firsts = self.members["file"].searchsorted(np.arange(len(self.paths) + 1))
        starts, scans = [0, *self._ends.tolist()], []
        for file in range(len(self.paths)):
            entries = slice(firsts[file], firsts[file + 1])
            found = np.zeros(entries.stop - entries.start, FOUND)
            for name in ("offset", "size", "fingerprint"):
                found[name] = self.members[name][entries]
            found["sample"], found["label"] = self.samples[entries] - starts[file], self.labels[entries]
            numbers, found["ending"] = np.unique(self.ending_numbers[entries], return_inverse=True)
            keys = self.keys.data[self.keys.starts[starts[file]] : self.keys.starts[starts[file + 1]]]
            scans.append(TarScan(found, keys, [self.endings[number] for number in numbers]))
        return scans

    def ranges(self) -> FileRanges:
        return FileRanges(self.paths.data, self.paths.starts, self.members)

    def entries_of(self, ending: str) -> Array:
        return np.flatnonzero(self.ending_numbers == self.endings.index(ending))

    def dotted_advice(self, wanted: list[str]) -> str:
        """A sentence for errors, if some members lack a `wanted` ending only since their names have dots."""
        suffixes = tuple(f".{ending}" for ending in wanted)
        if (dotted := next((ending for ending in self.endings if ending.endswith(suffixes)), None)) is None:
            return ""
        example = self.name_of(self.entries_of(dotted)[0])
        return (
            f". An ending begins at the first dot of a name, so {example} has the ending {dotted!r}; if that "
            "is not meant, rename the files to have no other dot"
        )

    def ending_of(self, entry: int) -> str:
        return self.endings[int(self.ending_numbers[entry])]

    def path_of(self, sample: int) -> str:
        return self.paths[int(self._ends.searchsorted(sample, "right"))]

    def name_of(self, entry: int) -> str:
        sample = self.samples[entry]
        return f"{self.keys[sample]}.{self.ending_of(entry)} in {self.path_of(sample)}"


class RemoteMembers:
    """Fetches the members of shards behind URLs.

    An index that was made from copies of the shards may not fit them. With `checks_headers`, each member's
    header is fetched too, and compared with the index's, as it always is on disk.
    """

    def __init__(
        self, index: TarIndex, shards: Sequence[TarShard], checks_headers: bool, cache: Cache
    ) -> None:
        self._index = index
        self._header_bytes = _HEADER_BYTES * checks_headers
        objects = [(shard.url, shard.version) for shard in shards if shard.url and shard.version]
        layout = self._header_bytes, zlib.crc32(index.members.view(np.uint8).data)
        self._ranges = RemoteRanges(objects, layout, cache)

    def read(self, entries: Array) -> list[Any]:
        members = self._index.members[entries]
        begins = members["offset"] - self._header_bytes
        found = self._ranges.read(entries, members["file"], begins, members["offset"] + members["size"])
        if not self._header_bytes:
            return found
        for member, data in zip(members, found, strict=True):
            if fingerprint(data) != member["fingerprint"]:
                raise FormatError(
                    f"TarShards: {self._index.paths[member['file']]} is not the shard that the index was "
                    f"made from. {INDEX_AGAIN}"
                )
        return [memoryview(data)[self._header_bytes :] for data in found]
