"""`TarShards`, on archives as people really make them."""

import os
import pickle
import shutil
import subprocess
import tarfile

import numpy as np
import pytest

import aiotensor as at
from tests.images.pictures import RAW, encode, write_files, write_tar


def everything(rt, source, **options):
    (batch,) = at.DataLoader(rt, source, 1000, framework="numpy", **options)
    return {name: list(values) for name, values in batch.items()}


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_each_ending_is_a_column_of_its_own_kind(cpu, tmp_path, format):
    keys = ["0007", "v1.0/" + "long" * 30 + "/émeu"]
    members = {}
    for key, label, text in zip(keys, [b"3", b"\xef\xbb\xbf-12\r\n"], ["007", "\ufeffnaïve\n"], strict=True):
        members |= {f"{key}.cls": label, f"{key}.txt": text.encode(), f"{key}.JPG": key.encode()}
        members |= {f"{key}.meta.json": b'{"a": [1, null]}', f"{key}.seg.png": b""}
    shards = at.TarShards(write_tar(tmp_path / "a.tar", members, format))
    assert everything(cpu, shards) == {
        "__key__": keys,
        "cls": [3, -12],
        "txt": ["007", "naïve\n"],
        "jpg": [key.encode() for key in keys],
        "meta.json": [{"a": [1, None]}] * 2,
        "seg.png": [b"", b""],
    }


def numbered_shards(folder):
    for shard in range(3):
        members = {}
        for n in range(8 * shard, 8 * shard + 8):  # the keys repeat from shard to shard
            members |= {
                f"{n % 8}.jpg": encode(np.full((9, 9, 3), 10 * n, np.uint8)),
                f"{n % 8}.cls": b"%d" % n,
            }
        write_tar(folder / f"train-{shard + 9:03}.tar", members)


