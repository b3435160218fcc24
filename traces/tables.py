"""A result as text: the kernel table, the layer table, and why a kernel is slow.

Libraries are imported where they are used, to keep `import npusim` quick.
"""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from npusim.base import markup
from npusim.base.text import printable
from npusim.base.units import size_text
from npusim.isa.chip import Chip, buffer_size
from npusim.isa.instructions import PIPES
from npusim.isa.plan import Written

from .chips import chip_label
from .kernel import COMPUTE, KernelResult, launched
from .record import Record

Rows = list[list[str]]
# These have a column only if some kernel's value is another.
_USUAL = {"route": (None, "plain"), "rank": (0,), "stream": (COMPUTE,), "count": (1,)}
_SPARED_BY = {"TransData": "fractal=True (--fractal)", "Cast": "fuse=True (--fuse)"}


def text_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[str] = ()
) -> str:
    """Columns are aligned to the right, except those named in `left`."""
    from tabulate import SEPARATING_LINE, Line, simple_separated_format, tabulate

    # The header goes in as a row, as tabulate would widen each column by two for it.
    top, *body = ([printable(cell) for cell in row] for row in (header, *rows))
    return tabulate(
        [top, SEPARATING_LINE, *body],
        tablefmt=simple_separated_format("  ")._replace(linebelowheader=Line("", "-", "  ", "")),
        colalign=["left" if name in left else "right" for name in header],
        disable_numparse=True,
        preserve_whitespace=True,
    )


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """CSV in which no text can be taken for a spreadsheet formula."""
    text = io.StringIO()
    for row in (header, *rows):
        csv.writer(text).writerow(
            "'" + cell if isinstance(cell, str) and _is_formula(cell) else cell for cell in row
        )
    return text.getvalue()


def _is_formula(text: str) -> bool:
    return text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(("=", "+", "-", "@"))


def energy_text(joules: float) -> str:
    for unit in ("J", "mJ", "uJ", "nJ"):
        if joules >= 1 or unit == "nJ":
            break
        joules *= 1000
    return f"{joules:.4g} {unit}"


def energy_line(energy: Mapping[str, float], time_us: float) -> str:
    total = sum(energy.values())
    parts = sorted(energy.items(), key=lambda item: -item[1])
    shares = ", ".join(f"{name} {joules / total:.0%}" for name, joules in parts[:5] if joules)
    watts = total / (time_us or 1) * 1e6
    return f"energy: {energy_text(total)}, {watts:,.0f} W ({shares or 'none'})"


def _kernel_rows(result: Record) -> tuple[list[str], Rows]:
    kernels = result._schedule.listed
    header = [
        "layer",
        "kernel",
        "cores",
        "cycles",
        "time us",
        "GMAC",
        "cube",
        "vector",
        "mte2",
        "bound",
    ]
    rows = [
        [k.layer, k.name, str(k.cores), f"{k.cycles:,}", f"{k.time_us:.2f}"]
        + [f"{k.macs / 1e9:.3f}" if k.macs else ""]
        + [f"{k.busy[p] / k.cycles:.0%}" if k.busy[p] else "" for p in ("cube", "vector", "mte2")]
        + [k.bound]
        for k in kernels
    ]
    for name, usual in _USUAL.items():
        if any(getattr(kernel, name) not in usual for kernel in kernels):
            header.append(name)
            cells = (getattr(kernel, name) for kernel in kernels)
            rows = [[*row, "" if x is None else str(x)] for row, x in zip(rows, cells, strict=True)]
    first = 0 if any(kernel.layer for kernel in kernels) else 1
    return header[first:], [row[first:] for row in rows]


def total_line(result: Record, beside: Sequence[Chip] = ()) -> str:
    chip = chip_label(result.chip, beside)
    chip = f"{result.chips:,} x {chip}" if result.chips > 1 else chip
    line = f"total on {chip}: {result.cycles:,} cycles, {result.time_us:,.2f} us"
    if result.skipped_us:
        line += f", of which {result.skipped_us:,.2f} us stand in for ops not simulated"
    skipped = ", ".join(f"{name} x{count}" for name, count in result.skipped.items())
    advice = f"; {result._advice}" if result._advice else ""
    return printable(line) + (f"\nnot simulated: {printable(skipped)}{advice}" if skipped else "")


def kernel_table(result: Record) -> str:
    return (
        text_table(*_kernel_rows(result), ("layer", "kernel", "bound", "route", "stream"))
        + "\n"
        + total_line(result)
    )


def layer_table(result: Record) -> str:
    rows, total = [], result.time_us
    for (layer, phase), kernels in _by_layer(result._schedule.listed):
        time = sum(k.time_us * k.count for k in kernels)
        macs, count = sum(k.macs * k.count for k in kernels), sum(k.count for k in kernels)
        slowest = max(kernels, key=lambda k: k.cycles)
        shares = [f"{time:.2f}", f"{time / total:.1%}", f"{macs / 1e9:.2f}"]
        rows.append([layer, phase, str(count), *shares, f"{slowest.name} ({slowest.bound})"])
    header = ["layer", "phase", "kernels", "time us", "share", "GMAC", "slowest kernel"]
    return (
        text_table(header, rows, ("layer", "phase", "slowest kernel")) + "\n" + total_line(result)
    )


