"""The pixels are Pillow's, to within 2 levels, whatever the crop, the format and the way in."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import aiotensor as at
from aiotensor.batches.conversions.images import pillow
from tests.images.pictures import (
    RAW,
    by_plan,
    centre,
    difference,
    encode,
    keys,
    loaded,
    noise,
    opened,
    photographs,
    resized,
    stacked,
    write_files,
)

JPEGS = {
    "4:4:4": {"subsampling": 0},
    "4:2:2": {"subsampling": 1},
    "4:2:0": {"subsampling": 2},
    "progressive": {"progressive": True},
    "gray": {"mode": "L"},
    "restarts": {"restart_marker_blocks": 3},
    "untransformed": {"keep_rgb": True},
}
OTHERS = {
    "CMYK": {"mode": "CMYK"},
    "PNG": {"format": "PNG"},
    "alpha": {"format": "PNG", "mode": "RGBA"},
    "gray and alpha": {"format": "PNG", "mode": "LA"},
    "one bit": {"format": "PNG", "mode": "1"},
    "palette": {"format": "GIF"},
    "WebP": {"format": "WEBP"},
    "BMP": {"format": "BMP"},
}
SHAPES = [(75, 100), (101, 67), (1, 1), (2, 131), (131, 3), (17, 16), (333, 250)]


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("kind", JPEGS | OTHERS)
def test_a_random_resized_crop_of_any_format_is_pillows(cpu, tmp_path, kind, mode):
    images = [encode(noise(*shape), **(JPEGS | OTHERS)[kind]) for shape in SHAPES]
    paths = write_files(tmp_path, {f"{i}.jpg": data for i, data in enumerate(images)}) * 3
    conversion = at.Image((37, 45), crop="random_resized", flip=True, mode=mode, **RAW)
    got = loaded(cpu, at.Files(paths), conversion, 8, seed=0)
    for sample, data, key in zip(got, images * 3, keys(len(paths)), strict=True):
        assert difference(sample, by_plan(opened(data, mode), conversion, key)) <= 2


@pytest.mark.parametrize("kind", JPEGS)
def test_a_cropped_decode_is_exactly_that_part_of_a_whole_one(cpu, monkeypatch, kind):
    data = encode(noise(70, 90), **JPEGS[kind])
    assert pillow.has_native_decoder()
    monkeypatch.setattr(pillow, "decode", None)  # so that only the workers can do it
    for size in (1, 2, 16, (33, 50), (70, 90)):
        conversion = at.Image(size, crop="random", padding=2, flip=True, **RAW)
        got = loaded(cpu, [data] * 100, conversion, 100, seed=0)
        for sample, key in zip(got, keys(100), strict=True):
            assert difference(sample, by_plan(opened(data), conversion, key)) == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"size": 32}, lambda image: centre(resized(image, 32), 32, 32)),
        ({"size": 28, "resize": 33}, lambda image: centre(resized(image, 33), 28, 28)),
        ({"size": (20, 41), "resize": 30}, lambda image: centre(resized(image, 30), 20, 41)),
        ({"size": 31, "resize": (20, 50)}, lambda image: centre(resized(image, (20, 50)), 31, 31)),
        ({"size": (9, 70), "crop": None}, lambda image: resized(image, (9, 70))),
        ({"size": 1, "crop": None}, lambda image: resized(image, (1, 1))),
    ],
)
def test_the_fixed_crops_are_torchvisions(cpu, options, expected):
    arrays = [noise(*shape) for shape in [*SHAPES, (32, 33), (35, 32), (5, 3000)]]
    for samples in (arrays, [encode(array) for array in arrays]):
        got = stacked(cpu, samples, at.Image(**options, **RAW))
        for sample, given in zip(got, samples, strict=True):
            image = opened(given) if isinstance(given, bytes) else Image.fromarray(given)
            assert difference(sample, expected(image)) <= 2


def test_a_centre_crop_that_is_not_square_is_covered_without_stretching(cpu):
    image = noise(100, 100)
    expected = centre(resized(Image.fromarray(image), 60), 20, 60)
    assert difference(stacked(cpu, [image], at.Image((20, 60), **RAW))[0], expected) <= 2


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_scale_stays_within_two_levels_and_has_no_bias(cpu, mode):
    random, errors = np.random.default_rng(0), []
    for seed in range(150):
        height, width, *size = (2 ** random.uniform(0, 8, 4)).astype(int).tolist()
        image = Image.fromarray(noise(height, width, seed) // 128 * 255).convert(mode)
        got = stacked(cpu, [np.asarray(image)], at.Image(size, crop=None, mode=mode, **RAW))[0]
        errors.append(got.ravel().astype(int) - np.asarray(resized(image, tuple(size))).ravel())
    assert np.abs(np.concatenate(errors)).max() <= 2
    assert np.abs(np.concatenate(errors)).mean() < 0.05


@pytest.mark.parametrize("shape", [(3, 60_000), (5000, 7), (299, 301)])
def test_a_flat_colour_stays_exactly_as_it_is(cpu, shape):
    colour = np.array([255, 1, 128], np.uint8)
    assert (
        stacked(cpu, [np.broadcast_to(colour, (*shape, 3))], at.Image(13, crop=None, **RAW)) == colour
    ).all()


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-5), ("float16", 2e-3), ("bfloat16", 2e-2)]
)
def test_floats_are_scaled_and_then_normalised(rt, layout, dtype, tolerance):
    images = np.stack([noise(30, 35, seed) for seed in range(9)])
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    crop = {"size": (27, 29), "crop": "random", "padding": 3, "flip": True}
    expected = (loaded(rt, images, at.Image(**crop, **RAW), seed=1) / 255 - mean) / std
    got = loaded(rt, images, at.Image(**crop, layout=layout, dtype=dtype, mean=mean, std=std), seed=1)
    assert got.dtype.name == dtype
    got = got.transpose(0, 2, 3, 1) if layout == "CHW" else got
    assert np.abs(got.astype(float) - expected).max() < tolerance


def test_without_mean_and_std_floats_run_from_zero_to_one(cpu):
    got = stacked(cpu, [np.array([[0, 51, 255]], np.uint8)], at.Image((1, 3), mode="L"))
    assert got.shape == (1, 1, 1, 3)
    assert got.ravel().tolist() == pytest.approx([0, 0.2, 1])
    assert got.max() == 1


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "view",
    [
        lambda images: images[..., :3],
        lambda images: images,
        lambda images: images[..., 0],
        lambda images: images[..., :2],
        lambda images: images[::-1, ::-1, ::2, 2::-1],
        lambda images: np.moveaxis(np.moveaxis(images[..., :3], 3, 1).copy(), 1, 3),
    ],
    ids=["RGB", "RGBA", "gray", "gray and alpha", "reversed", "planes"],
)
def test_arrays_may_have_any_strides_and_channels(cpu, view, mode):
    images = view(np.stack([noise(20, 40, seed, channels=4) for seed in range(5)]))
    conversion = at.Image(images.shape[1:3], mode=mode, background=None, **RAW)
    expected = np.stack([Image.fromarray(image.copy()).convert(mode) for image in images])
    assert difference(loaded(cpu, images, conversion), expected) == 0
    assert difference(loaded(cpu, list(images), conversion), expected) == 0
    assert difference(stacked(cpu, images, conversion), expected) == 0


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(("interpolation", "tolerance"), [("bicubic", 2), ("nearest", 0)])
def test_the_other_interpolations_are_pillows(cpu, interpolation, tolerance, mode):
    images = [*photographs(), *(encode(noise(*shape) // 128 * 255, "BMP") for shape in SHAPES)] * 2
    for crop in {"crop": "random_resized", "flip": True}, {"resize": 90}, {"crop": None}:
        conversion = at.Image((70, 84), **crop, interpolation=interpolation, mode=mode, **RAW)
        got = loaded(cpu, images, conversion, 32, seed=0)
        for sample, data, key in zip(got, images, keys(len(images)), strict=True):
            assert difference(sample, by_plan(opened(data, mode), conversion, key)) <= tolerance


@pytest.mark.parametrize(
    ("shape", "shown"), [((30, 60), (20, 40)), ((90, 20), (32, 7)), ((4, 5), (32, 40)), ((1, 500), (1, 40))]
)
def test_a_fitted_image_keeps_its_proportions_and_is_padded_below_and_to_the_right(cpu, shape, shown):
    image = noise(*shape) | 1
    expected = np.asarray(resized(Image.fromarray(image), shown))
    got = loaded(cpu, [image] * 12, at.Image((32, 40), crop="fit", flip=True, **RAW), 12, seed=0)
    assert not got[:, shown[0] :].any() and not got[:, :, shown[1] :].any()
    matches = [
        [difference(sample[: shown[0], : shown[1]], way) <= 2 for way in (expected, expected[:, ::-1])]
        for sample in got
    ]
    assert np.any(matches, axis=0).all() and np.any(matches, axis=1).all()


@pytest.mark.parametrize("kind", ["4:2:0", "progressive", "gray", "PNG"])
def test_each_view_is_a_crop_of_its_own(cpu, kind):
    images = [encode(noise(*shape), **(JPEGS | OTHERS)[kind]) for shape in SHAPES]
    conversion = at.Image((21, 18), crop="random_resized", flip=True, views=3, **RAW)
    got = loaded(cpu, images, conversion, seed=0)
    assert got.shape == (len(SHAPES), 3, 21, 18, 3) and len(np.unique(got[0], axis=0)) == 3
    for views, data, key in zip(got, images, keys(len(images)), strict=True):
        for number, view in enumerate(views):
            assert difference(view, by_plan(opened(data), conversion, key, number)) <= 2


def test_without_a_usable_libjpeg_pillow_gives_the_same_pixels(cpu, monkeypatch):
    images, conversion = [encode(noise(*shape)) for shape in SHAPES], at.Image(24, crop="random_resized")
    native = loaded(cpu, images, conversion, seed=3)
    decoded, decode = [], pillow.decode
    monkeypatch.setattr(pillow, "has_native_decoder", lambda: False)
    monkeypatch.setattr(pillow, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    assert np.array_equal(loaded(cpu, images, conversion, seed=3), native)
    assert len(decoded) == len(images)


DIGEST = """
import hashlib, aiotensor as at
from tests.images.pictures import loaded, noise
digest = hashlib.sha256()
with at.Runtime("cpu") as rt:
    steps = [
        at.augment.ColorJitter(0.5, 0.5, 0.5, 0.5), at.augment.GaussianBlur(7), at.augment.RandAugment(3)
    ]
    for mode in "RGB", "L":
        conversion = at.Image((21, 43), mode=mode, interpolation="bicubic", augment=steps, views=2)
        digest.update(loaded(rt, [noise(9 * n, 13 * n) for n in range(1, 20)], conversion, seed=0))
        for layout in "CHW", "HWC":
            for size in 5, (21, 43):
                conversion = at.Image(size, crop="random_resized", flip=True, mode=mode, layout=layout)
                digest.update(loaded(rt, [noise(9 * n, 13 * n) for n in range(1, 20)], conversion, seed=0))
print(digest.hexdigest())
"""


def test_the_portable_loops_give_the_same_bytes(capsys):
    exec(DIGEST, {})
    portable = subprocess.check_output(
        [sys.executable, "-c", DIGEST],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"AIOTENSOR_PORTABLE": "1"},
        text=True,
    )
    assert portable == capsys.readouterr().out
