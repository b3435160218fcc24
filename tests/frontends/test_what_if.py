import pytest

import npusim

CHIP = npusim.load_chip("ascend910b2")


def resnet50(changes):
    return npusim.run(npusim.load_network("resnet50", batch=32), chip=CHIP.replace(changes))


@pytest.mark.parametrize(
    "key",
    [
        "l0a.size",
        "l0b.size",
        "l0c.size",
        "l1.size",
        "ub.size",
        "l2.size",
        "hbm.bandwidth",
        "cube.cores",
        "vector.cores",
    ],
)
def test_doubling_a_resource_never_costs_more_than_3_percent(key):
    assert resnet50({key: 2 * CHIP[key]}).cycles <= 1.03 * resnet50({}).cycles


def test_halving_the_bandwidth_slows_memory_bound_kernels_about_twofold():
    pairs = zip(
        resnet50({}).kernels,
        resnet50({"hbm.bandwidth": CHIP["hbm.bandwidth"] / 2}).kernels,
        strict=True,
    )
    bound = [(fast, slow) for fast, slow in pairs if fast.bound == "HBM"]
    assert len(bound) > 20
    assert 1.6 < sum(slow.cycles for _, slow in bound) / sum(fast.cycles for fast, _ in bound) <= 2
    assert all(
        1.5 < (slow.cycles - slow.launch_cycles) / (fast.cycles - fast.launch_cycles) <= 2.05
        for fast, slow in bound
    )
