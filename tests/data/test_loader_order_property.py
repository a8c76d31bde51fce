"""Random jobs: each epoch has every row once, ranks take equal steps, and a resume changes nothing."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest

import aiotensor as at


class Dataset:
    def __init__(self, size, bad):
        self.size, self.bad = size, bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(index)
        return {"row": index, "draw": at.sample_rng().integers(2**62)}


class AsyncDataset(Dataset):
    async def __getitem__(self, index):
        return super().__getitem__(index)


class Stream:
    def __init__(self, size, bad):
        self.size, self.generator = size, np.random.default_rng(5)

    def __iter__(self):
        return ({"row": row} for row in self.generator.permutation(self.size).tolist())


def columns(size, bad):
    return {"row": np.arange(size), "ids": [[0] * (3 if row in bad else 1 + row % 2) for row in range(size)]}


class Drawn:
    def __init__(self, size):
        self.size, self.generator = size, np.random.default_rng(5)

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(self.generator.permutation(self.size).tolist())


class Sharding:
    """Takes its own share, as DistributedSampler does."""

    epoch = 0

    def __init__(self, size, rank, num_replicas):
        self.size, self.rank, self.num_replicas = size, rank, num_replicas

    def __len__(self):
        return -(-self.size // self.num_replicas)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = np.resize(
            np.random.default_rng(self.epoch).permutation(self.size), len(self) * self.num_replicas
        )
        return iter(order[self.rank :: self.num_replicas].tolist())


class Job:
    def __init__(self, rt, seed):
        self.rt, self.random = rt, (draw := random.Random(seed))
        self.size, self.batch_size, self.ranks = draw.randint(5, 40), draw.randint(1, 5), draw.randint(1, 4)
        self.source = draw.choice([Dataset, AsyncDataset, Stream, columns])
        self.order = (
            "none" if self.source is Stream else draw.choice(["none", "shuffle", "drawn", "sharding"])
        )
        has_errors = self.source is not Stream and draw.random() < 0.5
        self.bad = set(draw.sample(range(self.size), self.size // 3)) if has_errors else set()
        if self.order == "sharding":  # a rank with nothing to read has nothing to keep step with
            self.bad = set(list(self.bad)[: -(-self.size // self.ranks) - 1])
        self.options = {"prefetch": draw.choice([0, 1, 4]), "seed": draw.randrange(100), "framework": "numpy"}
        self.options["concurrency"] = draw.choice([1, 3] if self.source is AsyncDataset else [0, 1, 3])
        if self.source is columns:
            self.options["convert"] = {"ids": at.Pad(length=2)}

    def loader(self, rank):
        options = self.options | ({"on_error": lambda error: None} if self.bad else {})
        if self.order == "sharding":
            options["sampler"] = Sharding(self.size, rank, self.ranks)
        else:
            options |= {"rank": rank, "world_size": self.ranks, "shuffle": self.order == "shuffle"}
            options["sampler"] = Drawn(self.size) if self.order == "drawn" else None
        return at.DataLoader(self.rt, self.source(self.size, self.bad), self.batch_size, **options)

    def unbroken(self, rank, epochs):
        with self.loader(rank) as loader:
            return [list(map(plain, loader)) for _ in range(epochs)]

    def disturbed(self, rank, epochs):
        """With looks, and with stops after which a new loader goes on from the state."""
        draw, loader, done = self.random, self.loader(rank), [[] for _ in range(epochs)]
        while loader.epoch < epochs:
            epoch = loader.epoch
            if draw.random() < 0.3 and next(iter(loader), None) is None:  # the empty rest of an epoch
                continue
            batches, steps = iter(loader), draw.choice([None, 1, 2, 3, 5])
            done[epoch] += (taken := list(map(plain, itertools.islice(batches, steps))))
            if steps is None and draw.random() < 0.5:
                continue
            if len(taken) > 1 and draw.random() < 0.5:
                batches.close()  # as a break does
            state = json.loads(json.dumps(loader.state_dict()))
            loader.close()
            loader = self.loader(rank)
            loader.load_state_dict(state)
        loader.close()
        return done


def plain(batch):
    return {name: values.tolist() for name, values in batch.items()}


@pytest.mark.parametrize("seeds", [range(start, start + 30) for start in range(0, 120, 30)], ids=str)
def test_random_jobs(seeds):
    with at.Runtime("cpu") as rt:
        for seed in seeds:
            job = Job(rt, seed)
            ranks = [job.unbroken(rank, 3) for rank in range(job.ranks)]
            for shares in zip(*ranks, strict=True):
                assert len(set(map(len, shares))) == 1, seed
                seen = Counter(row for batches in shares for batch in batches for row in batch["row"])
                assert set(seen) == set(range(job.size)) - job.bad, seed
                if job.ranks == 1 or not job.bad:  # or else rows stand in for batches that were lost
                    assert seen.total() - len(seen) == (-job.size % job.ranks), seed
            rank = job.random.randrange(job.ranks)
            assert job.disturbed(rank, 3) == ranks[rank], seed
