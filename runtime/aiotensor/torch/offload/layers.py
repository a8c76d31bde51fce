"""A model's tensors, grouped into layers: the blocks of memory that are uploaded and evicted whole."""

import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from aiotensor._native.io.mapped_file import MappedFile
from aiotensor.interop.frameworks import as_framework
from aiotensor.runtime import Runtime
from aiotensor.tensor import Tensor
from aiotensor.torch.offload.order import Order

ALIGNMENT = 256  # cuBLAS picks kernels by alignment up to this, and another kernel may round differently
_LEAST_PINNED = 64 << 20  # the pool rounds a block up to a huge page, so small layers share one


class Living(set[weakref.ref[Any]]):
    """Weak references, each for as long as its object lives.

    A WeakSet would run Python code as an object goes, and a Ctrl-C that arrives there is lost.
    """

    def watch(self, thing: object) -> None:
        self.add(weakref.ref(thing, self.discard))


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def span(tensor: torch.Tensor) -> int:
    """The number of elements from a tensor's first to its last, gaps included."""
    if not tensor.numel():
        return 0
    return 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))


def new_storage(nbytes: int, device: torch.device | str) -> torch.UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()


def all_of(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def memory_key(tensor: torch.Tensor) -> Hashable:
    """Equal for two tensors on the same elements. It does not keep their memory alive."""
    storage = weakref.ref(tensor.untyped_storage())
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Slot:
    """The place of one parameter or buffer in a layer. Tied tensors share a slot.

    Attributes:
        value: A plain tensor on the slot's memory: the host's for a parameter, the device's for a buffer.
        tensors: The models' own objects that stand on `value`. Empty once the slot has been given back.
        weights: Every `Weight` on the slot, views too.
        home: The device that the tensor goes back to.
        is_mapped: Whether `value` is a file's pages.
    """

    layer: "Layer"
    offset: int
    value: torch.Tensor

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.strides, self.dtype = tensor.shape, tensor.stride(), tensor.dtype
        self.nbytes = span(tensor) * tensor.element_size()
        self.is_parameter = isinstance(tensor, nn.Parameter)
        self.is_inference = tensor.is_inference()
        self.home = torch.device("cpu") if tensor.is_meta else tensor.device
        self.origin = memory_key(tensor)
        self.tensors: list[torch.Tensor] = []
        self.weights = Living()
        self.is_mapped = False

    def tensor_on(self, storage: torch.UntypedStorage, values: torch.Tensor | None = None) -> torch.Tensor:
        """A tensor of this slot's layout on `storage`, filled from `values`, which has that layout too."""
        with torch.inference_mode(self.is_inference):
            flat = all_of(storage, self.dtype)
            if values is not None:
                flat.copy_(values.detach().as_strided(flat.shape, (1,)))
            return flat.as_strided(self.shape, self.strides).detach()


class Layer:
    """Slots that lie side by side on the device.

    Attributes:
        sources: What an upload copies, each with its offset in the layer.
        files: The checkpoint's, if some of the sources are their pages.
        orders: Those of the models that use the layer.
    """

    def __init__(self, name: str, slots: Iterable[Slot]) -> None:
        self.name, self.slots, self.nbytes = name, list(slots), 0
        for slot in self.slots:
            slot.layer, slot.offset = self, self.nbytes
            self.nbytes += aligned(slot.nbytes)
        self.nbytes = max(self.nbytes, ALIGNMENT)
        self.sources: list[tuple[int, Tensor]] = []
        self.files: list[MappedFile] = []
        self.orders: list[Order[Layer]] = []


def pin(rt: Runtime, layers: Iterable[Layer]) -> Iterator[tuple[Slot, torch.UntypedStorage]]:
    """Each slot's part of the runtime's host memory, which is taken only as the slots are asked for."""
    waiting = deque(layers)
    while waiting:
        starts, nbytes = {}, 0
        while waiting and nbytes < _LEAST_PINNED:
            layer = waiting.popleft()
            starts[layer], nbytes = nbytes, nbytes + layer.nbytes
        block = rt.empty(nbytes, "uint8").to_host().wait()
        storage = storage_of(block)
        block.mark_written(on_device=False).wait()
        for layer, start in starts.items():
            layer.sources = [(0, block[start : start + layer.nbytes])]
            yield from ((slot, part_of(storage, start + slot.offset, slot.nbytes)) for slot in layer.slots)


def storage_of(block: Tensor) -> torch.UntypedStorage:
    """PyTorch's handle on the memory of a new tensor."""
    array: torch.Tensor = as_framework("Offload", "torch").adopt(block._view)
    return array.untyped_storage()


def part_of(storage: Any, start: int, nbytes: int) -> torch.UntypedStorage:
    """A storage of its own on part of another, so that no view and no `torch.save` reaches the rest."""
    part: torch.UntypedStorage = storage[start : start + nbytes]
    return part


def group(module: nn.Module, name: str, unplaced: dict[int, Slot], most: int) -> Iterator[Layer]:
    """Layers for the slots in `unplaced`, which has them by the ids of their parameters.

    A module's own parameters stay together, and its children join them, in order, while the layer is within
    `most` bytes. The items of a ModuleList or ModuleDict stay apart, since a call may pick among them.
    """

    def slots_of(part: nn.Module, recurse: bool) -> dict[Slot, int]:
        found = (unplaced.get(id(parameter)) for parameter in part.parameters(recurse))
        return {slot: aligned(slot.nbytes) for slot in found if slot and not hasattr(slot, "layer")}

    title, slots = name, slots_of(module, recurse=False)
    may_join = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    for child_name, child in module.named_children():
        joined = slots | slots_of(child, recurse=True)
        if slots and not (may_join and sum(joined.values()) <= most):
            yield Layer(title, slots)
            slots, joined = {}, slots_of(child, recurse=True)
        if sum(joined.values()) <= most:
            title, slots = title if slots else f"{name}.{child_name}", joined
        else:
            yield from group(child, f"{name}.{child_name}", unplaced, most)
    if slots:
        yield Layer(title, slots)
