"""Each route's kernels, just inside and just outside its condition."""

import numpy as np
import pytest

import npusim
from npusim import TensorSpec
from npusim.ops import Conv2DBackpropInput
from npusim.ops import ConvolutionBackward as Backward
from npusim.ops.operators.conv.routes import ROUTES
from tests import helpers as h

A, B, C = h.GENERATIONS
WORDS = {
    "T": "TransData",
    "I2": "Conv2DBackpropInput",
    "F2": "Conv2DBackpropFilter",
    "I3": "Conv3DBackpropInput",
    "F3": "Conv3DBackpropFilter",
}
PLAIN, DIRECT, MATMULS = "T T T I2 T F2 T Cast", "I3 F3 Cast", "MatMul MatMul"
PRE, POST = "T T T Dilation I2 T F2 T Cast", "T T T I2 Dilation T F2 T Cast"
GROUPED = "T T T I2 T F2 Cast T"
PATCHES = "BatchMatMul Transpose F3 Cast"
SMALL = [
    ("plain", A, {}, (2, 3, 6, 6), (4, 3, 3, 3), PLAIN),
    ("plain", B, {}, (2, 3, 6, 6), (4, 3, 3, 3), PLAIN),
    ("plain", B, {}, (2, 3, 4, 4, 4), (4, 3, 2, 2, 2), "T T T I3 T F3 T Cast"),
    ("2d_as_3d", C, {}, (2, 3, 6, 6), (4, 3, 3, 3), DIRECT),
    ("1d_as_matmul", C, {}, (2, 3, 5), (4, 3, 5), MATMULS),
    ("1d_as_2d", C, {}, (2, 3, 6), (4, 3, 5), DIRECT),
    ("1d_as_2d", C, {"padding": 1}, (2, 3, 5), (4, 3, 5), DIRECT),
    ("1d_as_2d", A, {"groups": 3}, (2, 3, 9), (3, 1, 5), GROUPED),
    ("kernel_is_feature_map", B, {}, (2, 3, 4, 5), (4, 3, 4, 5), MATMULS),
    ("kernel_is_feature_map", C, {}, (2, 3, 2, 4, 5), (4, 3, 2, 4, 5), MATMULS),
    (None, B, {}, (2, 3, 4, 6), (4, 3, 4, 5), PLAIN),
    (None, B, {"groups": 3}, (2, 3, 4, 5), (3, 1, 4, 5), GROUPED),
    (None, B, {"groups": 18}, (1, 18, 4, 4), (18, 1, 2, 2), GROUPED),
    (None, B, {"groups": 2, "dtype": "bfloat16"}, (2, 32, 6, 6), (32, 16, 3, 3), GROUPED),
    (None, B, {"groups": 2, "dtype": "float32"}, (2, 4, 6, 6), (4, 2, 3, 3), "T T T I2 T F2 T"),
    (None, B, {"padding": (0, 1)}, (2, 3, 4, 5), (4, 3, 4, 5), PLAIN),
    (None, A, {}, (2, 3, 4, 5), (4, 3, 4, 5), PLAIN),
    ("1x1_batch_1", C, {}, (1, 3, 4, 4), (4, 3, 1, 1), "MatMul F3 Cast"),
    (None, C, {}, (2, 3, 4, 4), (4, 3, 1, 1), DIRECT),
    (None, C, {}, (1, 3, 1, 1), (4, 3, 1, 1), MATMULS),
    (None, B, {}, (1, 3, 4, 4), (4, 3, 1, 1), PLAIN),
    ("stride_is_kernel", C, {"stride": 3}, (2, 3, 6, 9), (4, 3, 3, 3), PATCHES),
    ("stride_is_kernel", C, {"stride": (2, 1)}, (2, 3, 6, 9), (4, 3, 2, 1), PATCHES),
    ("stride_is_kernel", C, {"stride": (2, 3, 3)}, (2, 3, 4, 6, 9), (4, 3, 2, 3, 3), PATCHES),
    (None, C, {"stride": 2}, (2, 3, 6, 8), (4, 3, 2, 2), DIRECT),
    (None, C, {"stride": 3}, (2, 3, 7, 9), (4, 3, 3, 3), DIRECT),
    (
        "patches_as_1x1",
        C,
        {"stride": 8},
        (2, 3, 16, 24),
        (4, 3, 8, 8),
        "BatchMatMul Transpose Transpose F3 Cast",
    ),
    (None, C, {"stride": (8, 7)}, (2, 3, 16, 21), (4, 3, 8, 7), PATCHES),
    ("pre_dilation", B, {"stride": 3}, (2, 3, 10, 9), (4, 3, 1, 2), PRE),
    (None, B, {"stride": 2}, (2, 3, 10, 9), (4, 3, 1, 2), PLAIN),
    (None, B, {"stride": 3, "dtype": "bfloat16"}, (2, 3, 10, 9), (4, 3, 1, 2), PLAIN),
    (None, A, {"stride": 3}, (2, 3, 10, 9), (4, 3, 1, 2), PLAIN),
    ("post_dilation", B, {"stride": (1, 2), "padding": 3}, (2, 3, 6, 6), (4, 3, 1, 1), POST),
    ("post_dilation", B, {"stride": 3}, (2, 3, 6, 6), (4, 3, 1, 1), POST),
    (None, B, {"stride": 2, "dtype": "bfloat16"}, (2, 3, 6, 6), (4, 3, 1, 1), PLAIN),
    (
        "transposed",
        B,
        {"stride": 3, "transposed": True},
        (2, 3, 4, 4),
        (3, 4, 4, 4),
        "T T T Conv2D T F2 T Cast",
    ),
    (
        "transposed",
        C,
        {"stride": 8, "transposed": True},
        (2, 3, 2, 2),
        (3, 4, 8, 8),
        "Conv3D F3 Cast",
    ),
]
LARGE = [
    (B, {"stride": 16}, (1024, 3, 224, 224), (1024, 3, 16, 16), "T Transpose T F2 T Cast T I2 T"),
    (B, {"stride": 16, "padding": 1}, (1024, 3, 224, 224), (1024, 3, 16, 16), PLAIN),
    (B, {"stride": 16}, (256, 3, 224, 224), (1024, 3, 16, 16), PRE),
    (B, {"stride": 16}, (1023, 3, 224, 224), (1024, 3, 16, 16), PLAIN),
    (B, {"stride": 14}, (8, 3, 896, 896), (1280, 3, 14, 14), PLAIN),
    (B, {"stride": 14, "padding": 1}, (8, 3, 896, 896), (1280, 3, 16, 16), PRE),
    (B, {"stride": 14}, (7, 3, 896, 896), (1280, 3, 14, 14), PRE),
    (C, {}, (1, 4096, 96, 64), (4096, 4096, 1, 1), "MatMul F3 Cast"),
    (C, {}, (1, 4096, 96, 65), (4096, 4096, 1, 1), DIRECT),
]


