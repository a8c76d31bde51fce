"""`framework=`, and batches that hold what no tensor can."""

import collections
import types

import jax
import numpy as np
import pytest
import torch

import aiotensor as at
from tests.data.python_sources import Pair, only_batch, values

KINDS = {"numpy": np.ndarray, "torch": torch.Tensor, "jax": jax.Array}


@pytest.mark.parametrize("framework", KINDS)
def test_batches_are_that_library_s_arrays(rt, framework):
    images = np.arange(24, dtype=np.uint8).reshape(6, 2, 2)
    convert = {"x": at.Convert("bfloat16", scale=0.5)}
    names = np.array(list("abcdef"))
    for source in (
        {"x": images, "name": names},
        [{"x": x, "name": n} for x, n in zip(images, "abcdef", strict=True)],
    ):
        first, last = at.DataLoader(rt, source, 4, convert=convert, framework=framework)
        assert isinstance(last["x"], KINDS[framework]) and "bfloat16" in str(last["x"].dtype)
        assert first["x"].tolist() + last["x"].tolist() == (images / 2).tolist()
        assert last["name"] == ["e", "f"]


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_such_an_array_is_writable_and_holds_its_memory(rt, framework):
    kept = list(at.DataLoader(rt, np.arange(8), 2, framework=framework))
    for batch in kept:
        batch += 1
    assert [batch.tolist() for batch in kept] == [[1, 2], [3, 4], [5, 6], [7, 8]]
    assert rt.stats().host.in_use + rt.stats().device.in_use == 64
    assert rt.stats().bytes_to_host == 0


class Encoding(collections.UserDict):
    """As a tokenizer's output: a mapping with more to it than its items."""


def test_with_a_framework_containers_keep_their_class(rt):
    def collate(samples):
        encoding = Encoding(ids=torch.tensor(samples), count=torch.tensor(2))
        encoding.words = ["a", "b"]
        return Pair(encoding, types.MappingProxyType({"x": np.ones(1)}))

    batch = only_batch(rt, [1, 2], collate=collate, framework="torch")
    assert (type(batch), type(batch.x), type(batch.y)) == (Pair, Encoding, types.MappingProxyType)
    assert (batch.x["ids"].tolist(), batch.x["count"].tolist(), batch.x.words) == ([1, 2], 2, ["a", "b"])
    assert type(only_batch(rt, [1, 2], collate=collate).x) is dict

    samples = [collections.OrderedDict(x=1), collections.OrderedDict(x=2)]
    assert type(only_batch(rt, samples, framework="numpy")) is collections.OrderedDict
    assert samples[0] == {"x": 1}


def test_what_cannot_be_a_tensor_passes_through(rt):
    sparse, masked = torch.eye(2).to_sparse(), np.ma.array([1, 2], mask=[0, 1])
    batch = only_batch(rt, [1], collate=lambda samples: (sparse, masked, np.array(samples)))
    assert batch[0] is sparse and batch[1].tolist() == [1, None] and values(batch[2]) == [1]
    with pytest.raises(BufferError):
        only_batch(rt, [1], collate=lambda _: sparse, convert=at.Convert())


@pytest.mark.parametrize(
    ("samples", "dtype", "expected"),
    [
        ([np.ma.array([1, 2]), np.ma.array([3, 4], mask=False)], "int64", [[1, 2], [3, 4]]),
        ([np.float32(1), 0.0], "float32", [1, 0]),
        ([0, np.float32(1.5)], "float32", [0, 1.5]),
        ([np.uint8(1), 2], "uint8", [1, 2]),
        ([np.int32(1), 2.5], "float64", [1, 2.5]),
    ],
)
def test_samples_that_pytorch_batches_are_batched(rt, samples, dtype, expected):
    batch = only_batch(rt, samples)
    assert (batch.dtype.name, values(batch)) == (dtype, expected)


def test_neither_a_mask_nor_a_number_is_lost_on_the_way(rt):
    with pytest.raises(TypeError, match="no mask"):
        only_batch(rt, [np.ma.array([1, 2], mask=[0, 1])])
    with pytest.raises(ValueError, match="out of bounds"):
        only_batch(rt, [np.uint8(1), 300])


@pytest.mark.parametrize("source", [{0: np.ones(3), 1: np.ones(3)}, (np.ones((3, 2)), np.ones(3))], ids=type)
def test_a_source_that_can_be_read_two_ways_is_refused(rt, source):
    with pytest.raises(ValueError) as caught:
        at.DataLoader(rt, source, 1)
    assert "{'x': X, 'y': y}" in str(caught.value) and "list(source" in str(caught.value)


@pytest.mark.parametrize("on_device", [False, True])
async def test_stack_converts_as_the_loader_does(rt, on_device):
    samples = np.random.default_rng(0).integers(0, 256, (3, 3, 500, 400), np.uint8)
    convert, gate = at.Convert("float16", 1 / 255, [0.1, 0.2, 0.3], 0.5, axis=0), rt.event()
    given = [samples[0], rt.tensor(samples[1], on_device=True), torch.from_numpy(samples[2])]
    stacked = rt.stack(given, convert=convert, on_device=on_device, after=gate)
    assert not stacked.ready
    gate.set_result(None)
    [expected] = at.DataLoader(rt, samples, 3, convert=convert, framework="numpy")
    assert np.array_equal(await stacked.numpy(), expected)


@pytest.mark.parametrize("options", [{}, {"collate": np.array}, {"sampler": range(4)}], ids=str)
@pytest.mark.parametrize("as_array", [False, True])
def test_a_column_whose_memory_pytorch_has_moved_is_an_error(rt, as_array, options):
    column = torch.ones(4, 1024)
    loader = at.DataLoader(rt, {None: column.numpy() if as_array else column}, 2, **options)
    column.share_memory_()
    with pytest.raises(BufferError, match="PyTorch has moved"):
        list(loader)


def test_so_is_a_sample_without_its_memory(rt):
    rows, hollow = torch.ones(2, 1024), torch.ones(8, 8).T
    arrays = list(rows.numpy())
    rows.share_memory_()
    hollow.untyped_storage().resize_(4)
    for samples in arrays, [hollow]:
        with pytest.raises(BufferError, match="moved|resized"):
            only_batch(rt, samples)
