"""Masks, boxes and other images get the geometry of the image that they follow."""

import pickle

import numpy as np
import pytest
from PIL import Image

import aiotensor as at
from tests.images.pictures import RAW, by_plan, difference, encode, exif, keys, noise, write_files, write_tar

CROPS = {
    "resized": {"crop": "random_resized", "area": (0.3, 1)},
    "padded": {"crop": "random", "resize": 30, "padding": 9},
    "centre": {"resize": 29},
    "fit": {"crop": "fit"},
    "whole": {"crop": None},
}
SHAPES = [(48, 64), (80, 40), (32, 32), (24, 100)]
every_crop = pytest.mark.parametrize("crop", CROPS)


def leader(crop="resized", **options):
    return at.Image((32, 40), **CROPS[crop], **{"flip": True} | RAW | options)


def batch_of(rt, source, convert, size=99, **options):
    [batch] = at.DataLoader(rt, source, size, convert=convert, seed=0, **options)
    return {name: tensor.numpy().wait() for name, tensor in batch.items()}


def palette_png(ids):
    image = Image.fromarray(ids)
    image.putpalette(noise(256, 1).tobytes())
    return image


# Masks


@every_crop
def test_a_mask_is_pillows_nearest_resize_of_its_images_crop(cpu, crop):
    masks = [noise(*shape)[..., 0] % 200 + 1 for shape in SHAPES] * 3
    samples = [{"mask": mask, "image": encode(noise(*mask.shape))} for mask in masks]
    got = batch_of(cpu, samples, {"mask": at.Mask("image", fill=-100), "image": leader(crop, views=2)})[
        "mask"
    ]
    assert got.shape == (12, 2, 32, 40) and got.dtype == np.int64
    nearest = leader(crop, interpolation="nearest")
    for views, mask, key in zip(got, masks, keys(12), strict=True):
        for number, view in enumerate(views):
            expected = np.asarray(by_plan(Image.fromarray(mask), nearest, key, number), int)
            assert np.array_equal(view, np.where(expected, expected, -100))


@every_crop
@pytest.mark.parametrize("resolution", [0.25, 1.5, 3])
def test_a_mask_may_have_another_resolution(cpu, crop, resolution):
    shapes = [(int(height * resolution), int(width * resolution)) for height, width in SHAPES * 3]
    samples = [
        {"image": noise(*shape), "mask": np.arange(height * width).reshape(height, width)}
        for shape, (height, width) in zip(SHAPES * 3, shapes, strict=True)
    ]
    conversion = leader(crop)
    got = batch_of(cpu, samples, {"image": conversion, "mask": at.Mask("image", fill=-1)})["mask"]
    for ids, shape, (_, width), key in zip(got, SHAPES * 3, shapes, keys(12), strict=True):
        *spans, flip = conversion._transform.plan(*shape, key)
        ids = ids[:, ::-1] if flip else ids
        for (start, length, resized, offset), pixel, taken in zip(
            spans, np.indices(ids.shape), divmod(ids, width), strict=True
        ):
            centres = (start + (offset + pixel + 0.5) * length / resized) * resolution
            assert np.abs(taken + 0.5 - centres)[ids >= 0].max() < 0.5001


def test_masks_of_every_kind_keep_their_ids(cpu, tmp_path):
    ids, wide = noise(8, 8)[..., 0], noise(8, 8)[..., 0].astype(np.uint16) * 200
    palette_png(ids).save(tmp_path / "a.png", transparency=0)
    kinds = [
        *((mask, ids) for mask in (palette_png(ids), tmp_path / "a.png", (tmp_path / "a.png").read_bytes())),
        *((encode(ids, "PNG", mode), ids) for mode in ("L", "LA", "RGB")),
        *((mask, ids) for mask in (ids.tolist(), ids[..., None], ids.astype(">f4"), cpu.tensor(ids))),
        (encode(wide, "PNG"), wide),
        (encode(ids > 99, "PNG"), ids > 99),
        (ids.astype(int) - 2**40, ids.astype(int) - 2**40),
    ]
    samples = [{"image": noise(8, 8), "mask": mask} for mask, _ in kinds]
    convert = {"image": at.Image(8), "mask": at.Mask("image")}
    expected = np.stack([values.astype(int) for _, values in kinds])
    assert np.array_equal(batch_of(cpu, samples, convert)["mask"], expected)
    assert np.array_equal(cpu.stack(samples, convert=convert)["mask"].numpy().wait(), expected)


