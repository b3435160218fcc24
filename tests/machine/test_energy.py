"""Energy, area and the cube's shape."""

import re
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.isa.area import PRICED_KEYS, areas, hbm_stacks, voltage
from npusim.isa.chip import KEYS, make_chip, parameters
from npusim.isa.chipfile import PRESETS
from tests.helpers import GENERATIONS, eager, integers, run

CHIP = npusim.load_chip("ascend910b2")


def matmul(m, k, n, chip):
    specs = TensorSpec((m, k), "float16"), TensorSpec((k, n), "float16")
    kernels = npusim.run(ops.MatMul(), *specs, chip=chip).kernels
    return next(kernel for kernel in kernels if kernel.name == "MatMul")


def test_a_large_matmul_on_the_910a_draws_no_more_than_its_published_350_watts():
    kernel = matmul(4096, 4096, 4096, "ascend910a")
    assert 200 <= kernel.energy_j / kernel.time_us * 1e6 <= 350


@pytest.mark.parametrize("chip, die", [("ascend910a", 456), ("ascend910b2", 666)])
def test_areas_are_near_the_dies(chip, die):
    assert npusim.load_chip(chip).area_mm2 == pytest.approx(die, rel=0.2)


def test_each_core_brings_its_units_buffers_and_paths():
    def grown(changes):
        after = areas(CHIP.replace(changes))
        return {part: after[part] - area for part, area in areas(CHIP).items()}

    core = grown({"cube.cores": 25})
    assert [core[part] for part in ("cube", "scalar", "buffers", "paths")] == pytest.approx(
        [2.57, 0.04, (64 + 64 + 128 + 512 + 1) / 1024 * 1.41, (855 + 256 + 32 + 32) / 256 * 0.2]
    )
    assert grown({"cube.shape": "32x16x16"})["cube"] == pytest.approx(24 * 2.57)


@pytest.mark.parametrize("chip", GENERATIONS)
def test_every_priced_key_adds_to_the_area(chip):
    chip = npusim.load_chip(chip)
    for key in set(PRICED_KEYS) - {"clock_mhz", "cube.shape"}:
        assert chip.replace({key: 2 * chip[key]}).area_mm2 > chip.area_mm2, key


def test_the_manual_lists_every_key_that_costs_nothing():
    manual = (Path(__file__).parents[2] / "docs" / "what-if.md").read_text()
    listed = re.findall(
        r"`([\w.*]+)`", manual.split("### Keys that cost nothing")[1].split("\n#")[0]
    )
    for key in KEYS:
        assert any(fnmatch(key, pattern) for pattern in listed) != (key in PRICED_KEYS), key


@pytest.mark.parametrize(
    "size, bandwidth, stacks",
    [("64GiB", "1.4TB/s", 4), ("1024GiB", "1.4TB/s", 64), ("8GiB", "2.8TB/s", 8)],
)
def test_hbm_has_stacks_enough_for_its_size_and_its_bandwidth(size, bandwidth, stacks):
    assert hbm_stacks(CHIP.replace({"hbm.size": size, "hbm.bandwidth": bandwidth})) == stacks


def test_a_faster_clock_pays_for_its_voltage():
    usual, fast = (matmul(1024, 1024, 1024, CHIP.replace({"clock_mhz": f})) for f in (1800, 1980))
    assert fast.energy["cube"] / usual.energy["cube"] == pytest.approx(1.05**2, rel=0.005)
    network = npusim.load_network("resnet18", 2)
    usual, fast = (npusim.run(network, chip=CHIP.replace({"clock_mhz": f})) for f in (1800, 3600))
    assert fast.time_us < usual.time_us and fast.energy_j > usual.energy_j


def test_a_chip_without_a_nominal_clock_runs_at_its_own_voltage():
    values = parameters(CHIP) | {"clock_mhz": 900}
    del values["energy.nominal_mhz"]
    assert voltage(make_chip("stored", None, values)) == 1
    assert all(voltage(npusim.load_chip(name)) == 1 for name in PRESETS)


def test_a_chip_like_the_310_is_small_and_frugal_and_tiled_well():
    """Published: two cores, about 8 W, and about 104 mm2 at 12 nm."""
    cores = {"cube.cores": 2, "vector.cores": 2, "l2.size": "8MiB"}
    memory = {"hbm.size": "8GiB", "hbm.bandwidth": "51.2GB/s"}
    chip = npusim.load_chip("ascend910a").replace(cores | memory)
    network = npusim.load_network("resnet18", 1)
    default, tuned = (npusim.run(network, chip=chip, tiling=t) for t in (None, "tuned"))
    assert chip.area_mm2 < 105 and default.energy_j / default.time_us * 1e6 < 16
    assert default.cycles < 1.08 * tuned.cycles


