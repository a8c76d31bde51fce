"""The rows of an `Image`: it finds where each image of a batch is, and what must decode it."""

import os
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, wrap_array
from aiotensor._native.images.gather import ArrayImages, ImageBatch
from aiotensor._native.images.transform import Transform
from aiotensor._native.io.file_ranges import ByteReads
from aiotensor._native.loader.gather import Gather
from aiotensor._native.loader.order import SampleOrder
from aiotensor.batches.conversions.images import decoding, pillow
from aiotensor.batches.conversions.images.decoding import Draw, Origins, Treatment, check_pixels
from aiotensor.batches.fetched import Encoded, Fetched
from aiotensor.batches.listed import Listed, as_source, is_array, on_host
from aiotensor.batches.rows import Errors, Field, Offers, Part, Rows, Samples, UniformRows
from aiotensor.batches.stored import Dense, file_of
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.extras import require

_FEW_BYTES = 4 << 20  # telling the plain JPEGs among so many is quicker than waking a thread


class PixelRows(UniformRows):
    """Images that are arrays of one shape."""

    def __init__(self, field: Field, transform: Transform, rows: Dense) -> None:
        self._field, self._transform, self._rows = field, transform, rows

    def begin_epoch(self, is_shuffled: bool) -> None:
        self._rows.begin_epoch(is_shuffled)

    def gather(self, order: SampleOrder) -> Gather:
        return ArrayImages(self._transform, order, self._rows.gather(order))

    def read(self, samples: Samples) -> Part:
        def draws() -> list[Draw]:
            (order, first, count), (height, width) = samples, self._rows.shape[:2]
            return [(height, width, order.random_key(step)) for step in range(first, first + count)]

        return Part(self.gather(samples.order), samples.step, offered={self._field.name: draws})


def one_by_one(field: Field, dense: Dense) -> Rows:
    """Dense rows as an array for each sample, for work that is done in Python.

    Workers copy them out, so that a mapped file that has shrunk is an error and not a crash.
    """

    def fetch(rows: Array) -> Rows:
        values, op = np.empty((len(rows), *dense.shape), dense.dtype), OpBuilder(field.engine, b"DataLoader")
        order = SampleOrder(0).of_rows(rows.tolist(), range(len(rows)))
        dense.gather(order).add_to(op, wrap_array(field.engine, values), 0)
        op.submit(None).wait()
        return Listed(field, list(values), rows)

    return Fetched(fetch, [file for file in map(file_of, dense.arrays) if file is not None])


def draws_of(field: Field, like: Hashable, offers: Offers, count: int) -> list[Draw]:
    """Those of the images that `field`, which has `count` samples, follows."""
    draws: list[Draw] = offers[like]()
    if len(draws) != count:
        raise ValueError(
            f"{field.subject} has {count} rows, but {like!r}, which it follows, has {len(draws)}"
        )
    for place, (height, _, _) in enumerate(draws):
        if not height:  # only in a stack, since a loader has left such samples out by now
            raise FormatError(f"{field.subject} follows {like!r}, whose image at position {place} has failed")
    return draws


