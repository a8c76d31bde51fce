"""A resume is exact or refused, whatever the sampler or the stream draws from, and behind a pipeline."""

import asyncio
import itertools
import json
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

import aiotensor as at
from aiotensor.torch import DataLoader
from tests.torch_loader.oracle import forking


def ours(rt, source, size, **options):
    return at.DataLoader(rt, source, size, framework="numpy", **options)


def stand_in(rt, source, size, **options):
    return DataLoader(source, size, **options)


both_loaders = pytest.mark.parametrize("open_loader", [ours, stand_in])


@pytest.fixture
def cpu():
    with at.Runtime("cpu") as rt:
        yield rt


def rows(batches, count=None):
    return [row for batch in itertools.islice(batches, count) for row in batch.tolist()]


def interrupted(make, taken):
    """A loader that resumes after `taken` batches; the rest of the epoch, unbroken; and its loader."""
    loader, resumed = make(), make()
    batches = iter(loader)
    rows(batches, taken)
    resumed.load_state_dict(json.loads(json.dumps(batches.state_dict())))
    return resumed, rows(batches), loader


class Permuted:
    def __init__(self, permutation):
        self.permutation = permutation

    def __len__(self):
        return 40

    def __iter__(self):
        return iter(self.permutation(40))


@both_loaders
@pytest.mark.parametrize(
    "permutation",
    [lambda n: np.random.permutation(n).tolist(), lambda n: random.sample(range(n), n), torch.randperm],
)
def test_a_sampler_that_draws_from_a_global_generator_resumes(cpu, open_loader, permutation):
    resumed, rest, _ = interrupted(
        lambda: open_loader(cpu, np.arange(40), 4, sampler=Permuted(permutation)), 3
    )
    before = torch.get_rng_state(), random.getstate()
    assert rows(resumed) == rest
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


class Unseeded(data.IterableDataset):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(10_000))


@both_loaders
def test_an_order_that_cannot_be_drawn_again_is_refused(cpu, open_loader):
    sampler = Permuted(lambda n: np.random.default_rng().permutation(10_000)[:n].tolist())
    for source, options in (np.arange(10_000), {"sampler": sampler}), (Unseeded(), {}):
        resumed, _, _ = interrupted(lambda: open_loader(cpu, source, 4, **options), 3)  # noqa: B023
        with pytest.raises(RuntimeError, match="cannot resume in mid-epoch.*To start the epoch again"):
            next(iter(resumed))


def test_the_remedy_of_a_refusal_starts_the_epoch_again(cpu):
    loader = ours(cpu, Unseeded(), 1000)
    batches = iter(loader)
    rows(batches, 3)
    loader.load_state_dict(batches.state_dict() | {"batch": 0})
    assert sorted(rows(loader)) == list(range(10_000))


class Counter(data.IterableDataset):
    """Goes on from where it is, as torchdata's datasets do. Each worker counts its own share."""

    def __init__(self):
        self.next, self.reads = 0, []

    def __iter__(self):
        info = data.get_worker_info()
        while self.next < 20:
            self.reads.append(self.next)
            self.next += 1
            yield self.next - 1 + (100 * info.id if info else 0)
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class StatefulSampler(data.Sampler):
    __init__, __iter__, state_dict, load_state_dict = (
        getattr(Counter, name) for name in ("__init__", "__iter__", "state_dict", "load_state_dict")
    )


@both_loaders
def test_a_stream_with_a_state_is_restored_and_not_read_again(cpu, open_loader):
    streams = []
    resumed, rest, _ = interrupted(lambda: open_loader(cpu, streams.append(Counter()) or streams[-1], 4), 2)
    assert rows(resumed) == rest == streams[1].reads == list(range(8, 20))
    assert rows(resumed) == list(range(20))


def test_each_worker_restores_its_own_copy_of_a_stream():
    resumed, rest, _ = interrupted(lambda: DataLoader(Counter(), 4, **forking(2)), 3)
    assert rows(resumed) == rest and rest[:4] == [104, 105, 106, 107]


@both_loaders
def test_a_sampler_with_a_state_is_restored_and_not_read_again(cpu, open_loader):
    samplers = []

    def make():
        samplers.append(StatefulSampler())
        return open_loader(cpu, np.arange(20), 4, sampler=samplers[-1])

    resumed, rest, _ = interrupted(make, 2)
    assert rows(resumed) == rest == samplers[1].reads == list(range(8, 20))


