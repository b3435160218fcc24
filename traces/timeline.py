"""The timeline picture: phases, layers and kernels, each pipe of the slowest core, and HBM."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from npusim.base.figures import finished, literal, new_figure
from npusim.base.files import PathLike
from npusim.isa.dtypes import Array

from .chips import chip_label
from .colours import PHASE_COLOURS, PIPE_COLOURS, kernel_colours
from .kernel import COMPUTE, Events, KernelResult, events, replays
from .record import Record, Span, busiest_rank
from .record import spans as spans_of

_BINS = 1300  # about one to a pixel
_FEW = 40  # bars that get an edge
_SHADES = ("#e4e9f5", "#b9c4e0")


def plot_timeline(result: Record, path: PathLike | None) -> Figure | None:
    figure = new_figure(path, 13, 6.6)
    top, middle, bottom, memory = figure.subplots(4, sharex=True, height_ratios=[1.5, 6, 1.3, 1.3])
    kernels = busiest_rank(result)
    distinct, which = replays(kernels)
    recorded = [_busy_spans(events(kernel)) for kernel in distinct]
    spans: dict[tuple[str, str], list[Array]] = defaultdict(list)
    for kernel, index in zip(kernels, which, strict=True):
        for row, found in recorded[index].items():
            if kernel.cores:  # a transfer runs beside them, and the levels take no overlaps
                spans[row].append(found + [kernel._start, kernel._start, 0])
    edges, width = np.linspace(0, max(result.cycles, 1), _BINS + 1), max(result.time_us, 1e-3)
    load = _mean_level(spans.pop(("", "hbm"), []), edges) * result.chip.clock_mhz / 1000
    rows = [
        (unit, pipe)
        for unit in ("cube", "vector")
        for pipe in PIPE_COLOURS
        if (unit, pipe) in spans
    ]
    for y, row in enumerate(rows):
        strip = np.tile(to_rgba(PIPE_COLOURS[row[1]]), (1, _BINS, 1))
        strip[0, :, 3] = _mean_level(spans[row], edges).clip(0, 1)
        middle.imshow(
            strip, aspect="auto", extent=(0, width, y + 0.38, y - 0.38), interpolation="antialiased"
        )
    middle.set_yticks(range(len(rows)), [f"{unit} core: {pipe}" for unit, pipe in rows])
    middle.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    middle.set_title(
        "Pipes of each kernel's slowest core; paler means busy for part of the time",
        fontsize=9,
        loc="left",
    )
    bottom.stairs(load, edges / result.chip.clock_mhz, fill=True, color="#555555")
    bottom.set(
        xlim=(0, width),
        ylim=(0, 1.05 * result.chip.hbm.bandwidth / 1e9),
        ylabel="HBM, GB/s",
    )
    times = [*(kernel.start_us for kernel in kernels), result.time_us]
    held = np.array([kernel._held for kernel in kernels]) / 2**20
    memory.fill_between(times, [*held, 0], step="post", color="#9aa7b8", linewidth=0)
    memory.set(xlabel="time, µs", ylabel="held, MiB", ylim=(0, 1.1 * held.max(initial=1e-3)))
    _draw_kernels(top, middle, result, kernels)
    top.set_title(
        f"{literal(result._title, 80)} on "
        f"{literal(chip_label(result.chip))}: "
        f"{result._schedule.count:,} kernels, {result.time_us:,.1f} µs",
        loc="left",
    )
    return finished(figure, path)


def _busy_spans(recorded: Events) -> dict[tuple[str, str], Array]:
    """Rows of (start, end, level), for each pipe of each kind of core, and for the HBM."""
    found: dict[tuple[str, str], Any] = {}
    for core in recorded.slowest:
        for pipe, places in core.work_by_pipe().items():
            rows = core.start[places], core.end[places], np.ones(len(places))
            found[core.unit, pipe] = np.stack(rows, axis=1)
        found[core.unit, "scalar"] = [(start, end, 1) for start, end in core.issuing]
    found["", "hbm"] = [
        (at, until, rate)
        for (at, rate), (until, _) in zip(recorded.hbm_load, recorded.hbm_load[1:], strict=False)
    ]
    scale = recorded.shortened, recorded.shortened, 1  # a sample stands for the whole kernel
    start = min((core.issuing[0][0] for core in recorded.groups if core.issuing), default=0)
    launch = np.array([start, start, 0])
    spans = {pipe: np.array(rows) for pipe, rows in found.items() if len(rows)}
    return {pipe: (rows - launch) * scale + launch for pipe, rows in spans.items()}


def _mean_level(spans: list[Array], edges: Array) -> Array:
    start, end, level = np.concatenate([np.zeros((1, 3)), *spans]).T
    after = np.cumsum((end - start) * level)
    times = np.stack([start, end], 1).ravel()
    totals = np.stack([after - (end - start) * level, after], 1).ravel()
    mean: Array = np.diff(np.interp(edges, times, totals)) / np.diff(edges)
    return mean


def _draw_kernels(axes: Axes, pipes: Axes, result: Record, shown: Sequence[KernelResult]) -> None:
    colours = kernel_colours(kernel.name for kernel in result._schedule.listed)
    kernels, transfers = (
        [Span(k.name, k._start, k._start + k.cycles) for k in shown if bool(k.cores) == on_cores]
        for on_cores in (True, False)
    )
    rows = {key: list(spans_of(shown, key)) for key in ("layer", "phase")}
    rows["pass"] = [
        Span(own.label, round(own.start), round(own.end))
        for own in result._schedule.passes
        if own.stream == COMPUTE and own.rank == shown[0].rank
    ]
    rows = {"transfer": transfers, "kernel": kernels} | rows
    rows = {key: own for key, own in rows.items() if own or key == "kernel"}
    mhz, total = result.chip.clock_mhz, result.cycles
    for y, (key, own) in enumerate(rows.items()):
        palette = {"transfer": colours, "kernel": colours, "phase": PHASE_COLOURS}.get(key, {})
        faces = [palette.get(span.name, _SHADES[n % 2]) for n, span in enumerate(own)]
        bars = [(start / mhz, (end - start) / mhz) for _, start, end in own]
        edge = len(own) <= _FEW
        axes.broken_barh(bars, (y, 0.92), facecolors=faces, edgecolor="white", linewidth=edge)
        for name, start, end in own:
            if (end - start) / total > 0.0062 * len(name):
                middle = (start + end) / 2 / mhz
                axes.text(middle, y + 0.45, literal(name), ha="center", va="center", fontsize=8)
    for _, start, _ in kernels if len(kernels) <= _FEW else rows.get("phase", [])[:_FEW]:
        pipes.axvline(start / mhz, color="#dddddd", linewidth=0.6, zorder=0)
    axes.set_ylim(0, len(rows))
    axes.set_yticks(np.arange(len(rows)) + 0.45, list(rows))
    costliest = (row["kernel"] for row in result.by("kernel")[:16])
    handles = [Patch(color=colours[name], label=literal(name, 24)) for name in costliest]
    if handles:
        axes.figure.legend(
            handles=handles, loc="outside lower center", ncols=8, frameon=False, fontsize=8
        )
