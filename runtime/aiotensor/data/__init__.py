"""Loading data sets, and pipelines."""
