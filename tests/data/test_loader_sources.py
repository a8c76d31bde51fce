"""The loader over each kind of Python source: its order, and how it resumes."""

import asyncio
import collections
import json
import sqlite3
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

import aiotensor as at
from tests.data.python_sources import (
    DATASETS,
    STREAMS,
    Async,
    AsyncBatched,
    AsyncStream,
    Batched,
    Plain,
    Stream,
    epoch,
    failing,
    only_batch,
    values,
)

# Kinds of source


@pytest.mark.parametrize("kind", DATASETS + STREAMS)
async def test_every_source_gives_its_samples_in_order(rt, kind):
    loader = at.DataLoader(rt, kind(7), 3)
    assert await epoch(loader) == await epoch(loader) == [[0, 1, 2], [3, 4, 5], [6]]
    assert await epoch(at.DataLoader(rt, kind(7), 3, drop_last=True, prefetch=0)) == [[0, 1, 2], [3, 4, 5]]
    assert await epoch(at.DataLoader(rt, kind(0), 3)) == []


@pytest.mark.parametrize("kind", DATASETS + STREAMS)
def test_plain_for_reads_every_source(rt, kind):
    loader = at.DataLoader(rt, kind(5), 2)
    assert values(list(loader)) == values(list(loader)) == [[0, 1], [2, 3], [4]]
    assert loader.epoch == 2


async def test_under_a_running_loop_plain_for_refuses_only_async_sources(rt):
    for kind in Plain, Batched, Stream:
        assert values(list(at.DataLoader(rt, kind(3), 2))) == [[0, 1], [2]]
    for kind in Async, AsyncBatched, AsyncStream:
        with pytest.raises(RuntimeError, match="use `async for`"):
            iter(at.DataLoader(rt, kind(3), 2))


@pytest.mark.parametrize("kind", DATASETS)
async def test_the_order_is_the_columns_whatever_the_concurrency(rt, kind):
    options = {"shuffle": True, "seed": 3, "rank": 1, "world_size": 2}
    expected = await epoch(at.DataLoader(rt, np.arange(101), 8, **options))
    for concurrency in 1, 3, 20:
        assert await epoch(at.DataLoader(rt, kind(101), 8, concurrency=concurrency, **options)) == expected


@pytest.mark.parametrize("kind", [Plain, Batched, Stream])
async def test_without_concurrency_the_source_stays_on_the_consumer_s_thread(rt, kind):
    database = sqlite3.connect(":memory:")  # it refuses any other thread
    source = kind(5, lambda index: database.execute("select 2 * ?", [index]).fetchone()[0])
    loader = at.DataLoader(rt, source, 2, concurrency=0, collate=lambda samples: rt.tensor(samples))
    assert await epoch(loader) == values(list(loader)) == [[0, 2], [4, 6], [8]]
    loader.load_state_dict(loader.state_dict() | {"batch": 2})
    assert await epoch(loader) == [[8]]
    database.close()


@pytest.mark.parametrize("source", [Plain(40, lambda _: torch.rand(3)), np.arange(40.0)], ids=type)
def test_without_concurrency_a_seed_repeats_a_run(rt, source):
    class Sampler:
        def __iter__(self):
            return (torch.randint(40, ()).item() for _ in range(40))

    def run(batches):
        torch.manual_seed(0)
        return [(values(batch), torch.rand(()).item()) for batch in batches]

    def by_hand():
        indices = iter(Sampler())
        for _ in range(10):
            yield [source[index].tolist() for index in [next(indices) for _ in range(4)]]

    assert run(at.DataLoader(rt, source, 4, sampler=Sampler(), concurrency=0)) == run(by_hand())


async def test_without_concurrency_stopping_closes_a_stream_and_does_not_finish_its_epoch(rt):
    loader = at.DataLoader(rt, Plain(9, failing(3, error=asyncio.CancelledError)), 2, concurrency=0)
    batches = aiter(loader)
    await anext(batches)
    with pytest.raises(asyncio.CancelledError):
        await anext(batches)
    assert await anext(batches, None) is None and loader.epoch == 0

    stream = (index for index in range(9))
    loader = at.DataLoader(rt, stream, 2, concurrency=0)
    next(iter(loader))
    assert stream.gi_frame is None
    with pytest.raises(ValueError, match="async source"):
        at.DataLoader(rt, Async(1), 1, concurrency=0)


