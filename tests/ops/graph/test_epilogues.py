"""With `fuse`, vector work joins the matmul or the convolution before it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from tests.helpers import GENERATIONS, names

CASES = {
    "Gelu": (lambda x, w: F.gelu(x @ w), [(208, 96), (96, 336)]),
    "Add_Mul": (lambda x, w, b, r: (x @ w + b) * r, [(201, 50), (50, 333), (333,), (201, 333)]),
    "Relu": (lambda x, w: (lambda h: (h, h.relu()))(x @ w), [(3, 64, 32), (3, 32, 80)]),
    "Add_Relu": (
        lambda x, w, r: (F.conv2d(x, w, padding=1) + F.conv2d(x, r)).relu(),
        [(2, 16, 19, 21), (32, 16, 3, 3), (32, 16, 1, 1)],
    ),
}


def both(function, shapes, chip, monkeypatch):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).half() for shape in shapes]
    fractal = chip == "ascend910a" or len(shapes[0]) == 4
    network = npusim.pytorch.capture(function, inputs, backward=False, fuse=True, fractal=fractal)
    values = dict(zip(network.inputs, inputs, strict=True))
    small = npusim.load_chip(chip).replace(
        {"cube.cores": 3, "vector.cores": 3 if "a" in chip[6:] else 6}
    )
    results = []
    for sign in (-1, 1):  # first never joined, then always
        monkeypatch.setattr(
            "npusim.network_runs.cycles_alone", lambda _, ks, *__, s=sign: s * len(ks)
        )
        results.append(npusim.run(network, values, chip=small, check=True))
    return results


@pytest.mark.parametrize("chip", GENERATIONS)
@pytest.mark.parametrize("name", CASES)
def test_the_joined_kernel_gives_the_same_bits(name, chip, monkeypatch):
    apart, joined = both(*CASES[name], chip, monkeypatch)
    padded = chip == "ascend910a" and name == "Add_Mul"  # its fractals have padding to keep zero
    assert len(joined.kernels) == len(apart.kernels) - (not padded), names(joined)
    assert padded or any(k.macs and k.name.endswith(f"_{name}") for k in joined.kernels)
    for a, b in zip(apart.outputs, joined.outputs, strict=True):
        np.testing.assert_array_equal(a, b)


def test_it_joins_only_where_that_is_faster():
    def kernels(function, *shapes, **changes):
        inputs = [torch.empty(shape, dtype=torch.half, device="meta") for shape in shapes]
        chip = npusim.load_chip("ascend910b2").replace(changes)
        networks = (
            npusim.pytorch.capture(function, inputs, backward=False, fuse=f) for f in (False, True)
        )
        eager, fused = (npusim.run(network, chip=chip) for network in networks)
        assert fused.cycles <= eager.cycles
        return names(fused)

    shapes = (2048, 1024), (1024, 2048)
    assert kernels(lambda x, w: F.gelu(x @ w), *shapes) == ["FusionOp_MatMul_Gelu"]
    slow_flags = {"scalar.cross_flag_cycles": 1e6}
    assert kernels(lambda x, w: F.gelu(x @ w), *shapes, **slow_flags) == ["MatMul", "Gelu"]


@pytest.mark.parametrize("m, n, keeps", [(1500, 1040, False), (1500, 1040, True), (1, 512, False)])
def test_with_a_path_from_l0c_to_ub_the_result_does_not_come_through_gm(m, n, keeps, monkeypatch):
    def function(x, w, b):
        hidden = F.linear(x, w, b)
        return (F.gelu(hidden), hidden)[: 1 + keeps]

    apart, joined = both(function, [(m, 32), (n, 32), (n,)], "ascend950", monkeypatch)
    (kernel,) = joined.kernels
    assert "gm>ub" not in kernel.bytes and kernel.bytes["l0c>ub"] >= 2 * m * n
    assert kernel.bytes.get("l0c>gm", 0) == 2 * m * n * keeps
    for a, b in zip(apart.outputs, joined.outputs, strict=True):
        np.testing.assert_array_equal(a, b)
