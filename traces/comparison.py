"""Two results side by side: what differs in their chips, and where the time changed."""

from typing import NamedTuple

from npusim.base.errors import ArgumentError, shown

from .chips import differing_keys, value_text
from .record import Record
from .tables import text_table, total_line


class Difference(NamedTuple):
    name: str
    phase: str
    a_us: float
    b_us: float


def require_result(name: str, value: object) -> None:
    if not isinstance(value, Record):
        raise ArgumentError(f"{name} is {shown(value)}, but must be a Result")


def aligned_by(a: Record, b: Record) -> str:
    """The attribute of a kernel. An op has no layers, so its kernels go by name."""
    return "layer" if any(k.layer for result in (a, b) for k in result.kernels) else "name"


def differences(a: Record, b: Record) -> list[Difference]:
    """The largest first."""
    key = aligned_by(a, b)
    times: dict[tuple[str, str], list[float]] = {}
    for side, result in enumerate((a, b)):
        for kernel in result.kernels:
            times.setdefault((getattr(kernel, key), kernel.phase), [0, 0])[side] += kernel.time_us
    rows = (Difference(name, phase, *pair) for (name, phase), pair in times.items())
    return sorted(rows, key=lambda row: -abs(row.b_us - row.a_us))


def chip_differences(a: Record, b: Record) -> list[list[str]]:
    chips = a.chip, b.chip
    return [[key, *(value_text(key, chip[key]) for chip in chips)] for key in differing_keys(chips)]


def comparison_text(a: Record, b: Record, most: int | None) -> str:
    rows, keys = differences(a, b), chip_differences(a, b)
    cells = [
        [name, phase, f"{first:,.2f}", f"{second:,.2f}", f"{second - first:+,.2f}"]
        + [f"{second / first:.2f}" if first else ""]
        for name, phase, first, second in rows[:most]
    ]
    title = "layer" if aligned_by(a, b) == "layer" else "kernel"
    lines = [text_table(["chip key", "A", "B"], keys, ("chip key", "A", "B")), ""] if keys else []
    header = [title, "phase", "A us", "B us", "B - A", "B / A"]
    lines.append(text_table(header, cells, header[:2]))
    if rest := rows[len(cells) :]:
        lines.append(f"and {len(rest):,} more: {sum(r.b_us - r.a_us for r in rest):+,.2f} us")
    for letter, result in zip("AB", (a, b), strict=True):
        lines.append(f"{letter}: {total_line(result, [a.chip, b.chip]).splitlines()[0]}")
    return "\n".join(lines)
