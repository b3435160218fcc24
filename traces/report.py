"""The HTML report: the data as JSON, with the page, style and scripts of `assets` around it."""

import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from npusim.base.files import PathLike
from npusim.isa.chip import Chip, macs_per_cycle, usable_bytes
from npusim.isa.disassembler import instruction_text
from npusim.isa.instructions import Instruction

from .budget import allowance
from .chips import chip_label
from .colours import MEMORY_COLOURS, PHASE_COLOURS, PIPE_COLOURS, TIME_COLOURS, kernel_colours
from .comparison import chip_differences, require_result
from .kernel import CoreEvents, Events, KernelResult, cube_type, events, launched, replays
from .page import save_packed_page
from .record import Record
from .schedule import KINDS, Schedule
from .summary import host_line
from .tables import cores_text, facts, waits_text
from .trust import trust

MOST_INSTRUCTIONS = 200_000
MOST_PASSES = 150_000
_SCRIPTS = (
    *("model", "tracks", "summary", "bars", "kernels", "lanes", "timeline", "schedule"),
    *("instructions", "roofline", "inspector", "report"),
)


def save_report(result: Record, path: PathLike, compare: Record | None) -> None:
    results = [result]
    if compare is not None:
        require_result("compare", compare)
        results.append(compare)
    names = (kernel.name for run in results for kernel in run._schedule.listed)
    chips, budget = [run.chip for run in results], MOST_INSTRUCTIONS // len(results)
    data = {
        "pipes": PIPE_COLOURS,
        "phases": PHASE_COLOURS,
        "times": TIME_COLOURS,
        "memories": {kind: MEMORY_COLOURS[kind] for kind in KINDS},
        "colours": list(kernel_colours(names).items()),
        "runs": [
            _totals(run, chips) | _kernels(run, budget) | _passes(run._schedule) for run in results
        ],
        "keys": [] if compare is None else chip_differences(result, compare),
    }
    save_packed_page(path, "report", _SCRIPTS, data)


def _totals(result: Record, chips: Sequence[Chip]) -> dict[str, Any]:
    chip, schedule = result.chip, result._schedule
    return {
        "what": result._title,
        "inputs": result._inputs,
        "chip": chip_label(chip, chips),
        "mhz": chip.clock_mhz,
        "peaks": {
            dtype: macs_per_cycle(chip, dtype) * chip.cube.cores * chip.clock_mhz * 1e6
            for dtype in chip.cube.dtypes
        },
        "bandwidth": chip.hbm.bandwidth,
        "usable": usable_bytes(chip),
        "cycles": result.cycles,
        "chips": result.chips,
        "ranks": [
            {"rank": rank, **schedule.breakdown(*busy)}
            for rank, busy in zip(schedule.ranks, schedule.busy, strict=True)
        ],
        "count": schedule.count,
        "joules": result.energy_j,
        "mfu": result.mfu,
        "samples": result.samples_per_s,
        "tokens": result.tokens_per_s,
        "breakdown": result.breakdown,
        "trust": trust(chip, result._weighted())._asdict(),
        "host": _in_symbols(host_line(result)),
        "peakMemory": result.peak_hbm_bytes,
        "tensors": schedule.held,
        "skipped": list(result.skipped.items()),
        "skippedUs": result.skipped_us,
    }


def _kernels(result: Record, budget: int) -> dict[str, Any]:
    """Launches that repeat each other share a kind."""
    kernels = result._schedule.shown
    distinct, which = replays(kernels)
    recorded = list(map(events, distinct))
    counts = (len(group.work) for own in recorded for group in own.groups)
    most = int(min(allowance(counts, budget), budget))
    texts = {"set-up and the issuing of instructions": 0}
    kinds = [
        _kind_data(kernel, result.chip) | {"groups": _groups(kernel, own, most, texts)}
        for kernel, own in zip(distinct, recorded, strict=True)
    ]
    fields = ("layer", "phase", "route", "rank", "stream", "_start", "micro_batch", "count")
    rows = [
        (kind, *attrgetter(*fields)(kernel), kernel._holding)
        for kernel, kind in zip(kernels, which, strict=True)
    ]
    return {"kinds": kinds, "texts": list(texts), "kernels": rows}


