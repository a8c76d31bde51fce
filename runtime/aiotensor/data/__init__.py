"""The data loader: its columns, sources, order, epochs and saved state."""

import sys

# Stored pickles name these modules. The classes that they ask for are all names of the package itself.
_MOVED = "convert images images.image pipeline pipeline.stats tables tables.pad tables.table tables.tokens"
for _moved in _MOVED.split():
    sys.modules[f"{__name__}.{_moved}"] = sys.modules["aiotensor"]
