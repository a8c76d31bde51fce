"""No file crashes the process. AIOTENSOR_SOAK=1 runs a hundred times as many cases."""

import os
import random
import tarfile
import warnings

import numpy as np
import pytest
from PIL import Image

import aiotensor as at
from aiotensor._native.images.augment import INTERPOLATIONS
from aiotensor._native.loader.order import SampleOrder
from tests.images.pictures import RAW, by_plan, difference, encode, exif, loaded, noise, opened, write_tar

CASES = 30_000 if os.environ.get("AIOTENSOR_SOAK") else 300


def mutated(generator, data, reach):
    """A few bytes changed, put in or taken out, within the first `reach`; and sometimes cut short."""
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 5])):
        place = generator.randrange(reach)
        removed, added = generator.choice([(1, 1)] * 6 + [(2, 2), (0, 3), (4, 0)])
        values = [
            0,
            1,
            0x11,
            0x80,
            0xFF,
            *b"0179 ;./\n",
            generator.randrange(256),
            generator.randrange(0xC0, 0xE0),
        ]
        data[place : place + removed] = generator.choices(values, k=added)
    return bytes(data[: generator.randrange(len(data))] if generator.random() < 0.1 else data)


@pytest.mark.parametrize(
    "options",
    [{"subsampling": 0}, {"subsampling": 2, "restart_marker_rows": 1}, {"progressive": True}, {"mode": "L"}],
    ids=["4:4:4", "restarts", "progressive", "gray"],
)
def test_a_damaged_jpeg_gives_an_error_or_what_pillow_gives(cpu, monkeypatch, options):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200_000)
    generator, sound = random.Random(0), encode(noise(50, 60), quality=30, **options)
    images = [mutated(generator, sound, generator.choice([200, 650, len(sound)])) for _ in range(CASES)]
    conversion, errors, order = at.Image(20, crop="random_resized", **RAW), [], SampleOrder(CASES)
    dataset = [{"image": data, "number": number} for number, data in enumerate(images)]
    with warnings.catch_warnings(action="ignore"):
        options = {"convert": {"image": conversion}, "on_error": errors.append, "framework": "numpy"}
        batches = list(at.DataLoader(cpu, dataset, 50, seed=0, **options))
        got = {n: image for b in batches for n, image in zip(b["number"].tolist(), b["image"], strict=True)}
        for number, data in enumerate(images):
            try:
                expected = opened(data)
            except Exception:
                continue  # the workers may still take it: Pillow also parses metadata that no pixel needs
            if expected.width * expected.height <= Image.MAX_IMAGE_PIXELS:
                assert difference(got[number], by_plan(expected, conversion, order.random_key(number))) <= 2
    assert set(map(type, errors)) == {at.FormatError}
    assert len(got) + len(errors) == CASES
    assert len(got) > CASES // 10


def test_a_jpeg_that_is_cut_anywhere_is_an_error_under_any_crop(cpu):
    sound, errors = encode(noise(40, 16), quality=20, optimize=True), []
    images = [sound[:length] for length in range(len(sound) - 16)]
    assert not list(
        at.DataLoader(cpu, images, 100, convert=at.Image(2, crop="random"), on_error=errors.append)
    )
    assert len(errors) == len(images)


@pytest.mark.parametrize("endian", "<>")
def test_damaged_metadata_gives_the_picture_some_way_up(cpu, endian):
    tags, generator, errors = exif(6), random.Random(0), []
    tags.endian = endian
    xmp = b'<x tiff:Orientation="3"/>'
    sound = encode(noise(9, 9), exif=tags, xmp=xmp)
    start, end = sound.index(b"Exif"), sound.index(xmp) + len(xmp)
    size = end - start
    damaged = [mutated(generator, sound[start:end], size).ljust(size)[:size] for _ in range(CASES)]
    with warnings.catch_warnings(action="ignore"):
        images = [sound[:start] + part + sound[end:] for part in damaged]
        got = loaded(cpu, images, at.Image(9, **RAW), 50, on_error=errors.append)
    stored = np.asarray(opened(sound))
    ways = {np.rot90(side, turns).tobytes() for side in (stored, stored[::-1]) for turns in range(4)}
    assert {image.tobytes() for image in got} <= ways and len(np.unique(got, axis=0)) > 1
    assert len(got) + len(errors) == CASES and len(got) > CASES // 2


