"""Files: a column with a file for each row."""

import itertools
import os
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Self

import numpy as np

from aiotensor._native.io.file_ranges import FileRanges
from aiotensor.batches.fetched import Encoded
from aiotensor.batches.rows import Field, Rows
from aiotensor.data.columns.base import Column
from aiotensor.data.columns.remote import RemoteEncoded
from aiotensor.dtypes import Array
from aiotensor.stores.cache import DEFAULT_LIMIT, Cache
from aiotensor.stores.paths import (
    PackedNames,
    PathLike,
    Paths,
    StorageOptions,
    as_paths,
    is_url,
    pack,
    shard_order,
)
from aiotensor.stores.remote import StoreSession, Url, without_secrets
from aiotensor.stores.requests import ObjectVersion
from aiotensor.stores.rows import RemoteFiles


class Files(Column):
    """A column of files. A batch of it is a list of their bytes, or, converted by an `Image`, a tensor.

    No file is opened until its batch is read, so one that is missing is an error in that batch's place.

    Args:
        paths: A list of paths or of URLs, whose order is kept; or a pattern such as "photos/**/*.jpg", whose
            matches are sorted as text, as by `sorted`.
        storage_options, cache_dir, cache_limit: For URLs: the keyword arguments of `obstore.store.from_url`,
            the folder of the cache, and the most bytes of fetched rows that it keeps.

    Example:
        source = {"image": at.Files(frame["path"]), "label": frame["label"].to_numpy()}
        loader = at.DataLoader(rt, source, 64, convert={"image": at.Image(224)})
    """

    _remote: RemoteFiles | None = None
    _is_of_pattern = False

    def __init__(
        self,
        paths: Paths,
        *,
        storage_options: StorageOptions = None,
        cache_dir: PathLike | None = None,
        cache_limit: int | str = DEFAULT_LIMIT,
    ) -> None:
        session, cache = StoreSession("Files", storage_options), Cache("Files", cache_dir, cache_limit)
        listed: dict[str, ObjectVersion] = {}
        found = as_paths("Files", paths, order=str, session=session, versions=listed)
        self._paths = PackedNames(pack(found))
        self._is_of_pattern = isinstance(paths, str | os.PathLike)
        if is_url(found[0]):
            self._fetch_from(session, found, listed, cache)

    def _fetch_from(
        self, session: StoreSession, urls: list[str], listed: Mapping[str, ObjectVersion], cache: Cache
    ) -> None:
        session.connect(Url(session, urls[0]))
        self._remote = RemoteFiles(session, self._paths, list(map(listed.get, urls)), cache)
        self._is_remote = True

    @classmethod
    def _of_packed(cls, paths: bytes) -> Self:
        files = cls.__new__(cls)
        files._paths = PackedNames(paths)
        return files

    @property
    def paths(self) -> list[str]:
        """The absolute path or the URL of each row, in a new list."""
        return os.fsdecode(self._paths.data).split("\0")[:-1]

    @cached_property
    def _by_number(self) -> Array:
        """The rows, sorted with the numbers in their paths as numbers."""
        keys = list(map(shard_order, self.paths))
        return np.array(sorted(range(len(keys)), key=keys.__getitem__))

    def __len__(self) -> int:
        return len(self._paths)

    def _rows(self, field: Field) -> Rows:
        if (remote := self._remote) is not None:
            return RemoteEncoded(field, remote.read, lambda row: remote.url(row).name)
        return Encoded(field, FileRanges(self._paths.data, self._paths.starts), self._paths.__getitem__)

    def __repr__(self) -> str:
        return f"Files({len(self):,} paths, from {without_secrets(self._paths[0])!r} on)"


def check_pairing(columns: Mapping[Hashable, Column]) -> None:
    """Refuse two patterns whose rows pair up in one way by text and in another by number.

    As text, 1.jpg comes before 10.jpg, but 1_mask.png after 10_mask.png.
    """
    patterns = {c: name for name, c in columns.items() if isinstance(c, Files) and c._is_of_pattern}
    for (first, _), (other, name) in itertools.pairwise(patterns.items()):
        for place in np.flatnonzero(first._by_number != other._by_number)[:1]:
            row, own = first._by_number[place], other._by_number[place]
            paths = other._paths[row], first._paths[row], other._paths[own]
            raise ValueError(
                "Files: sorted as text, column {!r} pairs {} with {}, but by their numbers that goes with "
                "{}. Pass lists of paths that are in step".format(name, *map(without_secrets, paths))
            )
