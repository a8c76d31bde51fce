"""`Rows`: how a batch gets at one field's values, whatever they are stored in and however they are converted.

A column offers its rows in one of four forms: `Dense` (stored.py), or `Values`, `Ragged` or `Encoded`
(fetched.py). One batch's Python values are `Listed`. A conversion binds to a form, and the result is a `Rows`
again. The classes here wrap any of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View
from aiotensor._native.loader.gather import Gather
from aiotensor._native.loader.order import SampleOrder
from aiotensor.arguments import Shape
from aiotensor.dtypes import Array, DType

Errors = Mapping[int, Exception]  # of the samples that cannot be read, by their place in the batch
# By field, what gives the followers of that field something for each sample, such as the size of its image.
Offers = Mapping[Hashable, Callable[[], list[Any]]]


class Field(NamedTuple):
    """A field of a batch, and who is reading it. A sample that is one bare array has the field None."""

    name: Hashable
    operation: str
    engine: Engine
    to_host: Callable[[View], Array] | None = None  # for samples that are tensors, where those may come
    leader: Any = None  # the conversion of the field that this one's follows

    @property
    def is_stack(self) -> bool:
        """`rt.stack` must not block, so what `to_host` gives has its values only once the gathers run."""
        return self.operation == "stack"

    @property
    def subject(self) -> str:
        """What an error begins with."""
        return f"{self.operation}: " + ("a sample" if self.name is None else f"field {self.name!r}")


class Samples(NamedTuple):
    """The samples of one batch: `count` steps of an order, from `step` on."""

    order: SampleOrder
    step: int
    count: int  # type: ignore[assignment]

    def rows(self) -> Array:
        """Their rows in the column."""
        return self.order.rows(self.step, self.count)

    def positions(self) -> list[int]:
        """Their positions in the epoch, which their random choices depend on."""
        return self.order.positions(self.step, self.count)

    def without(self, places: Container[int]) -> "Samples":
        """The same, less those at these places in the batch. The others keep their positions in the epoch."""
        kept = [place for place in range(self.count) if place not in places]
        positions = self.positions()
        rows = self.rows()[kept].tolist()
        return Samples(self.order.of_rows(rows, [positions[place] for place in kept]), 0, len(kept))

    def listed(self) -> "Samples":
        """The same samples, as rows 0, 1, 2 ... of a list that holds just them."""
        return Samples(self.order.of_rows(range(self.count), self.positions()), 0, self.count)


class Writer(Protocol):
    """Writes one tensor of a batch. In a loader it is always a native `Gather`."""

    sample_shape: Shape
    dtype: DType

    def add_to(self, op: OpBuilder, target: View, step: int) -> None: ...


@dataclass(slots=True)
class Part:
    """One field's share of one batch."""

    # What writes its tensor; or its values, if they come as a list. None if there are errors.
    content: Writer | list[Any] | None
    # The step of the writers' own order at which the batch begins.
    step: int = 0
    # More fields that it adds to the batch, such as a mask.
    companions: Mapping[Hashable, Writer] = field(default_factory=dict)
    errors: Errors = field(default_factory=dict)
    # Work that blocks, and must be done before the writer runs. It may find more errors.
    prepare: Callable[[], Errors] | None = None
    # If the writer can fail on a sample, this gives a part whose `prepare` finds every such sample.
    redo: Callable[[], "Part"] | None = None
    # If its samples are padded to the longest, this gives the same part at a greater width.
    widen: Callable[[int], "Part"] | None = None
    padded_axis: int = 0  # of a sample
    # What other fields may learn of it, once it is prepared.
    offered: Offers = field(default_factory=dict)
    # Stands for `prepare` in a field that follows another. It runs after every `prepare` of the batch.
    follow: Callable[[Offers], Errors] | None = None


class Binder(Protocol):
    def _bind(self, field: Field, rows: "Rows") -> "Rows | None": ...


class Rows(ABC):
    """One reader's access to a field's rows. Several threads may use it at once."""

    blocks = True  # `read` needs a thread, because it waits for a disk or runs Python for each sample
    is_uniform = False  # all samples have one shape and none can fail by itself, so `gather` serves

    def begin_epoch(self, is_shuffled: bool) -> None:  # noqa: B027
        """Hear that an epoch begins. It must be quick, and leave any error to `read` or to the gather."""

    @abstractmethod
    def read(self, samples: Samples) -> Part: ...

    def gather(self, order: SampleOrder) -> Gather:
        """One gather that serves every batch of `order`, which is the quickest way. Only if `is_uniform`."""
        raise NotImplementedError

    def converted(self, field: Field, conversion: Binder) -> "Rows":
        """These rows after `conversion`. It raises at once if that cannot apply."""
        if (rows := conversion._bind(field, self)) is None:
            raise TypeError(f"{field.subject}: {conversion!r} cannot follow another conversion; put it first")
        return rows


class UniformRows(Rows):
    blocks = False
    is_uniform = True

    def read(self, samples: Samples) -> Part:
        return Part(self.gather(samples.order), samples.step)


class Wrapper(Rows):
    def __init__(self, inner: Rows) -> None:
        self.inner = inner
        self.blocks, self.is_uniform = inner.blocks, inner.is_uniform

    def begin_epoch(self, is_shuffled: bool) -> None:
        self.inner.begin_epoch(is_shuffled)


class Reordered(Wrapper):
    """Reads `inner` in the order that `reorder` makes of each, such as some of its rows."""

    def __init__(self, inner: Rows, reorder: Callable[[SampleOrder], SampleOrder]) -> None:
        super().__init__(inner)
        self.reorder = reorder

    @classmethod
    def selection(cls, inner: Rows, rows: Array) -> Rows:
        """Some rows of `inner`, in any order. `rows` is a contiguous int64 array, and within bounds."""
        return cls(inner, lambda order: order.through(rows)) if len(rows) else inner

    def read(self, samples: Samples) -> Part:
        return self.inner.read(samples._replace(order=self.reorder(samples.order)))

    def gather(self, order: SampleOrder) -> Gather:
        return self.inner.gather(self.reorder(order))

    def converted(self, field: Field, conversion: Binder) -> Rows:
        return Reordered(self.inner.converted(field, conversion), self.reorder)


class Checked(Wrapper):
    """`inner`, of which `check` finds the rows that cannot be read among those that it is given."""

    def __init__(self, inner: Rows, check: Callable[[Array], Errors], blocks: bool = False) -> None:
        super().__init__(inner)
        self.blocks, self.is_uniform = inner.blocks or blocks, False
        self._check = check

    def read(self, samples: Samples) -> Part:
        errors = self._check(samples.rows())
        return Part(None, errors=errors) if errors else self.inner.read(samples)

    def converted(self, field: Field, conversion: Binder) -> Rows:
        return Checked(self.inner.converted(field, conversion), self._check, self.blocks)


class Piped(Wrapper):
    """`inner`, with each of its gathers replaced by what `follow` makes of it."""

    def __init__(self, inner: Rows, follow: Callable[[Gather], Gather]) -> None:
        super().__init__(inner)
        self._follow = follow

    def read(self, samples: Samples) -> Part:
        return self._followed(self.inner.read(samples))

    def _followed(self, part: Part) -> Part:
        if not isinstance(part.content, Gather):
            return part
        redo, widen = part.redo, part.widen
        return replace(
            part,
            content=self._follow(part.content),
            redo=redo and (lambda: self._followed(redo())),
            widen=widen and (lambda width: self._followed(widen(width))),
        )

    def gather(self, order: SampleOrder) -> Gather:
        return self._follow(self.inner.gather(order))