class _SeparateImages(Rows):
    """Images that are given to the kernel one by one."""

    def __init__(self, field: Field, treatment: Treatment) -> None:
        self._field, self._treatment = field, treatment
        self._noun = (
            f"{field.operation}: the image {'' if field.name is None else f'of {field.name!r} '}at position "
        )

    @abstractmethod
    def _set_images(self, batch: ImageBatch, samples: Samples) -> tuple[Origins, Errors]: ...

    def read(self, samples: Samples, decode_now: bool = False) -> Part:
        batch = ImageBatch(self._treatment.transform, *samples, self._noun)
        origins, errors = self._set_images(batch, samples)
        if errors:
            return Part(None, errors=errors)
        batch.weigh()
        decode_now |= self._treatment.recipe.has_functions
        natively = range(samples.count if decode_now else 0)
        part = Part(batch, redo=None if decode_now else partial(self.read, samples, True))
        if self._field.leader is not None:
            part.follow = partial(self._follow, batch, origins, natively, samples.count)
            return part
        part.offered = {self._field.name: batch.draws}
        if decode_now or batch.undecided():
            part.prepare = partial(self._prepare, batch, origins, natively)
        return part

    def _follow(
        self, batch: ImageBatch, origins: Origins, natively: range, count: int, offers: Offers
    ) -> Errors:
        batch.follow(leaders := draws_of(self._field, self._treatment.like, offers, count))
        errors = dict(self._prepare(batch, origins, natively))
        for place, draw in enumerate(batch.draws()):
            try:
                if place not in errors:
                    decoding.check_proportions(origins.name(place), draw, leaders[place])
            except ValueError as error:
                errors[place] = error
        return errors

    def _prepare(self, batch: ImageBatch, origins: Origins, natively: range) -> Errors:
        errors = decoding.render_now(batch, self._treatment, origins, natively)
        for place, error in errors.items():
            named = str(error).startswith(name := origins.name(place))
            cause = error if isinstance(error, OSError) else repr(error)
            message = str(error) if named else f"{name} cannot be read: {cause}"
            batch.fail(place, message.encode(errors="backslashreplace"))
        if not self._field.is_stack:  # whose kernel has been submitted by now
            batch.weigh()
        return errors


class EncodedImages(_SeparateImages):
    """Leaves the bytes in the page cache, from where a worker reads them just before it decodes them.

    So the batches that are read ahead hold no memory, however large the files are.
    """

    def __init__(self, field: Field, treatment: Treatment, rows: Encoded) -> None:
        super().__init__(field, treatment)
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

    def __init__(self, field: Field, treatment: Treatment, rows: Listed) -> None:
        super().__init__(field, treatment)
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
                value = unwrapped(self._field, value, name := partial(self._name, place))
                are_here &= not isinstance(value, View)
                sources[place] = source = as_image(self._field, value, name)
                if isinstance(source, np.ndarray):
                    check_pixels(batch.transform, name(), source.shape, source.dtype)
                    batch.set_pixels(place, source)
                elif isinstance(source, memoryview):
                    batch.set_encoded(place, source)
                elif isinstance(source, str | bytes):
                    batch.set_path(place, os.fsencode(source))
            except (TypeError, ValueError) as error:
                errors[place] = error
        encoded = [source for source in sources.values() if not isinstance(source, np.ndarray)]
        are_here &= all(isinstance(source, memoryview) for source in encoded)
        if self._field.is_stack and are_here and pillow.is_loaded() and sum(map(len, encoded)) <= _FEW_BYTES:
            decoding.find_undecodable(batch)
        return Origins(self._name, sources.__getitem__), errors


def unwrapped(field: Field, value: Any, name: Callable[[], str]) -> Any:
    """What one of Hugging Face's dicts holds, or the memory of any library's array."""
    if isinstance(value, Mapping) and ("bytes" in value or "path" in value):
        value = value.get("path") if value.get("bytes") is None else value["bytes"]
    if isinstance(value, str) and field.is_stack:  # or a request could have a server open any file
        raise TypeError(f"{name()} is text; pass an image's bytes, or a pathlib.Path for a file")
    return as_source(field, value) if is_array(value) else value


def as_image(field: Field, value: Any, name: Callable[[], str]) -> Any:
    """An unwrapped value as an array of pixels, a path, a memoryview of a file's bytes or a Pillow image."""
    value = on_host(field, value) if isinstance(value, View) else value
    if pillow.is_pillow_image(value):
        return value
    if isinstance(value, str | os.PathLike):
        path = os.fsencode(value)
        if b"\0" in path or len(path) > 4096:
            raise ValueError(f"{name()} is text, but not a path; pass an encoded image as bytes")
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
        return array
    return np.ascontiguousarray(array).data  # a file's bytes, as np.fromfile gives them
