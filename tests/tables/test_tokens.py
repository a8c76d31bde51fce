"""Tokens gives every whole window of each file, and says what is wrong with a file that is not one."""

import gzip
import io
import os
import pickle
import random
import struct

import numpy as np
import pytest

import aiotensor as at
from tests.tables.batches import epoch, rows


def raw(tokens):
    return tokens.tobytes()


def npy(tokens):
    np.save(file := io.BytesIO(), tokens)
    return file.getvalue()


def llmc(tokens):
    header = np.zeros(256, "<i4")
    header[:3] = *((20240520, 1) if tokens.itemsize == 2 else (20240801, 7)), len(tokens)
    return header.tobytes() + tokens.tobytes()


def windows(tokens, length, stride):
    return [tokens[start : start + length].tolist() for start in range(0, len(tokens) - length + 1, stride)]


@pytest.mark.parametrize("encode", [raw, npy, llmc])
@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_no_window_crosses_from_one_file_to_the_next(rt, tmp_path, encode, dtype):
    files = [np.arange(size, dtype=dtype) + 1000 * size for size in (23, 3, 5, 40)]
    for number, tokens in enumerate(files):
        (tmp_path / f"{number}.bin").write_bytes(encode(tokens))
    for stride in (None, 1, 4, 7, 2**70):
        column = at.Tokens(tmp_path / "*.bin", 5, *[dtype] * (encode is raw), stride=stride)
        expected = [window for tokens in files for window in windows(tokens, 5, stride or 5)]
        assert len(column) == len(expected)
        assert rows(rt, column, 16) == expected
    assert epoch(rt, column)[0].dtype == dtype


def test_windows_are_shuffled_widened_and_mixed_with_other_columns(rt, tmp_path):
    np.arange(60_000, 60_101, dtype=">u2").tofile(tmp_path / "a[1].bin")
    column = pickle.loads(pickle.dumps(at.Tokens([tmp_path / "a[1].bin"], 11, ">u2", stride=10)))
    source = {"tokens": column, "row": np.arange(10)}
    (batch,) = epoch(rt, source, 10, shuffle=True, convert={"tokens": at.Convert("int64")})
    assert batch["row"].tolist() != list(range(10))
    assert batch["tokens"].dtype == np.int64
    assert np.array_equal(batch["tokens"], 60_000 + batch["row"][:, None] * 10 + np.arange(11))


def test_raw_tokens_that_begin_like_another_format_are_read(rt, tmp_path):
    (tmp_path / "t.bin").write_bytes(b"\x80\x04\x95\x01")  # as a pickle does
    assert rows(rt, at.Tokens(tmp_path / "t.bin", 2)) == [[0x0480, 0x0195]]


