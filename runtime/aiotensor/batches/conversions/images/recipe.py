"""An `Image`'s `augment=`: native steps, and the Python functions that may stand among them."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aiotensor._native.images.augment import Steps
from aiotensor.dtypes import Array

Function: TypeAlias = Callable[[Array, np.random.Generator], Any]


class Canvas(NamedTuple):
    """What the steps work on. A level of its pixels ends up in the batch as `(level - zero) / unit`."""

    height: int
    width: int
    channels: int
    zero: Any = 0
    unit: Any = 1
    is_float: bool = False


class NativeStep(NamedTuple):
    """A step as the workers take it.

    With `picks`, it draws that many of the operations in `amounts`, each with one of its amounts. Without,
    it does them all in a random order, each with a number between its two amounts.
    """

    probability: float
    amounts: Mapping[str, Sequence[float]]
    picks: int = 0
    radii: Sequence[int] = (0, 0)  # of a blur, across and down
    interpolation: str = "nearest"
    fill: Sequence[int] = (0, 0, 0)
    ratio: Sequence[float] = (1, 1)  # of an erased box
    levels: bytes = b""  # 256 for each channel, of which each erased pixel draws one


class Step(ABC):
    """One of the augmentations of `at.augment`."""

    _moves_pixels = False

    @abstractmethod
    def _native(self, canvas: Canvas | None) -> NativeStep:
        """It raises for a wrong argument; without a canvas, only for one that is wrong for any image."""

    def __post_init__(self) -> None:
        self._native(None)


class Recipe:
    """The steps of one `Image`. The kernel does `last_steps`, which are those after the last function."""

    def __init__(self, given: Any, canvas: Canvas) -> None:
        self.steps = tuple(given) if isinstance(given, list | tuple) else (given,)
        self._stages: list[tuple[Steps | None, int, Function]] = []
        natives: list[tuple[int, NativeStep]] = []
        for number, step in enumerate(self.steps):
            if isinstance(step, Step):
                natives.append((number, step._native(canvas)))
            elif callable(step) and not isinstance(step, type) and _takes_two(step):
                self._stages.append((Steps(natives) if natives else None, number, step))
                natives = []
            else:
                raise TypeError(
                    "Image: augment is a list of steps, such as at.augment.Erase(), and of functions "
                    f"(pixels, rng) that return the new pixels; got {step!r:.200}"
                )
        self.last_steps = Steps(natives) if natives else None
        self.has_functions = bool(self._stages)

    def apply_functions(self, crops: Array, key: int, name: str) -> None:
        """Take one sample's HWC views through all but `last_steps`, in place."""
        for view, crop in enumerate(crops):
            for steps, number, function in self._stages:
                if steps is not None:
                    steps.apply(planes := np.ascontiguousarray(crop.transpose(2, 0, 1)), key, view)
                    crop[:] = planes.transpose(1, 2, 0)
                result = function(crop.copy(), np.random.default_rng([number, view, key]))
                pixels = np.atleast_3d(result)
                if pixels.dtype != np.uint8 or pixels.shape != crop.shape:
                    got = "None" if result is None else f"{pixels.dtype} of shape {np.shape(result)}"
                    raise TypeError(
                        f"{name}: {function!r} must return uint8 pixels of shape {crop.shape}, as it was "
                        f"given, but returned {got}"
                    )
                crop[:] = pixels


def _takes_two(function: Any) -> bool:
    """Another library's transform takes one argument, and would otherwise fail on every sample."""
    try:
        inspect.signature(getattr(function, "forward", function)).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # it is native, and does not say
        pass
    return True
