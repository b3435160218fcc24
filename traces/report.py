"""The HTML report: the data as JSON, with the page, style and script of `assets` around it."""

import json
from importlib.resources import files
from typing import Any

from npusim.base.errors import ArgumentError, shown
from npusim.base.files import PathLike, write_text
from npusim.isa.chip import macs_per_cycle
from npusim.isa.disassembler import instruction_text
from npusim.isa.instructions import Instruction

from .budget import allowance
from .colours import PIPE_COLOURS, kernel_colours
from .kernel import CoreEvents, KernelResult, as_dict, events, launched, replays
from .record import Record, with_starts
from .tables import explanation

VERSION = 1
MOST_INSTRUCTIONS = 250_000


def save_report(result: Record, path: PathLike, compare: Record | None) -> None:
    if compare is not None and not isinstance(compare, Record):
        raise ArgumentError(f"compare is {shown(compare)}, but must be a Result")
    results = [result] if compare is None else [result, compare]
    data = {
        "version": VERSION,
        "pipes": PIPE_COLOURS,
        "colours": list(
            kernel_colours(kernel.name for r in results for kernel in r.kernels).items()
        ),
        "results": [_result_data(r) for r in results],
    }
    assets = files(__package__) / "assets"
    page, style, *scripts = (
        (assets / name).read_text("utf-8")
        for name in ("report.html", "report.css", "timeline.js", "report.js")
    )
    # No "<" is left in the data, so no name can close its script element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    write_text(
        path,
        page.replace("/*STYLE*/", style)
        .replace("/*SCRIPT*/", "".join(scripts))
        .replace("/*DATA*/", text),
    )


def _result_data(result: Record) -> dict[str, Any]:
    chip, (distinct, which) = result.chip, replays(result.kernels)
    recorded = [events(kernel).groups for kernel in distinct]
    counts = (len(group.work()) for groups in recorded for group in groups)
    most = int(min(allowance(counts, MOST_INSTRUCTIONS), MOST_INSTRUCTIONS))
    texts: dict[str, int] = {}
    details = [
        {
            "why": explanation(kernel, chip).partition("\n")[2],
            "groups": [_group_data(kernel, g, most, texts) for g in groups],
        }
        for kernel, groups in zip(distinct, recorded, strict=True)
    ]
    return {
        "chip": chip.name,
        "mhz": chip.clock_mhz,
        "cycles": result.cycles,
        "peak_macs": macs_per_cycle(chip, "float16") * chip.cube.cores * chip.clock_mhz * 1e6,
        "bandwidth": chip.hbm.bandwidth,
        "skipped": list(result.skipped.items()),
        "kernels": [
            as_dict(k) | {"start": start, "detail": i}
            for (start, k), i in zip(with_starts(result), which, strict=True)
        ],
        "details": details,
        "texts": list(texts),
    }


def _group_data(
    kernel: KernelResult, group: CoreEvents, most: int, texts: dict[str, int]
) -> dict[str, Any]:
    """By pipe, a flat list of (start, cycles, text number)."""
    places, launch = group.work(), launched(kernel)
    origins = launch.code.origins[group.cores[0]] if launch.code.origins else None
    written: dict[Instruction, str] = {}
    issue = texts.setdefault("issuing instructions", len(texts))
    pipes: dict[str, list[int]] = {
        "scalar": [n for start, end in group.issuing[:most] for n in (start, end - start, issue)]
    }
    for place in places[:most]:
        x, start = group.stream[place], int(group.start[place])
        if x not in written:
            written[x] = instruction_text(x, launch.tensors)
        text = written[x] + (f"\n{origins[place]}" if origins else "")
        pipes.setdefault(x.pipe, []).extend(
            (start, int(group.end[place]) - start, texts.setdefault(text, len(texts)))
        )
    return {
        "unit": group.unit,
        "cores": [launch.code.number_of(core) for core in group.cores],
        "pipes": pipes,
        "cut": int(group.start[places[most]]) if len(places) > most else None,
    }
