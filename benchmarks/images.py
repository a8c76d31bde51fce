"""Image loading against PyTorch's DataLoader with Pillow and a worker for each core.

AIOTENSOR_BENCH_JPEGS names a folder of JPEGs to use. Without it, ImageNet-like ones are made from the two
photographs that scikit-learn ships. The peer's transforms are torchvision's, written out on Pillow. Its
workers are started before the clock. All files are in the page cache, and batches are PyTorch tensors.
"""

import io
import itertools
import math
import os
import pickle
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch.utils import data

import aiotensor as at
from harness import OURS, Heartbeat, Row, Timing, Trial, main, race

COUNT, BATCH, SHARDS = 1000, 50, 4
SMALL_COUNT, SMALL_BATCH = 10_240, 256
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP: dict[str, Any] = {"crop": "random_resized", "flip": True, "mean": MEAN, "std": STD}
IMAGENET = at.Image(224, **CROP)
TRIVIAL = at.Image(224, **CROP, interpolation="bicubic", augment=[at.augment.TrivialAugment()])
JITTER = at.augment.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8)
SIMCLR = at.Image(
    224, **CROP, views=2, augment=[JITTER, at.augment.Grayscale(0.2), at.augment.GaussianBlur(23, p=0.5)]
)
CIFAR = at.Image(32, crop="random", padding=4, flip=True, mean=MEAN, std=STD)
PEER = "PyTorch's DataLoader with Pillow"


def made_jpegs() -> Iterator[bytes]:
    """Like ImageNet's: 500x375, about 100 KB, and three in four without chroma subsampling."""
    from sklearn.datasets import load_sample_images

    photographs, generator = load_sample_images().images, np.random.default_rng(0)
    for number in range(100):
        top, left = generator.integers(52), generator.integers(140)
        window = photographs[number % 2][top : top + 375, left : left + 500]
        grainy = (window + generator.normal(0, 3, (375, 500, 1))).clip(0, 255).astype(np.uint8)
        file = io.BytesIO()
        Image.fromarray(grainy).save(file, "JPEG", quality=94, subsampling=2 if number % 8 < 2 else 0)
        yield file.getvalue()


def find_jpegs() -> tuple[list[bytes], str]:
    if folder := os.environ.get("AIOTENSOR_BENCH_JPEGS"):
        paths = sorted(p for p in Path(folder).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))[:COUNT]
        if not paths:
            sys.exit(f"AIOTENSOR_BENCH_JPEGS: there is no JPEG under {folder}")
        jpegs, origin = [path.read_bytes() for path in paths], "given JPEGs"
    else:
        jpegs, origin = list(made_jpegs()), "JPEGs made from scikit-learn's photographs"
    note = f"{len(jpegs):,} {origin}, of {sum(map(len, jpegs)) / len(jpegs) / 1000:.0f} KB on average"
    return list(itertools.islice(itertools.cycle(jpegs), COUNT)), note


def write_shard(path: Path, samples: Iterable[tuple[int, bytes]]) -> Path:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for number, jpeg in samples:
            for ending, contents in ("cls", b"%d" % number), ("jpg", jpeg):
                header = tarfile.TarInfo(f"{number:08}.{ending}")
                header.size = len(contents)
                archive.addfile(header, io.BytesIO(contents))
    return path


# The peer


def random_resized_crop(image: Image.Image, interpolation: int = Image.BILINEAR) -> Image.Image:
    box = (0, 0, *image.size)
    for _ in range(10):
        area = image.width * image.height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < width <= image.width and 0 < height <= image.height:
            left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
            box = (left, top, left + width, top + height)
            break
    return image.crop(box).resize((224, 224), interpolation)


def flip_and_normalise(image: Image.Image) -> torch.Tensor:
    if random.random() < 0.5:
        image = image.transpose(Image.FLIP_LEFT_RIGHT)
    tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().to(torch.float32).div(255)
    return tensor.sub_(torch.tensor(MEAN).view(3, 1, 1)).div_(torch.tensor(STD).view(3, 1, 1))


