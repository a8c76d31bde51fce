"""What checkpoints need from `torch.distributed`: where a DTensor's shard lies, and a way for ranks to meet.

Importing this does not import PyTorch. A program that has not imported it has no DTensors, and one rank.
"""

import contextlib
import functools
import hashlib
import json
import math
import sys
import time
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from aiotensor.arguments import Shape

_LONGEST_PAUSE = 0.05  # seconds between two looks at the store
_LEADERS_HEAD_START = 5  # seconds: rank 0 should time out first, since it knows who is missing


def rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return 0, 1
    return distributed.get_rank(), distributed.get_world_size()


def is_dtensor(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


class LocalShard(NamedTuple):
    """This rank's part of a DTensor."""

    array: Any
    shape: Shape  # of the whole
    offsets: Shape  # where `array` starts in the whole
    mesh: str  # equal for meshes of the same ranks, and empty for one of all the ranks
    identity: Hashable  # equal for tied DTensors, even where their shards are empty


def local_shard(where: str, dtensor: Any) -> LocalShard:
    with sys.modules["torch"].no_grad():
        local = dtensor.to_local()
    mesh, shape = dtensor.device_mesh, tuple(dtensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:  # this rank is outside the mesh
        offsets, local = (0,) * len(shape), local.new_empty((0,) * max(len(shape), 1))
    else:
        try:
            offsets, lengths = _box(shape, tuple(mesh.shape), tuple(coordinate), tuple(dtensor.placements))
        except ValueError as error:
            raise ValueError(f"{where} has the placements {dtensor.placements}, {error}") from None
        if lengths != local.shape and (local.numel() or math.prod(lengths)):
            raise ValueError(
                f"{where} has a shard of shape {tuple(local.shape)}, where its placements give {lengths}; "
                "split it as torch.chunk does, and give from_local its shape"
            )
    identity = local.untyped_storage(), local.storage_offset(), local.stride(), local.dtype, shape
    return LocalShard(local, shape, offsets, _name_of(mesh), (identity, tuple(dtensor.placements)))


@functools.lru_cache(1024)
def _box(shape: Shape, mesh: Shape, coordinate: Shape, placements: tuple[Any, ...]) -> tuple[Shape, Shape]:
    """The offsets and the lengths of one rank's shard."""
    if any(placement.is_partial() for placement in placements):
        raise ValueError("so its values are yet to be reduced; redistribute() it first")
    axes = {n: placement.dim for n, placement in enumerate(placements) if not placement.is_replicate()}
    # A strided shard, which FSDP makes of a tensor-parallel one, is cut after those that follow it.
    strided = [n for n in axes if getattr(placements[n], "split_factor", 1) > 1]
    for n in strided:
        if placements[n].split_factor != math.prod(mesh[m] for m in axes if m > n and axes[m] == axes[n]):
            raise ValueError("so a rank's part is not one block; redistribute() it first")
    offsets, lengths = [0] * len(shape), list(shape)
    for n in [n for n in axes if n not in strided] + strided[::-1]:
        axis = axes[n]
        chunk = -(-lengths[axis] // mesh[n])
        start = min(chunk * coordinate[n], lengths[axis])
        offsets[axis] += start
        lengths[axis] = min(chunk, lengths[axis] - start)
    return tuple(offsets), tuple(lengths)


def _name_of(mesh: Any) -> str:
    if mesh.size() == rank_and_world_size()[1]:
        return ""
    return hashlib.sha256(repr(sorted(mesh.mesh.flatten().tolist())).encode()).hexdigest()[:16]


class Meeting:
    """One save's messages between rank 0 and the others. Every method blocks.

    They pass through the process group's key-value store, so they cannot get among the training's
    collectives. The nth meeting of one rank is with the nth of each other. A wait lasts no longer than the
    group's timeout, and ends as soon as any rank has called `fail`.
    """

    def __init__(self) -> None:
        from aiotensor.interop.torch_internals import default_store

        self.rank, self.size = rank_and_world_size()
        self._store = default_store()
        self._timeout = self._store.timeout.total_seconds()
        self._step = 0
        while True:  # a meeting that timed out before this rank came is over
            self._prefix = f"aiotensor/{self._store.add(f'aiotensor/meetings/{self.rank}', 1)}/"
            if not self._store.check([self._prefix + "timed out"]):
                break

    def gather(self, message: Any) -> list[Any]:
        """Rank 0 gets every rank's message, which is JSON. The others get none, and do not wait."""
        self._step += 1
        if self.rank:
            self._send(f"from {self.rank}", message)
            return []
        return [message, *self._receive({rank: f"from {rank}" for rank in range(1, self.size)})]

    def scatter(self, answers: Sequence[Any]) -> Any:
        """Each rank gets its own of the answers that rank 0 gives."""
        if self.rank:
            return self._receive({0: f"to {self.rank}"})[0]
        for rank in range(1, self.size):
            self._send(f"to {rank}", answers[rank])
        return answers[0]

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks, unless one of them has failed first."""
        with contextlib.suppress(RuntimeError):  # the store has gone, which they will find too
            self._store.compare_set(self._prefix + "failure", "", f"rank {self.rank} failed: {error!r:.2000}")

    def leave(self) -> None:
        """Rank 0's process may hold the store, so it stays until the others have read their answers."""
        key = self._prefix + "left"
        with contextlib.suppress(RuntimeError):
            self._store.add(key, 1)
            if not self.rank:
                _poll(lambda: self._store.add(key, 0) == self.size, _LEADERS_HEAD_START)
                self._store.delete_key(key)

    def _key(self, name: str) -> str:
        return f"{self._prefix}{self._step}/{name}"

    def _send(self, name: str, message: Any) -> None:
        self._store.set(self._key(name), zlib.compress(json.dumps(message).encode(), 1))

    def _receive(self, names: dict[int, str]) -> list[Any]:
        store, failure = self._store, self._prefix + "failure"
        keys = [self._key(name) for name in names.values()]
        timeout = self._timeout + (_LEADERS_HEAD_START if self.rank else 0)
        # The store's own wait would keep the training's threads from using it meanwhile.
        if keys and not _poll(lambda: store.check([failure]) or store.check(keys), timeout):
            store.set(self._prefix + "timed out", "")
            late = [rank for rank, key in zip(names, keys, strict=True) if not store.check([key])]
            raise TimeoutError(
                f"save: nothing came from the ranks {late} in {self._timeout:g} s, the process group's "
                "timeout. With DTensors in the tree, every rank must call at.save"
            )
        if store.check([failure]):
            raise RuntimeError(f"save: {store.get(failure).decode()}")
        messages = [json.loads(zlib.decompress(store.get(key))) for key in keys]
        for key in keys:
            store.delete_key(key)
        return messages


def _poll(is_ready: Callable[[], bool], timeout: float) -> bool:
    began = time.monotonic()
    while not is_ready():
        if (waited := time.monotonic() - began) > timeout:
            return False
        time.sleep(min(0.001 + waited / 10, _LONGEST_PAUSE))
    return True
