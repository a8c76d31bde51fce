"""`state_dict` and `load_state_dict`, `sample_rng`, and `async for`."""

import asyncio
import itertools
import json
import multiprocessing
import random
import signal

import numpy as np
import pytest
import torch
from torch.utils import data

import aiotensor as at
from aiotensor.torch import DataLoader
from tests.torch_loader import oracle
from tests.torch_loader.oracle import ORDERS, Numbers, OwnRandom, assert_same, forking, seed_everything
from tests.torch_loader.test_workers import Calling


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def interrupted(make, taken):
    """The state after `taken` batches of a second epoch, and the rest of that epoch."""
    seed_everything(1)
    loader = make()
    list(loader)
    batches = iter(loader)
    torch.rand(3)  # as a second loader would, in a zip()
    for _ in range(taken):
        next(batches)
        torch.rand(3)
    return saved(loader), list(batches), loader


def resumed(make, state):
    seed_everything(2)
    loader = make()
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("order", [order for order in ORDERS if order != "lazy"])
@pytest.mark.parametrize("dataset", [Numbers, oracle.tensors])
def test_a_resume_gives_exactly_the_rest_and_reads_nothing_else(dataset, order):
    def make():
        return DataLoader(
            dataset(), **ORDERS[order](), **({} if order == "batch sampler" else {"batch_size": 4})
        )

    for taken in (1, 2):
        state, rest, _ = interrupted(make, taken)
        loader = resumed(make, state)
        before = torch.get_rng_state()
        assert saved(loader) == state
        assert_same(list(loader), rest)
        assert torch.equal(torch.get_rng_state(), before)
        if dataset is Numbers:
            assert loader.dataset.reads == torch.cat(rest).tolist()
        assert len(list(loader)) == taken + len(rest)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("taken", [0, 1, 5, 6, None])
def test_later_epochs_are_those_of_a_run_that_never_stopped(taken, persistent):
    def make():
        return DataLoader(
            oracle.tensors(), 4, **ORDERS["generator"](), **forking(2, persistent_workers=persistent)
        )

    state, rest, original = interrupted(make, taken or 0)
    if taken is None:
        state = saved(original)
    loader = resumed(make, state)
    if taken is not None:
        assert_same(list(loader), rest)
    assert_same([list(loader), list(loader)], [list(original), list(original)])


def test_a_resumed_loader_can_be_saved_and_resumed():
    def make():
        return DataLoader(oracle.tensors(), 2, shuffle=True, num_workers=2)

    state, rest, _ = interrupted(make, 1)
    for expected in rest:
        loader = resumed(make, state)
        batches = iter(loader)
        assert_same(next(batches), expected)
        state = saved(loader)


def test_with_the_global_generator_restored_even_a_lazy_sampler_goes_on():
    loader = DataLoader(oracle.tensors(), 2, sampler=oracle.Lazy(), num_workers=2)
    batches = iter(loader)
    next(batches)
    state, generator, rest = saved(loader), torch.get_rng_state(), list(batches)
    loader.load_state_dict(state)
    torch.set_rng_state(generator)
    assert_same(list(loader), rest)


def test_an_order_that_cannot_be_drawn_again_is_refused():
    def make():
        return DataLoader(Numbers(), 4, sampler=oracle.Lazy())

    with pytest.raises(RuntimeError, match="sampler gave other items than before"):
        list(resumed(make, interrupted(make, 3)[0]))


