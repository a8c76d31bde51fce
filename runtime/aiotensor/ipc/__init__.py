"""Passing tensors between processes: shared memory, and the channel that is built on it."""
