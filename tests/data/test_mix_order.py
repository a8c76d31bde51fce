"""The order of a Mix: its shares, its passes over each source, and how it resumes."""

import itertools
import json
import pickle
import random
from fractions import Fraction

import numpy as np
import pytest

import aiotensor as at
from aiotensor._native.loader.mixing import MixOrder
from aiotensor._native.loader.order import SampleOrder

APART = 10**6  # a row's value is its source's number times this, plus its own


@pytest.fixture
def cpu(make_runtime):
    return make_runtime("cpu")


def numbered(sizes):
    return [number * APART + np.arange(size) for number, size in enumerate(sizes)]


def open_loader(rt, sizes, weights=None, batch_size=4, length=None, **options):
    mix = at.Mix(numbered(sizes), weights, length=length)
    return at.DataLoader(rt, mix, batch_size, framework="numpy", **{"shuffle": True} | options)


def take(loader, batches):
    """The next batches, over as many epochs as that needs, and the state after them."""
    taken = []
    while True:
        for batch in loader:
            taken.append(batch.tolist())
            if len(taken) == batches:
                return taken, json.loads(json.dumps(loader.state_dict()))


def take_on_ranks(rt, sizes, weights, length, world_size, batch_size, batches, state=None):
    """The rows of all ranks, side by side, and the state that all of them then have."""
    shares, states = [], []
    for rank in range(world_size):
        with open_loader(rt, sizes, weights, batch_size, length, rank=rank, world_size=world_size) as loader:
            if state is not None:
                loader.load_state_dict(state)
            share, after = take(loader, batches)
        shares.append(share)
        states.append(after)
    assert states == states[:1] * world_size
    return [row for step in zip(*shares, strict=True) for batch in step for row in batch], states[0]


def check_shares(rows, weights):
    """Every run is within two rows of its share if the lead over that share varies by less."""
    sources, total = np.array(rows) // APART, sum(Fraction(str(weight)) for weight in weights)
    for number, weight in enumerate(weights):
        share = float(Fraction(str(weight)) / total)
        lead = np.append(0, np.cumsum(sources == number)) - share * np.arange(len(rows) + 1)
        assert np.ptp(lead) < 2
        assert weight or number not in sources


def check_passes(rows, sizes):
    for number, size in enumerate(sizes):
        own = [row % APART for row in rows if row // APART == number]
        for start in range(0, len(own), size):
            one_pass = own[start : start + size]
            assert len(set(one_pass)) == len(one_pass) and max(one_pass) < size


def random_weights(rng, count):
    kinds = [lambda: rng.randint(0, 9), rng.random, lambda: 10 ** rng.uniform(-4, 0), lambda: 1]
    weights = [draw() for draw in [rng.choice(kinds)] * count]
    weights[rng.randrange(count)] += rng.choice([0.01, 1, count])
    return weights


@pytest.mark.parametrize("seed", range(30))
def test_any_run_has_the_shares_and_no_row_comes_again_before_all(cpu, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 2, 7, 100, 300, 900]) for _ in range(rng.choice([1, 2, 3, 10, 60]))]
    weights = random_weights(rng, len(sizes))
    rows, _ = take_on_ranks(cpu, sizes, weights, rng.choice([None, 333]), rng.randint(1, 2), 50, 100)
    check_shares(rows, weights)
    check_passes(rows, sizes)


@pytest.mark.parametrize("seed", range(30))
def test_seeking_gives_what_going_through_does(seed):
    rng = random.Random(seed)
    weights = [rng.choice([0, 1, 1, 3, rng.randint(1, 50), rng.randint(1, 900)]) for _ in range(seed % 12)]
    weights.append(rng.randint(1, 200))
    order = MixOrder([5] * len(weights), weights, [0] * len(weights), False, 0)
    _, counts = order.take(SampleOrder(0), 0, 1500, 1, 0, 1)
    for clock, expected in enumerate(counts, 1):
        order.seek(clock)
        assert order.counts() == expected


