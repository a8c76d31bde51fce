"""The last step of a save: putting a file, or a folder's checkpoint, in place of the old one. It blocks."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping

from aiotensor.errors import FormatError
from aiotensor.files.formats import sharded_index
from aiotensor.stores import leftovers
from aiotensor.stores.local import LocalPath
from aiotensor.stores.sources import Location, PendingWrite, write_now
from aiotensor.threads import map_on_threads

_OUR_SHARD = re.compile(rf"model-({leftovers.TOKEN})-\d+-of-\d+\.safetensors")
_ANY_SHARD = re.compile(r"model(-.*)?\.safetensors")
_MOST_WRITERS = 4  # threads, each with a file of its own

_logger = logging.getLogger("aiotensor")


def new_shard_names(count: int) -> list[str]:
    """Names that no other save uses, so that whichever index a reader finds names one whole checkpoint."""
    token = leftovers.new_token()
    return [f"model-{token}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def prepare_folder(folder: Location) -> str | None:
    """Make a local folder. Returns the old checkpoint's file whose permissions the new files take."""
    if not isinstance(folder, LocalPath):
        return None
    os.makedirs(folder.name, exist_ok=True)
    with contextlib.suppress(PermissionError):
        for name in filter(_ANY_SHARD.fullmatch, os.listdir(folder.name)):
            return folder.inside(name).name
    return None


class NewFile:
    """`folder` is the one that it is in, if that is on this machine."""

    def __init__(self, file: PendingWrite, folder: str | None) -> None:
        self._file, self._folder = file, folder
        self.discard = file.discard

    def commit(self) -> None:
        if self._folder is not None:
            leftovers.remove_dead_temporaries(self._folder)  # first, since the disk may need the room
        write_now(self._file)


class NewCheckpoint:
    def __init__(
        self, folder: Location, shards: Mapping[str, PendingWrite], index: bytes, mode_from: str | None
    ) -> None:
        self._folder, self._shards, self._index, self._mode_from = folder, shards, index, mode_from

    def commit(self) -> None:
        remove_leftovers(self._folder)
        shards = list(self._shards.values())
        with replacing_index(self._folder, self._shards, self._index, self._mode_from):
            # A kill most likely comes here, when local shards are still hidden.
            map_on_threads(lambda shard: shard.flush(), shards, _MOST_WRITERS)
            for shard in shards:
                shard.commit()
        # If another process replaces this index unseen, as ranks that all save do, the next save cleans up.
        for token in {own[1] for name in self._shards if (own := _OUR_SHARD.fullmatch(name))}:
            leftovers.note_finished(token)

    def discard(self) -> None:
        for shard in self._shards.values():
            shard.discard()


@contextlib.contextmanager
def replacing_index(
    folder: Location, shards: Iterable[str], index: bytes, mode_from: str | None
) -> Iterator[None]:
    """The block puts `shards` in place. Then their index follows, and what the old index named is removed.

    After a failure, the new shards are removed instead.
    """
    location = folder.inside(sharded_index.INDEX_NAME)
    unwanted = set(shards)
    may_be_in_place = False
    try:
        yield
        old: set[str] = set()
        with contextlib.suppress(PermissionError):  # S3's answer for a missing key, if we may not list
            old = _shards_in(location)
        may_be_in_place = True
        if isinstance(location, LocalPath) and not os.path.exists(location.name):
            write_now(location.pending_write(index, mode_from))
        else:
            write_now(location.pending_write(index))
        unwanted = old
        if _is_known_to_exist(folder.inside(sharded_index.SINGLE_NAME)):  # readers prefer it to the index
            remove_files(folder, [sharded_index.SINGLE_NAME])
    finally:
        try:
            # An index whose writing failed may be in place all the same, so ask the one that is there.
            remove_files(
                folder, unwanted - _shards_in(location) if may_be_in_place and unwanted else unwanted
            )
        except (OSError, FormatError) as error:
            _logger.warning("save: shards that no index names may be left in %s: %s", folder.name, error)


def remove_leftovers(folder: Location) -> None:
    """Remove the files of saves that were killed, or whose index another process's replaced unseen."""
    if isinstance(folder, LocalPath):
        leftovers.remove_dead_temporaries(folder.name)
    with contextlib.suppress(OSError, FormatError):  # where anything is in doubt, nothing is removed
        listed = folder.inside("").open_or_list(())
        assert isinstance(listed, list)
        # Before the indexes are read: a save that is dead by now cannot write one afterwards.
        dead = {name for name in listed if (own := _OUR_SHARD.fullmatch(name)) and leftovers.is_dead(own[1])}
        indexes = {sharded_index.INDEX_NAME, *(name for name in listed if name.endswith(".index.json"))}
        for name in indexes if dead else ():
            dead -= _shards_in(folder.inside(name), must_parse=True)
        remove_files(folder, dead)


def _is_known_to_exist(file: Location) -> bool:
    try:
        file.open().close()
    except (FileNotFoundError, PermissionError):
        return False
    return True


def remove_files(folder: Location, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            folder.inside(name).remove()


def _shards_in(index: Location, must_parse: bool = False) -> set[str]:
    """The safetensors files beside an index that it names. An index that cannot be read is an error."""
    try:
        with contextlib.closing(index.open()) as source:
            text = sharded_index.index_text(source)
    except FileNotFoundError:
        return set()
    try:
        names = sharded_index.parse_index(index, text).files
    except FormatError:
        if must_parse:
            raise
        return set()
    return {name for name in names if name.endswith(".safetensors") and "/" not in name}
