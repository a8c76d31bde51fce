"""A Mix over each form of column, with conversions; and what it refuses."""

import io
import pickle

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest

import aiotensor as at
from tests.files import servers


@pytest.fixture
def cpu(make_runtime):
    return make_runtime("cpu")


def batches(rt, mix, batch_size, **options):
    with at.DataLoader(rt, mix, batch_size, framework="numpy", **options) as loader:
        return list(loader)


def lists_of(rng, count, longest):
    return [rng.integers(1, 99, rng.integers(0, longest)).tolist() for _ in range(count)]


def encoded(seed, kind):
    pixels = np.random.default_rng(seed).integers(0, 256, (20 + seed, 30, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize("second", ["uint16", "uint32"])
async def test_token_files_are_converted_on_every_device(rt, tmp_path, second):
    tokens = np.arange(60_000)
    tokens[:40_000].astype("uint16").tofile(tmp_path / "a.bin")
    tokens[40_000:].astype(second).tofile(tmp_path / "b.bin")
    mix = at.Mix([at.Tokens(tmp_path / "a.bin", 1000), at.Tokens(tmp_path / "b.bin", 1000, second)])
    loader = at.DataLoader(rt, mix, 30, shuffle=True, convert=at.Convert("int64"))
    rows = np.concatenate([await batch.numpy() async for batch in loader])
    assert rows.dtype == np.int64 and np.array_equal(rows[rows[:, 0].argsort()].ravel(), tokens)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("batch_size", [1, 3, 16])
def test_pad_gives_every_form_of_list_one_width(cpu, side, batch_size):
    rng = np.random.default_rng(0)
    lists = [
        lists_of(rng, 20, 5),
        lists_of(rng, 9, 30),
        rng.integers(1, 99, (10, 6)).tolist(),
        lists_of(rng, 9, 9),
    ]
    columns = [pa.array(lists[0], pa.list_(pa.int32())), pa.array(lists[1]), np.array(lists[2]), lists[3]]
    keys = np.split(np.arange(48), [20, 29, 39])
    mix = at.Mix([{"ids": ids, "key": key} for ids, key in zip(columns, keys, strict=True)])
    convert = {"ids": [at.Pad(-1, side=side, multiple=2, mask="mask", dtype="int32"), at.Convert("float32")]}
    whole = [ids for source in lists for ids in source]
    for batch in batches(cpu, mix, batch_size, shuffle=True, convert=convert):
        rows = [whole[key] for key in batch["key"]]
        width = -(-max(map(len, rows)) // 2) * 2
        gaps = [[-1] * (width - len(row)) for row in rows]
        padded = [row + gap if side == "right" else gap + row for row, gap in zip(rows, gaps, strict=True)]
        assert batch["ids"].dtype == np.float32 and batch["ids"].tolist() == padded
        assert np.array_equal(batch["mask"], batch["ids"] != -1)


def test_python_s_lists_get_their_dtype_from_the_whole_batch(cpu):
    mix = at.Mix([[[], [0.5]], [[1.5, 2.5], [3.5]]])
    assert batches(cpu, mix, 2, convert=at.Pad())[0].tolist() == [[0, 0], [1.5, 2.5]]


def test_text_comes_as_one_list_and_a_dataset_keeps_its_selection(cpu):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"n": [0, 1, 2], "text": list("abc")}).select([2, 0])
    mix = at.Mix([at.Table(dataset), {"text": np.array(["x", "y"]), "n": np.array([7, 8])}])
    for copy in (mix, pickle.loads(pickle.dumps(mix))):
        (batch,) = batches(cpu, copy, 4)
        assert batch["n"].tolist() == [2, 7, 0, 8] and batch["text"] == list("cxay")


def test_a_remote_source_gives_what_a_local_one_does(cpu, tmp_path):
    for number, name in enumerate("ab"):
        np.arange(1000 * number, 1000 * number + 400, dtype="uint16").tofile(tmp_path / f"{name}.bin")
    local = at.Tokens(tmp_path / "a.bin", 20)
    options = {"shuffle": True, "convert": at.Convert("int64")}
    expected = batches(cpu, at.Mix([local, at.Tokens(tmp_path / "b.bin", 20)], [1, 3]), 8, **options)
    with servers.WebServer() as web:
        web.files = {"/b.bin": (tmp_path / "b.bin").read_bytes()}
        remote = at.Tokens(f"{web.url}/b.bin", 20, cache_dir=tmp_path / "cache")
        assert np.array_equal(batches(cpu, at.Mix([local, remote], [1, 3]), 8, **options), expected)


@pytest.fixture
def pictures(tmp_path):
    """Files and bytes, of which some are decoded natively."""
    images = [encoded(seed, "JPEG" if seed % 3 else "PNG") for seed in range(12)]
    paths = [tmp_path / f"{number}.jpg" for number in range(6)]
    for path, image in zip(paths, images, strict=False):
        path.write_bytes(image)
    return images, paths


def test_images_are_decoded_from_every_form(cpu, pictures):
    images, paths = pictures
    arrays = np.random.default_rng(0).integers(0, 256, (6, 9, 9, 3), np.uint8)
    (batch,) = batches(cpu, at.Mix([at.Files(paths), images[6:], arrays]), 18, convert=at.Image(8))
    for number, source in enumerate([images[:6], images[6:], arrays]):
        assert np.array_equal(batch[number::3], batches(cpu, {None: source}, 6, convert=at.Image(8))[0])


def test_random_crops_do_not_depend_on_the_ranks(cpu, pictures):
    images, paths = pictures
    mix, options = (
        at.Mix([at.Files(paths[:1]), images[:1]], length=8),
        {"convert": at.Image(8, crop="random")},
    )
    (whole,) = batches(cpu, mix, 8, **options)
    parts = [batches(cpu, mix, 4, rank=rank, world_size=2, **options)[0] for rank in range(2)]
    assert np.array_equal(whole, np.concatenate(parts)) and len({crop.tobytes() for crop in whole}) > 5


@pytest.mark.parametrize("damage", [lambda data: b"not a picture", lambda data: data[:-150]])
def test_on_error_skips_a_bad_row_and_names_its_source(cpu, pictures, damage):
    images, paths = pictures
    paths[1].write_bytes(damage(images[1]))
    mix = at.Mix(
        [{"image": images[6:], "key": np.arange(6, 12)}, {"image": at.Files(paths), "key": np.arange(6)}]
    )
    options, errors = {"convert": {"image": at.Image(8)}}, []
    with pytest.raises(at.FormatError) as failure:
        batches(cpu, mix, 4, **options)
    assert failure.value.__notes__ == ["while loading row 1 of source 1"]
    keys = [batch["key"].tolist() for batch in batches(cpu, mix, 4, on_error=errors.append, **options)]
    assert keys == [[6, 0, 7], [8, 2, 9, 3], [10, 4, 11, 5]] and len(errors) == 1
    for rank in range(2):  # one of which loses a whole batch
        assert len(batches(cpu, mix, 1, rank=rank, world_size=2, on_error=errors.append, **options)) == 6


def test_a_collate_gets_the_same_rows_and_resumes(cpu):
    mix = at.Mix([{"n": np.arange(9)}, {"n": np.arange(10, 13)}], [1, 1])
    options = {"shuffle": True, "rank": 1, "world_size": 2}
    expected = [batch["n"].tolist() for batch in batches(cpu, mix, 2, **options)]
    first, second = (
        at.DataLoader(cpu, mix, 2, collate=lambda samples: [int(s["n"]) for s in samples], **options)
        for _ in range(2)
    )
    loop = iter(first)
    head = [next(loop), next(loop)]
    second.load_state_dict(first.state_dict())
    assert head + list(second) == expected
    first.close()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (np.zeros((4, 3), "int64"), r"source 1 gives samples of shape \(3,\) .* source 0 .* \(2,\)"),
        (np.zeros((4, 2), "int32"), "source 1 gives .* int32, but source 0 gives .* int64.*at.Convert"),
        (pa.array([[1], [2, 3]]), "source . gives Python lists"),
    ],
)
def test_sources_that_differ_are_refused_even_if_no_batch_has_both(cpu, second, message):
    with pytest.raises(ValueError, match=f"Mix: in field 'x', .*{message}"):
        batches(cpu, at.Mix([{"x": np.zeros((4, 2), "int64")}, {"x": second}]), 1)


