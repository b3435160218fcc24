"""Simulating each known kernel of a profile, beside its measured time."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any

from npusim.base.errors import ArgumentError, Error
from npusim.base.files import PathLike
from npusim.isa.chip import Chip
from npusim.machine.l2 import L2
from npusim.progress import progress
from npusim.running import run
from npusim.traces.tables import csv_text, printable, text_table

from .inference import Guess, Inference
from .profile import Launch, Stored, read_profile

VERSION = 1
_COLUMNS = ("line", "name", "type", "inputs", "l2", "measured_us", "simulated_us", "inferred")


@dataclass
class Replay:
    chip: Chip
    kernels: list[dict[str, Any]] = field(default_factory=list)
    skipped_us: dict[tuple[str, str], float] = field(default_factory=dict)  # by (type, reason)
    skipped_count: Counter[tuple[str, str]] = field(default_factory=Counter)

    def to_dict(self) -> dict[str, Any]:
        measured, simulated = (
            sum(row[key] for row in self.kernels) for key in ("measured_us", "simulated_us")
        )
        whole = measured + sum(self.skipped_us.values()) or 1
        skipped = [
            {
                "type": kind,
                "count": self.skipped_count[kind, why],
                "time_us": time,
                "share": time / whole,
                "reason": why,
            }
            for (kind, why), time in sorted(self.skipped_us.items(), key=lambda item: -item[1])
        ]
        totals = {
            "measured_us": measured,
            "simulated_us": simulated,
            "replayed_share": measured / whole,
        }
        return {
            "version": VERSION,
            "chip": self.chip.name,
            **totals,
            "kernels": self.kernels,
            "skipped": skipped,
        }

    def csv(self) -> str:
        return csv_text(_COLUMNS, ([row[name] for name in _COLUMNS] for row in self.kernels))

    def __str__(self) -> str:
        data = self.to_dict()
        rows = [
            [k["type"], k["inputs"], k["l2"], f"{k['measured_us']:.2f}", f"{k['simulated_us']:.2f}"]
            + [
                f"{k['simulated_us'] / k['measured_us'] - 1:+.0%}" if k["measured_us"] else "",
                k["inferred"],
            ]
            for k in self.kernels
        ]
        skipped = [
            [s["type"], str(s["count"]), f"{s['time_us']:,.2f}", f"{s['share']:.2%}", s["reason"]]
            for s in data["skipped"]
        ]
        words = ("kernel", "inputs", "L2", "inferred", "skipped", "reason")
        return "\n\n".join(
            [
                text_table(
                    ["kernel", "inputs", "L2", "measured us", "simulated us", "error", "inferred"],
                    rows,
                    words,
                ),
                text_table(["skipped", "count", "measured us", "share", "reason"], skipped, words),
                f"{len(rows)} kernels replayed on {printable(self.chip.name)}, "
                f"{data['replayed_share']:.1%} of the profile's time: "
                f"measured {data['measured_us']:,.1f} us, simulated {data['simulated_us']:,.1f} us",
            ]
        )


def replay(path: PathLike, chip: Chip, all_cores: Collection[str] = ()) -> Replay:
    """A kernel gets no more cores than it had in the profile, unless its unit is in `all_cores`."""
    launches = list(read_profile(path))
    if not launches:
        raise ArgumentError(f"{path} has a header but no kernel")
    result, inference, l2 = Replay(chip), Inference(), L2(chip.l2.size)

    @cache
    def simulate(guess: Guess, cores: int, state: str) -> float:
        unit = "cube" if guess.kernel.startswith(("Conv", "Backprop", "MatMul")) else "vector"
        most = getattr(chip, unit).cores
        target = (
            chip
            if unit in all_cores
            else chip.replace({f"{unit}.cores": min(max(cores, 0) or most, most)})
        )
        kernels = run(guess.op, *guess.specs, chip=target, l2=state).kernels
        return sum(kernel.time_us for kernel in kernels if kernel.name.endswith(guess.kernel))

    with progress("replay", len(launches)) as advance:
        for launch in launches:
            state = _l2_state(l2, launch)
            try:
                guess = inference.guess(launch)
                time = simulate(guess, launch.cores, state)
            except Error as error:
                key = launch.type, str(error)
                result.skipped_us[key] = result.skipped_us.get(key, 0) + launch.time_us
                result.skipped_count[key] += 1
            else:
                inputs = ", ".join("x".join(map(str, spec.shape)) for spec in guess.specs)
                values = (
                    launch.line,
                    launch.name,
                    launch.type,
                    inputs,
                    state,
                    launch.time_us,
                    time,
                    guess.inferred,
                )
                result.kernels.append(dict(zip(_COLUMNS, values, strict=True)))
            advance()
    return result


def _nbytes(tensor: Stored) -> int:
    return prod(tensor.shape) * (2 if "16" in tensor.dtype else 4)


def _l2_state(l2: L2, launch: Launch) -> str:
    """Warm if the largest input could still be in L2. Tensors have no names, so sizes stand in."""
    largest = max(map(_nbytes, launch.inputs), default=0)
    warm = 2 * l2.resident.get(str(largest), 0) >= largest
    l2.touch({str(size): size for size in map(_nbytes, (*launch.inputs, *launch.outputs))})
    return "warm" if warm else "cold"
