"""Datasets, samplers and collates, and a comparison of our loader with PyTorch's on any of them."""

import random
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import data

import aiotensor as at
from aiotensor.torch import DataLoader

LENGTH = 23


def noise():
    return torch.rand(()).item(), random.random(), np.random.rand()


class Pair(NamedTuple):
    left: object
    right: object


class Numbers(data.Dataset):
    """Each sample is its index. `reads` has those that this process was asked for."""

    def __init__(self, length=LENGTH):
        self.length, self.reads = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.append(int(index))
        return int(index)


class Augmented(Numbers):
    def __getitem__(self, index):
        info = data.get_worker_info()
        return {
            "image": torch.full((3, 40, 40), float(index)) + torch.rand(3, 40, 40),
            "array": np.random.rand(3000),
            "noise": noise(),
            "nested": OrderedDict(name=f"sample {int(index)}", pair=Pair(np.int16(index), [True, 0.5])),
            "worker": (info.id, info.num_workers, info.seed, len(info.dataset)) if info else -1,
        }


class Batched(Numbers):
    def __getitems__(self, indices):
        shift = torch.rand(2)
        return [(shift + int(index), len(indices)) for index in indices]


class Stream(data.IterableDataset):
    """Shuffled, and shared so unevenly that the workers end at different times."""

    def __iter__(self):
        info = data.get_worker_info()
        worker = info.id if info else 0
        for item in torch.randperm(4 + 9 * worker if info else LENGTH).tolist():
            yield 100 * worker + item, noise()


class OwnRandom(Numbers):
    def __getitem__(self, index):
        return int(index), at.sample_rng().random()


def tensors(length=LENGTH, start=0):
    rows = torch.arange(start, start + length)
    return data.TensorDataset(rows, (rows[:, None] * torch.arange(6.0)).view(-1, 2, 3), rows % 2 == 0)


def nested_tensors():
    parts = [data.Subset(tensors(), [5, -1, 5, 2]), tensors(0), tensors(30, 100)]
    return data.Subset(data.ConcatDataset(parts), torch.arange(LENGTH).flip(0))


DATASETS = {
    "augmented": Augmented,
    "getitems": Batched,
    "subset": lambda: data.Subset(Augmented(40), range(3, 3 + LENGTH)),
    "stacked": lambda: data.StackDataset(Augmented(), Batched()),
    "tensors": tensors,
    "nested tensors": nested_tensors,
    "stream": Stream,
}


class Lazy(data.Sampler):
    """Draws from the global generator for each index, between the draws of the training loop."""

    def __iter__(self):
        for _ in range(LENGTH):
            yield int(torch.randint(LENGTH, ()))


class Eager(data.Sampler):
    """Draws as soon as it is asked for an iterator, from NumPy's and Python's global generators."""

    def __iter__(self):
        order = np.random.permutation(LENGTH).tolist()
        random.shuffle(order)
        return iter(order)


class Uneven(data.Sampler):
    def __iter__(self):
        return (part.tolist() for part in torch.randperm(LENGTH).split([1, 7, 2, 9, 4]))

    def __len__(self):
        return 5


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


ORDERS = {
    "sequential": dict,
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": seeded()},
    "replacement": lambda: {"sampler": data.RandomSampler(range(LENGTH), True, 40, seeded())},
    "fewer": lambda: {"sampler": data.RandomSampler(range(LENGTH), num_samples=17)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(LENGTH), 30)},
    "tensor indices": lambda: {"sampler": data.SubsetRandomSampler(torch.arange(2, 20))},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(LENGTH), 2, 1)},
    "list": lambda: {"sampler": [3, -1, 3, 0, 8, 9, 10, 22, 1, 2, 4, 5, 6]},
    "lazy": lambda: {"sampler": Lazy()},
    "eager": lambda: {"sampler": Eager()},
    "batch sampler": lambda: {"batch_sampler": Uneven()},
}


def as_given(samples):
    return samples, noise()


def around_default(samples):
    return Pair(data.default_collate(samples), torch.rand(5000)) if isinstance(samples, list) else samples


def reseed(worker):
    np.random.seed(torch.initial_seed() % 1000 + worker)


def seed_everything(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert ours.requires_grad == theirs.requires_grad
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


def train(kind, make_options, stops=(None, 2, None)):
    """All that a training loop could observe, in an epoch for each of `stops`."""
    seed_everything(7)
    loader, seen = kind(**make_options()), []
    generators = [torch.default_generator, loader.generator, getattr(loader.sampler, "generator", None)]
    for epoch, stop in enumerate(stops):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for number, batch in enumerate(loader, 1):
            seen.append((batch, noise()))  # as dropout would draw
            if number == stop:
                break
        seen.append([generator.get_state() for generator in generators if generator is not None])
    return seen


def assert_as_pytorch(make_options, **how):
    assert_same(train(DataLoader, make_options, **how), train(data.DataLoader, make_options, **how))


def forking(workers, **options):
    return {"num_workers": workers, "multiprocessing_context": "fork" if workers else None, **options}
