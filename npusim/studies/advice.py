"""What would help most: each main resource doubled in turn."""

from collections.abc import Sequence
from typing import Any

from npusim.base.errors import Error
from npusim.isa.chip import Chip, cube_sides
from npusim.ops.graph.network import Network
from npusim.traces.chips import value_text
from npusim.traces.tables import text_table

from .result import STAND_INS
from .sweeping import sweep

# Not the clock: the voltage that it needs is not modelled, so it would seem to be free.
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
)
_FIGURES = ("time_us", "area_mm2", "energy_j", "skipped_us")


def advise(network: Network, chip: Chip, **options: Any) -> list[dict[str, Any]]:
    """The chip as it is, then each change, by the time that it gains. `options` are a sweep's."""
    m, n, k = cube_sides(chip)
    changes: list[dict[str, Any]] = [{key: 2 * chip[key] for key in keys} for keys in _RESOURCES]
    changes.append({"cube.shape": f"{2 * m}x{n}x{k}"})
    changes.append({"launch.cold_core_ns": chip.launch.cold_core_ns / 2})
    found = sweep(network, [{}, *changes], chip=chip, **options).rows
    rows = [
        {"change": change} | {name: row[name] for name in (*_FIGURES, "error")}
        for change, row in zip([{}, *changes], found, strict=True)
    ]
    if rows[0]["error"]:
        raise Error(rows[0]["error"])
    return rows[:1] + sorted(rows[1:], key=lambda row: (bool(row["error"]), row["time_us"] or 0))


def advice_table(rows: Sequence[dict[str, Any]]) -> str:
    base, cells = rows[0], []
    for row in rows[1:]:
        change = " ".join(f"{key}={value_text(key, value)}" for key, value in row["change"].items())
        if row["error"]:
            cells.append([change, "", "", "", "", row["error"]])
            continue
        gained, area = base["time_us"] - row["time_us"], row["area_mm2"] - base["area_mm2"]
        share, energy = gained / (base["time_us"] or 1), row["energy_j"] / (base["energy_j"] or 1)
        figures = f"{gained:z,.1f}", f"{share:z.1%}", f"{area:+,.0f}", f"{energy - 1:+z.1%}"
        cells.append([change, *figures, "" if area else "its area is not modelled"])
    header = ["change", "us gained", "share", "area mm2", "energy", "note"]
    now = f"{base['time_us']:,.1f} us, {base['area_mm2']:,.0f} mm2, {base['energy_j']:.4g} J"
    if base["skipped_us"]:
        now += f", skipped_us {base['skipped_us']:,.1f}\n{STAND_INS}"
    return f"{text_table(header, cells, ('change', 'note'))}\nas it is: {now}"
