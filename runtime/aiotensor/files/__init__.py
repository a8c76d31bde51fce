"""Loading and saving tensor files.

A load opens its path through `stores`, and `stages` takes it down this list, on the loop of `background`:

    formats/    parse a source's header into `entries`, each a region of a file
    manifest    the names in a checkpoint, and the tree that they make up
    matching    pairs that tree with `into` and `like`; `live` restores objects
    plan        where each tensor goes, as a list of `reads`
    transfer    moves the bytes, with `decoding` for what cannot be read in place

`saving` turns the `contents` of a tree into files, with the other `ranks` if it has DTensors, and `commits`
puts them in place.
"""

from aiotensor.files.loading import describe, load, load_blocking, load_metadata, loads
from aiotensor.files.saving import dumps, save

__all__ = ["describe", "dumps", "load", "load_blocking", "load_metadata", "loads", "save"]
