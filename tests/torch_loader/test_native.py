"""Tensors and columns that native threads gather, conversions, and where batches are put."""

import io
import multiprocessing
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils import data

import aiotensor as at
from aiotensor.torch import ColumnDataset, DataLoader
from tests.torch_loader import oracle
from tests.torch_loader.oracle import assert_as_pytorch, assert_same, forking


@pytest.fixture
def python_reads(monkeypatch):
    """The indices that any TensorDataset was asked for."""
    reads, read = [], data.TensorDataset.__getitem__
    monkeypatch.setattr(data.TensorDataset, "__getitem__", lambda ds, i: (reads.append(i), read(ds, i))[1])
    return reads


class Named(data.TensorDataset):
    name = "reads as its parent does"


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return [2 * value for value in super().__getitem__(index)]


class Reversed(data.TensorDataset):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


GRID = torch.arange(120.0).view(10, 3, 4)
NATIVE = {
    "nested": oracle.nested_tensors,
    "split": lambda: data.random_split(oracle.tensors(), [0.5, 0.5])[1],
    "subclass": lambda: Named(GRID),
    "strided": lambda: data.TensorDataset(GRID.permute(0, 2, 1), GRID[:, 1, ::2], GRID[:1].expand(10, 3, 4)),
    "dtypes": lambda: data.TensorDataset(GRID.bfloat16(), GRID.cfloat(), GRID.byte(), GRID[:, :0]),
}
IN_PYTHON = {
    "getitem": lambda: Doubled(GRID),
    "getitems": lambda: Reversed(GRID),
    "wrapped subclass": lambda: data.ConcatDataset([Named(GRID), data.Subset(Doubled(GRID), [1, 2])]),
    "mixed dtypes": lambda: data.ConcatDataset([Named(GRID), Named(GRID.double())]),
    "gradient": lambda: data.TensorDataset(GRID.clone().requires_grad_()),
    "conjugate": lambda: data.TensorDataset((GRID * 1j).conj()),
    "rows of indices": lambda: data.Subset(Named(GRID), [[0, 1], [2, 3]]),
}


@pytest.mark.parametrize("name", NATIVE)
def test_tensors_are_gathered_with_no_python_and_no_processes(name, python_reads):
    before = multiprocessing.active_children()
    for _ in DataLoader(NATIVE[name](), 4, shuffle=True, num_workers=2):
        assert not python_reads and multiprocessing.active_children() == before
    assert_as_pytorch(lambda: {"dataset": NATIVE[name](), "batch_size": 4, "shuffle": True})


@pytest.mark.parametrize("name", IN_PYTHON)
def test_a_dataset_that_reads_in_its_own_way_is_called(name):
    assert_as_pytorch(lambda: {"dataset": IN_PYTHON[name](), "batch_size": 4, "shuffle": True})


def test_worker_init_fn_may_change_the_dataset():
    def negate(worker):
        data.get_worker_info().dataset.tensors = (-GRID,)

    assert_same(list(DataLoader(Named(GRID), 10, worker_init_fn=negate, **forking(1))), [[-GRID]])


def test_tensors_that_change_or_move_in_mid_epoch_are_read_as_they_are():
    dataset = data.TensorDataset(torch.zeros(4, 100_000))
    batches = iter(DataLoader(dataset))
    seen = [next(batches)]
    dataset.tensors[0].fill_(1)
    seen.append(next(batches))
    dataset.tensors[0].share_memory_().fill_(2)  # which frees the old memory
    seen.append(next(batches))
    dataset.tensors = (torch.full((4, 2), 3),)
    assert [batch.unique().item() for (batch,) in [*seen, *batches]] == [0, 1, 2, 3]


def test_a_bad_index_fails_its_own_batch():
    batches = iter(DataLoader(Named(GRID), sampler=[0, 10, 2], num_workers=1))
    next(batches)
    with pytest.raises(IndexError):
        next(batches)
    assert_same(list(batches), [[GRID[2:3]]])


