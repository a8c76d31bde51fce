"""Parquet and Arrow files, data frames, and Hugging Face datasets."""
