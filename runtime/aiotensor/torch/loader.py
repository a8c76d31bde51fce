"""The DataLoader class. PyTorch's own checks the arguments and builds the samplers; this one iterates."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch.utils.data

from aiotensor.batches.conversions.base import Conversions, ConvertArgument
from aiotensor.interop.torch_internals import LoaderHooks
from aiotensor.runtime import Runtime
from aiotensor.torch.columns import as_dataset
from aiotensor.torch.convert import ConvertingCollate
from aiotensor.torch.iterator import BatchIterator
from aiotensor.torch.options import LoaderOptions
from aiotensor.torch.resume import Bookmark

Sample = TypeVar("Sample", covariant=True)


class DataLoader(LoaderHooks, torch.utils.data.DataLoader[Sample]):
    """`torch.utils.data.DataLoader`, with its arguments, attributes and batches.

    With the same seeds and `num_workers` it gives PyTorch's values in PyTorch's order, and draws the same
    numbers from PyTorch's generators. It adds `async for`, `state_dict` and `load_state_dict`.

    Worker processes collate into shared memory that is reused, and need no room in /dev/shm. A
    `TensorDataset`, a `Subset` or `ConcatDataset` of those, and aiotensor's columns are gathered by native
    threads, with no processes.

    Args:
        dataset: Any of PyTorch's datasets; or an `ImageFolder`, `TarShards`, `Table`, `Tokens` or dict of
            columns, which becomes a `ColumnDataset`.
        runtime: Batches are put on this runtime's device. With None they are on the host.
        convert: A `Convert`, `Image` or `Pad` for each field that needs one, or a list of them, by its key
            or its position in a sample. With a `collate_fn` of your own, it applies to what that returns.

    Every other argument is PyTorch's.

    Example:
        from aiotensor.torch import DataLoader

        loader = DataLoader(dataset, batch_size=64, shuffle=True, num_workers=4)
        for images, labels in loader:
            train_step(images, labels)
    """

    # The arguments are spelled out, and kept under their own names, because Lightning reads both to make a
    # copy of the loader with another sampler.
    def __init__(
        self,
        dataset: torch.utils.data.Dataset[Sample] | Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        runtime: Runtime | None = None,
        convert: ConvertArgument = None,
    ) -> None:
        self.runtime = runtime
        self.convert = convert
        self._bookmark = Bookmark()
        super().__init__(
            as_dataset(dataset, sampler if batch_sampler is None else batch_sampler),
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order = in_order  # which PyTorch's own takes only from 2.6 on

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "runtime" and not isinstance(value, Runtime | None):
            raise TypeError(f"DataLoader: runtime must be an at.Runtime or None, got {value!r:.100}")
        if name == "convert":
            if "collate_fn" in vars(self):
                raise ValueError("DataLoader: convert cannot be changed; make another loader")
            Conversions("DataLoader", value)
        # Accelerate builds a loader of its own from PyTorch's attributes. Inside `collate_fn`, the
        # conversions go along.
        conversions = Conversions("DataLoader", vars(self).get("convert") if name == "collate_fn" else None)
        if conversions.chains:
            value = ConvertingCollate(value, conversions)
        super().__setattr__(name, value)

    def _new_iterator(self) -> BatchIterator:
        return BatchIterator(self, self._bookmark)

    def __aiter__(self) -> BatchIterator:
        """One epoch for `async for`. Waiting does not block the loop, and cancelling loses no batch."""
        batches = iter(self)
        if not isinstance(batches, BatchIterator):
            raise TypeError(
                f"DataLoader: {type(self).__name__} has an __iter__ of its own, so for `async for` it needs "
                "its own __aiter__ too"
            )
        return batches

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, as JSON. It counts the batches delivered, not those made ahead.

        That is the place of the loop under way, or else where the last loop stopped.

        Raises:
            RuntimeError: Two loops are under way. Ask the iterator instead, which has this method too.
        """
        return self._bookmark.save(LoaderOptions.of(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next loop give the rest of the epoch in which `state` was taken.

        The skipped samples of a map-style dataset are not read; an iterable one is restored by its own
        `load_state_dict`, or else read through. If the order then differs, that loop raises RuntimeError. The
        loader's and the sampler's own generators are restored, and the global ones are left as they are.
        If the sampler is then given another epoch with `set_epoch`, the next loop is a whole new epoch.

        Raises:
            ValueError: The state is damaged, or was taken in mid-epoch from a loader with other data or
                arguments. Nothing is changed.
        """
        self._bookmark.load(LoaderOptions.of(self), state)
        self._drop_persistent_iterator()  # its workers start again, with the saved seed
