"""What a parameter becomes while it is offloaded.

A `Weight` is a tensor on host memory that says that it is on the device. PyTorch hands every operation on it
to `__torch_function__`, which runs the operation on the layer's device copy instead. That copy never leaves
the operation: a view of it is returned as a `Weight` too, and a write to it is copied back to the host. So
it does not matter which module uses a weight, in which order, or for how long it keeps a view.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from aiotensor.interop import torch_internals
from aiotensor.torch.offload.arena import Copy
from aiotensor.torch.offload.cache import Cache
from aiotensor.torch.offload.layers import Living, Slot, all_of, span
from aiotensor.trees import map_leaves

# These need no upload, nor do attributes and the `is_` methods. Anything that is missing here is only slower.
_ANSWERED_ON_HOST = frozenset({
    "__len__", "__dir__", "data_ptr", "detach", "detach_", "dim", "element_size", "ndimension", "nelement",
    "numel", "register_hook", "requires_grad_", "size", "storage", "storage_offset", "stride",
    "untyped_storage",
})  # fmt: skip
_ABOUT_THE_DEVICE = frozenset({"device", "get_device", "is_cpu", "is_cuda"})
_COMPUTED_ATTRIBUTES = frozenset({"H", "mH", "real", "imag"})
_CONTAINERS = (list, tuple, Mapping)

FOR_INFERENCE = (
    "Offload: an input needs a gradient, but an offloaded model is for inference. Pass input.detach() or "
    "call it under torch.no_grad(); to train, first remove() the model"
)


class Weight(torch.Tensor):
    """An offloaded parameter, or a view of one."""

    _cache: Cache
    _slot: Slot

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():  # a graph cannot hold an address that changes, so it ends here
            return torch.compiler.disable(_run)(function, args, kwargs or {})  # type: ignore[no-untyped-call]
        return _run(function, args, kwargs or {})

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_other_memory(self)  # PyTorch does not hand this one over

    # What takes memory out of PyTorch's sight is given the host's.

    def _plain(self) -> torch.Tensor:
        with torch_internals.plain_tensors():
            plain = self.detach()
            return nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain

    def numpy(self, *, force: bool = False) -> Any:
        array = self._plain().numpy(force=force)
        array.flags.writeable = False  # the device would miss a write
        return array

    def __array__(self, dtype: Any = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack_device__(self) -> Any:
        return self._plain().__dlpack_device__()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        self._cache.forget([self._slot.layer])  # the consumer may write, as `at.load(into=)` does
        return self._plain().__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Any:
        clone = self._plain().detach().clone()
        return nn.Parameter(clone, self.requires_grad) if isinstance(self, nn.Parameter) else clone

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Offloaded {self._plain()!r}"


def as_weight(tensor: torch.Tensor, cache: Cache, slot: Slot) -> torch.Tensor:
    """Turn this very object into a `Weight`, so that every reference to it follows."""
    if isinstance(tensor, nn.Parameter):
        torch_internals.mark_as_parameter(tensor, True)
    vars(tensor).update(_cache=cache, _slot=slot)
    slot.weights.watch(tensor)
    tensor.__class__ = Weight
    return tensor


def make_plain(slot: Slot) -> None:
    """Undo `as_weight` for a slot's parameters and views, which leaves them on the host."""
    references, slot.weights = list(slot.weights), Living()
    for reference in references:
        if (weight := reference()) is not None:
            weight.__class__ = nn.Parameter if isinstance(weight, nn.Parameter) else torch.Tensor
            torch_internals.mark_as_parameter(weight, False)
            del vars(weight)["_cache"], vars(weight)["_slot"]


def needs_gradient(inputs: Any) -> bool:
    return torch.is_grad_enabled() and any(
        not isinstance(tensor, Weight) and tensor.requires_grad for tensor in _leaves(inputs, torch.Tensor)
    )


