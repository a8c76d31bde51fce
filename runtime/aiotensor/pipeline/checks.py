"""Checks of the arguments that `Pipeline`'s stages and `Batcher` have in common."""

import numbers
import reprlib
from collections.abc import Callable
from typing import Any

from aiotensor.pipeline.functions import is_async, name_of


def check_callable(operation: str, name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{operation}: {name} must be callable, not {reprlib.repr(value)}")


def as_seconds(operation: str, name: str, value: float, kinds: str = "seconds") -> float:
    """`value`, which may be infinite. `kinds` is what the message offers in place of a wrong type."""
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise TypeError(f"{operation}: {name} must be {kinds}, not {reprlib.repr(value)}")
    if not value >= 0:
        raise ValueError(f"{operation}: {name} must be 0 or more seconds, not {value}")
    return float(value)


def check_weight_function(operation: str, weight: Callable[[Any], float], name: str = "weight") -> None:
    check_callable(operation, name, weight)
    if is_async(weight):
        raise TypeError(
            f"{operation}: {name} must be a plain function, but {name_of(weight)} is async; "
            f"work the {name} out beforehand, and keep it in the item"
        )


def as_weight(operation: str, given: float, name: str = "weight") -> float:
    """What a `weight` function returned, as a float: a narrow NumPy integer would wrap in a sum."""
    if not given >= 0:  # written so that NaN fails too
        raise ValueError(f"{operation}: {name} gave {given!r}; it must give 0 or more")
    return float(given)
