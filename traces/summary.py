"""A network's run on one screen."""

from npusim.base.text import printable
from npusim.base.units import size_text
from npusim.isa.chip import usable_bytes

from .record import Record
from .schedule import kinds_text
from .tables import energy_line, text_table, total_line
from .trust import trust

_MOST_ROWS = {"phase": 3, "kernel": 5, "layer": 4}
_WIDEST_NAME = 48
_WIDEST_LINE = 100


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
    facts = [_rates_line(result), _breakdown_line(result), *_memory_lines(result)]
    facts += [energy_line(result.energy, result.time_us), _trust_line(result), host_line(result)]
    return "\n".join([printable(result._title), table, *filter(None, facts), total_line(result)])


def _rates_line(result: Record) -> str:
    unit = "samples" if result.tokens_per_s is None else "tokens"
    rate, mfu = result.tokens_per_s or result.samples_per_s, f"MFU {result.mfu:.1%}"
    if rate is None:
        return f"rate: {mfu}"
    each = f" ({_figure(rate / result.chips)} on each chip)" * (result.chips > 1)
    return f"rate: {_figure(rate)} {unit}/s{each}, {mfu}"


def _figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _breakdown_line(result: Record) -> str:
    shares = {name: us / (result.time_us or 1) for name, us in result.breakdown.items()}
    if shares["compute"] == 1:
        return ""
    parts = ", ".join(f"{name} {share:.1%}" for name, share in shares.items() if share >= 5e-4)
    is_bubble = len(result._schedule.ranks) > 1 and not result.chip.host.op_us
    return f"time: {parts}" + " (the pipeline's bubble)" * (is_bubble and "idle" in parts)


def _memory_lines(result: Record) -> list[str]:
    if not result.peak_hbm_bytes:
        return []
    usable = f"{size_text(usable_bytes(result.chip))} usable"
    first, *others = kinds_text(result._schedule.held).split(", ")
    lines = [f"peak memory: {size_text(result.peak_hbm_bytes)} of {usable}: {first}"]
    for kind in others:
        if len(lines[-1]) + len(kind) + 3 > _WIDEST_LINE:
            lines[-1:] = f"{lines[-1]},", f"  {kind}"
        else:
            lines[-1] += f", {kind}"
    return lines


def host_line(result: Record) -> str:
    op_us, ops = result.chip.host.op_us, result._schedule.ops
    if op_us:
        return f"host: {ops:,} ops at {op_us:g} us each take {ops * op_us:,.1f} us"
    limit = _figure(result.time_us / max(ops, 1))
    return f"host: left out, so this is the device's time; it would bound past host.op_us={limit}"


def _trust_line(result: Record) -> str:
    generation, share, error, _ = trust(result.chip, result._weighted())
    line = f"checked: {share:.0%} of the time is in kinds of kernel measured on the {generation}"
    return line + f", where ours are {error:.0%} off" * bool(share)


def _shortened(name: str) -> str:
    half = _WIDEST_NAME // 2 - 2
    return name if len(name) <= _WIDEST_NAME else f"{name[:half]}...{name[-half:]}"
