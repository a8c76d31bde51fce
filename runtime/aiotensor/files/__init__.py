"""Loading and saving tensor files.

A load opens its path through `stores`, and goes down this list. A save uses the same formats.

    formats/    parse a source's header into `entries`, each a region of the file
    manifest    the names in a checkpoint, and the tree that they make up
    plan        where each tensor goes: `into`, `slices`, `dtype`
    transfer    moves the bytes, with `decoding` for what cannot be read in place

`saving` turns the `contents` of a tree into files; `commits` replaces a folder's checkpoint.
"""

from aiotensor.files.loading import describe, load, load_blocking, load_metadata, loads
from aiotensor.files.saving import dumps, save

__all__ = ["describe", "dumps", "load", "load_blocking", "load_metadata", "loads", "save"]
