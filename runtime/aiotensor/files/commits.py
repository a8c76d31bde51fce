"""The last step of a save to a folder. It blocks, so it runs on a thread."""

import contextlib
import logging
from collections.abc import Mapping

from aiotensor.errors import FormatError
from aiotensor.files.formats import sharded_index
from aiotensor.stores.sources import Location, PendingWrite, write_now

_logger = logging.getLogger("aiotensor")


def replace_checkpoint(folder: Location, shards: Mapping[str, PendingWrite], index: bytes) -> None:
    """Put the shards in place, then their index, and then remove what the old index named.

    Shards have names that no other save uses, so whichever index a reader finds names one whole checkpoint.
    """
    index_location = folder.inside(sharded_index.INDEX_NAME)
    ours_or_old = set(shards)
    try:
        for shard in shards.values():  # a kill most likely comes here, when local shards are still hidden
            shard.flush()
        for shard in shards.values():
            shard.commit()
        ours_or_old |= _shards_in(index_location)
        write_now(index_location.pending_write(index))
        # `from_pretrained` would read this in place of the index.
        with contextlib.suppress(FileNotFoundError):
            single = folder.inside(sharded_index.SINGLE_NAME)
            single.open().close()
            single.remove()
    finally:
        # An index whose writing failed may be in place all the same, so ask the one that is there.
        try:
            for name in ours_or_old - _shards_in(index_location):
                with contextlib.suppress(FileNotFoundError):
                    folder.inside(name).remove()
        except (OSError, FormatError) as error:
            _logger.warning("save: shards that no index names may be left in %s: %s", folder.name, error)


def _shards_in(index: Location) -> set[str]:
    """The safetensors files beside an index that it names. An index that cannot be read is an error."""
    try:
        with contextlib.closing(index.open()) as source:
            text = sharded_index.index_text(source)
    except FileNotFoundError:
        return set()
    try:
        names = sharded_index.parse_index(index, text).shard_of.values()
    except FormatError:
        return set()
    return {name for name in names if name.endswith(".safetensors") and "/" not in name}
