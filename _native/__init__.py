"""Mechanism: memory, ordering and threads. Nothing here is public."""
