"""`rt.stack` of trees, or with conversions: a loader's one batch. What blocks is left to a thread."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from aiotensor import copying
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.lease import keep_gates
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, allocate
from aiotensor._native.loader.order import SampleOrder
from aiotensor.arguments import as_shape
from aiotensor.batches.collate.collation import Builder, Collation, constant
from aiotensor.batches.collate.detaching import Detaching
from aiotensor.batches.conversions.base import Conversions, ConvertArgument
from aiotensor.batches.conversions.pad import Pad
from aiotensor.batches.listed import Listed, is_array
from aiotensor.batches.maker import BatchSettings, Draft, offers_of
from aiotensor.batches.rows import Errors, Offers, Part
from aiotensor.dtypes import Array
from aiotensor.errors import ClosedError
from aiotensor.events import After, UserEvent, WaitEvent
from aiotensor.tensor import Tensor
from aiotensor.threads import ThreadPool

# Each may wait for a tensor, and that for the work of another, so none must wait for a thread.
_threads = ThreadPool(4096, "helper")


class _Stacking(Collation):
    """Queues each field's work as it comes to it."""

    operation = "stack"

    def __init__(self, settings: BatchSettings, count: int, on_device: bool, after: After) -> None:
        order = SampleOrder(count, seed=int.from_bytes(os.urandom(8)))
        super().__init__(settings, order, range(count), range(count))
        self._on_device = on_device
        self._gates = keep_gates(b"stack", after)
        self._downloads: list[WaitEvent[Any]] = []  # of the field that is being read
        self._preparations: list[WaitEvent[Any]] = []
        self._followers: list[Callable[[], None]] = []  # each queues its field, once all leaders are known

    def _to_host(self, view: View) -> Array:
        out = np.empty(view.shape, view.dtype)
        self._downloads.append(Tensor(view).numpy(out, after=self._gates))
        return out

    def _stack_numbers(self, listed: Listed) -> Builder:
        if not any(is_array(value) and value.shape for value in listed.values):
            return super()._stack_numbers(listed)
        engine = self._settings.engine
        return constant(Tensor(copying.stack(engine, listed.values, self._on_device, self._gates)))

    def _add(self, part: Part, count: int) -> list[Builder]:
        if part.errors:
            raise part.errors[min(part.errors)]
        downloads, self._downloads = self._downloads, []
        targets = []
        for writer in (part.content, *part.companions.values()):
            assert writer is not None and not isinstance(writer, list)
            shape = as_shape("stack", (count, *writer.sample_shape), writer.dtype.itemsize)
            targets.append((writer, allocate(self._settings.engine, shape, writer.dtype, self._on_device)))
        self._draft.parts.append(part)
        if part.follow is None:
            self._submit(part, targets, downloads)
        else:
            self._followers.append(partial(self._submit, part, targets, downloads))
        return [constant(Tensor(target)) for _, target in targets]

    def _submit(self, part: Part, targets: list[tuple[Any, View]], downloads: list[WaitEvent[Any]]) -> None:
        engine, prepare, earlier = self._settings.engine, part.prepare, downloads
        if part.follow is not None:
            prepare = partial(_follow, part.follow, offers_of(self._draft.parts))
            earlier = [*downloads, *self._preparations]
        prepared = [] if prepare is None else [engine.event()]
        op = OpBuilder(engine, b"stack", [*self._gates, *earlier, *prepared])
        for writer, target in targets:
            writer.add_to(op, target, part.step)
        op.submit(None)
        if prepare is not None:
            _threads.submit(_prepare, prepare, earlier, prepared[0])
        if part.follow is None:
            self._preparations += prepared

    def draft(self, build: Builder) -> Draft:
        draft = super().draft(build)
        while self._followers:
            self._followers.pop()()
        return draft


def _follow(follow: Callable[[Offers], Errors], offers: Offers) -> Errors:
    if errors := follow(offers):
        raise errors[min(errors)]
    return {}


def _ends_well(event: WaitEvent[Any]) -> bool:
    with suppress(BaseException):
        event.wait()
        return True
    return False


def _prepare(prepare: Callable[[], object], earlier: list[WaitEvent[Any]], prepared: UserEvent[None]) -> None:
    """A sample that `prepare` finds bad makes the writer fail, so that the error is the tensor's own."""
    with suppress(asyncio.InvalidStateError, ClosedError):  # closing the runtime ends `prepared` first
        try:
            if all(map(_ends_well, earlier)):  # if not, the stack has failed with one already
                prepare()
        except BaseException as error:
            prepared.set_exception(error)
            prepared.exception()  # the tensor raises it, so it need not be logged as well
        else:
            prepared.set_result(None)


def stack(
    engine: Engine,
    given: Iterable[Any],
    convert: ConvertArgument,
    pad_value: Any,
    on_device: bool,
    after: After,
) -> Any:
    if isinstance(given, Mapping):
        raise TypeError(f"stack: needs a list of samples, got {type(given).__name__}; pass its values()")
    if not (samples := list(given)):
        raise ValueError("stack: there are no samples, so there is no shape or dtype to give the result")
    if pad_value is not None:
        if convert is not None:
            raise ValueError("stack: pad_value cannot be given with convert; use convert=at.Pad(value)")
        convert = Pad(pad_value)
    if convert is not None:
        samples = Detaching(False).detacher().detach(samples, True, False, 0)
    elif not isinstance(samples[0], tuple | Mapping):
        return Tensor(copying.stack(engine, samples, on_device, after))
    stacking = _Stacking(BatchSettings(engine, Conversions("stack", convert)), len(samples), on_device, after)
    return stacking.draft(stacking.stack(samples)).build([])
