"""MatMul, of floats and of integers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError
from npusim.isa.code import Code
from npusim.isa.dtypes import promote
from npusim.isa.spec import TensorSpec

from ..kernels import library
from ..kernels.compiler.partition import Target, read, write
from ..kernels.compiler.sections import join_in_sequence
from ..kernels.cube.bias import Bias
from ..kernels.cube.matmul import matmul, sums_spec
from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from .arguments import flag
from .basic import cast_like
from .copies import summed_to
from .op import Call, FloatOp, Op, Value
from .precision import math_type, precision
from .quant_matmul import QuantMatMul


@dataclass(frozen=True)
class MatMul(FloatOp):
    """As numpy.matmul: leading axes are a batch, and broadcast. A bias has one for each column."""

    inputs = ("a", "b")
    optional = ("bias",)
    outputs = ("c",)
    _takes = "as stored"
    transpose_a: bool = False
    transpose_b: bool = False
    cube_math_type: str | int = "keep_dtype"

    def __post_init__(self) -> None:
        self._set(
            transpose_a=flag("transpose_a", self.transpose_a),
            transpose_b=flag("transpose_b", self.transpose_b),
            cube_math_type=math_type(self.cube_math_type),
        )

    def infer(self, a: TensorSpec, b: TensorSpec, bias: Any = None) -> Sequence[TensorSpec]:
        shape = product_shape(a, b, (self.transpose_a, self.transpose_b))
        if bias is not None and bias.shape != shape[-1:]:
            raise ArgumentError(f"bias has shape {bias.shape}, but c has {shape[-1]} columns")
        return [
            TensorSpec(shape, promote(a.dtype, b.dtype), "FRACTAL_NZ" if a.is_fractal else None)
        ]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        (a, b, *bias), (dy,), found = call.x, call.dy, list[Any]([None] * len(call.x))
        transpose_a, transpose_b = self.transpose_a, self.transpose_b
        product = partial(MatMul, cube_math_type=self.cube_math_type)
        if call.needed[0]:
            found[0] = (
                product(transpose_b, True)(b, dy)
                if transpose_a
                else product(False, not transpose_b)(dy, b)
            )
        if call.needed[1]:
            found[1] = (
                product(True, transpose_a)(dy, a)
                if transpose_b
                else product(not transpose_a, False)(a, dy)
            )
        if bias and call.needed[2]:
            found[2] = dy
        pairs = zip(found, call.x, strict=True)
        return [dx and cast_like(summed_to(dx, x.shape), x) for dx, x in pairs]

    def _lower(
        self, lowering: Lowering, a: Tensor, b: Tensor, bias: Any = None
    ) -> Sequence[Tensor]:
        (model,) = self.infer(a.spec, b.spec, bias and bias.spec)
        types = precision(lowering.chip, [a.dtype, b.dtype], str(self.cube_math_type))
        if a.is_empty or b.is_empty:
            c = library.fill(lowering, model)
            return [
                library.converted_like(lowering, library.add_bias(lowering, c, bias, -1), model)
                if bias
                else c
            ]
        a, b = (library.cast(lowering, tensor, types.stored) for tensor in (a, b))
        transposed = self.transpose_a, self.transpose_b
        c = multiply(lowering, a, b, transposed, types.cube, types.stored, bias)
        return [library.result(lowering, c, model)]


@dataclass(frozen=True)
class IntMatMul(Op):
    """As torch._int_mm: the exact product of two int8 matrices, in int32."""

    inputs = ("a", "b")
    outputs = ("c",)
    _takes = "views"
    _types = ("int8",)

    @property
    def label(self) -> str:
        return "QuantBatchMatmul"

    def infer(self, a: TensorSpec, b: TensorSpec) -> Sequence[TensorSpec]:
        return QuantMatMul(dtype="int32").infer(a, b)

    def _lower(self, lowering: Lowering, a: Tensor, b: Tensor) -> Sequence[Tensor]:
        if a.is_empty or b.is_empty or not (lowering.has("nd2nz") and lowering.has("fixpipe")):
            return QuantMatMul(dtype="int32")._lower(lowering, a, b)
        self.infer(a.spec, b.spec)
        a, b = (library.plain(lowering, tensor) for tensor in (a, b))
        return [multiply(lowering, a, b, (False, False), "int8", "int32")]


def product_shape(a: TensorSpec, b: TensorSpec, transposed: tuple[bool, bool]) -> tuple[int, ...]:
    left, right = a.shape, b.shape
    if min(len(left), len(right)) < 2:
        raise ArgumentError(f"a has shape {left} and b {right}, but each needs at least 2 axes")
    (m, k), (other, n) = (
        left[-2:][:: -1 if transposed[0] else 1],
        right[-2:][:: -1 if transposed[1] else 1],
    )
    if k != other:
        raise ArgumentError(
            f"a {left} gives {k} columns and b {right} gives {other} rows, which must be equal; "
            "check the shapes, transpose_a and transpose_b"
        )
    try:
        return (*np.broadcast_shapes(left[:-2], right[:-2]), m, n)
    except ValueError:
        raise ArgumentError(
            f"the batch axes of a {left} and b {right} must be equal or 1"
        ) from None


def multiply(
    lowering: Lowering,
    a: Tensor,
    b: Tensor,
    transposed: tuple[bool, bool],
    cube: str,
    dtype: str,
    bias: Tensor | None = None,
) -> Tensor:
    """The product in `dtype`: FRACTAL_NZ if the kernel's `a` is, else plain."""
    keep = a.spec.is_fractal or lowering.fractal
    (a, transpose_a), (b, transpose_b) = map(partial(_operand, lowering), (a, b), transposed)
    shape = product_shape(a.spec, b.spec, (transpose_a, transpose_b))
    c = lowering.new(TensorSpec(shape, dtype, a.spec.format if a.spec.is_fractal else None))
    row = Bias(bias.dtype, shape[-1], shape[-1]) if bias else None
    row = row if row and row.fits(lowering.chip) else None
    operands = a._replace(name="a"), b._replace(name="b")
    request, count = lowering.request, lowering.candidates
    codes = matmul(
        lowering.chip, cube, *operands, c.spec, (transpose_a, transpose_b), request, count, row
    )
    extra = {"bias": library.dense(lowering, bias)} if bias and row else {}
    launch = partial(_launch, c=c, operands={"a": a, "b": b, **extra})
    launch(lowering, lowering.fastest(codes, launch))
    if bias and not row:
        return library.add_bias(lowering, c, bias, -1)
    return c if keep else library.plain(lowering, c)


