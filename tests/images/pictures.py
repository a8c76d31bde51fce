"""Test images, and what torchvision's transforms make of them, written on Pillow."""

import functools
import importlib.util
import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import aiotensor as at
from aiotensor._native.loader.order import SampleOrder

RAW = {"dtype": "uint8", "layout": "HWC"}


def noise(height, width, seed=0, channels=3):
    """The hardest image to resize alike: a pixel out of place shows at once."""
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


@functools.cache
def photographs():
    """The two that scikit-learn ships, of 427 x 640."""
    if (package := importlib.util.find_spec("sklearn")) is None:  # importing it would take a second
        pytest.skip("needs scikit-learn")
    folder = Path(package.origin).parent / "datasets" / "images"
    return [(folder / name).read_bytes() for name in ("china.jpg", "flower.jpg")]


def keys(count):
    """Those of a loader's first samples, under seed 0."""
    return [SampleOrder(count).random_key(step) for step in range(count)]


def exif(orientation):
    tags = Image.Exif()
    tags[0x010F], tags[0x0112] = "a camera", orientation
    return tags


def encode(pixels, format="JPEG", mode=None, **options):
    image, file = Image.fromarray(pixels), io.BytesIO()
    (image.convert(mode) if mode else image).save(file, format, **options)
    return file.getvalue()


def opened(data, mode="RGB"):
    return Image.open(io.BytesIO(data)).convert(mode)


def resized(image, size, interpolation="bilinear"):
    if isinstance(size, int):
        short, long = sorted(image.size)
        longer = int(size * long / short)
        size = (longer, size) if image.width <= image.height else (size, longer)
    filter = Image.Resampling[interpolation.upper()]
    if interpolation == "bicubic":  # it clips after each pass, and Pillow's versions differ in their order
        image = image.resize((size[1], image.height), filter)
    return image.resize(size[::-1], filter)


def centre(image, height, width):
    top, left = (
        round((have - want) / 2) if have >= want else -((want - have) // 2)
        for have, want in ((image.height, height), (image.width, width))
    )
    return image.crop((left, top, left + width, top + height))


def by_plan(image, conversion, key, view=0):
    """What Pillow makes of the crop that `conversion` chooses under `key`."""
    (top, height, new_height, y), (left, width, new_width, x), flip = conversion._transform.plan(
        image.height, image.width, key, view
    )
    rows, columns = conversion._sides
    box = image.crop((left, top, left + width, top + height))
    box = resized(box, (new_height, new_width), conversion._arguments["interpolation"])
    window = box.crop((x, y, x + columns, y + rows))
    return window.transpose(Image.FLIP_LEFT_RIGHT) if flip else window


def difference(got, expected):
    expected = np.asarray(expected)
    assert got.shape == (expected.shape if expected.ndim == got.ndim else (*expected.shape, 1))
    return np.abs(got.astype(int) - expected.reshape(got.shape)).max()


def largest_gap(one, other):
    """The two-sample Kolmogorov-Smirnov statistic."""
    values = np.union1d(one, other)
    below = [np.searchsorted(np.sort(sample), values, "right") / len(sample) for sample in (one, other)]
    return np.abs(below[0] - below[1]).max()


def stacked(rt, samples, conversion):
    return rt.stack(samples, convert=conversion).wait().numpy().wait()


def loaded(rt, source, conversion, batch_size=4, **options):
    """All the images of one epoch. They are the source's only column, or the one named "image"."""
    named = hasattr(source, "keys")
    convert = {"image": conversion} if named else conversion
    loader = at.DataLoader(rt, source, batch_size, convert=convert, **options)
    return np.concatenate([(batch["image"] if named else batch).numpy().wait() for batch in loader])


def every_source(folder, contents):
    """Encoded images as a column of each kind."""
    named = {f"{number:03}.img": data for number, data in enumerate(contents)}
    yield list(contents)
    yield at.Files(write_files(folder, named))
    yield at.TarShards(write_tar(folder / "all.tar", named))["img"]
    if importlib.util.find_spec("pyarrow"):
        yield at.Table(importlib.import_module("pyarrow").table({"image": list(contents)}))


def write_files(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return [folder / name for name in contents]


def write_tar(path, members, format=tarfile.PAX_FORMAT, mode="w"):
    with tarfile.open(path, mode, format=format) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return path
