"""Chips, inputs and PyTorch references that the tests share."""

from dataclasses import replace

import numpy as np
import torch

import npusim
from npusim import TensorSpec, isa
from npusim.isa.dtypes import numpy_dtype
from npusim.isa.plan import Written

GENERATIONS = ("ascend910a", "ascend910b2", "ascend950")
# The distance from 1 to the next value, halved.
ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-24}
_TINY = {"l0a.size": 2048, "l0b.size": 2048, "l0c.size": 4096, "l1.size": 8192, "ub.size": 4096}
_ONE_FRACTAL = {
    "l0a.size": 512,
    "l0b.size": 512,
    "l0c.size": 1024,
    "l1.size": 1024,
    "ub.size": 1024,
}
# Free launches make lowering spread even small problems over all the cores.
_EAGER = {"launch.cube_core_ns": 0, "launch.vector_core_ns": 0, "launch.base_ns": 0}


def eager(name):
    return npusim.load_chip(name).replace(_EAGER)


def tiny(name):
    return eager(name).replace(_TINY | {"cube.cores": 5, "vector.cores": 3})


def one_fractal(name):
    return tiny(name).replace(_ONE_FRACTAL)


def some_chip(rng):
    name = GENERATIONS[rng.integers(3)]
    return [npusim.load_chip, eager, tiny, tiny, one_fractal][rng.integers(5)](name)


def pick(rng, options):
    return options[rng.integers(len(options))]


def integers(rng, shape, dtype="float16", most=2):
    return rng.integers(-most, most + 1, shape).astype(np.float32).astype(numpy_dtype(dtype))


def normal(rng, shape, dtype="float16"):
    return rng.standard_normal(shape, np.float32).astype(numpy_dtype(dtype))


def double(array):
    return torch.from_numpy(np.asarray(array).astype(np.float32).astype(np.float64))


def run(op, *arrays, chip="ascend910b2", formats=None, groups=1, **lowering):
    """Outputs and result of a checked run.

    Arrays are channels first, in and out, whatever `formats`.
    """
    formats = formats or [None] * len(arrays)
    stored = [
        to_storage(array, format, groups) for array, format in zip(arrays, formats, strict=True)
    ]
    program = npusim.lower(op, *(spec for _, spec in stored), chip=chip, **lowering)
    result = npusim.run(program, *(array for array, _ in stored), check=True)
    outputs = [
        a if a is None else from_storage(a, s)
        for a, s in zip(result.outputs, program.outputs, strict=True)
    ]
    return outputs, result


_LAST = {"NHWC": (0, 2, 3, 1), "NDHWC": (0, 2, 3, 4, 1), "DHWCN": (2, 3, 4, 1, 0)}


def to_storage(array, format, groups=1):
    array = array.transpose(_LAST[format]) if format in _LAST else array
    spec = TensorSpec(array.shape, array.dtype, format, groups=groups)
    return isa.pack(array, spec) if spec.is_fractal else array, spec


def from_storage(array, spec):
    logical = isa.unpack(array, spec)
    np.testing.assert_array_equal(
        isa.pack(logical, spec).astype("f4"), array.astype("f4"), "padding must be zero"
    )
    return logical.transpose(np.argsort(_LAST[spec.format])) if spec.format in _LAST else logical


def names(result_or_program):
    return [kernel.name for kernel in result_or_program.kernels]


def assert_exact(actual, expected):
    """`expected` is exact; `actual` is it rounded once."""
    expected = np.asarray(expected).astype(np.float32).astype(actual.dtype)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


def assert_rounded(actual, expected, magnitude, terms):
    """Within one rounding, plus the error of a float32 sum of `terms` terms of that total size."""
    bound = ROUNDING[actual.dtype.name] * np.abs(expected) + 2**-25
    bound = bound + 2**-23 * min(terms, 4 * np.sqrt(terms)) * magnitude
    assert actual.shape == expected.shape
    assert (np.abs(actual.astype(np.float64) - expected) <= bound).all()


def _pairs(op, rank):
    pads = np.atleast_1d(op.padding)
    return (
        pads.reshape(rank, 2)
        if len(pads) == 2 * rank
        else np.broadcast_to(pads[:, None], (rank, 2))
    )


def conv_forward(op, x, w):
    """PyTorch's convolution of float64 tensors, with uneven padding done by hand."""
    rank = x.ndim - 2
    stride, dilation, extra = (
        np.broadcast_to(v, rank).tolist()
        for v in (op.stride, op.dilation, getattr(op, "output_padding", 0))
    )
    pads = _pairs(op, rank)[::-1].ravel().tolist()
    if getattr(op, "transposed", False):
        y = torch.convolution(x, w, None, stride, [0] * rank, dilation, True, extra, op.groups)
        return torch.nn.functional.pad(y, [-pad for pad in pads])
    return torch.convolution(
        torch.nn.functional.pad(x, pads),
        w,
        None,
        stride,
        [0] * rank,
        dilation,
        False,
        extra,
        op.groups,
    )


