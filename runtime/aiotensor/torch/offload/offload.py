"""Offload: the public class."""

import contextlib
import itertools
import threading
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import torch
from torch import nn

from aiotensor.errors import ClosedError, DeviceError, OutOfMemoryError
from aiotensor.runtime import Runtime, check_runtime
from aiotensor.stores.paths import PathLike
from aiotensor.system_limits import as_size, usable_memory
from aiotensor.torch.offload import takeover
from aiotensor.torch.offload.arena import Arena
from aiotensor.torch.offload.cache import WINDOW, Cache
from aiotensor.torch.offload.calls import Forward
from aiotensor.torch.offload.checkpoint import Checkpoint, Members, refuse_meta
from aiotensor.torch.offload.layers import ALIGNMENT, Layer, Slot, group, pin
from aiotensor.torch.offload.order import Order

Model = TypeVar("Model", bound=nn.Module)

_MOST_PINNED = 3 / 4  # of the machine's memory, when the rest of the weights can stay in their file


@dataclass(frozen=True, slots=True)
class OffloadStats:
    """An `Offload` at one moment. Printed, it is a summary.

    Attributes:
        weight_bytes: The size of all the parameters that it holds.
        mapped_bytes: How much of that is read from a file at each upload.
        in_use: The bytes of the device that hold weights and buffers now.
        peak: The most that `in_use` has been.
        limit: The most that `in_use` may be.
        bytes_to_device: The bytes of weights uploaded so far.
        seconds_waited: How long operations have waited for those uploads. On a GPU, kernels that were
            queued earlier may have been running meanwhile.
    """

    weight_bytes: int
    mapped_bytes: int
    in_use: int
    peak: int
    limit: int
    bytes_to_device: int
    seconds_waited: float

    def __str__(self) -> str:
        def size(nbytes: int) -> str:
            return f"{nbytes / 2**20:,.1f} MiB"

        return (
            f"{size(self.weight_bytes)} of weights, {size(self.mapped_bytes)} of them left in their file\n"
            f"{size(self.in_use)} on the device, at most {size(self.peak)}, of {size(self.limit)}\n"
            f"{size(self.bytes_to_device)} uploaded, for which compute waited {self.seconds_waited:.3f} s"
        )


class _Added(NamedTuple):
    slots: list[Slot]
    order: Order[Layer]
    forward: Forward