async def test_the_shuffle_is_across_all_the_shards(rt, tmp_path):
    numbered_shards(tmp_path)
    shards = pickle.loads(pickle.dumps(at.TarShards(tmp_path / "train-*.tar")))
    source, seen = {"image": shards["jpg"], "label": shards["cls"]}, []
    async for batch in at.DataLoader(
        rt, source, 8, shuffle=True, seed=0, convert={"image": at.Image(4, **RAW)}
    ):
        images, labels = await batch["image"].numpy(), await batch["label"].numpy()
        assert (images == 10 * labels[:, None, None, None]).all()
        assert len(set(labels // 8)) > 1
        seen += labels.tolist()
    assert sorted(seen) == list(range(24))


def test_braces_name_shards_and_each_must_be_there(cpu, tmp_path):
    numbered_shards(tmp_path)
    assert everything(cpu, at.TarShards(f"{tmp_path}/train-{{009..010}}.tar"))["cls"] == list(range(16))
    assert everything(cpu, at.TarShards(f"{tmp_path}/train-{{011,009}}.tar"))["cls"][::8] == [16, 0]
    assert everything(cpu, at.TarShards([tmp_path / "*1.tar", tmp_path / "*9.tar"]))["cls"][::8] == [16, 0]
    with pytest.raises(FileNotFoundError, match="train-012.tar"):
        at.TarShards(f"{tmp_path}/train-{{009..012}}.tar")


@pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar program")
@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_folder_that_tar_packed_reads_as_its_files(cpu, tmp_path, format):
    long = "x" * 120
    clutter = dict.fromkeys(["._a.txt", ".DS_Store", "__MACOSX/a.txt", "LICENSE"], b"clutter")
    write_files(tmp_path / "in", clutter | {"a.txt": b"A", f"{long}.txt": b"X", f"{long}.cls": b"2"})
    os.link(tmp_path / f"in/{long}.cls", tmp_path / "in/a.cls")
    subprocess.run(["tar", f"--format={format}", "-cf", "a.tar", "-C", "in", "."], cwd=tmp_path, check=True)
    got = everything(cpu, at.TarShards(tmp_path / "a.tar"))
    assert sorted(zip(got["__key__"], got["txt"], got["cls"], strict=True)) == [
        ("./a", "A", 2),
        (f"./{long}", "X", 2),
    ]


def test_members_need_not_be_neighbours_and_archives_may_be_joined(cpu, tmp_path):
    first = write_tar(tmp_path / "1.tar", {"a.txt": b"A", "b.txt": b"B", "b.cls": b"2", "a.cls": b"1"})
    second = write_tar(tmp_path / "2.tar", {"a.cls": b"3", "a.txt": b"C"})
    (tmp_path / "both").write_bytes(first.read_bytes() + second.read_bytes())
    expected = {"__key__": ["a", "b", "a"], "txt": ["A", "B", "C"], "cls": [1, 2, 3]}
    assert everything(cpu, at.TarShards(tmp_path / "both")) == expected


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_may_lie_beyond_one_of_9_gib(cpu, tmp_path, format):
    huge = tarfile.TarInfo("a.bin")
    huge.size = 9 << 30
    with (tmp_path / "a.tar").open("wb") as file:
        file.write(huge.tobuf(format))
        file.seek(huge.size, os.SEEK_CUR)  # a hole, which takes no room
        file.write(write_tar(tmp_path / "tail.tar", {"a.txt": b"after"}).read_bytes())
    assert everything(cpu, {"text": at.TarShards(tmp_path / "a.tar")["txt"]}) == {"text": ["after"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b.txt": None}, r"the sample 'b' in .*a.tar has no 'txt' member; 1 of 3.*on_error="),
        ({"b.cls": None}, r"the sample 'b' in .*a.tar has no 'cls' member"),
        ({"b.cls": b"cat"}, r"b.cls in .*a.tar does not hold one integer"),
        ({"b.cls": b"9" * 30}, r"b.cls in .*a.tar does not hold one integer"),
        ({"b.txt": b"\xff"}, r"b.txt in .*a.tar is not UTF-8"),
        ({"b.json": b"{"}, r"b.json in .*a.tar is not valid JSON"),
        ({"b.json": b"[" * 100_000}, r"b.json in .*a.tar is not valid JSON"),
    ],
)
def test_a_bad_or_missing_member_is_its_samples_error(cpu, tmp_path, change, message):
    members = {
        f"{k}.{ending}": b"%d" % n for n, k in enumerate("abc") for ending in ("cls", "txt", "json", "bin")
    }
    members = {name: data for name, data in (members | change).items() if data is not None}
    shards, errors = at.TarShards(write_tar(tmp_path / "a.tar", members)), []
    with pytest.raises(at.FormatError, match=message):
        everything(cpu, shards)
    got = everything(cpu, shards, on_error=errors.append)
    assert (got["cls"], got["txt"], got["json"], len(errors)) == ([0, 2], ["0", "2"], [0, 2], 1)
    assert everything(cpu, {"bin": shards["bin"]}) == {"bin": [b"0", b"1", b"2"]}


def test_a_column_may_take_one_of_several_endings(cpu, tmp_path):
    members = {"a.png": b"a", "b.png": b"second choice", "b.jpg": b"b", "c.jpg": b"c"}
    shards = at.TarShards(write_tar(tmp_path / "a.tar", members))
    assert everything(cpu, {"image": shards["jpg;jpeg;png"]}) == {"image": [b"a", b"b", b"c"]}
    with pytest.raises(KeyError, match=r"no member ends in 'jpeg'.*'png', 'jpg'"):
        shards["jpeg"]


@pytest.mark.parametrize(("compression", "program"), [("gz", "gzip"), ("bz2", "bzip2"), ("xz", "xz")])
def test_a_compressed_tar_is_refused_whatever_its_name(tmp_path, compression, program):
    path = write_tar(tmp_path / "a.tar", {"a.bin": os.urandom(2000)}, mode=f"w:{compression}")
    with pytest.raises(at.FormatError, match=f"a.tar .*is compressed.*{program} -d"):
        at.TarShards(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:600], "is truncated"),
        (lambda data: data[:1100], "is truncated"),
        (lambda data: data[:2000], "is truncated"),
        (lambda data: data[:1024], "is truncated.* no end-of-archive marker"),
        (lambda data: data[:1024] + bytes(30 * 1024 - 1024), "is incomplete.* zeros from byte 1024"),
        (lambda data: data[:1024] + bytes(20 * 1024) + data[1024:], "is incomplete"),
        (lambda data: data[:1024] + bytes(1024) + b"b" * 18 * 1024, "no valid header at byte 2048"),
        (lambda data: data[:1024] + bytes(512) + data[1024:], "no valid header at byte 1536"),
        (lambda data: data[:1025] + b"?" + data[1026:], "no valid header at byte 1024"),
        (lambda data: data[:1024] + bytes(512) + data[1536:], "no valid header at byte 1536"),
        (lambda data: b"<html>Access denied</html>", "not a tar file"),
        (lambda data: b"PK\3\4" + data, "is a zip archive"),
        (lambda data: bytes(10240), "has no samples"),
    ],
)
def test_a_damaged_tar_is_refused(tmp_path, damage, message):
    path = write_tar(tmp_path / "a.tar", {"a.txt": b"a", "b.txt": b"b" * 1000})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(at.FormatError, match=f"a.tar .*{message}"):
        at.TarShards(path)


