"""The kernel sequences of the routes. Each returns its gradient before the last conversion."""

from math import prod

from npusim.isa.spec import TensorSpec
from npusim.ops.kernels import library
from npusim.ops.kernels.tensor import Tensor

from ..matmul import multiply
from .case import ConvCase


def plain_dx(case: ConvCase, model: TensorSpec) -> Tensor:
    return case.input_gradient(case.shape, case.operand("dy"), case.operand("w"), model)


def plain_dw(case: ConvCase, model: TensorSpec) -> Tensor:
    return case.filter_gradient(case.shape, case.operand("dy"), case.operand("x"), model)


def transposed_dx(case: ConvCase, model: TensorSpec) -> Tensor:
    return case.forward(case.shape, case.operand("dy"), case.operand("w"), model)


def transposed_dw(case: ConvCase, model: TensorSpec) -> Tensor:
    return case.filter_gradient(case.shape, case.operand("x"), case.operand("dy"), model)


def c04_dx(case: ConvCase, model: TensorSpec) -> Tensor:
    w = library.to_format(case.lowering, case.cast("w"), "FRACTAL_Z_C04")
    return case.input_gradient(case.shape, case.operand("dy"), w, model)


def pre_dilation_dx(case: ConvCase, model: TensorSpec) -> Tensor:
    shape, sizes = case.shape, case.shape.unstrided_output
    dy = case.lay_out(
        library.dilate(case.lowering, case.operand("dy"), shape.stride, (0, 0), sizes)
    )
    return case.input_gradient(
        shape._replace(output=sizes, stride=(1, 1)), dy, case.operand("w"), model
    )


def post_dilation_dx(case: ConvCase, model: TensorSpec) -> Tensor:
    shape = case.shape
    dense = case.input_gradient(
        shape.unstrided(shape.output, shape.output), case.operand("dy"), case.operand("w"), model
    )
    return library.dilate(
        case.lowering, dense, shape.stride, [-pad for pad in shape.before], shape.input
    )


def _rows(case: ConvCase, name: str) -> Tensor:
    tensor = case.cast(name)
    return tensor.view((tensor.shape[0], prod(tensor.shape[1:])))


def matmul_dx(case: ConvCase, model: TensorSpec) -> Tensor:
    dx = multiply(
        case.lowering,
        _rows(case, "dy"),
        _rows(case, "w"),
        (False, False),
        case.types.cube,
        case.types.stored,
    )
    return dx.view(case.shape.x)


def matmul_dw(case: ConvCase, model: TensorSpec) -> Tensor:
    # As from the filter kernel, dw is rounded only once.
    dtype = model.dtype if model.dtype == case.types.stored else "float32"
    return multiply(
        case.lowering, _rows(case, "dy"), _rows(case, "x"), (True, False), case.types.cube, dtype
    ).view(case.shape.w)


def _weights_times_pixels(case: ConvCase, batch: tuple[int, ...]) -> Tensor:
    dy = case.cast("dy").view((*batch, case.shape.filters, prod(case.shape.output)))
    return multiply(
        case.lowering, _rows(case, "w"), dy, (True, False), case.types.cube, case.types.stored
    )


def one_image_dx(case: ConvCase, model: TensorSpec) -> Tensor:
    return _weights_times_pixels(case, ()).view(case.shape.x)


def patches_dx(case: ConvCase, model: TensorSpec) -> Tensor:
    shape, rank = case.shape, case.shape.rank
    patches = _weights_times_pixels(case, (shape.batch,)).view(
        (*shape.x[:2], *shape.kernel, *shape.output)
    )
    perm = [0, 1, *(axis for i in range(rank) for axis in (2 + rank + i, 2 + i))]
    return library.transpose(case.lowering, patches, perm).view(shape.x)


def patches_dw(case: ConvCase, model: TensorSpec) -> Tensor:
    lowering, shape, rank = case.lowering, case.shape, case.shape.rank
    cut = case.cast("x").view(
        (*shape.x[:2], *(n for pair in zip(shape.output, shape.kernel, strict=True) for n in pair))
    )
    perm = [0, 1, *range(3, 2 + 2 * rank, 2), *range(2, 2 + 2 * rank, 2)]
    pointwise = shape.unstrided(shape.output, shape.output)._replace(
        channels=prod(shape.w[1:]), kernel=(1,) * rank
    )
    x = case.lay_out(library.transpose(lowering, cut, perm).view(pointwise.x))
    return library.plain(
        lowering, case.filter_gradient(pointwise, case.operand("dy"), x, None)
    ).view(shape.w)


def composed_dx(case: ConvCase, model: TensorSpec) -> Tensor:
    """A stride-1 convolution of the spread dy with the flipped, channel-swapped weight."""
    lowering, shape, groups = case.lowering, case.shape, case.shape.groups
    sizes = tuple(n + reach - 1 for n, reach in zip(shape.input, shape.reach, strict=True))
    before = [reach - 1 - pad for reach, pad in zip(shape.reach, shape.before, strict=True)]
    dy = case.lay_out(library.dilate(lowering, case.operand("dy"), shape.stride, before, sizes))
    swapped = shape.unstrided(sizes, shape.input)._replace(
        channels=shape.filters, filters=shape.channels
    )
    w, taps = library.channels_first(lowering, case.cast("w")), prod(shape.kernel)
    co, ci = shape.filters // groups, shape.channels // groups
    axes = (groups, co * ci * taps), (ci, taps), (co, ci * taps), (taps, -1)
    spec = TensorSpec(swapped.w, w.dtype)
    flipped = library.gather(lowering, "Transpose", w, spec, axes, taps - 1)
    return case.forward(swapped, dy, case.lay_out(flipped, groups), model)


def composed_dw(case: ConvCase, model: TensorSpec) -> Tensor:
    """Each channel of each image is a group of its own, with dy's planes as its filters."""
    lowering, shape, groups = case.lowering, case.shape, case.shape.groups
    co, ci, planes = shape.filters // groups, shape.channels // groups, shape.batch * shape.channels
    grouped = shape._replace(
        batch=1,
        channels=planes,
        filters=planes * co,
        groups=planes,
        output=shape.kernel,
        kernel=shape.output,
        stride=shape.dilation,
        dilation=shape.stride,
    )
    dy = library.channels_first(lowering, case.cast("dy")).view(
        (shape.batch * groups, co * prod(shape.output))
    )
    filters = case.lay_out(library.tile(lowering, dy, (1, ci)).view(grouped.w), planes)
    x = case.lay_out(library.channels_first(lowering, case.cast("x")).view(grouped.x))
    products = library.plain(lowering, case.forward(grouped, x, filters, None, "float32"))
    summed = library.sum_over(
        lowering, products.view((shape.batch, groups, ci, co, prod(shape.kernel))), [0]
    )
    return library.transpose(lowering, summed, (0, 2, 1, 3)).view(shape.w)
