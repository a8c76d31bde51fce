"""Gives a forked child its own copy of the messages that were received before the fork.

Their memory goes back to the sender when the parent drops them, and is then filled with later messages.
Holding it for the child instead would take the sender's capacity for as long as a pool's worker lives.
"""

import os
import threading
from weakref import WeakValueDictionary

from aiotensor._native.ipc.mapping import PageCopy
from aiotensor.dtypes import Array

_blocks: WeakValueDictionary[int, Array] = WeakValueDictionary()
_forking = threading.local()


def copy_for_children(block: Array) -> None:
    _blocks[id(block)] = block


def _before_fork() -> None:
    blocks = [block for reference in _blocks.valuerefs() if (block := reference()) is not None]
    _forking.copies = [PageCopy(block, block.ctypes.data, block.nbytes) for block in blocks]


def _after_fork_in_parent() -> None:
    vars(_forking).clear()


def _after_fork_in_child() -> None:
    _blocks.clear()
    for copy in vars(_forking).pop("copies", ()):
        copy.put_in_place()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