def test_what_follows_the_end_marker_in_the_last_record_is_ignored(cpu, tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.txt": b"a"})
    member = path.read_bytes()[:1024]
    for padding in (b"", b"x" * 8192, bytes(8192), bytes(65536 - 2048)):
        path.write_bytes(member + bytes(1024) + padding)
        assert everything(cpu, at.TarShards(path))["txt"] == ["a"]


def test_a_later_member_replaces_one_of_its_name_unless_the_whole_sample_comes_again(cpu, tmp_path):
    path = write_tar(tmp_path / "a.tar", {"0.txt": b"a", "0.cls": b"1", "1.txt": b"b", "1.cls": b"2"})
    for name, label in ("0.cls", 8), ("./0.cls", 9):
        write_tar(path, {name: b"%d" % label}, mode="a")
        expected = {"__key__": ["0", "1"], "txt": ["a", "b"], "cls": [label, 2]}
        assert everything(cpu, at.TarShards(path)) == expected
    write_tar(path, {"0.txt": b"c"}, mode="a")
    with pytest.raises(at.FormatError, match="a.tar has '0.txt' twice.*key of its own"):
        at.TarShards(path)


@pytest.mark.parametrize("root", ["", "./", "../", "home/.cache/"])
def test_hidden_folders_inside_the_data_set_are_passed_over(cpu, tmp_path, root):
    names = [".git/a.txt", "cat/.ipynb_checkpoints/b.txt", "cat/c.txt"]
    path = write_tar(tmp_path / "a.tar", {root + name: b"" for name in names})
    assert everything(cpu, at.TarShards(path))["__key__"] == [f"{root}cat/c"]


def test_a_dot_in_a_name_is_given_as_the_cause_of_a_missing_member(cpu, tmp_path):
    shards = at.TarShards(write_tar(tmp_path / "a.tar", {"a.txt": b"", "b 1.5.txt": b"", "b 1.5.cls": b"1"}))
    with pytest.raises(at.FormatError, match="first dot.* b 1.5.txt in .*rename") as caught:
        everything(cpu, {"text": shards["txt"]})
    assert "on_error" not in str(caught.value)
    with pytest.raises(KeyError, match="first dot"):
        shards["cls"]


def test_names_that_are_full_of_dots_are_refused(tmp_path):
    path = write_tar(tmp_path / "a.tar", {f"shot.{n}.jpg": b"" for n in range(1100)})
    with pytest.raises(at.FormatError, match="more than 1,000 different endings.*first dot"):
        at.TarShards(path)


def test_a_touched_shard_still_loads_and_a_rewritten_one_does_not(cpu, tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.jpg": encode(np.zeros((4, 4), np.uint8))})
    shards = at.TarShards(path)
    os.utime(path, (1, 1))
    assert everything(cpu, shards)["__key__"] == ["a"]
    write_tar(path, {"b.jpg": encode(np.ones((4, 4), np.uint8))})
    for convert in (None, {"jpg": at.Image(4)}):
        with pytest.raises(at.FormatError, match="has changed since it was indexed"):
            everything(cpu, shards, convert=convert)
