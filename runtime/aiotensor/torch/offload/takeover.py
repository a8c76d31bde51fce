"""Takes a model's tensors over, and gives them back. They stay the same objects, so ties hold."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from aiotensor.torch.offload.cache import Cache
from aiotensor.torch.offload.layers import Slot, memory_key, new_storage
from aiotensor.torch.offload.weight import Weight, as_weight, make_plain


def find_slots(model: nn.Module, held: Collection[Slot]) -> dict[Slot, dict[str, torch.Tensor]]:
    """The model's tensors by slot and name. A slot is one of `held` if an earlier model shares it."""
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"Offload.add: {name or 'the model'} is TorchScript, whose use of weights is hidden. "
                "Add the module that it was made from"
            )
    by_id = {id(tensor): slot for slot in held for tensor in slot.tensors}
    by_memory = {(slot.origin, slot.is_parameter): slot for slot in held}
    members: dict[Slot, dict[str, torch.Tensor]] = {}
    parameters = model.named_parameters(remove_duplicate=False)
    for name, tensor in itertools.chain(parameters, model.named_buffers(remove_duplicate=False)):
        slot = by_id.get(id(tensor))
        if isinstance(tensor, Weight) and tensor._slot in held:
            slot = tensor._slot
        if slot is None:
            _check_plain(name, tensor)
            key = memory_key(tensor), isinstance(tensor, nn.Parameter)
            slot = by_memory.get(key)
            # An earlier model's tensor has left this memory, and either may have been written since.
            if slot is None or (slot.tensors and not _has_values(tensor, slot.value)):
                slot = by_memory[key] = Slot(tensor)
        members.setdefault(slot, {})[name] = tensor
    return members


def _has_values(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    return not tensor.is_meta and torch.equal(tensor.cpu(), values.cpu())


def _check_plain(name: str, tensor: torch.Tensor) -> None:
    if isinstance(tensor, Weight):
        raise ValueError(
            f"Offload.add: {name} belongs to another Offload; remove() its model from that first"
        )
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"Offload.add: {name} is lazy and has no shape yet; call the model once first")
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if type(tensor) not in (nn.Parameter, torch.Tensor) or not is_dense:
        kind = type(tensor).__name__ if is_dense else "sparse, nested or quantized tensor"
        raise TypeError(f"Offload.add: {name} is a {kind}; only plain, dense tensors can be offloaded")


def take(model: nn.Module, slot: Slot, named: Mapping[str, torch.Tensor], cache: Cache) -> None:
    """Put the model's tensors on `slot.value`, which frees the memory that they had."""
    taken: dict[int, torch.Tensor] = {id(tensor): tensor for tensor in slot.tensors}
    for name, old in named.items():
        if id(old) not in taken and not isinstance(old, Weight):
            tensor = taken[id(old)] = _in_place_of(old, slot.value) if old.is_meta else old
            tensor.data = slot.value
            slot.tensors.append(as_weight(tensor, cache, slot) if slot.is_parameter else tensor)
        if taken.get(id(old), old) is not old:
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, taken[id(old)])


def _in_place_of(meta: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    # PyTorch cannot give memory to a tensor that is on the meta device.
    tensor = nn.Parameter(value, meta.requires_grad) if isinstance(meta, nn.Parameter) else value.detach()
    vars(tensor).update(vars(meta))
    return tensor


def release(slots: Iterable[Slot]) -> list[tuple[Slot, list[torch.Tensor]]]:
    """Make the slots' tensors plain again, where they are. This cannot fail, as `send_home` may."""
    released = []
    for slot in slots:
        make_plain(slot)
        if slot.tensors:
            released.append((slot, slot.tensors))
        slot.tensors = []
    return released


def send_home(slot: Slot, tensors: list[Any]) -> None:
    """Copy released tensors out of the runtime's memory, to the device that they came from."""
    value = slot.value
    del slot.value
    if slot.is_mapped and slot.home.type == "cpu":  # they did not fit in memory
        return
    moved = slot.tensor_on(new_storage(slot.nbytes, slot.home), value)
    for tensor in tensors:
        is_unmoved = tensor.untyped_storage() is value.untyped_storage() and tensor.is_set_to(value)
        tensor.data = moved if is_unmoved else tensor.to(slot.home, copy=True)  # a forward may set a buffer


def send_new_buffers_home(model: nn.Module, own: list[Slot], shared: Collection[Slot]) -> None:
    """Buffers that a forward registered were made on the device. They follow the model's other tensors."""
    known = {id(tensor) for slot in shared for tensor in slot.tensors}
    if len(homes := {slot.home for slot in own}) == 1:
        for buffer in model.buffers():
            if id(buffer) not in known and not buffer.is_meta and buffer.device not in homes:
                buffer.data = buffer.to(own[0].home)
