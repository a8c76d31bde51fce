"""What a conversion implements, and the conversions of all of a batch's fields."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from aiotensor.batches.rows import Field, Reordered, Rows


class Conversion(ABC):
    """What native workers do to each sample of a field while they write it into a batch."""

    _arguments: dict[str, Any]  # of the constructor, in its order, as plain values
    _is_random = False
    _like: Any = None  # the field that it follows; False for none; None if that was not said

    @abstractmethod
    def _bind(self, field: Field, rows: Rows) -> Rows | None:
        """`rows`, converted; or None for a form that it does not take. All take `Dense` and `Listed`.

        It raises at once if it cannot apply to these rows.
        """

    def _check_leader(self, leader: "Conversion") -> None:  # noqa: B027
        """Raise if it cannot follow a field that `leader` converts. `_bind` has that as `field.leader`."""

    @property
    def _follows(self) -> bool:
        return self._like is not None and self._like is not False

    def _given(self) -> tuple[Any, dict[str, Any]]:
        """The first argument, and those of the others that are not the defaults."""
        parameters = inspect.signature(type(self)).parameters
        (_, first), *others = self._arguments.items()
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        return first, {name: value for name, value in others if value != defaults[name]}

    def __reduce__(self) -> tuple[Any, ...]:
        first, others = self._given()
        return functools.partial(type(self), **others), (first,)

    def __repr__(self) -> str:
        first, others = self._given()
        return f"{type(self).__name__}({first!r}{''.join(f', {k}={v!r}' for k, v in others.items())})"


Chain: TypeAlias = Conversion | Sequence[Conversion]
ConvertArgument: TypeAlias = Mapping[Any, Chain] | Chain | None


class Conversions:
    """A `convert=` argument: for each field that it names, conversions that apply one after another."""

    def __init__(self, operation: str, given: ConvertArgument) -> None:
        self._operation = operation
        self.chains: dict[Hashable, Sequence[Conversion]] = {}
        by_field = given if isinstance(given, Mapping) else {} if given is None else {None: given}
        for field, chain in by_field.items():
            self.chains[field] = steps = tuple(chain) if isinstance(chain, list | tuple) else (chain,)
            if not steps or not all(isinstance(step, Conversion) for step in steps):
                raise TypeError(
                    f"{operation}: convert must map field names to conversions, such as at.Convert, "
                    f"at.Image or at.Pad, or to lists of those, got {given!r:.200}. The steps of "
                    "at.augment go in an Image's augment="
                )
        self._leaders = {f: self._leader_of(f) for f, chain in self.chains.items() if chain[0]._follows}
        # Each draws by its place here. Followers come last, so that adding one changes no other's crops.
        self._random = sorted(
            (field for field, chain in self.chains.items() if chain[0]._is_random),
            key=self._leaders.__contains__,
        )

    def _leader_of(self, field: Hashable) -> Conversion:
        follower = self.chains[field][0]
        if follower._like not in self.chains or self.chains[follower._like][0]._follows:
            raise ValueError(
                f"{self._operation}: the conversion of {field!r} has like={follower._like!r}, which must "
                "name another field of convert, whose own conversion follows none; those are "
                f"{list(self.chains)}"
            )
        follower._check_leader(leader := self.chains[follower._like][0])
        return leader

    def bind(self, field: Field, rows: Rows) -> Rows:
        if field.name in self._leaders:
            field = field._replace(leader=self._leaders[field.name])
        for conversion in self.chains.get(field.name, ()):
            rows = rows.converted(field, conversion)
        draw = self._random.index(field.name) if field.name in self._random else 0
        return Reordered(rows, lambda order: order.redrawn(draw)) if draw else rows

    def check(self, origins: Mapping[Hashable, Hashable]) -> None:
        """`origins` has each field that can be converted, with something that is equal for the same data."""
        for field in self.chains:
            if field not in origins:
                named = "no field" if field is None else repr(field)
                raise ValueError(
                    f"{self._operation}: convert names {named}; pass convert={{field: conversion}}, with "
                    f"fields among {list(origins)}"
                )
        # Of two columns, one may be the other's mask or depth map, or they may have nothing in common.
        unsaid = [field for field in self._random if self.chains[field][0]._like is None]
        for field in unsaid:
            if origins[field] != origins[unsaid[0]]:
                raise ValueError(
                    f"{self._operation}: {unsaid[0]!r} and {field!r} are both converted at random. "
                    f"Give the conversion of {field!r} like={unsaid[0]!r} for the same crops, or like=False "
                    "for its own"
                )
