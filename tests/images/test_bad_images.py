"""A bad image is an error that names it, in the place of its batch; `on_error` skips it."""

import os
import struct
import warnings

import numpy as np
import pytest
from PIL import Image, ImageFile

import aiotensor as at
from tests.images.pictures import (
    RAW,
    difference,
    encode,
    loaded,
    noise,
    opened,
    stacked,
    write_files,
    write_tar,
)

GOOD = [encode(noise(64, 48, seed)) for seed in range(6)]
JPEG, PNG = GOOD[0], encode(noise(64, 48), "PNG")
FRAME = JPEG.index(b"\xff\xc0")


def claiming(height, width):
    return JPEG[: FRAME + 5] + struct.pack(">HH", height, width) + JPEG[FRAME + 9 :]


BAD = {
    "empty": (b"", "is empty"),
    "truncated": (JPEG[:-40], "truncated"),  # far below what a centre crop needs
    "only a header": (JPEG[:100], "cannot be decoded|is damaged"),
    "truncated PNG": (PNG[:-500], "truncated"),
    "text": (b"<html>Not found</html>", "no image format"),
    "huge": (claiming(60_000, 60_000), "too large.*89,478,485"),
    "just too large": (claiming(10_000, 9000), "too large.*MAX_IMAGE_PIXELS"),
    # Its markers are in order, so only the decoder finds that it names a table that it lacks.
    "no table": (JPEG[: FRAME + 12] + b"\3" + JPEG[FRAME + 13 :], "cannot be decoded"),
}
AUGMENT = at.Image(16, crop="random_resized", flip=True, **RAW)


def as_source(way, folder, images):
    contents = {f"{i}.jpg": data for i, data in enumerate(images)}
    if way == "files":
        return at.Files(write_files(folder, contents)), str(folder / "3.jpg")
    if way == "tar":
        return at.TarShards(write_tar(folder / "a.tar", contents))["jpg"], f"3.jpg in {folder / 'a.tar'}"
    return images, "while loading sample 3"


@pytest.mark.parametrize("way", ["files", "tar", "dataset"])
@pytest.mark.parametrize("kind", BAD)
def test_a_bad_image_is_named_and_can_be_skipped(cpu, tmp_path, kind, way):
    data, message = BAD[kind]
    source, name = as_source(way, tmp_path, [*GOOD[:3], data, *GOOD[4:]])
    batches = iter(at.DataLoader(cpu, source, 2, convert=at.Image(16)))
    assert next(batches).shape == (2, 3, 16, 16)
    with pytest.raises(at.FormatError, match=message) as raised:
        next(batches)
    assert name in "\n".join([str(raised.value), *getattr(raised.value, "__notes__", ())])

    errors = []
    got = loaded(cpu, source, AUGMENT, 2, seed=0, on_error=errors.append)
    assert np.array_equal(got, np.delete(loaded(cpu, GOOD, AUGMENT, seed=0), 3, axis=0))
    assert list(map(type, errors)) == [at.FormatError]


async def test_labels_stay_with_their_images_when_some_are_skipped(rt, tmp_path):
    images = [encode(np.full((9, 9, 3), 20 * i, np.uint8)) for i in range(10)]
    images[1], images[4], images[5], images[6] = b"", BAD["no table"][0], JPEG[:700], BAD["no table"][0]
    files, errors, labels = as_source("files", tmp_path, images)[0], [], []
    source = {"image": files, "label": np.arange(10)}
    async for batch in at.DataLoader(rt, source, 2, convert={"image": AUGMENT}, on_error=errors.append):
        labels += (await batch["label"].numpy()).tolist()
        assert np.array_equal((await batch["image"].numpy())[:, 0, 0, 0], 20 * await batch["label"].numpy())
    assert (labels, len(errors)) == ([0, 2, 3, 7, 8, 9], 4)


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_image_fails_a_stack_with_its_position(cpu, kind):
    data, message = BAD[kind]
    tensor = cpu.stack([JPEG, PNG, data, JPEG], convert=AUGMENT)
    with pytest.raises(at.FormatError, match=f"position 2 .*({message})"):
        tensor.wait()


@pytest.mark.parametrize("conversion", [AUGMENT, None])
def test_a_path_that_is_no_file_is_an_error_and_no_hang(cpu, tmp_path, conversion):
    os.mkfifo(tmp_path / "pipe.jpg")
    paths = [tmp_path / "gone.jpg", tmp_path / "pipe.jpg", tmp_path, *write_files(tmp_path, {"a.jpg": JPEG})]
    errors = []
    (batch,) = at.DataLoader(cpu, at.Files(paths), 4, convert=conversion, on_error=errors.append)
    assert len(batch) == 1
    assert isinstance(errors[0], FileNotFoundError)
    assert all(str(path) in str(error) for path, error in zip(paths[:3], errors, strict=True))


def test_an_image_too_small_for_its_random_crop_is_named(cpu, tmp_path):
    files = at.Files(write_files(tmp_path, {"small.jpg": JPEG}))
    with pytest.raises(ValueError, match="small.jpg has height 64 and width 48.*resize="):
        loaded(cpu, files, at.Image(50, crop="random"))


def test_the_limit_on_pixels_is_pillows(cpu, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 64 * 48)
    stacked(cpu, [JPEG, PNG], AUGMENT)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 64 * 48 - 1)
    with warnings.catch_warnings(action="ignore"):
        for data in (JPEG, PNG):
            with pytest.raises(at.FormatError, match="48 x 64 pixels, and the limit is 3,071"):
                stacked(cpu, [data], AUGMENT)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    stacked(cpu, [JPEG, PNG], AUGMENT)


@pytest.mark.parametrize(
    "data",
    [JPEG + b"trailing bytes", JPEG[:-2] + bytes(64), JPEG[:FRAME] + b"\0\0\0" + JPEG[FRAME:]],
    ids=["trailer", "no end marker", "stray bytes"],
)
def test_what_pillow_forgives_is_forgiven(cpu, data):
    assert difference(stacked(cpu, [data], at.Image((64, 48), **RAW))[0], opened(data)) == 0


def test_truncated_images_load_if_pillow_is_told_to_load_them(cpu, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert difference(stacked(cpu, [JPEG[:1500]], at.Image((64, 48), **RAW))[0], opened(JPEG[:1500])) == 0


def test_a_file_that_changes_after_it_was_looked_at_is_read_again(cpu, tmp_path, monkeypatch):
    from aiotensor.batches.conversions.images import decoding

    (path,) = write_files(tmp_path, {"a.jpg": JPEG})
    look = decoding.find_undecodable
    monkeypatch.setattr(decoding, "find_undecodable", lambda batch: (look(batch), path.write_bytes(PNG))[0])
    assert difference(loaded(cpu, at.Files([path]), at.Image((64, 48), **RAW))[0], opened(PNG)) == 0
