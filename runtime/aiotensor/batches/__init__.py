"""Makes a batch of rows or samples, for both loaders and for `rt.stack`. It knows no order and no source."""
