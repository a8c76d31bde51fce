"""What the tests of `Channel` share."""

import os
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import aiotensor as at


@asynccontextmanager
async def connected(rt, **options):
    """Both ends of a channel, in this process."""
    one, other = socket.socketpair()
    async with at.Channel(rt, one, **options) as sender, at.Channel(rt, other, **options) as receiver:
        yield sender, receiver


def shared_memory():
    """This process's descriptors and mappings of channels' memory."""
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    lines = links + Path("/proc/self/maps").read_text().splitlines()
    return {line for line in lines if "memfd:aiotensor" in line}