class Tally:
    """Each sample depends on how many were read before it."""

    calls = 0

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.calls += 1
        return self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@both_loaders
def test_an_indexed_dataset_gets_the_state_of_the_last_batch_delivered(cpu, open_loader):
    resumed, rest, _ = interrupted(lambda: open_loader(cpu, Tally(), 2), 3)
    assert rows(resumed) == rest == list(range(7, 21))


def test_a_dataset_with_a_state_and_several_calls_at_once_has_no_state_to_save(cpu):
    with pytest.raises(RuntimeError, match="concurrency=1"):
        ours(cpu, Tally(), 2, concurrency=2).state_dict()


def test_a_look_gives_a_stream_its_state_back(cpu):
    loader = ours(cpu, Counter(), 4)
    next(iter(loader))
    assert rows(loader) == list(range(20))


def test_a_look_gives_a_sampler_its_draws_back(cpu):
    def make():
        return ours(cpu, np.arange(9), 3, sampler=data.RandomSampler(range(9), generator=torch.Generator()))

    looked = make()
    next(iter(looked))
    assert rows(looked) == rows(make())


def test_a_look_keeps_a_restored_place_of_the_stand_in():
    def make():
        return DataLoader(range(20), 2, shuffle=True, generator=torch.Generator().manual_seed(1))

    resumed, rest, loader = interrupted(make, 3)
    next(iter(resumed))
    assert [rows(resumed), rows(resumed)] == [rest, rows(loader)]


class Shuffled(data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(8).tolist())


def test_persistent_workers_resume_between_epochs():
    loader, resumed = (DataLoader(Shuffled(), 8, **forking(1, persistent_workers=True)) for _ in range(2))
    rows(loader)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert [rows(resumed), rows(resumed)] == [rows(loader), rows(loader)]


@both_loaders
@pytest.mark.parametrize("shuffles", [False, True])
def test_a_hugging_face_stream_resumes_with_every_row(cpu, open_loader, shuffles):
    datasets = pytest.importorskip("datasets")

    def make():
        stream = datasets.Dataset.from_dict({"i": range(200)}).to_iterable_dataset(num_shards=4)
        return open_loader(cpu, stream.shuffle(seed=1, buffer_size=50) if shuffles else stream, 10)

    loader, resumed = make(), make()
    batches = iter(loader)
    seen = rows(batch["i"] for batch in itertools.islice(batches, 7))
    state = json.loads(json.dumps(loader.state_dict()))
    assert ("examples_iterable" in str(state)) is not shuffles
    resumed.load_state_dict(state)
    assert (rest := rows(batch["i"] for batch in resumed)) == rows(batch["i"] for batch in batches)
    assert sorted(seen + rest) == sorted(rows(batch["i"] for batch in resumed)) == list(range(200))


def fail_on_30(batch):
    if batch[0] == 30:
        raise KeyError
    return batch.tolist()


PIPELINES = {
    "map": lambda loader: at.Pipeline(loader).map(lambda batch: batch.tolist(), 2).prefetch(3),
    "batch": lambda loader: at.Pipeline(loader).batch(2).map(lambda pair: np.concatenate(pair).tolist()),
    "skipping": lambda loader: at.Pipeline(loader).map(fail_on_30, 2, on_error=lambda error: None),
    "nested": lambda loader: at.Pipeline(at.Pipeline(loader).prefetch(4)).map(lambda batch: batch.tolist()),
    "plain iterator": lambda loader: at.Pipeline(iter(loader)).map(lambda batch: batch.tolist()),
}


@both_loaders
@pytest.mark.parametrize("shape", PIPELINES)
async def test_behind_a_pipeline_the_state_counts_what_has_left_it(cpu, open_loader, shape):
    loader, written, states = open_loader(cpu, np.arange(100), 10), [], []
    async for result in PIPELINES[shape](loader):
        await asyncio.sleep(0)
        written.append(result)
        states.append(loader.state_dict())
    for count, state in enumerate(states[:-1], 1):
        resumed = open_loader(cpu, np.arange(100), 10)
        resumed.load_state_dict(state)
        assert [result async for result in PIPELINES[shape](resumed)] == written[count:]
    assert len(rows(loader)) == 100


