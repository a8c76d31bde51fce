"""The epoch that a training loop has announced to the sampler."""

from contextlib import suppress
from typing import Any

import numpy as np

from aiotensor.torch.options import LoaderOptions


class _EpochNote:
    """The `set_epoch` of a sampler that had none. It changes no order, and only remembers the number."""

    epoch: Any = None

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


class AnnouncedEpoch:
    """The epoch that the training loop has last announced to the sampler, with `set_epoch`.

    Lightning ends an epoch without running the loader to its end, so a saved state cannot say whether its
    epoch is over. What tells is the epoch that Lightning announces after the resume. It does so only to a
    sampler that has a `set_epoch`, so one that has none is given one.
    """

    def __init__(self, options: LoaderOptions) -> None:
        sampler = getattr(options.batch_sampler, "sampler", options.sampler)
        if not hasattr(sampler, "set_epoch"):
            with suppress(AttributeError):  # a list, say
                sampler.set_epoch = _EpochNote()
        note = getattr(sampler, "set_epoch", None)
        self._holder: Any = note if isinstance(note, _EpochNote) else sampler
        self.is_heard = note is not None and hasattr(self._holder, "epoch")

    def get(self) -> int | None:
        epoch = self._holder.epoch if self.is_heard else None
        return int(epoch) if isinstance(epoch, int | np.integer) else None

    def restore(self, epoch: int | None) -> None:
        """A sampler's own `epoch` is restored with its generators."""
        if isinstance(self._holder, _EpochNote):
            self._holder.epoch = epoch
