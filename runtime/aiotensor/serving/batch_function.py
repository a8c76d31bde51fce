"""Calling a batcher's function, on the loop or on a thread, and splitting its result into answers."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Mapping, Sized
from itertools import islice
from typing import Any

from aiotensor.pipeline.functions import is_async, name_of
from aiotensor.pipeline.stages.base import as_failure


def _has_rows(value: Any, count: int) -> bool:
    return len(value) == count if isinstance(value, list) else getattr(value, "shape", ())[:1] == (count,)


class BatchFunction:
    """The user's `fn`. A plain one has threads of its own, so that other work cannot keep it waiting."""

    def __init__(self, fn: Callable[[list[Any]], Any], concurrency: int) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self.name = name_of(fn)
        self._fn = fn
        self._threads = None if is_async(fn) else ThreadPoolExecutor(concurrency, "aiotensor batcher")
        self._was_interrupted = False

    async def call(self, items: list[Any]) -> list[Any] | Exception:
        """An answer for each item, or the error that `fn` raised."""
        count = len(items)  # `fn` may change the list
        try:
            if self._threads is None:
                result = await self._fn(items)
            else:
                run = contextvars.copy_context().run
                result = await asyncio.wrap_future(self._threads.submit(run, self._call_plain, items))
            if type(result) is not list and isinstance(result, Awaitable):
                result = await result
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                self._was_interrupted = True
                raise
            return as_failure(error, f"Batcher: {self.name}")  # something that `fn` awaited was cancelled
        except Exception as error:
            return error
        try:
            return self._split(result, count)
        except Exception as error:
            # The fault is in `fn` and not in an item, so trying each alone would only hide it.
            return [error] * count

    def _call_plain(self, items: list[Any]) -> Any:
        try:
            return self._fn(items)
        except StopIteration as error:  # a future cannot hold one
            raise as_failure(error, f"Batcher: {self.name}") from error

    def _split(self, result: Any, count: int) -> list[Any]:
        if type(result) is list and len(result) == count:
            return result
        # A mapping of the right length would answer with its keys, and a set in any order.
        if not isinstance(result, Sized) or isinstance(result, Mapping | set | frozenset):
            raise TypeError(
                f"Batcher: {self.name} must return a list or an array with an answer for each item, but it "
                f"returned {type(result).__name__}"
            )
        if isinstance(result, tuple) and len(result) > 1 and all(_has_rows(part, count) for part in result):
            raise TypeError(
                f"Batcher: {self.name} returned a tuple whose parts each have a row for each item. If they "
                "are several outputs, return list(zip(*outputs)); if they are the answers, list(answers)"
            )
        unsplit: Any = result
        if (length := len(result)) == count:
            answers = list(islice(unsplit, count + 1))
            if (length := len(answers)) == count:
                return answers
        raise ValueError(f"Batcher: {self.name} was given {count} items, but returned {length} answers")

    def close(self) -> None:
        """End the threads, which are idle unless a call's task was cancelled."""
        if self._threads is not None:
            self._threads.shutdown(wait=not self._was_interrupted)
