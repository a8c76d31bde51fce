"""A damaged or mistaken file is a FormatError with its name and the cause, before any memory is taken."""

import asyncio
import gzip
import io
import json
import os
import pickle
import random
import struct
import warnings
import zipfile

import numpy as np
import pytest

import aiotensor as at
from aiotensor.files.formats.npy import read_header

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 548105171\n"
VALUES = np.arange(24, dtype="<f4").reshape(4, 6)


def written(write, *arguments, **options):
    file = io.BytesIO()
    write(file, *arguments, **options)
    return file.getvalue()


def npy(text=None, data=b"", **fields):
    text = (text or repr({"descr": "<f4", "fortran_order": False, "shape": (0,)} | fields)).encode()
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(text)) + text + data


def safetensors(table, nbytes=0):
    text = table if isinstance(table, bytes) else json.dumps(table).encode()
    return struct.pack("<Q", len(text)) + text + bytes(nbytes)


def field(begin=0, end=4, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def archive(*members, compression=zipfile.ZIP_STORED, **claims):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as zipped, warnings.catch_warnings(action="ignore"):
        for name, data in members:
            zipped.writestr(zipfile.ZipInfo(name), data, compression)
        for name, value in claims.items():
            setattr(zipped.filelist[0], name, value)
    return file.getvalue()


def index(**weight_map):
    return json.dumps({"weight_map": weight_map}).encode()


NPY = written(np.save, VALUES)
HUGE = npy(shape=(1 << 30,))
DEFLATED = zipfile.ZIP_DEFLATED

CASES = [
    *(
        (f"a{suffix}", data, cause)
        for suffix in (".npy", ".npz", ".safetensors", ".index.json", ".bin")
        for data, cause in [
            (b"", "it is empty"),
            (LFS_POINTER, "Git LFS pointer"),
            (archive(("model/data.pkl", b"")), "torch.save"),
            (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "torch.save"),
            (pickle.dumps({"a": VALUES}), "it is a pickle"),
            (b"<!DOCTYPE html><title>404</title>", "web page"),
            (gzip.compress(NPY), "gzip"),
        ]
    ),
    ("a.npy", archive(("a.npy", NPY)), "name that ends in .npz"),
    ("a.npy", safetensors({"a": field()}, 4), "name that ends in .safetensors"),
    ("a.safetensors", NPY, "name that ends in .npy"),
    ("a.csv", b"1,2\n", "ends in none of these"),
    ("a.npy", NPY[:7], "truncated"),
    ("a.npy", NPY[:50], "truncated"),
    ("a.npy", NPY[:-1], "truncated.*96 bytes.*only 95"),
    ("a.npy", HUGE, "truncated"),
    ("a.npy", NPY + NPY, "several arrays"),
    ("a.npy", b"\x93NUMPY\x04\x00" + NPY[8:], "version 4.0"),
    ("a.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "over the limit of 10000"),
    ("a.npy", npy("{'descr': "), "header is damaged"),
    ("a.npy", npy("[" * 5000), "header is damaged"),
    ("a.npy", npy(shape=(-1, 0)), "negative"),
    ("a.npy", npy(shape=(True,), data=bytes(4)), "whole numbers"),
    ("a.npy", npy(shape=(0, 1 << 40, 1 << 40)), "too large"),
    ("a.npy", npy(shape=(0,) * 65), "65 dimensions"),
    ("a.npy", npy(descr="(2,)f4"), "shape of its own"),
    ("a.npy", written(np.save, np.array([{}])), "pickled"),
    ("a.npy", npy(descr=[("a", "O")]), "pickled"),
    ("a.npy", npy(descr="<U3"), "dtype <U3 is not supported"),
    ("a.npy", npy(descr="<M8[s]"), "not supported"),
    ("a.npy", npy(descr="<V2"), "bfloat16"),
    ("a.npz", archive(("a.npy", NPY))[:-30], "damaged or truncated"),
    ("a.npz", archive(("a.npy", NPY[:-1])), "member 'a.npy' is truncated"),
    ("a.npz", archive(("notes.txt", b"hello")), "member 'notes.txt' is not a .npy file"),
    ("a.npz", written(np.savez_compressed, a=np.array([None])), "member 'a.npy' holds pickled"),
    ("a.npz", archive(("a.npy", NPY), ("a.npy", NPY)), "twice"),
    ("a.npz", archive(("a.npy", NPY), flag_bits=1), "encrypted"),
    ("a.npz", archive(("a.npy", NPY), compress_type=zipfile.ZIP_BZIP2), "compression method 12"),
    (
        "a.npz",
        archive(("a.npy", HUGE), compression=DEFLATED, file_size=len(HUGE) + (4 << 30)),
        "cannot unpack",
    ),
    ("a.safetensors", b"\x02\0\0", "truncated"),
    ("a.safetensors", struct.pack("<Q", 100_000_001) + b"{}", "over the limit of 100000000"),
    ("a.safetensors", struct.pack("<Q", 1 << 63) + b"{}", "over the limit of 100000000"),
    ("a.safetensors", struct.pack("<Q", 99) + b"{}", "truncated"),
    ("a.safetensors", safetensors(b"[]"), "no JSON object"),
    ("a.safetensors", safetensors(b'{"a'), "header is damaged"),
    ("a.safetensors", safetensors(b'{"\xff":1}'), "utf-8"),
    ("a.safetensors", safetensors(b'{"a":' + b"[" * 200_000), "nested too deeply"),
    ("a.safetensors", safetensors(b'{"a":1,"a":2}'), "'a' twice"),
    ("a.safetensors", safetensors({"__metadata__": {"a": 1}}), "strings to strings"),
    ("a.safetensors", safetensors({"a": []}), "needs a dtype"),
    ("a.safetensors", safetensors({"a": field(4, 0)}, 4), "rising"),
    ("a.safetensors", safetensors({"a": field(0, 4.0)}, 4), "rising"),
    ("a.safetensors", safetensors({"a": field(shape=[-1, -1])}, 4), "negative"),
    ("a.safetensors", safetensors({"a": field(shape=[2])}, 4), "takes 8 bytes.*span 4"),
    ("a.safetensors", safetensors({"a": field(), "b": field()}, 4), "'b' overlaps"),
    ("a.safetensors", safetensors({"a": field(4, 8)}, 8), "gap"),
    ("a.safetensors", safetensors({"a": field()}, 5), "inconsistent"),
    ("a.safetensors", safetensors({"a": field(0, 1 << 42, [1 << 40])}, 4), "truncated"),
    ("a.safetensors", safetensors({"a": field(shape=[8], dtype="F4")}, 4), "F4, which is not supported"),
    ("a.index.json", b'{"weight_map": {', "not a checkpoint index"),
    ("a.index.json", b'{"model_type": "gpt2"}', "needs a weight_map"),
    ("a.index.json", index(a=1), "needs a weight_map"),
    ("a.index.json", index(b="good.safetensors"), "puts 'b' in .*good.safetensors"),
    *(("a.index.json", index(a=name), "leaves") for name in ("../x", "/x", "d/../../x", "..\\x", "C:x")),
    *(("a.index.json", index(a=name), "not a file name") for name in ("", ".", "a\0", "\ud800")),
]


@pytest.fixture
def device():
    return "cpu"  # headers are refused before a device is involved


@pytest.mark.parametrize(
    ("name", "data", "cause"), CASES, ids=[f"{name}-{cause}" for name, _, cause in CASES]
)
def test_the_error_names_the_file_and_the_cause(rt, tmp_path, name, data, cause):
    (tmp_path / "good.safetensors").write_bytes(safetensors({"a": field()}, 4))
    (tmp_path / name).write_bytes(data)
    with pytest.raises(at.FormatError) as caught:
        asyncio.run(at.load(rt, tmp_path / name))
    assert str(caught.value).startswith(str(tmp_path / name))
    caught.match(f"{name}.*{cause}")
    assert rt.stats().host.peak == 0


@pytest.mark.parametrize("zipped", [True, False])
def test_what_torch_itself_saves_is_recognised(rt, tmp_path, zipped):
    torch = pytest.importorskip("torch")
    torch.save({"a": torch.zeros(3)}, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(at.FormatError, match="model.pt.*torch.save"):
        asyncio.run(at.load(rt, tmp_path / "model.pt"))


async def test_what_is_no_checkpoint_or_no_file(rt, tmp_path):
    os.mkfifo(tmp_path / "pipe.npy")
    with pytest.raises(at.FormatError, match="pipe.npy is not a regular file"):
        await at.load(rt, tmp_path / "pipe.npy")
    with pytest.raises(at.FormatError, match="no .index.json or .safetensors"):
        await at.load(rt, tmp_path)
    for name in "ab":
        (tmp_path / f"{name}.safetensors").touch()
    with pytest.raises(at.FormatError, match="a.safetensors, b.safetensors"):
        await at.load(rt, tmp_path)
    (tmp_path / "m.safetensors.index.json").write_bytes(index(w="gone.safetensors"))
    with pytest.raises(FileNotFoundError, match="(?s)gone.safetensors.*index.json names it"):
        await at.load(rt, tmp_path)


async def test_deflated_data_is_checked_against_its_checksum(rt, tmp_path):
    data = written(np.save, np.arange(100_000))
    (tmp_path / "a.npz").write_bytes(archive(("a.npy", data), compression=DEFLATED, CRC=1))
    with pytest.raises(at.FormatError, match="a.npz, member 'a.npy' is damaged.*CRC"):
        await at.load(rt, tmp_path / "a.npz")


def test_the_npy_header_reader_leaves_dtypes_to_its_caller():
    with warnings.catch_warnings(action="ignore"):
        data = written(np.save, np.zeros(2, [("名前", "U3")]))
    header = read_header(io.BytesIO(data), "a.npy", len(data))
    assert (header.shape, header.dtype.names, header.data_offset) == ((2,), ("名前",), len(data) - 24)


def damage(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at_byte = rng.randrange(len(data) + 1)
        new = rng.choice([rng.randbytes(1), b"\0", b"\xff", bytes([rng.choice(b"0189-[]{}(),:\"'. ")])])
        count = rng.choice([1, 1, 1, 4, 8])
        removed, added = rng.choice([(count, count)] * 6 + [(count, 0), (0, count), (len(data), 0)])
        data[at_byte : at_byte + removed] = new * added
    return data


SOUND = {
    "a.npy": written(np.save, VALUES[:2, :2].T.copy("F")),
    "stored.npz": archive(("a.npy", NPY), ("b.npy", npy())),
    "deflated.npz": archive(("a.npy", NPY), ("b.npy", npy()), compression=DEFLATED),
    "a.safetensors": safetensors(
        {"__metadata__": {"k": "v"}, "a": field(), "b": field(4, 10, [3], "I16")}, 10
    ),
    "a.index.json": index(a="good.safetensors"),
}


@pytest.mark.filterwarnings("ignore")  # of NumPy and the compiler, about what they are given to parse
@pytest.mark.parametrize("name", SOUND)
def test_random_damage_is_refused_or_read_as_the_formats_own_library_reads_it(rt, tmp_path, name):
    library = pytest.importorskip("safetensors.numpy")
    (tmp_path / "good.safetensors").write_bytes(safetensors({"a": field()}, 4))
    path, rng = tmp_path / name, random.Random(name)

    def reference():
        if name.endswith(".json"):
            return dict.fromkeys(json.loads(path.read_bytes())["weight_map"], np.zeros(1, "f4"))
        if name.endswith(".safetensors"):
            return library.load(path.read_bytes())
        loaded = np.load(io.BytesIO(path.read_bytes()))
        return {"": loaded} if name.endswith(".npy") else dict(loaded)

    async def main():
        refused = 0
        for _ in range(800):
            path.write_bytes(damage(SOUND[name], rng))
            try:
                loaded = await at.load(rt, path)
            except (at.FormatError, FileNotFoundError) as error:
                assert str(tmp_path) in str(error)
                refused += 1
                continue
            tensors = loaded if isinstance(loaded, dict) else {"": loaded}
            expected = reference()
            assert tensors.keys() == expected.keys()
            for key, tensor in tensors.items():
                np.testing.assert_array_equal(await tensor.numpy(), expected[key])
        return refused

    assert 400 < asyncio.run(main()) < 800
    assert rt.stats().host.peak < 1000
