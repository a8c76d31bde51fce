"""What readers and writers need from the place where bytes are kept: a file, an object store or memory."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View
from aiotensor.errors import FormatError
from aiotensor.stores.regions import Region

MAX_TABLE_BYTES = 100_000_000  # a safetensors header, as in its library; also an index, or a zip's directory


class PendingWrite(Protocol):
    """New contents for a location. Each method blocks."""

    def flush(self) -> None:
        """Do the slow part of storing them."""

    def commit(self) -> None:
        """After `flush`: see to it that they are in place."""

    def discard(self) -> None:
        """Remove whatever was written and is not in place."""


def write_now(pending: PendingWrite) -> None:
    try:
        pending.flush()
        pending.commit()
    finally:
        pending.discard()


class Identity(NamedTuple):
    store: Hashable  # None for this machine
    path: str


class Location(ABC):
    """A path or a URL, of a file or a folder. Methods that look at it block."""

    name: str  # for messages, so it holds no secret
    is_remote = False

    @property
    @abstractmethod
    def identity(self) -> Identity:
        """Equal for two spellings of one place."""

    def resolved(self) -> Self:
        """The same place, by a name that has no links and does not depend on the working directory."""
        return self

    @abstractmethod
    def inside(self, name: str) -> "Location":
        """The file of that name in this folder."""

    @abstractmethod
    def beside(self, name: str) -> "Location":
        """The file of that name in the folder that this file is in."""

    @abstractmethod
    def open(self) -> "ByteSource":
        """The file as it is now."""

    @abstractmethod
    def open_or_list(self, guesses: Iterable[str]) -> "ByteSource | list[str]":
        """The file, or the names in the folder. A web server has no lists, so `guesses` are tried in it."""

    @abstractmethod
    def pending_write(self, data: bytes) -> PendingWrite:
        """What replaces the file with `data`, in one step. Nothing is written yet."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the file."""

    def give_up(self) -> None:  # noqa: B027
        """Nobody wants the result any more, so threads that are still downloading should stop."""


class ByteSource(ABC):
    """One version of a file. A read that cannot give the bytes of that version raises."""

    path: str  # for messages
    size: int
    location: Location | None = None
    is_remote = False  # every read is a request, and `add_read` needs a `fetch` first

    @abstractmethod
    def read(self, offset: int, count: int) -> bytes:
        """`count` bytes from `offset` on, or as many as there are. It blocks."""

    def fetch(self, begin: int, end: int) -> "ByteSource":
        """A source that has these bytes at hand, under the same offsets. It blocks."""
        return self

    def add_read(self, op: OpBuilder, target: View, region: Region) -> None:
        """Let `op` copy a region that is in C order, and not empty, to `target`, converting its dtype."""
        raise TypeError(f"{self.path} must be fetched first")

    def suspend(self) -> None:  # noqa: B027
        """Give back the descriptor, if there is one, until `resume`."""

    @property
    def is_suspended(self) -> bool:
        return False

    def resume(self) -> "ByteSource":
        """The same version of the file, open again. It blocks."""
        return self

    def close(self) -> None:  # noqa: B027
        """Give back the descriptor, if there is one. Reads that have not begun may then fail."""


class MemorySource(ByteSource):
    """Bytes in memory, which stand for those of a file from `start` on."""

    def __init__(self, path: str, data: Any, start: int = 0) -> None:
        self.path = path
        self._data = np.frombuffer(data, np.uint8)
        self._start = start
        self.size = start + len(self._data)

    def read(self, offset: int, count: int) -> bytes:
        return self._data[offset - self._start :][:count].tobytes()

    def add_read(self, op: OpBuilder, target: View, region: Region) -> None:
        offset = region.offset - self._start
        op.copy(target, np.ndarray(region.shape, region.dtype, self._data, offset, region.strides))


class SeekError(OSError):
    """A parser asked for a position before the file's start, which says nothing bad about the disk."""


class SourceStream(io.BufferedIOBase):
    """A source as the file object that parsers want."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise SeekError(f"{self._source.path}: cannot seek to byte {position}")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._source.size - self._position, 0)
        count = left if size is None or size < 0 else min(size, left)
        check_table_size(self._source.path, "table of contents", count)
        data = self._source.read(self._position, count)
        self._position += count
        return data


def check_table_size(name: str, what: str, nbytes: int) -> None:
    if nbytes > MAX_TABLE_BYTES:
        raise FormatError(f"{name}: its {what} takes {nbytes} bytes, over the limit of {MAX_TABLE_BYTES}")
