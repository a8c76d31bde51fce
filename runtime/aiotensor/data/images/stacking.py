"""`rt.stack` with an `Image`. It returns at once: whatever needs Pillow or a disk is done on a thread."""

import asyncio
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.lease import keep_gates
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, allocate
from aiotensor._native.images.gather import ImageBatch, TensorImage
from aiotensor._native.images.transform import Transform
from aiotensor._native.loader.sample_order import SampleOrder
from aiotensor.arguments import as_shape
from aiotensor.data.images import pillow
from aiotensor.data.images.decoding import Origins, check_pixels, find_undecodable, render_now
from aiotensor.data.images.values import set_value, unwrap
from aiotensor.errors import ClosedError
from aiotensor.events import After, UserEvent, WaitEvent
from aiotensor.interop import imports
from aiotensor.tensor import Tensor

_MOST_BYTES_IN_CALL = 4 << 20


def _name(position: int) -> str:
    return f"stack: the image at position {position}"


def stack_images(
    engine: Engine, transform: Transform, mode: str, samples: list[Any], on_device: bool, after: After
) -> View:
    if not samples:
        raise ValueError("stack: there are no samples")
    gates = keep_gates(b"stack", after)
    order = SampleOrder(len(samples), seed=int.from_bytes(os.urandom(8)))
    batch = ImageBatch(transform, order, 0, len(samples), raises=True)
    sources: dict[int, Any] = {}
    tensors: dict[int, View] = {}
    downloads: list[WaitEvent[Any]] = []
    for position, sample in enumerate(samples):
        source = _as_source(engine, position, sample)
        if isinstance(source, View) and (len(source.shape) != 1 or source.dtype != np.uint8):
            check_pixels(transform, _name(position), source.shape, source.dtype)
            tensors[position] = source if source.engine is engine else _copy_to(engine, source, gates)
            batch.fail(position, b"")  # another kernel writes this row, so nothing is to look at it
            continue
        if isinstance(source, View):
            encoded = np.empty(source.shape, np.uint8)
            downloads.append(Tensor(source).numpy(encoded, after=gates))
            source = encoded
        sources[position] = set_value(batch, position, source, _name(position))
    batch.weigh()

    # Telling plain JPEGs from the rest is quicker than starting a thread, if their bytes are here and few.
    is_quick = pillow.is_loaded() and not (gates or downloads) and _are_few_bytes(sources.values())
    needs_thread = bool(find_undecodable(batch) if is_quick else batch.undecided())
    prepared = engine.event() if needs_thread else None

    shape = as_shape("stack", (len(samples), *transform.sample_shape), transform.dtype.itemsize)
    target = allocate(engine, shape, transform.dtype, on_device)
    op = OpBuilder(engine, b"stack", [*gates, *downloads, *([] if prepared is None else [prepared])])
    for position in range(len(samples)):
        row = target.alias(shape[1:], target.dtype, position * (target.nbytes // len(samples)))
        if position in tensors:
            op.run(
                TensorImage(transform, order, tensors[position].shape), row, tensors[position], position, 1
            )
        else:
            op.run(batch, row, None, position, 1)
    op.submit(None)
    if prepared is not None:
        arguments = (batch, mode, Origins(_name, sources.__getitem__), [*gates, *downloads], prepared)
        threading.Thread(target=_prepare, args=arguments, name="at-images", daemon=True).start()
    return target


def _are_few_bytes(sources: Iterable[Any]) -> bool:
    encoded = [source for source in sources if not isinstance(source, np.ndarray)]
    return all(isinstance(s, memoryview) for s in encoded) and sum(map(len, encoded)) <= _MOST_BYTES_IN_CALL


def _as_source(engine: Engine, position: int, sample: Any) -> Any:
    source = unwrap(sample)
    if isinstance(source, str):  # or a request could have a server open any file
        raise TypeError(f"{_name(position)} is text; pass an image's bytes, or a pathlib.Path for a file")
    return imports.as_source("stack", engine, source) if imports.is_dlpack_array(source) else source


def _copy_to(engine: Engine, source: View, gates: list[WaitEvent[Any]]) -> View:
    copy = allocate(engine, source.shape, source.dtype, False)
    op = OpBuilder(engine, b"stack", gates)
    op.copy(copy, source)
    op.submit(None)
    return copy


def _ends_well(event: WaitEvent[Any]) -> bool:
    with suppress(BaseException):
        event.wait()
        return True
    return False


def _prepare(
    batch: ImageBatch, mode: str, origins: Origins, awaited: list[WaitEvent[Any]], prepared: UserEvent[None]
) -> None:
    # Closing the runtime ends `prepared` first.
    with suppress(asyncio.InvalidStateError, ClosedError):
        try:
            ready = all(map(_ends_well, awaited))  # if not, the stack has failed with it already
            errors = render_now(batch, mode, origins, find_undecodable(batch)) if ready else {}
            for position, error in errors.items():
                named = str(error).startswith(_name(position))
                message = str(error) if named else f"{_name(position)} cannot be read: {error}"
                batch.fail(position, message.encode(errors="backslashreplace"))
        except BaseException as error:
            prepared.set_exception(error)
        else:
            prepared.set_result(None)
