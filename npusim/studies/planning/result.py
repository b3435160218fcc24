"""Plan: the ways that were simulated, and why the others were left out."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from npusim.base.text import printable
from npusim.base.units import size_text
from npusim.traces.tables import text_table

Row = dict[str, Any]
FASTEST = 10  # that are sure to be among the rows, and are printed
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

    def __str__(self) -> str:
        cells = [
            [
                *(f"{row[key]}" for key in ("batch", "accumulate", "recompute")),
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
        table = text_table(header, cells, ("parallel",)) if cells else "no way fits"
        return "\n".join([printable(self.title), table, *self._reasons()])

    def _reasons(self) -> list[str]:
        by_reason = defaultdict(list)
        for row in self.left_out:
            by_reason[row["reason"]].append(row)
        return [
            f"left out: {len(rows):,} {REASONS[reason]}, such as "
            f"{parallel_text(rows[0]['parallel'])}: {printable(rows[0]['why'])}"
            for reason, rows in by_reason.items()
        ]


def parallel_text(parallel: dict[str, Any]) -> str:
    """As --parallel takes it."""
    return ",".join(key if value is True else f"{key}={value}" for key, value in parallel.items())
