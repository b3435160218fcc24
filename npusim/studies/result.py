"""Sweep: the rows of a sweep, as tables and plots."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError, unknown
from npusim.base.files import PathLike, write_text
from npusim.base.units import size_text
from npusim.isa.chip import Chip, chip_keys, parameters
from npusim.traces.chips import chip_label, differing_keys, value_text
from npusim.traces.study_page import PagePoint, StudyPage, save_study_page
from npusim.traces.tables import csv_text, text_table

from .points import key_name
from .store import FIGURES, TOTALS, Outcome

COLUMNS = (
    "cycles",
    "time_us",
    "error",
    "energy_j",
    "area_mm2",
    "peak_hbm_bytes",
    "pareto",
    "skipped_us",
    "power_w",
)
TOTAL_COLUMNS = ("kernels", "time_us", "share", "energy_j")
WORKLOAD_COLUMNS = (*FIGURES, "power_w")
AIMS = ("time_us", "energy_j", "area_mm2")
STAND_INS = "skipped_us is the part of the time that stand-in kernels take for ops that we lack"
_MEANS = "times and energies are geometric means of the workloads'; power and memory the largest"
Row = dict[str, Any]


def figures_of(outcome: Outcome) -> Row:
    """Of one workload at one point."""
    time_us = outcome["time_us"]
    power = time_us and outcome["energy_j"] / time_us * 1e6
    return {name: outcome[name] for name in FIGURES} | {"power_w": power}


def mark_pareto(rows: Sequence[Row]) -> None:
    for row in rows:
        row["pareto"] = False
    for row in front_of([row for row in rows if not row["error"]], AIMS):
        row["pareto"] = True


def front_of(rows: Sequence[Row], aims: Sequence[str]) -> Iterator[Row]:
    """In order of the aims, a row can only be beaten by one that is on the front already."""
    front, aims_of = np.empty((0, len(aims))), itemgetter(*aims)
    for row in sorted(rows, key=aims_of):
        own = aims_of(row)
        if not ((front <= own).all(axis=1) & (front < own).any(axis=1)).any():
            front = np.vstack([front, own])
            yield row


def point_text(point: Mapping[str, Any]) -> str:
    def text(key: str, value: Any) -> str:
        is_number = key_name(key) in chip_keys() and not isinstance(value, str)
        return value_text(key_name(key), value) if is_number else str(getattr(value, "name", value))

    return " ".join(f"{key}={text(key, value)}" for key, value in point.items())


def doubt_lines(doubts: Sequence[Row]) -> list[str]:
    if not doubts:
        return ["the order of the fastest holds as each fitted or assumed value moves in its range"]
    lines = ["the answer rests on values that are fitted or assumed:"]
    for doubt in doubts:
        subject = "the best point"
        if doubt["overtaken"]:
            first = point_text(doubt["fastest"]) or "the chip as it is"
            subject = f"the order changes, with {first} first; the former best"
        elif doubt["reorders"]:
            subject = "the order changes behind the best point, which"
        gain = f"gains {doubt['gain']:z.1%}, not {doubt['gain_before']:z.1%}"
        lines.append(f"  with {doubt['factor']:g} times {doubt['key']}, {subject} {gain}")
    return lines


@dataclass(frozen=True)
class Sweep:
    """`rows` are flat dicts of the swept keys and the figures; a grid's last key runs fastest.

    With `sensitivity`, `rests_on` has the fitted and assumed values that change the answer.
    """

    keys: tuple[str, ...]
    rows: list[Row]
    # By row, and by workload.
    _outcomes: Mapping[int, Mapping[str, Outcome]] = field(
        default_factory=dict, repr=False, compare=False
    )
    rests_on: list[Row] | None = None
    _title: str = field(default="a sweep", repr=False, compare=False)
    _chips: Mapping[int, Chip] = field(default_factory=dict, repr=False, compare=False)  # by row

    def __str__(self) -> str:
        forms: dict[str, Any] = {
            "cycles": "{:,}".format,
            "time_us": "{:,.2f}".format,
            "skipped_us": "{:,.2f}".format,
            "energy_j": "{:.4g}".format,
            "power_w": "{:,.0f}".format,
            "area_mm2": "{:,.0f}".format,
            "peak_hbm_bytes": size_text,
            "pareto": "*".__mul__,
            "error": str,
        }
        if not self._has_stand_ins:
            del forms["skipped_us"]
        cells = [
            [
                *labels,
                *("" if row[name] is None else form(row[name]) for name, form in forms.items()),
            ]
            for labels, row in zip(self._labels(), self.rows, strict=True)
        ]
        table = text_table([*self.keys, *forms], cells, (*self.keys, "error"))
        return "\n".join([table, *self._notes()])

    def _notes(self) -> list[str]:
        doubts = [] if self.rests_on is None else doubt_lines(self.rests_on)
        return [_MEANS] * self._has_several + [STAND_INS] * self._has_stand_ins + doubts

    def by(self, key: str) -> list[Row]:
        """Each point's totals by "workload", "layer", "kernel", "phase" or "bound".

        They follow its swept keys and, if there are several, the workload's name.
        """
        if key not in ("workload", *TOTALS):
            raise unknown("key", key, ("workload", *TOTALS))
        named = key == "workload" or self._has_several
        return [
            {name: self.rows[place][name] for name in self.keys}
            | ({"workload": workload} if named else {})
            | total
            for place, outcomes in sorted(self._outcomes.items())
            for workload, outcome in outcomes.items()
            for total in ([figures_of(outcome)] if key == "workload" else outcome[key])
        ]

    @property
    def _has_stand_ins(self) -> bool:
        return any(row["skipped_us"] for row in self.rows)

    @property
    def _has_several(self) -> bool:
        return any(len(outcomes) > 1 for outcomes in self._outcomes.values())

    def save_csv(self, path: PathLike) -> None:
        self._save(path, (*self.keys, *COLUMNS), self.rows)

    def save_report(self, path: PathLike) -> None:
        """Write one HTML file that works offline: the front, the points, and any two compared."""
        figures = [*AIMS, "power_w", "peak_hbm_bytes", *["skipped_us"] * self._has_stand_ins]
        chips = list(dict.fromkeys(self._chips.values()))
        swept = set(map(key_name, self.keys))
        keys = [key for key in differing_keys(chips) if key not in swept] if chips else []
        settings = {
            chip: {key: value_text(key, parameters(chip).get(key, "")) for key in keys}
            for chip in chips
        }
        points = [
            PagePoint(
                labels,
                {name: row[name] for name in figures},
                row["pareto"],
                row["error"],
                settings[self._chips[place]] if place in self._chips else {},
                self._times(self._outcomes.get(place, {})),
            )
            for place, (labels, row) in enumerate(zip(self._labels(), self.rows, strict=True))
        ]
        save_study_page(StudyPage(self._title, self.keys, points, AIMS[:0:-1], self._notes()), path)

    @staticmethod
    def _times(outcomes: Mapping[str, Outcome]) -> dict[str, dict[str, float]]:
        """Of one point, by each of `TOTALS`."""
        if not outcomes or any(outcome["error"] for outcome in outcomes.values()):
            return {}
        several = len(outcomes) > 1
        whole = {"workload": {name: own["time_us"] for name, own in outcomes.items()}}
        return (whole if several else {}) | {
            key: {
                f"{workload}: " * several + total[key]: total["time_us"]
                for workload, outcome in outcomes.items()
                for total in outcome[key]
            }
            for key in TOTALS
        }

    def _save(self, path: PathLike, header: Sequence[str], rows: Iterable[Row]) -> None:
        label = self._labeller()
        cells = (
            [
                v if isinstance(v := row[key], int | float | None) else label(key, v)
                for key in header
            ]
            for row in rows
        )
        write_text(path, csv_text(header, cells))

    def _save_totals(self, path: PathLike, key: str) -> None:
        if key == "workload":
            columns = [key, *WORKLOAD_COLUMNS]
        else:
            columns = ["workload"] * self._has_several + [key, *TOTAL_COLUMNS]
        self._save(path, (*self.keys, *columns), self.by(key))

    def plot(self, path: PathLike | None = None) -> Any:
        """Draw time as a line for one swept key, or as a heat map for two."""
        from . import plots  # matplotlib is slow to import

        keys, labels = self._varying_keys() or self.keys[:1], self._labels()
        if not 0 < len(keys) <= 2:
            raise ArgumentError(
                f"a plot shows one or two keys, but {len(keys)} vary; use plot_pareto or save_csv"
            )
        axes = {key: [own[self.keys.index(key)] for own in labels] for key in keys}
        draw = plots.line if len(keys) == 1 else plots.heat_map
        return draw(path, axes, [row["time_us"] or np.nan for row in self.rows])

    def plot_pareto(self, path: PathLike | None = None) -> Any:
        """Draw time against energy and against area, with the Pareto front numbered."""
        from . import plots

        varying = [self.keys.index(key) for key in self._varying_keys()]
        names = [", ".join(f"{self.keys[i]}={own[i]}" for i in varying) for own in self._labels()]
        return plots.pareto(path, self.rows, names)

    def _labeller(self) -> Any:
        values = (row[key] for row in self.rows for key in self.keys)
        chips = list({value: None for value in values if isinstance(value, Chip)})
        names = {chip: chip_label(chip, chips) for chip in chips}

        def label(key: str, value: object) -> str:
            if isinstance(value, Chip):
                return names[value]
            if key_name(key) in chip_keys() and isinstance(value, int | float | tuple):
                return value_text(key_name(key), value)
            return "" if value is None else str(value)

        return label

    def _labels(self) -> list[list[str]]:
        label = self._labeller()
        return [[label(key, row[key]) for key in self.keys] for row in self.rows]

    def _varying_keys(self) -> list[str]:
        columns = zip(self.keys, zip(*self._labels(), strict=True), strict=True)
        return [key for key, labels in columns if len(set(labels)) > 1]
