"""What both loaders learn from a user's sampler and dataset: whose share it is, and what it is made of."""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from aiotensor.arguments import as_integer


class Share(NamedTuple):
    rank: int
    world_size: int


def unwrap(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, outermost first."""
    chain: list[Any] = []
    while sampler is not None and not any(sampler is outer for outer in chain):
        chain.append(sampler)
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner
    return chain


def sampler_share(sampler: Any) -> Share | None:
    """The share of a sampler that divides the data among ranks by itself, as `DistributedSampler` does."""
    for inner in unwrap(sampler):
        rank = getattr(inner, "rank", None)
        size = getattr(inner, "num_replicas", getattr(inner, "world_size", None))
        if type(rank) is int and type(size) is int and 0 <= rank < size:
            return Share(rank, size)
    return None


def process_share() -> Share:
    """This process's share, by `torch.distributed` or else by the variables that torchrun sets."""
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return Share(distributed.get_rank(), distributed.get_world_size())
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return Share(int(rank) if rank.isdecimal() else 0, int(size) if size.isdecimal() else 1)


def as_share(rank: int | None, world_size: int | None, sampler: Any) -> Share | None:
    """The share that the arguments give; None if they say nothing."""
    rank = None if rank is None else as_integer("DataLoader", "rank", rank, least=0)
    if world_size is None:
        if rank:
            raise ValueError(f"DataLoader: rank {rank} needs world_size= too")
        return None
    world_size = as_integer("DataLoader", "world_size", world_size, least=1)
    if world_size > 1 and rank is None:
        raise ValueError(
            f"DataLoader: world_size={world_size} needs rank= too, or every rank would be the first"
        )
    if rank is not None and rank >= world_size:
        raise ValueError(f"DataLoader: rank {rank} must be below world_size {world_size}")
    if world_size > 1 and (own := sampler_share(sampler)) is not None and own.world_size > 1:
        raise ValueError(
            f"DataLoader: the {type(sampler).__name__} gives this rank's share already, and rank= would take "
            "a share of that. Leave out rank= and world_size="
        )
    return Share(rank or 0, world_size)


def check_single_process() -> None:
    if (size := process_share().world_size) > 1:
        raise ValueError(
            f"DataLoader: this is one of {size} processes, and each would get the same batches. Pass rank= "
            "and world_size= to share the data among them; or world_size=1 if the data is this rank's own "
            "already, or if it should read all of it"
        )


def wrapped_by(dataset: Any) -> list[Any]:
    """The datasets that one of PyTorch's wrappers hands its calls on to; none for any other dataset."""
    kind = type(dataset)
    if not kind.__module__.startswith("torch."):
        return []
    if kind.__name__ == "Subset":
        return [dataset.dataset]
    inner = dataset.datasets if kind.__name__ in ("ConcatDataset", "StackDataset", "ChainDataset") else []
    inner = list(inner.values()) if isinstance(inner, Mapping) else inner
    return list(inner) if isinstance(inner, list | tuple) else []


def with_wrapped(dataset: Any) -> Iterator[Any]:
    yield dataset
    for inner in wrapped_by(dataset):
        yield from with_wrapped(inner)


def counted_by(sampler: Any) -> list[Any]:
    """What a sampler took its length from."""
    return [used for name in ("dataset", "data_source") if (used := getattr(sampler, name, None)) is not None]


def epoch_of(listener: Any) -> int | None:
    """The epoch that an object with `set_epoch` was last told of, if it shows that."""
    epoch: Any = getattr(listener, "epoch", getattr(listener, "_epoch", None))
    epoch = getattr(epoch, "value", epoch)  # of one that is shared with worker processes
    return int(epoch) if hasattr(listener, "set_epoch") and hasattr(epoch, "__index__") else None


class EpochListener:
    """Tells a sampler or a dataset of each epoch, until it turns out that the user does so."""

    def __init__(self, listener: Any) -> None:
        self._listener = listener
        self._told: int | None = None
        self._is_ours = True

    def announce(self, epoch: int) -> None:
        untouched = (None, -1, 0, epoch) if self._told is None else (self._told,)
        self._is_ours &= epoch_of(self._listener) in untouched
        if self._is_ours:
            self._listener.set_epoch(epoch)
            self._told = epoch_of(self._listener)


def listeners_among(candidates: Any) -> list[EpochListener]:
    return [EpochListener(it) for it in candidates if callable(getattr(it, "set_epoch", None))]
