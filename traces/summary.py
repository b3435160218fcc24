"""A network's run on one screen."""

from npusim.base.text import printable
from npusim.base.units import size_text

from .record import Record
from .tables import energy_line, text_table, total_line
from .trust import trust

_MOST_ROWS = {"phase": 3, "kernel": 6, "layer": 4}
_WIDEST_NAME = 48


def summary(result: Record) -> str:
    rows = []
    for key, most in _MOST_ROWS.items():
        totals = [row for row in result.by(key) if row[key]]
        for place, row in enumerate(totals[:most]):
            heading = f"{key}s" if len(totals) <= most else f"{most} of {len(totals)} {key}s"
            rows.append(
                [
                    "" if place else heading,
                    _shortened(row[key]),
                    f"{row['kernels']:,}",
                    f"{row['time_us']:,.1f}",
                    f"{row['share']:.1%}",
                ]
            )
    table = text_table(["costliest", "", "kernels", "time us", "share"], rows, ("costliest", ""))
    memory = f"peak memory: {size_text(result.peak_hbm_bytes)} of {size_text(result.chip.hbm.size)}"
    energy = energy_line(result.energy, result.time_us)
    facts = [memory, energy] if result._memory else [energy]
    return "\n".join(
        [printable(result._title), table, *facts, _trust_line(result), total_line(result)]
    )


def _trust_line(result: Record) -> str:
    generation, share, error, _ = trust(result.chip, result.kernels)
    line = f"checked: {share:.0%} of the time is in kinds of kernel measured on the {generation}"
    return line + f", where ours are {error:.0%} off" * bool(share)


def _shortened(name: str) -> str:
    half = _WIDEST_NAME // 2 - 2
    return name if len(name) <= _WIDEST_NAME else f"{name[:half]}...{name[-half:]}"
