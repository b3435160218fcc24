"""Plan: the ways that were simulated, and why the others were left out."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from npusim.base.text import printable
from npusim.base.units import size_text
from npusim.fitting import parallel_text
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
        table = text_table(header, cells, ("parallel",)) if cells else "no way was found"
        return "\n".join([printable(self.title), table, *self._reasons()])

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