def _launch(lowering: Lowering, code: Code, c: Tensor, operands: Mapping[str, Tensor]) -> None:
    """Cores that share a sum add to the bias in float32, which is then rounded, in one launch."""
    if code.tiling["split_k"] == 1:
        lowering.launch(code, **operands, c=c)
        return
    first, flat = len(lowering.kernels), (prod(c.spec.storage_shape),)
    sums = c if c.dtype == "float32" else lowering.new(sums_spec(c.spec))
    if bias := operands.get("bias"):
        write(lowering, "MemSet", read(bias).to("float32").expand(c.shape), Target(sums))
    else:
        library.write_constant(lowering, "MemSet", sums)
    lowering.launch(code, a=operands["a"], b=operands["b"], c=sums)
    if sums is not c:
        write(lowering, "Cast", read(sums.view(flat)).to(c.dtype), Target(c.view(flat)))
    join_in_sequence(lowering, first, 1)


def _operand(lowering: Lowering, tensor: Tensor, transposed: bool) -> tuple[Tensor, bool]:
    """As the kernel can load it. A view whose columns are dense is the transpose of one."""
    if tensor.spec.format == "FRACTAL_NZ" and tensor.spec.itemsize > 1:
        return library.to_format(lowering, tensor, "FRACTAL_NZ"), transposed
    tensor, rank = library.plain(lowering, tensor), len(tensor.shape)
    if tensor.strides is None:
        tensor = tensor.view(tensor.spec.shape)
    is_column = tensor.shape[-1] == 1 < tensor.shape[-2]  # which loads in one burst as a row
    if tensor.steps[-2] == 1 and (tensor.steps[-1] != 1 or is_column):
        tensor, transposed = tensor.permuted((*range(rank - 2), rank - 1, rank - 2)), not transposed
    if not (lowering.has("nd2nz") and lowering.has("fixpipe")):
        return library.to_format(lowering, tensor, "FRACTAL_NZ"), transposed
    return (tensor if tensor.steps[-1] == 1 else library.dense(lowering, tensor)), transposed