def _passes(schedule: Schedule) -> dict[str, Any]:
    """A long run lists each pattern's kernels once, and the page repeats them for each pass."""
    folded = schedule.folded if len(schedule.shown) < schedule.count else {}
    places = {id(kernel): place for place, kernel in enumerate(schedule.shown)} if folded else {}
    numbers = {pattern: number for number, pattern in enumerate(folded)}
    patterns = [
        [
            (places[id(listed)], own._start, lag, own._holding)
            for listed, own, lag in zip(kernels, pattern.kernels, pattern.lags, strict=True)
        ]
        for pattern, kernels in folded.items()
    ]
    passes = sorted(schedule.passes, key=attrgetter("start"))
    rows = [
        (own.rank, own.stream, own.section.name, own.section.chunk, own.micro_batch)
        + (round(own.start, 1), round(own.end, 1))
        + ((numbers[own.pattern], round(own.host, 1), own.held) if own.pattern in numbers else ())
        for own in passes[:MOST_PASSES]
    ]
    return {"patterns": patterns, "passes": rows, "passesLeftOut": len(passes) - len(rows)}


def _kind_data(kernel: KernelResult, chip: Chip) -> dict[str, Any]:
    lines = [line for line in facts(kernel, chip) if not line.startswith("route: ")]
    return {
        "name": kernel.name,
        "cores": kernel.cores,
        "where": cores_text(kernel),
        "cycles": kernel.cycles,
        "launch": kernel.launch_cycles,
        "macs": kernel.macs,
        "dtype": cube_type(kernel),
        "moved": sum(nbytes for path, nbytes in kernel.bytes.items() if "gm" in path),
        "hbm": kernel.hbm_bytes,
        "hits": kernel.l2_hit_rate,
        "padding": kernel.padding_share,
        "joules": kernel.energy_j,
        "bound": kernel.bound,
        "busy": [kernel.busy[pipe] for pipe in PIPE_COLOURS],
        "waits": [waits_text(kernel, pipe) for pipe in PIPE_COLOURS],
        "facts": list(map(_in_symbols, lines)),
    }


def _in_symbols(line: str) -> str:
    """A line of the terminal's, with the page's units."""
    return re.sub(r"(?<=\d )Bytes?", "B", re.sub(r"(?<=\d )u(?=[Js]\b)", "µ", line))


def _groups(kernel: KernelResult, own: Events, most: int, texts: dict[str, int]) -> list[Any]:
    return [_group_data(kernel, group, own.shortened, most, texts) for group in own.groups]


def _group_data(
    kernel: KernelResult, group: CoreEvents, shortened: float, most: int, texts: dict[str, int]
) -> dict[str, Any]:
    """By pipe: its busy cycles, and a flat list of (start, cycles, text number) for the first."""
    launch, lengths = launched(kernel), group.end - group.start
    origins = launch.code.origins(group.cores[0]) if shortened == 1 else None
    written: dict[Instruction, str] = {}
    busy = {"scalar": sum(end - start for start, end in group.issuing)}
    for pipe, places in group.work_by_pipe().items():
        busy[pipe] = busy.get(pipe, 0) + int(lengths[places].sum())
    slices = {"scalar": [n for start, end in group.issuing[:most] for n in (start, end - start, 0)]}
    shown = group.work[:most]
    for place, start, length in np.stack([shown, group.start[shown], lengths[shown]], 1).tolist():
        x = group.stream[place]
        if x not in written:
            written[x] = instruction_text(x, launch.tensors)
        text = written[x] + (f"\n{origins[place]}" if origins else "")
        slices.setdefault(x.pipe, []).extend((start, length, texts.setdefault(text, len(texts))))
    end = int(group.end.max(initial=0))
    return {
        "unit": group.unit,
        "cores": [launch.code.number_of(core) for core in group.cores],
        "end": round((end - kernel.launch_cycles) * shortened) + kernel.launch_cycles,
        "busy": {pipe: round(cycles * shortened) for pipe, cycles in busy.items()},
        "slices": slices,
    }
