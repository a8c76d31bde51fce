"""Pillow, which lends its libjpeg-turbo to the workers, and judges every image that they do not take."""

import errno
import functools
import io
import logging
import os
import stat
import sys
import threading
from contextlib import nullcontext
from typing import Any

import numpy as np

from aiotensor._native.images.transform import Transform, load_libjpeg
from aiotensor._native.kernels.gather import RowConversion
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.extras import require

_NO_LIMIT = 2**62
_LOCKS = 61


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
    middle = Transform((20, 20), 64, "center", 0, (1, 1), (1, 1), False, 3, False, copy, shape, dtype)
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


def _as_array(image: Any, mode: str) -> Array:
    """Pixels from which the workers get what `image.convert(mode)` has."""
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # the same colours, without Pillow's warning that alpha is lost
    elif image.mode not in ("L", "RGB", "RGBA"):
        image = image.convert(mode)
    return np.asarray(image)


def decode(source: Any, mode: str, name: str) -> Array:
    """The pixels of a path, a memoryview or a Pillow image. Errors begin with `name`."""
    pillow = _pillow()
    if is_pillow_image(source):
        return _decode(pillow, source, mode, name)
    if isinstance(source, memoryview):
        size = source.nbytes
    elif stat.S_ISREG((status := os.stat(source)).st_mode):
        size = status.st_size
    else:
        raise FormatError(f"{name} is not a regular file")
    if not size:
        raise FormatError(f"{name} is empty")
    with io.BytesIO(source) if isinstance(source, memoryview) else open(source, "rb") as file:
        return _decode(pillow, file, mode, name)


def _decode(pillow: Any, source: Any, mode: str, name: str) -> Array:
    try:
        image = source if is_pillow_image(source) else pillow.open(source)
        if image.width * image.height <= _most_pixels():
            # An image that a user opened is decoded on first use, which two threads must not do at once.
            with _locks(os.getpid())[id(image) % _LOCKS] if image is source else nullcontext():
                image.load()
            return _as_array(image, mode)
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
