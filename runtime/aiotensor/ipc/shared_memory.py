"""Memory that one process fills and another reads, in blocks that go back to the first when dropped.

The sender allocates from an `Arena`, and the receiver claims the same blocks from a `PeerArena`. Both stand
on one memfd, which has no name and so cannot outlive them. It may grow, but is sealed against shrinking, so
neither process can make the other's mapping fault. Nothing here waits, or needs a loop or a runtime.

    the file    a header, then blocks. The header has the tops of two stacks of blocks, those posted to the
                receiver and those returned by it, and how long the sender has waited for the latter
    a block     a header (the next block on its stack, and its size), then the data

A block's *offset* is that of its header. Pushing on a stack is one atomic write, so a process that is killed
leaves nothing half done.
"""

import bisect
import mmap
import os
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np

from aiotensor._native.ipc.mapping import Block, Mapping, forbid_shrinking, may_shrink, new_memfd
from aiotensor.dtypes import Array

ALIGNMENT = 64  # a cache line, and what JAX needs to use memory in place. Also the size of both headers
_POSTED, _RETURNED, _STALL = 0, 8, 16  # in the file's header
_SIZE = 8  # in a block's header


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    """`nbytes`, rounded up to a multiple of `alignment`."""
    return -(-nbytes // alignment) * alignment


def footprint(nbytes: int) -> int:
    """What a block of `nbytes` adds to `Arena.in_use`."""
    return ALIGNMENT + aligned(nbytes)


def create_memory() -> int:
    """The descriptor of new memory, for one `Arena` and one `PeerArena`."""
    descriptor = new_memfd()
    try:
        os.ftruncate(descriptor, mmap.PAGESIZE)
        forbid_shrinking(descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _check_memory(descriptor: int) -> None:
    # Pages of any other file system, memfds of huge pages included, can be missing when they are touched.
    sample = create_memory()
    try:
        is_memfd = os.fstat(descriptor).st_dev == os.fstat(sample).st_dev
    finally:
        os.close(sample)
    if not is_memfd or may_shrink(descriptor):
        raise ValueError("the memory is not a memfd that is sealed against shrinking")
    if os.fstat(descriptor).st_size < ALIGNMENT:
        raise ValueError("the memory is too small to have a header")


class _SharedFile:
    """Owns a descriptor and its newest mapping. An older mapping lasts as long as the arrays on it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False  # its owner's own clean-up at exit may still need it
        try:
            _check_memory(descriptor)
            self._map()
        except BaseException:
            self._close()
            raise

    def _map(self) -> None:
        self._mapping = Mapping(self._descriptor, os.fstat(self._descriptor).st_size)

    def close(self) -> None:
        """Close the descriptor. Arrays stay valid, and the memory goes with the last one in any process."""
        if self._close.alive:
            self._close()
            del self._mapping


class Arena(_SharedFile):
    """The sender's side: an allocator, for one thread at a time.

    Args:
        descriptor: From `create_memory`. The arena closes it.
        keep: Free pages beyond this offset go back to the system. None keeps them all for reuse.
    """

    def __init__(self, descriptor: int, keep: int | None = None) -> None:
        super().__init__(descriptor)
        self._keep = keep
        # Kept in this process, where the receiver cannot damage them.
        self._sizes: dict[int, int] = {}
        self._holes: list[tuple[int, int]] = []  # the free (start, stop) below `_top`, in order
        self._top = ALIGNMENT
        self._in_use = 0

    @property
    def in_use(self) -> int:
        """The bytes of the blocks that have not come back. Raises ValueError if the stack is damaged."""
        self._collect()
        return self._in_use

    def allocate(self, nbytes: int) -> int:
        """The offset of a new block. The file grows if no free part of it is large enough."""
        self._collect()
        size = footprint(nbytes)
        offset = self._take_hole(size) or self._extend(size)
        self._sizes[offset] = nbytes
        self._in_use += size
        self._mapping.exchange(offset + _SIZE, nbytes)
        return offset

    def array(self, offset: int) -> Array:
        """A block's bytes, to be filled."""
        return np.ndarray(self._sizes[offset], np.uint8, memoryview(self._mapping), offset + ALIGNMENT)

    def post(self, offset: int) -> None:
        """Add a filled block to what `PeerArena.take_posted` gives. Its offset may go any other way too."""
        self._mapping.push(_POSTED, offset)

    def free(self, offset: int) -> None:
        """Take back a block that the receiver will never claim."""
        if (nbytes := self._sizes.pop(offset, None)) is None:
            return
        start, stop = offset, offset + footprint(nbytes)
        self._in_use -= stop - start
        holes = self._holes
        index = bisect.bisect(holes, (start, stop))
        if index < len(holes) and holes[index][0] == stop:
            stop = holes.pop(index)[1]
        if index and holes[index - 1][1] == start:
            index -= 1
            start = holes.pop(index)[0]
        if stop == self._top:
            self._top = start
        else:
            holes.insert(index, (start, stop))
        if self._keep is not None and stop > self._keep:
            first, end = aligned(max(start, self._keep), mmap.PAGESIZE), stop - stop % mmap.PAGESIZE
            if first < end:
                self._mapping.discard(first, end - first)

    def report_stall(self, seconds: float | None) -> None:
        """Tell the receiver for how long the sender has waited for a block. None: it is not waiting."""
        self._mapping.exchange(_STALL, 0 if seconds is None else 1 + int(seconds * 1e6))

    def _collect(self) -> None:
        offset = self._mapping.exchange(_RETURNED, 0)
        while offset:
            if offset not in self._sizes:
                raise ValueError(f"a block at offset {offset} was returned, but none was given out there")
            following = self._mapping.load(offset)
            self.free(offset)
            offset = following

    def _take_hole(self, size: int) -> int | None:
        # The lowest that fits, so that a steady stream keeps using the same, already mapped pages.
        for index, (start, stop) in enumerate(self._holes):
            if stop - start >= size:
                self._holes[index : index + 1] = [(start + size, stop)] if start + size < stop else []
                return start
        return None

    def _extend(self, size: int) -> int:
        offset = self._top
        if offset + size > self._mapping.nbytes:
            # Pages that are never written cost nothing, and each new mapping has to fault its pages in again.
            wanted = aligned(2 * (offset + size), mmap.PAGESIZE)
            os.ftruncate(self._descriptor, max(wanted, os.fstat(self._descriptor).st_size))
            self._map()
        self._top += size
        return offset


class PeerArena(_SharedFile):
    """The receiver's side. Whatever is wrong with the sender's memory raises ValueError, with the cause.

    Args:
        descriptor: The sender's memory. The arena closes it.
        wake: Called, on any thread, when a block goes back while the sender reports a stall.
    """

    def __init__(self, descriptor: int, wake: Callable[[], object] | None = None) -> None:
        super().__init__(descriptor)
        self._wake = wake

    @property
    def stall(self) -> float | None:
        """What the sender last gave to `report_stall`."""
        return (word - 1) / 1e6 if (word := self._mapping.load(_STALL)) else None

    def take_posted(self) -> list[int]:
        """The offsets of the blocks that were posted since the last call, oldest first."""
        offsets: dict[int, None] = {}
        offset = self._mapping.exchange(_POSTED, 0)
        while offset:
            if offset in offsets:
                raise ValueError(f"the block at offset {offset} was posted twice")
            self._reach(offset, 0)
            offsets[offset] = None
            offset = self._mapping.load(offset)
        return list(reversed(offsets))

    def claim(self, offset: int) -> Array:
        """A block's bytes. It goes back to the sender when this array and every view of it have gone."""
        self._reach(offset, 0)
        nbytes = self._mapping.load(offset + _SIZE)
        self._reach(offset, nbytes)
        on_drop = self._wake and partial(_wake_if_stalled, self._mapping, self._wake)
        block = Block(self._mapping, offset + ALIGNMENT, nbytes, _RETURNED, offset, on_drop)
        return np.frombuffer(memoryview(block), np.uint8)

    def _reach(self, offset: int, nbytes: int) -> None:
        """Check that a block lies within the file, and map the file again if it has grown."""
        stop = offset + ALIGNMENT + nbytes
        if stop > self._mapping.nbytes:
            self._map()
        if offset <= 0 or offset % ALIGNMENT or stop > self._mapping.nbytes:
            raise ValueError(
                f"no block of {nbytes} bytes can be at offset {offset} of {self._mapping.nbytes}"
            )


def _wake_if_stalled(mapping: Mapping, wake: Callable[[], object]) -> None:
    if mapping.load(_STALL):
        wake()
