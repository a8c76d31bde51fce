"""Every private name of PyTorch's that aiotensor uses. Importing this imports PyTorch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import _C
from torch._utils import ExceptionWrapper
from torch.autograd import profiler
from torch.utils.data._utils import collate, worker
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter


def version_of(tensor: torch.Tensor) -> int:
    """A number that grows with each in-place operation on a tensor, or on a view of it."""
    return tensor._version


def shares_storage(tensor: Any) -> bool:
    """Whether anything but this tensor may reach its memory."""
    storage = tensor.untyped_storage()
    # The tensor counts once, and `storage` once. Memory that another library lent cannot be resized.
    has_others: bool = _C._storage_Use_Count(storage._cdata) > 2 or tensor._use_count() > 1
    return has_others or not storage.resizable()


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    kind: Any = torch.TypedStorage
    return kind(wrap_storage=storage, dtype=dtype, _internal=True)


def untyped_storage(storage: Any) -> Any:
    """`storage.untyped()`, without its warning."""
    return storage._untyped_storage


def plain_tensors() -> AbstractContextManager[None]:
    """A block in which a subclass's `__torch_function__` is not called, on this thread."""
    block: AbstractContextManager[None] = _C.DisableTorchFunctionSubclass()
    return block


def mark_as_parameter(tensor: torch.Tensor, is_parameter: bool) -> None:
    """Make `isinstance(tensor, nn.Parameter)` hold for a subclass of Tensor, or take that back."""
    if is_parameter:
        vars(tensor)["_is_param"] = True
    else:
        vars(tensor).pop("_is_param", None)


def default_store() -> Any:
    """The key-value store through which the ranks of the default process group found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def is_profiling() -> bool:
    return bool(profiler._is_profiler_enabled)


# The data loader

collate_functions = collate.default_collate_fn_map
collate_tensor_fn = collate.collate_tensor_fn
pinned: Callable[[Any], Any] = pin_memory


def collates_tensors_as_usual(*containers: type) -> bool:
    """Whether `default_collate` has no other function registered for tensors, or for these `containers`."""
    are_taken = any(issubclass(container, tuple(collate_functions)) for container in containers)
    return not are_taken and collate_functions.get(torch.Tensor) is collate_tensor_fn


def become_worker(number: int, count: int, seed: int, dataset: Any) -> None:
    """Have `get_worker_info()` answer in this process."""
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)


def wrap_exception(where: str) -> Any:
    """The exception that is being handled, in a form that pickles and has a `reraise()`."""
    wrap: Any = ExceptionWrapper
    return wrap(where=where)


def reported_length(loader: torch.utils.data.DataLoader[Any]) -> int | None:
    """What an iterable dataset said when the loader was asked for its length."""
    return loader._IterableDataset_len_called


class LoaderIterator(_BaseDataLoaderIter):
    """One of PyTorch's iterators, for those who ask `isinstance`. It uses nothing of them."""

    def begin(self, loader: Any) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def _reset(self, loader: Any, first_iter: bool = False) -> None:  # for each epoch of persistent workers
        self.begin(loader)

    def _shutdown_workers(self) -> None:  # which training scripts call
        self.close()


class LoaderHooks:
    """How `DataLoader.__iter__` gets its iterator, and keeps the one that has persistent workers."""

    def _new_iterator(self) -> Any:
        raise NotImplementedError

    def _get_iterator(self) -> Any:
        return self._new_iterator()

    def _drop_persistent_iterator(self) -> None:
        self._iterator: Any = None
