"""The runtimes behind calls that are given none, and no Tensor: one for each device, opened on first use."""

import os
from typing import Any

from aiotensor._native.bindings.engine import Engine
from aiotensor.interop.streams import CUDA
from aiotensor.runtime import Runtime

_runtimes: dict[tuple[int, str], Runtime] = {}  # by process too: a forked child needs its own


def private_engine(device: str) -> Engine:
    key = os.getpid(), device
    if key not in _runtimes:
        _runtimes.setdefault(key, Runtime(device))  # another thread may have come first
    return _runtimes[key]._engine


def engine_that_reaches(array: Any, preferred: Engine) -> Engine:
    """`preferred`, unless the array is on another CUDA card."""
    try:
        kind, index = array.__dlpack_device__()
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return preferred  # importing the array will say what is wrong with it
    if kind != CUDA or preferred.dlpack_device == (kind, index):
        return preferred
    return private_engine(f"cuda:{index}")