def random_recipe(generator):
    """A leader's arguments, with sizes that are mostly tiny or odd."""
    choose, size = generator.choice, (side(generator), side(generator))
    crop = choose(
        [
            {"crop": choose([None, "fit", "center", "random_resized"])},
            {"resize": side(generator)},
            {"crop": "random", "resize": size, "padding": side(generator)},
        ]
    )
    return {"size": size, **crop, "flip": True, "views": choose([None, 1, 3]), **random_look(generator)}


def random_look(generator):
    choices = {"interpolation": INTERPOLATIONS, "mode": ["RGB", "L"], "layout": ["CHW", "HWC"]}
    return {name: generator.choice(values) for name, values in choices.items()} | {"dtype": "uint8"}


def side(generator):
    return generator.choice([1, 2, 3, generator.randint(4, 40), generator.randint(30, 150)])


def flat_image(generator, height, width):
    pixels = np.full((height, width, 3), 200, np.uint8)
    if generator.random() < 0.5:
        return pixels
    turn = generator.randint(1, 8)
    return encode(pixels if turn < 5 else pixels.swapaxes(0, 1), exif=exif(turn), quality=100)


def test_followers_of_any_shape_show_only_their_pixels_and_padding(cpu):
    generator = random.Random(0)
    for seed in range(CASES // 3):
        height, width, zoom = side(generator), side(generator), generator.choice([0.1, 0.5, 1, 1.7, 3])
        other = max(round(height * zoom), 1), max(round(width * zoom), 1)
        sample = {
            "image": flat_image(generator, height, width),
            "other": flat_image(generator, *other),
            "mask": np.full(other, 7),
        }
        convert = {
            "image": at.Image(**random_recipe(generator)),
            "other": at.Image((side(generator), side(generator)), like="image", **random_look(generator)),
            "mask": at.Mask("image"),
        }
        [batch] = at.DataLoader(
            cpu, [sample] * 2, 2, seed=seed, convert=convert, framework="numpy", concurrency=0
        )
        assert np.isin(batch["image"], (0, 200)).all() and np.isin(batch["other"], (0, 200)).all()
        shown = batch["image"].max(axis=-3 if convert["image"]._arguments["layout"] == "CHW" else -1) > 0
        assert np.array_equal(batch["mask"], np.where(shown, 7, 255))


def test_steps_on_images_of_any_shape_repeat_themselves(cpu):
    generator = random.Random(0)
    for seed in range(CASES // 5):
        options = random_recipe(generator)
        steps = [
            at.augment.ColorJitter(254, 3, 3, 0.5),
            at.augment.GaussianBlur([2 * length - 1 for length in options["size"][::-1]], (1e-300, 50)),
            at.augment.RandAugment(8, 30, interpolation=generator.choice(INTERPOLATIONS)),
            at.augment.TrivialAugment(interpolation=generator.choice(INTERPOLATIONS)),
            at.augment.Erase(1, (0, 1), (1e-3, 1e3), "random"),
        ]
        conversion = at.Image(**options, augment=generator.sample(steps, 3))
        images = np.stack([noise(side(generator), side(generator), channels=generator.randint(1, 4))] * 3)
        first = loaded(cpu, images, conversion, seed=seed)
        assert np.array_equal(loaded(cpu, list(images), conversion, 1, seed=seed, concurrency=0), first)


def with_checksums(data):
    """Or hardly any damage would get past them."""
    data = bytearray(data)
    for start in range(0, len(data) - 511, 512):
        if data[start + 257 : start + 262] == b"ustar":
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
    return data


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_damaged_tar_gives_an_error_or_its_own_bytes(cpu, tmp_path, logged, format):
    members = {"é" * 60 + ".bin": b"one", "é" * 60 + ".cls": b"7", "b.bin": b"two" * 200, "b.cls": b"8"}
    path, generator, outcomes = write_tar(tmp_path / "a.tar", members, format), random.Random(0), set()
    sound = path.read_bytes()[: 15 * 512]
    for _ in range(CASES // 2):
        # In a block's name or record, its size, or its type.
        start = 512 * generator.randrange(13) + generator.choice([0, 124, 156])
        patch = mutated(generator, sound[start : start + 12], 12).ljust(12, b"\0")[:12]
        data = with_checksums(sound[:start] + patch + sound[start + 12 :])
        path.write_bytes(data[: generator.randrange(len(data))] if generator.random() < 0.1 else data)
        try:
            shards = at.TarShards(path)
        except at.FormatError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        for batch in at.DataLoader(cpu, shards, 9, on_error=lambda error: None, concurrency=0):
            assert all(value in data for value in batch.get("bin", ()))
    logged[:] = [record for record in logged if "end-of-archive" not in record.getMessage()]
    assert outcomes == {"refused", "read"}
