"""Runs a function on several ranks, over gloo and loopback. They are forked from one fresh process."""

import datetime
import importlib
import multiprocessing.connection
import os
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist


def launch(*jobs, timeout=240):
    """Each job is (function, number of ranks, arguments as text). They run in turn."""
    lines = [(fn.__module__, fn.__name__, size, [*map(str, arguments)]) for fn, size, *arguments in jobs]
    command = [sys.executable, "-W", "ignore", "-c", f"from {__name__} import run; run({lines!r})"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, timeout=timeout, check=True)


def run(jobs):
    import torch._dynamo  # noqa: F401  once, and not in every rank's first optimizer

    context = multiprocessing.get_context("fork")
    for module, name, size, arguments in jobs:
        work, ports = getattr(importlib.import_module(module), name), context.SimpleQueue()
        ranks = [
            context.Process(target=join, args=(work, rank, size, ports, arguments)) for rank in range(size)
        ]
        for rank in ranks:
            rank.start()
        waiting = {rank.sentinel: rank for rank in ranks}
        while waiting:
            ended = waiting.pop(multiprocessing.connection.wait(waiting)[0])
            ended.join()
            if ended.exitcode:
                for rank in ranks:
                    rank.kill()
                sys.exit(f"{name}: rank {ranks.index(ended)} ended with {ended.exitcode}")


def join(work, rank, size, ports, arguments):
    global store
    timeout = datetime.timedelta(seconds=60)
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, size, True, timeout, wait_for_workers=False)
        for _ in range(size - 1):
            ports.put(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", ports.get(), size, False, timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    work(*arguments)
