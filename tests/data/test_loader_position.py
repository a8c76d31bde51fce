"""Where a loader is when loops nest or stop early, and what its saved state restores."""

import itertools
import json

import numpy as np
import pytest

import aiotensor as at
from tests.data.column_loaders import counting


def place(loader):
    state = loader.state_dict()
    return state["epoch"], state["batch"]


def rows(batches, count=None):
    return [batch["i"].numpy().wait().tolist() for batch in itertools.islice(batches, count)]


INNER_LOOPS = {
    "whole": list,
    "part": lambda loader: rows(loader, 7),
    "every batch": lambda loader: rows(loader, len(loader)),
    "one batch": lambda loader: rows(loader, 1),
}


@pytest.mark.parametrize("reshuffle", ["finished", "always"])
@pytest.mark.parametrize("inner", INNER_LOOPS)
def test_state_dict_follows_the_outer_loop(rt, inner, reshuffle):
    loader = counting(rt, 12, 1, shuffle=True, reshuffle=reshuffle)
    for delivered, _ in enumerate(loader, 1):
        if delivered in (2, 3, 9):
            INNER_LOOPS[inner](loader)
        assert place(loader) == (0, delivered)
    # Of three looks, the first moves nothing.
    assert place(loader) == (1 if reshuffle == "finished" else 3 if inner == "one batch" else 4, 0)


def test_inner_loops_cost_no_epoch_if_the_user_counts_them(rt):
    loader = counting(rt, 6, 1)
    for epoch in range(3):
        loader.set_epoch(epoch)
        for delivered, _ in enumerate(loader, 1):
            if delivered == 3:
                list(loader)
                assert "next_epoch" not in loader.state_dict()
        assert place(loader) == (epoch + 1, 0)


def test_a_resume_does_not_repeat_the_epochs_that_inner_loops_used(rt):
    loader, resumed = (counting(rt, 12, 2, shuffle=True) for _ in range(2))
    outer = iter(loader)
    rows(outer, 2), list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert [rows(resumed), rows(resumed)] == [rows(outer), rows(loader)]


def test_a_loop_that_breaks_after_an_inner_pass_keeps_its_place(rt):
    loader = counting(rt, 12, 1)
    for delivered, _ in enumerate(loader, 1):
        if delivered == 5:
            list(loader)
            break
    assert place(loader) == (0, 5)


def test_with_two_loops_open_only_the_iterators_know_their_places(rt):
    loader = counting(rt, 12, 2)
    first, second = iter(loader), iter(loader)
    rows(first, 3), rows(second, 2)
    with pytest.raises(RuntimeError, match=r"more than one loop.*batches.state_dict\(\)"):
        loader.state_dict()
    assert (place(first), place(second)) == ((0, 3), (1, 2))
    first.close()
    assert place(loader) == (1, 2)


def test_a_forgotten_iterator_does_not_go_on_answering_for_the_loader(rt):
    loader = counting(rt, 12, 2)
    forgotten = iter(loader)
    rows(forgotten, 2), list(loader), list(loader)
    with pytest.raises(RuntimeError, match="Close the iterator"):
        loader.state_dict()
    del forgotten
    assert loader.epoch == 3


def test_a_kept_iterator_with_one_batch_does_not_hide_a_later_loop(rt):
    loader = counting(rt, 12, 2)
    kept = iter(loader)
    next(kept)
    assert place(loader) == (0, 1)
    assert [place(loader) for _ in loader] == [(1, delivered) for delivered in range(1, 7)]
    assert place(loader) == (2, 0)


def test_a_look_moves_nothing(rt):
    loader, reference = (counting(rt, 20, 4, shuffle=True) for _ in range(2))
    for _ in range(2):
        before = loader.state_dict()
        next(iter(loader))
        assert loader.state_dict() == before
        assert rows(loader) == rows(reference)


def test_a_look_keeps_a_restored_place(rt):
    loader, resumed = (counting(rt, 20, 2, shuffle=True) for _ in range(2))
    batches = iter(loader)
    rows(batches, 4)
    resumed.load_state_dict(loader.state_dict())
    next(iter(resumed))
    assert rows(resumed) == rows(batches)


def test_a_program_that_only_looks_gets_new_batches(rt):
    loader = counting(rt, 1000, 4, shuffle=True)
    looks = [str(rows(loader, 1)) for _ in range(6)]
    assert looks[0] == looks[1] and len(set(looks)) == 5


def test_a_state_after_a_break_resumes_at_the_next_batch(rt):
    loader, resumed, reference = (counting(rt, 20, 2, shuffle=True) for _ in range(3))
    rows(loader, 3)
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == rows(reference)[3:]
    assert rows(loader) == rows(resumed) == rows(reference)


