"""Runs the loader's native gathers for a consumer that blocks."""

from time import perf_counter
from typing import Any

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.loader.prefetch_queue import PendingBatch, PrefetchQueue
from aiotensor._native.trace.recorder import note_loader_wait
from aiotensor.data.convert import Conversions
from aiotensor.data.sampling import Sampling
from aiotensor.data.settings import Settings
from aiotensor.errors import ClosedError
from aiotensor.interop.frameworks import as_framework
from aiotensor.private_runtimes import private_engine


def gather_settings(engine: Engine | None, conversions: Conversions, is_shuffled: bool = True) -> Settings:
    """Settings for making PyTorch's tensors, on the host if `engine` is None. The caller picks the rows."""
    return Settings(
        engine=engine or private_engine("cpu"),
        sampling=Sampling(1, is_shuffled, 0, False, 0, 1, "repeat", None),
        prefetch=0,
        conversions=conversions,
        sampler=None,
        collate=None,
        concurrency=0,
        skips=False,
        framework=as_framework("DataLoader", "torch"),
    )


def finish_batch(queue: PrefetchQueue, batch: PendingBatch, timeout: float | None = None) -> Any:
    """Wait for the batch, and return its tensors. After a TimeoutError it may be called again."""
    asked = perf_counter()
    if queue.taken is not batch:
        queue.take(batch)
    while True:
        while (event := queue.outstanding()) is not None:
            event.wait(timeout)
        if queue.closed or not batch.checks or all(check() for check in batch.checks):
            break
        queue.take(batch := batch.redo())
    if (views := queue.hand_over()) is None or batch.assemble is None:
        raise ClosedError("DataLoader: the epoch has ended")
    note_loader_wait(queue.engine, perf_counter() - asked, batch.number)
    return batch.assemble(views)
