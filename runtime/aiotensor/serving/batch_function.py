"""Calling a batcher's function, on the loop or on a thread, and splitting its result into answers."""

import asyncio
import contextvars
import inspect
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sized
from itertools import islice
from typing import Any

from aiotensor.cancellation import finish
from aiotensor.pipeline.functions import is_async, name_of
from aiotensor.pipeline.stages.base import as_failure
from aiotensor.threads import ThreadPool

_IF_OUTPUTS = "If they are a model's outputs, as from ONNX Runtime, pick one or return list(zip(*outputs))"


def _has_rows(value: Any, count: int) -> bool:
    shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", None)
    return isinstance(shape, tuple) and shape[:1] == (count,)


def _may_be_outputs(result: Any, count: int) -> bool:
    """Whether `result` looks like a model's several outputs, each with a row for each item."""
    if not isinstance(result, list | tuple) or not all(_has_rows(part, count) for part in result):
        return False
    return len(result) > 1 if isinstance(result, tuple) else any(hasattr(part, "shape") for part in result)


class BatchFunction:
    """The user's `fn`. A plain one has threads of its own, so that other work cannot keep it waiting."""

    def __init__(self, fn: Callable[[list[Any]], Any], concurrency: int) -> None:
        self.name = name_of(fn)
        self._fn = fn
        self._threads = None if is_async(fn) else ThreadPool(concurrency, "batcher", idle_seconds=None)
        if self._threads is not None:
            weakref.finalize(self, self._threads.shutdown, wait=False).atexit = False
        self._list_lengths: set[int] = set()  # the first two at which `fn` gave a list as long as its batch

    async def call(self, items: list[Any]) -> list[Any] | Exception:
        """An answer for each item, or an error that a smaller batch might not have."""
        count = len(items)  # `fn` may change the list
        try:
            result = await (self._fn(items) if self._threads is None else self._call_on(self._threads, items))
            if type(result) is not list and isinstance(result, Awaitable):
                result = await result
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            return as_failure(error, f"Batcher: {self.name}")  # something that `fn` awaited was cancelled
        except Exception as error:
            return error
        try:
            if not isinstance(result, list) or len(result) != count:
                return self._split(result, count)
            if len(self._list_lengths) < 2:
                # Two arrays of two rows may be two answers, or ONNX Runtime's two outputs. A batch of
                # another size tells which, since the number of outputs does not follow the batch.
                if count > 1 and self._list_lengths <= {count} and _may_be_outputs(result, count):
                    return self._ambiguous("list", "np.stack(answers)")
                self._list_lengths.add(count)
            return result
        except Exception as error:
            # The fault is in `fn` and not in an item, so smaller batches would only hide it.
            return [error] * count

    async def _call_on(self, threads: ThreadPool, items: list[Any]) -> Any:
        """A thread cannot be stopped, so a cancellation is raised once `fn` has returned."""
        job = threads.submit(contextvars.copy_context().run, self._call_plain, items)
        try:
            return await finish(job)
        except asyncio.CancelledError:
            if inspect.iscoroutine(job.result()):
                job.result().close()
            raise
        finally:
            del job  # its error's traceback holds this frame

    def _call_plain(self, items: list[Any]) -> Any:
        try:
            return self._fn(items)
        except StopIteration as error:  # a future cannot hold one
            raise as_failure(error, f"Batcher: {self.name}") from error

    def _ambiguous(self, kind: str, as_answers: str) -> TypeError:
        return TypeError(
            f"Batcher: {self.name} returned a {kind} whose parts each have a row for each item. "
            f"{_IF_OUTPUTS}; if they are the answers, return {as_answers}"
        )

    def _split(self, result: Any, count: int) -> list[Any]:
        # These would answer with their keys, in any order, or with their characters.
        if not isinstance(result, Sized) or isinstance(result, Mapping | set | frozenset | str | bytes):
            raise TypeError(
                f"Batcher: {self.name} must return a list or an array with an answer for each item, but it "
                f"returned {type(result).__name__}"
            )
        if hasattr(type(result), "columns"):
            raise TypeError(
                f"Batcher: {self.name} returned a {type(result).__name__}, which is split into columns and "
                "not rows. Return its rows: to_dict('records') in pandas, to_dicts() in Polars, or "
                "to_pylist() in Arrow"
            )
        if isinstance(result, tuple) and _may_be_outputs(result, count):
            raise self._ambiguous("tuple", "list(answers)")
        unsplit: Any = result
        if (length := len(result)) == count:
            answers = list(islice(unsplit, count + 1))
            if (length := len(answers)) == count:
                return answers
        message = f"Batcher: {self.name} was given {count} items, but returned {length} answers"
        raise ValueError(f"{message}. {_IF_OUTPUTS}" if _may_be_outputs(result, count) else message)

    def close(self) -> None:
        """End the threads, which must be idle."""
        if self._threads is not None:
            self._threads.shutdown()
