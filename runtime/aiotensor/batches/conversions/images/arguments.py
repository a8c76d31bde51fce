"""Checks of the arguments that `Image` and the steps of `at.augment` share."""

import math
from typing import Any

import numpy as np

from aiotensor._native.images.augment import INTERPOLATIONS
from aiotensor.arguments import as_integer

LONGEST_SIDE = 65_535  # as in a JPEG


def as_choice(operation: str, name: str, given: Any, choices: tuple[Any, ...]) -> Any:
    if not isinstance(given, str | None) or given not in choices:
        raise ValueError(f"{operation}: {name} must be one of {', '.join(map(repr, choices))}, got {given!r}")
    return given


def as_interpolation(operation: str, given: Any) -> Any:
    """A name, or a member of torchvision's `InterpolationMode`."""
    return as_choice(operation, "interpolation", getattr(given, "value", given), INTERPOLATIONS)


def as_count(operation: str, name: str, given: Any, least: int = 1, most: int = LONGEST_SIDE) -> int:
    count = as_integer(operation, name, given, least)
    if count > most:
        raise ValueError(f"{operation}: {name} must be at most {most}, got {count}")
    return count


def as_numbers(
    operation: str, name: str, given: Any, least: float = -math.inf, most: float = math.inf
) -> tuple[float, ...]:
    numbers = np.asarray(given)
    if numbers.dtype.kind not in "iuf":
        raise TypeError(f"{operation}: {name} must hold numbers, got {given!r}")
    if not np.isfinite(numbers).all():
        raise ValueError(f"{operation}: {name} must be finite, got {given!r}")
    if ((numbers < least) | (numbers > most)).any():
        raise ValueError(f"{operation}: {name} must be from {least} to {most}, got {given!r}")
    return tuple(numbers.astype(np.float64).ravel().tolist())


def as_number(operation: str, name: str, given: Any, least: float, most: float) -> float:
    if np.ndim(given):
        raise TypeError(f"{operation}: {name} must be one number, got {given!r}")
    return as_numbers(operation, name, given, least, most)[0]


def as_range(operation: str, name: str, given: Any, *limits: float) -> tuple[float, ...]:
    """(low, high), within `limits`; or without those, above zero."""
    bounds = as_numbers(operation, name, given, *limits)
    if len(bounds) != 2 or bounds[0] > bounds[1] or (not limits and bounds[0] <= 0):
        rule = "low <= high" if limits else "0 < low <= high"
        raise ValueError(f"{operation}: {name} must be (low, high) with {rule}, got {given!r}")
    return bounds


def per_channel(operation: str, name: str, given: Any, channels: int) -> tuple[float, ...]:
    values = as_numbers(operation, name, given)
    if len(values) not in (1, channels):
        mode = "RGB" if channels == 3 else "L"
        raise ValueError(
            f"{operation}: {name} has {len(values)} values, but mode {mode!r} has {channels} channels"
        )
    return values


def as_colour(operation: str, name: str, given: Any, channels: int) -> tuple[int, ...]:
    """Red, green and blue, from one level or from one for each channel."""
    levels = per_channel(operation, name, given, channels)
    if not all(level.is_integer() and 0 <= level <= 255 for level in levels):
        raise ValueError(f"{operation}: {name} must hold whole levels from 0 to 255, got {given!r}")
    return tuple(map(int, levels * 3))[:3]
