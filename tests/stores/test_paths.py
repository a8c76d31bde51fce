"""Patterns name the files that a shell would, and shards come in the order of their numbers."""

import os

import numpy as np
import pytest

import aiotensor as at
from aiotensor.stores.paths import as_paths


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
