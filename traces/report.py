"""The HTML report: the data as JSON, with the page, style and scripts of `assets` around it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npusim.base.files import PathLike
from npusim.isa.chip import Chip, macs_per_cycle
from npusim.isa.disassembler import instruction_text
from npusim.isa.instructions import Instruction

from .budget import allowance
from .chips import chip_label
from .colours import PHASE_COLOURS, PIPE_COLOURS, kernel_colours
from .comparison import aligned_by, chip_differences, differences, require_result
from .kernel import CoreEvents, KernelResult, cube_type, events, launched, replays
from .page import packed, save_page, to_json
from .record import Record, busiest_rank
from .tables import cores_text, facts, waits_text

VERSION = 2
MOST_INSTRUCTIONS = 200_000
_SCRIPTS = ("model", "overview", "table", "timeline", "roofline", "inspector", "report")


def save_report(result: Record, path: PathLike, compare: Record | None) -> None:
    results, comparison = [result], None
    if compare is not None:
        require_result("compare", compare)
        results.append(compare)
        key = aligned_by(result, compare)
        comparison = {
            "by": key,
            "rows": differences(result, compare, key),
            "keys": chip_differences(result, compare),
        }
    names = (kernel.name for run in results for kernel in run._schedule.listed)
    details = [_details(run, MOST_INSTRUCTIONS // len(results)) for run in results]
    data = {
        "version": VERSION,
        "pipes": PIPE_COLOURS,
        "phases": PHASE_COLOURS,
        "colours": list(kernel_colours(names).items()),
        "runs": [_run_data(run, [other.chip for other in results]) for run in results],
        "comparison": comparison,
        # Most of the bytes, and not needed for the first screen.
        "details": packed(to_json(details).encode()),
    }
    save_page(path, "report", _SCRIPTS, data)


def _run_data(result: Record, chips: Sequence[Chip]) -> dict[str, Any]:
    """A kernel is its layer, phase and kind, the HBM that is held, its start and its count."""
    chip, kernels = result.chip, busiest_rank(result)
    distinct, which = replays(kernels)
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
        "hbm": chip.hbm.size,
        "cycles": result.cycles,
        "chips": result.chips,
        "rank": kernels[0].rank if kernels else 0,
        "count": result._schedule.count,
        "joules": result.energy_j,
        "mfu": result.mfu,
        "peakMemory": result.peak_hbm_bytes,
        "skipped": list(result.skipped.items()),
        "kinds": list(map(_kind_data, distinct)),
        "kernels": [
            (k.layer, k.phase, kind, k._held, k._start, k.count)
            for k, kind in zip(kernels, which, strict=True)
        ],
    }


def _kind_data(kernel: KernelResult) -> dict[str, Any]:
    """What the launches that repeat each other share."""
    return {
        "name": kernel.name,
        "cores": kernel.cores,
        "cycles": kernel.cycles,
        "launch": kernel.launch_cycles,
        "macs": kernel.macs,
        "dtype": cube_type(kernel),
        "hbm": kernel.hbm_bytes,
        "hits": round(kernel.l2_hit_rate, 3),
        "padding": round(kernel.padding_share, 3),
        "joules": float(f"{kernel.energy_j:.8g}"),
        "bound": kernel.bound,
        "busy": [round(kernel.busy[pipe]) for pipe in PIPE_COLOURS],
    }


def _details(result: Record, budget: int) -> dict[str, Any]:
    distinct, _ = replays(busiest_rank(result))
    recorded = list(map(events, distinct))
    counts = (len(group.work) for own in recorded for group in own.groups)
    most = int(min(allowance(counts, budget), budget))
    texts = {"set-up and the issuing of instructions": 0}
    kinds = [
        {
            "where": cores_text(kernel),
            "facts": facts(kernel, result.chip),
            "waits": [waits_text(kernel, pipe) for pipe in PIPE_COLOURS],
            "groups": [_group_data(kernel, g, own.shortened, most, texts) for g in own.groups],
        }
        for kernel, own in zip(distinct, recorded, strict=True)
    ]
    return {"kinds": kinds, "texts": list(texts)}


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
