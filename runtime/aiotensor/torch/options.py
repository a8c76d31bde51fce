"""A loader's attributes as a loop finds them when it begins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.data import BatchSampler, IterableDataset

from aiotensor.data.generators import Generators
from aiotensor.data.resuming import has_own_state
from aiotensor.data.samplers import Share, sampler_share, unwrap
from aiotensor.runtime import Runtime


@dataclass(frozen=True)
class LoaderOptions:
    """An iterator keeps this and not the loader. A cycle would keep persistent workers alive after both."""

    dataset: Any
    sampler: Any
    batch_sampler: Any  # None if samples are not batched
    drop_last: bool
    generator: torch.Generator | None
    collate: Callable[[Any], Any]
    num_workers: int
    lookahead: int  # how many batches of indices PyTorch draws ahead of the consumer
    in_order: bool
    timeout: float | None
    persistent: bool
    worker_init: Callable[[int], None] | None
    context: Any  # of multiprocessing
    pin_memory: bool
    runtime: Runtime | None

    @classmethod
    def of(cls, loader: Any) -> Self:
        return cls(
            loader.dataset,
            loader.sampler,
            loader.batch_sampler,
            loader.drop_last,
            loader.generator,
            loader.collate_fn,
            loader.num_workers,
            # `num_workers` may have been raised from 0 since the loader was made.
            loader.num_workers * (2 if loader.prefetch_factor is None else loader.prefetch_factor),
            loader.in_order,
            loader.timeout or None,
            loader.persistent_workers and loader.num_workers > 0,
            loader.worker_init_fn,
            loader.multiprocessing_context or torch.multiprocessing,
            loader.pin_memory,
            loader.runtime,
        )

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_batched(self) -> bool:
        return self.batch_sampler is not None

    @property
    def index_sampler(self) -> Any:
        """What gives the keys of each batch."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def samplers(self) -> list[Any]:
        """The index sampler and those that it wraps, outermost first."""
        return unwrap(self.index_sampler)

    @property
    def stateful_sampler(self) -> Any:
        """The one whose own state says where a pass is, or None. Other wrappers may read ahead of theirs."""
        sampler = (
            self.batch_sampler.sampler if type(self.batch_sampler) is BatchSampler else self.index_sampler
        )
        return sampler if has_own_state(sampler) else None

    @property
    def share(self) -> Share:
        """The rank and the world size by which the sampler divides an epoch."""
        return sampler_share(self.index_sampler) or Share(0, 1)

    def generators(self) -> Generators:
        """The global generators, and the loader's own: `generator`, and the attributes of its samplers."""
        owners = {f"sampler{depth}": sampler for depth, sampler in enumerate(self.samplers)}
        return Generators(owners | ({"dataset": self.dataset} if self.is_stream else {}), self.generator)
