"""Pillow, which lends its libjpeg-turbo to the workers, and judges every image that they do not take."""

import errno
import functools
import io
import logging
import os
import stat
import sys
import threading
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from aiotensor._native.images.transform import Transform, load_libjpeg
from aiotensor._native.kernels.gather import RowConversion
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.extras import require

_NO_LIMIT = 2**62
_LOCKS = 61
_ORIENTATION = 0x0112  # the EXIF tag


@functools.cache
def _locks(process: int) -> list[threading.Lock]:
    """By process, since a forked child needs some that nobody holds."""
    return [threading.Lock() for _ in range(_LOCKS)]


def _pillow() -> Any:
    return require("Image", "PIL.Image")


def is_pillow_image(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _most_pixels() -> int:
    limit = _pillow().MAX_IMAGE_PIXELS
    return _NO_LIMIT if limit is None else int(min(limit, _NO_LIMIT))


@functools.cache
def has_native_decoder() -> bool:
    if not (works := _try_native_decoder()):
        logging.getLogger("aiotensor").warning(
            "Image: this Pillow has no libjpeg-turbo 2.1 or later to lend, so JPEGs are decoded by Pillow "
            "itself, which is about three times as slow. The wheels of `pip install Pillow` have one"
        )
    return works


def _try_native_decoder() -> bool:
    """Whether Pillow's JPEG library can be called directly. Pillow does not promise that, so it is tried."""
    pillow = _pillow()
    version = getattr(pillow.core, "libjpeg_turbo_version", None) or "0.0"
    # Before 2.1, skipping rows could crash on a damaged file.
    if tuple(map(int, version.split(".")[:2])) < (2, 1):
        return False
    if not load_libjpeg(os.fsencode(getattr(pillow.core, "__file__", sys.executable))):
        return False
    encoded = io.BytesIO()
    pixels = (np.arange(64 * 64 * 3) ** 2 % 251).astype(np.uint8).reshape(64, 64, 3)
    pillow.fromarray(pixels).save(encoded, "JPEG")
    expected = np.asarray(pillow.open(encoded))[22:42, 22:42]
    shape, dtype = expected.shape, expected.dtype
    copy = RowConversion(dtype, dtype, shape)
    middle = Transform((20, 20), 3, copy, shape, dtype, resize=64, crop="center")
    return middle.render_jpeg(encoded.getvalue()) == expected.tobytes()


def is_loaded() -> bool:
    """Whether `most_native_pixels` is quick by now."""
    return has_native_decoder.cache_info().currsize > 0


def most_native_pixels() -> int:
    """The size of the largest JPEG that the workers may decode."""
    return _most_pixels() if has_native_decoder() else 0


def _too_large(name: str, size: str) -> FormatError:
    return FormatError(
        f"{name} is too large: it has {size} pixels, and the limit is {_most_pixels():,}. If you trust it, "
        "raise PIL.Image.MAX_IMAGE_PIXELS"
    )


def _colours(image: Any, mode: str) -> Array:
    """8-bit pixels, with any transparency as alpha, from which the workers make `mode`."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        values = np.asarray(image)
        gray = ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
        if (clear := image.info.get("transparency")) is None:
            return gray
        return np.stack([gray, (values != clear) * np.uint8(255)], axis=2)
    if image.mode in ("I", "F"):
        raise ValueError(
            "its pixels are signed or have 32 bits, and nothing says which values are black and white. Scale "
            "them to 8 or 16 bits, or load them as arrays with at.Convert"
        )
    if image.has_transparency_data:
        return np.asarray(image if image.mode in ("LA", "RGBA") else image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert(mode))


def _upright(pixels: Array, orientation: Any) -> Array:
    pixels = pixels[:: -1 if orientation in (3, 4, 6, 7) else 1, :: -1 if orientation in (2, 3, 7, 8) else 1]
    return pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels


def decode(source: Any, mode: str | None, upright: bool, name: str) -> Array:
    """The pixels of a path, a memoryview or a Pillow image. Errors begin with `name`.

    Without a `mode`, they are the numbers that it stores, such as indices into its palette.
    """
    pillow = _pillow()
    if is_pillow_image(source):
        return _decode(pillow, source, mode, upright, name)
    if isinstance(source, memoryview):
        size = source.nbytes
    elif stat.S_ISREG((status := os.stat(source)).st_mode):
        size = status.st_size
    else:
        raise FormatError(f"{name} is not a regular file")
    if not size:
        raise FormatError(f"{name} is empty")
    with io.BytesIO(source) if isinstance(source, memoryview) else open(source, "rb") as file:
        return _decode(pillow, file, mode, upright, name)


def _decode(pillow: Any, source: Any, mode: str | None, upright: bool, name: str) -> Array:
    orientation = None
    try:
        image = source if is_pillow_image(source) else pillow.open(source)
        if image.width * image.height <= _most_pixels():
            # An image that a user opened is decoded on first use, which two threads must not do at once.
            with _locks(os.getpid())[id(image) % _LOCKS] if image is source else nullcontext():
                image.load()
                with suppress(Exception):  # a viewer, too, shows a picture whose metadata is damaged
                    orientation = image.getexif().get(_ORIENTATION) if upright else None
            return _upright(np.asarray(image) if mode is None else _colours(image, mode), orientation)
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise _too_large(name, "too many") from error
    except pillow.UnidentifiedImageError:
        raise FormatError(f"{name} is damaged, or is in no image format that Pillow knows") from None
    except MemoryError:
        raise MemoryError(f"{name} cannot be decoded: there is not enough memory") from None
    except Exception as error:  # Pillow's decoders raise a dozen kinds for a bad file
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # which is a bad seek
            raise OSError(error.errno, f"{name} cannot be read: {error.strerror}") from error
        raise FormatError(f"{name} cannot be decoded: {error}") from error
    raise _too_large(name, f"{image.width} x {image.height}")
