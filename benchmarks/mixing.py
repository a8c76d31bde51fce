"""Mixing token files and packing documents, as int64 PyTorch tensors, from files."""

import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import datasets
import numpy as np
import pyarrow as pa
import torch

import aiotensor as at
from harness import OURS, Row, Timing, Trial, main, race, set_aside
from tables import HUGGING_FACE, VOCABULARY, WINDOW, WINDOW_BATCH, timed

FILES, FILE_WINDOWS = 10, 9600
DOCUMENTS, ROW, ROW_BATCH = 1_000_000, 2048, 8
HUGGING_FACE_ROWS = 1024  # it reads only these, and its time is scaled up

# Prints the seconds to a first batch and to the first after a resume, and the peak of added KiB.
HUGE_PROGRAM = """
import re, sys, time, aiotensor as at
def memory(kind):
    return int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
def open_loader():
    mix = at.Mix([at.Tokens(path, 1025, stride=1) for path in sys.argv[1:]], range(1, len(sys.argv)))
    assert len(mix) == 10**10
    return at.DataLoader(rt, mix, 64, shuffle=True, convert=at.Convert("int64"), framework="numpy")
before, start = memory("VmRSS"), time.perf_counter()
with at.Runtime("cpu") as rt:
    next(iter(loader := open_loader()))
    first = time.perf_counter() - start
    loader.set_epoch(3)
    next(batches := iter(loader)), next(batches)
    state = batches.state_dict()
    batches.close()
    start = time.perf_counter()
    (loader := open_loader()).load_state_dict(state)
    next(iter(loader))
    print(first, time.perf_counter() - start, memory("VmHWM") - before)
"""


async def ten_files(rt: at.Runtime, folder: Path) -> Row:
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (FILES, FILE_WINDOWS * WINDOW + 1), np.uint16)
    paths = [folder / f"part_{number}.bin" for number in range(FILES)]
    for path, part in zip(paths, tokens, strict=True):
        part.tofile(path)
    tokens.tofile(folder / "whole.bin")

    def windows(given: Path | list[Path]) -> dict[str, at.Tokens]:
        return {"ids": at.Tokens(given, WINDOW + 1, stride=WINDOW)}

    def epoch(source: object) -> Trial:
        convert = {"ids": at.Convert("int64")}
        loader = at.DataLoader(rt, source, WINDOW_BATCH, shuffle=True, convert=convert, framework="torch")
        return timed(lambda: loader, "ids", FILES * FILE_WINDOWS)

    unmixed = "the ten files as one Tokens"
    sources = {
        OURS: at.Mix(list(map(windows, paths)), range(1, FILES + 1)),
        "aiotensor, one file of the same size": windows(folder / "whole.bin"),
        unmixed: windows(paths),
    }
    timings = await race({name: epoch(source) for name, source in sources.items()}, rounds=21)
    work = f"a Mix of ten token files, {FILES * FILE_WINDOWS:,} windows, batches of {WINDOW_BATCH}"
    return Row(work, timings, 0.9, set_aside(timings, unmixed))


def ten_billion(folder: Path) -> Row:
    paths = [folder / f"sparse_{number}.bin" for number in range(FILES)]
    for path in paths:
        with path.open("wb") as file:
            file.truncate(2 * (10**10 // FILES + WINDOW))
    runs = [subprocess.check_output([sys.executable, "-c", HUGE_PROGRAM, *paths]).split() for _ in range(3)]
    first, resumed, added = np.array(runs, float).T.tolist()
    note = f"a resume in its fourth epoch takes {Timing(resumed)}; all adds {max(added) / 1024:.0f} MiB"
    work = "open a Mix of 10^10 windows in ten sparse files, and take a batch, in a new process"
    return Row(work, {OURS: Timing(first)}, note=note)


async def packing(rt: at.Runtime, folder: Path) -> list[Row]:
    rng = np.random.default_rng(0)
    offsets = np.append(0, np.ceil(rng.lognormal(4.4, 1, DOCUMENTS)).cumsum()).astype(np.int32)
    tokens = rng.integers(1, VOCABULARY, offsets[-1], np.uint16)
    table = pa.table({"ids": pa.ListArray.from_arrays(offsets, tokens)})
    with pa.ipc.new_stream(str(folder / "documents.arrow"), table.schema) as writer:
        writer.write_table(table, 1000)
    seconds = []
    for _ in range(3):
        start = perf_counter()
        packed = at.Packed(at.Table(folder / "documents.arrow")["ids"], ROW)
        seconds.append(perf_counter() - start)
    full = f"its {packed.num_rows:,} rows are {len(tokens) / packed.num_rows / ROW:.2%} full"

    ours = at.DataLoader(rt, packed, ROW_BATCH, shuffle=True, framework="torch")
    assert sum(int(batch["input_ids"].sum()) for batch in ours) == tokens.sum()
    rows = next(iter(at.DataLoader(rt, packed, HUGGING_FACE_ROWS, shuffle=True, framework="numpy")))
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({name: rows[name] for name in packed}).save_to_disk(folder / "packed")
    dataset = datasets.load_from_disk(folder / "packed").with_format("torch")
    theirs = torch.utils.data.DataLoader(dataset, ROW_BATCH, shuffle=True)
    trials = {
        OURS: timed(lambda: ours, "labels", packed.num_rows),
        HUGGING_FACE: timed(
            lambda: theirs, "labels", HUGGING_FACE_ROWS, packed.num_rows // HUGGING_FACE_ROWS
        ),
    }
    work = f"pack {DOCUMENTS:,} documents of log-normal lengths, {len(tokens) // DOCUMENTS} tokens on average"
    return [
        Row(f"{work}, into rows of {ROW}", {OURS: Timing(seconds)}, note=full),
        Row(
            f"read those rows, batches of {ROW_BATCH}; the peer's are stored packed", await race(trials, 5), 3
        ),
    ]


async def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        async with at.Runtime("cpu") as rt:
            return [await ten_files(rt, Path(name)), ten_billion(Path(name)), *await packing(rt, Path(name))]


if __name__ == "__main__":
    main(measure)