def test_a_state_at_the_last_batch_skips_neither_an_epoch_nor_its_end(rt):
    loader, resumed = (counting(rt, 6, 2, shuffle=True) for _ in range(2))
    *_, state = [loader.state_dict() for _ in loader]
    resumed.load_state_dict(state)
    following = rows(loader)
    assert rows(resumed) == following
    resumed.load_state_dict(state)
    assert [(epoch, rows(resumed)) for epoch in range(resumed.epoch, 2)] == [(0, []), (1, following)]
    resumed.load_state_dict(state)
    resumed.set_epoch(0)  # as a loop that keeps its own count does
    assert rows(resumed) == [] and resumed.epoch == 1


@pytest.mark.parametrize("taken", [1, 3])
def test_set_epoch_goes_to_the_start_whatever_loop_is_kept(rt, taken):
    loader = counting(rt, 6, 2)
    batches = iter(loader)
    rows(batches, taken)
    loader.set_epoch(0)
    assert place(loader) == (0, 0)
    del batches
    assert place(loader) == (0, 0)


def test_each_short_loop_has_an_epoch_of_its_own(rt):
    loader, reference = (
        counting(rt, 50, 5, shuffle=True),
        counting(rt, 50, 5, shuffle=True),
    )
    for epoch in range(4):
        iter(loader)  # frameworks do this to see whether they can
        assert loader.epoch == epoch
        assert rows(loader, 2) == rows(reference)[:2]
    loader.set_epoch(1), reference.set_epoch(1)
    assert [rows(loader), rows(loader)] == [rows(reference), rows(reference)]


def test_a_state_resumes_in_mid_epoch(rt):
    loader, resumed = (counting(rt, 20, 4, shuffle=True) for _ in range(2))
    batches = iter(loader)
    rows(batches, 2)
    resumed.load_state_dict(loader.state_dict())
    assert [rows(resumed), rows(resumed)] == [rows(batches), rows(loader)]


def test_reshuffle_finished_starts_an_unfinished_epoch_again(rt):
    loader = counting(rt, 50, 5, shuffle=True, reshuffle="finished")
    assert len({str(rows(loader, 2)) for _ in range(6)}) == 1
    assert rows(loader) != rows(loader)


class Underestimated:
    def __len__(self):
        return 4

    def __iter__(self):
        return ({"i": index} for index in range(10))


def test_only_its_end_ends_the_epoch_of_a_stream(rt):
    loader, resumed = (at.DataLoader(rt, Underestimated(), 1) for _ in range(2))
    rows(loader, 4)
    assert place(loader) == (0, 4)
    rows(loader, 7)
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == [[7], [8], [9]]
    assert resumed.epoch == 2


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"weights": np.arange(48)}, {"sampler": range(47, -1, -1)}]
)
def test_a_state_resumes_on_another_number_of_ranks(rt, options):
    before = [counting(rt, 48, 6, rank=rank, world_size=2, **options) for rank in range(2)]
    loops = list(map(iter, before))
    assert len(rows(loops[0], 1)) == len(rows(loops[1], 1)) == 1
    state = before[0].state_dict()
    expected = [sorted(a + b) for a, b in zip(*map(rows, loops), strict=True)]
    after = [counting(rt, 48, 4, rank=rank, world_size=3, **options) for rank in range(3)]
    for loader in after:
        loader.load_state_dict(state)
    assert [sorted(a + b + c) for a, b, c in zip(*map(rows, after), strict=True)] == expected
    with pytest.raises(ValueError, match="only if their product does not"):
        counting(rt, 48, 4, rank=0, world_size=2, **options).load_state_dict(state)


class NumpySampler:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.generator.permutation(12))


def torch_sampler(seed):
    torch = pytest.importorskip("torch")
    return torch.utils.data.RandomSampler(range(12), generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("make", [NumpySampler, torch_sampler])
def test_the_generator_of_a_sampler_is_saved(rt, make):
    loader, batches, states = counting(rt, 12, 4, sampler=make(1)), [], []
    for _ in range(3):
        for batch in loader:
            batches += rows([batch])
            states.append((len(batches), json.dumps(loader.state_dict())))
        states.append((len(batches), json.dumps(loader.state_dict())))
    for delivered, state in states:
        resumed = counting(rt, 12, 4, sampler=make(2))
        resumed.load_state_dict(json.loads(state))
        assert [row for _ in range(resumed.epoch, 3) for row in rows(resumed)] == batches[delivered:]


def test_a_state_with_a_generator_that_the_sampler_lacks_is_refused(rt):
    sampler = NumpySampler(1)
    state = counting(rt, 12, 4, sampler=sampler).state_dict() | {"batch": 1}
    sampler.generator = None
    loader = counting(rt, 12, 4, sampler=sampler)
    with pytest.raises(ValueError, match="its sampler had the generator"):
        loader.load_state_dict(state)
    assert place(loader) == (0, 0)
