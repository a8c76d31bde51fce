"""One version of one of a table's files, on this machine: the user's own, or a download in the cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, BinaryIO

from aiotensor.errors import FormatError
from aiotensor.extras import require
from aiotensor.stores.advice import SAMPLE_BYTES
from aiotensor.stores.cache import Cache
from aiotensor.stores.local import open_regular
from aiotensor.stores.progress import ProgressLine
from aiotensor.stores.remote import MOST_REQUESTS, Url
from aiotensor.stores.requests import ObjectVersion
from aiotensor.threads import map_on_threads

_TAIL_BYTES = 4096
_DOWNLOADS = 8  # at once


def _version_of(file: BinaryIO) -> tuple[int, int, int, int, bytes]:
    # Copying can keep a file's size and mtime, but not its ctime. The tail is for coarse clocks.
    status = os.fstat(file.fileno())
    tail = os.pread(file.fileno(), _TAIL_BYTES, max(status.st_size - _TAIL_BYTES, 0))
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, tail


class TableFile:
    """`name` is the user's path or URL, for messages. `identity` is what the cache knows it by."""

    def __init__(self, name: str, path: str, identity: object) -> None:
        self.name, self.path, self.identity = name, path, identity
        with open_regular("Table", path) as file:
            self.version = _version_of(file)
            self.size = os.fstat(file.fileno()).st_size
            self.start = file.read(SAMPLE_BYTES)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Leaving raises if the file has changed, since what was read may then be of two versions."""
        with open_regular("Table", self.path) as file:
            try:
                yield file
            finally:
                if _version_of(file) != self.version:
                    raise FormatError(f"Table: {self.name} changed while it was read; open the table again")

    @property
    def is_whole_stream(self) -> bool:
        """Whether it ends as the Arrow streams that we write do."""
        return self.version[-1].endswith(b"\xff\xff\xff\xff\0\0\0\0")


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turn what pyarrow says of a bad file into a FormatError."""
    pa = require("Table", "pyarrow")
    try:
        yield
    except pa.ArrowNotImplementedError as error:
        raise FormatError(f"Table: pyarrow cannot read {name}: {str(error)[:300]}") from None
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno is not None:  # the system's, not the parser's
            raise
        raise FormatError(f"Table: {name} is damaged or truncated: {str(error)[:300]}") from None


def download_all(urls: list[Url], cache: Cache) -> list[TableFile]:
    versions = map_on_threads(Url.version, urls, MOST_REQUESTS)
    with ProgressLine("Table: downloading", sum(version.size for version in versions)) as progress:
        pairs = list(zip(urls, versions, strict=True))
        return map_on_threads(lambda pair: _download(*pair, cache, progress), pairs, _DOWNLOADS)


def _download(url: Url, version: ObjectVersion, cache: Cache, progress: ProgressLine) -> TableFile:
    import hashlib
    import shutil
    import tempfile

    source = "table", url.identity

    def read(path: str) -> TableFile | None:
        file = TableFile(url.name, path, source)
        return file if version.size in (-1, file.size) else None

    def fetch(file: IO[bytes]) -> None:
        url.copy_to(file, version, progress.advance)

    if version.digest:
        return cache.entry(source, version.digest, read, fetch, version.size)
    # The server does not say which version it has, so the contents must.
    with tempfile.TemporaryFile(dir=cache.folder("temporary")) as copy:
        fetch(copy)
        copy.seek(0)
        contents = hashlib.file_digest(copy, "sha256").digest()
        copy.seek(0)
        return cache.entry(source, contents, read, lambda file: shutil.copyfileobj(copy, file))
