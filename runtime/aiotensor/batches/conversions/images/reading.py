"""The rows of an `Image`: it finds where each image of a batch is, and what must decode it."""

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from aiotensor._native.bindings.view import View
from aiotensor._native.images.gather import ArrayImages, ImageBatch
from aiotensor._native.images.transform import Transform
from aiotensor._native.io.file_ranges import ByteReads
from aiotensor._native.loader.gather import Gather
from aiotensor._native.loader.order import SampleOrder
from aiotensor.batches.conversions.images import decoding, pillow
from aiotensor.batches.conversions.images.decoding import Origins, check_pixels
from aiotensor.batches.fetched import Encoded
from aiotensor.batches.listed import Listed, as_source, is_array, on_host
from aiotensor.batches.rows import Errors, Field, Part, Rows, Samples, UniformRows
from aiotensor.batches.stored import Dense
from aiotensor.errors import FormatError
from aiotensor.extras import require

_FEW_BYTES = 4 << 20  # telling the plain JPEGs among so many is quicker than waking a thread


class PixelRows(UniformRows):
    """Images that are arrays of one shape."""

    def __init__(self, field: Field, transform: Transform, rows: Dense) -> None:
        check_pixels(transform, field.subject, rows.shape, rows.dtype)
        self._transform = transform
        self._rows = rows

    def begin_epoch(self, is_shuffled: bool) -> None:
        self._rows.begin_epoch(is_shuffled)

    def gather(self, order: SampleOrder) -> Gather:
        return ArrayImages(self._transform, order, self._rows.gather(order))


class _SeparateImages(Rows):
    """Images that are given to the kernel one by one."""

    def __init__(self, field: Field, transform: Transform, mode: str) -> None:
        self._field, self._transform, self._mode = field, transform, mode
        self._noun = (
            f"{field.operation}: the image {'' if field.name is None else f'of {field.name!r} '}at position "
        )

    @abstractmethod
    def _set_images(self, batch: ImageBatch, samples: Samples) -> tuple[Origins, Errors]: ...

    def read(self, samples: Samples, decode_now: bool = False) -> Part:
        batch = ImageBatch(self._transform, *samples, self._noun)
        origins, errors = self._set_images(batch, samples)
        if errors:
            return Part(None, errors=errors)
        batch.weigh()
        prepare = partial(self._prepare, batch, origins, range(samples.count if decode_now else 0))
        redo = None if decode_now else partial(self.read, samples, True)
        return Part(batch, prepare=prepare if decode_now or batch.undecided() else None, redo=redo)

    def _prepare(self, batch: ImageBatch, origins: Origins, natively: range) -> Errors:
        errors = decoding.render_now(batch, self._mode, origins, natively)
        for place, error in errors.items():
            named = str(error).startswith(name := origins.name(place))
            message = str(error) if named else f"{name} cannot be read: {error}"
            batch.fail(place, message.encode(errors="backslashreplace"))
        if not self._field.is_stack:  # whose kernel has been submitted by now
            batch.weigh()
        return errors


class EncodedImages(_SeparateImages):
    """Leaves the bytes in the page cache, from where a worker reads them just before it decodes them.

    So the batches that are read ahead hold no memory, however large the files are.
    """

    def __init__(self, field: Field, transform: Transform, mode: str, rows: Encoded) -> None:
        super().__init__(field, transform, mode)
        require("Image", "PIL.Image")
        self._rows = rows

    def _set_images(self, batch: ImageBatch, samples: Samples) -> tuple[Origins, Errors]:
        ranges, rows = self._rows.ranges, samples.rows()
        batch.set_files(ranges, rows)

        def fetch(place: int) -> str | memoryview:
            if not ranges.has_members:  # Pillow reads a file a piece at a time
                return self._rows.name(rows[place])
            (reads := ByteReads(ranges, rows[place : place + 1])).run()
            return memoryview(reads.take(0))

        return Origins(lambda place: f"Image: {self._rows.name(rows[place])}", fetch), {}


class ListedImages(_SeparateImages):
    """Images as Python's own values: bytes, paths, arrays, Pillow images and Hugging Face's dicts."""

    def __init__(self, field: Field, transform: Transform, mode: str, rows: Listed) -> None:
        super().__init__(field, transform, mode)
        self._values = rows.values

    def _name(self, place: int) -> str:
        value = self._values[place]
        path = value.get("path") if isinstance(value, Mapping) else value
        is_named = isinstance(path, str | os.PathLike) and len(os.fspath(path)) < 1000
        return f"Image: {path}" if is_named and not self._field.is_stack else f"{self._noun}{place}"

    def _set_images(self, batch: ImageBatch, samples: Samples) -> tuple[Origins, Errors]:
        sources, errors, are_here = {}, {}, True
        for place, value in enumerate(self._values):
            try:
                value = self._unwrapped(place, value)
                are_here &= not isinstance(value, View)
                value = on_host(self._field, value) if isinstance(value, View) else value
                sources[place] = _set_image(batch, place, value, partial(self._name, place))
            except (TypeError, ValueError) as error:
                errors[place] = error
        encoded = [source for source in sources.values() if not isinstance(source, np.ndarray)]
        are_here &= all(isinstance(source, memoryview) for source in encoded)
        if self._field.is_stack and are_here and pillow.is_loaded() and sum(map(len, encoded)) <= _FEW_BYTES:
            decoding.find_undecodable(batch)
        return Origins(self._name, sources.__getitem__), errors

    def _unwrapped(self, place: int, value: Any) -> Any:
        if isinstance(value, Mapping) and ("bytes" in value or "path" in value):
            value = value.get("path") if value.get("bytes") is None else value["bytes"]
        if isinstance(value, str) and self._field.is_stack:  # or a request could have a server open any file
            raise TypeError(
                f"{self._name(place)} is text; pass an image's bytes, or a pathlib.Path for a file"
            )
        return as_source(self._field, value) if is_array(value) else value


def _set_image(batch: ImageBatch, place: int, value: Any, name: Callable[[], str]) -> Any:
    """Put an image at `place`. Returns it as an array of pixels, a path, a memoryview or a Pillow image."""
    if pillow.is_pillow_image(value):
        return value
    if isinstance(value, str | os.PathLike):
        path = os.fsencode(value)
        if b"\0" in path or len(path) > 4096:
            raise ValueError(f"{name()} is text, but not a path; pass an encoded image as bytes")
        batch.set_path(place, path)
        return os.fspath(value)
    if value is None:
        raise FormatError(f"{name()} is missing (None)")
    if not isinstance(value, bytes) and (
        hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    ):
        array = np.asarray(value)
    else:
        try:
            buffer = memoryview(value)
        except TypeError:
            raise TypeError(
                f"{name()} is of type {type(value).__name__}, but must be an encoded image's bytes, a path, "
                "a uint8 array or a Pillow image"
            ) from None
        array = (
            np.frombuffer(buffer, np.uint8) if buffer.ndim == 1 and buffer.contiguous else np.asarray(buffer)
        )
    if array.ndim != 1 or array.dtype != np.uint8:
        check_pixels(batch.transform, name(), array.shape, array.dtype)
        batch.set_pixels(place, array)
        return array
    encoded = np.ascontiguousarray(array).data  # a file's bytes, as np.fromfile gives them
    batch.set_encoded(place, encoded)
    return encoded