class Offload:
    """Runs PyTorch models, for inference, in `limit` bytes of the runtime's device.

    The weights stay on the host, and each layer is uploaded while those before it compute. A model needs no
    change, gives the results that it would give on the device, and may be called from several threads.

    Args:
        rt: The runtime, whose device computes and whose host pool holds the weights.
        limit: The device memory to take for weights and buffers, in bytes or as text such as "6GiB".
            Activations and a KV cache are PyTorch's, so leave room for them.

    Example:
        with at.Runtime() as rt, aiotensor.torch.Offload(rt, "6GiB") as device:
            device.add(model)
            tokens = model.generate(prompt.to(model.device))
    """

    def __init__(self, rt: Runtime, limit: int | str) -> None:
        check_runtime("Offload", rt)
        rt._engine.check_open(b"Offload")
        self._rt, self._limit = rt, as_size("Offload", "limit", limit)
        if rt.device != "cpu" and self._limit > (most := rt.stats().device.limit):
            raise ValueError(
                f"Offload: limit is {self._limit:,} bytes, but the device's pool may use only {most:,}"
            )
        self._cache = Cache(Arena(rt, self._limit - self._limit % ALIGNMENT))
        self._models: dict[nn.Module, _Added] = {}
        self._is_closed = False
        self._changing = threading.RLock()  # for add and remove; after a forward's gate, before the cache

    def add(self, model: Model, checkpoint: PathLike | None = None) -> Model:
        """Take over a model's parameters and buffers, and return the model. It blocks while they move.

        Parameters go to pinned memory one at a time, and from then on report the runtime's device. Buffers
        go to the device. What an earlier model shares with this one is held once, and is not read again.
        Other models may run meanwhile, but not this one.

        Args:
            model: Any module, on any device. Adding it again does nothing.
            checkpoint: A file or folder, as `at.load` takes it, with the values. The model may then be on the
                meta device, and weights that do not fit `host_limit` stay in the file.

        Raises:
            OutOfMemoryError: A layer and the buffers do not fit `limit`, or the weights `host_limit`.
            ValueError: A tensor on the meta device is not in the checkpoint, or has another shape there.
            TypeError: The model has TorchScript, or tensors that are not plain and dense.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"Offload.add: needs a torch.nn.Module, got {type(model).__name__}")
        with self._changing, torch.inference_mode(False), torch.no_grad():
            if self._is_closed:
                raise ClosedError("Offload.add: this Offload is closed")
            if model not in self._models:
                self._add(model, checkpoint)
            elif checkpoint is not None:
                raise ValueError(
                    "Offload.add: this model was added already; remove() it to read a checkpoint"
                )
        return model

    def _add(self, model: nn.Module, path: PathLike | None) -> None:
        members = takeover.find_slots(model, self._slots())
        new = {slot: named for slot, named in members.items() if not slot.tensors}
        buffers = Layer("buffers", (slot for slot in new if not slot.is_parameter))
        layers = self._plan(model, new, self._cache.room - (buffers.nbytes if buffers.slots else 0))
        if path is None:
            refuse_meta(new)
            self._check_host_room(layers)
        try:
            if path is not None:
                host = self._rt.stats().host
                room = min(host.limit, int(usable_memory() * _MOST_PINNED)) - host.in_use
                Checkpoint(self._rt, path, model, new).read(layers, buffers.slots, room)
            order = Order(list(dict.fromkeys(slot.layer for slot in members if slot.is_parameter)))
            self._cache.arena.open()
            self._models[model] = _Added(list(members), order, Forward(model, order))
            self._move(model, members, layers, buffers, has_values=path is not None)
            with self._cache.idle():  # only now may a layer that it shares lead to uploads of the others
                for layer in order.layers:
                    layer.orders.append(order)
        except BaseException:
            if model in self._models:
                self._give_back(model, self._models[model])
            raise

    def _plan(self, model: nn.Module, new: Members, room: int) -> list[Layer]:
        """The model's new layers, if each of them and of the earlier ones fits in `room`."""
        unplaced = {id(tensor): slot for slot, named in new.items() for tensor in named.values()}
        layers = list(group(model, type(model).__name__, unplaced, int(room * WINDOW)))
        earlier = [layer for added in self._models.values() for layer in added.order.layers]
        largest = max(layers + earlier, key=lambda layer: layer.nbytes, default=Layer("a layer", ()))
        if largest.nbytes > room:
            buffers = self._cache.arena.nbytes - room
            raise OutOfMemoryError(
                f"Offload.add: {largest.name} takes {largest.nbytes:,} bytes and buffers take {buffers:,}, "
                f"but the limit is {self._limit:,}. Raise it to at least {largest.nbytes + buffers:,}, or "
                "use a narrower dtype"
            )
        return layers

    def _check_host_room(self, layers: list[Layer]) -> None:
        host, needed = self._rt.stats().host, sum(layer.nbytes for layer in layers)
        if needed > host.limit - host.in_use:
            raise OutOfMemoryError(
                f"Offload.add: the weights take {needed:,} bytes, but host_limit leaves "
                f"{host.limit - host.in_use:,}. Raise it, or pass checkpoint= to leave the rest in their file"
            )

    def _move(
        self, model: nn.Module, members: Members, layers: list[Layer], buffers: Layer, has_values: bool
    ) -> None:
        storages = self._cache.reserve(buffers) if buffers.slots else {}
        for slot, storage in itertools.chain(storages.items(), () if has_values else pin(self._rt, layers)):
            values = slot.value if has_values else next(iter(members[slot].values()))
            slot.value = slot.tensor_on(storage, values)
            takeover.take(model, slot, members[slot], self._cache)
        for slot, named in members.items():
            takeover.take(model, slot, named, self._cache)

    async def prefetch(self, model: nn.Module) -> None:
        """Upload as much of a model as fits, first layers first, while the loop goes on.

        Cancelling ends only the wait.
        """
        for arriving in self._cache.prefetch(self._added("prefetch", model).order.forecast(from_start=True)):
            await arriving

    def remove(self, model: nn.Module) -> None:
        """Give a model its tensors back, on the device that they came from. It waits for calls under way.

        Those that came from the meta device go to the CPU. Those that another model shares stay offloaded
        until that one is removed too.
        """
        self._remove(model, self._added("remove", model))

    def _remove(self, model: nn.Module, added: _Added) -> None:
        with added.forward.paused(), self._changing:
            if self._models.get(model) is added:  # or another thread has come first
                self._give_back(model, added)

    def _give_back(self, model: nn.Module, added: _Added) -> None:
        cache = self._cache
        with cache.idle():
            del self._models[model]
            added.forward.end()
            shared = self._slots()
            released = takeover.release(slot for slot in added.slots if slot not in shared)
            for layer in added.order.layers:
                layer.orders = [order for order in layer.orders if order is not added.order]
                layer.sources = layer.sources if layer.orders else []
            with contextlib.suppress(ClosedError, DeviceError):  # the weights must still go back
                cache.forget(layer for layer in added.order.layers if not layer.orders)
        with torch.inference_mode(False), torch.no_grad():
            released.sort(key=lambda entry: entry[0].is_parameter)  # buffers last: a lost device has them
            while released:
                takeover.send_home(*released.pop())
                with contextlib.suppress(ClosedError, DeviceError):
                    self._rt.trim()  # or the process would hold the weights twice
            takeover.send_new_buffers_home(model, added.slots, shared)
        cache.sweep()
        if not self._models and (self._is_closed or not cache.arena.lent):  # as to a view of a buffer
            cache.arena.close()

    def stats(self) -> OffloadStats:
        """What it holds, what it has uploaded, and how long compute has waited for that."""
        cache, weights = self._cache, [slot for slot in self._slots() if slot.is_parameter]
        return OffloadStats(
            weight_bytes=sum(slot.nbytes for slot in weights),
            mapped_bytes=sum(slot.nbytes for slot in weights if slot.is_mapped),
            in_use=cache.in_use,
            peak=cache.peak,
            limit=self._limit,
            bytes_to_device=cache.arena.bytes_uploaded,
            seconds_waited=cache.seconds_waited,
        )

    def close(self) -> None:
        """Remove every model, and give the device's memory back. Closing again does nothing."""
        with contextlib.ExitStack() as removals, self._changing:
            self._is_closed = True
            for model, added in self._models.items():
                removals.callback(self._remove, model, added)
            if not self._models:
                self._cache.arena.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _slots(self) -> set[Slot]:
        return {slot for added in list(self._models.values()) for slot in added.slots}

    def _added(self, operation: str, model: nn.Module) -> _Added:
        if not isinstance(model, nn.Module) or (added := self._models.get(model)) is None:
            raise ValueError(f"Offload.{operation}: this {type(model).__name__} has not been added")
        return added
