"""Keeps a load's place among the operations on the Tensors that it fills.

What to read is not known until the header has been, so the place is kept by a function, as in `rt.run`, that
writes those Tensors. It lends their memory to the load, and returns when the load has ended.
"""

import asyncio
from concurrent.futures import Future
from typing import Any, NamedTuple

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.export import Export
from aiotensor._native.bindings.function_call import FunctionCall
from aiotensor._native.bindings.view import View, wrap_address, wrap_array
from aiotensor.interop import exports
from aiotensor.trees import TreePath


class HeldTensor(NamedTuple):
    view: View  # as it was at the call
    alias: View  # on the same memory, and not ordered against it


class Hold:
    """Later operations on `tensors` wait until `release`."""

    def __init__(self, operation: str, engine: Engine, tensors: dict[TreePath, View]) -> None:
        self._views = tensors
        views = list(tensors.values())
        self._sides = [view.on_device for view in views]
        self._earlier_writes = [view.wait_event(None) for view in views if not view.is_ready()]
        self._lent: Future[list[Export]] = Future()
        self._lent.set_running_or_notify_cancel()
        self._released: Future[str | None] = Future()
        self._wanted = engine.event()  # or the function would take a thread while the load waits for saves
        call = FunctionCall(engine, operation.encode())
        for view, on_device in zip(views, self._sides, strict=True):
            call.give(view, on_device, False, True)
            call.declare(view, on_device, False, True)
        self._ended = call.submit(self._keep, self._wanted)

    def _keep(self, lent: list[Export]) -> None:
        self._lent.set_result(lent)
        failure = self._released.result()
        lent.clear()
        self._views = {}
        if failure is not None:
            raise RuntimeError(f"the load into this tensor failed: {failure}")
        for write in self._earlier_writes:  # the load wrote nothing, so bytes that had failed must stay so
            write.wait()

    def _let_begin(self) -> None:
        if not self._wanted.done():
            self._wanted.set_result()

    async def acquire(self) -> dict[TreePath, HeldTensor]:
        """Wait for earlier operations."""
        self._let_begin()
        lent = asyncio.wrap_future(self._lent)
        either: list[asyncio.Future[Any]] = [lent, self._ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not lent.done():
            self._ended.result()
        lent_sides = zip(self._views.items(), lent.result(), self._sides, strict=True)
        return {
            path: HeldTensor(view, _alias(view, export, side)) for (path, view), export, side in lent_sides
        }

    async def release(self, has_written: bool, failure: str | None) -> None:
        """Let later operations go on. A failure after the first write fails the Tensors."""
        if has_written:
            self._earlier_writes = []
        self._released.set_result(failure if has_written else None)
        self._let_begin()
        if self._lent.done():
            await asyncio.wait([self._ended])
        if self._ended.done():
            self._ended.exception()  # the load's own error speaks for it


def _alias(view: View, export: Export, on_device: bool) -> View:
    if not on_device:
        return wrap_array(view.engine, exports.as_array(view, export))
    strides = None if view.is_contiguous else view.strides
    return wrap_address(
        view.engine, view.shape, view.dtype, True, export.handle, export.offset, False, export, None, strides
    )
