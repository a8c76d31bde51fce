"""Bounded stages over a plain or async iterable."""

from .pipeline import Pipeline
from .run import PipelineIterator
from .stats import PipelineStats, StageStats

__all__ = ["Pipeline", "PipelineIterator", "PipelineStats", "StageStats"]
