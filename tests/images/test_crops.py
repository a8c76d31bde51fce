"""Random crops have torchvision's distribution, and depend only on the seed, the epoch and the position."""

import math
import pickle
import random
from collections import Counter

import numpy as np
import pytest

import aiotensor as at
from aiotensor._native.loader.order import SampleOrder
from tests.images.pictures import RAW, encode, largest_gap, loaded, noise, stacked, write_files, write_tar

DRAWS = 4000


def plans(conversion, height, width):
    order = SampleOrder(DRAWS)
    return [conversion._transform.plan(height, width, order.random_key(step)) for step in range(DRAWS)]


def reference_box(generator, height, width, area, ratio):
    """RandomResizedCrop's rule: ten tries at a box that fits, and then the largest central one."""
    for _ in range(10):
        pixels = height * width * generator.uniform(*area)
        shape = math.exp(generator.uniform(*map(math.log, ratio)))
        rows, columns = round((pixels / shape) ** 0.5), round((pixels * shape) ** 0.5)
        if 0 < rows <= height and 0 < columns <= width:
            return generator.randint(0, height - rows), rows, generator.randint(0, width - columns), columns
    rows, columns = min(height, round(width / ratio[0])), min(width, round(height * ratio[1]))
    return (height - rows) // 2, rows, (width - columns) // 2, columns


@pytest.mark.parametrize("shape", [(375, 500), (500, 333), (50, 400), (900, 40), (6, 5)])
@pytest.mark.parametrize(("area", "ratio"), [((0.08, 1), (3 / 4, 4 / 3)), ((0.5, 0.9), (1, 3))])
def test_boxes_are_distributed_as_torchvisions(shape, area, ratio):
    conversion, generator = at.Image(8, crop="random_resized", area=area, ratio=ratio), random.Random(0)
    ours = np.array([(*rows[:2], *columns[:2]) for rows, columns, _ in plans(conversion, *shape)])
    theirs = np.array([reference_box(generator, *shape, area, ratio) for _ in range(DRAWS)])
    measures = [
        [*boxes.T, boxes[:, 1] * boxes[:, 3], boxes[:, 3] / boxes[:, 1], boxes[:, 0] - boxes[:, 2]]
        for boxes in (ours, theirs)
    ]
    assert max(map(largest_gap, *measures)) < 0.05  # chance exceeds it once in 10,000


def test_every_window_and_flip_is_equally_likely():
    drawn = plans(at.Image(32, crop="random", padding=2, flip=True), 32, 33)
    counts = Counter((rows[3], columns[3], flip) for rows, columns, flip in drawn)
    assert set(counts) == {(y, x, flip) for y in range(-2, 3) for x in range(-2, 4) for flip in (False, True)}
    expected = DRAWS / len(counts)
    assert sum((count - expected) ** 2 / expected for count in counts.values()) < 110  # 59 degrees of freedom


