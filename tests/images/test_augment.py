"""Each step gives Pillow's pixels, draws as torchvision's does, and depends only on the sample's key."""

import math
import pickle
import random
import threading
from collections import Counter, defaultdict

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import aiotensor as at
from aiotensor.augment import (
    ColorJitter,
    Erase,
    GaussianBlur,
    Grayscale,
    RandAugment,
    Solarize,
    TrivialAugment,
)
from tests.images.pictures import (
    RAW,
    difference,
    encode,
    every_source,
    keys,
    largest_gap,
    loaded,
    noise,
    opened,
    photographs,
    stacked,
)

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "saturation": ImageEnhance.Color,
    "sharpness": ImageEnhance.Sharpness,
}


def by_pillow(image, operation, amount, interpolation="nearest", fill=0):
    moving = {"resample": Image.Resampling[interpolation.upper()], "fillcolor": fill}
    matrices = {
        "shear_x": (1, amount, 0, 0, 1, 0),
        "shear_y": (1, 0, 0, amount, 1, 0),
        "translate_x": (1, 0, -int(amount), 0, 1, 0),
        "translate_y": (1, 0, 0, 0, 1, -int(amount)),
    }
    if operation in matrices:
        return image.transform(image.size, Image.Transform.AFFINE, matrices[operation], **moving)
    if operation in ENHANCERS:
        return ENHANCERS[operation](image).enhance(amount)
    if operation == "hue" and image.mode == "RGB":
        hue, *rest = image.convert("HSV").split()
        return Image.merge("HSV", [hue.point(lambda h: (h + int(amount * 255)) % 256), *rest]).convert("RGB")
    return {
        "rotate": lambda: image.rotate(amount, **moving),
        "posterize": lambda: ImageOps.posterize(image, int(amount)),
        "solarize": lambda: ImageOps.solarize(image, amount),
        "autocontrast": lambda: ImageOps.autocontrast(image),
        "equalize": lambda: ImageOps.equalize(image),
        "identity": lambda: image,
        "hue": lambda: image,
    }[operation]()


def thumbnails(mode="RGB"):
    return [opened(data, mode).resize((101, 68)) for data in photographs()]


def results(rt, step, count, mode="RGB"):
    """For each of `count` photographs: itself, what the step makes of it, and what that drew."""
    images, conversion = (
        thumbnails(mode) * (count // 2),
        at.Image((68, 101), mode=mode, augment=[step], **RAW),
    )
    got = loaded(rt, np.stack(images), conversion, 64, seed=0)
    return zip(images, got, map(conversion._recipe.last_steps.drawn, keys(count)), strict=True)


def draws(*steps, count=4000, size=(100, 200)):
    return list(map(at.Image(size, augment=steps)._recipe.last_steps.drawn, keys(count)))


# Pixels


@pytest.mark.parametrize(("mode", "fill"), [("RGB", (9, 99, 199)), ("L", 128)])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_the_operations_of_a_policy_are_pillows(cpu, interpolation, mode, fill):
    seen = set()
    for image, got, [drawn] in results(
        cpu, TrivialAugment(interpolation=interpolation, fill=fill), 150, mode
    ):
        assert difference(got, by_pillow(image, *drawn, interpolation, fill)) <= 1, drawn
        seen.add(drawn[0])
    assert len(seen) == 14


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "step",
    [ColorJitter(0.9), ColorJitter(0, 2), ColorJitter(0, 0, 2), ColorJitter(hue=0.5), Solarize(128, 1)],
    ids=repr,
)
def test_a_change_of_colour_is_pillows(cpu, step, mode):
    for image, got, [drawn] in results(cpu, step, 20, mode):
        assert difference(got, by_pillow(image, *drawn)) <= 1


def test_the_hue_of_any_colour_is_pillows(cpu):
    colours = noise(400, 400)
    got = stacked(cpu, [colours], at.Image(400, augment=ColorJitter(hue=(0.3, 0.3)), **RAW))[0]
    assert difference(got, by_pillow(Image.fromarray(colours), "hue", 0.3)) <= 1


def test_operations_are_done_in_the_order_drawn(cpu):
    for step in RandAugment(3, 15), ColorJitter(0.8, 0.8, 0.8):
        for image, got, drawn in results(cpu, step, 30):
            for operation in drawn:
                image = by_pillow(image, *operation)
            assert len(drawn) == 3 and difference(got, image) <= 2