def test_energy_adds_up_by_kernel_by_component_and_by_layer():
    result = npusim.run(npusim.load_network("resnet18", 2))
    total = pytest.approx(result.energy_j)
    assert sum(result.energy.values()) == total == sum(k.energy_j for k in result.kernels)
    assert sum(row["energy_j"] for row in result.by("layer")) == total
    assert result.to_dict()["energy_j"] == total and all(result.energy.values())


def test_a_small_programs_energy_by_hand():
    """1,024 float16 numbers come from HBM, are doubled, and stay in L2."""
    builder, spec = (
        npusim.Builder(CHIP.replace({"ub.size": "256KiB"})),
        TensorSpec((1024,), "float16"),
    )
    x, y = builder.input("x", spec), builder.output("y", spec)
    core = builder.kernel("Double", "vector").core()
    tile = core.alloc("ub", 2048)
    core.copy(tile, x, 2048)
    core.barrier()
    core.vadd(tile, tile, tile, "float16", blocks=64)
    core.barrier()
    core.copy(y, tile, 2048)
    result = npusim.run(builder.build())
    picojoules = {
        "vector": 1024 * 1.8,
        "ub": (1 + 3 + 1) * 2048 * (0.875 + 0.875 * 0.5),  # in, the add's three operands, and out
        "l2": 2 * 2048 * (18.6 + 0.875 + 0.875 * 192**0.5),
        "hbm": 2048 * 67,
        "static": 0.135 * result.chip.area_mm2 * result.time_us * 1e6,
    }
    found = {name: joules * 1e12 for name, joules in result.energy.items() if joules}
    assert found == pytest.approx(picojoules)


@pytest.mark.parametrize("dtype, picojoules", [("float16", 0.78), ("float32", 1.83)])
def test_a_mac_costs_by_its_type(dtype, picojoules):
    result = npusim.run(ops.MatMul(), TensorSpec((32, 64), dtype), TensorSpec((64, 48), dtype))
    assert result.energy["cube"] * 1e12 == pytest.approx(32 * 64 * 48 * picojoules)


@pytest.mark.parametrize("chip", GENERATIONS)
def test_a_32x32x16_cube_takes_a_quarter_of_the_time_unless_it_is_padded(chip):
    plain = npusim.load_chip(chip)
    large = plain.replace({"cube.shape": "32x32x16"})

    def ratio(m):
        before, after = (matmul(m, 2048, 2048, own) for own in (plain, large))
        return after.busy["cube"] * after.cores / (before.busy["cube"] * before.cores)

    assert ratio(2048) == pytest.approx(1 / 4, rel=0.03)
    assert ratio(16) == pytest.approx(1 / 2, rel=0.08)
    assert matmul(16, 2048, 2048, large).padding_share == 0.5


def test_the_tiler_fills_a_larger_cube():
    chip = CHIP.replace({"cube.shape": "64x64x64", "cube.macs_16bit": 8})
    specs = TensorSpec((6304, 768), "float16"), TensorSpec((768, 300), "float16")
    (blind,) = npusim.run(npusim.lower(ops.MatMul(), *specs, chip=CHIP), chip=chip).kernels
    least = 1 - 6304 * 300 / (6336 * 320)
    assert matmul(6304, 768, 300, chip).padding_share == pytest.approx(least)
    assert blind.padding_share > 2 * least


@pytest.mark.parametrize("shape", ["32x32x16", "8x64x32"])
def test_the_cubes_shape_changes_no_number(shape):
    rng = np.random.default_rng(0)
    arrays = [integers(rng, size) for size in ((2, 40, 9, 9), (2, 50, 9, 9), (40, 50, 3, 3))]
    plain, shaped = (
        run(ops.ConvolutionBackward(padding=1), *arrays, chip=chip)[0]
        for chip in (CHIP, eager("ascend910b2").replace({"cube.shape": shape}))
    )
    assert all(map(np.array_equal, plain, shaped))


@pytest.mark.parametrize("shape", ["32x32", "0x16x16", "24x16x16", 16])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(npusim.Error, match="cube.shape is .*such as 32x32x16"):
        CHIP.replace({"cube.shape": shape})


def test_a_saved_program_keeps_the_cubes_shape(tmp_path):
    chip, spec = CHIP.replace({"cube.shape": "32x32x16"}), TensorSpec((64, 64), "float16")
    npusim.lower(ops.MatMul(), spec, spec, chip=chip).save(tmp_path / "wide.npu")
    assert npusim.load_program(tmp_path / "wide.npu").chip["cube.shape"] == "32x32x16"