def _by_layer(kernels: Sequence[KernelResult]) -> Iterable[tuple[Any, list[KernelResult]]]:
    """In the order in which they ran. A layer's micro-batches are taken together."""
    place = attrgetter("layer", "phase")
    if not any(kernel.micro_batch for kernel in kernels):
        return [(key, list(own)) for key, own in groupby(kernels, place)]
    groups = defaultdict(list)
    for kernel in kernels:
        groups[place(kernel)].append(kernel)
    return groups.items()


def kernel_csv(result: Record) -> str:
    names = ["layer", "name", "cores", "cycles", "time_us", "macs", "bound", "hbm_bytes"]
    last = ["phase", "energy_j", "route", "rank", "stream", "start_us", "micro_batch", "count"]
    rows = (
        [*attrgetter(*names)(k), *map(k.busy.get, PIPES), *attrgetter(*last)(k)]
        for k in result._schedule.shown
    )
    return csv_text([*names, *(f"busy_{pipe}" for pipe in PIPES), *last], rows)


def html_table(result: Record) -> str:
    return markup.table(total_line(result), *_kernel_rows(result))


def explanation(kernel: KernelResult, chip: Chip) -> str:
    title = printable(f"{kernel.layer}: {kernel.name}" if kernel.layer else kernel.name)
    rows = []
    for pipe, busy in kernel.busy.items():
        if busy:
            rows.append(
                [pipe, f"{busy:,.0f}", f"{busy / kernel.cycles:.0%}", waits_text(kernel, pipe)]
            )
    table = text_table(["pipe", "busy", "share", "waited for"], rows, ("pipe", "waited for"))
    heading = f"{title}: {kernel.cycles:,} cycles on {cores_text(kernel)}, bound by {kernel.bound}"
    return "\n".join([heading, *[table] * bool(rows), *facts(kernel, chip)])


def waits_text(kernel: KernelResult, pipe: str) -> str:
    waits = sorted(kernel.waiting.get(pipe, {}).items(), key=lambda item: -item[1])
    return ", ".join(f"{cause} {cycles:,.0f}" for cause, cycles in waits)


def cores_text(kernel: KernelResult) -> str:
    if not kernel.cores:
        return f"the links of {kernel.tiling['ranks']:,} chips"
    counts = {unit: len(launched(kernel).code.cores_of(unit)) for unit in ("cube", "vector")}
    units = " and ".join(f"{count} {unit}" for unit, count in counts.items() if count)
    return f"{units} core{'s' * (kernel.cores > 1)}"


def facts(kernel: KernelResult, chip: Chip) -> list[str]:
    moved = ", ".join(f"{path} {size_text(nbytes)}" for path, nbytes in kernel.bytes.items())
    if not kernel.cores:
        chunks = kernel.tiling["chunks"]
        return [
            f"latency: {kernel.launch_cycles:,} cycles, in {chunks} chunk{'s' * (chunks != 1)}",
            f"each chip sends: {moved or 'nothing'}",
            f"HBM: {size_text(kernel.hbm_bytes)}",
            energy_line(kernel.energy, kernel.time_us),
        ]
    buffers = ", ".join(
        f"{name} {size_text(used)} of {size_text(buffer_size(chip, name))}"
        for name, used in kernel.peak_buffers.items()
    )
    lines = [
        f"launch: {kernel.launch_cycles:,} cycles; scalar set-up: {kernel._setup_cycles:,}",
        f"bytes: {moved or 'none'}",
        f"HBM: {size_text(kernel.hbm_bytes)}; L2 hit rate {kernel.l2_hit_rate:.0%}",
        f"peak buffer use: {buffers or 'none'}",
        energy_line(kernel.energy, kernel.time_us),
    ]
    if kernel.busy["cube"]:
        lines.append(f"cube work lost to padding: {kernel.padding_share:.0%}")
    if kernel.route:
        lines.append(printable(f"route: {kernel.route}"))
    if kernel.tiling:
        lines.append(
            printable("tiling: " + ", ".join(f"{k}={v}" for k, v in kernel.tiling.items()))
        )
    if max(kernel.busy.values()) < 0.6 * kernel._mean_core_cycles:
        lines.append(f"no pipe is busy 60% of the time: {_why_idle(kernel)}")
    if kernel.layer and (argument := _SPARED_BY.get(kernel.name)):
        lines.append(f"{argument} spares a step many kernels of this kind")
    return lines


def _why_idle(kernel: KernelResult) -> str:
    """With what an argument can do about it, if one can."""
    if isinstance(launched(kernel).code.plan, Written):
        return "they wait for each other; give each tile a second buffer, as queue(depth=2) does"
    if kernel.tiling.get("cores"):
        return 'they wait for each other; try tiling="tuned"'
    return "a core has too few tiles for its loads, its work and its stores to overlap"
