"""The loader's order, its epochs, its saved state, and the shares of ranks."""

import json

import numpy as np
import pytest

from tests.data.column_loaders import counting, epoch


async def test_order_depends_on_seed_and_epoch_alone(make_runtime):
    one, other = (
        counting(make_runtime(workers=1), 300, 7, shuffle=True),
        counting(make_runtime(), 300, 64, shuffle=True),
    )
    first, second = np.concatenate(await epoch(one)), np.concatenate(await epoch(one))
    other.set_epoch(1)
    assert np.array_equal(np.concatenate(await epoch(other)), second)
    assert not np.array_equal(first, second)
    assert not np.array_equal(
        np.concatenate(await epoch(counting(make_runtime(), 300, 7, shuffle=True, seed=1))), first
    )


@pytest.mark.parametrize("kept", [False, True])
async def test_taking_every_batch_finishes_an_epoch(rt, kept):
    loader, whole = (counting(rt, 20, 4, shuffle=True) for _ in range(2))
    for number in range(3):
        batches = aiter(loader)
        taken = [(await (await anext(batches))["i"].numpy()).tolist() for _ in range(len(loader))]
        assert (loader.epoch, taken) == (number, await epoch(whole))
        if not kept:
            del batches
            assert loader.epoch == number + 1


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"sampler": range(22, -1, -1)}, {"world_size": 2, "rank": 1}]
)
async def test_a_state_counts_delivered_batches_and_resumes_exactly(rt, options):
    loader = counting(rt, 23, 3, **options)
    loader.set_epoch(2)
    whole, states = [], []
    async for batch in loader:
        whole.append((await batch["i"].numpy()).tolist())
        states.append(json.dumps(loader.state_dict()))
    following = await epoch(loader)
    for delivered, state in enumerate(states, 1):
        resumed = counting(rt, 23, 3, **options)
        resumed.load_state_dict(json.loads(state))
        resumed.set_epoch(2)
        assert await epoch(resumed) == whole[delivered:]
        assert await epoch(resumed) == following


async def test_a_stored_version_1_state_gives_the_same_batches(rt):
    loader = counting(rt, 1000, 4, shuffle=True, seed=7)
    loader.load_state_dict(
        json.loads(
            '{"version": 1, "epoch": 3, "batch": 248, "samples": 1000, "batch_size": 4, "shuffle": true,'
            ' "seed": 7, "drop_last": false, "sampler": false, "world_size": 1, "uneven": "repeat"}'
        )
    )
    assert await epoch(loader) == [[147, 551, 422, 428], [459, 8, 163, 533]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples": 11}, "samples is 11 there and 10 here"),
        ({"seed": 5, "batch_size": 3}, "batch_size is 3 there and 2 here; seed is 5"),
        ({"version": 2}, "version 2"),
        ({"batch": 6}, "batch 6 is past the end"),
        ({"epoch": -1}, "epoch must be at least 0"),
    ],
)
def test_another_state_is_refused_with_the_difference(rt, change, message):
    loader = counting(rt, 10, 2)
    before = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(before | change)
    assert loader.state_dict() == before


@pytest.mark.parametrize("count", [2, 9, 10, 11])
@pytest.mark.parametrize("uneven", ["repeat", "drop", "keep"])
@pytest.mark.parametrize("by_sampler", [False, True])
def test_ranks_share_an_epoch(rt, count, uneven, by_sampler):
    options = {"sampler": range(count)} if by_sampler else {"shuffle": True}
    loaders = [counting(rt, count, 2, rank=rank, world_size=3, uneven=uneven, **options) for rank in range(3)]
    ranks = [[batch["i"].numpy().wait().tolist() for batch in loader] for loader in loaders]
    assert list(map(len, ranks)) == list(map(len, loaders))
    seen = [row for batches in ranks for batch in batches for row in batch]
    assert len(seen) == {"repeat": -(-count // 3) * 3, "drop": count // 3 * 3, "keep": count}[uneven]
    assert len(set(seen)) == min(count, len(seen))
    assert uneven == "keep" or len({tuple(map(len, batches)) for batches in ranks}) == 1