@pytest.mark.parametrize("make_generator", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_samplers_own_generator_and_epoch_are_saved(make_generator):
    class Shuffler:
        def __init__(self):
            self.rng, self.epoch = make_generator(), 0

        def __iter__(self):
            self.epoch += 1
            order = list(range(self.epoch, 20))
            self.rng.shuffle(order)
            yield from order

    def make():
        return DataLoader(Numbers(), 4, sampler=Shuffler())

    state, rest, original = interrupted(make, 2)
    loader = resumed(make, state)
    assert_same([list(loader), list(loader)], [rest, list(original)])


@pytest.mark.parametrize("order", ["distributed", "shuffle", "weighted"])
@pytest.mark.parametrize(("announced", "skipped"), [(None, 2), (3, 2), (4, 0)])
def test_announcing_another_epoch_drops_the_place(order, announced, skipped):
    def make():
        return DataLoader(Numbers(), 4, **ORDERS[order]())

    original = make()
    batches = iter(original)
    original.sampler.set_epoch(3)
    next(batches), next(batches)
    loader = resumed(make, saved(original))
    batches = iter(loader)
    if announced is not None:
        loader.sampler.set_epoch(announced)
    assert len(list(batches)) == len(loader) - skipped


def test_state_dict_follows_the_outer_loop():
    loader = DataLoader(Numbers(), 4)
    outer = iter(loader)
    next(outer), next(outer), list(loader), next(iter(loader))
    assert saved(loader)["pass"]["batch"] == 2


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_stream_is_read_through(workers, persistent):
    def make():
        return DataLoader(oracle.Stream(), 2, **forking(workers, persistent_workers=persistent))

    state, rest, _ = interrupted(make, 5)
    if workers:
        assert_same(list(resumed(make, state)), rest)
    else:  # it shares a global generator with the training loop, whose draws are not known
        with pytest.raises(RuntimeError, match="dataset gave other items than before"):
            list(resumed(make, state))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_counts_its_own_epochs_goes_on(workers):
    class Dealt(data.IterableDataset):
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            order, info = np.random.default_rng(self.epoch).permutation(12), data.get_worker_info()
            return iter(order[info.id :: info.num_workers] if info else order)

    def make():
        return DataLoader(Dealt(), 2, **forking(workers, persistent_workers=workers > 0))

    state, rest, original = interrupted(make, 1)
    loader = resumed(make, state)
    assert_same([list(loader), list(loader)], [rest, list(original)])


def test_workers_that_replace_persistent_ones_do_not_repeat_their_draws():
    def make():
        return DataLoader(Calling(lambda _: oracle.noise(), 2), None, **forking(1, persistent_workers=True))

    original = make()
    first, second = list(original), list(resumed(make, saved(original)))
    assert not set(itertools.chain(*first)) & set(itertools.chain(*second))


def test_batches_that_came_out_of_order_are_not_repeated():
    go = multiprocessing.get_context("fork").Event()
    dataset = Calling(lambda index: go.wait() * 0 if index == 0 else index, 12)
    loader = DataLoader(dataset, None, **forking(2, in_order=False))
    batches = iter(loader)
    early = list(itertools.islice(batches, 5))
    state = saved(loader)
    go.set()
    rest = list(resumed(lambda: DataLoader(dataset, None), state))
    assert sorted(early + rest) == list(range(12))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(version=9), "version 9"),
        (lambda state: state.pop("seed"), "damaged.*seed"),
        (lambda state: state["pass"].update(batch=-1), "damaged.*batch"),
        (lambda state: state["pass"]["at_start"].update(torch="torch:AAAA"), "damaged"),
        (lambda state: state["pass"]["loader"].update(batch_size=8), "batch_size is 8 there and 4 here"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, message):
    def make():
        return DataLoader(Numbers(), 4, **ORDERS["generator"]())

    state, loader = interrupted(make, 2)[0], make()
    change(state)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    assert_same(list(loader), list(make()))


def test_after_the_last_batch_the_arguments_may_change():
    state = interrupted(lambda: DataLoader(Numbers(), 4), 6)[0]
    assert len(list(resumed(lambda: DataLoader(Numbers(), 8), state))) == 3


