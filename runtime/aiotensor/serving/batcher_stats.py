"""What a `Batcher` reports about itself."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

RECENT = 10_000  # percentiles are of this many of the latest values


@dataclass(frozen=True, slots=True)
class Percentiles:
    """The values that 50%, 90%, 99% and all of the samples do not exceed. All 0 before the first sample."""

    p50: float = 0
    p90: float = 0
    p99: float = 0
    max: float = 0

    @classmethod
    def of(cls, samples: Iterable[float]) -> Self:
        ordered = sorted(samples) or [0]
        return cls(*(ordered[math.ceil(len(ordered) * rank / 100) - 1] for rank in (50, 90, 99, 100)))


@dataclass(frozen=True, slots=True)
class BatcherStats:
    """A batcher's figures at one moment. `dataclasses.asdict` makes them ready for JSON.

    Attributes:
        pending: Callers who are waiting now.
        answered: Callers who got an answer.
        failed: Callers who got an error from `fn`, or in place of their answer.
        refused: Callers who got `QueueFull`.
        timed_out: Callers who got `TimeoutError` for their own `timeout`.
        cancelled: Callers who gave up.
        batches: Batches that were given to `fn`.
        retries: Further calls of `fn`, each with half of a batch that failed.
        batch_size: The number of items in each of the latest 10,000 batches.
        latency: Seconds from the call to the answer or error, for each of the latest 10,000 callers.
        queue_time: Seconds from the call until its batch left, for each of the latest 10,000 callers.
        function_time: Seconds that each of the latest 10,000 calls of `fn` took.
    """

    pending: int
    answered: int
    failed: int
    refused: int
    timed_out: int
    cancelled: int
    batches: int
    retries: int
    batch_size: Percentiles
    latency: Percentiles
    queue_time: Percentiles
    function_time: Percentiles
