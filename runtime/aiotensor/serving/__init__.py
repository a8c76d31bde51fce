"""What a model server needs: batching requests."""

from aiotensor.serving.batcher import Batcher
from aiotensor.serving.batcher_stats import BatcherStats

__all__ = ["Batcher", "BatcherStats"]