@pytest.fixture
def folder(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (10, 24, 30, 3), np.uint8)
    for number, image in enumerate(pixels):
        (tmp_path / str(number // 5)).mkdir(exist_ok=True)
        PIL.Image.fromarray(image).save(tmp_path / str(number // 5) / f"{number}.jpg")
    return at.ImageFolder(tmp_path)


class TestColumns:
    @pytest.mark.parametrize("workers", [0, 2])
    def test_they_come_in_pytorchs_order(self, workers):
        columns = {"x": GRID.numpy(), "name": np.array(list("abcdefghij"))}
        samples = [{"x": x, "name": str(name)} for x, name in zip(*columns.values(), strict=True)]
        ours = DataLoader(columns, 4, shuffle=True, generator=oracle.seeded(), num_workers=workers)
        assert_same(list(ours), list(data.DataLoader(samples, 4, shuffle=True, generator=oracle.seeded())))
        assert len(ours) == 3 and len(ours.dataset) == 10

    def test_a_lone_column_gives_bare_tensors(self, tmp_path):
        np.arange(12, dtype=np.uint16).tofile(tmp_path / "tokens.bin")
        loader = DataLoader(at.Tokens(tmp_path / "tokens.bin", 3), 4, convert=at.Convert("int64"))
        assert_same(list(loader), [torch.arange(12).view(4, 3)])

    @pytest.mark.parametrize("workers", [0, 2])
    def test_a_table_is_padded(self, workers):
        table = at.Table(pytest.importorskip("pyarrow").table({"ids": [[1], [2, 3], [4, 5, 6]]}))
        loader = DataLoader(table, 2, num_workers=workers, convert={"ids": at.Pad(mask="mask")})
        assert [{name: value.tolist() for name, value in batch.items()} for batch in loader] == [
            {"ids": [[1, 0], [2, 3]], "mask": [[True, False], [True, True]]},
            {"ids": [[4, 5, 6]], "mask": [[True, True, True]]},
        ]

    def test_random_crops_are_the_same_by_every_route(self, folder):
        def epoch(dataset, **options):
            convert = {"image": at.Image(8, crop="random_resized", flip=True)}
            return list(DataLoader(dataset, 4, True, generator=oracle.seeded(), convert=convert, **options))

        expected = epoch(folder)
        assert expected[0]["image"].shape == (4, 3, 8, 8)
        samples = ColumnDataset(folder).__getitems__(list(range(10)))
        assert_same(epoch(folder, num_workers=2), expected)
        assert_same(epoch(data.Subset(ColumnDataset(folder), range(10))), expected)
        assert_same(epoch(samples), expected)
        assert_same(epoch(data.ConcatDataset([ColumnDataset(folder)]), **forking(1)), expected)

    def test_a_bad_image_fails_its_own_batch(self, folder, tmp_path):
        (tmp_path / "0" / "1.jpg").write_bytes(b"not an image")
        batches = iter(DataLoader(folder, 4, num_workers=1, convert={"image": at.Image(8)}))
        with pytest.raises(at.FormatError, match="1.jpg"):
            next(batches)
        assert [batch["label"].tolist() for batch in batches] == [[0, 1, 1, 1], [1, 1]]

    def test_a_length_that_counts_columns_is_refused(self, folder):
        with pytest.raises(TypeError, match="DistributedSampler was made from.*ColumnDataset"):
            DataLoader(folder, sampler=data.DistributedSampler(folder, 2, 0))
        columns = {"x": GRID, "y": GRID}
        with pytest.raises(TypeError, match="RandomSampler was made from a dict.*ColumnDataset"):
            DataLoader(columns, sampler=data.RandomSampler(columns))
        with pytest.raises(TypeError, match="Subset was made from.*ColumnDataset"):
            DataLoader(data.random_split(folder, [0.5, 0.5])[0])

    def test_a_dict_of_arrays_takes_a_sampler_of_rows(self):
        class OnlyTheLast(data.SequentialSampler):
            def __iter__(self):
                yield len(self.data_source) - 1

        columns = {"x": GRID}
        weighted = data.WeightedRandomSampler([0] * 9 + [1], 1)
        for sampler in (weighted, OnlyTheLast(DataLoader(columns).dataset)):
            assert_same(list(DataLoader(columns, sampler=sampler)), [{"x": GRID[9:]}])

    def test_a_dict_that_pytorch_reads_as_samples_is_left_alone(self):
        assert_as_pytorch(lambda: {"dataset": {0: GRID[0], 1: GRID[1]}, "batch_size": 2})
        assert_as_pytorch(lambda: {"dataset": {"a": GRID[0], "b": GRID[1]}, "sampler": ["b", "a"]})


class TestConvert:
    HALVE = at.Convert("float16", scale=0.5)

    @pytest.mark.parametrize("collate", [None, lambda samples: data.default_collate(samples)])
    @pytest.mark.parametrize("dataset", [Named(GRID, GRID), list(zip(GRID, GRID, strict=True))])
    def test_a_field_is_named_by_its_position(self, dataset, collate):
        loader = DataLoader(dataset, 10, collate_fn=collate, convert={1: self.HALVE})
        assert_same(list(loader), [[GRID, (GRID / 2).half()]])

    def test_a_nested_field_is_padded_and_the_samples_stay_as_they_were(self):
        samples = [({"ids": [1]}, 0.5), ({"ids": [2, 3]}, 1.5)]
        ((text, weight),) = DataLoader(samples, 2, convert={(0, "ids"): at.Pad(9, mask="mask")})
        assert text["ids"].tolist() == [[1, 9], [2, 3]] and text["mask"].tolist() == [[1, 0], [1, 1]]
        assert weight.dtype == torch.float64 and samples[0] == ({"ids": [1]}, 0.5)

    def test_it_goes_along_when_a_framework_rebuilds_the_loader(self):
        encoded = io.BytesIO()
        PIL.Image.new("L", (5, 5), 255).save(encoded, "PNG")
        ours = DataLoader([encoded.getvalue()] * 2, 2, convert=at.Image(4))
        theirs = data.DataLoader(ours.dataset, 2, collate_fn=ours.collate_fn)
        twin = DataLoader(ours.dataset, 2, collate_fn=ours.collate_fn, convert=ours.convert)
        assert_same([*ours, *theirs, *twin], [torch.ones(2, 3, 4, 4)] * 3)

    def test_bad_arguments(self):
        for dataset in (Named(GRID), [{"x": 1}]):
            with pytest.raises(ValueError, match="convert names 'y'"):
                list(DataLoader(dataset, convert={"y": self.HALVE}))
        for dataset in (Named(GRID[:, 0].long()), [([1],)]):
            with pytest.raises(ValueError, match="adds the field.*mask"):
                list(DataLoader(dataset, convert={0: at.Pad(mask="mask")}))
        with pytest.raises(TypeError, match="convert must map"):
            DataLoader([1], convert="float32")
        with pytest.raises(TypeError, match="runtime must be an at.Runtime"):
            DataLoader([1], runtime="cuda:0")


class TestPlacement:
    @pytest.mark.parametrize(("dataset", "workers"), [("tensors", 2), ("getitems", 0), ("getitems", 1)])
    def test_batches_are_in_the_runtimes_memory(self, rt, dataset, workers):
        def epoch(**options):
            oracle.seed_everything(0)
            return list(DataLoader(oracle.DATASETS[dataset](), 4, **forking(workers, **options)))

        batches, stats = epoch(runtime=rt), rt.stats()
        assert stats.host.in_use + stats.device.in_use or (rt.device, dataset) == ("cpu", "getitems")
        assert_same([[tensor.cpu() for tensor in batch] for batch in batches], epoch())

    def test_a_closed_runtime_is_an_error(self, rt):
        rt.close()
        with pytest.raises(at.ClosedError):
            iter(DataLoader(Named(GRID), runtime=rt))

    @pytest.mark.parametrize(("dataset", "workers"), [("tensors", 0), ("getitems", 0), ("getitems", 1)])
    def test_pin_memory_pins_every_tensor_once(self, dataset, workers, monkeypatch):
        # No accelerator is needed to see which tensors PyTorch is asked to pin.
        pinned, lock = [], threading.Lock()

        def pin(tensor, device=None):
            with lock:
                pinned.append(tensor.clone())
                return pinned[-1]

        accelerator = SimpleNamespace(current_device=lambda: 0, device=nullcontext)
        monkeypatch.setattr(torch, "get_device_module", lambda: accelerator)
        monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
        batches = list(DataLoader(oracle.DATASETS[dataset](), 4, **forking(workers, pin_memory=True)))
        assert [id(tensor) for batch in batches for tensor in batch] == list(map(id, pinned))

    def test_pin_memory_without_an_accelerator_warns(self, monkeypatch):
        monkeypatch.setattr(torch, "get_device_module", lambda: torch.cpu)
        with pytest.warns(UserWarning, match="no accelerator"):
            assert_same(list(DataLoader(Named(GRID), 10, pin_memory=True)), [[GRID]])
