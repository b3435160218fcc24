"""ATen's convolution, max-pool and matmul calls, each as one of the vendor's ops."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from npusim import ops
from npusim.isa.dtypes import Array, numpy_dtype
from npusim.isa.layouts import pack, unpack
from npusim.isa.spec import TensorSpec
from npusim.ops.arguments import per_axis
from npusim.ops.op import Op
from npusim.ops.operators.pooling import ceil_padding

from .aten_layers import backward_op
from .tensors import array_of, spec_of, tensor_of

TYPES = (torch.float16, torch.bfloat16, torch.float32)
_CHANNELS_LAST = {4: ("NHWC", torch.channels_last), 5: ("NDHWC", torch.channels_last_3d)}


class Call(NamedTuple):
    op: Op
    specs: Sequence[TensorSpec]
    arrays: Callable[[], Sequence[Array]]
    returned: Callable[..., Any]  # from our outputs to aten's


def _is_channels_last(tensor: Any) -> bool:
    if tensor.ndim not in _CHANNELS_LAST:
        return False
    order = _CHANNELS_LAST[tensor.ndim][1]
    return bool(torch._prims_common.suggest_memory_format(tensor) == order)


def _laid_out(result: Any, *models: Any) -> Any:
    """With the strides that PyTorch gives, which a compiled graph counts on."""
    if any(map(_is_channels_last, models)):
        return torch.empty_like(result, memory_format=_CHANNELS_LAST[result.ndim][1]).copy_(result)
    return result.contiguous()


def convolution_backward(math: str, dy: Any, x: Any, w: Any, _: Any, *arguments: Any) -> Call:
    op = backward_op(math, *arguments)
    last = _is_channels_last(x) or _is_channels_last(w)
    stored = [tensor.movedim(1, -1) if last else tensor for tensor in (dy, x, w)]
    format = _CHANNELS_LAST[x.ndim][0] if last else None
    specs = [TensorSpec(tuple(t.shape), spec_of(t).dtype, format) for t in stored]

    def returned(*arrays: Array | None) -> tuple[Any, ...]:
        *maps, db = (array if array is None else tensor_of(array) for array in arrays)
        logical = (g.movedim(-1, 1) if last and g is not None else g for g in maps)
        return *(g if g is None else _laid_out(g, x, w) for g in logical), db

    return Call(op, specs, lambda: list(map(array_of, stored)), returned)


def product(math: str, a: Any, b: Any, turned: tuple[bool, bool]) -> Call:
    stored = [t.mT if turn else t for t, turn in zip((a, b), turned, strict=True)]
    specs = list(map(spec_of, stored))
    return Call(ops.MatMul(*turned, math), specs, lambda: list(map(array_of, stored)), tensor_of)


def _pool_of(x: Any, *given: Any) -> tuple[Any, TensorSpec]:
    """The op, unless it is dilated, and x with a batch axis."""
    defaults: list[Any] = [None, (), 0, [1], False]
    kernel, stride, padding, dilation, ceil_mode = list(given) + defaults[len(given) :]
    top, left = per_axis("padding", padding, 2)
    window = per_axis("kernel_size", kernel, 2), per_axis("stride", stride or kernel, 2)
    image, pads = TensorSpec((1, *x.shape)[-4:], str(x.dtype)), (top, top, left, left)
    if max(dilation) > 1:
        return None, image
    return ops.MaxPool(
        *window, ceil_padding(image.shape[2:], *window, pads) if ceil_mode else pads
    ), image


def _corners(op: Any, pooled: TensorSpec) -> tuple[Array, Array]:
    """The row and the column at which each window starts."""
    rows, cols = (np.arange(pooled.shape[2 + a]) * op.stride[a] - op.padding[2 * a] for a in (0, 1))
    return rows[:, None], cols


def pool(x: Any, *given: Any) -> Call | None:
    """The chip leaves a mask of each maximum's place in its window, where PyTorch has indices."""
    op, image = _pool_of(x, *given)
    if op is None:
        return None
    pooled = op.infer(image)[0]
    blocked = TensorSpec(pooled.shape, pooled.dtype, "NC1HWC0")
    shape = (*x.shape[:-2], *pooled.shape[2:])

    def returned(y: Array, mask: Array) -> tuple[Any, ...]:
        taps = [unpack(mask[:, :, i, j], blocked) != 0 for i, j in np.ndindex(*mask.shape[2:4])]
        (row, col), (top, left) = np.divmod(np.argmax(taps, 0), mask.shape[3]), _corners(op, pooled)
        height, width = image.shape[2:]
        indices = (row + top).clip(0, height - 1) * width + (col + left).clip(0, width - 1)
        return tuple(_laid_out(tensor_of(a).reshape(shape), x) for a in (y, indices))

    return Call(op, [image], lambda: [array_of(x).reshape(image.shape)], returned)


def pool_backward(dy: Any, x: Any, *given: Any) -> Call | None:
    (forward, image), indices = _pool_of(x, *given[:-1]), given[-1]
    if forward is None:
        return None
    pooled, spec = specs = forward.infer(image)

    def arrays() -> list[Array]:
        row, col = np.divmod(indices.cpu().numpy().reshape(pooled.shape), image.shape[3])
        top, left = _corners(forward, pooled)
        mask = np.empty(spec.shape, numpy_dtype(spec.dtype))
        blocked = TensorSpec(pooled.shape, spec.dtype, "NC1HWC0")
        for i, j in np.ndindex(*spec.shape[2:4]):
            mask[:, :, i, j] = pack(
                ((row == top + i) & (col == left + j)).astype(np.float32), blocked
            )
        return [array_of(dy).reshape(pooled.shape), mask]

    window = forward.kernel_size, forward.stride, forward.padding
    op = ops.MaxPoolGradWithMask(image.shape[2:], *window)
    return Call(op, specs, arrays, lambda dx: _laid_out(tensor_of(dx).reshape(x.shape), x))
