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
    return "layer" if any(k.layer for result in (a, b) for k, _ in result._weighted()) else "name"


def differences(a: Record, b: Record, key: str) -> list[Difference]:
    """The largest first."""
    times: dict[tuple[str, str], list[float]] = {}
    for side, result in enumerate((a, b)):
        for kernel, count in result._weighted():
            pair = times.setdefault((getattr(kernel, key), kernel.phase), [0, 0])
            pair[side] += kernel.time_us * count
    rows = (Difference(name, phase, *pair) for (name, phase), pair in times.items())
    return sorted(rows, key=lambda row: -abs(row.b_us - row.a_us))


def chip_differences(a: Record, b: Record) -> list[list[str]]:
    """Of a list, such as the features, each side has only what the other lacks."""
    rows = []
    for key in differing_keys([a.chip, b.chip]):
        values = [a.chip[key], b.chip[key]]
        if isinstance(values[0], tuple):
            shared = set(values[0]) & set(values[1])
            values = [", ".join(item for item in own if item not in shared) for own in values]
        rows.append([key, *(value_text(key, value) for value in values)])
    return rows


def comparison_text(a: Record, b: Record, most: int | None) -> str:
    keys = [
        f"{key}: {first or '-'} -> {second or '-'}" for key, first, second in chip_differences(a, b)
    ]
    tables = [_table(a, b, key, most) for key in dict.fromkeys(("name", aligned_by(a, b)))]
    totals = [
        f"{letter}: {total_line(result, [a.chip, b.chip]).splitlines()[0]}"
        for letter, result in zip("AB", (a, b), strict=True)
    ]
    return "\n\n".join(filter(None, ["\n".join(keys), *tables, "\n".join(totals)]))


def _table(a: Record, b: Record, key: str, most: int | None) -> str:
    rows = differences(a, b, key)
    cells = [
        [name, phase, f"{first:,.2f}", f"{second:,.2f}", f"{second - first:+,.2f}"]
        + [f"{second / first:.2f}" if first else ""]
        for name, phase, first, second in rows[:most]
    ]
    header = ["layer" if key == "layer" else "kernel", "phase", "A us", "B us", "B - A", "B / A"]
    table = text_table(header, cells, header[:2])
    if rest := rows[len(cells) :]:
        table += f"\nand {len(rest):,} more: {sum(r.b_us - r.a_us for r in rest):+,.2f} us"
    return table