def test_gray_is_pillows(cpu):
    for image, got, _ in results(cpu, Grayscale(), 2):
        assert difference(got, image.convert("L").convert("RGB")) == 0


@pytest.mark.parametrize("kernel", [(23, 23), (3, 9), (1, 135)])
def test_a_blur_is_a_gaussian_over_the_mirrored_image(cpu, kernel):
    for image, got, [(_, sigma)] in results(cpu, GaussianBlur(kernel, (0.1, 5)), 8):
        expected = np.asarray(image, float)
        for axis, size in zip((1, 0), kernel, strict=True):
            weights = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)
            padded = np.pad(expected, [(size // 2 * (a == axis),) * 2 for a in range(3)], "reflect")
            expected = np.lib.stride_tricks.sliding_window_view(padded, size, axis) @ (
                weights / weights.sum()
            )
        assert difference(got, expected) < 0.6


def erased(rt, step, count=1, **options):
    return loaded(
        rt,
        np.full((count, 30, 50, 3), 255, np.uint8),
        at.Image((30, 50), augment=[step], layout="HWC", **options),
        500,
        seed=0,
    )


def test_an_erased_box_holds_its_value_in_the_batchs_own_units(cpu):
    half = {"p": 1, "scale": (0.5, 0.5), "ratio": (0.6, 0.6)}
    for options in {"dtype": "uint8"}, {}, {"mean": MEAN, "std": STD}:
        assert np.abs(erased(cpu, Erase(**half), **options)[0, 15, 25]).max() < 0.01
    assert erased(cpu, Erase(**half, value=(1, 2, 3)), dtype="uint8")[0, 15, 25].tolist() == [1, 2, 3]
    values = erased(cpu, Erase(**half, value="random"), 200, mean=0.5, std=0.125)[:, 12:18, 20:30]
    assert largest_gap(values.ravel(), np.random.default_rng(0).normal(size=10**5)) < 0.025


# Distributions


def reference_box(generator, height, width):
    """RandomErasing's rule, with its defaults: ten tries at a box that is smaller both ways."""
    for _ in range(10):
        area = height * width * generator.uniform(0.02, 0.33)
        ratio = math.exp(generator.uniform(math.log(0.3), math.log(3.3)))
        rows, columns = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
        if rows < height and columns < width:
            return generator.randint(0, height - rows), generator.randint(0, width - columns), rows, columns
    return 0, 0, 0, 0


def test_erased_boxes_are_distributed_as_torchvisions(cpu):
    is_erased, generator = erased(cpu, Erase(1), 4000, dtype="uint8")[..., 0] == 0, random.Random(0)
    rows, columns = is_erased.any(axis=2), is_erased.any(axis=1)
    ours = rows.argmax(axis=1), columns.argmax(axis=1), rows.sum(axis=1), columns.sum(axis=1)
    assert np.array_equal(is_erased.sum(axis=(1, 2)), ours[2] * ours[3])
    theirs = np.array([reference_box(generator, 30, 50) for _ in range(4000)]).T
    assert max(map(largest_gap, ours, theirs)) < 0.05  # chance exceeds it once in 10,000


def amounts_of(drawn):
    amounts = defaultdict(list)
    for operations in drawn:
        for operation, amount in operations:
            amounts[operation].append(amount)
    return amounts


def is_even(counts):
    """By a chi-squared test, with a margin of five standard deviations."""
    expected, freedom = counts.total() / len(counts), len(counts) - 1
    return sum((n - expected) ** 2 / expected for n in counts.values()) < freedom + 5 * (2 * freedom) ** 0.5


def test_jitter_and_blur_draw_uniformly_and_jitter_in_any_order():
    drawn = draws(ColorJitter(0.4, 1.5, (2, 3), 0.1), GaussianBlur(3))
    ranges = {
        "brightness": (0.6, 1.4),
        "contrast": (0, 2.5),
        "saturation": (2, 3),
        "hue": (-0.1, 0.1),
        "blur": (0.1, 2),
    }
    amounts = amounts_of(drawn)
    assert (
        max(largest_gap(amounts[name], np.linspace(*bounds, 1000)) for name, bounds in ranges.items()) < 0.04
    )
    orders = Counter(tuple(name for name, _ in operations) for operations in drawn)
    assert len(orders) == 24 and is_even(orders)


def test_trivial_augment_draws_every_operation_magnitude_and_sign_evenly():
    amounts = amounts_of(draws(TrivialAugment(), count=30_000))
    assert len(amounts) == 14 and is_even(Counter({name: len(drawn) for name, drawn in amounts.items()}))
    bins = np.linspace(0, 1, 31)
    signed = np.concatenate([bins, -bins])
    expected = {
        **dict.fromkeys(ENHANCERS, 1 + 0.99 * signed),
        **dict.fromkeys(["shear_x", "shear_y"], 0.99 * signed),
        **dict.fromkeys(["translate_x", "translate_y"], 32 * signed),
        "rotate": 135 * signed,
        "solarize": 255 * bins,
        "posterize": np.repeat([8, 7, 6, 5, 4, 3, 2], [3, 5, 5, 5, 5, 5, 3]),
    }
    for name, values in expected.items():
        assert set(np.round(amounts[name], 3)) == set(values.round(3))
        assert largest_gap(np.round(amounts[name], 3), values.round(3)) < 0.05


def test_rand_augment_draws_pairs_evenly_at_its_one_magnitude():
    drawn = draws(RandAugment())
    pairs = Counter((first[0], second[0]) for first, second in drawn)
    assert len(pairs) == 14 * 14 and is_even(pairs)
    amounts = {name: set(np.round(values, 2)) for name, values in amounts_of(drawn).items()}
    assert amounts == {
        **{name: {0} for name in ("identity", "autocontrast", "equalize")},
        **{name: {0.73, 1.27} for name in ENHANCERS},
        **{name: {-0.09, 0.09} for name in ("shear_x", "shear_y")},
        "translate_x": {-27.19, 27.19},
        "translate_y": {-13.6, 13.6},
        "rotate": {-9, 9},
        "posterize": {7},
        "solarize": {178.5},
    }


def test_steps_are_taken_with_their_probabilities_and_independently():
    counts = Counter(
        tuple(name for name, _ in drawn) for drawn in draws(Grayscale(0.2), Solarize(1), Erase(0))
    )
    shares = {(): 0.4, ("solarize",): 0.4, ("saturation",): 0.1, ("saturation", "solarize"): 0.1}
    assert {names: count / 4000 for names, count in counts.items()} == pytest.approx(shares, abs=0.03)


# Recipes


def speckle(pixels, rng):
    return pixels ^ rng.integers(0, 8, pixels.shape, np.uint8)


STEPS = [ColorJitter(0.5, 0.5, 0.5, 0.2), TrivialAugment(), GaussianBlur(5, p=0.5), Erase(value="random")]
IMAGES = np.stack([noise(20, 24, seed) for seed in range(12)])


def recipe(steps, **options):
    return at.Image(16, crop="random_resized", flip=True, augment=steps, **{"views": 2} | RAW | options)


@pytest.mark.parametrize("steps", [STEPS, [STEPS[0], speckle, *STEPS[1:]]], ids=["native", "function"])
def test_draws_depend_on_nothing_but_the_seed_the_epoch_the_sample_and_the_view(cpu, tmp_path, steps):
    conversion = pickle.loads(pickle.dumps(recipe(steps)))
    expected = loaded(cpu, IMAGES, recipe(steps), 12, shuffle=True, seed=5)
    for size, source in enumerate(every_source(tmp_path, [encode(image, "PNG") for image in IMAGES]), 1):
        assert np.array_equal(loaded(cpu, source, conversion, size, shuffle=True, seed=5), expected)
    with at.Runtime("cpu", workers=1) as alone:
        part = loaded(alone, IMAGES, conversion, 2, shuffle=True, seed=5, rank=1, world_size=3)
    assert np.array_equal(part, expected[1::3])
    same = at.Image(20, augment=steps, views=2)
    loader = at.DataLoader(cpu, IMAGES[[0] * 6], 6, seed=0, convert=same, framework="numpy")
    assert len(np.unique(np.concatenate([*loader, *loader]).reshape(24, -1), axis=0)) == 24


def test_two_fields_that_differ_only_in_their_draws_differ(cpu):
    jitter = at.Image(20, augment=[ColorJitter(0.5, 0.5)])
    [batch] = at.DataLoader(
        cpu, {"a": IMAGES, "b": IMAGES}, 12, convert={"a": jitter, "b": jitter}, framework="numpy"
    )
    assert not np.array_equal(batch["a"], batch["b"])


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_function_takes_its_turn_among_the_steps_on_another_thread(cpu, mode):
    seen = []

    def invert(pixels, rng):
        seen.append((pixels, threading.get_ident()))
        return 255 - pixels

    options = {"mode": mode, "views": None}
    jpegs = [encode(image) for image in IMAGES]
    got = loaded(cpu, jpegs, recipe([STEPS[0], invert, *STEPS[1:]], **options), 1, seed=0, concurrency=1)
    assert np.array_equal(
        got, loaded(cpu, jpegs, recipe([STEPS[0], Solarize(0, 1), *STEPS[1:]], **options), seed=0)
    )
    assert np.array_equal(
        [pixels for pixels, _ in seen], loaded(cpu, jpegs, recipe(STEPS[:1], **options), seed=0)
    )
    assert threading.get_ident() not in {thread for _, thread in seen}


def test_an_error_in_a_function_is_its_samples(cpu):
    def fussy(pixels, rng):
        return {0: pixels, 2: pixels / 255}[pixels.max()]

    images, errors = np.arange(3, dtype=np.uint8).reshape(3, 1, 1), []
    assert len(loaded(cpu, images, at.Image(2, augment=[fussy]), on_error=errors.append)) == 1
    assert list(map(type, errors)) == [KeyError, TypeError] and "row 1" in errors[0].__notes__[0]
    assert "must return uint8 pixels of shape (2, 2, 3), as it was given, but returned float64" in str(
        errors[1]
    )
    with pytest.raises(at.FormatError, match="position 1.*KeyError"):
        stacked(cpu, images, at.Image(2, augment=[fussy]))


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize(
    ("steps", "views"), [(STEPS[:3], None), ((), 2), ([speckle, *STEPS[:3]], 3), ([speckle], None)]
)
def test_views_and_steps_are_normalised_on_any_device(rt, steps, views, layout):
    expected = (loaded(rt, IMAGES, recipe(steps, views=views), seed=1) / 255 - MEAN) / STD
    conversion = recipe(steps, views=views, layout=layout, dtype="float32", mean=MEAN, std=STD)
    for source in IMAGES, [encode(image, "PNG") for image in IMAGES]:
        got = loaded(rt, source, conversion, seed=1)
        assert np.abs((np.moveaxis(got, -3, -1) if layout == "CHW" else got) - expected).max() < 1e-5


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ColorJitter(-0.1), ValueError, "brightness must be from 0"),
        (lambda: ColorJitter(hue=0.6), ValueError, "hue must be from 0 to 0.5"),
        (lambda: ColorJitter(contrast=(2, 1)), ValueError, "low <= high"),
        (lambda: ColorJitter(saturation="much"), TypeError, "saturation must hold numbers"),
        (lambda: Grayscale(3), ValueError, "p must be from 0 to 1"),
        (lambda: Grayscale(math.nan), ValueError, "finite"),
        (lambda: GaussianBlur(4), ValueError, "odd"),
        (lambda: GaussianBlur(0.5), TypeError, "kernel_size must be an integer"),
        (lambda: GaussianBlur(3, 0), ValueError, "0 < low"),
        (lambda: at.Image((8, 99), augment=[GaussianBlur(17)]), ValueError, "less than twice"),
        (lambda: Solarize(0.5), ValueError, "multiply 0.5 by 255"),
        (lambda: RandAugment(magnitude=31), ValueError, "magnitude must be at most 30"),
        (lambda: RandAugment(65), ValueError, "num_ops must be at most 64"),
        (lambda: TrivialAugment(1), ValueError, "num_magnitude_bins must be at least 2"),
        (lambda: TrivialAugment(interpolation="cubic"), ValueError, "interpolation must be one of"),
        (lambda: TrivialAugment(fill=256), ValueError, "from 0 to 255"),
        (lambda: at.Image(8, mode="L", augment=[RandAugment(fill=(1, 2, 3))]), ValueError, "3 values"),
        (lambda: Erase(scale=(2, 33)), ValueError, "scale must be from 0 to 1"),
        (lambda: Erase(value="noise"), ValueError, "one of 'random'"),
        (lambda: at.Image(8, augment=[Erase(value=128)]), ValueError, "black is 0.0 and white is 1.0"),
        (lambda: at.Image(8, augment=[Erase]), TypeError, "list of steps"),
        (lambda: at.Image(8, augment=[lambda image: image]), TypeError, r"\(pixels, rng\)"),
        (lambda: at.Image(8, augment=True), TypeError, "list of steps"),
    ],
)
def test_a_wrong_argument_is_refused_when_the_recipe_is_made(make, error, message):
    with pytest.raises(error, match=message):
        make()
