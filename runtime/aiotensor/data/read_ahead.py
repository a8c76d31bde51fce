"""Finds out whether a training framework keeps some of a loader's batches in hand before it uses them."""

import sys
import traceback

_FETCHERS = ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers")


def batches_read_ahead() -> int:
    """How many the caller will hold back. Call it while that caller is asking for a batch.

    Lightning reads ahead of a loader that has no length, to know which batch is the last. It then saves the
    loader's state without saying so, and a resume would skip the batch that it held.
    """
    if any(name in sys.modules for name in _FETCHERS):
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_globals.get("__name__") in _FETCHERS:
                fetcher = frame.f_locals.get("self")
                return getattr(fetcher, "prefetch_batches", 0) if getattr(fetcher, "length", 0) is None else 0
    return 0