def _leaves(values: Iterable[Any], kind: Any) -> list[Any]:
    found: list[Any] = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif not isinstance(value, torch.Tensor) and isinstance(value, _CONTAINERS):
            found += _leaves(value.values() if isinstance(value, Mapping) else value, kind)
    return found


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _run(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    weights = _leaves([*args, *kwargs.values()], Weight)
    if not weights:  # another thread has just removed the model
        with torch_internals.plain_tensors():
            return function(*args, **kwargs)
    name = getattr(function, "__name__", "")
    is_attribute, is_assignment = name in ("__get__", "__set__", "__delete__"), name == "__set__"
    if is_attribute:
        name = getattr(function.__self__, "__name__", "")
    if name in _ABOUT_THE_DEVICE:
        return function(torch.empty(0, device=weights[0]._cache.arena.device))
    if name == "share_memory_" or (name == "data" and is_assignment):
        return _refuse_other_memory(*args)
    is_question = name in _ANSWERED_ON_HOST or name.lstrip("_").startswith("is_")
    if is_question or (is_attribute and name not in _COMPUTED_ATTRIBUTES):
        return _run_on_host(function, args, kwargs, weights[0])
    return _run_on_device(function, args, kwargs, weights)


def _refuse_other_memory(target: torch.Tensor, source: Any = None) -> None:
    # `weight.data += x` ends by assigning the weight to itself, as does a `model.to()` that changes nothing.
    with torch_internals.plain_tensors():
        if not (isinstance(source, Weight) and target.is_set_to(source) and target.dtype == source.dtype):
            raise RuntimeError(
                "Offload: an offloaded weight cannot be given other memory, as by `.data = x`, `.to()` or "
                "`.half()`. Write it with `weight.copy_(x)`, or do this before add() or after remove()"
            )


def _run_on_host(function: Callable[..., Any], args: Any, kwargs: Any, weight: Weight) -> Any:
    with torch_internals.plain_tensors():
        result = function(*args, **kwargs)
        is_dense = type(result) is torch.Tensor and result.layout is torch.strided
        if is_dense and result.untyped_storage() is weight.untyped_storage():
            return as_weight(result, weight._cache, weight._slot)
    return result


def _run_on_device(function: Callable[..., Any], args: Any, kwargs: Any, weights: list[Weight]) -> Any:
    if torch.is_grad_enabled():
        loses_gradient = needs_gradient((args, kwargs))
        with torch.no_grad():
            result = _run_on_device(function, args, kwargs, weights)
        computed = (tensor for tensor in _leaves([result], torch.Tensor) if not isinstance(tensor, Weight))
        if loses_gradient and any(tensor.is_floating_point() or tensor.is_complex() for tensor in computed):
            raise RuntimeError(FOR_INFERENCE)
        return result

    cache = weights[0]._cache  # those of another Offload come back here through `function`
    own = [weight for weight in weights if weight._cache is cache]
    ticket = object()
    try:
        copies = cache.begin(ticket, dict.fromkeys([weight._slot.layer for weight in own]))
        with torch_internals.plain_tensors():
            twins = {id(weight): _Twin(weight, copies[weight._slot.layer]) for weight in own}

        def on_the_device(weight: Weight) -> torch.Tensor:
            return twins[id(weight)].tensor if id(weight) in twins else weight

        try:
            args = [map_leaves(arg, Weight, on_the_device) for arg in args]
            result = function(*args, **(kwargs and map_leaves(kwargs, Weight, on_the_device)))
        finally:
            for twin in twins.values():
                twin.write_back()
        return map_leaves(result, torch.Tensor, lambda tensor: _outlasting(tensor, twins.values()))
    finally:
        cache.running.pop(ticket, None)  # in place, since Ctrl-C can strike as a function is entered
        cache.wake()


class _Twin:
    """A plain tensor on the device that stands for a `Weight` in one operation."""

    def __init__(self, weight: Weight, copy: Copy) -> None:
        self.weight, self._copy, slot = weight, copy, weight._slot
        self._is_parameter = weight is slot.tensors[0]
        tensor = copy.twins.get(slot) if self._is_parameter else None
        if tensor is None or tensor.requires_grad != weight.requires_grad:
            tensor = _view_on(weight._cache.arena.storage(copy, slot), weight)
            if self._is_parameter:
                copy.twins[slot] = tensor
        self.tensor, self.storage = tensor, tensor.untyped_storage()
        self._version = torch_internals.version_of(tensor)

    def write_back(self) -> None:
        tensor, weight = self.tensor, self.weight
        if torch_internals.version_of(tensor) == self._version:
            return
        self._copy.twins.pop(weight._slot, None)
        with torch_internals.plain_tensors():
            if _layout(tensor) != _layout(weight):
                if isinstance(weight, nn.Parameter):
                    raise RuntimeError(
                        "Offload: an offloaded weight cannot change its shape or strides in place. Do this "
                        "before add() or after remove()"
                    )
                weight.as_strided_(*_layout(tensor))
            start = tensor.storage_offset() * tensor.element_size()
            written = slice(start, start + span(tensor) * tensor.element_size())
            all_of(weight.untyped_storage(), torch.uint8)[written] = all_of(self.storage, torch.uint8)[
                written
            ]


def _view_on(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    # It is a view, or autocast would cache a cast of every weight. It is no inference tensor, since those do
    # not count their writes. It and its own views get the `requires_grad` of the original's, because matmul
    # picks a kernel by that even under no_grad.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        flat = all_of(storage, like.dtype).requires_grad_(like.requires_grad and not like.is_inference())
    return flat.as_strided(*_layout(like)).requires_grad_(like.requires_grad)


def _outlasting(result: torch.Tensor, twins: Iterable[_Twin]) -> torch.Tensor:
    """`result`, or if it stands on a layer's device copy, an equal that outlasts that copy."""
    if type(result) is not torch.Tensor:
        return result
    if result.layout is not torch.strided:  # a sparse tensor may have taken the weight as its values
        return result.clone()
    storage = result.untyped_storage()
    for twin in twins:
        if storage is twin.storage:
            weight = twin.weight
            if result is twin.tensor:
                return weight
            if result.is_nested or result.is_conj() or result.is_neg():
                return result.clone()
            return as_weight(
                _view_on(weight._slot.value.untyped_storage(), result), weight._cache, weight._slot
            )
    return result
