"""ImageNet-style training from tar shards in S3, with 30 ms added to every request.

The store is distant_store.py, which shares the cores with the loaders. The peer is PyTorch's DataLoader with
eight workers, each of which fetches its samples' ranges through obstore and decodes them with Pillow. It is
timed on 400 samples, and that is scaled up. All have their index before the clock starts.
AIOTENSOR_BENCH_JPEGS is as for images.py. AIOTENSOR_BENCH_SCALE=10 makes the data set ten times as large.
"""

import functools
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from obstore.store import from_url
from torch.utils import data

import aiotensor as at
from harness import OURS, Row, Timing, Trial, main, race
from images import BATCH, COUNT, IMAGENET, SHARDS, PeerShards, find_jpegs, imagenet_sample, write_shard

SCALE = int(os.environ.get("AIOTENSOR_BENCH_SCALE", 2))
PEER, PEER_COUNT = "PyTorch's DataLoader with 8 workers", 400
LOCAL, CACHED = "aiotensor, from local files", "aiotensor, from a warm cache"


class RemotePeer(PeerShards):
    options: dict[str, str]

    @functools.cached_property
    def store(self) -> Any:
        return from_url("s3://data", client_options={"allow_http": True}, **self.options)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, offset, size = self.members[index]
        return imagenet_sample(io.BytesIO(self.store.get_range(path.name, start=offset, length=size)), index)


def epoch_of(loader: Any, count: int, warm_up: int | None = 8) -> Trial:
    """The first call, which a race does not count, stops after `warm_up` batches."""
    limits = itertools.chain([warm_up], itertools.repeat(None))

    def trial() -> float:
        began, seen, limit = time.perf_counter(), 0, next(limits)
        for batch in itertools.islice(loader, limit):
            seen += len(batch["label"])
        seconds = time.perf_counter() - began
        os.sync()  # or the cache would be written out during the next contender's turn
        assert (limit or seen == count) and 0.3 < batch["image"].std() < 3
        return seconds * COUNT * SCALE / count

    return trial


PEAK_MEMORY = """
import re, sys, aiotensor as at
with at.Runtime("cpu") as rt:
    shards = at.TarShards(sys.argv[1], index=sys.argv[2], storage_options=eval(sys.argv[3]), cache_limit=0)
    for batch in at.DataLoader(rt, shards["jpg"], 50, shuffle=True, convert=at.Image(32)):
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def memory_row(index: Path, options: dict[str, str]) -> Row:
    arguments = [f"s3://data/{{0..{SHARDS * SCALE - 1}}}.tar", index, repr(options)]
    peaks = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, *arguments]).split()
    half, whole = (int(peaks[at]) / 1024 for at in (len(peaks) // 2, -1))
    note = f"{half:.0f} MiB after {COUNT * SCALE // 2:,} JPEGs, and {whole:.0f} MiB after {COUNT * SCALE:,}"
    return Row("Peak resident memory of an epoch from S3", {}, note=note)


async def compare(root: Path, address: str, jpegs: list[bytes], note: str) -> list[Row]:
    options = {"endpoint": address, "access_key_id": "any", "secret_access_key": "any", "region": "us-east-1"}
    count, tars = COUNT * SCALE, [root / f"data/{number}.tar" for number in range(SHARDS * SCALE)]
    peer = RemotePeer(tars)
    peer.options = options
    sampler = data.RandomSampler(peer, num_samples=PEER_COUNT)
    theirs = data.DataLoader(peer, BATCH, sampler=sampler, num_workers=8, persistent_workers=True)
    next(iter(theirs))  # its workers are forked before this process uses obstore

    def sent() -> int:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/sent") as answer:
            return int(answer.read())

    with at.Runtime("cpu") as rt:

        def ours(paths: Any, warm_up: int | None = 8, **more: Any) -> Trial:
            shards = at.TarShards(paths, cache_dir=root / "cache", **more)
            shards.save_index(root / "index")
            source, convert = {"image": shards["jpg"], "label": shards["cls"]}, {"image": IMAGENET}
            return epoch_of(
                at.DataLoader(rt, source, BATCH, shuffle=True, convert=convert, framework="torch"),
                count,
                warm_up,
            )

        def counted() -> float:
            before, seconds = sent(), uncached()
            fetched.append(sent() - before)
            return seconds

        urls, fetched = [f"s3://data/{path.name}" for path in tars], list[int]()
        local, uncached = ours(tars), ours(urls, storage_options=options, cache_limit=0)
        trials = {OURS: counted, LOCAL: local, CACHED: ours(urls, None, storage_options=options)}
        timings = await race(trials | {PEER: epoch_of(theirs, PEER_COUNT)}, rounds=2 if SCALE > 2 else 3)

    def row(work: str, timing: Timing, beside: str, target: float, more: str = "") -> Row:
        rates = f"{count / timing.median:,.0f} against {count / timings[beside].median:,.0f} images/s"
        return Row(work, {OURS: timing, beside: timings[beside]}, target, note=rates + more)

    share = max(fetched[1:]) / (SCALE * sum(map(len, jpegs)))
    return [
        row(f"An epoch of {count:,} JPEGs from S3, with no cache", timings[OURS], PEER, 4, f"; {note}"),
        row(
            "The same, against local files",
            timings[OURS],
            LOCAL,
            0.7,
            f"; fetched {share:.3f} of the bytes used",
        ),
        row("From S3 with a warm cache, against local files", timings[CACHED], LOCAL, 0.9),
        memory_row(root / "index", options),
    ]


async def measure() -> list[Row]:
    jpegs, note = find_jpegs()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary, "data")).mkdir()
        for number in range(SHARDS):
            write_shard(folder / f"{number}.tar", list(enumerate(jpegs))[number::SHARDS])
        for number in range(SHARDS, SHARDS * SCALE):
            os.link(folder / f"{number % SHARDS}.tar", folder / f"{number}.tar")
        command = [sys.executable, Path(__file__).with_name("distant_store.py"), temporary, "0.03"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                return await compare(
                    Path(temporary), f"http://127.0.0.1:{int(server.stdout.readline())}", jpegs, note
                )
            finally:
                server.kill()


if __name__ == "__main__":
    main(measure)
