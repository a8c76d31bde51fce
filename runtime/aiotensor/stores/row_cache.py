"""The rows of one data set that have been fetched, within the cache's limit.

`<name>.rows` holds them end to end, as they came. `<name>.slots` is sparse, and has a slot at each row's
number that says where the row is. A checksum covers both, so whatever a kill, a power cut or an eviction
leaves is either the right row or none. So reading takes no lock, and nothing is flushed.
"""

import errno
import fcntl
import logging
import os
import re
import struct
import weakref
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from aiotensor.stores.cache import Cache, digest, locked

_SLOT = struct.Struct("<QQQI4x")  # the offset and the size, the digest of the object's version, the checksum
_OURS = re.compile(r"([0-9a-f]{32})\.(rows|slots)")
_PAGE = 4096
_LEFT_FREE = 1 << 30  # for checkpoints, which often go to the same disk; or a twentieth of a small one


class RowCache:
    """A failure of the disk is logged, and only ends the keeping. Any thread may call the methods."""

    def __init__(self, cache: Cache, data_set: object) -> None:
        self._limit = cache.limit
        self._name = digest(data_set)
        self._cache = cache
        self._files: list[int] = []
        self._is_keeping = cache.limit > 0
        weakref.finalize(self, _close, self._files)
        if self._is_keeping:
            try:
                self._open()
            except OSError as error:
                self._stop_keeping(error)

    def _open(self) -> None:
        self._folder = self._cache.folder("rows")
        self._lock = os.path.join(self._folder, "lock")
        with locked(self._lock):
            for ending in ("rows", "slots"):
                self._files.append(os.open(self._path(self._name, ending), os.O_RDWR | os.O_CREAT, 0o600))
            with suppress(OSError):
                fcntl.flock(self._files[0], fcntl.LOCK_SH)  # shows that it is in use
            os.utime(self._files[0])

    def _path(self, name: str, ending: str) -> str:
        return os.path.join(self._folder, f"{name}.{ending}")

    def _stop_keeping(self, error: OSError) -> None:
        if self._is_keeping:
            self._is_keeping = False
            logging.getLogger("aiotensor").warning(
                "%s: no more rows are kept in %s (%s), so they are fetched in every epoch. Pass cache_dir= "
                "for another folder", self._cache.operation, self._cache.cache_dir, error.strerror,
            )  # fmt: skip

    def has(self, row: int) -> bool:
        """Whether some version of the row seems to be kept."""
        return self._slot(row)[2] != 0

    def _slot(self, row: int) -> tuple[int, ...]:
        with suppress(OSError, IndexError, struct.error):
            return _SLOT.unpack(os.pread(self._files[1], _SLOT.size, row * _SLOT.size))
        return 0, 0, 0, 0

    def get(self, row: int, version: int) -> memoryview | None:
        return self.get_all({row: version})[row]

    def get_all(self, versions: Mapping[int, int]) -> dict[int, memoryview | None]:
        """Each row in its version, or None. They share one buffer, which takes far fewer page faults."""
        found: dict[int, memoryview | None] = dict.fromkeys(versions)
        with suppress(OSError, IndexError):
            end = os.fstat(self._files[0]).st_size
            slots = [(row, *self._slot(row)) for row, version in versions.items() if version]
            slots = [slot for slot in slots if slot[3] == versions[slot[0]] and slot[1] + slot[2] <= end]
            free = np.empty(sum(slot[2] for slot in slots), np.uint8).data
            for row, offset, size, version, checksum in slots:
                data, free = free[:size], free[size:]
                os.preadv(self._files[0], [data], offset)
                if _checksum(row, version, data) == checksum:
                    found[row] = data
        return found

    def keep(self, rows: Iterable[tuple[int, int, Any]]) -> None:
        """Add as many as fit. Each is a row's number, the digest of its object's version, and its bytes."""
        if not (self._is_keeping and (rows := [row for row in rows if row[1]])):
            return
        try:
            with locked(self._lock):
                room = self._make_room(sum(len(data) + _PAGE for _, _, data in rows))
                offset = os.fstat(self._files[0]).st_size
                for row, version, data in rows:
                    if (room := room - len(data) - _PAGE) < 0:  # its slot may be the first on a page
                        break
                    if self.get(row, version) is None:  # another rank may have kept it meanwhile
                        os.pwrite(self._files[0], data, offset)
                        slot = _SLOT.pack(offset, len(data), version, _checksum(row, version, data))
                        os.pwrite(self._files[1], slot, row * _SLOT.size)
                        offset += len(data)
        except OSError as error:
            self._stop_keeping(error)

    def _make_room(self, wanted: int) -> int:
        """Data sets that nobody has open give way, oldest first. Returns the bytes that may be added."""
        with os.scandir(self._folder) as entries:
            files = {
                found.groups(): entry.stat() for entry in entries if (found := _OURS.fullmatch(entry.name))
            }
        # Some file systems count a file's blocks only once they have been written out.
        sizes = {
            key: status.st_blocks * 512 if key[1] == "slots" else status.st_size
            for key, status in files.items()
        }
        room = self._limit - sum(sizes.values())
        for name, ending in sorted(files, key=lambda key: files[key].st_mtime_ns):
            if room < wanted and ending == "rows" and name != self._name:
                room += self._evict(name, files[name, ending], wanted - room, sizes.get((name, "slots"), 0))
        disk = os.statvfs(self._folder)
        if disk.f_bavail * disk.f_frsize - min(room, wanted) < min(
            _LEFT_FREE, disk.f_blocks * disk.f_frsize // 20
        ):
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        return room

    def _evict(self, name: str, status: os.stat_result, wanted: int, slot_bytes: int) -> int:
        with open(self._path(name, "rows"), "r+b") as file:
            with suppress(OSError):  # a file system without locks
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return 0
            if status.st_size > wanted:
                file.truncate(status.st_size - wanted)
                os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))  # it is still the oldest
                return wanted
        for ending in ("slots", "rows"):
            with suppress(FileNotFoundError):
                os.remove(self._path(name, ending))
        return status.st_size + slot_bytes


def _checksum(row: int, version: int, data: Any) -> int:
    return zlib.crc32(data, zlib.crc32(struct.pack("<QQ", row, version)))


def _close(files: list[int]) -> None:
    for descriptor in files:
        os.close(descriptor)
