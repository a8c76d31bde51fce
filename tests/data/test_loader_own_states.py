"""Samplers and datasets that have `state_dict` and `load_state_dict`, in the ways that users write them."""

import itertools
import json

import numpy as np
import pytest
import torch
from torch.utils import data

from aiotensor.torch import DataLoader
from tests.data.test_loader_resuming import Counter, Tally, both_loaders, cpu, ours, rows  # noqa: F401
from tests.torch_loader.oracle import forking

# ruff: noqa: F811


def check_every_resume(make, epochs=3, through=lambda state: json.loads(json.dumps(state)), begin=None):
    """From after each batch and after each epoch, a new loader gives the rest of an unbroken run."""
    loader, given, states = make(), [], []
    for epoch in range(epochs):
        if begin:
            begin(loader, epoch)
        for batch in loader:
            given.append(batch.tolist())
            states.append((epoch, len(given), through(loader.state_dict())))
        states.append((epoch + 1, len(given), through(loader.state_dict())))
    for first, delivered, state in states:
        resumed, rest = make(), []
        resumed.load_state_dict(state)
        for epoch in range(first, epochs):
            if begin:
                begin(resumed, epoch)
            elif hasattr(resumed, "set_epoch"):
                resumed.set_epoch(epoch)
            rest += [batch.tolist() for batch in resumed]
        assert rest == given[delivered:], (first, delivered)
    return given


class Rewinding:
    """Shuffles by the number of its passes, and goes back to its start when it ends."""

    def __init__(self):
        self.passes = self.next = 0

    def __len__(self):
        return 10

    def __iter__(self):
        order = np.random.default_rng(self.passes).permutation(10).tolist()
        while self.next < 10:
            self.next += 1
            yield order[self.next - 1]
        self.passes, self.next = self.passes + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class ByEpoch(Rewinding):
    """Its state has the epoch that it was last told of."""

    def __init__(self):
        self.epoch = self.next = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    passes = property(lambda self: self.epoch, lambda self, passes: None)


class Redrawing(Rewinding):
    """Its state has its generator as the pass began, from which it draws the order again."""

    def __init__(self):
        self.rng, self.next = np.random.default_rng(1), 0
        self.began = self.rng.bit_generator.state

    def __iter__(self):
        order = self.rng.permutation(10).tolist()
        while self.next < 10:
            self.next += 1
            yield order[self.next - 1]
        self.began, self.next = self.rng.bit_generator.state, 0

    def state_dict(self):
        return {"began": self.began, "next": self.next}

    def load_state_dict(self, state):
        self.rng.bit_generator.state = self.began = state["began"]
        self.next = state["next"]


def as_stream(kind):
    return type(kind.__name__, (kind, data.IterableDataset), {})()


@both_loaders
@pytest.mark.parametrize("size", [4, 5])
@pytest.mark.parametrize("kind", [Rewinding, Redrawing])
@pytest.mark.parametrize("is_stream", [False, True])
def test_every_state_resumes(cpu, open_loader, kind, size, is_stream):
    def make():
        if is_stream:
            return open_loader(cpu, as_stream(kind), size)
        return open_loader(cpu, np.arange(10), size, sampler=kind())

    check_every_resume(make)


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_state_from_between_epochs_does_not_take_the_epoch_back(cpu, is_stream):
    def make():
        return (
            ours(cpu, as_stream(ByEpoch), 4) if is_stream else ours(cpu, np.arange(10), 4, sampler=ByEpoch())
        )

    given = check_every_resume(make)
    assert given[:3] != given[3:6] != given[6:]


def test_nor_does_it_take_back_the_epoch_that_the_user_has_set():
    check_every_resume(
        lambda: DataLoader(as_stream(ByEpoch), 4), begin=lambda loader, epoch: loader.dataset.set_epoch(epoch)
    )


@both_loaders
def test_an_indexed_dataset_keeps_its_state_between_epochs(cpu, open_loader):
    check_every_resume(lambda: open_loader(cpu, Tally(), 8), epochs=2)


def test_so_do_its_copies_in_persistent_workers():
    loader, resumed = (DataLoader(Tally(), 8, **forking(2, persistent_workers=True)) for _ in range(2))
    rows(loader)
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == rows(loader)


def test_a_worker_that_has_given_its_last_batch_does_not_start_again():
    loader, resumed = (DataLoader(Counter(), 8, **forking(2)) for _ in range(2))
    batches = iter(loader)
    rows(batches, 5)
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == rows(batches) == [116, 117, 118, 119]


class Buckets:
    """A batch sampler that reads all of its sampler before its first batch."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        indices = list(self.sampler)
        yield from (indices[start::5] for start in range(5))


def test_the_state_of_a_sampler_that_is_read_ahead_is_not_used():
    loader, resumed = (DataLoader(range(10), batch_sampler=Buckets(Rewinding())) for _ in range(2))
    batches = iter(loader)
    rows(batches, 2)
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == rows(batches)


@both_loaders
@pytest.mark.parametrize("size", [4, 5])
@pytest.mark.parametrize("name", ["RandomSampler", "StatefulDistributedSampler"])
def test_the_samplers_of_torchdata_resume(cpu, open_loader, name, size):
    kind = getattr(pytest.importorskip("torchdata.stateful_dataloader.sampler"), name)
    samplers = {}

    def make():
        options = (
            {"generator": torch.Generator()} if name == "RandomSampler" else {"num_replicas": 1, "rank": 0}
        )
        loader = open_loader(cpu, np.arange(10), size, sampler=(sampler := kind(range(10), **options)))
        samplers[loader] = sampler
        return loader

    def begin(loader, epoch):
        for told in (loader, samplers[loader]):
            getattr(told, "set_epoch", int)(epoch)

    check_every_resume(make, through=lambda state: state, begin=begin)


class Counted(data.IterableDataset):
    """As the streams of litdata and Mosaic, which must be told how far they were read."""

    def __iter__(self):
        return iter(range(10))

    def state_dict(self, samples_yielded):
        return {"next": samples_yielded}

    def load_state_dict(self, state):
        raise AssertionError


@both_loaders
def test_a_stream_whose_state_dict_needs_arguments_is_read_through(cpu, open_loader):
    check_every_resume(lambda: open_loader(cpu, Counted(), 4), epochs=1)


class Shard(data.IterableDataset):
    def __init__(self, rank):
        self.next = 100 * rank

    def __iter__(self):
        for self.next in itertools.count(self.next + 1):  # noqa: B020
            yield self.next


class StatefulShard(Shard):
    state_dict, load_state_dict = Counter.state_dict, Counter.load_state_dict


@pytest.mark.parametrize("kind", [Shard, StatefulShard])
def test_the_first_rank_may_save_for_streams_that_differ_by_rank(monkeypatch, kind):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    loader, resumed = DataLoader(kind(0), 2), DataLoader(kind(1), 2)
    rows(loader, 3)
    state = loader.state_dict()
    monkeypatch.setenv("RANK", "1")
    resumed.load_state_dict(state)
    assert rows(resumed, 1) == [107, 108]
