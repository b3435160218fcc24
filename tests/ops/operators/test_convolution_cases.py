"""ResNet-50's layers, and the kinds of input that broke other convolutions."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import npusim
from npusim import TensorSpec, ops
from npusim.isa.chip import macs_per_cycle
from npusim.ops import ConvolutionBackward as Backward
from tests import helpers as h

RESNET = {
    layer[1:]: layer
    for layer in npusim.load_network("resnet50").layers
    if isinstance(layer.op, Backward)
}
CASES = {
    "the stride leaves rows over": (Backward(2), (1, 4, 8, 8), (4, 4, 3, 3)),
    "stride 3 with dilation 2": (Backward(3, dilation=2), (1, 4, 10, 10), (4, 4, 3, 3)),
    "one output pixel": (Backward(2), (2, 32, 2, 2), (16, 32, 1, 1)),
    "stride only": (Backward(2), (1, 3, 9, 12), (2, 3, 3, 2)),
    "dilation only": (Backward(dilation=2), (1, 3, 9, 12), (2, 3, 3, 2)),
    "transposed, stride only": (Backward(2, transposed=True), (1, 3, 4, 6), (3, 2, 3, 2)),
    "transposed, dilation only": (
        Backward(dilation=2, transposed=True),
        (1, 3, 4, 6),
        (3, 2, 3, 2),
    ),
    "one channel": (Backward(), (1, 1, 5, 5), (1, 1, 2, 2)),
    "17 channels": (Backward(padding=1), (2, 17, 5, 5), (17, 17, 3, 3)),
    "padding past the kernel": (Backward(padding=5), (1, 2, 3, 3), (2, 2, 2, 2)),
    "stride past the kernel": (Backward(5), (1, 2, 13, 12), (2, 2, 2, 2)),
    "stride past the input": (Backward(100), (1, 2, 5, 5), (2, 2, 2, 2)),
    "stride past load3d's": (Backward((1, 70)), (1, 2, 2, 220), (2, 2, 1, 3)),
    "kernel as the padded input": (Backward(padding=1), (2, 3, 4, 4), (5, 3, 6, 6)),
    "width 1": (Backward(padding=(1, 0)), (2, 3, 20, 1), (4, 3, 3, 1)),
    "kernel 255": (Backward(), (1, 2, 1, 258), (2, 2, 1, 255)),
    "padding and dilation 255": (
        Backward(padding=(0, 255), dilation=(1, 255)),
        (1, 2, 1, 270),
        (2, 2, 1, 4),
    ),
    "padding past load3d's": (Backward(padding=(300, 0)), (1, 2, 2, 1), (2, 2, 3, 1)),
    "depthwise": (Backward(2, 1, groups=40), (2, 40, 7, 7), (40, 1, 3, 3)),
}
RNG = np.random.default_rng


def test_resnet50_has_23_distinct_convolutions():
    assert len(RESNET) == 23


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("layer", RESNET.values(), ids=lambda layer: layer.name)
def test_resnet50_layers_match_pytorch(layer, exact):
    op = replace(layer.op, output_mask=(True, True, True))
    arrays = [
        (h.integers if exact else h.normal)(RNG(i), spec.shape)
        for i, spec in enumerate(layer.specs)
    ]
    h.assert_gradients(op, arrays, exact)


@pytest.mark.parametrize("layer", RESNET.values(), ids=lambda layer: layer.name)
def test_resnet50_geometries_match_pytorch_on_tiny_buffers(layer):
    """With channels and pixels cut to what still gives each tile loop several turns and a tail."""
    (_, _, size, _), (co, ci, *kernel) = (spec.shape for spec in layer.specs[1:])
    ci, co, size = min(ci, 35 + ci // 100), 35 + co // 100, 7 + size // 16
    arrays = h.conv_inputs(RNG(0), layer.op, (2, ci, size, size), (co, ci, *kernel))
    h.assert_gradients(layer.op, arrays, chip=h.tiny("ascend910b2"))


@pytest.mark.parametrize(
    "chip", [*h.GENERATIONS, h.tiny("ascend910b2")], ids=[*h.GENERATIONS, "tiny"]
)
@pytest.mark.parametrize("name", CASES)
def test_known_hard_cases_match_pytorch(name, chip):
    op, x, w = CASES[name]
    h.assert_gradients(op, h.conv_inputs(RNG(0), op, x, w), chip=chip)
    h.assert_gradients(op, h.conv_inputs(RNG(1), op, x, w, make=h.normal), exact=False, chip=chip)


def test_a_row_wider_than_l1():
    op = Backward(padding=(0, 1))
    h.assert_gradients(op, h.conv_inputs(RNG(0), op, (1, 2, 1, 20000), (2, 2, 1, 3)))


def test_65535_groups():
    op = Backward(groups=65535, output_mask=(True, True, False))
    h.assert_gradients(op, h.conv_inputs(RNG(0), op, (1, 65535, 1, 2), (65535, 1, 1, 1)))


def test_strided_and_read_only_arrays_are_taken_and_left_unchanged():
    op = Backward()
    dy, x, w = h.conv_inputs(RNG(0), op, (2, 3, 6, 12), (4, 3, 2, 2))
    views = [
        np.broadcast_to(dy[:1, :, :, :5], (2, 4, 5, 5)),
        x[:, ::-1, :, ::2],
        np.asfortranarray(w),
    ]
    copies = [view.copy() for view in views]
    for actual, expected in zip(
        npusim.run(op, *views).outputs, h.conv_gradients(op, *copies), strict=True
    ):
        h.assert_exact(actual, expected)
    npusim.run(op, *copies)
    assert all(
        np.array_equal(view, copy) and copy.flags.writeable
        for view, copy in zip(views, copies, strict=True)
    )


def specs(*shapes, dtype="float16"):
    return [TensorSpec(shape, dtype) for shape in shapes]


def test_padding_is_not_memory_traffic():
    x, w = (
        TensorSpec((1, 16, 8, 8), "float16", "NC1HWC0"),
        TensorSpec((16, 16, 3, 3), "float16", "FRACTAL_Z"),
    )
    (kernel,) = npusim.run(ops.Convolution(padding=1), x, w, tiling={"m": 32, "cores": 1}).kernels
    halos = 2 * 8 * 32  # each of two tiles needs a row of the other's pixels
    assert kernel.bytes["gm>l1"] == x.nbytes + w.nbytes + halos


def test_a_full_hd_layer_is_timed():
    result = npusim.run(
        Backward(padding=1), *specs((1, 8, 1080, 1920), (1, 32, 1080, 1920), (8, 32, 3, 3))
    )
    assert sum(kernel.macs for kernel in result.kernels) == 2 * 1080 * 1920 * 8 * 32 * 9


@pytest.mark.parametrize("format", [None, "NC1HWC0"])
def test_backprop_kernels_reach_45_percent_of_the_peak(format):
    image = TensorSpec((32, 256, 14, 14), "float16", format)
    result = npusim.run(
        Backward(padding=1),
        image,
        image,
        TensorSpec((256, 256, 3, 3), "float16", format and "FRACTAL_Z"),
    )
    shares = [kernel.macs / kernel.cycles / (24 * 4096) for kernel in result.kernels if kernel.macs]
    assert len(shares) == 2 and min(shares) >= 0.45


def test_a_large_matmul_reaches_70_percent_of_the_peak():
    assert (
        4096**3 / npusim.run(ops.MatMul(), *specs((4096, 4096), (4096, 4096))).cycles
        >= 0.7 * 24 * 4096
    )


@pytest.mark.parametrize("name", h.GENERATIONS)
def test_no_kernel_beats_the_cube_or_the_memory(name):
    chip = h.eager(name).replace({"l2.size": 0})
    for k in npusim.run(npusim.load_network("resnet18", batch=4), chip=chip).kernels:
        assert k.macs <= k.cycles * k.cores * macs_per_cycle(chip, "float16")
        assert (
            sum(n for path, n in k.bytes.items() if "gm" in path)
            <= k.time_us * chip.hbm.bandwidth / 1e6
        )


def test_depthwise_uses_a_sixteenth_of_the_cube():
    result = npusim.run(
        ops.Convolution(padding=1, groups=64), *specs((2, 64, 16, 16), (64, 1, 3, 3))
    )
    assert result.kernels[2].padding_share == 15 / 16


def test_a_deterministic_sum_is_never_split_and_costs_time():
    shapes = specs((32, 64, 56, 56), (32, 64, 56, 56), (64, 64, 1, 1))
    free, fixed = (npusim.lower(Backward(deterministic=on), *shapes) for on in (False, True))
    assert "MemSet" in h.names(free) and "MemSet" not in h.names(fixed)
    assert npusim.run(fixed).cycles > npusim.run(free).cycles


@pytest.mark.parametrize("chip", h.GENERATIONS)
def test_backprop_input_infers_its_size_and_takes_5d_weights(chip):
    dy, w = h.integers(RNG(0), (2, 6, 4, 5)), h.integers(RNG(1), (3, 2, 4, 3, 2))
    (dx,), _ = h.run(
        ops.Conv2DBackpropInput(stride=2, padding=1, dilation=(1, 2)), dy, w, chip=chip
    )
    h.assert_exact(
        dx,
        torch.conv_transpose2d(h.double(dy), h.double(w).flatten(0, 1), None, 2, 1, 0, 3, (1, 2)),
    )


@pytest.mark.parametrize("chip", h.GENERATIONS)
@pytest.mark.parametrize(
    "format, groups", [("NHWC", 1), ("NHWC", 20), (None, 20), ("NC1HWC0", 1), ("NC1HWC0", 20)]
)
def test_backprop_filter_alone(chip, format, groups):
    dy, x, w = h.conv_inputs(
        RNG(0), Backward(2, 1, groups=groups), (2, 20, 7, 8), (40, 20 // groups, 3, 2)
    )
    op = ops.Conv2DBackpropFilter((3, 2), 2, 1, groups=groups)
    (dw,), _ = h.run(op, dy, x, chip=chip, formats=[format] * 2)
    assert dw.dtype == np.float32
    h.assert_exact(
        dw, torch.nn.grad.conv2d_weight(h.double(x), w.shape, h.double(dy), 2, 1, 1, groups)
    )


@pytest.mark.parametrize("seed", range(18))
def test_conv_tbc_matches_pytorch(seed):
    rng = RNG(seed)
    chip, (time, batch, ci, co, kernel), pad = (
        h.some_chip(rng),
        rng.integers(1, [9, 4, 20, 20, 4]).tolist(),
        seed % 3,
    )
    x, w = h.integers(rng, (time + kernel, batch, ci)), h.integers(rng, (kernel, ci, co))
    dy, leaves = (
        h.integers(rng, (time + 2 * pad + 1, batch, co)),
        [h.double(a).requires_grad_() for a in (x, w, np.zeros(co))],
    )
    outputs, result = h.run(ops.ConvTbcBackward(pad), dy, x, w, chip=chip)
    for actual, expected in zip(
        outputs,
        torch.autograd.grad(torch.conv_tbc(*leaves, pad), leaves, h.double(dy)),
        strict=True,
    ):
        h.assert_exact(actual, expected)
    assert h.names(result).count("Transpose") == (0 if "plain_layouts" in chip.features else 5)


@pytest.mark.parametrize(
    "op, shapes, db",
    [
        (Backward(), [(0, 4, 3, 3), (0, 2, 5, 5), (4, 2, 3, 3)], 0),
        (Backward(), [(2, 4, 3, 3), (2, 0, 5, 5), (4, 0, 3, 3)], 18),
        (Backward(), [(2, 0, 3), (2, 2, 5), (0, 2, 3)], 0),
        (Backward(transposed=True), [(0, 4, 5, 5), (0, 2, 3, 3), (2, 4, 3, 3)], 0),
        (ops.ConvTbcBackward(), [(3, 2, 4), (5, 2, 0), (3, 0, 4)], 6),
    ],
)
def test_empty_tensors_run_no_cube_kernel(op, shapes, db):
    outputs, result = h.run(op, *(np.ones(shape, "f2") for shape in shapes))
    assert set(h.names(result)) <= {"Fill", "ReduceSum"}
    assert (
        [a.shape for a in outputs[:2]] == shapes[1:]
        and not outputs[0].any()
        and not outputs[1].any()
    )
    assert (outputs[2] == db).all()


def test_the_cube_multiplies_an_infinity_by_the_padding():
    dy, ones = np.array([np.inf, 1, 1], "f2").reshape(3, 1, 1), np.ones((3, 1, 1), "f2")
    dw = npusim.run(ops.ConvTbcBackward(1), dy, ones, ones).outputs[1]
    np.testing.assert_array_equal(dw.ravel(), [np.nan, np.inf, np.inf])


@pytest.mark.parametrize("chip", ["ascend910b2", "ascend950"])
def test_the_cube_multiplies_an_infinity_by_the_zeros_between_groups(chip):
    x, w = np.ones((1, 32, 5, 5), "f2"), np.ones((32, 1, 3, 3), "f2")
    dy = x.copy()
    dy[0, 3, 2, 2] = np.inf
    op = ops.ConvolutionBackward(padding=1, groups=32)
    centre = npusim.run(op, dy, x, w, chip=chip).outputs[0][0, :, 2, 2]
    np.testing.assert_array_equal(centre, [np.nan] * 3 + [np.inf] + [np.nan] * 12 + [9] * 16)
