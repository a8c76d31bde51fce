"""Finds the mapped file that an Arrow buffer lies in, so that a change to it is an error, not a crash."""

import os
from bisect import bisect_right, insort
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np

from aiotensor._native.io.mapped_file import MappedFile
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.stores.local import map_file

_start_of = attrgetter("start")


class _Region(NamedTuple):
    """Addresses at which the file `path` is mapped, from its byte `offset` on."""

    start: int
    stop: int
    path: str
    offset: int


class ArrowMemory:
    """The files under one table's buffers."""

    def __init__(self) -> None:
        self._regions: list[_Region] = []
        self._files: dict[str, MappedFile] = {}

    @classmethod
    def of_process(cls) -> "ArrowMemory":
        """For a table that another library may have mapped, as Hugging Face's datasets does.

        Arrow does not say which file a buffer came from, but Linux does.
        """
        memory = cls()
        if os.path.exists("/proc/self/maps"):
            with open("/proc/self/maps", "rb") as maps:
                for line in maps:
                    addresses, access, offset, _, _, *name = line.rstrip(b"\n").split(maxsplit=5)
                    if access.startswith(b"r--") and name and name[0].startswith(b"/"):
                        start, stop = (int(address, 16) for address in addresses.split(b"-"))
                        memory._regions.append(_Region(start, stop, os.fsdecode(name[0]), int(offset, 16)))
        return memory

    def add(self, file: MappedFile, path: str, whole: Any) -> None:
        """Note a file that we mapped ourselves. `whole` is an Arrow buffer on all of it."""
        key = f"{path}:{whole.address}"  # a path may be given twice, and be replaced in between
        self._files[key] = file
        insort(self._regions, _Region(whole.address, whole.address + whole.size, key, 0), key=_start_of)

    def place(self, buffer: Any) -> Array:
        """The bytes of a buffer, which may be None. If they lie in a file, the array is on a MappedFile."""
        if buffer is None or not buffer.size:
            return np.empty(0, np.uint8)
        address = buffer.address
        index = bisect_right(self._regions, address, key=_start_of) - 1
        if index < 0 or address >= (region := self._regions[index]).stop:
            return np.frombuffer(buffer, np.uint8)
        if region.path not in self._files:
            if not os.path.isfile(region.path):  # deleted or replaced, so nobody will write it again
                return np.frombuffer(buffer, np.uint8)
            self._files[region.path] = _map_again(region.path)
        file, offset = self._files[region.path], region.offset + address - region.start
        if offset + buffer.size > len(memoryview(file)):
            raise _truncated(region.path)
        return np.ndarray(buffer.size, np.uint8, cast(Any, file), offset)


def _map_again(path: str) -> MappedFile:
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise _truncated(path)
        return map_file(file, path)


def _truncated(path: str) -> FormatError:
    return FormatError(f"Table: {path} was truncated after it was mapped; open the table again")