async def test_torch_s_wrappers_may_hold_async_datasets(rt):
    joined = data.ConcatDataset([Async(3), data.Subset(Async(9), [8, 7])])
    assert await epoch(at.DataLoader(rt, data.Subset(joined, [4, 0, 3]), 2)) == [[7, 0], [8]]


def test_a_coroutine_is_not_taken_for_a_sample(rt):
    with pytest.raises(TypeError, match="coroutine"):
        only_batch(rt, Plain(2, Async(2).__getitem__))


def test_a_dataset_may_have_only_getitems(rt):
    class Batches:
        def __len__(self):
            return 2

        def __getitems__(self, indices):
            return indices

    assert values(only_batch(rt, Batches())) == [0, 1]


def test_integers_are_never_rounded(rt):
    ids = [2**63 + 1, 1234567890123456789]
    assert values(only_batch(rt, ids)) == ids
    assert values(only_batch(rt, [ids, ids])) == [ids, ids]
    assert [values(batch) for batch in at.DataLoader(rt, {"id": ids}, 2)] == [{"id": ids}]
    with pytest.raises(ValueError, match="field 'id'.*out of bounds"):
        only_batch(rt, [{"id": 2**63}, {"id": -1}])


def test_what_a_collate_gives_stays_as_it_is_if_it_has_no_array(rt):
    plain = collections.UserDict(ids=[[1, 2], [3]])
    array, kept = only_batch(rt, [1], collate=lambda samples: (np.array(samples), plain))
    assert values(array) == [1] and type(kept) is type(plain) and kept == plain


def test_convert_takes_torch_s_vectors(rt):
    convert = at.Convert(mean=torch.tensor([1.0, 2]), std=torch.tensor([2.0, 4]), axis=0)
    assert values(only_batch(rt, [[3, 10]], convert=convert)) == [[1, 2]]


def test_concurrency_is_the_number_of_samples_under_way(rt):
    together, threads = threading.Barrier(4, timeout=30), set()

    def make(index):
        threads.add(threading.get_ident())
        together.wait()
        return index

    loader = at.DataLoader(rt, Plain(16, make), 8, concurrency=4)
    assert values(list(loader)) == [list(range(8)), list(range(8, 16))]
    assert len(threads) == 4


async def test_async_samples_are_awaited_side_by_side(rt):
    together = asyncio.Barrier(6)

    class Meeting(Plain):
        async def __getitem__(self, index):
            await together.wait()
            return index

    assert len(await epoch(at.DataLoader(rt, Meeting(12), 2, concurrency=6))) == 6


async def test_an_iterator_gives_one_epoch(rt):
    class Stale:
        samples = (index for index in range(2))

        def __iter__(self):
            return self.samples

    for source in iter([0, 1]), iter(Stream(2)), aiter(AsyncStream(2)), Stale():
        loader = at.DataLoader(rt, source, 2)
        assert await epoch(loader) == [[0, 1]]
        with pytest.raises(RuntimeError, match="is spent"):
            await epoch(loader)


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("uneven", ["repeat", "drop", "keep"])
async def test_ranks_share_a_stream(rt, kind, uneven):
    options = {"world_size": 2, "uneven": uneven}
    first, second = [await epoch(at.DataLoader(rt, kind(5), 2, rank=rank, **options)) for rank in range(2)]
    assert first == [[0, 2]] + ([] if uneven == "drop" else [[4]])
    assert second == [[1, 3]] + ([[4]] if uneven == "repeat" else [])


def test_a_stream_has_no_length_and_no_indices(rt):
    with pytest.raises(TypeError, match="no length"):
        len(at.DataLoader(rt, Stream(3), 2))
    for options in {"shuffle": True}, {"sampler": [0]}, {"on_error": print}:
        with pytest.raises(ValueError, match="stream"):
            at.DataLoader(rt, Stream(3), 2, **options)


# PyTorch's own classes


def tensors(count=10):
    return data.TensorDataset(torch.arange(count * 6.0).reshape(count, 2, 3), torch.arange(count))


class Rewinding(data.IterableDataset):
    def __iter__(self):
        self.samples = iter(tensors())
        return self

    def __next__(self):
        return next(self.samples)


