"""The index of a set of tar files: where each member lies, and which sample and ending it belongs to."""

import os

import numpy as np

from aiotensor._native.io.file_ranges import MEMBER, FileRanges
from aiotensor._native.io.tar_index import MOST_ENDINGS, index_tar
from aiotensor.batches.fetched import DISK_THREADS
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.stores.advice import SAMPLE_BYTES, TAR, advice_for_start
from aiotensor.stores.local import open_regular
from aiotensor.stores.paths import PackedNames, pack
from aiotensor.threads import map_on_threads


def _index_one(path: str) -> tuple[Array, bytes, list[str]]:
    with open_regular("TarShards", path) as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            raise FormatError(f"TarShards: {path} is empty. Copy it again, or leave it out")
        try:
            return index_tar(file.fileno(), size, path)
        except FormatError:
            if advice := advice_for_start(file.read(SAMPLE_BYTES), TAR):
                raise FormatError(f"TarShards: {path} is not a tar file: {advice}") from None
            raise


class TarIndex:
    """An entry is one member. `members`, `samples`, `ending_numbers` and `labels` have a row for each."""

    def __init__(self, paths: list[str]) -> None:
        shards = map_on_threads(_index_one, paths, DISK_THREADS)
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
