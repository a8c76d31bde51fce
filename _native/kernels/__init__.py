"""Loops over host memory. They take no lock and never touch Python."""
