from functools import cache
from itertools import pairwise

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops

CHIP = npusim.load_chip("ascend910b2")


@cache
def backward(network, *changes):
    return npusim.run(npusim.load_network(network, batch=32), chip=CHIP.replace(dict(changes)))


@pytest.mark.parametrize(
    "key", ["l0a.size", "l0b.size", "l0c.size", "l1.size", "ub.size", "l2.size"]
)
def test_a_larger_buffer_is_never_more_than_1_percent_slower(key):
    assert backward("resnet18", (key, 2 * CHIP[key])).cycles <= 1.01 * backward("resnet18").cycles


@pytest.mark.parametrize("key", ["hbm.bandwidth", "cube.cores", "vector.cores"])
def test_doubling_a_resource_never_costs_more_than_3_percent(key):
    assert backward("resnet18", (key, 2 * CHIP[key])).cycles <= 1.03 * backward("resnet18").cycles


def test_plain_layouts_do_not_slow_depthwise_layers():
    features = "features", (*CHIP.features, "dn2nz", "plain_layouts")
    assert backward("mobilenet_v2", features).cycles < backward("mobilenet_v2").cycles


def test_bandwidth_speeds_up_a_streaming_matmul_until_another_limit():
    specs = [TensorSpec(shape, "float16") for shape in ((16, 8192), (8192, 8192))]
    slow, fast, faster, fastest = (
        npusim.run(ops.MatMul(), *specs, chip=CHIP.replace({"hbm.bandwidth": rate})).kernels[0]
        for rate in ("0.8TB/s", "1.6TB/s", "16TB/s", "32TB/s")
    )
    assert (slow.bound, fast.bound, faster.bound) == ("HBM", "HBM", "gm>l1")
    assert 1.7 < slow.cycles / fast.cycles <= 2 and fast.cycles > 1.5 * faster.cycles
    assert fastest.cycles == pytest.approx(faster.cycles, rel=0.01)


def halves(*shapes):
    return [TensorSpec(shape, "float16") for shape in shapes]


def test_cores_share_a_line_only_while_l2_holds_it():
    none, byte, some, plenty = (
        npusim.run(ops.MatMul(), *halves(*[(4096, 4096)] * 2), chip=CHIP.replace({"l2.size": size}))
        for size in (0, 1, "1MiB", "192MiB")
    )
    assert byte.kernels[0].l2_hit_rate < 0.01 and byte.cycles == pytest.approx(none.cycles, 0.01)
    assert byte.cycles > 1.1 * some.cycles > 1.5 * plenty.cycles


def test_the_default_tiling_weighs_a_small_chips_bandwidth():
    cores = {"cube.cores": 1, "vector.cores": 1}
    chip = CHIP.replace(cores | {"l2.size": "1MiB", "hbm.bandwidth": "50GB/s"})
    default, tuned = (
        npusim.run(ops.MatMul(), *halves((512, 768), (768, 3072)), chip=chip, tiling=tiling)
        for tiling in (None, "tuned")
    )
    assert default.cycles < 1.08 * tuned.cycles


LADDERS = {
    "cube.cores": [12, 24, 25, 40],
    "vector.cores": [24, 48, 49, 80],
    "l0a.size": ["32KiB", "64KiB", "96KiB", "128KiB"],
    "l0b.size": ["32KiB", "64KiB", "96KiB", "128KiB"],
    "l0c.size": ["64KiB", "128KiB", "192KiB", "256KiB"],
    "l1.size": ["256KiB", "512KiB", "768KiB", "1MiB"],
    "ub.size": ["128KiB", "192KiB", "256KiB", "512KiB"],
    "l2.size": ["1MiB", "16MiB", "192MiB"],
    "l2.read_bandwidth": ["1TB/s", "4TB/s", "8TB/s"],
    "hbm.bandwidth": ["400GB/s", "1.4TB/s", "3TB/s"],
    "clock_mhz": [1000, 1800, 2400],
    "cube.macs_16bit": [2048, 4096, 8192],
    "gm_to_ub.rate": [64, 128, 256],
}


def ladder_workload(kind, rng):
    def size(*choices):
        return int(rng.choice(choices))

    if kind == "step":
        network = npusim.load_network("alexnet", size(2, 4, 8), forward=True)
        return (network,)
    if kind == "attention":
        shape = 1, size(8, 12), size(256, 512), size(64, 128)
        return ops.Attention(), *halves(shape, shape, shape)
    if kind == "vector":
        rows, width = size(1024, 2048), size(768, 1024)
        return ops.LayerNorm(), *halves((rows, width), (width,), (width,))
    m, k, n = (size(512, 1024, 2048) for _ in range(3))
    return ops.MatMul(), *halves((m, k), (k, n))


@pytest.mark.parametrize("kind", ["cube", "vector", "attention", "step"])
@pytest.mark.parametrize("key", LADDERS)
def test_more_of_a_resource_is_never_much_slower_and_never_smaller(kind, key):
    workload = ladder_workload(kind, np.random.default_rng(list(LADDERS).index(key)))
    chips = [CHIP.replace({key: value}) for value in LADDERS[key]]
    times = [npusim.run(*workload, chip=chip).time_us for chip in chips]
    assert all(own <= 1.02 * min(times[: n + 1]) for n, own in enumerate(times)), times
    assert all(a.area_mm2 <= b.area_mm2 for a, b in pairwise(chips))
