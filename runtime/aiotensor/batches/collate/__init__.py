"""Turns Python samples into batches."""
