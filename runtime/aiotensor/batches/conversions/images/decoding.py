"""Gets a batch of images ready for its kernel: finds what that cannot decode, and has Pillow do it."""

import functools
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aiotensor._native.images.gather import ImageBatch
from aiotensor._native.images.transform import Transform
from aiotensor.arguments import Shape
from aiotensor.batches.conversions.images import pillow
from aiotensor.batches.conversions.images.recipe import Recipe
from aiotensor.batches.fetched import run_reads
from aiotensor.dtypes import Array, DType
from aiotensor.system_limits import usable_cores
from aiotensor.threads import map_on_threads

_LONGEST_SIDE = 2**30

# What a sample's crops are drawn from: its image's upright height and width, and its random key.
Draw: TypeAlias = tuple[int, int, int]


@functools.cache
def _threads() -> int:
    return min(usable_cores(), 16)  # the GIL leaves no work for more


@functools.cache
def _turns(process: int) -> threading.Semaphore:
    """One for each image being decoded, so that memory stays bounded however many calls are under way."""
    return threading.Semaphore(_threads())


def for_each_image(work: Callable[[int], Exception | None], places: Sequence[int]) -> dict[int, Exception]:
    """Do `work` for each place, on threads, and return the errors that it returns."""

    def in_turn(place: int) -> Exception | None:
        with _turns(os.getpid()):
            return work(place)

    outcomes = map_on_threads(in_turn, places, _threads())
    return {place: error for place, error in zip(places, outcomes, strict=True) if error is not None}


class Treatment(NamedTuple):
    """What an `Image` does to each sample: the kernel's share, Pillow's and that of the user's functions."""

    transform: Transform
    mode: str
    upright: bool
    recipe: Recipe
    like: Hashable  # the field that the transform's leader converts


class Origins(NamedTuple):
    """Where a batch's images come from, by their place in it."""

    name: Callable[[int], str]  # begins the message of an error
    fetch: Callable[[int], Any]  # gives a path, a memoryview or a Pillow image


def check_pixels(transform: Transform, name: str, shape: Shape, dtype: DType) -> None:
    """Refuse an array that is not an image, or that `transform` cannot crop."""
    if dtype != np.uint8:
        raise TypeError(
            f"{name} has dtype {dtype}, but pixels must be uint8. at.Convert normalises other numbers"
        )
    if len(shape) not in (2, 3) or shape[2:] > (4,) or not 0 < min(shape) <= max(shape) <= _LONGEST_SIDE:
        is_planar = len(shape) == 3 and 0 < shape[0] <= 4 < shape[2]
        remedy = "; move the channels last, as np.moveaxis(images, -3, -1) does without a copy"
        raise ValueError(
            f"{name} has shape {shape}, but an image is (height, width) or (height, width, 1 to 4 channels)"
            + (remedy if is_planar else "")
        )
    if transform.plan(shape[0], shape[1], 0) is None:
        raise ValueError(
            f"{name} has height {shape[0]} and width {shape[1]}, which is too small for the random crop; "
            "give a larger resize= or padding="
        )


def check_proportions(name: str, shape: Shape, leader: Draw) -> None:
    """Refuse a follower unless scaling it or its leader, and rounding the sides, could give the other."""
    (height, width), (leader_height, leader_width) = shape[:2], leader[:2]
    if abs(height * leader_width - width * leader_height) >= max(
        height + width, leader_height + leader_width
    ):
        is_turned = (height < width) != (leader_height < leader_width)
        remedy = ". If it was drawn on the image as that is stored, without its EXIF turn, pass upright=False"
        raise ValueError(
            f"{name} has height {height} and width {width}, but the image that it follows has "
            f"{leader_height} and {leader_width}, which are other proportions{remedy if is_turned else ''}"
        )


def find_undecodable(batch: ImageBatch) -> list[int]:
    """The places of the images that the kernel cannot take as they are."""
    if batch.undecided():  # arrays alone need no Pillow
        run_reads(batch.inspection(pillow.most_native_pixels()))
    return batch.undecided()


def render_now(
    batch: ImageBatch, treatment: Treatment, origins: Origins, more: Sequence[int]
) -> dict[int, Exception]:
    """Decode and resize the images that the kernel cannot take, and those at `more` places.

    Those also go through the recipe's functions. Returns the errors of those that fail.
    """
    by_pillow = find_undecodable(batch)
    for_workers = set(more).difference(by_pillow)
    draws = batch.draws()

    def crops_of(place: int) -> Array:
        if place in for_workers and (crops := batch.render(place)) is not None:
            return crops
        name, pixels = origins.name(place), origins.fetch(place)
        if not isinstance(pixels, np.ndarray):
            pixels = pillow.decode(pixels, treatment.mode, treatment.upright, name)
        check_pixels(batch.transform, name, pixels.shape, pixels.dtype)
        if (crops := batch.render(place, pixels)) is None:
            raise MemoryError(f"{name}: there is no memory to resize it")
        return crops

    def render(place: int) -> Exception | None:
        try:
            crops = crops_of(place)
        except (MemoryError, OSError, ValueError) as error:
            return error.with_traceback(None)  # whose frames would keep the image, and the batch
        try:
            if treatment.recipe.has_functions:
                treatment.recipe.apply_functions(crops, draws[place][2], origins.name(place))
        except Exception as error:
            return error
        return None

    return for_each_image(render, [*by_pillow, *for_workers])
