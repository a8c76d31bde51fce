"""rt.run: a Python function as an operation."""

import contextvars
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import CoroutineType
from typing import Any, TypeVar

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.export import Export
from aiotensor._native.bindings.function_call import FunctionCall
from aiotensor._native.bindings.view import View
from aiotensor.events import After, WaitEvent
from aiotensor.interop.frameworks import Framework, as_framework
from aiotensor.tensor import Tensor, view_of
from aiotensor.trees import map_leaves

Result = TypeVar("Result")


class _Slot:
    """Stands for a tensor among the arguments until its array exists."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number


class _Invocation:
    """What runs on the thread. It has the tensors that the arguments held at the call.

    Attributes:
        changed: The positions in `views` of those that the function wrote, though it was not to.
    """

    def __init__(self, engine: Engine, fn: Callable[..., Any], arguments: Any, framework: Framework):
        self._engine = engine
        self._fn = fn
        self._framework = framework
        self._context = contextvars.copy_context()
        self._sides: dict[int, bool] = {}
        self.views: list[View] = []
        self.changed: list[int] = []
        try:
            self._arguments = map_leaves(arguments, Tensor, self._add_slot)
        except RecursionError:
            raise ValueError(
                "run: an argument contains itself, or is nested too deeply to be searched for tensors; give "
                "it to the function with functools.partial"
            ) from None

    def _add_slot(self, tensor: Tensor) -> _Slot:
        self.views.append(tensor._view)
        return _Slot(len(self.views) - 1)

    def on_device(self, view: View) -> bool:
        """The side that the function uses: one for each storage, even if another thread moves that."""
        return self._sides.setdefault(view.storage_id, self._framework.computes_on_device(view))

    def __call__(self, exports: list[Export]) -> Any:
        try:
            return self._context.run(self._framework.run, self._engine, self._call, exports)
        finally:
            self.views.clear()  # or an exception's frames would keep the tensors

    def _call(self, exports: list[Export]) -> Any:
        arrays = [
            self._framework.array(view, export, self._sides[view.storage_id])
            for view, export in zip(self.views, exports, strict=True)
        ]
        args, kwargs = self._arguments
        if arrays:
            args, kwargs = map_leaves(self._arguments, _Slot, lambda slot: arrays[slot.number])
        watched = self._framework.watch(arrays, exports)
        try:
            result = self._fn(*args, **kwargs)
        except StopIteration as error:  # it would end the coroutine that awaits it, as if that had returned
            raise RuntimeError("run: the function raised StopIteration") from error
        finally:
            self.changed = watched()
            for array, export in zip(arrays, exports, strict=True):
                self._framework.take_back(array, export)
        if isinstance(result, CoroutineType):
            result.close()
            raise TypeError("run: the function returned a coroutine, which nothing would await")
        if self.changed:
            raise RuntimeError(
                f"run: the function changed tensor {self.views[self.changed[0]].id} in place, but it is not "
                "in writes=. Add it there, or have the function clone it first"
            )
        return result


def _views_of(name: str, given: Tensor | Iterable[Tensor]) -> list[View]:
    if isinstance(given, Tensor):
        return [given._view]
    if not isinstance(given, Iterable) or hasattr(given, "__dlpack__"):
        return [view_of("run", name, given)]
    return [view_of("run", f"an item of {name}", tensor) for tensor in given]


def run(
    engine: Engine,
    fn: Callable[..., Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    reads: Tensor | Iterable[Tensor] | None = None,
    writes: Tensor | Iterable[Tensor] = (),
    framework: str = "numpy",
    after: After = None,
    name: bytes = b"run",
) -> WaitEvent[Result]:
    """`Runtime.run`, for an engine. Messages and traces call the operation `name`."""
    if not callable(fn):
        raise TypeError(f"run: the first argument must be a function, got {type(fn).__name__}")
    if inspect.iscoroutinefunction(fn):
        raise TypeError(
            "run: the function runs on a thread, so it cannot be async; use a lease in a coroutine"
        )
    library = as_framework("run", framework)
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(type(key) is str for key in kwargs)):
        raise TypeError(f"run: kwargs must be a dict whose keys are names, got {kwargs!r:.100}")
    invocation = _Invocation(engine, fn, [list(args), dict(kwargs or ())], library)
    written = _views_of("writes", writes)

    call = FunctionCall(engine, name)
    for view in () if reads is None else _views_of("reads", reads):
        call.declare(view, invocation.on_device(view), True, False)
    for view in written:
        call.declare(view, invocation.on_device(view), False, True)
    for view, (is_read, is_written) in zip(invocation.views, call.touches(invocation.views), strict=True):
        on_device = invocation.on_device(view)
        if is_written and not library.writes_in_place(view, on_device):
            raise ValueError(
                f"run: framework={framework!r} cannot write the memory of tensor {view.id} in place. Leave "
                "it out of writes, return the new values, and store them with copy_from"
            )
        call.give(view, on_device, reads is None or not (is_read or is_written), is_written)
    return call.submit(invocation, after)