class TestSampleRng:
    def test_it_is_the_same_with_any_workers_and_after_a_resume(self):
        def make(workers=0):
            return DataLoader(data.Subset(OwnRandom(), range(20)), 4, shuffle=True, **forking(workers))

        state, rest, _ = interrupted(make, 2)
        assert_same(list(resumed(make, state)), rest)
        assert_same(list(resumed(lambda: make(2), state)), rest)

    def test_it_differs_by_sample_and_by_epoch(self):
        loader = DataLoader(OwnRandom(), 4, **forking(1, persistent_workers=True))
        drawn = torch.cat([noise for _ in range(2) for _, noise in loader])
        assert len(drawn.unique()) == 2 * oracle.LENGTH

    def test_ranks_together_draw_what_one_would(self):
        def drawn(rank, world_size):
            torch.manual_seed(0)
            sampler = data.DistributedSampler(range(20), world_size, rank)
            return set(DataLoader(OwnRandom(), None, sampler=sampler, collate_fn=tuple))

        assert drawn(0, 2) | drawn(1, 2) == drawn(0, 1)

    def test_getitems_asks_for_each_samples_own(self):
        class Together(Numbers):
            def __getitems__(self, indices):
                return [(index, at.sample_rng(i).random()) for i, index in enumerate(indices)]

        ours = [list(DataLoader(kind(), 4, generator=oracle.seeded())) for kind in (Together, OwnRandom)]
        assert_same(*ours)


class TestAsyncFor:
    @pytest.mark.parametrize(("dataset", "workers"), [("augmented", 0), ("augmented", 1), ("tensors", 2)])
    async def test_it_gives_what_for_gives(self, dataset, workers):
        loader = DataLoader(oracle.DATASETS[dataset](), 8, shuffle=True, **forking(workers))
        seed_everything(3)
        expected = list(loader)
        seed_everything(3)
        assert_same([batch async for batch in loader], expected)

    @pytest.mark.parametrize("workers", [0, 1])
    async def test_waiting_blocks_no_task_and_cancelling_loses_nothing(self, workers):
        go = multiprocessing.get_context("fork").Event()
        loader = DataLoader(Calling(lambda index: go.wait() * index, 3), None, **forking(workers))
        batches = aiter(loader)
        waiting = asyncio.ensure_future(anext(batches))
        await asyncio.sleep(0)
        try:
            with pytest.raises(RuntimeError, match="another task"):
                await anext(batches)
            waiting.cancel()
            await asyncio.wait([waiting])
        finally:
            go.set()
        assert saved(loader)["pass"]["batch"] == 0
        assert [batch async for batch in batches] == [0, 1, 2]

    async def test_closing_ends_a_wait_and_the_workers(self):
        go = multiprocessing.get_context("fork").Event()
        batches = aiter(DataLoader(Calling(lambda index: go.wait()), **forking(1)))
        waiting = asyncio.ensure_future(anext(batches, "ended"))
        await asyncio.sleep(0)
        closing = asyncio.ensure_future(batches.aclose())
        assert await waiting == "ended"
        go.set()
        await closing

    @pytest.mark.parametrize("closes", [False, True])
    async def test_a_new_loop_does_not_wait_for_a_batch_that_was_given_up(self, closes):
        fork = multiprocessing.get_context("fork")
        once, (is_stuck, stuck) = fork.Semaphore(1), fork.Pipe(duplex=False)

        def read(index):
            if once.acquire(False):
                stuck.send(True)
                signal.pause()
            return index

        loader = DataLoader(Calling(read, 3), None, **forking(1, persistent_workers=True))
        batches = aiter(loader)
        waiting = asyncio.ensure_future(anext(batches))
        await asyncio.to_thread(is_stuck.recv)
        while not batches._fetching.running():  # a wait that has not begun is only withdrawn
            await asyncio.sleep(0)
        waiting.cancel()
        await asyncio.wait([waiting])
        if closes:  # in the background, where it must leave the next loop's workers alone
            closing = asyncio.ensure_future(batches.aclose())
            await asyncio.sleep(0)
        assert await anext(aiter(loader)) == 0
        if closes:
            await closing
        assert [batch async for batch in batches] == [1, 2]
        await batches.aclose()
        assert not multiprocessing.active_children()

    async def test_an_error_is_raised_in_its_place(self):
        batches = aiter(DataLoader(Calling(lambda index: 1 // index, 2), None))
        with pytest.raises(ZeroDivisionError):
            await anext(batches)
        assert [batch async for batch in batches] == [1]
