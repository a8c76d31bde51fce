from typing import Any, Self, TypeAlias

import numpy as np
from typing_extensions import disjoint_base

from aiotensor._native.images.augment import Steps
from aiotensor._native.kernels.gather import RowConversion

_Span: TypeAlias = tuple[int, int, int, int]

def load_libjpeg(module: bytes) -> bool: ...

@disjoint_base
class Transform:
    sample_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    def __new__(
        cls,
        size: tuple[int, int],
        channels: int,
        conversion: RowConversion,
        sample_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        planar: bool = False,
        resize: int | tuple[int, int] | None = None,
        crop: str | None = None,
        padding: int = 0,
        area: tuple[float, float] = (1, 1),
        ratio: tuple[float, float] = (1, 1),
        flip: bool = False,
        views: int = 1,
        interpolation: int = 0,
        upright: bool = False,
        background: tuple[int, ...] | None = None,
        steps: Steps | None = None,
        leader: Transform | None = None,
    ) -> Self: ...
    def plan(self, height: int, width: int, key: int, view: int = 0) -> tuple[_Span, _Span, bool] | None: ...
    def nearest(
        self, height: int, width: int, key: int, view: int, shape: tuple[int, ...]
    ) -> tuple[list[int], list[int]]: ...
    def render_jpeg(self, data: bytes) -> bytes | None: ...
