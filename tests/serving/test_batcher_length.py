"""`Batcher(length=)`: items of similar length go together, within a bound on rows x longest."""

import asyncio
import math
import random

import pytest

import aiotensor as at
from tests.pipeline.stages import turns
from tests.serving.batchers import Model, outcomes, start


async def batches_of(lengths, max_size):
    model = Model()
    model.gate.set()
    async with at.Batcher(model, max_size, length=lambda item: item) as batcher:
        assert await outcomes(map(batcher, lengths)) == [2 * length for length in lengths]
    return model.batches


@pytest.mark.parametrize(
    ("lengths", "max_size", "expected"),
    [
        ([512, *[4] * 128], 1024, [[512], [4] * 128]),
        ([10, 100, 11, 95, 9], 1000, [[10, 11, 9], [100, 95]]),
        ([30, 33, 31, 32], 99, [[30, 31, 32], [33]]),
        ([10, 20], 1000, [[10], [20]]),
        ([10, 20, 20, 20], 1000, [[10, 20, 20, 20]]),
        ([0, 500, 0, math.inf, 500], 100, [[0, 0], [500], [math.inf], [500]]),
    ],
)
async def test_the_oldest_item_goes_with_those_nearest_in_length(lengths, max_size, expected):
    assert await batches_of(lengths, max_size) == expected


@pytest.mark.parametrize("seed", range(5))
async def test_every_batch_has_the_oldest_item_fits_and_is_mostly_real(seed):
    choose = random.Random(seed)
    lengths = [min(math.ceil(choose.lognormvariate(3.5, 1)), 512) for _ in range(500)]
    batches = await batches_of(lengths, 1024)
    assert len(batches) < 1.5 * sum(lengths) / 1024 + 8
    for batch in batches:
        assert batch[0] == lengths[0]
        assert len(batch) * max(batch) * 0.8 <= sum(batch) and len(batch) * max(batch) <= 1024
        for length in batch:
            lengths.remove(length)


async def test_it_waits_for_company_until_rows_times_longest_is_full():
    model = Model()
    model.gate.set()
    async with at.Batcher(model, 30, length=lambda item: item, max_wait=3600) as batcher:
        tasks = await start(batcher, 10, 9)
        await turns()
        assert not model.batches
        assert await outcomes([*tasks, batcher(8)]) == [20, 18, 16]
    assert model.batches == [[10, 9, 8]]


async def test_callers_who_leave_are_left_out():
    model = Model()
    async with at.Batcher(model, 100, length=lambda item: item) as batcher:

        async def answered_first():
            await batcher(1)
            tasks[1].cancel()  # in the very turn in which the next batch is taken
            tasks[3].cancel()

        running = asyncio.create_task(answered_first())
        await turns()
        tasks = await start(batcher, 10, 50, 10, 10, 11)
        tasks[0].cancel()
        model.gate.set()
        await outcomes([running, *tasks])
    assert model.batches == [[1], [10, 11]]


async def test_a_bad_length_fails_only_its_caller():
    async with at.Batcher(list, 100, length=lambda item: item) as batcher:
        negative, good = await outcomes(map(batcher, [-1, 3]))
    assert "length gave -1" in str(negative) and good == 3


def test_length_and_weight_are_not_both_taken():
    with pytest.raises(ValueError, match="not both"):
        at.Batcher(list, 100, length=len, weight=len)
