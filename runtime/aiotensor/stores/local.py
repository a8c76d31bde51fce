"""Files and folders on this machine."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Self

from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View
from aiotensor._native.io.atomic_writer import TempFile
from aiotensor._native.io.mapped_file import MappedFile
from aiotensor._native.io.reader import PrivateMapping, ReadKernel, SourceFile
from aiotensor.errors import FormatError
from aiotensor.stores.leftovers import temporary_name
from aiotensor.stores.regions import Region
from aiotensor.stores.sources import ByteSource, Identity, Location


class LocalPath(Location):
    def __init__(self, path: str) -> None:
        self.name = path

    @property
    def identity(self) -> Identity:
        path = Path(self.name)
        return Identity(None, str(path.parent.resolve() / path.name))  # a link at the path is not followed

    def resolved(self) -> Self:
        return type(self)(os.path.realpath(self.name))

    def inside(self, name: str) -> "LocalPath":
        return LocalPath(os.path.join(self.name, name))

    def beside(self, name: str) -> "LocalPath":
        return LocalPath(os.path.join(os.path.dirname(self.name), name))

    def open(self) -> ByteSource:
        return FileSource(self.name, self)

    def open_or_list(self, guesses: Iterable[str]) -> ByteSource | list[str]:
        return os.listdir(self.name) if os.path.isdir(self.name) else self.open()

    def pending_write(self, data: bytes, mode_from: str | None = None) -> TempFile:
        """As a kernel, the result appends tensors to `data`. It has the permissions of the old file."""
        target = os.fsencode(self.identity.path)
        return TempFile(target, temporary_name().encode(), data, os.fsencode(mode_from or target))

    def remove(self) -> None:
        os.unlink(self.name)


class FileSource(ByteSource):
    """The file at `path`, which is `location` or holds a copy of it."""

    def __init__(self, path: str, location: Location) -> None:
        self.path = location.name
        self.location: Location = location
        self._file = SourceFile(path, location.name)
        self._can_reopen = path == location.name
        self._suspended = False
        self.size = self._file.size

    def read(self, offset: int, count: int) -> bytes:
        return self._file.read(offset, count)

    def add_read(self, op: OpBuilder, target: View, region: Region) -> None:
        op.run(ReadKernel(self._file, *region, target.dtype), target, None, 0, target.size)

    def map(self) -> PrivateMapping:
        with contextlib.closing(self.resume()) if self._suspended else contextlib.nullcontext(self) as source:
            return PrivateMapping(source._file)

    def suspend(self) -> None:
        if self._can_reopen:
            self._suspended = True
            self.close()

    @property
    def is_suspended(self) -> bool:
        return self._suspended

    def resume(self) -> "FileSource":
        source = FileSource(self.path, self.location)
        if source._file.fingerprint != self._file.fingerprint:
            source.close()
            raise FormatError(f"{self.path} changed while it was read: it is not the file that was checked")
        return source

    def close(self) -> None:
        self._file.close()


def open_regular(operation: str, path: str) -> BinaryIO:
    """Open a file for reading. Anything that cannot be mapped is refused first, since a pipe would block."""
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, f"{operation}: needs files or a glob, not a folder", path)
    if not stat.S_ISREG(mode):
        raise FormatError(f"{operation}: {path} is not a regular file; save its contents to one")
    return open(path, "rb")


def map_file(file: BinaryIO, path: str) -> MappedFile:
    """Map the whole of an open file that is not empty."""
    return MappedFile.of_descriptor(file.fileno(), os.fsencode(path))
