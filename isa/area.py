"""A chip's area and static power. First-order figures; see docs/what-if.md."""

from collections.abc import Sequence
from math import ceil, prod, sqrt
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .chip import Chip

_CUBE_PATHS = ("gm_to_l1", "nd2nz", "l1_to_l0a", "l1_to_l0b", "l0c_to_gm", "l0c_to_ub")
_VECTOR_PATHS = ("gm_to_ub", "ub_to_gm", "ub_to_l1")
# The rates of the units that `area.cube_mm2` and `area.vector_mm2` describe.
_CUBE = {"macs_16bit": 4096, "macs_8bit": 8192, "macs_hf32": 2048, "macs_fp32": 1024}
_CUBE |= {"macs_4bit": 16384}
_VECTOR = {"unary_rate": 256, "binary_rate": 128, "cast_elements": 128}
# The keys that cost area or energy. Any other would make a chip faster for nothing.
PRICED_KEYS = (
    "clock_mhz",
    "cube.cores",
    "cube.shape",
    "cube.bias_size",
    "cube.bias_rate",
    "cube.scale_rate",
    *(f"cube.{rate}" for rate in _CUBE),
    "vector.cores",
    *(f"vector.{rate}" for rate in _VECTOR),
    *(f"{memory}.size" for memory in ("l0a", "l0b", "l0c", "l1", "ub", "l2", "hbm")),
    *(f"{path}.rate" for path in (*_CUBE_PATHS, *_VECTOR_PATHS)),
    "l2.read_bandwidth",
    "l2.write_bandwidth",
    "hbm.bandwidth",
    "server.chips",
    "server.link_bandwidth",
    "network.bandwidth",
)


def areas(chip: "Chip") -> dict[str, float]:
    """In mm², by component."""
    area, parts = chip.area, _cores_and_sram(chip)
    scale = sum(parts.values()) / area.reference_mm2
    l2_tbps = (chip.l2.read_bandwidth + chip.l2.write_bandwidth) / 2e12
    link_bandwidth = (chip.server.chips - 1) * chip.server.link_bandwidth + chip.network.bandwidth
    parts["l2"] += l2_tbps * area.l2_mm2_per_tbps * sqrt(scale)  # its wires cross the die
    return parts | {
        "hbm interface": chip.hbm.bandwidth / 1e12 * area.hbm_mm2_per_tbps
        + hbm_stacks(chip) * area.hbm_stack_mm2,
        "links": link_bandwidth / 1e12 * area.link_mm2_per_tbps,
        "rest": area.rest_mm2 * scale,
    }


def _cores_and_sram(chip: "Chip") -> dict[str, float]:
    area, cubes, vectors = chip.area, chip.cube.cores, chip.vector.cores
    scalars = max(cubes, vectors) if "coupled" in chip.features else cubes + vectors
    shape = prod(map(int, chip.cube.shape.split("x"))) / 16**3
    cube = [getattr(chip.cube, rate) / usual for rate, usual in _CUBE.items()]
    vector = [getattr(chip.vector, rate) / usual for rate, usual in _VECTOR.items()]
    cube_bytes = chip.l0a.size + chip.l0b.size + chip.l0c.size + chip.l1.size + chip.cube.bias_size
    cube_width = sum(getattr(chip, path).rate for path in _CUBE_PATHS) + chip.cube.bias_rate
    cube_width += chip.cube.scale_rate
    vector_width = sum(getattr(chip, path).rate for path in _VECTOR_PATHS)
    return {
        "cube": cubes * area.cube_mm2 * shape * _unit_size(cube, area.shared_logic),
        "vector": vectors * area.vector_mm2 * _unit_size(vector, area.shared_logic),
        "scalar": scalars * area.scalar_mm2,
        "buffers": (cubes * cube_bytes + vectors * chip.ub.size) / 2**20 * area.sram_mm2_per_mib,
        "paths": (cubes * cube_width + vectors * vector_width) / 256 * area.path_mm2,
        "l2": chip.l2.size / 2**20 * area.sram_mm2_per_mib,
    }


def _unit_size(rates: Sequence[float], shared: float) -> float:
    """The logic that all of a unit's operations share must keep up with the fastest."""
    return shared * max(rates) + (1 - shared) * sum(rates) / len(rates)


def hbm_stacks(chip: "Chip") -> int:
    """Enough for both the size and the bandwidth."""
    hbm = chip.hbm
    return ceil(max(hbm.size / hbm.stack_size, hbm.bandwidth / hbm.stack_bandwidth))


def voltage(chip: "Chip") -> float:
    """The cores' supply, over that at which the energies hold."""
    energy = chip.energy
    needed: float = (chip.clock_mhz / energy.nominal_mhz) ** energy.voltage_exponent
    return max(needed, energy.least_voltage)


def static_watts(chip: "Chip") -> float:
    return chip.energy.static_w_per_mm2 * chip.area_mm2 * voltage(chip)
