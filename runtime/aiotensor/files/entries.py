"""What the formats have in common: where a tensor lies in a file, and the checks of a header's claims."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from aiotensor.arguments import MOST_BYTES, MOST_DIMENSIONS, Shape
from aiotensor.dtypes import DType
from aiotensor.errors import FormatError
from aiotensor.stores.regions import Region, dense_strides
from aiotensor.stores.sources import ByteSource

_MOST_HINTS = 5  # each compares a name with all the others


@dataclass(frozen=True, slots=True)
class Entry:
    """One tensor in a file. `dtype` is in this machine's byte order, and `swapped` says the file's is not."""

    source: ByteSource
    name: str
    shape: Shape
    dtype: DType
    offset: int
    swapped: bool = False
    fortran_order: bool = False
    # For a member of an archive: yields its bytes in blocks of the given size, then checks their checksum.
    blocks: Callable[[int], Iterator[bytes]] | None = None
    compressed: bool = False  # only `blocks` can read it
    # For a tensor that several ranks saved: each piece, after the indices at which it starts.
    pieces: tuple[tuple[Shape, "Entry"], ...] = ()

    @property
    def region(self) -> Region:
        dtype = self.dtype.newbyteorder() if self.swapped else self.dtype
        shape = self.shape[::-1] if self.fortran_order else self.shape
        region = Region(self.offset, shape, dense_strides(shape, dtype.itemsize), dtype)
        return region.transposed() if self.fortran_order else region


class TableOfContents(Protocol):
    """What a format makes of a file's header."""

    @property
    def names(self) -> Collection[str]:
        """Those of the tensors, in order. The one tensor of a .npy file is named ""."""

    @property
    def metadata(self) -> dict[str, Any] | None:
        """None if the format has no place for any."""

    def entries(self, names: Sequence[str]) -> list[Entry]:
        """These tensors, which are all there. The others need not be of a supported kind."""


def check_shape(name: str, shape: Sequence[Any], itemsize: int) -> None:
    """Raises `FormatError` for a shape that no tensor can have, even an empty one."""
    if len(shape) > MOST_DIMENSIONS:
        raise FormatError(f"{name} has {len(shape)} dimensions, over the limit of {MOST_DIMENSIONS}")
    if any(type(extent) is not int or extent < 0 for extent in shape):
        raise FormatError(f"{name}: the shape {shape!r:.200} must be whole numbers, none of them negative")
    if math.prod(filter(None, shape)) * max(itemsize, 1) > MOST_BYTES:
        raise FormatError(f"{name}: its shape is too large (over 2**62 bytes)")


class Mismatches:
    """Collects all that a load asks for and a checkpoint lacks, so that one error can list it."""

    def __init__(self, operation: str, path: str, available: Collection[str]) -> None:
        self._operation = operation
        self._path = path
        self._available = available
        self._found: list[str] = []

    def add(self, problem: str) -> None:
        self._found.append(problem)

    def add_missing(self, argument: str, name: str) -> None:
        import difflib

        hint = ""
        if len(self._found) < _MOST_HINTS:
            close = difflib.get_close_matches(name, self._available, n=1)
            hint = (
                f"; did you mean {close[0]!r}?" if close else f"; it has {list(self._available)[:5]!r:.300}"
            )
        count = len(self._available)
        self.add(f"{argument}: none of the {count} tensors in {self._path} is named {name!r:.200}{hint}")

    def raise_any(self) -> None:
        if len(self._found) == 1:
            raise ValueError(f"{self._operation}: {self._found[0]}")
        if self._found:
            head = f"{self._operation}: {len(self._found)} things do not match {self._path}:"
            raise ValueError("\n  ".join([head, *self._found]))
