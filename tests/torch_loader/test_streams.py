"""Iterable datasets whose iterators outlast an error or a loop, and what a loop leaves behind."""

import gc
import itertools
import weakref

import pytest
from torch.utils import data

from aiotensor.torch import DataLoader


class Stream(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


def test_a_stream_goes_on_after_an_error_and_resumes_beyond_it():
    loader, resumed = (DataLoader(Stream(lambda: map((12).__floordiv__, range(-1, 5))), 1) for _ in range(2))
    batches = iter(loader)
    assert next(batches).item() == -12
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert next(batches).item() == 12
    resumed.load_state_dict(loader.state_dict())
    assert [batch.item() for batch in resumed] == [batch.item() for batch in batches] == [6, 4, 3]


def test_a_generator_that_the_dataset_keeps_serves_the_next_loop():
    endless = (number for number in itertools.count())
    loader = DataLoader(Stream(lambda: endless), 1)
    for first in 0, 2:
        assert [batch.item() for batch in itertools.islice(loader, 2)] == [first, first + 1]
        gc.collect(1)


def test_leaving_a_loop_ends_its_generator_without_the_collector():
    ended = []

    def numbers():
        try:
            yield from itertools.count()
        finally:
            ended.append(True)

    gc.disable()
    try:
        next(iter(DataLoader(Stream(numbers), 2)))
        assert ended
    finally:
        gc.enable()


def test_samples_may_be_arrow_batches():
    record = pytest.importorskip("pyarrow").record_batch({"a": [1]})
    assert list(DataLoader(Stream(lambda: iter([record])), None, collate_fn=lambda it: it)) == [record]


def test_loops_that_overlap_do_not_keep_all_earlier_ones():
    loader, loops = DataLoader(range(10), 2), []
    for _ in range(5):
        batches = iter(loader)  # the last is dropped only now, as under Lightning
        next(batches), next(batches)
        loops.append(weakref.ref(batches._epoch.loop))
    assert [loop() for loop in loops[:3]] == [None] * 3
