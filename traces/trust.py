"""How much of a run is in kinds of kernel that were measured on its generation of chip."""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from npusim.isa.chip import Chip
from npusim.isa.plan import Written

from .kernel import KernelResult, launched

# By generation, each kind's weighted error. benchmarks.accuracy writes it; no time depends on it.
TABLE = Path(__file__).with_name("checked_kinds.json")
_FUSED = "FusionOp_"


class Trust(NamedTuple):
    generation: str
    share: float  # of the time, in kinds that were measured
    error: float  # theirs, weighted by their time in this run
    unchecked: dict[str, float]  # microseconds by kind, the longest first


def is_fused(kind: str) -> bool:
    return kind.startswith(_FUSED)


@cache
def _errors() -> dict[str, dict[str, float]]:
    errors: dict[str, dict[str, float]] = json.loads(TABLE.read_text(encoding="utf-8"))
    return errors


def _generation(chip: Chip) -> str:
    return "910A" if chip.has("coupled") else "950" if chip.has("plain_layouts") else "910B"


def trust(chip: Chip, kernels: Iterable[tuple[KernelResult, float]]) -> Trust:
    """A fused kernel is checked if each of its ops is, and a hand-written one never.

    Each kernel comes with how often it runs.
    """
    generation, unchecked = _generation(chip), defaultdict[str, float](float)
    errors, checked, off = _errors()[generation], 0.0, 0.0
    for kernel, times in kernels:
        name, time_us = kernel.name, kernel.time_us * times
        kinds = name.removeprefix(_FUSED).split("_") if is_fused(name) else [name]
        is_written = isinstance(launched(kernel).code.plan, Written)
        leaves_server = "gm>network" in kernel.bytes  # no collective was measured between servers
        if errors.keys() >= set(kinds) and not is_written and not leaves_server:
            checked += time_us
            off += time_us * max(errors[kind] for kind in kinds)
        else:
            unchecked[name] += time_us
    longest = dict(sorted(unchecked.items(), key=lambda item: -item[1]))
    total = checked + sum(longest.values())
    return Trust(generation, checked / (total or 1), off / (checked or 1), longest)
