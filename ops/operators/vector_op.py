"""Ops that are expressions for the vector compiler, and their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import FLOATS, SIZES, promote
from npusim.isa.spec import TensorSpec, logical_shape

from ..kernels.compiler.expr import Expr, constant, nodes_of
from ..kernels.compiler.partition import evaluate, read
from ..kernels.lowering import Lowering
from ..kernels.strides import Sizes
from ..kernels.tensor import Tensor
from .op import Call, Input, Op, Value


class VectorOp(Op):
    """`compute` gives the outputs from the inputs, all as expressions.

    With one output, `derivative(dy, y, *inputs)` gives the gradient of each input from that of the
    output. What it broadcasts is summed back, and the result takes the input's type.
    """

    _takes = "views"

    def compute(self, *inputs: Any) -> Any:
        raise ArgumentError(f"{type(self).__name__} has no `compute`; give it one")

    def derivative(self, dy: Expr, y: Expr, *inputs: Any) -> Any:
        raise ArgumentError(f"{type(self).__name__} has no gradient; give it a `derivative`")

    def infer(self, *specs: Any) -> Sequence[TensorSpec | None]:
        return [None if e is None else TensorSpec(e.shape, e.dtype) for e in self.trace(specs)]

    def trace(self, specs: Sequence[Any]) -> list[Expr | None]:
        """The outputs as expressions of inputs that stand nowhere."""
        return self.results(*map(self._stand_in, specs))

    def _stand_in(self, spec: Any) -> Any:
        if not isinstance(spec, TensorSpec):
            return spec
        shape = logical_shape(spec) if self._takes == "views" else spec.shape
        return read(Tensor("", TensorSpec(shape, spec.dtype)))

    def results(self, *inputs: Any) -> list[Expr | None]:
        found = self.compute(*inputs)
        several = found if isinstance(found, list | tuple) else [self._expression(found)]
        return [None if result is None else self._expression(result) for result in several]

    def _expression(self, result: object) -> Expr:
        if not isinstance(result, Expr):
            raise ArgumentError(
                f"{type(self).__name__} gives {shown(result)}, but must give an expression"
            )
        return result

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [
            gradient_of(self, which, call.dy[0], call.y[0], call.x) if needed else None
            for which, needed in enumerate(call.needed)
        ]

    def _lower(self, lowering: Lowering, *tensors: Any) -> Sequence[Tensor | None]:
        return self.launch(lowering, [read(t) if isinstance(t, Tensor) else t for t in tensors])

    def launch(
        self, lowering: Lowering, inputs: Sequence[Any], wanted: Sequence[object] = ()
    ) -> list[Tensor | None]:
        """The outputs, but for those that `wanted` has as None."""
        results = self.results(*inputs)
        for place, name in enumerate(wanted):
            results[place] = None if name is None else results[place]
        tensors = iter(evaluate(lowering, self.label, [e for e in results if e is not None]))
        return [None if expr is None else next(tensors) for expr in results]


class Elementwise(VectorOp):
    """`formula` sees inputs that broadcast. Its result takes their promoted type, as in PyTorch."""

    inputs: ClassVar[tuple[str, ...]] = ("x",)
    outputs = ("y",)
    floats: ClassVar[bool] = False  # whether integers give float32

    def formula(self, *inputs: Any) -> Expr:
        raise ArgumentError(f"{type(self).__name__} has no `formula`; give it one")

    def compute(self, *inputs: Any) -> Expr:
        dtype = result_type(*inputs)
        dtype = "float32" if self.floats and dtype not in FLOATS else dtype
        return self._expression(self.formula(*(as_expr(v, dtype) for v in inputs))).to(dtype)


def as_expr(value: Any, dtype: str) -> Any:
    """An input for arithmetic whose result is `dtype`. A 16-bit float keeps its type."""
    if value is None:
        return None
    if not isinstance(value, Expr):
        whole = "int64" if dtype == "int64" or abs(value) >= 2**31 else "int32"
        return constant(value, "float32" if dtype in FLOATS else whole)
    if value.is_float or dtype not in (*FLOATS, "int64"):
        return value
    return value.to("int64" if dtype == "int64" else "float32")


def result_type(*values: Any) -> str:
    """PyTorch's rule: a number or a 0-d tensor counts only if it is of a higher kind."""
    numbers = {bool: "bool", int: "int64", float: "float32"}
    tiers: list[list[str]] = [[], [], []]
    for value in (value for value in values if value is not None):
        if type(value) in numbers:
            tiers[2].append(numbers[type(value)])
        else:
            tiers[not value.shape].append(value.dtype)
    return max((_promoted(tier) for tier in tiers if tier), key=_kind)


def _kind(dtype: str) -> int:
    return 2 if dtype in FLOATS else int(dtype != "bool")


def _promoted(dtypes: list[str]) -> str:
    kind = max(map(_kind, dtypes))
    highest = {dtype for dtype in dtypes if _kind(dtype) == kind}
    if kind == 2:
        return promote(*highest)
    return "int16" if highest == {"int8", "uint8"} else max(highest, key=SIZES.__getitem__)


def sum_to(gradient: Expr, shape: Sizes) -> Expr:
    """Undo a broadcast from `shape`."""
    extra = gradient.rank - len(shape)
    if extra < 0:
        return gradient.expand(shape)
    sizes = (1,) * extra + shape
    axes = [axis for axis, size in enumerate(sizes) if size == 1 != gradient.shape[axis]]
    return (gradient.sum(axes) if axes else gradient).expand(sizes).reshape(shape)


@dataclass(frozen=True)
class Grad(VectorOp):
    """The gradient of input `which` of an op, from its `derivative`.

    Of y and the inputs, those that it does not read are left out, and known by `specs` alone.
    """

    inputs = ("dy", "x")
    outputs = ("dx",)
    variadic = True
    op: VectorOp
    which: int
    specs: Sequence[TensorSpec | None]

    @property
    def label(self) -> str:
        return f"{self.op.label}Grad"

    def may_omit(self, name: str) -> bool:
        return name != "dy"

    def compute(self, dy: Expr, *given: Any) -> Expr:
        y, *inputs = (
            self._stand_in(spec) if value is None else value
            for value, spec in zip(given, self.specs, strict=True)
        )
        found = self.op.derivative(dy, y, *(as_expr(value, dy.dtype) for value in inputs))
        x = inputs[self.which]
        return sum_to(found if isinstance(found, Expr) else found[self.which], x.shape).to(x.dtype)


def gradient_of(op: VectorOp, which: int, dy: Value, y: Any, inputs: Sequence[Any]) -> Value:
    """y and the inputs are values, numbers, or just specs if the derivative does not read them."""
    given = [value.spec if isinstance(value, Value) else value for value in (y, *inputs)]
    grad = Grad(op, which, tuple(s if isinstance(s, TensorSpec) else None for s in given))
    seed, *stand_ins = map(grad._stand_in, (dy.spec, *given))
    result = grad.compute(seed, *stand_ins)
    if result is seed:
        return dy
    read_by = leaves(result)
    kept: list[Input] = [
        None if isinstance(stand_in, Expr) and stand_in not in read_by else value
        for value, stand_in in zip((y, *inputs), stand_ins, strict=True)
    ]
    dx: Value = grad(dy, *kept)
    return dx


def leaves(*exprs: Expr) -> set[Expr]:
    return {node for node in nodes_of(*exprs) if node.op == "load"}
