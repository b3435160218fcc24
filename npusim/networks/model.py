"""A model as its forward layers, which every front end produces, and the ops that train it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from npusim import ops
from npusim.isa.dtypes import SIZES
from npusim.isa.errors import ArgumentError, shown
from npusim.isa.spec import TensorSpec, ceil_div
from npusim.ops.arguments import pad_pairs, per_axis

from .network import Layer, Network

Sizes = tuple[int, ...]


def _specs(dtype: str, *shapes: Sizes) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(shape, dtype) for shape in shapes)


class Conv(NamedTuple):
    name: str
    x: Sizes
    w: Sizes
    op: ops.ConvolutionBackward  # its mask says whether there is a bias, and whether dx is needed
    dtype: str

    @property
    def y(self) -> Sizes:
        op, rank, sizes = self.op, len(self.x) - 2, []
        steps = per_axis("stride", op.stride, rank), per_axis("dilation", op.dilation, rank)
        extra = per_axis("output_padding", op.output_padding, rank)
        for n, k, s, d, e, before, after in zip(
            self.x[2:],
            self.w[2:],
            *steps,
            extra,
            *pad_pairs("padding", op.padding, rank),
            strict=True,
        ):
            spare = before + after - d * (k - 1) - 1
            sizes.append((n - 1) * s - spare + e if op.transposed else (n + spare) // s + 1)
        if min(sizes) < 1:
            raise ArgumentError(
                f"the kernel {self.w[2:]} is larger than the input {self.x[2:]} with its padding "
                f"{op.padding}"
            )
        return (self.x[0], self.w[1] * op.groups if op.transposed else self.w[0], *sizes)

    def without_input_gradient(self) -> "Conv":
        return self._replace(op=replace(self.op, output_mask=(False, *self.op.output_mask[1:])))

    def backward(self) -> list[Layer]:
        return [Layer(self.name, self.op, _specs(self.dtype, self.y, self.x, self.w))]

    def forward(self) -> list[Layer]:
        op = self.op
        if op.transposed:  # it is the input gradient of the convolution that it reverses
            reverse = replace(
                op, transposed=False, output_padding=0, output_mask=(True, False, False)
            )
            return [Layer(self.name, reverse, _specs(self.dtype, self.x, self.y, self.w))]
        forward = ops.Convolution(op.stride, op.padding, op.dilation, op.groups, op.cube_math_type)
        return [Layer(self.name, forward, _specs(self.dtype, self.x, self.w))]


class Pool(NamedTuple):
    name: str
    x: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Sizes  # top, bottom, left, right
    dtype: str
    dx: bool = True

    @property
    def y(self) -> Sizes:
        sides = zip(
            self.x[2:], self.kernel, self.stride, self.padding[::2], self.padding[1::2], strict=True
        )
        sizes = [(n + before + after - k) // s + 1 for n, k, s, before, after in sides]
        if min(sizes) < 1:
            raise ArgumentError(
                f"the kernel {self.kernel} is larger than the input {self.x[2:]} with its padding "
                f"{self.padding}"
            )
        return (*self.x[:2], *sizes)

    @property
    def _compared(self) -> str:
        """The vector unit cannot compare 8-bit types, so those networks pool in float16."""
        return "float16" if SIZES[self.dtype] == 1 else self.dtype

    def rounded_up(self) -> "Pool":
        """With the padding that ceil mode adds: a last window that starts inside the image."""
        pads = list(self.padding)
        for axis, (n, k, s) in enumerate(zip(self.x[2:], self.kernel, self.stride, strict=True)):
            before, after = pads[2 * axis : 2 * axis + 2]
            last = min(ceil_div(n + before + after - k, s), (n + before - 1) // s)
            pads[2 * axis + 1] = max(after, last * s + k - n - before)
        return self._replace(padding=tuple(pads))

    def without_input_gradient(self) -> "Pool":
        return self._replace(dx=False)

    def backward(self) -> list[Layer]:
        c0, y = TensorSpec((), self._compared).c0, self.y
        mask = (y[0], ceil_div(y[1], c0), *self.kernel, *y[2:], c0)
        op = ops.MaxPoolGradWithMask(self.x[2:], self.kernel, self.stride, self.padding)
        return [Layer(self.name, op, _specs(self._compared, y, mask))] if self.dx else []

    def forward(self) -> list[Layer]:
        return [
            Layer(
                self.name,
                ops.MaxPool(self.kernel, self.stride, self.padding),
                _specs(self._compared, self.x),
            )
        ]


class Product(NamedTuple):
    """y[m, n] = x[m, k] times a second matrix, for each of `batch` if it is given."""

    name: str
    m: int
    n: int
    k: int
    dtype: str
    batch: Sizes = ()
    weight_rows: bool = True  # the second is stored [n, k], as a Linear's weight is
    dx: bool = True

    def _shapes(self) -> tuple[Sizes, Sizes, Sizes]:
        second = (self.n, self.k) if self.weight_rows else (self.k, self.n)
        return (*self.batch, self.m, self.k), (*self.batch, *second), (*self.batch, self.m, self.n)

    def without_input_gradient(self) -> "Product":
        return self._replace(dx=False)

    def backward(self) -> list[Layer]:
        x, w, dy = self._shapes()
        dx = Layer(
            self.name, ops.MatMul(transpose_b=not self.weight_rows), _specs(self.dtype, dy, w)
        )
        dw = Layer(
            self.name,
            ops.MatMul(transpose_a=True),
            _specs(self.dtype, *((dy, x) if self.weight_rows else (x, dy))),
        )
        return [dx, dw] if self.dx else [dw]

    def forward(self) -> list[Layer]:
        return [
            Layer(
                self.name,
                ops.MatMul(transpose_b=self.weight_rows),
                _specs(self.dtype, *self._shapes()[:2]),
            )
        ]


Node = Conv | Pool | Product


class Model(NamedTuple):
    nodes: Sequence[Node]
    skipped: Mapping[str, int]


def training_network(
    name: str, model: Model, forward: bool, input_grad: bool, fractal: bool
) -> Network:
    """The backward pass, last layer first, after the forward pass if that is wanted."""
    nodes = list(model.nodes)
    if not nodes:
        raise ArgumentError(f"{shown(name)} has no convolution, max pool or matmul to simulate")
    if not input_grad:
        nodes[0] = nodes[0].without_input_gradient()
    layers = [layer for node in nodes for layer in node.forward()] if forward else []
    layers += [layer for node in reversed(nodes) for layer in node.backward()]
    return Network(layers, name, fractal=fractal, skipped=model.skipped)