def sequence(program):
    """Without MemSet, which depends on the tiling, and with db's ReduceSum checked to be first."""
    first, *rest = (name for name in h.names(program) if name != "MemSet")
    short = {name: word for word, name in WORDS.items()}
    assert first == "ReduceSum"
    return " ".join(short.get(name, name) for name in rest)


def problem(arguments, x, w):
    op = Backward(**{key: value for key, value in arguments.items() if key != "dtype"})
    return op, [
        TensorSpec(shape, arguments.get("dtype", "float16"))
        for shape in (h.output_shape(op, x, w), x, w)
    ]


@pytest.mark.parametrize("chip, arguments, x, w, expected", [case[1:] for case in SMALL] + LARGE)
def test_kernel_names_and_order(chip, arguments, x, w, expected):
    op, specs = problem(arguments, x, w)
    assert sequence(npusim.lower(op, *specs, chip=chip)) == expected


@pytest.mark.parametrize("route, chip, arguments, x, w", [case[:5] for case in SMALL])
def test_every_route_that_applies_gives_pytorchs_gradients(route, chip, arguments, x, w):
    op, specs = problem(arguments, x, w)
    arrays, applied = [h.integers(np.random.default_rng(0), s.shape, s.dtype) for s in specs], []
    for name in (None, *(row.name for row in ROUTES)):
        try:
            npusim.lower(op, *specs, chip=chip, route=name)
        except npusim.Error as error:
            assert "it needs" in str(error) or "not among the routes" in str(error)
        else:
            h.assert_gradients(op, arrays, chip=chip, route=name)
            applied.append(name)
    assert route in applied


