"""Simulated against measured times: python -m benchmarks.accuracy [FOLDER] [--kernels]

Each workload is simulated with the values that were fitted without it, and with the presets'.
FOLDER takes a plot for each generation. `--kernels` lists each kernel, with its pipes' times.
It also writes the table of the kinds of kernel that are checked, which results quote.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import llm_calls
from benchmarks.fit import GENERATIONS, LEFT_OUT, SLOW
from benchmarks.many_chips import collective_kinds
from benchmarks.measured import WORKLOADS, Case, Workload, cases, profile_us
from npusim import Chip
from npusim.base.figures import finished, new_figure
from npusim.isa.chip import macs_per_cycle
from npusim.traces import KernelResult, trust
from npusim.traces.tables import text_table

UNITS = ("cube", "vector")
_VARIANT = re.compile(r"(V\d|(?<!\d)D)$")
# The vendor's kernels that do the work of ours of other names.
_OURS = {
    "DropOutDoMask": "DropoutDoMask",
    "StatelessDropOutGenMask": "DropoutGenMask",
    "Gather": "Gather IndexSelect Embedding",
    "UnsortedSegmentSum": "ScatterAdd EmbeddingGrad",
    "GeLU": "Gelu",
    "GeLUGrad": "GeluGrad",
    "RealDiv": "Div",
    "Slice": "Contiguous",
    "ZerosLike": "Fill",
    "NLLLoss": "NllLoss",
    "NLLLossGrad": "NllLossGrad",
    "Axpy": "Axpy Add",
    "RmsNormGrad": "RmsNormGrad RmsNormGammaGrad",
    "FusedMulApplyMomentum": "ApplyMomentum",
    "Adam": "ApplyAdam",
    "MaxPoolWithArgmax": "MaxPool",
}


class Point(NamedTuple):
    workload: Workload
    case: Case
    simulated_us: float
    roofline_us: float
    busy_us: dict[str, float]
    kinds: set[str]  # of our kernels, which it is a measurement of


def roofline_us(case: Case, kernels: Sequence[KernelResult], chip: Chip) -> float:
    """With the constants of Ascend/msmodeling: 70% of the peak, 60% of HBM, and 5 or 2 us."""
    dtypes = [dtype for k in kernels for pipe, dtype in k._activity if pipe == "cube"]
    peak = macs_per_cycle(chip, dtypes[0]) * chip.cube.cores * chip.clock_mhz if dtypes else 1
    computing = sum(kernel.macs for kernel in kernels) / (0.7 * peak)
    moving = case.nbytes / (0.6 * chip.hbm.bandwidth) * 1e6
    return max(computing, moving) + (5 if case.unit == "cube" else 2)


def points(workload: Workload, left_out: bool = True) -> list[Point]:
    changes = json.loads(LEFT_OUT.read_text())[workload.source] if left_out else {}
    chip, found = workload.chip(changes), []
    for case in cases(workload, changes):
        kernels, times = case.run(chip), case.simulated(chip)
        name = _VARIANT.sub("", case.kind)
        longest = _VARIANT.sub("", max(kernels, key=lambda kernel: kernel.cycles).name)
        kinds = {longest, *_OURS.get(name, "").split()}
        roofline = roofline_us(case, kernels, chip)
        found.append(
            Point(workload, case._replace(run=None), times["time"], roofline, times, kinds)
        )
    return found


def errors(own: Sequence[Point], of: str = "simulated_us") -> np.ndarray:
    return np.array([abs(getattr(p, of) / p.case.time_us - 1) for p in own])


def _totals(own: Sequence[Point], of: str) -> tuple[np.ndarray, np.ndarray]:
    """Ours and the measured ones, as shares of all the measured time."""
    ours, measured = np.transpose([(getattr(p, of) * p.case.count, p.case.total_us) for p in own])
    return ours / measured.sum(), measured / measured.sum()


def weighted_error(own: Sequence[Point], of: str = "simulated_us") -> float:
    ours, measured = _totals(own, of)
    return np.abs(ours - measured).sum()


def excess(own: Sequence[Point], of: str = "simulated_us") -> float:
    ours, measured = _totals(own, of)
    return np.maximum(ours - SLOW * measured, 0).sum()


def total_error(own: Sequence[Point], of: str = "simulated_us") -> float:
    return _totals(own, of)[0].sum() - 1


def replayed_share(own: Sequence[Point]) -> float:
    return sum(p.case.total_us for p in own) / profile_us(own[0].workload)


def _table(title: str, runs: Sequence[Sequence[Point]], of: str) -> str:
    steps, every = [own for own in runs if own[0].workload.is_step], sum(runs, [])
    figures = [
        [measure(own, of) for measure in (weighted_error, excess, total_error)] for own in steps
    ]
    rows = [
        [own[0].workload.name, f"{replayed_share(own):.1%}", f"{a:.0%}", f"{b:.1%}", f"{c:+.0%}"]
        for own, (a, b, c) in zip(steps, figures, strict=True)
    ]
    rows.append(["mean size", "", *(f"{mean:.1%}" for mean in np.abs(figures).mean(0))])
    lines = [text_table([title, "replayed", "weighted error", "excess", "step"], rows, (title,))]
    for unit in UNITS:
        own = [p for p in every if p.workload.taken_from and p.case.unit == unit]
        lines.append(f"{len(own)} single {unit} kernels: a mean of {errors(own, of).mean():.0%}")
    for preset in sorted({w.preset for w in WORKLOADS if w.calls}):
        own = [p for p in every if p.workload.calls and p.workload.preset == preset]
        lines.append(
            f"{len(own)} calls on the {preset}: a median of {np.median(errors(own, of)):.0%}"
        )
        for kind in sorted({p.case.kind for p in own}):
            calls = [p for p in own if p.case.kind == kind]
            ratio = np.median([getattr(p, of) / p.case.time_us for p in calls])
            size = np.median(errors(calls, of))
            lines.append(f"  {len(calls)} {kind}: {size:.0%}, and ours is {ratio:.2f} of theirs")
    return "\n".join(lines)


def _kernel_table(own: Sequence[Point]) -> str:
    rows = [
        [workload.name, case.kind, case.about[:50], f"{time:.1f}/{case.time_us:.1f}"]
        + [" ".join(f"{pipe} {busy[pipe]:.0f}/{us:.0f}" for pipe, us in case.busy_us.items())]
        for workload, case, time, _, busy, _ in own
    ]
    header = ["workload", "kernel", "shapes", "simulated/measured us", "pipes"]
    return text_table(header, rows, (*header[:3], "pipes"))


def checked_kinds(own: Sequence[Point]) -> dict[str, dict[str, float]]:
    """For each generation, the weighted error of each kind of kernel. A fused one tells of none."""
    groups: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for p in own:
        for kind in (kind for kind in p.kinds if not trust.is_fused(kind)):
            groups[p.workload.generation][kind].append(p)
    return {
        generation: {kind: round(weighted_error(kinds[kind]), 2) for kind in sorted(kinds)}
        for generation, kinds in groups.items()
    }


def scatter(runs: Sequence[Sequence[Point]], title: str, path: Path) -> None:
    figure, ends = new_figure(path, 4.2, 4.2), np.array([1, 20_000])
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
    finished(figure, path)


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
    kinds = checked_kinds(sum(left_out, []))
    kinds["910B"] |= collective_kinds()
    for generation, own in llm_calls.checked_kinds().items():
        kinds[generation] = own | kinds[generation]
    trust.TABLE.write_text(json.dumps(kinds, indent=0) + "\n")
    for generation in GENERATIONS:
        own = [run for run in left_out if run[0].workload.generation == generation]
        scatter(own, generation, folder / f"accuracy-{generation.lower()}.png")


if __name__ == "__main__":
    main(sys.argv[1:])
