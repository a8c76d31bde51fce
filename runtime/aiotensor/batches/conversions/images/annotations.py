"""Mask and Boxes: conversions that put a sample's annotations through the crop and the flip of its image."""

from abc import abstractmethod
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from aiotensor.arguments import as_integer
from aiotensor.batches.conversions.base import Conversion
from aiotensor.batches.conversions.images import pillow, reading
from aiotensor.batches.conversions.images.decoding import Draw, check_proportions, for_each_image
from aiotensor.batches.conversions.images.image import Image, check_leader
from aiotensor.batches.fetched import Encoded, Fetched
from aiotensor.batches.listed import Listed, as_source, is_array, on_host
from aiotensor.batches.rows import Errors, Field, Offers, Part, Rows, Samples
from aiotensor.batches.stored import Dense
from aiotensor.dtypes import Array, DType, DTypeLike, as_dtype


class _Annotation(Conversion):
    _dtype: DType

    def __init__(self, like: Hashable) -> None:
        if like is None or isinstance(like, bool) or not isinstance(like, Hashable):
            raise TypeError(
                f"{type(self).__name__}: like is the name of the image's field, such as 'image'; got {like!r}"
            )
        self._like = like
        self._arguments = {"like": like}

    def _check_leader(self, leader: Conversion) -> None:
        check_leader(self, leader)

    def _bind(self, field: Field, rows: Rows) -> Rows | None:
        if isinstance(rows, Dense):
            return reading.one_by_one(field, rows).converted(field, self)
        if isinstance(rows, Encoded):
            return Fetched(partial(_named, field, rows)).converted(field, self)
        return _Annotated(self, field, rows) if isinstance(rows, Listed) else None

    @abstractmethod
    def _source(self, field: Field, value: Any, name: str) -> Any:
        """A sample as `_write` takes it. An array may not have its values yet."""

    @abstractmethod
    def _write(self, views: Array, source: Any, leader: Image, draw: Draw, name: str) -> None:
        """Fill in one sample, which is zeros so far."""


def _named(field: Field, files: Encoded, rows: Array) -> Rows:
    """The files' contents, which errors call by the files' names."""
    listed = files.fetch(rows)
    assert isinstance(listed, Listed)
    return Listed(field, listed.values, [f"{row} ({files.name(row)})" for row in rows.tolist()])


class _Annotated(Rows):
    def __init__(self, annotation: _Annotation, field: Field, rows: Listed) -> None:
        self._annotation, self._field, self._rows = annotation, field, rows

    def read(self, samples: Samples) -> Part:
        sources, errors = [], {}
        for place, value in enumerate(self._rows.values):
            try:
                sources.append(self._annotation._source(self._field, value, self._name(place)))
            except (TypeError, ValueError) as error:
                errors[place] = error
        return Part(None, errors=errors) if errors else self._part(samples, sources)

    def _name(self, place: int) -> str:
        kind = type(self._annotation).__name__
        return f"{kind}: in field {self._field.name!r}, sample {self._rows.keys[place]}"

    def _part(self, samples: Samples, sources: list[Any], width: int = 0) -> Part:
        annotation, field, image = self._annotation, self._field, self._field.leader
        views = image._arguments["views"]
        is_padded = isinstance(annotation, Boxes)
        shape = (max([width, *map(len, sources)]), 4) if is_padded else image._sides
        batch = np.zeros((len(sources), views or 1, *shape), annotation._dtype)

        def follow(offers: Offers) -> Errors:
            draws = reading.draws_of(field, annotation._like, offers, len(sources))

            def write(place: int) -> Exception | None:
                try:
                    annotation._write(batch[place], sources[place], image, draws[place], self._name(place))
                except (MemoryError, OSError, ValueError) as error:
                    return error.with_traceback(None)
                return None

            return for_each_image(write, range(len(sources)))

        content = Dense(field, [batch if views else batch[:, 0]]).gather(samples.listed().order)
        widen = partial(self._part, samples, sources) if is_padded else None
        return Part(content, follow=follow, widen=widen, padded_axis=1 if views else 0)


