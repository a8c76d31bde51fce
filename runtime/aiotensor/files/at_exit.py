"""Finishes the saves that are under way at exit, where other pending work is abandoned."""

import atexit
import os
from typing import TypeVar
from weakref import WeakKeyDictionary

from aiotensor._native.bindings.engine import Engine

_Step = TypeVar("_Step")

# The last step of each save, which lives until the save has ended.
_last_steps: WeakKeyDictionary[object, Engine] = WeakKeyDictionary()


def finished_at_exit(engine: Engine, last_step: _Step) -> _Step:
    _last_steps[last_step] = engine
    return last_step


@atexit.register
def _finish_saves() -> None:
    for engine in list(_last_steps.values()):
        engine.stats()  # any call lets go of the steps that have ended
    for engine in set(_last_steps.values()):
        engine.close().wait()  # unlike a wait for the save, this fails an event that nobody will set now


os.register_at_fork(after_in_child=_last_steps.clear)
