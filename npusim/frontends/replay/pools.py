"""Pools and resizes, whose windows a profile leaves to be inferred."""

from dataclasses import replace
from functools import partial
from typing import Any

from npusim import ops
from npusim.isa.spec import TensorSpec, from_logical, logical_shape
from npusim.ops.kernels.compiler.partition import read
from npusim.ops.kernels.strides import Sizes
from npusim.ops.kernels.vector.pool_bits import max_pool_bits
from npusim.ops.operators.resampling import ResamplingGrad

from .site import Rule, Site, by_name
from .windows import described, fit_window, image, squarest


def max_pool(site: Site, backward: bool) -> None:
    x = image(site, site.inputs[0])
    y = image(site, site.inputs[1] if backward else site.outputs[0])
    sizes, made = logical_shape(x)[2:], logical_shape(y)[2:]
    masks = [t for t in (site.inputs if backward else site.outputs) if "UINT" in t.dtype]
    kernel = squarest(masks[0].shape[2]) if masks else _pool_sides(sizes, made)
    stride, pads = fit_window(sizes, made, kernel, False)
    site.notes.append(f"{logical_shape(x)[1]} channels, {described(kernel, stride, pads)}")
    pool = ops.MaxPool(kernel, stride, pads)
    if backward:
        site.run(
            ops.MaxPoolGradWithMask(sizes, kernel, stride, pads), *pool.infer(x), keep="WithMask"
        )
    else:
        lowering = site.lowering
        y = pool.infer(x)[0]
        code, mask = max_pool_bits(lowering.chip, x, y, pool._axes(sizes))
        lowering.launch(code, x=lowering.new(x), y=lowering.new(y), mask=lowering.new(mask))


def _pool_sides(sizes: Sizes, made: Sizes) -> Sizes:
    """Nothing records it: 3 where the size stays, and else windows that just reach the end."""
    return tuple(3 if n == m else n - (m - 1) * (n // m) for n, m in zip(sizes, made, strict=True))


def _images(site: Site, backward: bool) -> tuple[TensorSpec, TensorSpec]:
    """The forward op's input and output."""
    source = next(t for t in site.inputs if len(t.shape) >= 4)
    given, result = image(site, source), image(site, site.outputs[0])
    return (result, given) if backward else (given, result)


def average_pool(site: Site, backward: bool) -> None:
    x, y = _images(site, backward)
    (_, channels, *sizes), made = logical_shape(x), logical_shape(y)[2:]
    weights = next((t for t in site.inputs if t.format == "C1HWNCOC0"), None)
    kernel = weights.shape[1:3] if weights else _pool_sides(tuple(sizes), made)
    stride, pads = fit_window(tuple(sizes), made, kernel, False)
    site.notes.append(described(kernel, stride, pads))
    overlaps = any(s < k < n for s, k, n in zip(stride, kernel, sizes, strict=True))
    suits_cube = (x.format, x.dtype, y.dtype) == ("NC1HWC0", "float16", "float16")
    if not (suits_cube and overlaps and (weights or site.lowering.has("coupled"))):
        pool = ops.AvgPool(kernel, stride, tuple(map(max, pads[::2], pads[1::2])))
        _resample(site, pool, backward)
        return
    # The first generation's library pools on the cube, whose loader gathers the windows for free.
    site.notes.append("as a depthwise convolution")
    site.lowering.routes = {"": "plain"}
    w = TensorSpec((channels, 1, *kernel), x.dtype, "FRACTAL_Z", groups=channels)
    if not backward:
        site.run(ops.Convolution(stride, pads, 1, channels), x, w, keep="Conv2D")
        return
    op = ops.ConvolutionBackward(stride, pads, 1, channels)
    site.run(replace(op, output_mask=(True, False, False)), y, x, w, keep="BackpropInput")
    factors = [t for t in site.inputs if t.shape == y.storage_shape]
    if len(factors) > 1:  # dy is first scaled by each window's share
        cube = site.lowering.kernels.pop()
        (scaled,) = site.give(site.x(factors[0]) * site.x(factors[1]))
        site.lowering.launch_on(cube.code, {**cube.tensors, "src": scaled.name})


def nearest(site: Site, backward: bool) -> None:
    _resample(site, ops.Resize(logical_shape(_images(site, backward)[1])[2:]), backward)


def _resample(site: Site, op: Any, backward: bool) -> None:
    specs = _images(site, backward)
    given, x = specs[backward], logical_shape(specs[0])
    if given.format == "NC1HWC0":  # as planes whose pixels are blocks of channels
        batch, c1, height, width, c0 = next(t.shape for t in site.inputs if len(t.shape) >= 4)
        given = TensorSpec((batch * c1, height, width, c0), given.dtype, "NHWC")
        x = (batch * c1, c0, *x[2:])
    values = read(site.lowering.new(given).logical())
    (ResamplingGrad(op, x) if backward else op).launch(site.lowering, [values])


def adaptive_pool_3d(site: Site, backward: bool) -> None:
    """Its tensors are channels last, whatever their format says. The gradient's have no batch."""
    given, result = (
        (1, t.shape[-1], *t.shape[-4:-1]) if backward else (t.shape[0], t.shape[4], *t.shape[1:4])
        for t in (site.inputs[0], site.outputs[0])
    )
    x, y = (result, given) if backward else (given, result)
    source = site.lowering.new(from_logical(given, site.inputs[0].type, "NDHWC"))
    op: Any = ops.AdaptiveAvgPool(y[2:])
    site.give(*(ResamplingGrad(op, x) if backward else op).results(read(source.logical())))


RULES: dict[str, Rule] = by_name(
    {
        "maxpool maxpoolwithargmax": partial(max_pool, backward=False),
        "maxpoolgrad maxpoolgradwithargmax": partial(max_pool, backward=True),
        "avgpool": partial(average_pool, backward=False),
        "avgpoolgrad": partial(average_pool, backward=True),
        "adaptiveavgpool3d": partial(adaptive_pool_3d, backward=False),
        "adaptiveavgpool3dgrad": partial(adaptive_pool_3d, backward=True),
        "resizenearestneighbor": partial(nearest, backward=False),
        "resizenearestneighborgrad resizenearestneighborv2grad": partial(nearest, backward=True),
    }
)