@pytest.mark.parametrize("seed", range(15))
def test_a_state_resumes_on_other_ranks_and_batch_sizes_with_the_same_rows(cpu, seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 400) for _ in range(rng.randint(1, 5))]
    mix, rows, state = (sizes, random_weights(rng, len(sizes)), rng.choice([None, 1, 24, 50])), [], None
    for _ in range(5):
        more, state = take_on_ranks(
            cpu, *mix, rng.randint(1, 3), rng.randint(1, 8), rng.randint(1, 12), state
        )
        rows += more
    assert rows == take_on_ranks(cpu, *mix[:2], len(rows), 1, len(rows), 1)[0]


@pytest.mark.parametrize("seed", range(15))
def test_a_state_resumes_under_other_weights(cpu, seed):
    rng = random.Random(seed)
    sizes, rows, state = [rng.randint(1, 300) for _ in range(rng.randint(2, 6))], [], None
    length, lengths = rng.choice([None, 48]), set()
    for _ in range(4):
        weights, stage = random_weights(rng, len(sizes)), []
        for world_size in rng.sample([1, 2, 3], 2):
            batches = rng.randint(1, 20)
            more, state = take_on_ranks(
                cpu, sizes, weights, length, world_size, 12 // world_size, batches, state
            )
            stage += more
        check_shares(stage, weights)
        rows += stage
        lengths.add(len(json.dumps(state)))
    check_passes(rows, sizes)
    assert max(lengths) < 600


def test_by_default_an_epoch_has_every_row_once(cpu):
    loader = open_loader(cpu, [30, 0, 3, 7])
    epochs = [np.concatenate(list(loader)).tolist() for _ in range(2)]
    assert len(loader) == 10 and epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == np.concatenate(numbered([30, 0, 3, 7])).tolist()


def test_without_shuffle_each_source_comes_in_its_order(cpu):
    loader = open_loader(cpu, [3, 5], [0.75, 0.25], length=7, shuffle=False)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, APART], [0, 1, 2, APART + 1]]


def test_sources_and_seeds_shuffle_differently(cpu):
    rows = [np.concatenate(list(open_loader(cpu, [500, 500], seed=seed))) % APART for seed in (0, 1)]
    assert len({tuple(epoch[source::2]) for epoch in rows for source in (0, 1)}) == 4


@pytest.mark.parametrize("weights", [[7, 3], [70.0, 30.0], np.float32([0.7, 0.3]), [Fraction(7, 3), 1]])
def test_weights_count_by_their_proportion(cpu, weights):
    assert take(open_loader(cpu, [9, 9], weights), 9) == take(open_loader(cpu, [9, 9], [0.7, 0.3]), 9)


def test_weights_that_are_rounded_survive_a_pickle(cpu):
    mix = at.Mix(numbered([5, 5, 5]), [1 / 3, 1 / 7, 1e-30])
    first, second = (at.DataLoader(cpu, copy, 4) for copy in (mix, pickle.loads(pickle.dumps(mix))))
    assert first.state_dict() == second.state_dict()


def test_set_epoch_goes_to_that_part_of_the_order(cpu):
    loader = open_loader(cpu, [11, 5, 300], [0.6, 0.39, 0.01], length=10)
    epochs = [[batch.tolist() for batch in loader] for _ in range(40)]
    for epoch in (33, 2, 2, 0, 39):
        loader.set_epoch(epoch)
        assert take(loader, 3)[0] == epochs[epoch]
    loader.set_epoch(2**63)
    with pytest.raises(ValueError, match="is past them"):
        next(iter(loader))


def test_a_look_moves_nothing_and_each_iterator_has_its_own_state(cpu):
    expected, _ = take(open_loader(cpu, [20, 20], [3, 1]), 6)
    loader = open_loader(cpu, [20, 20], [3, 1])
    assert next(iter(loader)).tolist() == expected[0]
    batches = iter(loader)
    assert [batch.tolist() for batch in itertools.islice(batches, 3)] == expected[:3]
    assert len(list(loader)) == 10
    resumed = open_loader(cpu, [20, 20], [3, 1])
    resumed.load_state_dict(batches.state_dict())
    assert next(iter(resumed)).tolist() == expected[3]
    resumed.set_epoch(0)
    assert take(resumed, 3)[0] == expected[3:]


