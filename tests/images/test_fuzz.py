"""No file crashes the process. AIOTENSOR_SOAK=1 runs a hundred times as many cases."""

import os
import random
import tarfile
import warnings

import pytest
from PIL import Image

import aiotensor as at
from aiotensor._native.loader.order import SampleOrder
from tests.images.pictures import RAW, by_plan, difference, encode, noise, opened, write_tar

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
