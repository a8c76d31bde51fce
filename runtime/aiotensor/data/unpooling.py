"""Takes samples out of pooled memory as they are fetched. There they could not give way to their batch."""

from collections.abc import Mapping
from operator import is_
from typing import Any

import numpy as np

from aiotensor.dtypes import Array
from aiotensor.events import WaitEvent
from aiotensor.tensor import Tensor


class Arriving(np.ndarray[Any, Any]):
    """Stands for a tensor of a sample. It has the values once `event` has ended."""

    event: WaitEvent[Array]


def _unpooled(value: Any) -> Any:
    if isinstance(value, Tensor):
        out = np.empty(value.shape, value.dtype)
        arriving = out.view(Arriving)
        arriving.event = value.numpy(out)
        return arriving
    if not isinstance(value, Mapping | tuple | list):
        return value
    parts = list(value.values() if isinstance(value, Mapping) else value)
    moved = [_unpooled(part) for part in parts]
    if all(map(is_, parts, moved)):
        return value
    if isinstance(value, Mapping):
        return dict(zip(value, moved, strict=True))
    return getattr(value, "_make", list if isinstance(value, list) else tuple)(moved)


class Unpooler:
    def __init__(self, is_needed: bool) -> None:
        self.is_needed = is_needed  # until a sample shows that the source gives no tensors

    def __call__(self, sample: Any) -> Any:
        moved = _unpooled(sample)
        self.is_needed = moved is not sample
        return moved
