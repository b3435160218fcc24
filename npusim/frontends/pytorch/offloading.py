"""The dispatch mode behind `offload`."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from npusim import ops
from npusim.base.errors import ArgumentError, in_layer, shown
from npusim.base.files import PathLike
from npusim.isa.chip import Chip
from npusim.isa.chipfile import load_chip
from npusim.isa.dtypes import Array, canonical, numpy_dtype
from npusim.isa.layouts import pack
from npusim.isa.spec import TensorSpec
from npusim.ops.arguments import per_axis
from npusim.ops.op import Op
from npusim.ops.operators.pooling import ceil_padding
from npusim.ops.precision import math_type
from npusim.running import run
from npusim.traces import KernelResult, Result

from .names import ModuleNames

aten = torch.ops.aten
_BITS = {torch.float16: torch.int16, torch.bfloat16: torch.int16, torch.float32: torch.int32}


class _Call(NamedTuple):
    """An aten call as one of our ops."""

    op: Op
    specs: Sequence[TensorSpec]
    arrays: Callable[[], Sequence[Array]]
    returned: Callable[..., Any]  # from our outputs, as tensors, to aten's


class Offload:
    """`result` has the kernels so far; its `skipped` counts the backward's ops left to PyTorch."""

    def __init__(
        self, chip: PathLike | Chip, numbers: bool, cube_math_type: str | int, model: Any
    ) -> None:
        if model is not None and not isinstance(model, torch.nn.Module):
            raise ArgumentError(f"model is {shown(model)}, but must be a torch.nn.Module")
        self._chip, self._numbers, self._math = load_chip(chip), numbers, math_type(cube_math_type)
        self._names = ModuleNames(model)
        self._kernels: list[KernelResult] = []
        self._skipped: Counter[str] = Counter()
        self._turned: tuple[Any, ...] = ()
        self._last: tuple[Any, int] = (None, 0)
        self._exits = ExitStack()

    @property
    def result(self) -> Result:
        return Result(self._chip, list(self._kernels), skipped=dict(self._skipped))

    def __enter__(self) -> Self:
        for hook in self._names.hooks():
            self._exits.callback(hook.remove)
        self._exits.enter_context(_Mode(self._dispatch))
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()
        self._last, self._turned = (None, 0), ()  # a node keeps its whole graph alive

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        node = torch._C._current_autograd_node()
        if node is None:  # not in a backward pass
            return func(*args, **kwargs)
        call = self._translate(func, args)
        if call is None:
            value = func(*args, **kwargs)
            if func in (aten.t.default, aten.transpose.int):
                self._turned = (node, value.shape, value.stride())
            elif not func.is_view and func is not aten._unsafe_view.default:
                self._skipped[str(func.overloadpacket)] += 1
            return value
        layer = self._names.of(node)
        if self._numbers and args[0].is_meta:
            raise ArgumentError(
                "meta tensors have no values; use offload(numbers=False) to time them"
            )
        with in_layer(layer):
            result = run(
                call.op, *(call.arrays() if self._numbers else call.specs), chip=self._chip
            )
        self._record(node, [replace(kernel, layer=layer) for kernel in result.kernels])
        if result.outputs is None:
            return func(*args, **kwargs)
        return call.returned(
            *(a if a is None else _tensor(a).to(args[0].device) for a in result.outputs)
        )

    def _record(self, node: Any, kernels: list[KernelResult]) -> None:
        """Without a bias, autograd takes a product's dw first. List dx first, as networks do."""
        last, start = self._last
        if last is not node or not node.name().startswith(("MmBackward", "BmmBackward")):
            start = len(self._kernels)
        self._kernels[start:start] = kernels
        self._last = node, start

    def _translate(self, func: Any, args: Sequence[Any]) -> _Call | None:
        translate = {
            aten.convolution_backward.default: self._convolution,
            aten.max_pool2d_with_indices_backward.default: _pool,
            aten.mm.default: self._product,
            aten.bmm.default: self._product,
        }.get(func)
        if translate is None or any(
            t.dtype not in _BITS or t.layout != torch.strided for t in args[:2]
        ):
            return None
        return translate(*args)  # type: ignore[operator, no-any-return]

    def _convolution(self, dy: Any, x: Any, w: Any, _: Any, *arguments: Any) -> _Call:
        stride, padding, dilation, transposed, extra, groups, mask = arguments
        op = ops.ConvolutionBackward(
            stride,
            padding,
            dilation,
            groups,
            self._math,
            transposed,
            extra if transposed else 0,
            mask,
            torch.are_deterministic_algorithms_enabled(),
        )
        return _plain_call(op, (dy, x, w), lambda *gradients: gradients)

    def _product(self, a: Any, b: Any) -> _Call:
        turned = self._is_turned(a), self._is_turned(b)
        stored = [t.mT if turn else t for t, turn in zip((a, b), turned, strict=True)]
        return _plain_call(ops.MatMul(*turned, self._math), stored, lambda c: c)

    def _is_turned(self, matrix: Any) -> bool:
        """Whether it is a transposed view. Strides cannot tell if it is expanded or one wide."""
        rows, cols = matrix.stride()[-2:]
        if (rows == 1) != (cols == 1):
            return bool(rows == 1)
        return self._turned == (torch._C._current_autograd_node(), matrix.shape, matrix.stride())


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, dispatch: Callable[..., Any]) -> None:
        super().__init__()
        self.dispatch = dispatch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatch(func, args, kwargs or {})


def _plain_call(op: Op, tensors: Sequence[Any], returned: Callable[..., Any]) -> _Call:
    specs = [TensorSpec(tuple(tensor.shape), str(tensor.dtype)) for tensor in tensors]
    return _Call(op, specs, lambda: [_array(tensor) for tensor in tensors], returned)


def _pool(
    dy: Any,
    x: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    indices: Any,
) -> _Call | None:
    if max(dilation) > 1:
        return None
    top, left = per_axis("padding", padding, 2)
    window = per_axis("kernel_size", kernel, 2), per_axis("stride", stride or kernel, 2)
    image, pads = TensorSpec((1, *x.shape)[-4:], str(dy.dtype)), (top, top, left, left)
    padded = ceil_padding(image.shape[2:], *window, pads) if ceil_mode else pads
    pooled, mask = specs = ops.MaxPool(*window, padded).infer(image)

    def arrays() -> list[Array]:
        row, col = np.divmod(indices.cpu().numpy().reshape(pooled.shape), image.shape[3])
        row -= np.arange(pooled.shape[2])[:, None] * window[1][0] - top
        col -= np.arange(pooled.shape[3]) * window[1][1] - left
        return [_array(dy).reshape(pooled.shape), _mask(row, col, mask)]

    op = ops.MaxPoolGradWithMask(image.shape[2:], *window, padded)
    return _Call(op, specs, arrays, lambda dx: dx.reshape(x.shape))


def _mask(row: Array, col: Array, spec: TensorSpec) -> Array:
    """Each maximum's place in its window, as the chip's own forward pass would have left it."""
    mask, blocked = (
        np.empty(spec.shape, numpy_dtype(spec.dtype)),
        TensorSpec(row.shape, spec.dtype, "NC1HWC0"),
    )
    for i, j in np.ndindex(*spec.shape[2:4]):
        mask[:, :, i, j] = pack(((row == i) & (col == j)).astype(np.float32), blocked)
    return mask


def _array(tensor: Any) -> Array:
    bits = tensor.detach().cpu().resolve_neg().view(_BITS[tensor.dtype])
    array: Array = bits.numpy().view(numpy_dtype(canonical(str(tensor.dtype))))
    return array


def _tensor(array: Array) -> Any:
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
