"""Which layers are on the device: it fetches them for operations, ahead of them, and from any thread."""

import contextlib
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch

from aiotensor.errors import ClosedError, OutOfMemoryError
from aiotensor.tensor import Tensor
from aiotensor.torch.offload.arena import Arena, Copy
from aiotensor.torch.offload.eviction import Place, Places
from aiotensor.torch.offload.layers import Layer, Slot

# Modules are merged into layers up to this share of the limit, and uploads run about as far ahead. A larger
# share would keep less on the device from call to call, and a smaller one would make more, smaller uploads.
WINDOW = 1 / 8


class Cache:
    """A layer is safe from eviction only while one operation runs, so threads cannot block each other long.

    One lock guards everything but the removal of a ticket from `running`. An operation does not hold it while
    it computes or waits for an upload.
    """

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.seconds_waited = 0.0
        self.in_use = self.peak = 0
        self._copies: dict[Layer, Copy] = {}
        self._fixed: list[Copy] = []  # those that hold buffers
        self.running: dict[object, tuple[int, Collection[Layer]]] = {}  # each operation's thread and layers
        self._waiting_for_idle = 0
        self._clock = 0
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    @property
    def room(self) -> int:
        """The bytes that buffers leave for weights."""
        return self.arena.nbytes - sum(copy.layer.nbytes for copy in self._fixed if copy.buffers)

    def begin(self, ticket: object, layers: Collection[Layer]) -> dict[Layer, Copy]:
        """The device copies of `layers`, for one operation on this thread's current stream.

        Afterwards, even if this raises, take the ticket out of `running` and call `wake`.
        """
        stream = self.arena.current_stream()
        with self._lock:
            copies = self._begin(ticket, layers)
            for copy in () if stream is None else (*copies.values(), *self._fixed):
                copy.streams.add(stream)
        for copy in copies.values():
            self._wait_for(copy)
        return copies

    def wake(self) -> None:
        if self._waiting_for_idle:
            with self._lock:
                self._changed.notify_all()

    def _begin(self, ticket: object, layers: Collection[Layer]) -> dict[Layer, Copy]:
        if self._waiting_for_idle and not self._is_inside_operation():
            self._changed.wait_for(lambda: not self._waiting_for_idle)  # or a large layer could starve
        turns: Mapping[Layer, int] = {}
        for layer in layers:
            _check_held(layer)
            order = layer.orders[0]
            if len(layer.orders) > 1:
                order = max(layer.orders, key=lambda order: (order.is_in_call, len(order.layers)))
            if order.note(layer) or layer not in self._copies:
                turns = order.forecast()
        if not self._fetch(layers, turns):
            self._fetch_alone(layers, turns)
        self.running[ticket] = threading.get_ident(), layers
        self._clock += 1
        copies = {layer: self._copies[layer] for layer in layers}
        for copy in copies.values():
            copy.last_used, copy.is_early = self._clock, False
        self._run_ahead(turns, self.arena.nbytes * WINDOW)
        return copies

    def _wait_for(self, copy: Copy) -> None:
        if (arriving := copy.arriving) is None:
            return
        started = time.perf_counter()
        try:
            arriving.wait()
        except Exception:
            with self._lock:  # so that the next use tries again
                if self._copies.get(copy.layer) is copy:
                    self._evict(copy)
            raise
        with self._lock:
            copy.arriving = None
            self.seconds_waited += time.perf_counter() - started

    # Making room. All of these need the lock.

    def _places(self, layer: Layer, kept: Iterable[Layer]) -> Places:
        running = (layer for _, layers in list(self.running.values()) for layer in layers)
        spared = {*kept, *running, *(copy.layer for copy in self._fixed if copy.buffers)}
        return Places(self._copies.values(), layer.nbytes, self.arena.nbytes, spared)

    def _put(self, layer: Layer, place: Place) -> Copy:
        for victim in place.victims:
            self._evict(victim)
        copy = Copy(layer, place.start, place.start + layer.nbytes, self._clock)
        self.arena.upload(copy)
        self._copies[layer] = copy  # last, so that Ctrl-C cannot leave a copy that was never filled
        self.in_use += layer.nbytes
        self.peak = max(self.peak, self.in_use)
        return copy

    def _evict(self, copy: Copy) -> None:
        self.arena.vacate(copy)
        del self._copies[copy.layer]
        self.in_use -= copy.layer.nbytes
        if copy in self._fixed:
            self._fixed.remove(copy)

    def _fetch(self, layers: Collection[Layer], turns: Mapping[Layer, int] | None) -> bool:
        """Queue the uploads that `layers` lack, or return False. With no turns, pack them tightly."""
        for layer in layers:
            if layer not in self._copies:
                if not (options := self._places(layer, layers)):
                    return False
                place = options.lowest() if turns is None else options.cheapest(turns, self.room)
                self._put(layer, place)
        return True

    def _fetch_alone(self, layers: Collection[Layer], turns: Mapping[Layer, int]) -> None:
        """Other threads' layers are in the way, or else some of these are in the way of the rest."""
        if not self._is_inside_operation():
            self._wait_until_idle()
            for layer in layers:
                _check_held(layer)
            if self._fetch(layers, turns):
                return
            self._drop(layers)
            if self._fetch(layers, None):
                return
        needed = {*layers, *(layer for _, held in list(self.running.values()) for layer in held)}
        raise OutOfMemoryError(
            f"Offload: one operation needs {', '.join(sorted(layer.name for layer in needed))} together, "
            f"which take {sum(layer.nbytes for layer in needed):,} bytes and do not fit in the {self.room:,} "
            "that the limit leaves for weights. Raise the limit"
        )

    def _run_ahead(self, turns: Mapping[Layer, int], most: float) -> None:
        """Upload the layers that are expected next, until `most` bytes have come early."""
        sooner: list[Layer] = []
        early = 0
        for layer in turns:
            if early >= most:
                return
            if layer not in self._copies:
                if not (options := self._places(layer, sooner)):
                    return
                self._put(layer, options.cheapest(turns, self.room))
            early += layer.nbytes if self._copies[layer].is_early else 0
            sooner.append(layer)

    def _drop(self, layers: Iterable[Layer]) -> None:
        for layer in layers:
            if layer in self._copies:
                self._evict(self._copies[layer])

    def _is_inside_operation(self) -> bool:
        """Whether this thread's operation has called back into a model, as a custom operator may."""
        return any(thread == threading.get_ident() for thread, _ in list(self.running.values()))

    def _wait_until_idle(self) -> None:
        if self._is_inside_operation():
            raise RuntimeError("Offload: this cannot be done from inside an operation on one of its weights")
        try:
            self._waiting_for_idle += 1
            self._changed.wait_for(lambda: not self.running)
        finally:
            self._waiting_for_idle -= 1
            self._changed.notify_all()

    # For whole models

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        """A block during which no operation runs."""
        with self._lock:
            self._wait_until_idle()
            yield

    def forget(self, layers: Iterable[Layer]) -> None:
        """Evict layers, and wait until nothing reads their memory on either side."""
        with self.idle():
            for copy in [self._copies[layer] for layer in layers if layer in self._copies]:
                self._evict(copy)
                self.arena.settle(copy)

    def prefetch(self, turns: Mapping[Layer, int]) -> list[Tensor]:
        """Upload as many of these layers as fit, and return the ranges that are on their way."""
        with self._lock:
            self._clock += 1
            self._run_ahead({layer: steps for layer, steps in turns.items() if layer.orders}, float("inf"))
            copies = [self._copies[layer] for layer in turns if layer in self._copies]
            for copy in copies:
                copy.last_used, copy.is_early = self._clock, False
            return [copy.arriving for copy in copies if copy.arriving is not None]

    def reserve(self, buffers: Layer) -> dict[Slot, torch.UntypedStorage]:
        """Device memory that stays the buffers' for as long as any of it is referred to."""
        with self.idle():
            if not (options := self._places(buffers, ())):
                raise OutOfMemoryError(
                    f"Offload.add: other models' buffers leave no range of {buffers.nbytes:,} bytes for "
                    "this one's. Raise the limit"
                )
            copy = self._put(buffers, options.lowest())
            self.arena.settle(copy)
            storages = {slot: self.arena.storage(copy, slot) for slot in buffers.slots}
            for storage in storages.values():
                copy.buffers.watch(storage)
            self._fixed.append(copy)
            return storages

    def sweep(self) -> None:
        """Take back the ranges of buffers that have gone."""
        with self._lock:
            self._drop([copy.layer for copy in self._fixed if not copy.buffers])


def _check_held(layer: Layer) -> None:
    if not layer.orders:
        raise ClosedError(f"Offload: {layer.name} was used while another thread added or removed its model")
