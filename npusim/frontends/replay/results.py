"""What a replay found: totals that grow with the distinct kernels, and a compact row for each."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npusim.isa.chip import Chip

from .launch import AI_CORE, Launch
from .profile import Part

VERSION = 1
_SLOW = 1.5  # times what ours takes, for a kernel to be worth tuning

Row = dict[str, Any]


class Simulated(NamedTuple):
    """What all launches of one kernel in one state of L2 share."""

    type: str
    engine: str
    unit: str
    inputs: str
    l2: str
    time_us: float
    inferred: str


@dataclass(slots=True)
class _Total:
    count: int = 0
    measured_us: float = 0.0
    simulated_us: float = 0.0
    projected_us: float = 0.0

    def add(self, measured: float, simulated: float = 0.0, projected: float = 0.0) -> None:
        self.count += 1
        self.measured_us += measured
        self.simulated_us += simulated
        self.projected_us += projected

    def times(self) -> Row:
        return {
            "measured_us": self.measured_us,
            "simulated_us": self.simulated_us,
            "projected_us": self.projected_us,
        }


@dataclass(slots=True)
class _Scope:
    """The totals of a part, or of the whole."""

    replayed: _Total = field(default_factory=_Total)  # of the AI cores' kernels
    engines_us: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def to_dict(self) -> Row:
        others = dict(self.engines_us)
        cores = others.pop(AI_CORE, 0.0)
        return {
            "count": self.replayed.count,
            **self.replayed.times(),
            "replayed_share": self.replayed.measured_us / (cores or 1),
            "ai_core_us": cores,
            "other_us": others,
        }


@dataclass
class _Kernels:
    """By column, in 56 bytes a kernel: a dict for each would take ten times that."""

    lines: "array[int]" = field(default_factory=lambda: array("q"))
    measured_us: "array[float]" = field(default_factory=lambda: array("d"))
    projected_us: "array[float]" = field(default_factory=lambda: array("d"))
    files: list[str] = field(default_factory=list)
    parts: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    simulated: list[Simulated] = field(default_factory=list)


def _totals() -> Any:
    return field(default_factory=lambda: defaultdict(_Total), init=False, repr=False)


@dataclass
class Replay:
    """Its totals are of the AI cores' kernels. Other engines work beside them, so count apart."""

    chip: Chip
    is_projection: bool = False  # whether the chip differs from the profiled one
    keeps_kernels: bool = True
    _whole: _Scope = field(default_factory=_Scope, init=False, repr=False)
    _parts: dict[Part, tuple[int, _Scope]] = field(default_factory=dict, init=False, repr=False)
    _kernels: _Kernels = field(default_factory=_Kernels, init=False, repr=False)
    _types: dict[tuple[str, ...], _Total] = _totals()
    _shapes: dict[tuple[str, ...], _Total] = _totals()  # by type and inputs
    _skipped: dict[tuple[str, ...], _Total] = _totals()  # by type and reason
    _others: dict[tuple[str, ...], _Total] = _totals()  # by engine and type

    def add(self, file: str, part: Part, launch: Launch, ours: Simulated, projected: float) -> None:
        number, scope = self._count(part, launch)
        totals = [self._others[ours.engine, ours.type]] if ours.engine != AI_CORE else []
        for total in totals or (
            self._whole.replayed,
            scope.replayed,
            self._types[ours.type,],
            self._shapes[ours.type, ours.inputs],
        ):
            total.add(launch.time_us, ours.time_us, projected)
        if self.keeps_kernels:
            kernels = self._kernels
            kernels.lines.append(launch.line)
            kernels.measured_us.append(launch.time_us)
            kernels.projected_us.append(projected)
            kernels.files.append(file)
            kernels.parts.append(number)
            kernels.names.append(launch.name)
            kernels.simulated.append(ours)

    def add_unsimulated(self, part: Part, launch: Launch, reason: str = "") -> None:
        self._count(part, launch)
        engine, kind = launch.engine, launch.type or "N/A"
        total = self._skipped[kind, reason] if engine == AI_CORE else self._others[engine, kind]
        total.add(launch.time_us)

    def _count(self, part: Part, launch: Launch) -> tuple[int, _Scope]:
        if part not in self._parts:
            self._parts[part] = len(self._parts), _Scope()
        for scope in (self._whole, self._parts[part][1]):
            scope.engines_us[launch.engine] += launch.time_us
        return self._parts[part]

    def kernel_rows(self) -> Iterator[Row]:
        kernels, parts = self._kernels, list(self._parts)
        for place, ours in enumerate(kernels.simulated):
            number = kernels.parts[place]
            yield {
                "line": kernels.lines[place],
                "name": kernels.names[place],
                "type": ours.type,
                "engine": ours.engine,
                "unit": ours.unit,
                "inputs": ours.inputs,
                "l2": ours.l2,
                "measured_us": kernels.measured_us[place],
                "simulated_us": ours.time_us,
                "projected_us": kernels.projected_us[place],
                "inferred": ours.inferred,
                "file": kernels.files[place],
                "part": number,
                "device": parts[number].device,
                "step": parts[number].step,
            }

    @property
    def kernels(self) -> list[Row]:
        return list(self.kernel_rows())

    def summary(self) -> Row:
        """All of `to_dict` but the kernels."""
        whole = self._whole.to_dict()
        slow = (
            row
            for row in _rows(self._shapes.items(), "type", "inputs")
            if row["measured_us"] > _SLOW * row["simulated_us"]
        )
        return {
            "version": VERSION,
            "chip": self.chip.name,
            **whole,
            "parts": [part._asdict() | scope.to_dict() for part, (_, scope) in self._parts.items()],
            "types": _rows(self._types.items(), "type"),
            "tuning_candidates": sorted(slow, key=lambda r: r["simulated_us"] - r["measured_us"]),
            "skipped": [
                {
                    "type": row["type"],
                    "count": row["count"],
                    "time_us": row["measured_us"],
                    "share": row["measured_us"] / (whole["ai_core_us"] or 1),
                    "reason": row["reason"],
                }
                for row in _rows(self._skipped.items(), "type", "reason")
            ],
            "other_tasks": [
                row if row["simulated_us"] else row | {"simulated_us": None, "projected_us": None}
                for row in _rows(self._others.items(), "engine", "type")
            ],
        }

    def to_dict(self) -> Row:
        return self.summary() | {"kernels": self.kernels}


def _rows(totals: Iterable[tuple[tuple[str, ...], _Total]], *keys: str) -> list[Row]:
    """The longest first."""
    rows = [
        dict(zip(keys, values, strict=True)) | {"count": total.count} | total.times()
        for values, total in totals
    ]
    return sorted(rows, key=lambda row: -row["measured_us"])
