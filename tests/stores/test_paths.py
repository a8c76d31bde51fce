"""Patterns name the files that a shell would, and shards come in the order of their numbers."""

import os

import numpy as np
import pytest

import aiotensor as at
from aiotensor.stores.paths import as_paths
from aiotensor.stores.remote import StoreSession


def touch(folder, names):
    for name in names:
        (folder / name).touch()


def test_numbers_in_the_names_of_shards_sort_as_numbers(tmp_path, make_runtime):
    paths = [tmp_path / f"part.{number}.bin" for number in range(12)]
    for number, path in enumerate(paths):
        np.uint16([number]).tofile(path)
    for given in (tmp_path / "*.bin", set(paths)):
        [batch] = at.DataLoader(make_runtime("cpu"), at.Tokens(given, 1), 12, framework="numpy")
        assert batch.ravel().tolist() == list(range(12))


def test_files_are_sorted_as_python_sorts_them(tmp_path):
    touch(tmp_path, ["2.jpg", "10.jpg"])
    assert at.Files(tmp_path / "*.jpg").paths == sorted(map(str, tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("{08..10}", ["08", "09", "10"]),
        ("{9..11}", ["9", "10", "11"]),
        ("{10..9}", ["10", "9"]),
        ("{b,a}-{0..1}", ["b-0", "b-1", "a-0", "a-1"]),
        ("a{,b}{c}", ["a{c}", "ab{c}"]),
    ],
)
def test_braces_expand_as_in_a_shell(tmp_path, pattern, names):
    touch(tmp_path, names)
    assert list(map(os.path.basename, as_paths("Tokens", tmp_path / pattern))) == names


def test_a_mistyped_range_is_refused_before_it_is_expanded(tmp_path):
    for pattern in ("{000..9999999999}.tar", "{0..9999}{0..9999}.tar"):
        with pytest.raises(ValueError, match="is a range mistyped"):
            at.TarShards(tmp_path / pattern)
    touch(tmp_path, ["0.tar"])
    with pytest.raises(FileNotFoundError, match="/1.tar"):
        at.TarShards(tmp_path / "{0..9999999}.tar")


async def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    await at.save("~/a.npy", np.arange(3))
    assert np.load(tmp_path / "a.npy").tolist() == [0, 1, 2]


# URLs

KEYS = [
    "a/1.tar",
    "a/10.tar",
    "a/2.tar",
    "a/.3.tar",
    "a/b/4.tar",
    "a/.c/5.tar",
    "a/x[1].tar",
    "ab/6.txt",
    "7.tar",
]


@pytest.mark.parametrize(
    "pattern", ["a/*.tar", "**/*.tar", "a/**", "a*/?.t*", "a/[12].tar", "a/.*", "{ab,a}/*", "a/x[1].tar", "*"]
)
def test_a_pattern_finds_in_a_store_what_it_finds_on_disk(web, s3_like, tmp_path, pattern):
    for key in KEYS:
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(key.encode())
        web.files[f"/models/{key}"] = key.encode()
    web.files["/models/a/"] = b""  # as a console marks a folder
    versions = {}
    urls = as_paths("Tokens", f"s3://models/{pattern}", session=StoreSession("", s3_like), versions=versions)
    assert urls == [
        path.replace(str(tmp_path), "s3://models") for path in as_paths("Tokens", tmp_path / pattern)
    ]
    assert [versions[url].size for url in urls] == [len(url) - len("s3://models/") for url in urls]


@pytest.mark.parametrize("ending", ["", "/", "/data/", "/*.tar?signature=dummy", "/data/*/a.tar"])
def test_a_web_server_cannot_list(web, ending):
    with pytest.raises(ValueError, match="cannot list.*Name the files") as caught:
        as_paths("Tokens", web.url + ending, session=StoreSession("Tokens", None))
    assert "dummy" not in str(caught.value) and not web.requests


def test_braces_name_files_on_a_web_server(web):
    session = StoreSession("Tokens", None)
    urls = as_paths("Tokens", web.url + "/{08..10}.bin?key=*", session=session)
    assert urls == [f"{web.url}/{number:02}.bin?key=*" for number in (8, 9, 10)]
    with pytest.raises(FileNotFoundError, match="99999.bin"):
        as_paths("Tokens", web.url + "/{0..9999999}.bin", session=session)
    with pytest.raises(ValueError, match="a path among URLs"):
        as_paths("Tokens", [*urls, "a.bin"], session=session)