def trivial_augment(image: Image.Image) -> Image.Image:
    strength = random.randint(0, 30) / 30
    signed = random.choice([-strength, strength])
    shear, shift = 0.99 * signed, int(32 * signed)
    matrices = (1, shear, 0, 0, 1, 0), (1, 0, 0, shear, 1, 0), (1, 0, shift, 0, 1, 0), (1, 0, 0, 0, 1, shift)
    enhancers = ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness
    operations = [
        *(lambda matrix=matrix: image.transform(image.size, Image.AFFINE, matrix) for matrix in matrices),
        *(lambda enhancer=enhancer: enhancer(image).enhance(1 + 0.99 * signed) for enhancer in enhancers),
        lambda: image.rotate(135 * signed),
        lambda: ImageOps.posterize(image, 8 - round(6 * strength)),
        lambda: ImageOps.solarize(image, 255 * (1 - strength)),
        lambda: ImageOps.autocontrast(image),
        lambda: ImageOps.equalize(image),
        lambda: image,
    ]
    return random.choice(operations)()


def shift_hue(image: Image.Image) -> Image.Image:
    hue, *others = image.convert("HSV").split()
    shifted = np.asarray(hue) + np.uint8(int(random.uniform(-0.2, 0.2) * 255) % 256)
    return Image.merge("HSV", [Image.fromarray(shifted), *others]).convert("RGB")


def simclr_view(image: Image.Image) -> torch.Tensor:
    """With Pillow's blur, which is quicker than torchvision's."""
    image = random_resized_crop(image)
    if random.random() < 0.8:
        for change in random.sample(
            [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color, None], 4
        ):
            image = change(image).enhance(random.uniform(0.2, 1.8)) if change else shift_hue(image)
    if random.random() < 0.2:
        image = image.convert("L").convert("RGB")
    if random.random() < 0.5:
        image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
    return flip_and_normalise(image)


def plain_recipe(image: Image.Image) -> torch.Tensor:
    return flip_and_normalise(random_resized_crop(image))


def trivial_recipe(image: Image.Image) -> torch.Tensor:
    return flip_and_normalise(trivial_augment(random_resized_crop(image, Image.BICUBIC)))


def simclr_recipe(image: Image.Image) -> torch.Tensor:
    return torch.stack([simclr_view(image), simclr_view(image)])


def imagenet_sample(file: Any, label: int, recipe: Callable[..., Any] = plain_recipe) -> dict[str, Any]:
    return {"image": recipe(Image.open(file).convert("RGB")), "label": label}


class PeerFolder(data.Dataset):
    def __init__(self, paths: list[str], recipe: Callable[..., Any] = plain_recipe) -> None:
        self.paths, self.recipe = paths, recipe

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        with open(self.paths[index], "rb") as file:
            return imagenet_sample(file, index, self.recipe)


class PeerShards(data.Dataset):
    """Indexed before the clock, as ours are, so that it too shuffles across shards."""

    def __init__(self, paths: list[Path]) -> None:
        self.members = []
        for path in paths:
            with tarfile.open(path) as archive:
                self.members += [(path, m.offset_data, m.size) for m in archive if m.name.endswith(".jpg")]

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, offset, size = self.members[index]
        with open(path, "rb") as file:
            return imagenet_sample(io.BytesIO(os.pread(file.fileno(), size, offset)), index)


class PeerArrays(data.Dataset):
    def __init__(self, images: np.ndarray) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        left, top = random.randint(-4, 4), random.randint(-4, 4)
        window = Image.fromarray(self.images[index]).crop((left, top, left + 32, top + 32))  # pads with black
        return {"image": flip_and_normalise(window), "label": index}


# The measurements


def epoch_of(loader: Iterable[Any], count: int, side: int) -> Trial:
    def trial() -> float:
        labels, began = [], time.perf_counter()
        for batch in loader:
            labels.append(batch["label"])
            image, ended = batch["image"], time.perf_counter()
        seen = torch.cat(labels).tolist()
        assert seen != sorted(seen) == list(range(count))
        assert image.shape[-3:] == (3, side, side) and 0.3 < image.std() < 3
        return ended - began

    return trial


async def compare(
    work: str, ours: at.DataLoader, peer: data.Dataset, batch: int, side: int, target: float, note: str
) -> Row:
    workers, count = len(os.sched_getaffinity(0)), len(peer)
    theirs = data.DataLoader(peer, batch, shuffle=True, num_workers=workers, persistent_workers=True)
    timings = await race({OURS: epoch_of(ours, count, side), PEER: epoch_of(theirs, count, side)}, rounds=3)
    rates = " against ".join(f"{count / timing.median:,.0f}" for timing in timings.values())
    return Row(work, timings, target, note=f"{rates} images/s; {note}")


async def heartbeat_row(loader: at.DataLoader) -> Row:
    lateness = []
    for _ in range(4):
        async with Heartbeat() as heartbeat:
            async for _batch in loader:
                pass
        lateness.append(heartbeat.p99)
    work = "Lateness of a 1 ms heartbeat at p99, while the JPEG folder loads"
    return Row(work, {OURS: Timing(lateness)}, note="the goal is at most 2 ms")


