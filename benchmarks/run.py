"""Runs the benchmarks, each in a process of its own, and writes their figures into docs/performance.md.

Given names, it runs only those and writes nothing.
"""

import importlib
import multiprocessing
import platform
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import aiotensor as at
from aiotensor._native.kernels.features import vector_instructions
from aiotensor.system_limits import usable_cores
from harness import OURS, Row

DOCS = Path(__file__).parents[1] / "docs"
BENCHMARKS = {
    "images": "Images",
    "remote": "Images in a distant store",
    "tables": "Tables and tokens",
    "mixing": "Mixing and packing",
    "torch_loader": "The stand-in for PyTorch's loader",
    "loader_peers": "Arrays and datasets, against other loaders",
    "loading": "Arrays, against NumPy",
    "free_threaded": "Free-threaded Python",
    "checkpoint": "Checkpoints",
    "serving": "Serving",
    "text_serving": "Serving text",
    "offloading": "Offloading",
    "copies": "Copies",
    "views": "Views",
    "allocation": "Allocation",
    "server_memory": "A server's memory",
    "contiguous": "Contiguous blocks",
    "overlap": "Sharing the cores",
    "stalls": "Stalls of the loop",
    "scaling": "Many pending operations",
}
WHOLE_JOBS = (
    "images",
    "remote",
    "tables",
    "torch_loader",
    "loader_peers",
    "checkpoint",
    "serving",
    "text_serving",
    "offloading",
)
PEERS = ("numpy", "uvloop", "torch", "pillow", "tensorstore", "pyarrow", "safetensors", "spdl", "grain")


def measure(name: str) -> list[Row]:
    return at.run(importlib.import_module(name).measure())


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Measured on {usable_cores()} cores of {processor[1] if processor else platform.machine()} "
        f"({vector_instructions()}) with Python {platform.python_version()}, "
        f"{', '.join(f'{peer} {version(peer)}' for peer in PEERS)}."
    )


def line(row: Row, said: set[str]) -> str:
    """`said` has the remarks of earlier rows, which are not made again."""
    others = sorted((t.median, f"{name}: {t}") for name, t in row.timings.items() if name != OURS)
    beside = [text for _, text in others[:1]] + [f"*{name}: {timing}*" for name, timing in row.floors.items()]
    ratio = "" if row.ratio is None else f"**{row.ratio:,.{0 if row.ratio >= 10 else 2}f}×**"  # noqa: RUF001
    if row.ratio is not None and row.target is not None:
        ratio += f" (goal {row.target:g}{'' if row.ratio >= row.target else ', missed'})"
    note = "; ".join(remark for remark in row.note.split("; ") if remark not in said)
    said.update(row.note.split("; "))
    ours = "<br>".join(filter(None, [str(row.timings.get(OURS, "")), note.replace("\n    ", "<br>")]))
    return f"| {row.work} | {ours} | {'<br>'.join(beside)} | {ratio} |"


def section(title: str, name: str, rows: list[Row]) -> str:
    head = f"### {title}: `{name}.py`\n\n"
    said: set[str] = set()
    timed = [line(row, said) for row in rows if row.timings]
    table = ["| Work | aiotensor | Beside it | Ratio |", "|---|---|---|---|", *timed] if timed else []
    notes = [f"- {row.work}: {row.note}" for row in rows if not row.timings]
    return head + "\n\n".join("\n".join(lines) for lines in (table, notes) if lines)


def draw(results: dict[str, list[Row]]) -> None:
    """Chart the whole jobs, and every row that we lose."""
    from matplotlib.figure import Figure

    ratios = {
        row.work: row.ratio
        for name, rows in results.items()
        for row in rows
        if row.ratio and (name in WHOLE_JOBS or row.ratio < 1)
    }
    figure = Figure(figsize=(11, 0.3 * len(ratios) + 1), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6f97" if ratio >= 1 else "#b23a48" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:,.{1 if ratio >= 2 else 2}f}" for ratio in ratios.values()], padding=3)
    axes.invert_yaxis()
    axes.set(xscale="log", xlabel="times as fast as the best peer")
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.png", dpi=90)


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in BENCHMARKS]:
        sys.exit(f"no benchmark is called {unknown}; there are {list(BENCHMARKS)}")
    results = {}
    for name in names or BENCHMARKS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, name).result()
        print(*results[name], sep="\n", flush=True)
    if not names:
        page = DOCS / "performance.md"
        sections = [section(BENCHMARKS[name], name, rows) for name, rows in results.items()]
        kept = page.read_text().partition("## Figures\n")[0]
        page.write_text(f"{kept}## Figures\n\n" + "\n\n".join([machine(), *sections]) + "\n")
        draw(results)


if __name__ == "__main__":
    main(sys.argv[1:])
