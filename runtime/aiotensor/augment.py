"""Steps for `at.Image(augment=[...])`, with the arguments and the distributions of torchvision's.

Native workers run them in order on each view's 8-bit pixels, after the crop and the flip. Each step has a
probability `p`. Its draws depend only on the seed, the epoch, the sample, the view and its place in the list.

Example:
    steps = [at.augment.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8), at.augment.Grayscale(0.2)]
    two_views = at.Image(224, crop="random_resized", flip=True, augment=steps, views=2)
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from statistics import NormalDist
from typing import Any, Literal

import numpy as np

from aiotensor._native.images.augment import MOST_PICKS
from aiotensor.batches.conversions.images.arguments import (
    as_choice,
    as_colour,
    as_count,
    as_interpolation,
    as_number,
    as_range,
    per_channel,
)
from aiotensor.batches.conversions.images.recipe import Canvas, NativeStep, Step

__all__ = ["ColorJitter", "Erase", "GaussianBlur", "Grayscale", "RandAugment", "Solarize", "TrivialAugment"]

_LARGEST_FACTOR = 255  # which already takes a difference of one level to black or white


def _probability(step: Any) -> float:
    return as_number(type(step).__name__, "p", step.p, 0, 1)


@dataclass(frozen=True)
class ColorJitter(Step):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness, contrast, saturation: x for a factor between 1 - x (or 0) and 1 + x; or (low, high).
        hue: x for a turn of the colour circle between -x and x; or (low, high). The limit is 0.5.
    """

    brightness: float | Sequence[float] = 0
    contrast: float | Sequence[float] = 0
    saturation: float | Sequence[float] = 0
    hue: float | Sequence[float] = 0
    _: KW_ONLY
    p: float = 1

    def _native(self, canvas: Canvas | None) -> NativeStep:
        amounts = {}
        for name in "brightness", "contrast", "saturation", "hue":
            least, neutral, most = (-0.5, 0, 0.5) if name == "hue" else (0, 1, _LARGEST_FACTOR)
            if not np.ndim(given := getattr(self, name)):
                spread = as_number("ColorJitter", name, given, 0, most - neutral)
                given = max(neutral - spread, least), neutral + spread
            if (bounds := as_range("ColorJitter", name, given, least, most)) != (neutral, neutral):
                amounts[name] = bounds
        return NativeStep(_probability(self), amounts)


@dataclass(frozen=True)
class Grayscale(Step):
    """Gives all three channels the image's luma."""

    p: float = 1

    def _native(self, canvas: Canvas | None) -> NativeStep:
        return NativeStep(_probability(self), {"saturation": (0, 0)})