@both_loaders
async def test_a_break_out_of_a_pipeline_keeps_the_place_of_its_consumer(cpu, open_loader):
    loader, resumed = (open_loader(cpu, np.arange(50), 10) for _ in range(2))
    async with at.Pipeline(loader).prefetch(10) as pipeline:
        async for batch in pipeline:
            if batch[0] == 10:
                break
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == list(range(20, 50))


@both_loaders
async def test_behind_a_wrapper_in_a_pipeline_only_the_wrapper_gets_a_state(cpu, open_loader):
    loader, resumed = (open_loader(cpu, np.arange(50), 10) for _ in range(2))
    states = []
    async for state in at.Pipeline(loader.state_dict() for _ in loader).prefetch(10):
        states.append(state)
        with pytest.raises(RuntimeError, match="through a wrapper"):
            loader.state_dict()
    for state, rest in (states[1], range(20, 50)), (loader.state_dict(), range(50)):
        resumed.load_state_dict(state)
        assert rows(resumed) == list(rest)


def test_a_stream_may_give_the_state_of_a_loader_inside_it(cpu):
    class Around:
        def __init__(self):
            self.inner = ours(cpu, np.arange(12), 1)
            self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict

        def __iter__(self):
            return (int(batch[0]) for batch in self.inner)

    loader, resumed = (ours(cpu, Around(), 3) for _ in range(2))
    states = [loader.state_dict() for _ in loader]
    for state, rest in (states[1], range(6, 12)), (loader.state_dict(), range(12)):
        resumed.load_state_dict(state)
        assert rows(resumed) == list(rest)


@both_loaders
async def test_behind_an_unordered_pipeline_there_is_no_state(cpu, open_loader):
    loader = open_loader(cpu, np.arange(50), 10)
    async with at.Pipeline(loader).map(len, 2, ordered=False) as pipeline:
        await anext(results := aiter(pipeline))
        with pytest.raises(RuntimeError, match="ordered=False"):
            loader.state_dict()
        await results.aclose()


@pytest.mark.parametrize("options", [{"concurrency": 0}, {}], ids=["ours", "stand_in"])
async def test_a_batch_that_comes_after_its_pipeline_has_stopped_does_not_count(cpu, options):
    is_read, may_return = threading.Event(), threading.Event()

    class Gated(list):
        def __getitem__(self, index):
            if index == 3:
                is_read.set()
                may_return.wait()
            return index

    loader, resumed = ((ours if options else stand_in)(cpu, Gated(range(6)), 1, **options) for _ in range(2))
    results = aiter(at.Pipeline(Plainly(loader)).prefetch(5))
    await anext(results), await anext(results)
    await asyncio.to_thread(is_read.wait)
    closing = asyncio.create_task(results.aclose())
    for _ in range(5):
        await asyncio.sleep(0)
    may_return.set()
    await closing
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == [2, 3, 4, 5]


class Plainly:
    """Has a pipeline read a loader with plain `for`, on a thread."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def test_a_rank_with_a_batch_fewer_resumes_in_the_same_epoch_as_the_others(cpu):
    ranks = [ours(cpu, np.arange(9), 2, rank=rank, world_size=2, uneven="keep") for rank in range(2)]
    rows(ranks[0], 2)
    state = ranks[0].state_dict()
    for loader in ranks:
        loader.load_state_dict(state)
    assert [(loader.epoch, rows(loader), loader.epoch) for loader in ranks] == [(0, [8], 1), (0, [], 1)]


async def test_a_look_has_stopped_drawing_before_the_next_loop_begins(cpu):
    is_held, may_draw = threading.Event(), threading.Event()

    class Drawing:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __iter__(self):
            for step in range(4):
                if step == 1 and not is_held.is_set():
                    is_held.set()
                    may_draw.wait()
                yield int(self.rng.integers(1000))

    loader = ours(cpu, np.arange(1000), 1, sampler=Drawing())
    look = aiter(loader)
    await anext(look)
    await asyncio.to_thread(is_held.wait)
    del look
    batches = aiter(loader)
    first = asyncio.ensure_future(anext(batches))
    await asyncio.sleep(0)
    may_draw.set()
    assert rows([await first] + [batch async for batch in batches]) == list(Drawing())
