"""Moves a finished batch from ordinary host memory to the runtime's device, or to pinned memory."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from aiotensor.interop.frameworks import as_framework
from aiotensor.interop.torch_internals import pinned
from aiotensor.runtime import Runtime
from aiotensor.tensor import Tensor
from aiotensor.torch.native import can_import
from aiotensor.torch.options import LoaderOptions
from aiotensor.trees import map_leaves

Result = TypeVar("Result")


def _accelerator() -> Any:
    """PyTorch's module for the device that pinned memory is for, such as `torch.cuda`; or None."""
    module: Any = torch.get_device_module()
    return module if hasattr(module, "device") else None  # the CPU and Apple's have nothing to pin for


class Placement:
    """Calling it blocks, on any thread."""

    def __init__(self, options: LoaderOptions) -> None:
        runtime = options.runtime
        self._runtime = None if runtime is None or runtime.device == "cpu" else runtime
        self._pin_device: tuple[Any, int] | None = None
        if runtime is not None:
            runtime._engine.check_open(b"DataLoader")
        if options.pin_memory and self._runtime is None:
            if (accelerator := _accelerator()) is not None:
                self._pin_device = accelerator, accelerator.current_device()
            else:
                warnings.warn(
                    "'pin_memory' argument is set as true but no accelerator is found, so batches stay in "
                    "ordinary memory",
                    stacklevel=2,
                )

    @property
    def is_needed(self) -> bool:
        return self._runtime is not None or self._pin_device is not None

    def __call__(self, batch: Any) -> Any:
        return self.pin(batch) if self._runtime is None else _upload(self._runtime, batch)

    def pin(self, batch: Any) -> Any:
        """All that is left to do for a batch that was made in the runtime's memory."""
        if self._pin_device is None:
            return batch
        # On another thread the current device would be the first, where pinning would open a context.
        accelerator, index = self._pin_device
        with accelerator.device(index):
            return pinned(batch)


def on_current_stream(function: Callable[[], Result]) -> Callable[[], Result]:
    """`function`, for another thread. The batches that it hands out are safe on this thread's stream."""
    cuda: Any = torch.cuda
    if not cuda.is_initialized():
        return function
    stream = cuda.current_stream()

    def run() -> Result:
        with cuda.stream(stream):
            return function()

    return run


def _upload(runtime: Runtime, batch: Any) -> Any:
    framework = as_framework("DataLoader", "torch")
    on_device = framework.reaches_device(runtime._engine)
    device = runtime.device if on_device and runtime.device.startswith("cuda") else None

    def start(tensor: torch.Tensor) -> Any:
        if can_import(tensor):
            return runtime.tensor(runtime.wrap(tensor.contiguous()), on_device=on_device)
        return tensor if device is None else tensor.to(device)

    def finish(tensor: Tensor) -> Any:
        tensor.wait()
        return framework.adopt(tensor._view)

    return map_leaves(map_leaves(batch, torch.Tensor, start), Tensor, finish)