@dataclass(frozen=True)
class GaussianBlur(Step):
    """Blurs by a random amount. The image is mirrored at its edges.

    Args:
        kernel_size: The odd number of pixels that the blur reaches over, or (across, down).
        sigma: Its standard deviation in pixels, or (low, high).
    """

    kernel_size: int | Sequence[int]
    sigma: float | Sequence[float] = (0.1, 2.0)
    _: KW_ONLY
    p: float = 1

    def _native(self, canvas: Canvas | None) -> NativeStep:
        given: Any = self.kernel_size if np.ndim(self.kernel_size) else [self.kernel_size] * 2
        sizes = [as_count("GaussianBlur", "kernel_size", size) for size in given]
        if len(sizes) != 2 or not sizes[0] % 2 or not sizes[1] % 2:
            raise ValueError(
                f"GaussianBlur: kernel_size must be one or two odd numbers, got {self.kernel_size}"
            )
        radii = [size // 2 for size in sizes]
        if canvas is not None and (radii[0] >= canvas.width or radii[1] >= canvas.height):
            raise ValueError(
                f"GaussianBlur: kernel_size={self.kernel_size} must be less than twice the image's size, "
                f"which is {canvas[:2]}"
            )
        sigma = as_range("GaussianBlur", "sigma", self.sigma if np.ndim(self.sigma) else [self.sigma] * 2)
        return NativeStep(_probability(self), {"blur": sigma}, radii=radii)


@dataclass(frozen=True)
class Solarize(Step):
    """Inverts every level from `threshold` up. Levels run from 0 to 255, whatever the batch's dtype."""

    threshold: float
    p: float = 0.5

    def _native(self, canvas: Canvas | None) -> NativeStep:
        threshold = as_number("Solarize", "threshold", self.threshold, 0, 256)
        if 0 < threshold < 1:
            raise ValueError(f"Solarize: threshold is a level from 0 to 255, so multiply {threshold} by 255")
        return NativeStep(_probability(self), {"solarize": (threshold, threshold)})


def _policy(
    step: "RandAugment | TrivialAugment",
    canvas: Canvas | None,
    picks: int,
    magnitudes: Any,
    *,
    shear: float,
    shifts: tuple[float, float],
    degrees: float,
    change: float,
    dropped_bits: int,
) -> NativeStep:
    """The 14 operations of both. The keywords say how far each goes at the greatest magnitude."""
    name = type(step).__name__
    strengths = np.asarray(magnitudes) / (step.num_magnitude_bins - 1)
    signed = np.concatenate([strengths, -strengths])
    amounts = {
        **dict.fromkeys(("identity", "autocontrast", "equalize"), (0,)),
        **dict.fromkeys(("brightness", "saturation", "contrast", "sharpness"), 1 + change * signed),
        **dict.fromkeys(("shear_x", "shear_y"), shear * signed),
        "translate_x": shifts[0] * signed,
        "translate_y": shifts[1] * signed,
        "rotate": degrees * signed,
        "posterize": 8 - np.round(dropped_bits * strengths),
        "solarize": 255 * (1 - strengths),
    }
    return NativeStep(
        _probability(step),
        {operation: np.array(values, np.float32).tolist() for operation, values in amounts.items()},
        picks,
        interpolation=as_interpolation(name, step.interpolation),
        fill=as_colour(name, "fill", step.fill or 0, 3 if canvas is None else canvas.channels),
    )


@dataclass(frozen=True)
class RandAugment(Step):
    """Applies `num_ops` operations of one magnitude, each drawn from 14 that change colours or geometry.

    Args:
        magnitude: From 0 to `num_magnitude_bins - 1`.
        interpolation: "nearest", "bilinear" or "bicubic", for shears and rotations.
        fill: The level, or the colour, of the gaps that moving the image leaves.
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: int | Sequence[int] | None = None
    _: KW_ONLY
    p: float = 1
    _moves_pixels = True

    def _native(self, canvas: Canvas | None) -> NativeStep:
        picks = as_count("RandAugment", "num_ops", self.num_ops, 1, MOST_PICKS)
        bins = as_count("RandAugment", "num_magnitude_bins", self.num_magnitude_bins, 2)
        magnitude = as_count("RandAugment", "magnitude", self.magnitude, 0, bins - 1)
        shifts = (0, 0) if canvas is None else (canvas.width * 150 / 331, canvas.height * 150 / 331)
        return _policy(
            self, canvas, picks, [magnitude], shear=0.3, shifts=shifts, degrees=30, change=0.9, dropped_bits=4
        )


@dataclass(frozen=True)
class TrivialAugment(Step):
    """Applies one of `RandAugment`'s operations at a random magnitude, as `TrivialAugmentWide` does."""

    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: int | Sequence[int] | None = None
    _: KW_ONLY
    p: float = 1
    _moves_pixels = True

    def _native(self, canvas: Canvas | None) -> NativeStep:
        magnitudes = range(as_count("TrivialAugment", "num_magnitude_bins", self.num_magnitude_bins, 2))
        return _policy(
            self, canvas, 1, magnitudes, shear=0.99, shifts=(32, 32), degrees=135, change=0.99, dropped_bits=6
        )


@dataclass(frozen=True)
class Erase(Step):
    """Paints a random box over, as `RandomErasing` does at the end of a recipe.

    Args:
        scale: The least and the most of the image that the box covers.
        ratio: The least and the most of its height over its width.
        value: What the box holds in the batch, to the nearest level: one number, or one for each channel.
            So with `mean`, 0 is the mean colour. "random" is standard normal noise, clipped to the levels
            that there are; for uint8 it is uniform.
    """

    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: float | Sequence[float] | Literal["random"] = 0

    def _native(self, canvas: Canvas | None) -> NativeStep:
        amounts = {"erase": as_range("Erase", "scale", self.scale, 0, 1)}
        ratio = as_range("Erase", "ratio", self.ratio)
        return NativeStep(_probability(self), amounts, ratio=ratio, levels=self._levels(canvas))

    def _levels(self, canvas: Canvas | None) -> bytes:
        channels = 3 if canvas is None else canvas.channels
        if is_random := isinstance(self.value, str):
            as_choice("Erase", "value", self.value, ("random",))
            noise = [NormalDist().inv_cdf((level + 0.5) / 256) for level in range(256)]
            values = np.array(noise if canvas and canvas.is_float else range(256))[:, None]
        else:
            values = np.array(per_channel("Erase", "value", self.value, channels))
        if canvas is None:
            return b""
        levels = np.rint(np.broadcast_to(canvas.zero + values * canvas.unit, (256, channels)))
        if not is_random and not 0 <= levels.min() <= levels.max() <= 255:
            black, white = (np.round((level - canvas.zero) / canvas.unit, 2) for level in (0, 255))
            raise ValueError(
                f"Erase: value is what the batch holds, where black is {black} and white is {white}; got "
                f"{self.value!r}"
            )
        return bytes(levels.clip(0, 255).astype(np.uint8).T.tobytes())
