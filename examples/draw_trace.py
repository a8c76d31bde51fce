"""Trace an upload-and-compute loop twice, in turn and overlapped, and draw the two timelines side by side.

python examples/draw_trace.py docs/overlap.png

The traces are written beside the picture if you pass --keep, and https://ui.perfetto.dev opens them.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import aiotensor as at

STEPS = 6
ROWS = {"upload lane": ("upload", "#e08a2e"), "leases": ("compute", "#2f6fb0")}


async def compute(batch: at.Tensor) -> float:
    async with batch.on_device() as handle:  # a lease, so the trace shows it
        return float(np.from_dlpack(handle).sum(dtype=np.float64))


async def in_turn(arrays: list[at.Tensor], slots: list[at.Tensor]) -> list[float]:
    sums = []
    for array in arrays:
        await slots[0].copy_from(array)
        sums.append(await compute(slots[0]))
    return sums


async def overlapped(arrays: list[at.Tensor], slots: list[at.Tensor]) -> list[float]:
    sums = []
    upload = slots[0].copy_from(arrays[0])
    for step in range(len(arrays)):
        if step + 1 < len(arrays):  # `after` keeps the next upload from slowing this one down
            upload = slots[(step + 1) % 2].copy_from(arrays[step + 1], after=upload)
        sums.append(await compute(slots[step % 2]))
    return sums


async def record(folder: Path, mebibytes: int) -> dict[str, Path]:
    arrays = [np.full(mebibytes << 18, step, np.float32) for step in range(STEPS)]
    traces = {"In turn": folder / "in_turn.json", "Overlapped": folder / "overlapped.json"}
    async with at.Runtime("emulated", workers=1) as rt:
        slots = [await rt.zeros(arrays[0].shape, on_device=True) for _ in range(2)]
        wrapped = [rt.wrap(array) for array in arrays]  # so that a copy reads them in the background
        for loop, path in zip((in_turn, overlapped), traces.values(), strict=True):
            async with rt.trace(path):
                sums = await loop(wrapped, slots)
            assert sums == [step * array.size for step, array in enumerate(arrays)]
    return traces


def read_bars(path: Path) -> dict[str, list[tuple[float, float]]]:
    """The (start, length) in milliseconds of each slice, by the name of its track."""
    events = json.loads(path.read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    bars: dict[str, list[tuple[float, float]]] = {track: [] for track in ROWS}
    for event in events:
        if event["ph"] == "X" and tracks[event["tid"]] in bars:
            bars[tracks[event["tid"]]].append((event["ts"] / 1000, event["dur"] / 1000))
    return bars


def draw(traces: dict[str, Path], picture: Path, mebibytes: int) -> None:
    figure = Figure(figsize=(10, 2.3), dpi=150, layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (title, path) in zip(panels, traces.items(), strict=True):
        bars = read_bars(path)
        for row, (track, (_, colour)) in enumerate(ROWS.items()):
            axes.broken_barh(bars[track], (row - 0.35, 0.7), facecolor=colour, edgecolor="white")
            for step, (start, length) in enumerate(bars[track], 1):
                axes.text(start + length / 2, row, str(step), color="white", ha="center", va="center")
        total = max(start + length for start, length in bars["leases"])
        axes.set_title(f"{title}: {total:.0f} ms", loc="left", fontweight="bold")
        axes.set_xlabel("milliseconds")
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
        print(f"{title}: {total:.1f} ms")
    panels[0].set_yticks(range(len(ROWS)), [label for label, _ in ROWS.values()])
    panels[0].set_xlim(left=0)
    panels[0].invert_yaxis()
    figure.supxlabel(f'{STEPS} batches of {mebibytes} MiB on "emulated", drawn from rt.trace()', size="small")
    figure.savefig(picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("picture", type=Path, nargs="?", default=Path("overlap.png"))
    parser.add_argument("--mebibytes", type=int, default=64, help="the size of a batch")
    parser.add_argument("--keep", action="store_true", help="keep the two traces")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.picture.parent if options.keep else Path(scratch)
        draw(at.run(record(folder, options.mebibytes)), options.picture, options.mebibytes)


if __name__ == "__main__":
    main()