class Mask(_Annotation):
    """A conversion for segmentation: class ids, cropped and flipped as the sample's image is.

    It takes palette and gray images, encoded or Pillow's, and arrays of shape (height, width). A mask may
    have another resolution than its image, but not other proportions. Each pixel takes the nearest id, so
    ids are never blended or scaled. A batch has the image's size and its views, and no axis for channels.

    Args:
        like: The field of the image, which an `Image` converts.
        fill: The id where the crop shows padding.
        dtype: An integer type. An id that does not fit in it is a ValueError.

    Example:
        convert = {"image": at.Image(512, crop="random_resized", flip=True), "mask": at.Mask("image")}
    """

    def __init__(self, like: Hashable, *, fill: int = 255, dtype: DTypeLike = "int64") -> None:
        super().__init__(like)
        self._fill, self._dtype = as_integer("Mask", "fill", fill), as_dtype("Mask", dtype)
        if self._dtype.kind not in "iu":
            raise TypeError(f"Mask: dtype must be an integer type, got {self._dtype}")
        if not np.iinfo(self._dtype).min <= self._fill <= np.iinfo(self._dtype).max:
            raise ValueError(f"Mask: fill={fill} does not fit in {self._dtype}; change one of them")
        self._arguments |= {"fill": self._fill, "dtype": self._dtype.name}

    def _source(self, field: Field, value: Any, name: str) -> Any:
        value = reading.unwrapped(field, np.array(value) if isinstance(value, list) else value, lambda: name)
        return reading.as_image(field, value, lambda: name)

    def _write(self, views: Array, source: Any, leader: Image, draw: Draw, name: str) -> None:
        if not isinstance(source, np.ndarray):
            source = pillow.decode(source, None, leader._arguments["upright"], name)
        ids = self._as_ids(source, name)
        check_proportions(name, ids.shape, draw)
        for number, view in enumerate(views):
            rows, columns = map(np.array, leader._transform.nearest(*draw, number, ids.shape))
            view[:] = ids[rows].take(columns, axis=1)
            view[rows < 0] = view[:, columns < 0] = self._fill

    def _as_ids(self, pixels: Array, name: str) -> Array:
        if pixels.ndim == 3 and 0 < pixels.shape[2] <= 4:  # gray, though perhaps saved as RGB or with alpha
            if pixels.shape[2] > 2 and (pixels[..., 1:3] != pixels[..., :1]).any():
                raise ValueError(
                    f"{name} has colours, and not class ids. Map each colour to its id, and save those as a "
                    "gray or palette PNG"
                )
            pixels = pixels[..., 0]
        if pixels.ndim != 2 or not pixels.size or pixels.dtype.kind not in "biuf":
            raise ValueError(
                f"{name} is {pixels.dtype} of shape {pixels.shape}, but a mask is (height, width)"
            )
        if not np.can_cast(pixels.dtype, self._dtype):
            with np.errstate(invalid="ignore"):
                misfits = pixels[pixels.astype(self._dtype) != pixels]
            if misfits.size:
                raise ValueError(f"{name} has the id {misfits[0]}, which does not fit in dtype={self._dtype}")
        return pixels


class Boxes(_Annotation):
    """A conversion for detection: boxes, moved and clipped by the crop and the flip of the sample's image.

    A sample is a list of (x0, y0, x1, y1), in the pixels of the upright image. A batch is float32 of shape
    (rows, n, 4), in the pixels of the result, where n is the most boxes of any row and the rest are zeros. A
    box that the crop leaves out has no area, but keeps its place, so that it stays beside its label.

    Args:
        like: The field of the image, which an `Image` converts.

    Example:
        convert = {"image": at.Image(640, crop="fit"), "boxes": at.Boxes("image"), "labels": at.Pad(-1)}
    """

    _dtype = np.dtype(np.float32)

    def _source(self, field: Field, value: Any, name: str) -> Any:
        try:
            boxes = on_host(field, as_source(field, value)) if is_array(value) else np.array(list(value))
        except (TypeError, ValueError):
            boxes = np.array(None)
        if boxes.shape == (0,):
            return np.empty((0, 4))
        if boxes.ndim != 2 or boxes.shape[1] != 4 or boxes.dtype.kind not in "iuf":
            raise ValueError(
                f"{name} must be a list of (x0, y0, x1, y1), which may be empty; got {value!r:.80}"
            )
        return boxes

    def _write(self, views: Array, source: Any, leader: Image, draw: Draw, name: str) -> None:
        boxes = source.astype(np.float64)
        if not (are_sound := (boxes[:, 2:] >= boxes[:, :2]).all(1) & np.isfinite(boxes).all(1)).all():
            raise ValueError(
                f"{name} has the box {source[are_sound.argmin()].tolist()}, but a box is (x0, y0, x1, y1) "
                "with x0 <= x1 and y0 <= y1. If yours are (x, y, width, height), add x and y to the last two"
            )
        for number, view in enumerate(views[:, : len(boxes)]):
            plan = leader._transform.plan(*draw, number)
            assert plan is not None
            for axis, (start, length, resized, offset) in enumerate((plan[1], plan[0])):
                moved = (boxes[:, axis::2] - start) * (resized / length) - offset
                view[:, axis::2] = moved.clip(-offset, resized - offset).clip(0, leader._sides[1 - axis])
            if plan[2]:
                view[:, ::2] = leader._sides[1] - view[:, 2::-2]
