"""What would help most: each main resource doubled in turn."""

from typing import Any, NamedTuple

from npusim.base.errors import Error
from npusim.isa.area import PRICED_KEYS
from npusim.isa.chip import Chip, cube_sides
from npusim.ops.graph.network import Network
from npusim.traces.tables import text_table

from .result import STAND_INS, Row, doubt_lines, point_text
from .sweeping import sweep

_RESOURCES = (
    ("cube.cores",),
    ("vector.cores",),
    ("l0a.size", "l0b.size"),
    ("l0c.size",),
    ("l1.size",),
    ("ub.size",),
    ("l2.size",),
    ("l2.read_bandwidth", "l2.write_bandwidth"),
    ("hbm.bandwidth",),
    ("l1_to_l0a.rate", "l1_to_l0b.rate"),
    ("gm_to_ub.rate", "ub_to_gm.rate"),
    ("vector.unary_rate", "vector.binary_rate"),
    ("server.link_bandwidth",),
    ("network.bandwidth",),
)
_FASTER_CLOCK = 1.25  # the voltage is known only near a chip's own clock
_FIGURES = ("time_us", "area_mm2", "energy_j", "skipped_us")


class Advice(NamedTuple):
    rows: list[Row]  # the chip as it is, then each change, by the time that it gains
    rests_on: list[Row] | None


def advise(network: Network, chip: Chip, **options: Any) -> Advice:
    """`options` are a sweep's."""
    m, n, k = cube_sides(chip)
    changes: list[dict[str, Any]] = [{key: 2 * chip[key] for key in keys} for keys in _RESOURCES]
    changes.append({"cube.shape": f"{2 * m}x{n}x{k}"})
    changes.append({"launch.cold_core_ns": chip.launch.cold_core_ns / 2})
    changes.append({"clock_mhz": _FASTER_CLOCK * chip.clock_mhz})
    found = sweep(network, [{}, *changes], chip=chip, **options)
    rows = [
        {"change": change} | {name: row[name] for name in (*_FIGURES, "error")}
        for change, row in zip([{}, *changes], found.rows, strict=True)
    ]
    if rows[0]["error"]:
        raise Error(rows[0]["error"])
    ranked = sorted(rows[1:], key=lambda row: (bool(row["error"]), row["time_us"] or 0))
    return Advice([rows[0], *ranked], found.rests_on)


def advice_table(advice: Advice) -> str:
    rows = advice.rows
    base, cells = rows[0], []
    for row in rows[1:]:
        change = point_text(row["change"])
        if row["error"]:
            cells.append([change, "", "", "", "", row["error"]])
            continue
        gained, area = base["time_us"] - row["time_us"], row["area_mm2"] - base["area_mm2"]
        share, energy = gained / (base["time_us"] or 1), row["energy_j"] / (base["energy_j"] or 1)
        figures = f"{gained:z,.1f}", f"{share:z.1%}", f"{area:+,.0f}", f"{energy - 1:+z.1%}"
        is_priced = set(row["change"]) <= set(PRICED_KEYS)
        cells.append([change, *figures, "" if is_priced else "its area is not modelled"])
    header = ["change", "us gained", "share", "area mm2", "energy", "note"]
    now = f"{base['time_us']:,.1f} us, {base['area_mm2']:,.0f} mm2, {base['energy_j']:.4g} J"
    if base["skipped_us"]:
        now += f", skipped_us {base['skipped_us']:,.1f}\n{STAND_INS}"
    doubts = [] if advice.rests_on is None else doubt_lines(advice.rests_on)
    return "\n".join([text_table(header, cells, ("change", "note")), f"as it is: {now}", *doubts])