def test_a_turned_photograph_takes_an_upright_mask_or_one_that_is_turned_with_it(cpu):
    ids = noise(12, 8)[..., 0]
    photograph = encode(noise(8, 12), exif=exif(6))
    samples = [
        {"image": photograph, "mask": mask} for mask in (ids, encode(np.rot90(ids), "PNG", exif=exif(6)))
    ]
    convert = {"image": at.Image((12, 8)), "mask": at.Mask("image")}
    assert np.array_equal(batch_of(cpu, samples, convert)["mask"], [ids, ids])
    with pytest.raises(ValueError, match="other proportions.*upright=False"):
        batch_of(cpu, [{"image": photograph, "mask": np.rot90(ids)}], convert)


# Boxes


@every_crop
def test_a_box_stays_around_what_it_marks(cpu, crop):
    generator, samples = np.random.default_rng(0), []
    for height, width in SHAPES * 8:
        (x0, x1), (y0, y1) = (np.sort(generator.choice(n + 1, 2, replace=False)) for n in (width, height))
        image = np.zeros((height, width), np.uint8)
        image[y0:y1, x0:x1] = 255
        samples.append({"image": image, "boxes": [[x0, y0, x1, y1]]})
    got = batch_of(
        cpu, samples, {"image": leader(crop, interpolation="nearest", views=2), "boxes": at.Boxes("image")}
    )
    assert got["boxes"].shape == (32, 2, 1, 4) and got["boxes"].dtype == np.float32
    x0, y0, x1, y1 = np.moveaxis(got["boxes"], -1, 0)[..., None]
    y, x = np.mgrid[:32, :40] + 0.5
    within, without = ((x0 + e < x) & (x < x1 - e) & (y0 + e < y) & (y < y1 - e) for e in (0.01, -0.01))
    is_marked = got["image"][..., 0] > 0
    assert within.any() and is_marked[within].all() and not is_marked[~without].any()
    assert (x0 >= 0).all() and (x0 <= x1).all() and (x1 <= 40).all() and (y0 <= y1).all() and (y1 <= 32).all()


def test_boxes_are_padded_and_one_that_falls_outside_keeps_its_place(cpu):
    lists = [[(0, 0, 5, 5), (12, 2, 30, 6)], [], np.array([[10.5, 1, 11, 2]])]
    convert = {"image": at.Image(10), "boxes": at.Boxes("image")}
    samples = [{"image": noise(10, 30), "boxes": boxes} for boxes in lists]
    assert batch_of(cpu, samples, convert)["boxes"].tolist() == [
        [[0, 0, 0, 5], [2, 2, 10, 6]],
        [[0] * 4] * 2,
        [[0.5, 1, 1, 2], [0] * 4],
    ]
    assert batch_of(cpu, samples[1:2], convert)["boxes"].shape == (1, 0, 4)
    assert cpu.stack(samples[1:2], convert=convert)["boxes"].numpy().wait().shape == (1, 0, 4)


# Other images


def ramps(height, width):
    """Each pixel says where it is, as a fraction of the image, so that every resolution shows the same."""
    y, x = np.mgrid[:height, :width] + 0.5
    return (
        np.stack([255 * y / height, 255 * x / width, np.full_like(x, 255)], axis=2).round().astype(np.uint8)
    )


@every_crop
@pytest.mark.parametrize(("resolution", "zoom"), [(3, 1), (0.75, 1), (1, 2), (2.5, 3)])
def test_an_image_at_another_resolution_or_size_shows_the_same_part(cpu, crop, resolution, zoom):
    samples = [
        {
            "b": encode(ramps(int(h * resolution), int(w * resolution)), quality=100, subsampling=0),
            "a": ramps(h, w),
        }
        for h, w in SHAPES * 3
    ]
    follower = at.Image((32 * zoom, 40 * zoom), like="a", **RAW)
    got = batch_of(cpu, samples, {"a": leader(crop, views=2), "b": follower})
    shrunk = got["b"].reshape(12, 2, 32, zoom, 40, zoom, 3).mean(axis=(3, 5))
    errors = np.abs(shrunk - got["a"])
    assert errors.mean() < 0.6 and errors.max() < 8  # a pixel of the narrowest image is 10 levels


@every_crop
def test_an_image_of_the_same_shape_gets_the_same_pixels_and_draws_its_own_colours(cpu, crop):
    images = np.stack([noise(37, 53, seed) for seed in range(8)])
    source = {"a": images, "b": images.copy()}
    got = batch_of(cpu, source, {"a": leader(crop), "b": leader(crop, like="a")})
    assert np.array_equal(got["a"], got["b"])
    assert np.array_equal(got["a"], batch_of(cpu, source, {"a": leader(crop)})["a"])
    steps = [at.augment.ColorJitter(0.5)]
    got = batch_of(
        cpu, source, {"a": leader(crop, augment=steps), "b": leader(crop, augment=steps, like="a")}
    )
    assert difference(got["a"], got["b"]) > 20


