"""Simulating each known kernel of a profile, beside its measured time."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from npusim.base.errors import ArgumentError, Error
from npusim.base.files import PathLike
from npusim.isa.chip import Chip
from npusim.machine.timing import Timer
from npusim.progress import progress
from npusim.traces.tables import csv_text, printable, text_table

from .history import Warmth, with_warmth
from .profile import Launch, read_profile
from .rebuilding import uses_cube
from .simulating import Rebuilder, timed

VERSION = 1
COLUMNS = ("line", "name", "type", "inputs", "l2", "measured_us", "simulated_us", "inferred")
_SLOW = 1.5  # times what ours takes, for a kernel to be worth tuning
_LISTED = 20  # of those, on the screen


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
            "types": self._totals("type"),
            "tuning_candidates": self._candidates(),
            "kernels": self.kernels,
            "skipped": skipped,
        }

    def _totals(self, *keys: str) -> list[dict[str, Any]]:
        groups = defaultdict(list)
        for row in self.kernels:
            groups[tuple(row[key] for key in keys)].append(row)
        rows = [
            dict(zip(keys, values, strict=True))
            | {"count": len(own)}
            | {time: sum(row[time] for row in own) for time in ("measured_us", "simulated_us")}
            for values, own in groups.items()
        ]
        return sorted(rows, key=lambda row: -row["measured_us"])

    def _candidates(self) -> list[dict[str, Any]]:
        """The kernels that took much longer on the chip than ours do, by the time to gain."""
        slow = (
            r
            for r in self._totals("type", "inputs")
            if r["measured_us"] > _SLOW * r["simulated_us"]
        )
        return sorted(slow, key=lambda row: row["simulated_us"] - row["measured_us"])

    def csv(self) -> str:
        return csv_text(COLUMNS, ([row[name] for name in COLUMNS] for row in self.kernels))

    def text(self, each_kernel: bool = False) -> str:
        data, times = self.to_dict(), ["measured us", "simulated us", "error"]
        tables = {
            ("type", "count", *times): [
                [row["type"], str(row["count"]), *_times(row)] for row in data["types"]
            ],
            ("worth tuning", "inputs", "count", *times): [
                [row["type"], _short(row["inputs"]), str(row["count"]), *_times(row)]
                for row in data["tuning_candidates"][:_LISTED]
            ],
            ("kernel", "inputs", "L2", *times, "inferred"): [
                [row["type"], _short(row["inputs"]), row["l2"], *_times(row), row["inferred"]]
                for row in (self.kernels if each_kernel else ())
            ],
            ("skipped", "count", "measured us", "share", "reason"): [
                [
                    s["type"],
                    str(s["count"]),
                    f"{s['time_us']:,.2f}",
                    f"{s['share']:.2%}",
                    s["reason"],
                ]
                for s in data["skipped"]
            ],
        }
        words = ("type", "worth tuning", "kernel", "inputs", "L2", "inferred", "skipped", "reason")
        total = (
            f"{len(self.kernels)} kernels replayed on {printable(self.chip.name)}, "
            f"{data['replayed_share']:.1%} of the profile's time: "
            f"measured {data['measured_us']:,.1f} us, simulated {data['simulated_us']:,.1f} us"
        )
        if talking := sum(
            s["share"] for s in data["skipped"] if s["type"].lower().startswith("hcom")
        ):
            total += (
                f"\n{talking:.1%} of the profile's time is communication, which is not modelled"
            )
        shown = (text_table(header, rows, words) for header, rows in tables.items() if rows)
        return "\n\n".join([*shown, total])

    __str__ = text


def _times(row: dict[str, Any]) -> list[str]:
    measured, simulated = row["measured_us"], row["simulated_us"]
    error = f"{simulated / measured - 1:+.0%}" if measured else ""
    return [f"{measured:,.2f}", f"{simulated:,.2f}", error]


def _short(inputs: str) -> str:
    return inputs if len(inputs) <= 50 else f"{inputs[:47]}..."


def replay(
    path: PathLike, chip: Chip, all_cores: Collection[str] = (), exact: bool = False
) -> Replay:
    """A kernel gets no more cores than it had in the profile, unless its unit is in `all_cores`."""
    launches = list(read_profile(path))
    if not launches:
        raise ArgumentError(f"{path} has a header but no kernel")
    result, rebuilder, timer = Replay(chip), Rebuilder(chip, all_cores), Timer(chip, exact)
    with progress("replay", len(launches)) as advance:
        for launch, warmth in with_warmth(launches, chip):
            try:
                program, inferred = rebuilder.of(launch)
            except Error as error:
                key = launch.type, str(error)
                result.skipped_us[key] = result.skipped_us.get(key, 0) + launch.time_us
                result.skipped_count[key] += 1
            else:
                kernels = timed(launch, program, warmth, timer)
                shapes = ("x".join(map(str, t.shape)) for t in launch.inputs if t.shape)
                result.kernels.append(
                    {
                        "line": launch.line,
                        "name": launch.name,
                        "type": launch.type,
                        "unit": "cube" if uses_cube(launch.type) else "vector",
                        "inputs": ", ".join(shapes),
                        "l2": _state(launch, warmth),
                        "measured_us": launch.time_us,
                        "simulated_us": sum(kernel.time_us for kernel in kernels),
                        "inferred": inferred,
                    }
                )
            advance()
    return result


def _state(launch: Launch, warmth: Warmth) -> str:
    """Warm if most of the inputs' bytes are in L2."""
    pairs = zip(launch.inputs, warmth.held, strict=True)
    return "warm" if sum(tensor.nbytes * (share - 0.5) for tensor, share in pairs) >= 0 else "cold"
