"""Image: the conversion that decodes, crops, resizes, flips and normalises images."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np

from aiotensor._native.images.transform import Transform
from aiotensor._native.kernels.gather import RowConversion
from aiotensor.arguments import as_integer
from aiotensor.batches.conversions.base import Conversion
from aiotensor.batches.conversions.images.reading import EncodedImages, ListedImages, PixelRows
from aiotensor.batches.fetched import Encoded
from aiotensor.batches.listed import Listed
from aiotensor.batches.rows import Field, Rows
from aiotensor.batches.stored import Dense
from aiotensor.dtypes import DTypeLike, as_dtype

_LONGEST_SIDE = 65_535  # as in a JPEG
_CHANNELS = {"RGB": 3, "L": 1}
_DTYPES = ("uint8", "float16", "bfloat16", "float32", "float64")
_DEFAULTS = {"resize": None, "padding": 0, "area": (0.08, 1), "ratio": (3 / 4, 4 / 3)}
_CROPS_THAT_USE = {
    "resize": ("center", "random"),
    "padding": ("random",),
    "area": ("random_resized",),
    "ratio": ("random_resized",),
}


def _as_choice(name: str, given: Any, choices: tuple[Any, ...]) -> Any:
    if not isinstance(given, str | None) or given not in choices:
        raise ValueError(f"Image: {name} must be one of {', '.join(map(repr, choices))}, got {given!r}")
    return given


def _as_length(name: str, given: Any, least: int = 1) -> int:
    length = as_integer("Image", name, given, least)
    if length > _LONGEST_SIDE:
        raise ValueError(f"Image: {name} must be at most {_LONGEST_SIDE}, got {length}")
    return length


def _as_size(name: str, given: Any) -> int | tuple[int, int]:
    if not np.ndim(given):
        return _as_length(name, given)
    if len(given) != 2:
        raise ValueError(f"Image: {name} must be an integer or (height, width), got {given!r}")
    return _as_length(name, given[0]), _as_length(name, given[1])


def _as_numbers(name: str, given: Any) -> tuple[float, ...]:
    numbers = np.asarray(given)
    if numbers.dtype.kind not in "iuf":
        raise TypeError(f"Image: {name} must hold numbers, got {given!r}")
    if not np.isfinite(numbers).all():
        raise ValueError(f"Image: {name} must be finite, got {given!r}")
    return tuple(numbers.astype(np.float64).ravel().tolist())


def _as_range(name: str, given: Any, highest_low: float) -> tuple[float, ...]:
    bounds = _as_numbers(name, given)
    if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1]:
        raise ValueError(f"Image: {name} must be (low, high) with 0 < low <= high, got {given!r}")
    if bounds[0] > highest_low:
        raise ValueError(f"Image: {name} is a fraction of the whole image, such as (0.08, 1), got {given!r}")
    return bounds


def _per_channel(name: str, given: Any, mode: str) -> tuple[float, ...] | None:
    if given is None:
        return None
    values = _as_numbers(name, given)
    if len(values) not in (1, _CHANNELS[mode]):
        raise ValueError(
            f"Image: {name} has {len(values)} values, but mode {mode!r} has {_CHANNELS[mode]} channels"
        )
    if name == "std" and 0 in values:
        raise ValueError(f"Image: std has a zero, which nothing can be divided by: {given!r}")
    if name == "mean" and max(values) > 1:
        raise ValueError(
            f"Image: pixels are scaled to 0-1 before mean and std, so divide both by 255; got {given!r}"
        )
    return values


def _check_together(options: dict[str, Any], height: int, width: int) -> None:
    for name, crops in _CROPS_THAT_USE.items():
        if options[name] != _DEFAULTS[name] and options["crop"] not in crops:
            raise ValueError(
                f"Image: {name}= has no effect with crop={options['crop']!r}; it is for "
                f"crop={' or '.join(map(repr, crops))}"
            )
    if options["dtype"] == "uint8" and (options["mean"] or options["std"]):
        raise TypeError("Image: mean and std need a floating-point dtype; uint8 pixels are left as they are")
    if options["crop"] == "random" and (resize := options["resize"]) is not None:
        sides = (height, width) if isinstance(resize, tuple) else min(height, width)
        if np.any(np.add(resize, 2 * options["padding"]) < sides):
            raise ValueError(f"Image: resize={resize} leaves no room for a random crop of {(height, width)}")


class Image(Conversion):
    """Decodes, crops, resizes, flips and normalises images while native workers write them into a batch.

    It takes encoded images in any format that Pillow opens, Pillow images, and uint8 arrays of shape
    (height, width, channels). The steps are torchvision's, with antialiased bilinear resizing.

    Args:
        size: Of the result: an integer for a square, or (height, width).
        resize: Before a "center" or "random" crop: the length of the shorter side, or (height, width).
            Without it, "center" scales the image to just cover `size`, and "random" leaves it as it is.
        crop: "center", "random" (a window of `size`), "random_resized" (a box chosen by `area` and `ratio`,
            resized to `size`), or None (the whole image, stretched).
        padding: Black pixels added on each side before a "random" crop.
        area: The least and the most of the image that a "random_resized" box covers.
        ratio: The least and the most of that box's width over its height.
        flip: Mirror half of the images, left to right.
        mode: "RGB", or "L" for one channel of gray.
        layout: "CHW" or "HWC".
        dtype: "uint8", which leaves the pixels as they are, or a float, which scales them to 0-1.
        mean, std: The result is `(pixel - mean) / std`. Each is a number, or has one for each channel.
        like: Another field, whose random crops and flips this one is to share; or False for its own. Of two
            random conversions of different columns, one must say.

    Raises:
        ValueError: An argument is out of range, or has no effect with this `crop`.

    Example:
        augment = at.Image(224, crop="random_resized", flip=True, mean=0.45, std=0.225)
        loader = at.DataLoader(rt, at.ImageFolder("train"), 256, shuffle=True, convert={"image": augment})
        batch = rt.stack([jpeg_bytes, png_bytes], convert=at.Image(224, resize=256))
    """

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        resize: int | Sequence[int] | None = None,
        crop: Literal["center", "random", "random_resized"] | None = "center",
        padding: int = 0,
        area: Sequence[float] = (0.08, 1),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        flip: bool = False,
        mode: Literal["RGB", "L"] = "RGB",
        layout: Literal["CHW", "HWC"] = "CHW",
        dtype: DTypeLike = "float32",
        mean: Any = None,
        std: Any = None,
        like: Hashable = None,
    ) -> None:
        self._size = _as_size("size", size)
        self._mode = _as_choice("mode", mode, tuple(_CHANNELS))
        if not isinstance(flip, bool | np.bool_):
            raise TypeError(f"Image: flip must be True or False, got {flip!r}; True flips half of the images")
        target = as_dtype("Image", dtype)
        if target.name not in _DTYPES:
            raise TypeError(f"Image: dtype must be one of {', '.join(_DTYPES)}, got {target}")
        options: dict[str, Any] = {
            "resize": None if resize is None else _as_size("resize", resize),
            "crop": _as_choice("crop", crop, ("center", "random", "random_resized", None)),
            "padding": _as_length("padding", padding, least=0),
            "area": _as_range("area", area, 1),
            "ratio": _as_range("ratio", ratio, math.inf),
            "flip": bool(flip),
            "mode": mode,
            "layout": _as_choice("layout", layout, ("CHW", "HWC")),
            "dtype": target.name,
            "mean": _per_channel("mean", mean, mode),
            "std": _per_channel("std", std, mode),
        }
        sides = self._size if isinstance(self._size, tuple) else (self._size, self._size)
        _check_together(options, *sides)
        self._arguments = {"size": self._size, **options, "like": like}
        self._like = like
        self._is_random = bool(flip) or crop in ("random", "random_resized")

        channels, planar = _CHANNELS[mode], layout == "CHW"
        shape = (channels, *sides) if planar else (*sides, channels)
        mean, std = (
            None if given is None else np.array(given) for given in (options["mean"], options["std"])
        )
        scale = None if target == np.uint8 else 1 / 255
        conversion = RowConversion(np.dtype(np.uint8), target, shape, scale, mean, std, 0 if planar else 2)
        geometry = {name: options[name] for name in ("resize", "crop", "padding", "area", "ratio", "flip")}
        self._transform = Transform(
            sides,
            **geometry,
            channels=channels,
            planar=planar,
            conversion=conversion,
            sample_shape=shape,
            dtype=target,
        )

    def _bind(self, field: Field, rows: Rows) -> Rows | None:
        if isinstance(rows, Dense):
            return PixelRows(field, self._transform, rows)
        if isinstance(rows, Encoded):
            return EncodedImages(field, self._transform, self._mode, rows)
        return ListedImages(field, self._transform, self._mode, rows) if isinstance(rows, Listed) else None