# All of them

IDS = np.stack([(noise(6, 8, seed)[..., 0] % 200).repeat(4, 0).repeat(4, 1) for seed in range(6)])
BOXES = np.tile([[2, 3, 20, 22]], (6, 1, 1))
CONVERT = {
    "mask": at.Mask("image"),
    "image": leader(interpolation="nearest", mode="L"),
    "boxes": at.Boxes("image"),
    "other": at.Image((32, 40), interpolation="nearest", mode="L", like="image", **RAW),
}
SAMPLES = [
    {"mask": ids, "image": encode(ids, "PNG"), "boxes": BOXES[0].tolist(), "other": ids} for ids in IDS
]


def assert_aligned(batch):
    assert np.array_equal(batch["mask"], batch["image"][..., 0])
    assert np.array_equal(batch["other"], batch["image"])


def test_every_kind_of_source_gives_the_same_batch(rt, tmp_path):
    pngs = {f"{number}.png": sample["image"] for number, sample in enumerate(SAMPLES)}
    np.save(tmp_path / "ids.npy", IDS)
    files = at.Files(write_files(tmp_path, pngs))
    jsons = {f"{number}.json": b"[[2, 3, 20, 22]]" for number in range(6)}
    shards = at.TarShards(write_tar(tmp_path / "a.tar", pngs | jsons))
    sources = [
        {"mask": tmp_path / "ids.npy", "image": IDS, "boxes": BOXES, "other": IDS},
        {"mask": files, "image": files, "boxes": BOXES, "other": files},
        {"mask": shards["png"], "image": shards["png"], "boxes": shards["json"], "other": shards["png"]},
    ]
    assert_aligned(expected := batch_of(rt, SAMPLES, CONVERT, shuffle=True))
    for source in sources:
        np.testing.assert_equal(
            batch_of(rt, source, pickle.loads(pickle.dumps(CONVERT)), shuffle=True), expected
        )

    def collate(samples):
        return {name: [sample[name] for sample in samples] for name in CONVERT} | {
            "mask": np.stack([s["mask"] for s in samples])
        }

    np.testing.assert_equal(batch_of(rt, SAMPLES, CONVERT, shuffle=True, collate=collate), expected)


@pytest.mark.parametrize("views", [None, 2])
def test_the_sources_of_a_mix_may_hold_them_in_different_forms(cpu, tmp_path, views):
    files = at.Files(write_files(tmp_path, {f"{n}.png": SAMPLES[n]["image"] for n in (1, 3, 5)}))
    boxes = [np.tile(BOXES[0], (1 + number % 2, 1)) for number in range(6)]
    mix = at.Mix(
        [
            {"mask": IDS[::2], "image": IDS[::2], "boxes": np.stack(boxes[::2]), "other": IDS[::2]},
            {"mask": files, "image": files, "boxes": np.stack(boxes[1::2]), "other": files},
        ]
    )
    convert = CONVERT | {"image": leader(mode="L", views=views)}
    samples = [sample | {"boxes": own} for sample, own in zip(SAMPLES, boxes, strict=True)]
    np.testing.assert_equal(batch_of(cpu, mix, convert, 6), batch_of(cpu, samples, convert))


def test_a_table_may_hold_them(cpu):
    pa = pytest.importorskip("pyarrow")
    rows = [
        row | {"mask": {"bytes": row["image"], "path": "a.png"}, "other": row["image"]} for row in SAMPLES
    ]
    got = batch_of(cpu, at.Table(pa.Table.from_pylist(rows)), CONVERT)
    np.testing.assert_equal(got, batch_of(cpu, SAMPLES, CONVERT))


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_pytorchs_loader_has_them_too(workers):
    from aiotensor.torch import DataLoader

    convert = CONVERT | {
        "image": leader(interpolation="nearest", mode="L", augment=[lambda pixels, rng: pixels])
    }
    [batch] = DataLoader(SAMPLES, 6, convert=convert, num_workers=workers)
    assert_aligned({name: tensor.numpy() for name, tensor in batch.items()})


