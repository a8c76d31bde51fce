"""`Files` and `ImageFolder`."""

import os
import pickle
import resource

import numpy as np
import pytest

import aiotensor as at
from aiotensor.batches import fetched
from tests.images.pictures import RAW, encode, noise, write_files

JPEG = encode(noise(8, 8))


def names(folder, root):
    return [os.path.relpath(path, root) for path in folder["image"].paths]


def test_classes_and_images_are_in_torchvisions_order(tmp_path):
    # By folder and then by name, each compared as text: so "b/x-y" comes before "b/x/y".
    expected = [
        "10/a.jpg",
        "9/10.JPEG",
        "9/9.png",
        "B/é.jpg",
        "b/z.jpg",
        "b/x/1.jpg",
        "b/x-y/1.jpg",
        "b/x/y/0.jpg",
    ]
    write_files(tmp_path, dict.fromkeys(reversed(expected), JPEG))
    folder = at.ImageFolder(tmp_path)
    assert folder.classes == ["10", "9", "B", "b"]
    assert names(folder, tmp_path) == expected
    assert folder["label"].tolist() == [0, 1, 1, 2, 3, 3, 3, 3]


def test_what_is_not_an_image_is_passed_over(tmp_path):
    clutter = [
        *(".DS_Store", "cover.jpg", "__MACOSX/cat/._1.jpg", ".ipynb_checkpoints/1.jpg", "cat/._1.jpg"),
        *("cat/.thumbnails/1.jpg", "cat/__MACOSX/1.jpg", "cat/Thumbs.db", "cat/1.txt", "cat/LICENSE"),
    ]
    write_files(tmp_path, dict.fromkeys(clutter, b"clutter") | {"cat/1.jpg": JPEG, "cat/no ending": JPEG})
    folder = at.ImageFolder(tmp_path)
    assert (folder.classes, names(folder, tmp_path)) == (["cat"], ["cat/1.jpg", "cat/no ending"])


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_files(tmp_path, {"store/1.jpg": JPEG, "root/dog/2.jpg": JPEG})
    (tmp_path / "root/cat").symlink_to(tmp_path / "store")
    (tmp_path / "root/dog/up").symlink_to(tmp_path / "root")
    (tmp_path / "root/dog/here").symlink_to(".")
    assert names(at.ImageFolder(tmp_path / "root"), tmp_path / "root") == ["cat/1.jpg", "dog/2.jpg"]


