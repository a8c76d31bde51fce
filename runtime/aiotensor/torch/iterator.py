"""What `iter(loader)` and `aiter(loader)` give."""

import asyncio
import contextvars
import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, Self

from torch.autograd import profiler

from aiotensor.cancellation import finish_if_cancelled
from aiotensor.interop import torch_internals
from aiotensor.pipeline.receipts import Receipts
from aiotensor.threads import ThreadPool
from aiotensor.torch.epoch import LoaderPass, PersistentWorkers
from aiotensor.torch.feeds.base import Delivery
from aiotensor.torch.options import LoaderOptions
from aiotensor.torch.placement import on_current_stream
from aiotensor.torch.resume import Bookmark


class BatchIterator(torch_internals.LoaderIterator):
    """One epoch, or with `persistent_workers` each in turn. Dropping it ends its workers."""

    _epoch: LoaderPass | None = None
    _is_stopped = False
    _closing: Future[None] | None = None  # the last that was left to a thread, which includes any earlier

    def __init__(self, loader: Any, bookmark: Bookmark) -> None:
        self._bookmark = bookmark
        self._crew = PersistentWorkers()
        self._owner = os.getpid()
        self._thread: ThreadPool | None = None  # on which `async for` waits
        self._fetching: Future[Delivery | None] | None = None  # it outlasts a wait that is cancelled
        self._is_awaited = False
        if loader.pin_memory and loader.pin_memory_device:
            warnings.warn("pin_memory_device is deprecated, and the current device is used", stacklevel=2)
        loader.check_worker_number_rationality()
        self.begin(loader)

    def begin(self, loader: Any) -> None:
        """Begin the next epoch."""
        if self._owner != os.getpid():  # what there is belongs to the process that this one was forked from
            self._owner, self._crew = os.getpid(), PersistentWorkers(self._crew.seed)
            self._epoch = self._thread = self._fetching = self._closing = None
        fetching, self._fetching = self._fetching, None
        if fetching is not None and not fetching.cancel() and not fetching.done():
            self._stop()  # a wait was given up, and waiting for that batch here would block the loop
        elif self._epoch is not None and not self._is_stopped:
            self._epoch.close()
        self._given = 0
        self._promised: int | None = torch_internals.reported_length(loader)
        self._epoch = LoaderPass(LoaderOptions.of(loader), self._bookmark, self._crew)
        self._is_stopped = False

    def _receipts(self) -> Receipts:
        assert self._epoch is not None
        self._epoch.defer(receipts := Receipts())
        return receipts

    def state_dict(self) -> dict[str, Any]:
        """Where this loop is, whatever others are reading the loader. Give it to `load_state_dict` there."""
        assert self._epoch is not None
        return self._bookmark.save(self._epoch.options, self._epoch.loop)

    def __len__(self) -> int:
        assert self._epoch is not None
        return len(self._epoch.options.index_sampler)

    def __next__(self) -> Any:
        assert self._epoch is not None
        if self._fetching is not None:
            fetching, self._fetching = self._fetching, None
            if not fetching.cancel():
                return self._count(self._epoch.deliver(fetching.result()))
        if torch_internals.is_profiling():
            with profiler.record_function("enumerate(DataLoader)#aiotensor.__next__"):
                return self._count(self._epoch.deliver(self._epoch.fetch()))
        return self._count(self._epoch.deliver(self._epoch.fetch()))

    def _count(self, batch: Any) -> Any:
        self._given += 1
        if self._promised is not None and self._given > self._promised:
            warnings.warn(
                f"Length of IterableDataset was reported to be {self._promised}, but it has given more. With "
                "workers, each has a copy of it, which must pick its share by get_worker_info()",
                stacklevel=3,
            )
        return batch

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        """The next batch. Cancelling loses none."""
        assert self._epoch is not None
        if self._is_awaited:
            raise RuntimeError("DataLoader: another task is already waiting for this epoch's next batch")
        if self._is_stopped:
            raise StopAsyncIteration
        self._thread = self._thread or ThreadPool(1, "loader", None)
        if self._fetching is None or self._fetching.cancelled():
            fetch = on_current_stream(self._epoch.fetch)
            self._fetching = self._thread.submit(partial(contextvars.copy_context().run, fetch))
        fetching = self._fetching
        self._is_awaited = True
        try:
            await asyncio.wrap_future(fetching)
            if self._fetching is not fetching:  # another task has ended this epoch
                raise StopAsyncIteration
            return next(self)
        except StopIteration:
            raise StopAsyncIteration from None
        finally:
            self._is_awaited = False
            del self  # a cancelled task keeps its traceback, which would keep the workers running

    def _stop(self) -> Future[None] | None:
        """End the epoch and the workers: now, or if `async for` has a thread, there, after its fetch."""
        epoch, crew = self._epoch, self._crew
        if epoch is None or self._owner != os.getpid():
            return None
        if self._is_stopped:
            return self._closing
        self._is_stopped, earlier = True, self._closing

        def close() -> None:
            if earlier is not None and thread is not None:
                wait([earlier])
            epoch.close()
            crew.close()

        thread, self._thread, self._fetching = self._thread, None, None
        self._crew = PersistentWorkers(crew.seed)  # the next epoch may begin before `close` has run
        if thread is None:
            close()
        else:
            epoch.leave()
            epoch.interrupt()
            self._closing = thread.submit(close)
            thread.shutdown(wait=False)
        return self._closing

    def close(self) -> None:
        """End the epoch, and block until its workers have ended. Kept batches stay valid."""
        if (closing := self._stop()) is not None:
            closing.result()

    async def aclose(self) -> None:
        """`close`, without blocking the loop. Cancelling ends only the wait."""
        if not self._is_stopped:
            self._thread = self._thread or ThreadPool(1, "loader", None)
        if (closing := self._stop()) is not None:
            await finish_if_cancelled(asyncio.shield(asyncio.wrap_future(closing)))

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # by then this module's globals may have gone
            self._stop()