@pytest.mark.parametrize("padding", [0, 1])
def test_the_c04_route_gives_pytorchs_gradients(monkeypatch, padding):
    """The vendor's one shape is too large to compute, so a small one stands in."""
    op, specs = problem({"stride": 3, "padding": padding}, (2, 3, 9, 12), (20, 3, 3, 3))
    monkeypatch.setattr(
        "npusim.ops.operators.conv.routes.C04_SHAPES", ((specs[0].shape, specs[1].shape),)
    )
    assert "FRACTAL_Z_C04" in [spec.format for spec in npusim.lower(op, *specs).tensors.values()]
    h.assert_gradients(op, [h.integers(np.random.default_rng(0), spec.shape) for spec in specs])


def test_the_composed_route_uses_only_forward_convolutions():
    op, specs = problem({"stride": 2}, (2, 3, 7, 7), (4, 3, 3, 3))
    expected = "Dilation Transpose Conv3D Tile Conv3D ReduceSum Transpose Cast"
    assert sequence(npusim.lower(op, *specs, chip=C, route="composed")) == expected


@pytest.mark.parametrize(
    "mask, expected",
    [
        ((True, False, False), ["TransData", "TransData", "Conv2DBackpropInput", "TransData"]),
        (
            (False, True, False),
            ["TransData", "TransData", "Conv2DBackpropFilter", "TransData", "Cast"],
        ),
        ((False, False, True), ["ReduceSum"]),
        ((False, False, False), []),
    ],
)
def test_an_output_that_is_off_costs_no_kernel(mask, expected):
    op, specs = problem({"output_mask": mask}, (2, 3, 6, 6), (4, 3, 3, 3))
    assert h.names(npusim.run(op, *specs)) == expected


def test_casts_come_before_each_transdata_and_fractal_inputs_need_none():
    op, specs = problem(
        {"cube_math_type": "use_fp16", "dtype": "float32"}, (2, 3, 6, 6), (4, 3, 3, 3)
    )
    assert sequence(npusim.lower(op, *specs)) == "Cast T Cast T Cast T I2 T Cast F2 T"
    fractal = [
        TensorSpec(s.shape, "float16", f)
        for s, f in zip(specs, ("NC1HWC0", "NC1HWC0", "FRACTAL_Z"), strict=True)
    ]
    program = npusim.lower(op, *fractal)
    assert sequence(program) == "I2 F2 Cast" and program.outputs[:2] == tuple(fractal[1:])


