"""The two ends of one worker's shared memory. It grows for as long as the consumer keeps its batches."""

import mmap
import os
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from aiotensor._native.ipc.mapping import Mapping
from aiotensor.dtypes import Array
from aiotensor.interop.torch_internals import collate_tensor_fn
from aiotensor.ipc.shared_memory import ALIGNMENT, Arena, PeerArena, aligned
from aiotensor.torch.workers import forks, pickling

# A smaller tensor is copied out of the pickle, so that keeping the labels of every batch keeps no block.
_LEAST_SHARED = 16 << 10


class Parcel(NamedTuple):
    """A batch in shared memory, as the offsets of its blocks."""

    pickled: int
    buffers: list[int]  # in the pickle's order. Views of one tensor repeat its block


class _LentBlock(NamedTuple):
    """A block that `default_collate` has stacked into."""

    offset: int
    nbytes: int
    mapping: object  # kept, so that no later mapping can take its address


class Packer:
    """The worker's end. `default_collate` stacks straight into its blocks, which then need no copy."""

    def __init__(self, descriptor: int) -> None:
        self._arena = Arena(descriptor)
        self._lock = threading.Lock()  # a dataset may collate on threads of its own
        self._process = os.getpid()
        self._lent: dict[int, _LentBlock] = {}  # by address
        self._dropped: deque[int] = deque()  # the addresses of those that no tensor here stands on any more

    def stack(self, samples: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
        """The entry for tensors in PyTorch's `default_collate_fn_map`."""
        first = samples[0]
        if first.is_nested or first.layout != torch.strided or first.is_quantized or not first.is_cpu:
            return collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
        shape, nbytes = (len(samples), *first.shape), len(samples) * first.numel() * first.element_size()
        # As in PyTorch's workers, the batch has the dtype of its first sample.
        if nbytes < _LEAST_SHARED or os.getpid() != self._process:
            out = torch.empty(shape, dtype=first.dtype, device="cpu")
        else:
            out = pickling.tensor_on(self._lend(nbytes), first.dtype, 0, shape)
        if type(first) is not torch.Tensor:
            out = first.new(out.untyped_storage()).view(shape)  # which keeps a subclass
        return torch.stack(tuple(samples), out=out)

    def _lend(self, nbytes: int) -> Array:
        with self._lock:
            offset = self._arena.allocate(nbytes)
            block = self._arena.array(offset)
        self._lent[block.ctypes.data] = _LentBlock(offset, nbytes, block.base)
        weakref.finalize(block, self._dropped.append, block.ctypes.data)
        return block

    def _is_lent(self, address: int, nbytes: int) -> bool:
        return address in self._lent and self._lent[address].nbytes == nbytes

    def _copy(self, data: Any) -> int:
        with self._lock:
            offset = self._arena.allocate(len(data))
            self._arena.array(offset)[:] = data
        return offset

    def pack(self, make: Callable[[], Any]) -> Parcel:
        """Pack what `make` returns. It is a function so that no caller holds the batch meanwhile."""
        buffers: list[int] = []
        stacks: dict[int, int] = {}  # the address of each lent block among them, by its offset

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < _LEAST_SHARED:
                return True
            data = np.frombuffer(raw, np.uint8)
            if self._is_lent(data.ctypes.data, data.nbytes):
                buffers.append(self._lent[data.ctypes.data].offset)
                stacks[buffers[-1]] = data.ctypes.data
            else:
                buffers.append(self._copy(data))
            return False

        try:
            pickled = self._copy(pickling.dumps(make(), in_band, self._is_lent))
        except BaseException:
            self._free([offset for offset in buffers if offset not in stacks])
            raise
        dropped = {self._lent.pop(self._dropped.popleft()).offset for _ in range(len(self._dropped))}
        # The consumer decides when a block is reused, so it cannot have one that user code here has kept.
        copies = {offset: self._copy(self._arena.array(offset)) for offset in stacks.keys() - dropped}
        self._free(list(dropped - stacks.keys()))
        return Parcel(pickled, [copies.get(offset, offset) for offset in buffers])

    def _free(self, offsets: list[int]) -> None:
        with self._lock:
            for offset in offsets:
                self._arena.free(offset)


class Unpacker:
    """The consumer's end. A block goes back to the worker when the last tensor on it is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._peer = PeerArena(descriptor)
        self._claimed: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def claim(self, parcel: Parcel) -> Callable[[], Any]:
        """A function that gives the batch. Dropping it uncalled returns the blocks too."""
        pickled = self._peer.claim(parcel.pickled)
        self._claimed[parcel.pickled] = pickled
        blocks = {offset: self._peer.claim(offset) for offset in set(parcel.buffers)}
        for offset, block in blocks.items():
            self._claimed[offset] = block
            forks.keep_for_children(block)
        return lambda: pickle.loads(pickled.data, buffers=[blocks[offset] for offset in parcel.buffers])

    def close(self) -> None:
        """Once the worker has ended. A kept batch or a forked child keeps the file, so free its pages."""
        mapping, start = Mapping(self.descriptor, os.fstat(self.descriptor).st_size), 0
        for offset, block in sorted(self._claimed.items()):
            _discard(os.getpid(), mapping, start, offset)
            start = offset + ALIGNMENT + block.nbytes
            weakref.finalize(block, _discard, os.getpid(), mapping, offset, start).atexit = False
        _discard(os.getpid(), mapping, start, mapping.nbytes)
        self._peer.close()


def _discard(process: int, mapping: Mapping, start: int, stop: int) -> None:
    first, end = aligned(start, mmap.PAGESIZE), stop - stop % mmap.PAGESIZE
    if first < end and process == os.getpid():
        mapping.discard(first, end - first)