def test_new_weights_hold_from_the_end_of_an_epoch_and_going_back_forgets_the_old(cpu):
    first = open_loader(cpu, [8, 8], [1, 0], length=12, shuffle=False)
    list(first)
    second = open_loader(cpu, [8, 8], [1, 1], length=12, shuffle=False)
    second.load_state_dict(first.state_dict())
    third = open_loader(cpu, [8, 8], [1, 1], length=12, shuffle=False)
    third.load_state_dict(second.state_dict())
    assert third.epoch == 1 and take(third, 2)[0][0] == [4, APART, 5, APART + 1]
    third.set_epoch(0)
    assert take(third, 2)[0][0] == [0, APART, 1, APART + 1]


def test_a_state_whose_batch_is_set_to_0_starts_its_epoch_again(cpu):
    loader = open_loader(cpu, [9, 3], [1, 2])
    batches, state = take(loader, 5)
    loader.load_state_dict(state | {"batch": 0})
    assert take(loader, 2)[0] == batches[3:]


def test_ten_billion_windows_are_reached_at_once(cpu, tmp_path):
    for name in "ab":
        with open(tmp_path / f"{name}.bin", "wb") as file:
            file.truncate(2 * (5 * 10**9 + 3))
    mix = at.Mix([at.Tokens(tmp_path / f"{name}.bin", 4, stride=1) for name in "ab"], [0.7, 0.3])
    loader = at.DataLoader(cpu, mix, 10, shuffle=True, framework="numpy")
    loader.set_epoch(1000)
    _, state = take(loader, 2)
    assert len(mix) == 10**10 and state["mix_state"]["since"] == [7 * 10**12 + 14, 3 * 10**12 + 6]


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([6, 10], {}, r"source_sizes': \[10, 6\].* there and .*\[6, 10\]"),
        ([10, 6, 1], {}, "source_sizes"),
        ([10, 6], {"length": 8}, "'length': 16.* there and .*'length': 8"),
        ([10, 6], {"seed": 1}, "seed is 0 there and 1 here"),
    ],
)
def test_a_state_from_other_sources_is_refused(cpu, sizes, options, message):
    _, state = take(open_loader(cpu, [10, 6]), 2)
    with pytest.raises(ValueError, match=message):
        open_loader(cpu, sizes, **options).load_state_dict(state)


def test_a_mix_and_a_plain_loader_refuse_each_other_s_states(cpu):
    loaders = open_loader(cpu, [10, 6]), at.DataLoader(cpu, np.arange(16), 4, shuffle=True)
    for one, other in itertools.permutations(loaders):
        with pytest.raises(ValueError, match="of another loader: mix is"):
            one.load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"since": [8]},
        {"since": [8, 0]},
        {"weights": [0, 0]},
        {"before": [-1, 0]},
        {"start": "0"},
    ],
)
def test_a_damaged_state_changes_nothing(cpu, change):
    batches, state = take(loader := open_loader(cpu, [10, 6]), 2)
    loader.set_epoch(0)
    with pytest.raises(ValueError, match=r"the Mix's state (is damaged|has version 2)"):
        loader.load_state_dict(state | {"mix_state": state["mix_state"] | change})
    assert take(loader, 2)[0] == batches


def test_the_loader_s_weights_and_sampler_are_refused(cpu):
    with pytest.raises(ValueError, match="give the weights of its sources to Mix"):
        at.DataLoader(cpu, at.Mix(numbered([2, 2])), 2, weights=[1, 1])
    with pytest.raises(ValueError, match="takes no range"):
        open_loader(cpu, [2, 2], sampler=range(4))


@pytest.mark.torch
def test_a_distributed_sampler_gives_its_rank_shuffle_and_epoch(cpu):
    from torch.utils.data import DistributedSampler

    mix = at.Mix(numbered([30, 10]), [1, 1])
    sampler = DistributedSampler(mix, num_replicas=2, rank=1, seed=5)
    loader = at.DataLoader(cpu, mix, 4, sampler=sampler, framework="numpy")
    plain = open_loader(cpu, [30, 10], [1, 1], rank=1, world_size=2, seed=5)
    assert take(loader, 8) == take(plain, 8)
    sampler.set_epoch(7)
    plain.set_epoch(7)
    assert take(loader, 8) == take(plain, 8)