@pytest.mark.parametrize(
    "groups, dilation, as_height", [(1, 1, False), (2, 1, True), (2, 45, False)]
)
def test_a_grouped_1d_length_becomes_the_height(groups, dilation, as_height):
    op, specs = problem({"groups": groups, "dilation": dilation}, (1, 2, 100), (2, 2 // groups, 2))
    blocked = [
        spec.shape for spec in npusim.lower(op, *specs).tensors.values() if spec.format == "NC1HWC0"
    ]
    assert ((1, 2, 100, 1) if as_height else (1, 2, 1, 100)) in blocked


@pytest.mark.parametrize(
    "own, others, math, width, as_matmul",
    [
        ("float32", "float32", "use_fp16", 32, True),
        ("float32", "float32", "use_fp16", 33, False),
        ("float16", "float32", "keep_dtype", 96, True),
        ("float16", "float32", "keep_dtype", 97, False),
    ],
)
def test_the_128_mib_are_counted_in_the_type_of_x(own, others, math, width, as_matmul):
    image, w = (1, 4096, 64, width), TensorSpec((4096, 4096, 1, 1), others)
    op = Backward(cube_math_type=math, output_mask=(True, False, False))
    program = npusim.lower(op, TensorSpec(image, others), TensorSpec(image, own), w, chip=C)
    assert ("MatMul" in h.names(program)) == as_matmul


@pytest.mark.parametrize("narrow", range(3))
def test_one_8_bit_input_rules_out_the_matmul_routes(narrow):
    op, specs = problem({}, (2, 3, 4, 5), (4, 3, 4, 5))
    specs[narrow] = TensorSpec(specs[narrow].shape, "float8_e4m3fn")
    arrays = [h.integers(np.random.default_rng(0), spec.shape, spec.dtype) for spec in specs]
    assert "MatMul" not in h.names(h.assert_gradients(op, arrays, chip=C))


@pytest.mark.parametrize(
    "dtype, mask, widened",
    [
        ("float8_e4m3fn", (True, False, False), True),
        ("float8_e4m3fn", (True, True, False), False),
        ("hifloat8", (True, False, False), False),
    ],
)
def test_a_transposed_dx_alone_computes_fp8_in_float32(dtype, mask, widened):
    op = Backward(2, transposed=True, output_mask=mask)
    arrays = h.conv_inputs(np.random.default_rng(0), op, (2, 3, 4, 4), (3, 4, 3, 3), dtype)
    names = h.names(h.assert_gradients(op, arrays, chip=C))
    assert (names == ["Cast", "Cast", "Conv3D", "Cast"]) == widened
    assert (names[0] == "Conv3D") != widened


@pytest.mark.parametrize("chip", h.GENERATIONS)
@pytest.mark.parametrize("side", [1, 3])
def test_the_limit_on_the_stride_holds_on_every_route(chip, side):
    op, (dy, x, w) = problem({"stride": 4097}, (1, 1, 8192, 8192), (1, 1, side, side))
    with pytest.raises(npusim.Error, match="stride is 4,097 .* limit .* is 4,096"):
        npusim.lower(op, dy, x, w, chip=chip)
    with pytest.raises(npusim.Error, match="stride is 4,097"):
        npusim.lower(Conv2DBackpropInput(8192, 4097), dy, w, chip=chip)
    op, specs = problem({"stride": 4097}, (1, 1, 8, 8), (1, 1, side, side))
    assert npusim.lower(op, *specs, chip=chip).outputs[0] == specs[1]


@pytest.mark.filterwarnings("ignore:cube_math_type")
@pytest.mark.parametrize(
    "dtypes, math, computed_in",
    [
        (["float8_e4m3fn"] * 3, "use_fp16", "float16"),
        (["float8_e4m3fn"] * 3, "use_hf32", "hf32"),
        (["float16", "hifloat8", "hifloat8"], "keep_dtype", "float32"),
        (["float16", "hifloat8", "hifloat8"], "use_fp16", "float16"),
        (["hifloat8"] * 3, "use_fp16", "hifloat8"),
    ],
)
def test_the_math_type_applies_after_a_transposed_dx_is_promoted(dtypes, math, computed_in):
    op = Backward(2, transposed=True, output_mask=(True, False, False), cube_math_type=math)
    shapes = (2, 4, 9, 9), (2, 3, 4, 4), (3, 4, 3, 3)
    text = str(npusim.lower(op, *map(TensorSpec, shapes, dtypes), chip=C))
    mmads = [line for line in text.splitlines() if line.split()[:1] == ["mmad"]]
    assert mmads and all(f"dtype={computed_in} " in line for line in mmads)


@pytest.mark.parametrize("narrow, taken", [(0, True), (1, False), (2, True)])
@pytest.mark.parametrize(
    "route, arguments, x, w",
    [
        ("1x1_batch_1", {}, (1, 3, 4, 4), (4, 3, 1, 1)),
        ("patches_as_1x1", {"stride": 8}, (2, 3, 16, 24), (4, 3, 8, 8)),
    ],
)
def test_two_routes_look_at_the_type_of_x_alone(route, arguments, x, w, narrow, taken):
    op, specs = problem(arguments, x, w)
    specs[narrow] = TensorSpec(specs[narrow].shape, "hifloat8")
    arrays = [h.integers(np.random.default_rng(0), spec.shape, spec.dtype) for spec in specs]
    names = h.names(h.assert_gradients(op, arrays, chip=C))
    assert ("MatMul" in names or "Transpose" in names) == taken


def test_c04_takes_dw_by_patches_only_if_it_was_given_16_bits():
    arguments = {"stride": 16, "cube_math_type": "use_fp16", "dtype": "float32"}
    op, specs = problem(arguments, (1024, 3, 224, 224), (1024, 3, 16, 16))
    program = npusim.lower(op, *specs)
    assert "Transpose" not in h.names(program)
    assert "FRACTAL_Z_C04" in [spec.format for spec in program.tensors.values()]
