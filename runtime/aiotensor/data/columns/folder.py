"""ImageFolder: images in a subfolder for each class."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aiotensor.data.columns.files import Files
from aiotensor.stores.paths import as_absolute, pack

_logger = logging.getLogger("aiotensor")

_ENDINGS = tuple(
    f".{ending}"
    for ending in "jpg jpeg png webp bmp tif tiff gif ppm pgm pbm pnm jpe jfif jp2 avif heic heif tga".split()  # noqa: SIM905
)
# How JPEG, PNG, GIF, WebP and TIFF files begin.
_SIGNATURES = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)
_SYSTEM_FOLDERS = {
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
}


def _is_image(entry: os.DirEntry[str]) -> bool:
    """By its ending; or, if it has none, by its first bytes."""
    if "." in entry.name or not entry.is_file():
        return entry.name.lower().endswith(_ENDINGS)
    with open(entry, "rb") as file:
        return _SIGNATURES.match(file.read(12)) is not None


def _list(folder: str) -> tuple[list[str], list[str]]:
    """The paths of the subfolders and of the images in `folder`, each sorted."""
    folders, images = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                continue
            if entry.is_dir():
                folders.append(entry.path)
            elif _is_image(entry):
                images.append(entry.path)
    return sorted(folders), sorted(images)


def _walk(folder: str, ancestors: tuple[os.stat_result, ...]) -> Iterator[tuple[str, list[str]]]:
    """Each folder under `folder`, with its images. Links are followed, unless they lead back up."""
    status = os.stat(folder)
    if not any(os.path.samestat(status, ancestor) for ancestor in ancestors):
        folders, images = _list(folder)
        yield folder, images
        for subfolder in folders:
            yield from _walk(subfolder, (*ancestors, status))


class ImageFolder(Mapping[str, Any]):
    """The images under `root`, which has a subfolder for each class, as the columns "image" and "label".

    "image" is a `Files`, and "label" an int64 array of indices into `classes`. Classes and images are in
    torchvision's order. Hidden files, `__MACOSX` and files that are not images are passed over.

    Args:
        root: The folder. A class's images may lie at any depth in its subfolder.

    Raises:
        FileNotFoundError: There is no such folder, or no subfolder has an image.

    Example:
        folder = at.ImageFolder("train")
        loader = at.DataLoader(rt, folder, 256, shuffle=True, convert={"image": at.Image(224)})
        print(len(folder["label"]), "images of", folder.classes)
    """

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = as_absolute("ImageFolder", root)
        if os.path.isfile(self._root):
            raise NotADirectoryError(
                f"ImageFolder: {self._root} is a file. Unpack it first, or read a tar with at.TarShards"
            )
        folders, loose = _list(self._root)
        above = (os.stat(self._root),)
        packed, counts = [], []
        for folder in folders:
            images = [path for _, paths in sorted(_walk(folder, above)) for path in paths]
            packed.append(pack(images))
            counts.append(len(images))
        if not any(counts):
            remedy = "; for images without classes, use at.Files" if loose else ""
            raise FileNotFoundError(
                f"ImageFolder: no subfolder of {self._root} has an image. Each class needs one, as in "
                f"{os.path.join(self._root, 'cat', '1.jpg')}{remedy}"
            )
        self._classes = [os.path.basename(folder) for folder in folders]
        if empty := [name for name, count in zip(self._classes, counts, strict=True) if not count]:
            _logger.warning(
                "ImageFolder: %d subfolders of %s have no images, but still count as classes: %.200s",
                *(len(empty), self._root, empty),
            )
        self._columns = {
            "image": Files._of_packed(b"".join(packed)),
            "label": np.repeat(np.arange(len(counts), dtype=np.int64), counts),
        }

    @property
    def classes(self) -> list[str]:
        """The names of the subfolders, sorted. A label is an index into this list."""
        return self._classes

    def __getitem__(self, name: str) -> Any:
        if name not in self._columns:
            raise KeyError(f"ImageFolder: its columns are 'image' and 'label', got {name!r}")
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    __eq__ = object.__eq__  # a Mapping's would compare the arrays
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"ImageFolder({self._root!r}, {len(self['label']):,} images in {len(self._classes):,} classes)"
