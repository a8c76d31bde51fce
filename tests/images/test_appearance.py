"""A picture comes out as a viewer shows it, from every kind of source."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

import aiotensor as at
from aiotensor.batches.conversions.images import pillow
from tests.images.pictures import (
    RAW,
    by_plan,
    difference,
    encode,
    every_source,
    exif,
    keys,
    loaded,
    noise,
    opened,
    resized,
    stacked,
)

CROP = at.Image((19, 23), crop="random_resized", flip=True, **RAW)


def shown(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_is_stood_upright_before_the_crop(cpu, tmp_path, format):
    images = [encode(noise(40, 70), format, exif=exif(orientation)) for orientation in range(10)]
    assert shown(images[6]).size == (40, 70)
    expected = np.stack([by_plan(shown(data), CROP, key) for data, key in zip(images, keys(10), strict=True)])
    for source in *every_source(tmp_path, images), [Image.open(io.BytesIO(data)) for data in images]:
        assert difference(loaded(cpu, source, CROP, seed=0), expected) <= 2


@pytest.mark.parametrize("endian", "<>")
def test_the_workers_turn_a_jpeg_by_themselves(cpu, monkeypatch, endian):
    tags = exif(8)
    tags.endian = endian
    xmp = b"<tiff:Orientation>6</tiff:Orientation>"
    images = [
        encode(noise(30, 20), **options)
        for options in ({"exif": tags}, {"xmp": xmp}, {"exif": tags, "xmp": xmp})
    ]
    assert pillow.has_native_decoder()
    monkeypatch.setattr(pillow, "decode", None)
    got = stacked(cpu, images, at.Image((20, 30), crop="random", **RAW))
    assert difference(got, np.stack([shown(data) for data in images])) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_without_upright_an_image_comes_as_it_is_stored(cpu, format):
    data = encode(noise(20, 30), format, exif=exif(6))
    assert difference(stacked(cpu, [data], at.Image((20, 30), upright=False, **RAW))[0], opened(data)) == 0


def test_an_image_that_was_stood_upright_already_is_not_turned_again(cpu):
    image = shown(encode(noise(20, 30), exif=exif(6)))
    assert difference(stacked(cpu, [image], at.Image((30, 20), **RAW))[0], image) == 0


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_sixteen_bits_are_scaled(cpu, tmp_path, mode):
    ramp = np.linspace(0, 65535, 64).astype(np.uint16).reshape(8, 8)
    big_endian = ramp.astype(">u2")
    images = [
        encode(ramp, "PNG"),
        encode(ramp, "TIFF"),
        encode(big_endian, "TIFF"),
        b"P5 8 8 65535\n" + big_endian.tobytes(),
    ]
    for source in every_source(tmp_path, images):
        assert np.abs(loaded(cpu, source, at.Image(8, mode=mode)) - ramp / 65535).max() <= 0.501 / 255


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_whose_range_nothing_states_are_refused(cpu, dtype):
    with pytest.raises(at.FormatError, match="which values are black and white"):
        stacked(cpu, [encode(np.ones((4, 4), dtype), "TIFF")], at.Image(4))


@pytest.mark.parametrize(("mode", "background"), [("RGB", 255), ("RGB", (10, 200, 90)), ("L", 77)])
def test_transparency_is_laid_on_the_background(cpu, tmp_path, mode, background):
    pixels = noise(8, 8, channels=4)
    images = [
        encode(pixels, "PNG"),
        encode(pixels, "PNG", "LA"),
        encode(pixels, "WEBP", lossless=True),
        encode(pixels[..., :3], "PNG", "P", transparency=bytes(range(200))),
        encode(pixels[..., :3], "PNG", transparency=tuple(pixels[2, 3, :3].tolist())),
        encode(pixels[..., 0], "GIF", transparency=int(pixels[2, 3, 0])),
    ]
    paper = Image.new("RGBA", (8, 8), tuple(np.broadcast_to(background, 3)))
    expected = np.stack([Image.alpha_composite(paper, opened(data, "RGBA")).convert(mode) for data in images])
    conversion = at.Image(8, mode=mode, background=background, **RAW)
    for source in every_source(tmp_path, images):
        assert difference(loaded(cpu, source, conversion), expected) <= 1
    assert difference(loaded(cpu, pixels[None], conversion), expected[:1]) <= 1


def test_a_transparent_level_of_sixteen_bits_shows_the_background(cpu):
    data = encode(np.array([[0, 1, 2570]], np.uint16), "PNG", transparency=1)
    assert stacked(cpu, [data], at.Image((1, 3), mode="L", **RAW)).ravel().tolist() == [0, 255, 10]


def test_a_tall_thin_image_has_pillows_pixels(cpu):
    image = np.repeat(noise(300, 3), 100, axis=0)
    for options in {"crop": None}, {"resize": (190, 210)}:
        conversion = at.Image((200, 220), **options, **RAW)
        assert (
            difference(stacked(cpu, [image], conversion)[0], by_plan(Image.fromarray(image), conversion, 0))
            <= 2
        )
    assert (
        difference(
            stacked(cpu, [image], at.Image(220, crop=None, **RAW))[0],
            resized(Image.fromarray(image), (220, 220)),
        )
        <= 2
    )


PEAK = """
import re, numpy as np, aiotensor as at
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
with at.Runtime("cpu") as rt:
    before = peak()
    for shape in (1_000_000, 1), (1, 1_000_000):
        for crop in None, "center", "fit", "random_resized":
            rt.stack([np.full(shape, 99, np.uint8)], convert=at.Image(1000, crop=crop, dtype="uint8")).wait()
print(peak() - before)
"""


def test_memory_is_in_proportion_to_the_pixels():
    assert (
        int(subprocess.check_output([sys.executable, "-c", PEAK])) < 500
    )  # widened rows would take 3,000 MB
