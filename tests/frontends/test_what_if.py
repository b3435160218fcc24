from functools import cache

import pytest

import npusim
from benchmarks import ladders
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


@pytest.mark.parametrize("kind", ladders.KINDS)
@pytest.mark.parametrize("key", ladders.LADDERS)
def test_more_of_a_resource_is_never_much_slower_and_never_smaller(kind, key):
    assert ladders.worst_loss(kind, key, seed=list(ladders.LADDERS).index(key)) <= 0.02
    areas = [chip.area_mm2 for chip in ladders.chips_of(key)]
    assert areas == sorted(areas)
