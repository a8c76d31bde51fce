"""Which of other libraries' work an exported block must wait for, before its memory is used again.

CUDA can wait for a whole card, but that spoils any graph that is being captured, and XLA and `torch.compile`
capture unasked. So each export names the streams that its consumer can be expected to use.
"""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from aiotensor._native.bindings.export import Export
from aiotensor._native.bindings.view import View, wrap_address
from aiotensor.interop.streams import CUDA, LEGACY_STREAM, PER_THREAD_STREAM
from aiotensor.threads import ThreadPool

_jax_waits = ThreadPool(1, "jax fence")


def fence_stream(export: Export, stream: int, owner: object) -> None:
    """Have the block wait for a CUDA stream, which lasts as long as `owner` does."""
    # No other thread can name a per-thread stream, but the legacy one waits for them all.
    export.fence_stream({LEGACY_STREAM: 0, PER_THREAD_STREAM: LEGACY_STREAM}.get(stream, stream), owner)


def _current_streams(card: int) -> Iterator[tuple[int, object]]:
    torch, cupy = (getattr(sys.modules.get(name), "cuda", None) for name in ("torch", "cupy"))
    if torch is not None and torch.is_initialized():
        stream = torch.current_stream(card)
        yield stream.cuda_stream, stream
    if cupy is not None:
        stream = cupy.get_current_stream(card)
        yield stream.ptr, stream


def protect(view: View, export: Export) -> Export:
    """Fence an export for an unknown consumer, and return it."""
    if not view.engine.has_streams:
        return export
    export.fence_stream(0, None)
    kind, card = view.engine.dlpack_device
    if kind == CUDA:  # host memory too: it is pinned, so it may be the source of an upload that is queued
        for handle, owner in _current_streams(card):
            fence_stream(export, handle, owner)
    return export


def protect_capsule(view: View, export: Export, on_device: bool, stream: Any) -> tuple[Export, int]:
    """`protect` for DLPack, whose consumer names a stream. Returns the export and stream for `to_capsule`.

    A bare handle keeps no stream alive, so the capsule takes that fence as soon as the consumer lets go.
    """
    protect(view, export)
    if not on_device or view.engine.dlpack_device[0] != CUDA:
        return export, 0
    if _is_called_by_jax():
        return _lend_to_jax(view, export), 0
    if stream == PER_THREAD_STREAM:
        fence_stream(export, PER_THREAD_STREAM, None)
    return export, int(stream) if stream is not None and stream > PER_THREAD_STREAM else 0


def wait_for_jax(jax: Any) -> None:
    """Block until JAX has computed all that anybody can still see. It has no stream to wait for."""
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # deleted meanwhile, or failed: its owner is told
            if not array.is_ready():
                array.block_until_ready()
    jax.effects_barrier()


def _is_called_by_jax() -> bool:
    """Whether the nearest caller outside this package is JAX. DLPack does not say who the consumer is."""
    frame: FrameType | None = sys._getframe()
    package = "aiotensor"
    while frame is not None and package == "aiotensor":
        package, frame = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_back
    return package == "jax"


class _Loan:
    """Its end says that JAX has let go."""


def _lend_to_jax(view: View, export: Export) -> Export:
    """The same device bytes. Once they are let go, `export` is kept until JAX's queued work has run.

    XLA computes on other streams than the one that it names, and lets go as soon as its kernels are queued.
    """
    loan, jax = _Loan(), sys.modules["jax"]
    weakref.finalize(loan, _jax_waits.submit, lambda kept: wait_for_jax(jax), export).atexit = False
    shape, dtype = (export.nbytes,), np.dtype(np.uint8)
    lent = wrap_address(view.engine, shape, dtype, True, export.handle, export.offset, False, loan, None)
    same = lent.export(b"__dlpack__", True)
    same.read_only = export.read_only
    return same