async def test_a_stack_has_them_too_and_waits_for_their_tensors(rt):
    gate, mask = rt.event(), rt.zeros(IDS[0].shape, "uint8")
    mask.copy_from(IDS[0], after=gate)
    batch = rt.stack([SAMPLES[0] | {"mask": mask}, *SAMPLES[1:]], convert=CONVERT, on_device=True)
    gate.set_result(None)
    assert_aligned({name: await tensor.numpy() for name, tensor in batch.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": IDS[0].T}, "sample 2 has height 32 and width 24, but the image .* has 24 and 32"),
        ({"mask": IDS[0, :22]}, "sample 2 .* other proportions"),
        ({"other": encode(IDS[0, :12])}, "position 2 .* other proportions"),
        ({"mask": noise(24, 32)}, "sample 2 has colours"),
        ({"mask": IDS[0] + 0.5}, r"sample 2 has the id \d+.5"),
        ({"mask": np.zeros((9, 24, 32))}, r"sample 2 .* a mask is \(height, width\)"),
        ({"mask": b"text"}, "sample 2 is damaged"),
        ({"mask": None}, "sample 2 is missing"),
        ({"boxes": [[0, 0, 1, 1], [9, 2, 4, 5]]}, r"sample 2 has the box \[9, 2, 4, 5\].*width, height"),
        ({"boxes": [[0, 0, np.inf, 1]]}, "sample 2 has the box"),
        ({"boxes": [1, 2, 3, 4]}, "sample 2 must be a list of"),
        ({"boxes": [[1, 2, 3, 4], [1]]}, "sample 2 must be a list of"),
        ({"boxes": None}, "sample 2 must be a list of"),
        ({"image": b"text"}, "position 2 (is damaged|has failed)"),
    ],
)
def test_a_bad_sample_is_named_and_can_be_skipped(cpu, change, message):
    samples, errors = [*SAMPLES[:2], SAMPLES[2] | change, *SAMPLES[3:]], []
    with pytest.raises(ValueError, match=message):
        batch_of(cpu, samples, CONVERT)
    expected = {name: np.delete(values, 2, 0) for name, values in batch_of(cpu, SAMPLES, CONVERT).items()}
    np.testing.assert_equal(batch_of(cpu, samples, CONVERT, on_error=errors.append), expected)
    assert len(errors) == 1
    with pytest.raises((ValueError, at.DependencyError), match=message):
        cpu.stack(samples, convert=CONVERT)[next(iter(change))].wait()


def test_a_jpeg_that_only_the_decoder_finds_bad_takes_its_followers_with_it(cpu):
    jpegs = [encode(ids) for ids in IDS]
    frame = jpegs[2].index(b"\xff\xc0")
    jpegs[2] = jpegs[2][: frame + 12] + b"\3" + jpegs[2][frame + 13 :]
    samples = [sample | {"image": jpeg} for sample, jpeg in zip(SAMPLES, jpegs, strict=True)]
    got = batch_of(cpu, samples, CONVERT, on_error=lambda error: None)
    assert np.array_equal(got["mask"], np.delete(batch_of(cpu, SAMPLES, CONVERT)["mask"], 2, 0))


def test_the_error_of_a_mask_in_a_file_names_the_file(cpu, tmp_path):
    masks = at.Files(write_files(tmp_path, {"thin.png": encode(IDS[0, :9], "PNG")}))
    with pytest.raises(ValueError, match=r"sample 0 \(.*thin.png\) has height 9"):
        batch_of(cpu, {"image": IDS[:1], "mask": masks}, {"image": leader(), "mask": at.Mask("image")})


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: {"image": leader(augment=[at.augment.RandAugment()])},
            ValueError,
            "RandAugment would also move",
        ),
        (
            lambda: {"other": leader(like="image", augment=[at.augment.TrivialAugment()])},
            ValueError,
            "also move",
        ),
        (lambda: {"image": at.Convert()}, ValueError, "a field that an at.Image converts"),
        (lambda: {"mask": at.Mask("other")}, ValueError, "follows none"),
        (lambda: {"other": leader("fit", like="image")}, ValueError, "crop='fit' has no effect with like="),
        (lambda: {"other": at.Image(8, views=2, like="image")}, ValueError, "views=2 has no effect"),
        (lambda: at.Mask(None), TypeError, "name of the image's field"),
        (lambda: at.Mask("image", dtype="int8"), ValueError, "fill=255 does not fit"),
        (lambda: at.Mask("image", dtype="float32"), TypeError, "integer type"),
    ],
)
def test_what_cannot_be_followed_is_refused_when_the_loader_is_made(cpu, make, error, message):
    with pytest.raises(error, match=message):
        at.DataLoader(cpu, SAMPLES, 2, convert=CONVERT | make())
