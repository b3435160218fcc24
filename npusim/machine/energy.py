"""A kernel's energy, from what its instructions did. First-order figures; see docs/what-if.md."""

from collections.abc import Mapping
from math import sqrt

from npusim.isa.area import static_watts, voltage
from npusim.isa.chip import Chip, buffer_size
from npusim.isa.dtypes import SIZES
from npusim.isa.memory import BIAS_TABLE
from npusim.isa.packing import BITS

# By ("bytes", memory), by ("link", path), and by (pipe, type) for MACs and elements.
Activity = Mapping[tuple[str, str], int]
_IN_CORES = ("cube", "vector", "l0a", "l0b", "l0c", "l1", "ub")  # these run on the chip's clock
COMPONENTS = (*_IN_CORES, "l2", "hbm", "static")


def energy_of(chip: Chip, activity: Activity, hbm_bytes: int, time_us: float) -> dict[str, float]:
    """In joules, by component."""
    energy, picojoules = chip.energy, dict.fromkeys(COMPONENTS, 0.0)
    for (kind, what), count in activity.items():
        if kind == "cube":
            picojoules["cube"] += count * _mac_pj(chip, what)
        elif kind == "vector":
            wide = SIZES[what] > 2
            picojoules["vector"] += count * (
                energy.vector_32bit_pj if wide else energy.vector_16bit_pj
            )
        elif kind == "link":
            picojoules["links"] = picojoules.get("links", 0) + count * energy.link_pj
        elif what == "gm":
            picojoules["l2"] += count * (energy.noc_pj + _sram_pj(chip, chip.l2.size))
        elif kind == "bytes":
            component = "cube" if what == BIAS_TABLE else what.removesuffix(" scales")
            picojoules[component] += count * _sram_pj(chip, buffer_size(chip, what))
    picojoules["hbm"] = hbm_bytes * energy.hbm_pj
    picojoules["static"] = static_watts(chip) * time_us * 1e6
    switching = voltage(chip) ** 2
    for component in _IN_CORES:
        picojoules[component] *= switching
    return {component: amount * 1e-12 for component, amount in picojoules.items()}


def _mac_pj(chip: Chip, dtype: str) -> float:
    energy = chip.energy
    return {
        "float16": energy.mac_fp16_pj,
        "bfloat16": energy.mac_bf16_pj,
        "hf32": energy.mac_hf32_pj,
        "float32": energy.mac_fp32_pj,
    }.get(dtype, energy.mac_4bit_pj if BITS.get(dtype) == 4 else energy.mac_8bit_pj)


def _sram_pj(chip: Chip, size: int) -> float:
    """For a byte. The wires grow with the array's side."""
    return chip.energy.sram_pj + chip.energy.sram_growth_pj * sqrt(size / 2**20)