def output_shape(op, x_shape, w_shape):
    return tuple(
        conv_forward(
            op, torch.empty(x_shape, device="meta"), torch.empty(w_shape, device="meta")
        ).shape
    )


def conv_gradients(op, dy, x, w):
    dy, x, w = double(dy), double(x).requires_grad_(), double(w).requires_grad_()
    dx, dw = torch.autograd.grad(conv_forward(op, x, w), (x, w), dy)
    return dx.numpy(), dw.numpy(), dy.sum([0, *range(2, dy.ndim)]).numpy()


def conv_inputs(rng, op, x_shape, w_shape, dtype="float16", make=integers):
    return [
        make(rng, shape, dtype) for shape in (output_shape(op, x_shape, w_shape), x_shape, w_shape)
    ]


def assert_gradients(op, arrays, exact=True, **options):
    outputs, result = run(op, *arrays, groups=op.groups, **options)
    expected = conv_gradients(op, *arrays)
    sizes = exact or conv_gradients(op, *(np.abs(array) for array in arrays))
    for i, (actual, source) in enumerate(
        zip(outputs, (arrays[1], arrays[2], arrays[0]), strict=True)
    ):
        assert (actual is not None) == op.output_mask[i]
        if actual is not None:
            assert actual.dtype == source.dtype
            if exact:
                assert_exact(actual, expected[i])
            else:
                assert_rounded(actual, expected[i], sizes[i], max(arrays[0].size, arrays[2].size))
    return result


def random_conv(rng, chip, transposed=None):
    """Arguments and shapes of a small convolution that the chip can run."""
    rank = pick(rng, [1, 2, 2, 2, 3] if "conv3d" in chip.features else [1, 2, 2])
    small = chip.l1.size <= 1024 or rank == 3
    groups = pick(rng, [1, 1, 1, 2, 3, 5 if small else 18])
    ci, co = (
        pick(rng, [1, 2, 3, 8, 17] + ([33] if groups == 1 and not small else [])) for _ in range(2)
    )
    ci, co = (min(ci, 3), min(co, 8)) if groups > 3 else (ci, co)
    kernel, stride = rng.integers(1, 4 if small else 5, rank), rng.choice([1, 1, 2, 2, 3, 4], rank)
    dilation, pads = rng.choice([1, 1, 2, 3], rank), rng.choice([0, 0, 1, 2, 4], (rank, 2))
    reach = dilation * (kernel - 1) + 1
    arguments = {
        "stride": stride.tolist(),
        "padding": pads.ravel().tolist(),
        "dilation": dilation.tolist(),
        "groups": groups,
    }
    sizes = rng.integers(0, {1: 40, 2: 6 if small else 13, 3: 4}[rank], rank)
    batch = int(rng.integers(1, 4))
    if rng.random() < 0.25 if transposed is None else transposed:
        extra = rng.integers(0, np.maximum(stride, dilation))
        sizes = sizes // 2 + np.maximum(1, -((reach - 1 - pads.sum(1)) // stride) + 1)
        arguments |= {"transposed": True, "output_padding": extra.tolist()}
        return arguments, (batch, ci * groups, *sizes.tolist()), (ci * groups, co, *kernel.tolist())
    sizes = sizes + np.maximum(1, reach - pads.sum(1))
    return arguments, (batch, ci * groups, *sizes.tolist()), (co * groups, ci, *kernel.tolist())


def random_formats(rng, rank):
    """Formats for dy, x and w."""
    activations = {3: [None], 4: [None, "NHWC", "NC1HWC0"], 5: [None, "NDHWC", "NDC1HWC0"]}[rank]
    weights = {
        3: [None],
        4: [None, "NHWC", "FRACTAL_Z"],
        5: [None, "NDHWC", "DHWCN", "FRACTAL_Z_3D"],
    }[rank]
    return (
        [None] * 3
        if rng.random() < 0.5
        else [pick(rng, activations), pick(rng, activations), pick(rng, weights)]
    )


def some_dtype(rng, chip):
    return pick(rng, [name for name in ROUNDING if name in chip.cube.dtypes])


def written_out(program):
    """With no loops, and each core a group of its own."""
    codes = (kernel.code for kernel in program.kernels)
    plans = (Written([code.stream(core) for core in range(code.cores)]) for code in codes)
    pairs = zip(program.kernels, plans, strict=True)
    return replace(
        program, kernels=tuple(replace(k, code=replace(k.code, plan=p)) for k, p in pairs)
    )
