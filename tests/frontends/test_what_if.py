from functools import cache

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
