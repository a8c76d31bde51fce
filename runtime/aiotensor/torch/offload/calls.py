"""Stands in for an offloaded model's `forward`, to turn gradients off and to mark where calls begin."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from aiotensor.errors import FormatError
from aiotensor.torch.offload.layers import Layer
from aiotensor.torch.offload.order import Order
from aiotensor.torch.offload.weight import FOR_INFERENCE, needs_gradient


class Forward:
    """It is not a pair of hooks, since Ctrl-C skips the second hook and would leave gradients off."""

    def __init__(self, model: nn.Module, order: Order[Layer]) -> None:
        functools.update_wrapper(self, model.forward, updated=())  # `generate` reads its signature
        self._model, self._order, self._forward = model, order, model.forward
        self._replaced = vars(model).get("forward")
        self._files = {file for layer in order.layers for file in layer.files}
        self._callers: set[int] = set()
        self._has_ended = False
        self._gate = threading.Lock()  # new calls pass through it
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        model.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        if thread in self._callers:  # the model calls itself
            return self._forward(*args, **kwargs)
        try:
            with self._gate:
                self._callers.add(thread)
            if self._has_ended:
                return self._forward(*args, **kwargs)
            if needs_gradient((args, kwargs)):
                raise RuntimeError(FOR_INFERENCE)
            self._check_files()
            with torch.no_grad(), self._order.call():
                result = self._forward(*args, **kwargs)
            self._check_files()
            return result
        finally:
            self._callers.discard(thread)  # first, so that Ctrl-C cannot come before it
            with self._lock:
                self._changed.notify_all()

    def _check_files(self) -> None:
        try:
            for file in self._files:
                file.check()
        except FormatError as error:
            raise FormatError(
                f"Offload: {error}, and the weights that do not fit host_limit are read from it. Build the "
                "model again and add it; at.save replaces a checkpoint without harm to its readers"
            ) from None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block that waits for the calls under way, and for which new ones wait."""
        if threading.get_ident() in self._callers:
            raise RuntimeError("Offload: a model cannot be removed from inside its own forward")
        with self._gate:
            with self._lock:
                self._changed.wait_for(lambda: not self._callers)
            yield

    def end(self) -> None:
        """Put the model's own `forward` back. If this one has been wrapped since, it stays, idle."""
        self._has_ended, self._files = True, set()
        if vars(self._model).get("forward") is self:
            del self._model.forward
            if self._replaced is not None:
                self._model.forward = self._replaced

    def __reduce__(self) -> Any:
        """A copy or a pickle of the model has plain weights, and gets its plain `forward`."""
        if self._replaced is not None:
            return functools.partial, (self._replaced,)
        return getattr, (self._model, "forward")
