"""The device memory of an `Offload`: one tensor of `limit` bytes, whose ranges hold layers.

With one tensor, neither the pool's cache nor a block that waits for its stream can add to the limit. The
runtime orders what happens to each range, so a layer can be queued for a range that kernels still read.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from aiotensor.interop.frameworks import as_framework
from aiotensor.runtime import Runtime
from aiotensor.tensor import Tensor
from aiotensor.torch.offload.layers import Layer, Living, Slot, new_storage, part_of, storage_of


@dataclass(eq=False)
class Copy:
    """A layer's range of the arena.

    Attributes:
        arriving: The range, until somebody has waited for its upload.
        last_used: The cache's clock at the last use.
        is_early: Whether it was uploaded ahead of need, and has not been used yet.
        streams: The CUDA streams on which it has been used.
        buffers: For a layer of buffers, their storages. It cannot be evicted while one of them lives.
        twins: The tensors on it that have stood for the layer's parameters, to be used again.
    """

    layer: Layer
    start: int
    stop: int
    last_used: int
    arriving: Tensor | None = None
    is_early: bool = True
    streams: set[Any] = field(default_factory=set)
    buffers: Living = field(default_factory=Living)
    twins: dict[Slot, torch.Tensor] = field(default_factory=dict)


class Arena:
    """Moves bytes. The cache decides which."""

    def __init__(self, rt: Runtime, nbytes: int) -> None:
        if not as_framework("Offload", "torch").reaches_device(rt._engine):
            raise ValueError(
                f"Offload: this build of PyTorch cannot compute on {rt.device!r}. Use a CUDA build with a "
                "'cuda' runtime, or an 'emulated' runtime to try it without a GPU"
            )
        self._rt, self.nbytes = rt, nbytes
        self.device = torch.device(rt.device if rt.device.startswith("cuda") else "cpu")
        self.bytes_uploaded = 0
        self._memory: Tensor | None = None
        self._storage: torch.UntypedStorage | None = None
        self.lent = Living()  # the storages on which PyTorch has parts of it

    def open(self) -> None:
        if self._memory is None and self._rt.device != "cpu":  # there, weights are used where they are
            memory = self._rt.empty(self.nbytes, "uint8", on_device=True).to_device().wait()
            self._memory, self._storage = memory, storage_of(memory)

    def close(self) -> None:
        self._memory = self._storage = None

    def current_stream(self) -> Any:
        """Where this thread's kernels go, or None if they run inside the call."""
        if self.device.type != "cuda":
            return None
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "Offload: a CUDA graph cannot capture an offloaded weight, whose address changes between "
                "calls. Run this model without graphs"
            )
        return torch.cuda.current_stream(self.device)

    def upload(self, copy: Copy) -> None:
        if self._memory is not None:
            copy.arriving = self._memory[copy.start : copy.stop]
            for offset, source in copy.layer.sources:
                is_all = source.nbytes == copy.layer.nbytes
                (copy.arriving if is_all else copy.arriving[offset : offset + source.nbytes]).copy_from(
                    source
                )
                self.bytes_uploaded += source.nbytes

    def vacate(self, copy: Copy) -> None:
        """Make later uploads to this range wait for the kernels that have been queued on it."""
        if self._memory is not None and copy.streams:
            kernels = [self._rt.record(stream) for stream in copy.streams]
            self._memory[copy.start : copy.stop].mark_written(on_device=True, after=kernels)

    def settle(self, copy: Copy) -> None:
        """Wait until no upload and no kernel uses a range that was vacated."""
        if self._memory is not None:
            self._memory[copy.start : copy.stop].mark_written(on_device=True).wait()

    def storage(self, copy: Copy, slot: Slot) -> torch.UntypedStorage:
        if self._storage is None:
            if slot.is_parameter:
                return part_of(slot.value.untyped_storage(), 0, slot.nbytes)
            return new_storage(slot.nbytes, self.device)
        storage = part_of(self._storage, copy.start + slot.offset, slot.nbytes)
        self.lent.watch(storage)
        return storage
