"""DataLoader: its arguments, its epochs and its saved state."""

import asyncio
import copy
import inspect
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from aiotensor.arguments import as_integer
from aiotensor.batches.conversions.base import Conversions, ConvertArgument
from aiotensor.batches.maker import BatchMaker, BatchSettings
from aiotensor.cancellation import finish, finish_if_cancelled
from aiotensor.data import samplers
from aiotensor.data import state as stored
from aiotensor.data.columns.given import with_urls_opened
from aiotensor.data.drivers import open_driver
from aiotensor.data.epoch import AsyncBatches, Batches, Epoch
from aiotensor.data.order import Sampling, Uneven, as_cumulative_weights, as_key
from aiotensor.data.position import Place, Position
from aiotensor.data.sources import open_source
from aiotensor.data.sources.base import Marks, Settings
from aiotensor.data.sources.mix import Mix
from aiotensor.errors import ClosedError
from aiotensor.interop.frameworks import FrameworkName, as_framework
from aiotensor.runtime import Runtime, check_runtime
from aiotensor.stores.cache import DEFAULT_LIMIT, Cache
from aiotensor.stores.paths import PathLike, StorageOptions
from aiotensor.stores.remote import StoreSession
from aiotensor.threads import GRACE, LoopThread


def _check_function(name: str, given: object) -> None:
    if given is not None and (not callable(given) or inspect.iscoroutinefunction(given)):
        raise TypeError(f"DataLoader: {name} must be a plain function, got {given!r}")