def test_a_random_crop_is_a_window_of_the_padded_image(rt):
    images = np.stack([noise(8, 9, seed) | 1 for seed in range(40)])
    padded = np.pad(images, ((0, 0), (9, 9), (9, 9), (0, 0)))
    got = loaded(rt, images, at.Image((8, 9), crop="random", padding=9, flip=True, **RAW), 16)
    for sample, image in zip(got, padded, strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(image, sample.shape).reshape(-1, *sample.shape)
        assert any((windows == choice).all(axis=(1, 2, 3)).any() for choice in (sample, sample[:, ::-1]))
    assert sum(sample.any() for sample in got) > 20


AUGMENT = at.Image(12, crop="random_resized", flip=True, **RAW)
IMAGES = np.stack([noise(20, 24, seed) for seed in range(12)])


def test_the_crops_do_not_depend_on_how_the_images_are_stored_or_batched(cpu, tmp_path):
    contents = {f"{i:02}.png": encode(image, "PNG") for i, image in enumerate(IMAGES)}
    np.save(tmp_path / "first.npy", IMAGES[:5])
    np.save(tmp_path / "second.npy", IMAGES[5:])
    sources = [
        list(IMAGES),
        list(contents.values()),
        at.Files(write_files(tmp_path, contents)),
        at.TarShards(write_tar(tmp_path / "all.tar", contents))["png"],
        {"image": [tmp_path / "first.npy", tmp_path / "second.npy"]},
    ]
    expected = loaded(cpu, IMAGES, AUGMENT, 12, shuffle=True, seed=5)
    for batch_size, source in enumerate(sources, 1):
        assert np.array_equal(loaded(cpu, source, AUGMENT, batch_size, shuffle=True, seed=5), expected)


def test_ranks_make_between_them_what_one_process_would(cpu):
    jpegs = [encode(image) for image in IMAGES]
    whole = loaded(cpu, jpegs, AUGMENT, shuffle=True, seed=5)
    for rank in range(3):
        part = loaded(cpu, jpegs, AUGMENT, 2, shuffle=True, seed=5, rank=rank, world_size=3)
        assert np.array_equal(part, whole[rank::3])


def test_each_epoch_has_its_own_crops_and_a_resumed_one_repeats_them(cpu, tmp_path):
    files = at.Files(write_files(tmp_path, {f"{i}.jpg": encode(image) for i, image in enumerate(IMAGES)}))
    loader, resumed = (at.DataLoader(cpu, files, 4, seed=2, convert=AUGMENT, framework="numpy") for _ in "ab")
    first, second = list(loader), []
    for batch in loader:
        second.append(batch)
        if len(second) == 1:
            resumed.load_state_dict(loader.state_dict())
    assert not np.array_equal(first, second)
    assert np.array_equal(list(resumed), second[1:])


def test_each_stack_draws_afresh(cpu):
    one, other = (stacked(cpu, [IMAGES[0]] * 8, AUGMENT) for _ in "ab")
    assert not np.array_equal(one, other)
    assert len(np.unique(one, axis=0)) > 1


def test_a_conversion_survives_pickling(cpu):
    conversion = at.Image((9, 7), resize=11, crop="random", padding=1, flip=True, dtype="float16", mean=0.5)
    copy = pickle.loads(pickle.dumps(conversion))
    assert repr(copy) == (
        "Image((9, 7), resize=11, crop='random', padding=1, flip=True, dtype='float16', mean=(0.5,))"
    )
    assert np.array_equal(loaded(cpu, IMAGES, copy, seed=0), loaded(cpu, IMAGES, conversion, seed=0))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": 2.5}, TypeError, "size must be an integer"),
        ({"size": (3, 224, 224)}, ValueError, r"\(height, width\)"),
        ({"size": 10**6}, ValueError, "at most 65535"),
        ({"crop": "centre"}, ValueError, "'center', 'random'"),
        ({"padding": 4}, ValueError, "padding= has no effect with crop='center'"),
        ({"resize": 9, "crop": "random_resized"}, ValueError, "resize= has no effect"),
        ({"area": (0.5, 1)}, ValueError, "it is for crop='random_resized'"),
        ({"area": (8, 100), "crop": "random_resized"}, ValueError, "fraction"),
        ({"ratio": (2, 1), "crop": "random_resized"}, ValueError, "low <= high"),
        ({"resize": 7, "crop": "random"}, ValueError, "leaves no room"),
        ({"flip": 0.5}, TypeError, "True or False"),
        ({"mode": "BGR"}, ValueError, "mode must be one of"),
        ({"layout": "NCHW"}, ValueError, "layout must be one of"),
        ({"dtype": "int32"}, TypeError, "dtype must be one of"),
        ({"dtype": "uint8", "mean": 0.5}, TypeError, "floating-point"),
        ({"mean": (123.7, 116.3, 103.5)}, ValueError, "divide both by 255"),
        ({"mean": (0.5, 0.5, 0.5), "mode": "L"}, ValueError, "3 values"),
        ({"std": (1, 0, 1)}, ValueError, "has a zero"),
        ({"std": math.nan}, ValueError, "finite"),
        ({"interpolation": "lanczos"}, ValueError, "'nearest', 'bilinear', 'bicubic'"),
        ({"background": 0.5}, ValueError, "whole levels from 0 to 255"),
        ({"background": (0, 0, 0), "mode": "L"}, ValueError, "3 values"),
        ({"upright": "yes"}, TypeError, "True or False"),
        ({"views": 0}, ValueError, "views must be at least 1"),
        ({"like": True}, TypeError, "name of another field"),
        ({"crop": "fit", "resize": 9}, ValueError, "resize= has no effect"),
    ],
)
def test_arguments_that_make_no_sense_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        at.Image(**{"size": 8} | options)


@pytest.mark.parametrize(
    ("images", "error", "message"),
    [
        (np.zeros((2, 32, 32, 3)), TypeError, "must be uint8"),
        (np.zeros((2, 3, 32, 32), np.uint8), ValueError, "move the channels last"),
        (np.zeros((2, 3072), np.uint8), ValueError, r"shape \(3072,\)"),
        (np.zeros((2, 0, 32, 3), np.uint8), ValueError, "shape"),
        (np.zeros((2, 32, 15, 3), np.uint8), ValueError, "too small for the random crop"),
    ],
)
def test_a_column_that_is_not_images_is_refused_at_once(cpu, images, error, message):
    with pytest.raises(error, match=message):
        at.DataLoader(cpu, {"x": images}, 2, convert={"x": at.Image(16, crop="random")})
