"""Simulated against measured times: python -m benchmarks.accuracy [FOLDER] [--kernels]

Each workload is simulated with the values that were fitted without it, and with the presets'.
FOLDER takes a plot for each generation. `--kernels` lists each kernel, with its pipes' times.
"""

import json
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.fit import GENERATIONS, LEFT_OUT
from benchmarks.measured import (
    WORKLOADS,
    Case,
    Workload,
    busy_us,
    cases,
    counts,
    median_error,
    profile_us,
)
from npusim import Chip
from npusim.isa.chip import macs_per_cycle
from npusim.traces import KernelResult
from npusim.traces.figures import new_figure, save_figure
from npusim.traces.tables import text_table

UNITS = ("cube", "vector")


class Point(NamedTuple):
    workload: Workload
    case: Case
    simulated_us: float
    roofline_us: float
    busy_us: dict[str, float]


def roofline_us(case: Case, kernels: Sequence[KernelResult], chip: Chip) -> float:
    """With the constants of Ascend/msmodeling: 70% of the peak, 60% of HBM, and 5 or 2 us."""
    dtypes = [dtype for k in kernels for pipe, dtype in k._activity if pipe == "cube"]
    peak = macs_per_cycle(chip, dtypes[0]) * chip.cube.cores * chip.clock_mhz if dtypes else 1
    computing = sum(kernel.macs for kernel in kernels) / (0.7 * peak)
    moving = case.nbytes / (0.6 * chip.hbm.bandwidth) * 1e6
    return max(computing, moving) + (5 if case.unit == "cube" else 2)


def points(workload: Workload, left_out: bool = True) -> list[Point]:
    changes = json.loads(LEFT_OUT.read_text())[workload.name] if left_out else {}
    chip, found = workload.chip(changes), []
    for case in cases(workload, changes):
        kernels = case.run(chip)
        time, roofline = sum(k.time_us for k in kernels), roofline_us(case, kernels, chip)
        busy = {pipe: busy_us(kernels, pipe) for pipe in case.busy_us}
        found.append(Point(workload, case._replace(run=None), time, roofline, busy))
    return found


def error(own: Sequence[Point], unit: str = "", of: str = "simulated_us") -> float:
    own = [p for p in own if counts(p.workload, p.case) and unit in ("", p.case.unit)]
    return median_error([p.case.time_us for p in own], [getattr(p, of) for p in own])


def total_error(own: Sequence[Point], of: str = "simulated_us") -> float:
    """Of one profile's step."""
    return sum(getattr(p, of) * p.case.count for p in own) / sum(p.case.total_us for p in own) - 1


def replayed_share(own: Sequence[Point]) -> float:
    return sum(p.case.total_us for p in own) / profile_us(own[0].workload)


def _table(title: str, runs: Sequence[Sequence[Point]], of: str) -> str:
    steps = [own for own in runs if not own[0].workload.calls]
    rows = [
        [own[0].workload.name, f"{replayed_share(own):.1%}"]
        + [*(f"{error(own, unit, of):.0%}" for unit in UNITS), f"{total_error(own, of):+.0%}"]
        for own in steps
    ]
    every, totals = sum(steps, []), np.mean([abs(total_error(own, of)) for own in steps])
    rows.append(["all", "", *(f"{error(every, unit, of):.0%}" for unit in UNITS), f"{totals:.0%}"])
    lines = [text_table([title, "replayed", *UNITS, "step"], rows, (title,))]
    for preset in sorted({w.preset for w in WORKLOADS if w.calls}):
        own = [p for run in runs for p in run if p.workload.calls and p.workload.preset == preset]
        lines.append(f"{len(own)} calls on the {preset}: {error(own, of=of):.0%}")
    return "\n".join(lines)


def _kernel_table(own: Sequence[Point]) -> str:
    rows = [
        [workload.name, case.kind, case.about[:50], f"{time:.1f}/{case.time_us:.1f}"]
        + [" ".join(f"{pipe} {busy[pipe]:.0f}/{us:.0f}" for pipe, us in case.busy_us.items())]
        for workload, case, time, _, busy in own
        if counts(workload, case)
    ]
    header = ["workload", "kernel", "shapes", "simulated/measured us", "pipes"]
    return text_table(header, rows, (*header[:3], "pipes"))


def scatter(runs: Sequence[Sequence[Point]], title: str, path: Path) -> None:
    figure, ends = new_figure(path, 4.2, 4.2), np.array([2, 10_000])
    axes = figure.subplots()
    axes.fill_between(ends, 0.8 * ends, 1.2 * ends, color="#e0e0e0", label="within 20%")
    for index, own in enumerate(runs):
        for unit, marker in zip(UNITS, "s.", strict=True):
            pairs = [(p.case.time_us, p.simulated_us) for p in own if p.case.unit == unit]
            if pairs:
                label = f"{own[0].workload.name}, {unit}"
                axes.scatter(*np.transpose(pairs), 12, f"C{index}", marker=marker, label=label)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, title=title)
    axes.set(xlabel="measured, µs", ylabel="simulated, µs")
    axes.legend(fontsize=7)
    save_figure(figure, path)


def main(words: Sequence[str]) -> None:
    folder = Path(next((word for word in words if word != "--kernels"), "out"))
    with ProcessPoolExecutor() as pool:
        left_out = list(pool.map(points, WORKLOADS))
        presets = list(pool.map(points, WORKLOADS, [False] * len(WORKLOADS)))
    if "--kernels" in words:
        print(_kernel_table(sum(presets, [])), end="\n\n")
    print(
        _table("left out of the fit", left_out, "simulated_us"),
        _table("with the presets", presets, "simulated_us"),
        _table("the vendor's roofline", presets, "roofline_us"),
        sep="\n\n",
    )
    for generation in GENERATIONS:
        own = [run for run in left_out if run[0].workload.generation == generation]
        scatter(own, generation, folder / f"accuracy-{generation.lower()}.png")


if __name__ == "__main__":
    main(sys.argv[1:])
