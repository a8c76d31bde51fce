"""ImageFolder: images in a subfolder for each class."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np

from aiotensor.data.columns.files import Files
from aiotensor.dtypes import Array
from aiotensor.stores.cache import DEFAULT_LIMIT, Cache
from aiotensor.stores.paths import PathLike, StorageOptions, as_absolute, as_location, pack
from aiotensor.stores.remote import Url
from aiotensor.stores.requests import ObjectVersion
from aiotensor.stores.rows import at_once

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


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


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
            if _is_hidden(entry.name):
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


def _images_on_disk(root: str) -> Iterator[tuple[str, list[str]]]:
    """Each subfolder's name with the paths of its images. Those in `root` itself come first, under ""."""
    if os.path.isfile(root):
        raise NotADirectoryError(
            f"ImageFolder: {root} is a file. Unpack it first, or read a tar with at.TarShards"
        )
    folders, loose = _list(root)
    yield "", loose
    for folder in folders:
        walked = sorted(_walk(folder, (os.stat(root),)))
        yield os.path.basename(folder), [path for _, paths in walked for path in paths]


def _images_in_store(root: Url, listed: dict[str, ObjectVersion]) -> Iterator[tuple[str, list[str]]]:
    """As `_images_on_disk`, with URLs. `listed` gets their versions."""
    keys = {
        key: v for key, v in root.listing(is_deep=True).items() if not any(map(_is_hidden, key.split("/")))
    }
    bare = [key for key, version in keys.items() if "." not in key.rpartition("/")[2] and version.size]
    starts = dict(zip(bare, at_once(lambda key: root.inside(key).get((0, 12))[1], bare), strict=True))
    images: dict[str, list[str]] = {"": []}
    prefix = root.name.rstrip("/") + "/"
    for key in sorted(keys, key=lambda key: key.rpartition("/")[::2]):
        urls = images.setdefault(key.partition("/")[0] if "/" in key else "", [])
        if key.lower().endswith(_ENDINGS) or _SIGNATURES.match(starts.get(key) or b""):
            urls.append(prefix + key)
            listed[urls[-1]] = keys[key]
    return iter(sorted(images.items()))


def _as_classes(given: Iterable[str]) -> list[str]:
    # A set has no order, and a dict's values would be labels that its order might not give.
    is_ordered = isinstance(given, Iterable) and not isinstance(given, str | Set | Mapping)
    classes = list(given) if is_ordered else []
    if not is_ordered or not all(isinstance(name, str) for name in classes):
        raise TypeError(f"ImageFolder: classes must be a list of subfolders' names, got {given!r:.100}")
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise ValueError(f"ImageFolder: classes has {repeated[0]!r} more than once")
    return classes


def _label(root: str, counts: dict[str, int], classes: list[str] | None) -> tuple[list[str], Array]:
    """The classes, and each image's label, given the count of images in each subfolder."""
    if classes is None:
        classes = list(counts)
        if empty := [name for name in classes if not counts[name]]:
            raise FileNotFoundError(
                f"ImageFolder: the subfolders {empty!r:.200} of {root} have no images, and would shift the "
                "labels of the classes after them. Remove them, or list the classes in classes="
            )
    labels = {name: label for label, name in enumerate(classes)}
    found = [name for name in counts if counts[name]]
    if unknown := [name for name in found if name not in labels]:
        raise ValueError(
            f"ImageFolder: the subfolders {unknown!r:.200} of {root} have images, but are not among "
            f"classes={classes!r:.200}. Add them to it, or move them away"
        )
    return classes, np.repeat(
        np.array([labels[name] for name in found], np.int64), [counts[name] for name in found]
    )


class ImageFolder(Mapping[str, Any]):
    """The images under `root`, which has a subfolder for each class, as the columns "image" and "label".

    "image" is a `Files`, and "label" an int64 array of indices into `classes`. Classes and images are in
    torchvision's order. Hidden files, `__MACOSX` and files that are not images are passed over.

    Args:
        root: The folder, or its URL in a store. A class's images may lie at any depth in its subfolder.
        classes: The names of the classes, in the order of their labels; by default the subfolders, sorted.
            Give a validation folder the training folder's, and it may lack some of them.
        storage_options, cache_dir, cache_limit: For URLs: the keyword arguments of `obstore.store.from_url`,
            the folder of the cache, and the most bytes of fetched rows that it keeps.

    Raises:
        FileNotFoundError: There is no such folder, or no image in it; or, without `classes`, a subfolder
            has no image.
        ValueError: A subfolder with images is not among `classes`.

    Example:
        folder = at.ImageFolder("train")
        loader = at.DataLoader(rt, folder, 256, shuffle=True, convert={"image": at.Image(224)})
        print(len(folder["label"]), "images of", folder.classes)
    """

    def __init__(
        self,
        root: PathLike,
        classes: Iterable[str] | None = None,
        *,
        storage_options: StorageOptions = None,
        cache_dir: PathLike | None = None,
        cache_limit: int | str = DEFAULT_LIMIT,
    ) -> None:
        classes = None if classes is None else _as_classes(classes)
        cache, listed = Cache("ImageFolder", cache_dir, cache_limit), dict[str, ObjectVersion]()
        if isinstance(url := as_location("ImageFolder", root, storage_options), Url):
            self._root, folders = url.name, _images_in_store(url, listed)
        else:
            self._root = as_absolute("ImageFolder", root)
            folders = _images_on_disk(self._root)
        (_, loose), packed, counts = next(folders), [], {}
        for name, images in folders:
            packed.append(pack(images))
            counts[name] = len(images)
        if not any(counts.values()):
            remedy = "; for images without classes, use at.Files" if loose else ""
            raise FileNotFoundError(
                f"ImageFolder: no subfolder of {self._root} has an image. Each class needs one, as in "
                f"{os.path.join(self._root, 'cat', '1.jpg')}{remedy}"
            )
        self._classes, labels = _label(self._root, counts, classes)
        files = Files._of_packed(b"".join(packed))
        if isinstance(url, Url):
            files._fetch_from(url.session, files.paths, listed, cache)
        self._columns = {"image": files, "label": labels}

    @property
    def classes(self) -> list[str]:
        """The names of the classes. A label is an index into this list."""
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
