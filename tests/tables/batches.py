"""Reads whole epochs, to compare them with plain Python's values."""

import numpy as np

import aiotensor as at


def epoch(rt, source, batch_size=4, **options):
    return list(at.DataLoader(rt, source, batch_size, framework="numpy", **options))


def as_list(values):
    return values.tolist() if isinstance(values, np.ndarray) else values


def rows(rt, source, batch_size=4, **options):
    """Each field's values, over all the batches."""
    batches = epoch(rt, source, batch_size, **options)
    if not isinstance(batches[0], dict):
        return [value for batch in batches for value in as_list(batch)]
    return {name: [value for batch in batches for value in as_list(batch[name])] for name in batches[0]}


def padded(lists, value=0, side="right", length=None, multiple=1, truncate=False):
    width = length or -(-max(map(len, lists)) // multiple) * multiple
    kept = [list(items[:width]) for items in lists]
    gaps = [[value] * (width - len(items)) for items in kept]
    return [items + gap if side == "right" else gap + items for items, gap in zip(kept, gaps, strict=True)]


def token_lists(count, longest=9, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 30_000, size).tolist() for size in rng.integers(0, longest + 1, count)]
