"""Image: the conversion that decodes, crops, resizes, flips, augments and normalises images."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np

from aiotensor._native.images.augment import INTERPOLATIONS
from aiotensor._native.images.transform import Transform
from aiotensor._native.kernels.gather import RowConversion
from aiotensor.batches.conversions.base import Conversion
from aiotensor.batches.conversions.images.arguments import (
    as_choice,
    as_colour,
    as_count,
    as_interpolation,
    as_range,
    per_channel,
)
from aiotensor.batches.conversions.images.decoding import Treatment, check_pixels
from aiotensor.batches.conversions.images.reading import EncodedImages, ListedImages, PixelRows, one_by_one
from aiotensor.batches.conversions.images.recipe import Canvas, Function, Recipe, Step
from aiotensor.batches.fetched import Encoded
from aiotensor.batches.listed import Listed
from aiotensor.batches.rows import Field, Rows
from aiotensor.batches.stored import Dense
from aiotensor.dtypes import DTypeLike, as_dtype

_MOST_VIEWS = 1024
_CHANNELS = {"RGB": 3, "L": 1}
_DTYPES = ("uint8", "float16", "bfloat16", "float32", "float64")
# The arguments that choose crops and flips, with their defaults.
_GEOMETRY = {
    "resize": None,
    "crop": "center",
    "padding": 0,
    "area": (0.08, 1),
    "ratio": (3 / 4, 4 / 3),
    "flip": False,
}
_CROPS_THAT_USE = {
    "resize": ("center", "random"),
    "padding": ("random",),
    "area": ("random_resized",),
    "ratio": ("random_resized",),
}


def _as_size(name: str, given: Any) -> int | tuple[int, int]:
    if not np.ndim(given):
        return as_count("Image", name, given)
    if len(given) != 2:
        raise ValueError(f"Image: {name} must be an integer or (height, width), got {given!r}")
    return as_count("Image", name, given[0]), as_count("Image", name, given[1])


def _as_flag(name: str, given: Any, meaning: str) -> bool:
    if not isinstance(given, bool | np.bool_):
        raise TypeError(f"Image: {name} must be True or False, got {given!r}; True {meaning}")
    return bool(given)


def _as_statistic(name: str, given: Any, channels: int) -> tuple[float, ...] | None:
    if given is None:
        return None
    values = per_channel("Image", name, given, channels)
    if name == "std" and 0 in values:
        raise ValueError(f"Image: std has a zero, which nothing can be divided by: {given!r}")
    if name == "mean" and max(values) > 1:
        raise ValueError(
            f"Image: pixels are scaled to 0-1 before mean and std, so divide both by 255; got {given!r}"
        )
    return values


def _check_together(options: dict[str, Any], height: int, width: int) -> None:
    if options["area"][0] > 1:
        raise ValueError(
            f"Image: area is a fraction of the whole image, such as (0.08, 1), got {options['area']}"
        )
    for name, crops in _CROPS_THAT_USE.items():
        if options[name] != _GEOMETRY[name] and options["crop"] not in crops:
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


def check_leader(follower: Conversion, leader: Conversion) -> "Image":
    """The conversion that `follower` names with `like`, if its geometry can be followed."""
    subject = f"{type(follower).__name__}: like={follower._like!r}"
    if not isinstance(leader, Image):
        raise ValueError(f"{subject} must name a field that an at.Image converts, but that has {leader!r}")
    for image in leader, follower:
        for step in image._arguments.get("augment", ()):
            if isinstance(step, Step) and step._moves_pixels:
                raise ValueError(
                    f"{subject} shares only the crop and the flip, but {type(step).__name__} would also move "
                    "one field's pixels. Use steps that leave them in place, such as ColorJitter"
                )
    return leader


class Image(Conversion):
    """Decodes, crops, augments and normalises images while native workers write them into a batch.

    It takes encoded images in any format that Pillow opens, Pillow images, and uint8 arrays of shape
    (height, width, channels). The steps are torchvision's, with Pillow's antialiased resizing.

    Args:
        size: Of the result: an integer for a square, or (height, width).
        resize: Before a "center" or "random" crop: the length of the shorter side, or (height, width).
            Without it, "center" scales the image to just cover `size`, and "random" leaves it as it is.
        crop: "center", "random" (a window of `size`), "random_resized" (a box chosen by `area` and `ratio`,
            resized to `size`), "fit" (the whole image in its proportions, with black below or to its right),
            or None (the whole image, stretched).
        padding: Black pixels added on each side before a "random" crop.
        area: The least and the most of the image that a "random_resized" box covers.
        ratio: The least and the most of that box's width over its height.
        flip: Mirror half of the images, left to right.
        mode: "RGB", or "L" for one channel of gray.
        layout: "CHW" or "HWC".
        dtype: "uint8", which leaves the pixels as they are, or a float, which scales them to 0-1.
        mean, std: The result is `(pixel - mean) / std`. Each is a number, or has one for each channel.
        interpolation: "bilinear", "bicubic" or "nearest".
        upright: Turn each image as its EXIF orientation says.
        background: The level or the colour that shows through transparent pixels. None ignores alpha.
        augment: Steps of `at.augment`, which follow the crop and the flip. A function `(pixels, rng)` that
            returns new uint8 HWC pixels may stand among them, and runs on a thread.
        views: Add an axis of this many separate draws, after the batch's. Each image is decoded once.
        like: Another field, whose crops, flips and views this one is to share, at any resolution and `size`;
            or False for its own. Of two random conversions of different columns, one must say.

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
        crop: Literal["center", "random", "random_resized", "fit"] | None = "center",
        padding: int = 0,
        area: Sequence[float] = (0.08, 1),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        flip: bool = False,
        mode: Literal["RGB", "L"] = "RGB",
        layout: Literal["CHW", "HWC"] = "CHW",
        dtype: DTypeLike = "float32",
        mean: Any = None,
        std: Any = None,
        interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
        upright: bool = True,
        background: int | Sequence[int] | None = 255,
        augment: Sequence[Step | Function] = (),
        views: int | None = None,
        like: Hashable = None,
    ) -> None:
        size = _as_size("size", size)
        self._sides = size if isinstance(size, tuple) else (size, size)
        channels = _CHANNELS[as_choice("Image", "mode", mode, tuple(_CHANNELS))]
        self._dtype = as_dtype("Image", dtype)
        if self._dtype.name not in _DTYPES:
            raise TypeError(f"Image: dtype must be one of {', '.join(_DTYPES)}, got {self._dtype}")
        if like is True or not isinstance(like, Hashable):
            raise TypeError(f"Image: like is the name of another field, or False; got {like!r}")
        self._colour = None if background is None else as_colour("Image", "background", background, channels)
        self._arguments = options = {
            "size": size,
            "resize": None if resize is None else _as_size("resize", resize),
            "crop": as_choice("Image", "crop", crop, ("center", "random", "random_resized", "fit", None)),
            "padding": as_count("Image", "padding", padding, least=0),
            "area": as_range("Image", "area", area),
            "ratio": as_range("Image", "ratio", ratio),
            "flip": _as_flag("flip", flip, "flips half of the images"),
            "mode": mode,
            "layout": as_choice("Image", "layout", layout, ("CHW", "HWC")),
            "dtype": self._dtype.name,
            "mean": _as_statistic("mean", mean, channels),
            "std": _as_statistic("std", std, channels),
            "interpolation": as_interpolation("Image", interpolation),
            "upright": _as_flag("upright", upright, "applies the EXIF orientation"),
            "background": self._colour and (self._colour if len(set(self._colour)) > 1 else self._colour[0]),
            "augment": (),
            "views": None if views is None else as_count("Image", "views", views, most=_MOST_VIEWS),
            "like": like,
        }
        _check_together(options, *self._sides)

        canvas = Canvas(*self._sides, channels)
        if self._dtype != np.uint8:
            zero, unit = 255 * np.array(options["mean"] or 0), 255 * np.array(options["std"] or 1)
            canvas = canvas._replace(zero=zero, unit=unit, is_float=True)
        self._recipe = Recipe(augment, canvas)
        options["augment"] = self._recipe.steps
        self._like = like
        self._is_random = bool(flip or self._recipe.steps) or crop in ("random", "random_resized")
        self._transform = self._new_transform(options["views"], {name: options[name] for name in _GEOMETRY})

    def _new_transform(self, views: int | None, geometry: dict[str, Any]) -> Transform:
        options = self._arguments
        channels, planar = _CHANNELS[options["mode"]], options["layout"] == "CHW"
        shape = (channels, *self._sides) if planar else (*self._sides, channels)
        mean, std = (
            None if given is None else np.array(given) for given in (options["mean"], options["std"])
        )
        scale = None if self._dtype == np.uint8 else 1 / 255
        conversion = RowConversion(
            np.dtype(np.uint8), self._dtype, shape, scale, mean, std, 0 if planar else 2
        )
        return Transform(
            self._sides,
            channels,
            conversion,
            (views, *shape) if views else shape,
            self._dtype,
            planar=planar,
            views=views or 1,
            interpolation=INTERPOLATIONS.index(options["interpolation"]),
            upright=options["upright"],
            background=self._colour,
            steps=self._recipe.last_steps,
            **geometry,
        )

    def _check_leader(self, leader: Conversion) -> None:
        theirs = check_leader(self, leader)._arguments
        for name, default in (_GEOMETRY | {"views": None}).items():
            if self._arguments[name] not in (default, theirs[name]):
                raise ValueError(
                    f"Image: {name}={self._arguments[name]!r} has no effect with like={self._like!r}, whose "
                    f"crops have {name}={theirs[name]!r}. Leave it out"
                )

    def _bind(self, field: Field, rows: Rows) -> Rows | None:
        transform, options = self._transform, self._arguments
        if (leader := field.leader) is not None:
            transform = self._new_transform(leader._arguments["views"], {"leader": leader._transform})
        treatment = Treatment(transform, options["mode"], options["upright"], self._recipe, self._like)
        if isinstance(rows, Dense):
            check_pixels(transform, field.subject, rows.shape, rows.dtype)
            if leader is None and not self._recipe.has_functions:
                return PixelRows(field, transform, rows)
            return one_by_one(field, rows).converted(field, self)
        if isinstance(rows, Encoded):
            return EncodedImages(field, treatment, rows)
        return ListedImages(field, treatment, rows) if isinstance(rows, Listed) else None
