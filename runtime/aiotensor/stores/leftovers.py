"""Names for the files of a save, which tell a later save whether their writer may still be at work.

A *token* is the writer's machine, its process id, the time and some random digits. On the same machine the
process can be looked up. Another machine's save is taken for dead after a day.
"""

import contextlib
import functools
import hashlib
import os
import re
import time
from collections import deque
from pathlib import Path

TOKEN = r"[0-9a-f]{32}"

_LONGEST_SAVE = 24 * 3600  # seconds
_TEMPORARY = re.compile(rf"\.aiotensor-({TOKEN})\.tmp")
_NAMES_FOR_EACH_SAVE = 1000

_saves_to_skip: dict[str, int] = {}  # by folder
_finished: deque[str] = deque(maxlen=1000)  # the tokens of this process's latest saves


@functools.cache
def _machine() -> str:
    """Equal for processes that can see each other's ids, which those of two containers cannot."""
    facts = [os.uname().nodename]
    with contextlib.suppress(OSError):  # only Linux has these
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


def new_token() -> str:
    return f"{_machine()}{os.getpid():06x}{int(time.time()):08x}{os.urandom(5).hex()}"


def temporary_name() -> str:
    return f".aiotensor-{new_token()}.tmp"


def note_finished(token: str) -> None:
    _finished.append(token)


def is_dead(token: str) -> bool:
    """Whether the save that made this token has finished, or no longer can."""
    if token in _finished.copy():
        return True
    if token.startswith(_machine()):
        try:
            os.kill(int(token[8:14], 16), 0)  # sends nothing
        except ProcessLookupError:
            return True
        except PermissionError:  # it is alive, and another user's
            pass
    return time.time() - int(token[14:22], 16) > _LONGEST_SAVE


def remove_dead_temporaries(folder: str) -> None:
    """Remove what killed saves left in a local folder. A large folder is not listed at every save."""
    if skips := _saves_to_skip.pop(folder, 0):
        _saves_to_skip[folder] = skips - 1
        return
    with contextlib.suppress(OSError):  # a folder may be writable and not readable
        names = os.listdir(folder)
        if len(names) > _NAMES_FOR_EACH_SAVE:
            _saves_to_skip[folder] = len(names) // _NAMES_FOR_EACH_SAVE
        for name in names:
            if (match := _TEMPORARY.fullmatch(name)) and is_dead(match[1]):
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(folder, name))
