"""The folder in which data sets keep what is slow to get again. All of a user's processes share it.

aiotensor-<user id>/            only its user can enter it, and nothing outside it is touched
    <source>/<version>.entry    an index, a download or an unpacked table; see `Cache.entry`
    rows/                       see row_cache.py
"""

import errno
import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TypeVar

from aiotensor.errors import FormatError, add_note
from aiotensor.stores.progress import ProgressLine
from aiotensor.stores.remote import Url
from aiotensor.stores.requests import ObjectVersion
from aiotensor.system_limits import as_size

Result = TypeVar("Result")

DEFAULT_LIMIT = "20GiB"

_ENTRY = re.compile(r"[0-9a-f]{32}\.(entry|partial)")


def digest(*parts: object) -> str:
    import hashlib

    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Wait until no other thread or process holds this file. The system frees it if one is killed."""
    with open(path, "ab") as file:
        with suppress(OSError):  # a file system without locks: work may then be done twice
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if a forked child has it open too


class Cache:
    """A data set's `cache_dir=` and `cache_limit=`. Nothing is made on disk until it is needed."""

    def __init__(
        self, operation: str, cache_dir: str | os.PathLike[str] | None, limit: int | str = DEFAULT_LIMIT
    ) -> None:
        if cache_dir is None:
            cache_dir = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "aiotensor")
        if not isinstance(cache_dir, str | os.PathLike) or "://" in os.fsdecode(cache_dir):
            raise TypeError(f"{operation}: cache_dir must be the path of a folder on this machine")
        self.operation = operation
        self.cache_dir = os.path.abspath(os.path.expanduser(cache_dir))
        self.limit = as_size(operation, "cache_limit", limit)

    def folder(self, name: str) -> str:
        """Make this folder of the cache, if it is not there."""
        import tempfile

        private = os.path.join(self.cache_dir, f"aiotensor-{os.geteuid()}")
        os.makedirs(private, 0o700, exist_ok=True)
        status = os.lstat(private)
        if status.st_uid != os.geteuid():
            with tempfile.TemporaryFile(dir=private) as ours:  # a file server may know us as another user
                if os.fstat(ours.fileno()).st_uid != status.st_uid:
                    raise PermissionError(errno.EACCES, "The cache's folder belongs to another user", private)
        elif status.st_mode & 0o077:
            os.chmod(private, 0o700)
        os.makedirs(folder := os.path.join(private, name), exist_ok=True)
        return folder

    def entry(
        self,
        source: object,
        version: object,
        read: Callable[[str], Result | None],
        write: Callable[[IO[bytes]], object],
        nbytes: int = 0,
    ) -> Result:
        """What `read` makes of the path of an entry, which `write` fills first unless a sound one is there.

        An entry appears whole or not at all, and replaces the other versions of its source. Of several
        processes, one writes and the others wait.

        Args:
            source: What it is made from, and how. Only its `repr` counts, as for `version`.
            read: Gives None for an entry that is damaged. It must open the file, which may later be removed.
            nbytes: The least room that writing it takes, if that is known.
        """

        def sound_entry() -> Result | None:
            with suppress(FileNotFoundError):
                return read(path) if os.path.exists(path) else None
            return None

        try:
            folder = self.folder(digest(source))
        except OSError as error:
            raise self._blamed(error) from None
        path = os.path.join(folder, f"{digest(version)}.entry")
        if (found := sound_entry()) is not None:
            return found
        try:
            with locked(os.path.join(folder, "lock")):
                if (found := sound_entry()) is None:  # or else another process has written it meanwhile
                    self._write(path, write, nbytes)
                    found = sound_entry()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or folder in str(error.filename):
                self._blamed(error)
            raise
        if found is None:
            raise FormatError(f"{self.operation}: {path} was written, but cannot be read back")
        return found

    def _blamed(self, error: OSError) -> OSError:
        add_note(
            error, f"{self.operation}: caches in {self.cache_dir}; pass cache_dir= for a folder with room"
        )
        return error

    def _write(self, path: str, write: Callable[[IO[bytes]], object], nbytes: int) -> None:
        folder = os.path.dirname(path)
        # Older versions, which whoever has them open can still read; and what killed writers left.
        for name in filter(_ENTRY.fullmatch, os.listdir(folder)):
            with suppress(FileNotFoundError):
                os.remove(os.path.join(folder, name))
        disk = os.statvfs(folder)
        if nbytes > (free := disk.f_bavail * disk.f_frsize):
            raise OSError(errno.ENOSPC, f"{nbytes:,} bytes are needed, and only {free:,} are free", folder)
        partial = os.path.join(folder, f"{os.urandom(16).hex()}.partial")
        try:
            with open(partial, "x+b") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):  # where locks do not reach another machine, it writes its own
                os.replace(partial, path)
        finally:
            with suppress(FileNotFoundError):
                os.remove(partial)

    def download(self, url: Url, version: ObjectVersion | None = None) -> IO[bytes]:
        """A copy of the object, open for reading. Its `name` is its path.

        It is of `version`, which a listing gives, or else of the current one. With no tag, it is not reused.
        """
        wanted = version or url.version()

        def write(file: IO[bytes]) -> None:
            with ProgressLine(f"{self.operation}: downloading {url.name}", wanted.size) as progress:
                url.copy_to(file, wanted, progress.advance)

        def read(path: str) -> IO[bytes] | None:
            return open(path, "rb") if wanted.size in (-1, os.path.getsize(path)) else None

        return self.entry(
            ("download", url.identity), wanted.digest or os.urandom(8), read, write, wanted.size
        )