def test_a_root_that_is_not_a_folder_of_classes_is_refused(tmp_path):
    write_files(tmp_path, {"1.jpg": JPEG})
    with pytest.raises(FileNotFoundError, match="no subfolder.*at.Files"):
        at.ImageFolder(tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        at.ImageFolder(tmp_path / "1.jpg")
    with pytest.raises(FileNotFoundError, match="missing"):
        at.ImageFolder(tmp_path / "missing")


async def test_a_folder_loads_after_pickling_and_from_another_directory(rt, tmp_path, monkeypatch):
    odd_name = os.fsdecode(b"caf\xe9 [1].jpg")
    flat = {f"train/{n}/{odd_name}": encode(np.full((9, 9, 3), 50 * n, np.uint8)) for n in range(5)}
    write_files(tmp_path, flat)
    monkeypatch.chdir(tmp_path)
    folder = pickle.loads(pickle.dumps(at.ImageFolder("train")))
    monkeypatch.chdir("train")
    seen = []
    async for batch in at.DataLoader(rt, folder, 2, shuffle=True, convert={"image": at.Image(4, **RAW)}):
        images, labels = await batch["image"].numpy(), await batch["label"].numpy()
        assert (images == 50 * labels[:, None, None, None]).all()
        seen += labels.tolist()
    assert sorted(seen) == [0, 1, 2, 3, 4]


def test_without_a_conversion_files_are_their_bytes(cpu, tmp_path):
    paths = write_files(tmp_path, {"b": b"second\0", "a": b"", "c": JPEG})
    assert list(at.DataLoader(cpu, at.Files(paths), 2)) == [[b"second\0", b""], [JPEG]]


def test_two_patterns_that_text_puts_out_of_step_are_refused(cpu, tmp_path):
    write_files(
        tmp_path, {f"{n}{end}": b"%d" % n for n in (1, 2, 10) for end in (".jpg", ".txt", "_mask.png")}
    )
    images, texts, masks = (at.Files(tmp_path / pattern) for pattern in ("*.jpg", "*.txt", "*.png"))
    with pytest.raises(ValueError, match=r"'mask' pairs .*/10_mask.png with .*/1.jpg, .*/1_mask.png.*lists"):
        at.DataLoader(cpu, {"image": images, "mask": masks}, 3)
    listed = at.Files([path.replace(".jpg", "_mask.png") for path in images.paths])
    [batch] = at.DataLoader(cpu, {"image": images, "text": texts, "mask": listed}, 3)
    assert batch["image"] == batch["text"] == batch["mask"] == [b"1", b"10", b"2"]


def test_a_pattern_gives_its_matches_sorted(tmp_path):
    paths = write_files(
        tmp_path, dict.fromkeys(["a/2.jpg", "b.jpg", "c/d.jpg/1.jpg", "c/x[1].png", ".e.jpg"], b"")
    )
    assert at.Files(tmp_path / "**/*.jpg").paths == list(map(str, paths[:3]))
    assert at.Files(tmp_path / "c/x[1].png").paths == [str(paths[3])]


@pytest.mark.parametrize(
    ("paths", "error", "message"),
    [
        ([], ValueError, "did a glob match nothing"),
        ("no-such-*.jpg", FileNotFoundError, "no file matches"),
        (".", IsADirectoryError, "give a glob"),
        (["a.jpg", float("nan")], TypeError, "got nan"),
        ([JPEG], TypeError, "must be a str"),
        (["a\0b"], ValueError, "null character"),
        (["ftp://127.0.0.1/a.jpg"], ValueError, "scheme must be one of"),
        (7, TypeError, "a pattern or a list"),
    ],
)
def test_paths_that_cannot_be_meant_are_refused(paths, error, message):
    with pytest.raises(error, match=message):
        at.Files(paths)


def test_no_file_stays_open(cpu, tmp_path):
    files = at.Files(write_files(tmp_path, {f"{i}.jpg": JPEG for i in range(300)}))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 100, limits[1]))
    try:
        assert sum(map(len, at.DataLoader(cpu, files, 150, convert=at.Image(4)))) == 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_reads_that_wait_for_a_disk_are_shared_among_threads(cpu, tmp_path, monkeypatch):
    contents = {f"{i}": os.urandom(20_000) for i in range(64)}
    paths = write_files(tmp_path, contents)
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    shared, share = [], fetched.map_on_threads
    monkeypatch.setattr(fetched, "map_on_threads", lambda *arguments: shared.append(share(*arguments)))
    blocks_read = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    assert list(at.DataLoader(cpu, at.Files(paths), 64)) == [list(contents.values())]
    if resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks_read < 64 * 20_000 // 512:
        pytest.skip("this file system keeps its files in memory")
    assert shared


def test_labels_never_shift_between_folders(tmp_path):
    write_files(tmp_path, {"fig/1.jpg": JPEG, "notes/a.txt": b"", "plum/1.jpg": JPEG, "plum/2.jpg": JPEG})
    with pytest.raises(FileNotFoundError, match=r"\['notes'\] .* no images.*classes="):
        at.ImageFolder(tmp_path)
    folder = at.ImageFolder(tmp_path, ("plum", "pear", "fig"))
    assert (folder.classes, folder["label"].tolist()) == (["plum", "pear", "fig"], [2, 0, 0])
    for classes, kind, message in [
        (["fig"], ValueError, r"\['plum'\] .* not among classes"),
        (["fig", "plum", "fig"], ValueError, "'fig' more than once"),
        ({"fig": 1, "plum": 0}, TypeError, "must be a list"),
        ("fig", TypeError, "must be a list"),
    ]:
        with pytest.raises(kind, match=message):
            at.ImageFolder(tmp_path, classes)
