"""The batch maker: it turns rows or samples into pending batches, and those into the user's batches."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Coroutine, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from time import perf_counter
from typing import Any, Protocol, TypeVar

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.view import View
from aiotensor._native.loader.gather import Gather
from aiotensor._native.loader.queue import NO_BATCH, PendingBatch, PrefetchQueue
from aiotensor.batches.conversions.base import Conversions
from aiotensor.batches.conversions.convert import checked
from aiotensor.batches.rows import Errors, Field, Offers, Part, Piped, Rows
from aiotensor.errors import ClosedError, FormatError, add_note
from aiotensor.events import WaitEvent
from aiotensor.interop.frameworks import Framework
from aiotensor.tensor import Tensor

Result = TypeVar("Result")


@dataclass(frozen=True)
class BatchSettings:
    """What batches are made of, and for whom."""

    engine: Engine
    conversions: Conversions
    framework: Framework | None = None
    # Told of each sample that fails, which is then left out. Without it, the error is raised.
    on_error: Callable[[Exception], object] | None = None

    @property
    def on_device(self) -> bool:
        """Where batches are made: on the host only for a library that cannot reach the device."""
        return self.framework is None or self.framework.reaches_device(self.engine)

    @cached_property
    def output(self) -> Callable[[View], Any]:
        """What makes the user's tensor or array of a finished view."""
        return Tensor if self.framework is None else self.framework.adopter(self.engine)

    def bind(self, field: Field, rows: Rows) -> Rows:
        """`rows` with the field's conversions, and in a dtype that the framework has."""
        rows = self.conversions.bind(field, rows)
        if self.framework is None or not (narrowed := self.framework.narrowed_dtypes()):
            return rows
        remedy = 'JAX narrows 64-bit numbers unless you call jax.config.update("jax_enable_x64", True)'
        return Piped(rows, lambda g: checked(field, narrowed.get(g.dtype, g.dtype), remedy, g))


def offers_of(parts: Iterable[Part]) -> Offers:
    return {name: offer for part in parts for name, offer in part.offered.items()}


class Draft:
    """The parts of a batch, each with its number of rows. `build` makes the batch of all their tensors."""

    __slots__ = ("build", "counts", "parts")

    build: Callable[[list[Any]], Any]

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.counts: list[int] = []

    def prepare(self) -> Errors:
        """Do what blocks, and return one error for each sample that has any."""
        errors: dict[int, Exception] = {}
        for part in self.parts:
            if part.errors:
                errors = {**part.errors, **errors}
        for part in () if errors else self.parts:
            if part.prepare is not None:
                errors = {**part.prepare(), **errors}
        for part in () if errors else self.parts:
            if part.follow is not None:
                errors = {**part.follow(offers_of(self.parts)), **errors}
        return errors

    def redone(self) -> "Draft":
        draft = Draft()
        draft.parts = [part if part.redo is None else part.redo() for part in self.parts]
        draft.counts, draft.build = self.counts, self.build
        return draft


def check_companions(field: Field, part: Part, siblings: Container[Hashable] | None) -> None:
    """`siblings` are the names in use in the mapping that holds `field`; None if no mapping does."""
    for name in part.companions:
        if siblings is None:
            raise ValueError(
                f"{field.operation}: the conversion adds the field {name!r}, which needs a batch with named "
                "fields. Pass a dict of columns, or samples that are dicts"
            )
        if name in siblings:
            raise ValueError(
                f"{field.operation}: converting {field.name!r} adds the field {name!r}, but there is one "
                "already"
            )


class BatchRequest(Protocol):
    """The samples of one batch, as their source knows them."""

    def __len__(self) -> int: ...

    def draft(self) -> Draft: ...

    def without(self, places: Container[int]) -> "BatchRequest": ...

    def name(self, place: int) -> str | None:
        """What a note calls a sample. None if a place does not say which it was, so none can be left out."""