def test_arrays_that_differ_are_refused_when_the_loader_is_made(cpu):
    with pytest.raises(ValueError, match="source 1 gives"):
        at.DataLoader(cpu, at.Mix([np.zeros(4), np.zeros(4, "float32")], [1, 0]), 1)


ROWS = np.arange(3)


@pytest.mark.parametrize(
    ("sources", "weights", "kind", "message"),
    [
        (
            [{"a": ROWS}, {"b": ROWS}],
            None,
            ValueError,
            r"source 1 has the fields \['b'\], but source 0 .*'a'",
        ),
        ([{"a": ROWS}, ROWS], None, ValueError, "source 1 has no fields"),
        ([{"a": ROWS, "b": ROWS[1:]}], None, ValueError, "columns of source 0 differ in length"),
        ([ROWS, ROWS], [1, -1], ValueError, "weight of source 1 is -1"),
        ([ROWS, ROWS], [np.nan, 1], ValueError, "weight of source 0 is nan"),
        ([ROWS, ROWS], [0, 0.0], ValueError, "every weight is 0"),
        ([ROWS, ROWS], [1, 1, 1], ValueError, "3 weights for 2 sources"),
        ([ROWS, ROWS], ["1", "2"], TypeError, "list of numbers"),
        ([ROWS, ROWS], {0: 5, 1: 5}, TypeError, "list of numbers"),
        ([ROWS, ROWS[:0]], [1, 1], ValueError, "source 1 is empty, but has the weight 1"),
        ([ROWS[:0]], None, ValueError, "every source is empty"),
        ([], None, ValueError, "list of sources is empty"),
        ({"web": ROWS}, None, TypeError, "must be a list"),
        ([at.Mix([ROWS])], None, TypeError, "list its sources"),
    ],
)
def test_bad_arguments_are_refused(sources, weights, kind, message):
    with pytest.raises(kind, match=message):
        at.Mix(sources, weights)


def test_a_mix_is_no_column(cpu):
    with pytest.raises(TypeError, match=r"whole source of at\.DataLoader"):
        at.DataLoader(cpu, {"x": at.Mix([ROWS])}, 1)


@pytest.mark.torch
def test_the_loader_for_pytorch_refuses_it_with_the_remedy():
    import aiotensor.torch

    for make in (aiotensor.torch.DataLoader, aiotensor.torch.ColumnDataset):
        with pytest.raises(TypeError, match=r"at\.DataLoader\(rt, mix"):
            make(at.Mix([ROWS]))