class DataLoader:
    """Batches of a data set, made ahead by native workers and ready on the device.

    `async for` or plain `for` gives one epoch. A batch is yours for as long as you keep it. Columns are
    not copied: a batch reads their rows when it is made.

    Args:
        rt: The runtime whose memory and workers it uses.
        source: A mapping of names to columns (arrays, .npy paths, `Files`, `Tokens`), such as an
            `ImageFolder`, `TarShards` or `Table`; a `Mix` of those; a data frame; a dataset with `__len__`
            and a plain or async `__getitem__`; or a plain or async iterable.
        batch_size: The samples in one batch of this rank.
        shuffle, seed: A new order each epoch, which depends on the seed and the epoch alone.
        drop_last: Leave out a last batch that is short.
        prefetch: The most batches that are made ahead in the runtime's memory.
        convert: A `Convert`, `Image` or `Pad` for each field that needs one, or a list of them.
        sampler: Your own order: an iterable of single indices, read afresh each epoch.
        collate: Your own plain function from a list of samples to a batch.
        concurrency: How many calls to a dataset run at once. None is one thread for a plain dataset, and 16
            tasks for an async one (4 with `__getitems__`). 0 calls it on the consumer's own thread.
            Columns are gathered by the runtime's workers, whatever this is.
        on_error: A plain function that is told of each sample that fails, which is then left out.
        rank, world_size: This process's share of each epoch. Among several processes they must be given,
            unless the sampler takes a share by itself. `world_size=1` reads all of the source.
        uneven: If the ranks do not divide the length: "repeat" some samples, "drop" some, or "keep" all.
        framework: "numpy", "torch", "jax" or "cupy", for that library's arrays in place of `Tensor`s.
        weights: A number for each sample. An epoch then draws as many samples by them, with replacement.
        reshuffle: With "always", every new loop is the next epoch, as in PyTorch. With "finished", a loop
            that was left early is started again, in the same order.
        storage_options, cache_dir, cache_limit: For .npy columns that are URLs, as in `Files`.

    Example:
        augment = at.Image(224, crop="random_resized", flip=True)
        with at.Runtime() as rt:
            loader = at.DataLoader(
                rt, at.ImageFolder("train"), 256, shuffle=True, convert={"image": augment}, framework="torch"
            )
            for batch in loader:
                train_step(batch["image"], batch["label"])
    """

    def __init__(
        self,
        rt: Runtime,
        source: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        prefetch: int = 4,
        convert: ConvertArgument = None,
        sampler: Iterable[Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        concurrency: int | None = None,
        on_error: Callable[[Exception], object] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Uneven = "repeat",
        framework: FrameworkName | None = None,
        weights: Any = None,
        reshuffle: Literal["finished", "always"] = "always",
        storage_options: StorageOptions = None,
        cache_dir: PathLike | None = None,
        cache_limit: int | str = DEFAULT_LIMIT,
    ) -> None:
        check_runtime("DataLoader", rt)
        rt._engine.check_open(b"DataLoader")
        _check_function("collate", collate)
        _check_function("on_error", on_error)
        if sampler is not None and not isinstance(sampler, Iterable):
            raise TypeError(
                f"DataLoader: sampler must be an iterable of indices, got {type(sampler).__name__}"
            )
        if sampler is not None and shuffle and not isinstance(source, Mix):
            raise ValueError("DataLoader: a sampler sets the order itself, so shuffle must be False")
        if sampler is not None and weights is not None:
            raise ValueError("DataLoader: a sampler sets the order itself, so it takes no weights")
        if reshuffle not in ("finished", "always"):
            raise ValueError(f"DataLoader: reshuffle must be 'finished' or 'always', got {reshuffle!r}")
        share = samplers.as_share(rank, world_size, sampler)
        self._knows_share = share is not None or samplers.sampler_share(sampler) is not None
        sampling = Sampling(
            as_integer("DataLoader", "batch_size", batch_size, least=1),
            bool(shuffle),
            as_key("seed", seed),
            bool(drop_last),
            *(share or samplers.Share(0, 1)),
            uneven,
            None if weights is None else as_cumulative_weights(weights),
        )
        library = None if framework is None else as_framework("DataLoader", framework)
        self._settings = Settings(
            BatchSettings(rt._engine, Conversions("DataLoader", convert), library, on_error),
            sampling,
            as_integer("DataLoader", "prefetch", prefetch, least=0),
            sampler,
            collate,
            None if concurrency is None else as_integer("DataLoader", "concurrency", concurrency, least=0),
        )
        session, cache = (
            StoreSession("DataLoader", storage_options),
            Cache("DataLoader", cache_dir, cache_limit),
        )
        are_given = (storage_options, cache_dir, cache_limit) != (None, None, DEFAULT_LIMIT)
        self._source = open_source(with_urls_opened(source, session, cache, are_given), self._settings)
        self._settings = self._source.settings  # a Mix takes its rank from a sampler, and drops that
        if concurrency == 0 and self._source.is_async:
            raise ValueError("DataLoader: an async source runs in tasks, so concurrency must be at least 1")
        self._weights_checksum = None
        if (sums := sampling.cumulative_weights) is not None:
            sampling.check_weights(self._source.size)
            self._weights_checksum = zlib.crc32(sums.data)
        self._position = Position(restarts=reshuffle == "finished")
        self._restored: Place | None = None  # where `load_state_dict` has put the loader
        self._completed: Place | None = None  # the end of the epoch before that, if the state was taken there
        self._listeners = samplers.listeners_among(samplers.unwrap(self._settings.sampler))
        self._dataset_listeners = samplers.listeners_among(samplers.with_wrapped(source))
        self._epochs: list[Epoch] = []
        self._loop_thread: LoopThread | None = None
        self._closed = False

    def __len__(self) -> int:
        """The batches of a whole epoch, on this rank."""
        if (length := self._source.length) is None:
            raise TypeError("DataLoader: the source or its sampler has no length")
        return self._settings.sampling.batches(length)

    def __bool__(self) -> bool:
        return True

    # Epochs

    def _exact_batches(self) -> int | None:
        length = self._source.length if self._source.has_exact_length else None
        return None if length is None else self._settings.sampling.batches(length)

    def _check_can_begin(self) -> None:
        if self._closed:
            raise ClosedError("DataLoader: the loader is closed")
        self._settings.batches.engine.check_open(b"DataLoader")
        self._source.check_not_spent()

    def _announce(self, epoch: int) -> None:
        # A loop that is under way goes on calling an indexed dataset, which must stay in that loop's epoch.
        is_in_use = self._position.is_under_way and self._source.has_exact_length
        for listener in self._listeners + ([] if is_in_use else self._dataset_listeners):
            listener.announce(epoch)

    def _lasting_loop(self) -> LoopThread | None:
        """One for all epochs of an async source, whose connections and locks belong to their loop."""
        if self._source.is_async and (self._loop_thread is None or self._loop_thread.is_closed):
            self._loop_thread = LoopThread("loader")
            weakref.finalize(self, self._loop_thread.close, GRACE).atexit = False
        return self._loop_thread

    def _begin(self, is_async: bool) -> Epoch:
        self._check_can_begin()
        if not self._knows_share:
            samplers.check_single_process()
        if (asked := self._source.asked_epoch()) is not None:
            self.set_epoch(asked)
        self._position.settle()
        place, batches = self._position.upcoming, self._exact_batches()
        self._announce(place.epoch)
        maker = BatchMaker(self._settings.batches, min(self._settings.prefetch, sys.maxsize), place.batch)
        supply = iter(()) if place.batch and place.batch == batches else self._source.begin(maker, place)
        driver = open_driver(supply, maker.queue, None if is_async else self._lasting_loop)
        epoch = Epoch(maker, driver, self._position.begin(batches))
        self._epochs = [earlier for earlier in self._epochs if not earlier.is_over()] + [epoch]
        return epoch

    def __aiter__(self) -> AsyncBatches:
        self._check_can_begin()
        return AsyncBatches(self)

    def __iter__(self) -> Batches:
        if self._source.is_async and asyncio._get_running_loop() is not None:
            raise RuntimeError(
                "DataLoader: the source is async and a loop is running here, so use `async for`"
            )
        self._check_can_begin()
        return Batches(self)

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or that the next loop gives.

        After a state that was taken at an epoch's last batch, it is that epoch, and the next loop is its
        empty rest. So `for epoch in range(loader.epoch, n)` still runs the code that ends it.
        """
        self._reopen_completed()
        return self._position.epoch

    def _reopen_completed(self) -> None:
        """Only for a program that asks about epochs. Lightning, which does not, counts that one as over."""
        if self._completed is not None and self._restored is self._position.upcoming:
            self._position.go_to(self._completed, self._position.upcoming.epoch)

    def set_epoch(self, epoch: int) -> None:
        """Have the next loop give `epoch`: from its start, or from the place that was just restored in it."""
        epoch = as_key("epoch", epoch)
        self._reopen_completed()
        upcoming = self._position.upcoming
        self._position.go_to(upcoming if upcoming.epoch == epoch else Place(epoch), is_counted=True)
        self._announce(epoch)

    # State

    def _configuration(self) -> dict[str, Any]:
        # Not the rank: all ranks are at the same place, so one of them may save for all.
        sampling = self._settings.sampling
        return {
            "samples": self._source.size,
            "batch_size": sampling.batch_size,
            "shuffle": sampling.shuffle,
            "seed": sampling.seed,
            "drop_last": sampling.drop_last,
            "sampler": self._settings.sampler is not None and {"length": self._source.length},
            "world_size": sampling.world_size,
            "uneven": sampling.uneven,
            **self._source.configuration(),
        } | ({} if self._weights_checksum is None else {"weights": self._weights_checksum})

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, as JSON. It counts the batches delivered, not those made ahead.

        That is the place of the loop under way, or else where the last loop stopped.

        Raises:
            RuntimeError: Two loops are under way. Ask the iterator instead, which has this method too.
        """
        return self._state(self._position.place)

    def _state(self, place: Place) -> dict[str, Any]:
        place.check_exact()
        self._source.check_resumable()
        state = {"version": stored.VERSION, "epoch": place.epoch, "batch": place.batch}
        if (following := self._position.epoch_after(place)) != place.epoch + 1:
            state["next_epoch"] = following
        marks = self._source.marks_at(place)
        return state | self._configuration() | {f"{name}_state": copy.deepcopy(marks[name]) for name in marks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next loop go on from where `state` was taken.

        `batch_size` and `world_size` may differ from the saved ones if their product is the same. If the
        sampler or the stream then gives other items than it did before, that loop raises RuntimeError.
        For a `Mix` they may differ freely, and so may its weights.

        Raises:
            ValueError: The state is of a loader with other data or arguments. Nothing is changed.
        """
        stored.check_state(state, self._configuration(), self._source.has_fixed_steps)
        epoch = as_key("epoch", state["epoch"])
        following = as_key("next_epoch", state.get("next_epoch", epoch + 1))
        batch = as_integer("load_state_dict", "batch", state["batch"], least=0)
        state = self._source.adapted({**state, "epoch": epoch, "batch": batch})
        batch = state["batch"]
        # With uneven="keep" the first rank may have one batch more than this one.
        length, batches = self._source.length, self._exact_batches()
        if batches is not None and batch > -(-(length or 0) // self._settings.sampling.joint_size):
            raise ValueError(f"load_state_dict: batch {batch} is past the end of an epoch of {len(self)}")
        marks = self._checked_marks(state, batch)
        self._source.restore(marks)
        place, self._completed = Place(epoch, batch, marks), None
        if batches is not None and 0 < batch >= batches:
            self._announce(epoch)
            self._source.skip_epoch(batch, marks)
        if batches is not None and 0 < batch >= replace(self._settings.sampling, rank=0).batches(length or 0):
            # On all ranks the next loop is the next epoch, unless this one is reopened.
            place, self._completed, following = Place(following), Place(epoch, batches, marks), following + 1
        self._position.go_to(place, following)
        self._restored = place

    def _checked_marks(self, state: Mapping[str, Any], batch: int) -> Marks:
        marks, resumables = stored.marks_of(state), self._source.resumables
        try:
            for name in marks.keys() & resumables.keys():
                if not batch and "checksum" in marks[name]:  # the user has asked for the start of the epoch
                    marks[name] = {
                        key: marks[name][key] for key in marks[name].keys() & {"generators", "rank"}
                    }
                marks[name] = resumables[name].check(marks[name], self._settings.own_rank)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"load_state_dict: the state is damaged, or of another loader: {error}"
            ) from None
        return copy.deepcopy(marks)

    # Closing

    def _stop(self) -> None:
        self._closed = True
        for epoch in self._epochs:
            epoch.stop()

    async def aclose(self) -> None:
        """End any epoch, and wait until no task, thread or memory of it is left. Kept batches stay valid.

        A call on a thread cannot be interrupted, so it is waited for. Cancelling ends only the wait.
        """
        await finish_if_cancelled(self._close())

    async def _close(self) -> None:
        self._stop()
        for epoch in self._epochs:
            await epoch.aclose()
        if self._loop_thread is not None:
            self._loop_thread.close(0)
            await asyncio.wait([asyncio.wrap_future(self._loop_thread.ended)])

    def close(self) -> None:
        """`aclose`, blocking this thread. The tasks of an `async for` end when their loop next runs."""
        self._stop()
        for epoch in self._epochs:
            epoch.close(None)
        if self._loop_thread is not None:
            self._loop_thread.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await finish(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
