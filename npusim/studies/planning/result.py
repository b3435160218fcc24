"""Plan: the ways that were simulated, and why the others were left out."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from npusim.base.files import PathLike
from npusim.base.text import printable
from npusim.base.units import size_text
from npusim.fitting import parallel_text
from npusim.traces.study_page import PagePoint, StudyPage, save_study_page
from npusim.traces.tables import text_table

from ..result import front_of

Row = dict[str, Any]
FASTEST = 10  # that are sure to be among the rows, and are printed
FIGURES = ("time_us", "tokens_per_s", "mfu", "peak_hbm_bytes")
_KEYS = ("batch", "accumulate", "recompute")
REASONS = {
    "split": "cannot be split so",
    "memory": "do not fit the memory",
    "time": "cannot be among the fastest",
    "error": "could not be simulated",
}


@dataclass(frozen=True)
class Plan:
    """`rows` fit, and go from the fastest. Each of `left_out` has a `reason`, and says `why`."""

    title: str
    rows: list[Row]
    left_out: list[Row]
    # For each row, microseconds by layer, by kernel and so on.
    _times: list[dict[str, dict[str, float]]] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        cells = [
            [
                *(f"{row[key]}" for key in _KEYS),
                parallel_text(row["parallel"]),
                f"{row['time_us'] / 1000:,.1f}",
                f"{row['tokens_per_s']:,.0f}",
                f"{row['mfu']:.1%}",
                size_text(row["peak_hbm_bytes"]),
            ]
            for row in self.rows[:FASTEST]
        ]
        header = [
            "batch",
            "accumulate",
            "recompute",
            "parallel",
            "ms",
            "tokens/s",
            "MFU",
            "peak memory",
        ]
        table = text_table(header, cells, ("parallel",)) if cells else "no way was found"
        return "\n".join([printable(self.title), table, *self._reasons()])

    def save_report(self, path: PathLike) -> None:
        """Write one HTML file that works offline: the front, the ways, and any two compared."""
        front = list(front_of(self.rows, ("time_us", "peak_hbm_bytes")))
        points = [
            PagePoint(
                [parallel_text(row["parallel"]), *(str(row[key]) for key in _KEYS)],
                {name: row[name] for name in FIGURES},
                row in front,
                error=None,
                settings={},
                totals={"activity": row["breakdown"], **times},
            )
            for row, times in zip(self.rows, self._times, strict=True)
        ]
        left_out = [(_way_text(row), row["reason"], row["why"]) for row in self.left_out]
        keys, against = ("parallel", *_KEYS), ("peak_hbm_bytes",)
        save_study_page(StudyPage(self.title, keys, points, against, left_out=left_out), path)

    def _why_none(self) -> str:
        """For a plan without rows. More memory is no help where no split is allowed."""
        reasons = {row["reason"]: row["why"] for row in reversed(self.left_out)}
        if "error" in reasons:
            return f"no way to train it could be simulated: {reasons['error']}"
        if "memory" in reasons:
            return "no way to train it fits; use more chips, a shorter seq or a larger hbm.size"
        return (
            "it cannot be split over so many chips, which must be dp x tp x pp: dp divides "
            "global_batch, tp divides the KV heads, and pp is at most the blocks; change chips or "
            "global_batch"
        )

    def _reasons(self) -> list[str]:
        by_reason = defaultdict(list)
        for row in self.left_out:
            by_reason[row["reason"]].append(row)
        return [
            f"left out: {len(rows):,} {REASONS[reason]}, such as "
            f"{parallel_text(rows[0]['parallel'])}: {printable(rows[0]['why'])}"
            for reason, rows in by_reason.items()
        ]


def _way_text(row: Row) -> str:
    others = (f"{key}={row[key]}" for key in _KEYS if key in row)
    return " ".join([parallel_text(row["parallel"]), *others])