PEAK_MEMORY = """
import re, sys, aiotensor as at
with at.Runtime("cpu") as rt:
    files = at.Files(at.ImageFolder(sys.argv[1])["image"].paths[:400] * int(sys.argv[2]))
    for batch in at.DataLoader(rt, files, 50, shuffle=True, convert=at.Image(224, crop="random_resized")):
        pass
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def memory_row(folder: Path) -> Row:
    peaks = [
        int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, folder, n])) for n in ("1", "10")
    ]
    note = (
        f"peak resident memory {peaks[0] / 1024:.0f} MiB, and {peaks[1] / 1024:.0f} MiB for ten times as many"
    )
    return Row("An epoch of 400 JPEGs", {}, note=note)


def opening_row(work: str, open_source: Callable[[], Any], note: str) -> Row:
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        source = open_source()
        seconds.append(time.perf_counter() - began)
    return Row(
        work, {OURS: Timing(seconds)}, note=f"an index of {len(pickle.dumps(source)) / 1e6:.0f} MB; {note}"
    )


def opening_rows(root: Path) -> list[Row]:
    (root / "names").mkdir()
    (root / "million").mkdir()
    for number in range(1000):
        (root / f"names/n01440764_{number:05}.JPEG").touch()
        (root / f"million/n{number:08}").symlink_to(root / "names")
    shard = write_shard(root / "small.tar", ((number, bytes(4096)) for number in range(5000)))
    return [
        opening_row(
            "Opening a folder of a million files",
            lambda: at.ImageFolder(root / "million"),
            "1,000 links to one cached folder of 1,000 files",
        ),
        opening_row(
            "Opening tar shards of a million samples",
            lambda: at.TarShards([shard] * 200),
            "one cached shard, given 200 times; two members in each sample",
        ),
    ]


async def measure() -> list[Row]:
    jpegs, note = find_jpegs()
    with tempfile.TemporaryDirectory() as temporary, at.Runtime("cpu") as rt:
        root, numbered, length = Path(temporary), list(enumerate(jpegs)), COUNT // SHARDS
        for number, jpeg in numbered:
            (root / f"train/{number:04}").mkdir(parents=True)
            (root / f"train/{number:04}/image.jpg").write_bytes(jpeg)
        tars = [write_shard(root / f"{n}.tar", numbered[n * length :][:length]) for n in range(SHARDS)]
        folder, shards = at.ImageFolder(root / "train"), at.TarShards(tars)
        small = np.random.default_rng(0).integers(0, 256, (SMALL_COUNT, 32, 32, 3), np.uint8)

        def loader(source: Any, batch: int, conversion: at.Image) -> at.DataLoader:
            options = {"convert": {"image": conversion}, "framework": "torch"}
            return at.DataLoader(rt, source, batch, shuffle=True, **options)

        async def recipe_row(work: str, ours: at.Image, peer: Callable[..., Any], target: float) -> Row:
            half = list(paths)[: COUNT // 2]
            source = {"image": at.Files(half), "label": np.arange(len(half))}
            contenders = loader(source, BATCH, ours), PeerFolder(half, peer)
            return await compare(work, *contenders, BATCH, 224, target, f"half of {note}")

        from_folder = loader(folder, BATCH, IMAGENET)
        from_shards = loader({"image": shards["jpg"], "label": shards["cls"]}, BATCH, IMAGENET)
        from_array = loader({"image": small, "label": np.arange(SMALL_COUNT)}, SMALL_BATCH, CIFAR)
        paths = folder["image"].paths
        imagenet, cifar = "ImageNet-style training from", "CIFAR-style pad, crop, flip and normalise"
        return [
            await compare(f"{imagenet} a folder", from_folder, PeerFolder(paths), BATCH, 224, 2.5, note),
            await compare(f"{imagenet} tar shards", from_shards, PeerShards(tars), BATCH, 224, 2.5, note),
            await recipe_row("Bicubic crops with TrivialAugment", TRIVIAL, trivial_recipe, 2.5),
            await recipe_row("Two SimCLR views, with jitter, gray and blur", SIMCLR, simclr_recipe, 3),
            await compare(
                cifar, from_array, PeerArrays(small), SMALL_BATCH, 32, 30, "from a uint8 HWC array"
            ),
            await heartbeat_row(from_folder),
            memory_row(root / "train"),
            *opening_rows(root),
        ]


if __name__ == "__main__":
    main(measure)