def run_now(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """The result of a coroutine that never suspends. It lets one body serve `for` and `async for`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: Result = end.value
    return result


class BatchMaker:
    """Serves one pass, whose batches are numbered from `first` on. `depth` of them may be made ahead.

    Any thread may `prepare` a batch and offer it to `queue`. The consumer takes each in turn.
    """

    def __init__(self, settings: BatchSettings, depth: int = 0, first: int = 0) -> None:
        self.settings = settings
        self.queue = PrefetchQueue(settings.engine, depth, first, settings.on_device)

    def prepare(
        self,
        batch: PendingBatch,
        request: BatchRequest,
        skipped: Iterable[Exception] = (),
        spares: Iterator[BatchRequest] | None = None,
        draft: Draft | None = None,
    ) -> PendingBatch:
        """Fill `batch` with the samples that can be read; if none can, with the first `spares` that can."""
        number, errors = batch.number, list(skipped)
        request, draft = self._without_failures(request, draft, errors)
        while draft is None and spares is not None:
            if (spare := next(spares, None)) is None or self.queue.closed:
                raise RuntimeError(
                    f"DataLoader: no sample of batch {number} could be read, nor any that might stand in for "
                    "them, so this rank cannot keep step with the others. Mend the cause, which is above"
                ) from errors[0]
            request, draft = self._without_failures(spare, None, [])  # those are reported in their own place
        batch.skipped = errors
        if draft is None:
            return batch
        gathers: list[Any] = []
        steps, counts = [], []
        for part, count in zip(draft.parts, draft.counts, strict=True):
            for content in (part.content, *part.companions.values()):
                if isinstance(content, Gather):
                    gathers.append(content)
                    steps.append(part.step)
                    counts.append(count)
            if part.redo is not None:
                batch.redo = partial(self._redo, number, request, spares, draft)
        build, output = draft.build, self.settings.output
        return batch.fill(gathers, steps, counts, lambda views: build(list(map(output, views))))

    def _redo(self, number: int, request: BatchRequest, spares: Any, draft: Draft) -> PendingBatch:
        return self.prepare(PendingBatch(number), request, (), spares, draft.redone())

    def _without_failures(
        self, request: BatchRequest, draft: Draft | None, skipped: list[Exception]
    ) -> tuple[BatchRequest, Draft | None]:
        while len(request):
            draft = draft or request.draft()
            if not (errors := draft.prepare()):
                return request, draft
            for place in sorted(errors):
                if (name := request.name(place)) is not None:
                    add_note(errors[place], f"while loading {name}")
                if name is None or self.settings.on_error is None:
                    raise errors[place]
                skipped.append(errors[place])
            request, draft = request.without(errors), None
        return request, None

    # For the consumer

    def take(self, batch: PendingBatch) -> bool:
        """Submit the next batch, and report the samples that it skips. False once the queue is closed."""
        if not self.queue.take(batch):
            return False
        for error in batch.skipped:
            assert self.settings.on_error is not None
            try:
                self.settings.on_error(error)
            except (StopIteration, StopAsyncIteration) as stop:  # which would pass for the end of the epoch
                raise RuntimeError(f"DataLoader: on_error raised {type(stop).__name__}") from stop
        return True

    async def _wait(
        self,
        wait: Callable[[WaitEvent[None]], Awaitable[None]],
        call: Callable[[Callable[[], PendingBatch]], Awaitable[PendingBatch]],
    ) -> None:
        queue = self.queue
        while (event := queue.outstanding()) is not None:
            try:
                await wait(event)
                continue
            except FormatError:
                if (batch := queue.taken) is None or (redo := batch.redo) is None:
                    raise
            redone = await call(redo)
            redone.mark = batch.mark
            self.take(redone)

    def wait(self) -> Awaitable[None]:
        """Ends when the taken batch is ready. Cancelling loses nothing."""
        return self._wait(lambda event: event, asyncio.to_thread)

    def wait_blocking(self, timeout: float | None = None) -> None:
        """Block until the taken batch is ready. After a TimeoutError it may be called again."""

        async def wait(event: WaitEvent[None]) -> None:
            event.wait(timeout)

        async def call(function: Callable[[], PendingBatch]) -> PendingBatch:
            return function()

        run_now(self._wait(wait, call))

    def finish(self, batch: PendingBatch, timeout: float | None = None) -> Any:
        """Take a batch that has samples, block until it is ready, and return it."""
        asked, queue = perf_counter(), self.queue
        if queue.taken is None or queue.taken.number != batch.number:
            self.take(batch)
        if not queue.is_ready():
            self.wait_blocking(timeout)
        if (result := queue.hand_over(asked)) is NO_BATCH:
            raise ClosedError("DataLoader: the epoch has ended")
        return result