@pytest.mark.parametrize("collate", [None, data.default_collate])
@pytest.mark.parametrize(
    "dataset",
    [
        tensors(),
        data.Subset(tensors(), [7, 1, 3, 3, 9]),
        data.ConcatDataset([tensors(3), tensors(6)]),
        data.StackDataset(a=tensors(), b=[f"name {i}" for i in range(10)]),
        data.ChainDataset([Stream(3), Stream(4)]),
        Rewinding(),
    ],
    ids=lambda dataset: type(dataset).__name__,
)
def test_a_torch_dataset_gives_what_torch_gives(rt, dataset, collate):
    loader, expected = (
        at.DataLoader(rt, dataset, 4, collate=collate),
        values(list(data.DataLoader(dataset, 4))),
    )
    assert values(list(loader)) == values(list(loader)) == expected
    assert loader.state_dict()["epoch"] == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda seeded: data.RandomSampler(range(10), generator=seeded),
        lambda seeded: data.SubsetRandomSampler([1, 3, 5, 7, 9], seeded),
        lambda seeded: data.WeightedRandomSampler(range(10), 23, generator=seeded),
        lambda seeded: data.DistributedSampler(range(10), 3, 1),
        lambda seeded: torch.randperm(10, generator=seeded),
    ],
)
def test_a_torch_sampler_sets_the_order(rt, make):
    for source in tensors(), dict(enumerate(tensors().tensors)):
        ours, theirs = (make(torch.Generator().manual_seed(1)) for _ in range(2))
        loader = at.DataLoader(rt, source, 4, sampler=ours)
        reference = data.DataLoader(tensors(), 4, sampler=theirs)
        assert len(loader) == len(reference)
        for number in range(2):
            if hasattr(theirs, "set_epoch"):
                theirs.set_epoch(number)
            assert [values(batch[1]) for batch in loader] == [values(batch[1]) for batch in reference]


def test_a_samplers_keys_need_not_be_numbers(rt):
    assert values(list(at.DataLoader(rt, Plain(0, len), 2, sampler=["a", "bcd", ""]))) == [[1, 3], [0]]


def test_getitems_may_give_a_finished_batch(rt):
    class Whole(Plain):
        def __getitems__(self, indices):
            return torch.tensor([self.make(index) for index in indices]), "tag"

    options = {"collate": lambda batch: batch, "on_error": lambda error: None}
    assert values(list(at.DataLoader(rt, Whole(4, failing(1)), 4, **options))) == [[[0, 2, 3], "tag"]]
    with pytest.raises(ValueError, match="gave a tuple of 2 for 4 indices"):
        list(at.DataLoader(rt, Whole(4), 4))


# Resuming


@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, {"shuffle": True}) for kind in DATASETS]
    + [(kind, {"rank": 1, "world_size": 2}) for kind in STREAMS]
    + [(Plain, {"sampler": range(10, 0, -1), "rank": 1, "world_size": 2})],
)
async def test_every_source_resumes_exactly(rt, kind, options):
    loader, whole, states = at.DataLoader(rt, kind(11), 2, **options), [], []
    async for batch in loader:
        whole.append(values(batch))
        states.append(json.dumps(loader.state_dict()))
    for delivered, state in enumerate(states, 1):
        resumed = at.DataLoader(rt, kind(11), 2, **options)
        resumed.load_state_dict(json.loads(state))
        resumed.set_epoch(0)
        assert await epoch(resumed) == whole[delivered:]
    assert await epoch(resumed) == await epoch(loader)


def test_resuming_fetches_no_earlier_sample(rt):
    loader = at.DataLoader(rt, Plain(10**12, lambda index: index if index > 10**12 - 3 else 1 / 0), 2)
    loader.load_state_dict(loader.state_dict() | {"batch": 10**12 // 2 - 1})
    iter(loader)  # frameworks do this to see whether they can
    assert [values(batch) for batch in loader] == [[10**12 - 2, 10**12 - 1]]


def test_a_state_knows_the_size_of_both_the_data_and_the_sampler(rt):
    state = at.DataLoader(rt, Plain(9), 2, sampler=range(4)).state_dict()
    with pytest.raises(ValueError, match="samples is 9 there and 8 here"):
        at.DataLoader(rt, Plain(8), 2, sampler=range(4)).load_state_dict(state)
    with pytest.raises(ValueError, match="sampler is {'length': 4} there and {'length': 5} here"):
        at.DataLoader(rt, Plain(9), 2, sampler=range(5)).load_state_dict(state)
