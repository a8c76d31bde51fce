"""Gets a batch of images ready for its kernel: finds what that cannot decode, and has Pillow do it."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiotensor._native.images.gather import ImageBatch
from aiotensor._native.images.transform import Transform
from aiotensor.arguments import Shape
from aiotensor.batches.conversions.images import pillow
from aiotensor.batches.fetched import run_reads
from aiotensor.dtypes import DType
from aiotensor.system_limits import usable_cores
from aiotensor.threads import map_on_threads

_LONGEST_SIDE = 2**30


@functools.cache
def _threads() -> int:
    return min(usable_cores(), 16)  # the GIL leaves no work for more


@functools.cache
def _turns(process: int) -> threading.Semaphore:
    """One for each image being decoded, so that memory stays bounded however many calls are under way."""
    return threading.Semaphore(_threads())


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


def find_undecodable(batch: ImageBatch) -> list[int]:
    """The places of the images that the kernel cannot take as they are."""
    if batch.undecided():  # arrays alone need no Pillow
        run_reads(batch.inspection(pillow.most_native_pixels()))
    return batch.undecided()


def render_now(batch: ImageBatch, mode: str, origins: Origins, more: Sequence[int]) -> dict[int, Exception]:
    """Decode and resize the images that the kernel cannot take, and those at `more` places.

    Returns the errors of those that cannot be decoded at all.
    """
    by_pillow = find_undecodable(batch)
    for_workers = set(more).difference(by_pillow)

    def render(place: int) -> Exception | None:
        if place in for_workers and batch.render(place):
            return None
        name = origins.name(place)
        try:
            source = origins.fetch(place)
            pixels = source if isinstance(source, np.ndarray) else pillow.decode(source, mode, name)
            check_pixels(batch.transform, name, pixels.shape, pixels.dtype)
        except (MemoryError, OSError, ValueError) as error:
            return error.with_traceback(None)  # whose frames would keep the image, and the batch
        return (
            None if batch.render(place, pixels) else MemoryError(f"{name}: there is no memory to resize it")
        )

    def render_in_turn(place: int) -> Exception | None:
        with _turns(os.getpid()):
            return render(place)

    places = [*by_pillow, *for_workers]
    outcomes = map_on_threads(render_in_turn, places, _threads())
    return {place: error for place, error in zip(places, outcomes, strict=True) if error is not None}