TOKENS = np.arange(100, dtype=np.uint16)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.bin", b"", "is empty"),
        ("t.bin", raw(TOKENS)[:-1], "199 bytes, which is not a whole number of uint16.*dtype="),
        ("t.bin", llmc(TOKENS)[:-2], "100 tokens .* truncated"),
        ("t.bin", llmc(TOKENS)[:10], "truncated"),
        ("t.bin", llmc(TOKENS).replace(b"\1\0\0\0", b"\3\0\0\0", 1), "unknown version 3"),
        ("t.bin", b"version https://git-lfs.github.com/spec/v1\n\n", "git lfs pull"),
        ("t.bin", struct.pack("<i", 20240522) + llmc(TOKENS)[4:], "evaluation.* not tokens"),
        ("t.bin", raw(TOKENS.astype("u4") * 2500), "wider than uint16.*dtype="),
        ("t.bin", raw(TOKENS.astype("i8") % 65), "wider than uint16.*dtype="),
        ("t.npy", npy(TOKENS)[:-2], "truncated"),
        ("t.npy", npy(TOKENS.reshape(4, 25)), "not flat"),
        ("t.npy", npy(TOKENS / 2), "ids are integers"),
        ("t.npy", raw(TOKENS), "no .npy header"),
        ("t.bin.gz", gzip.compress(raw(TOKENS), mtime=0), "unpack it"),
        ("t.txt", b"Once upon a time", "tokenize it"),
        ("t.parquet", b"PAR1", "at.Table"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(at.FormatError, match=f"{name}.*{message}"):
        at.Tokens(tmp_path / name, 2)


def test_the_dtype_of_a_batch_is_not_taken_for_the_file_s(tmp_path):
    (tmp_path / "t.bin").write_bytes(raw(TOKENS))
    with pytest.raises(at.FormatError, match="t.bin .* holds narrower ones.*at.Convert"):
        at.Tokens(tmp_path / "t.bin", 2, "int64")


def test_ids_that_only_might_be_wider_are_read_as_uint16(rt, tmp_path):
    small_vocabulary = np.random.default_rng(0).integers(0, 4, 100, np.uint16)
    for tokens, dtype in (small_vocabulary, None), (0 * TOKENS, None), (TOKENS * (TOKENS % 2), "uint16"):
        (tmp_path / "t.bin").write_bytes(raw(tokens))
        assert rows(rt, at.Tokens(tmp_path / "t.bin", 100, dtype)) == [tokens.tolist()]


def test_megatrons_index_gives_the_dtype_and_the_size(rt, tmp_path):
    ids = np.arange(128_000, 128_006, dtype="<i4")
    ids.tofile(path := tmp_path / "text.bin")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 4, 2, 3)
    (tmp_path / "text.idx").write_bytes(header + struct.pack("<2i2q3q", 4, 2, 0, 16, 0, 1, 2))
    for dtype in (None, "uint16", "uint32"):
        assert rows(rt, at.Tokens(path, 6, dtype)) == [ids.tolist()]
    with pytest.raises(ValueError, match="holds int32"):
        at.Tokens(path, 2, "int64")
    ids[:4].tofile(path)
    with pytest.raises(at.FormatError, match="has 24 bytes, but its size is 16"):
        at.Tokens(path, 2)


def test_wrong_arguments_say_what_to_do(tmp_path):
    np.save(tmp_path / "a.npy", TOKENS)
    np.save(tmp_path / "b.npy", TOKENS.astype(np.int32))
    os.mkfifo(tmp_path / "pipe")
    for arguments, kind, message in [
        ((tmp_path / "a.npy", 101), ValueError, "no file is long enough .*a.npy, has 100"),
        ((tmp_path / "a.npy", 0), ValueError, "length must be at least 1"),
        ((tmp_path / "a.npy", 2, "int64"), ValueError, "holds uint16.*at.Convert"),
        ((tmp_path / "a.npy", 2, "float32"), TypeError, "integer type"),
        ((tmp_path / "*.npy", 2), ValueError, "b.npy holds int32"),
        ((tmp_path / "*.bin", 2), FileNotFoundError, "no file matches"),
        ((tmp_path, 2), IsADirectoryError, "glob"),
        ((tmp_path / "pipe", 2), ValueError, "not a regular file"),
        (("pipe:cat t.bin", 2), ValueError, "is a command"),
        (([], 2), ValueError, "empty"),
        ((TOKENS, 2), TypeError, "a path must be"),
    ]:
        with pytest.raises(kind, match=f"Tokens: .*{message}"):
            at.Tokens(*arguments)


def test_a_file_may_be_touched_between_epochs_but_not_truncated(rt, tmp_path):
    np.ones(50_000, np.uint16).tofile(path := tmp_path / "t.bin")
    loader = at.DataLoader(rt, at.Tokens(path, 1000), 50, framework="numpy")
    assert [batch.sum() for batch in loader] == [50_000]
    os.utime(path, ns=(0, 0))
    assert [batch.sum() for batch in loader] == [50_000]
    os.truncate(path, 100)
    with pytest.raises(at.FormatError, match="t.bin.*truncated"):
        list(loader)


@pytest.mark.parametrize("encode", [npy, llmc])
def test_a_damaged_header_is_refused_or_leaves_windows_inside_the_file(rt, tmp_path, encode):
    rng, refused = random.Random(0), 0
    for attempt in range(100):
        data = bytearray(encode(TOKENS))
        data[rng.randrange(12 if encode is llmc else 80)] = rng.randrange(256)
        (path := tmp_path / f"{attempt}.bin").write_bytes(
            data[: rng.choice([None, rng.randrange(len(data))])]
        )
        try:
            column = at.Tokens(path, 3)
        except ValueError as error:
            assert path.name in str(error)
            refused += 1
        else:
            assert epoch(rt, column, 1000)[0].nbytes <= len(data)
    assert 0 < refused < 100
