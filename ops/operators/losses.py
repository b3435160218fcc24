"""Softmax and the losses. `reduction` is "mean", "sum" or "none"."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from npusim.base.errors import ArgumentError, whole
from npusim.isa.spec import TensorSpec, logical_shape

from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr, broadcast, constant, where
from ..kernels.strides import Sizes
from .arguments import axes_of, choice, flag, number
from .checks import CheckIndex
from .norms import require_shape
from .op import Call, Check, Op, Value
from .vector_op import VectorOp, result_type

_REDUCTIONS = ("mean", "sum", "none")


@dataclass(frozen=True)
class _AlongAxis(VectorOp):
    inputs = ("x",)
    outputs = ("y",)
    axis: int = -1

    def __post_init__(self) -> None:
        self._set(axis=whole("axis", self.axis, None))

    def _along(self, x: Expr) -> Sizes:
        return axes_of("axis", self.axis, x.shape or (1,))


@dataclass(frozen=True)
class Softmax(_AlongAxis):
    """If `safe`, a row of nothing but -inf gives zeros, as in masked attention."""

    safe: bool = False

    def compute(self, x: Expr) -> Expr:
        axis = self._along(x)
        largest = x.max(axis)
        masked = largest.eq(float("-inf"))
        powers = maths.exp(x - (where(masked, 0.0, largest) if self.safe else largest))
        scale = 1.0 / powers.sum(axis)
        y = powers * (where(masked, 0.0, scale) if self.safe else scale)
        return y.to(x.dtype if x.is_float else "float32")

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return (dy - (dy * y).sum(self._along(y))) * y


@dataclass(frozen=True)
class LogSoftmax(_AlongAxis):
    def compute(self, x: Expr) -> Expr:
        axis = self._along(x)
        shifted = x - x.max(axis)
        y = shifted - maths.log(maths.exp(shifted).sum(axis))
        return y.to(x.dtype if x.is_float else "float32")

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy - maths.exp(y) * dy.sum(self._along(y))


@dataclass(frozen=True)
class _Classes(Op):
    """The classes are on axis 1 of x, or on its only one. `weight` has one for each class."""

    inputs: ClassVar[tuple[str, ...]] = ("x", "target")
    optional = ("weight",)
    outputs: ClassVar[tuple[str, ...]] = ("loss", "total_weight")
    reduction: str = "mean"
    ignore_index: int = -100
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        self._set(
            reduction=choice("reduction", self.reduction, _REDUCTIONS),
            ignore_index=whole("ignore_index", self.ignore_index, None),
            label_smoothing=float(number("label_smoothing", self.label_smoothing, 0, 1)),
        )

    def _labels(self, shape: Sizes, target: Expr, weight: Any) -> tuple[int, Expr, Expr, Any]:
        """The classes' axis; and ready to broadcast: the labels, which count, and the weights."""
        axis = int(len(shape) > 1)
        if target.is_float or not shape:
            raise ArgumentError(f"target is {target.dtype}, but must hold the classes of x {shape}")
        require_shape((*shape[:axis], *shape[axis + 1 :]), f"x {shape}", target=target)
        require_shape(shape[axis : axis + 1], f"x {shape}", weight=weight)
        labels = target.reshape((*shape[:axis], 1, *shape[axis + 1 :]))
        by_class = [n if a == axis else 1 for a, n in enumerate(shape)]
        weight = None if weight is None else weight.reshape(by_class)
        return axis, labels, labels.ne(self.ignore_index), weight


@dataclass(frozen=True)
class NllLoss(_Classes, VectorOp):
    def compute(self, x: Expr, target: Expr, weight: Expr | None = None) -> Any:
        axis, labels, counts, weight = self._labels(x.shape, target, weight)
        classes, smoothing = x.shape[axis], self.label_smoothing
        index = where(counts, labels, 0)
        shares = 1.0 if weight is None else weight.take(axis, index, from_end=False, checked=True)
        weights = where(counts, shares, 0.0)
        losses = -x.take(axis, index, from_end=False, checked=True) * weights
        if smoothing:
            spread = (x if weight is None else x * weight).sum(axis)
            losses = losses * (1 - smoothing) - spread * (smoothing / classes)
        losses, total = where(counts, losses, 0.0), weights.sum().reshape(())
        if self.reduction == "none":
            return losses.to(x.dtype).reshape(target.shape), total.to(x.dtype)
        loss = losses.sum().reshape(())
        return (loss / total if self.reduction == "mean" else loss).to(x.dtype), total.to(x.dtype)

    def requires(self, x: TensorSpec, *_: Any) -> Mapping[int, Check]:
        shape = logical_shape(x)
        return {1: CheckIndex(shape[len(shape) > 1], ignored=self.ignore_index)} if shape else {}

    def gradient(self, call: Call) -> Sequence[Value | None]:
        grad = NllLossGrad(self.reduction, self.ignore_index, self.label_smoothing, call.x[0].shape)
        return [grad(call.dy[0], call.y[1], *call.x[1:]), None, None][: len(call.x)]


@dataclass(frozen=True)
class NllLossGrad(_Classes, VectorOp):
    inputs = ("dy", "total_weight", "target")
    outputs = ("dx",)
    shape: Sizes = ()

    def compute(self, dy: Expr, total: Expr, target: Expr, weight: Expr | None = None) -> Expr:
        axis, labels, counts, weight = self._labels(self.shape, target, weight)
        scale = dy.reshape(labels.shape) if self.reduction == "none" else dy
        scale = where(counts, -(scale / total if self.reduction == "mean" else scale), 0.0)
        smoothing, classes = self.label_smoothing, max(self.shape[axis], 1)
        rest = scale * (smoothing / classes) if smoothing else constant(0.0)
        chosen = scale * (1 - smoothing + smoothing / classes)
        dx = where(maths.positions(self.shape, axis).eq(labels.to("int32")), chosen, rest)
        return (dx if weight is None else dx * weight).to(dy.dtype)


@dataclass(frozen=True)
class CrossEntropy(_Classes):
    outputs = ("loss",)

    def expand(self, x: Value, *labels: Any) -> Any:
        nll = NllLoss(self.reduction, self.ignore_index, self.label_smoothing)
        return nll(LogSoftmax(int(len(x.shape) > 1))(x), *labels)[0]


@dataclass(frozen=True)
class _Pointwise(VectorOp):
    inputs = ("x", "target")
    optional = ("weight",)
    outputs = ("loss",)
    reduction: str = "mean"

    def __post_init__(self) -> None:
        self._set(reduction=choice("reduction", self.reduction, _REDUCTIONS))

    def losses(self, x: Expr, target: Expr) -> Expr:
        raise NotImplementedError

    def slopes(self, x: Expr, target: Expr) -> tuple[Expr, Expr]:
        raise NotImplementedError

    def compute(self, x: Expr, target: Expr, weight: Expr | None = None) -> Expr:
        losses = self.losses(x, target) if weight is None else self.losses(x, target) * weight
        if self.reduction != "none":
            losses = (losses.mean() if self.reduction == "mean" else losses.sum()).reshape(())
        return losses.to(result_type(x, target))

    def derivative(self, dy: Expr, y: Expr, x: Expr, target: Expr, weight: Any = None) -> Any:
        count = x.expand(broadcast(x.shape, target.shape)).size
        dy = dy / count if self.reduction == "mean" else dy
        scale = dy if weight is None else dy * weight
        return *(scale * slope for slope in self.slopes(x, target)), dy * self.losses(x, target)


@dataclass(frozen=True)
class MseLoss(_Pointwise):
    def losses(self, x: Expr, target: Expr) -> Expr:
        return (x - target) * (x - target)

    def slopes(self, x: Expr, target: Expr) -> tuple[Expr, Expr]:
        return (x - target) * 2.0, (x - target) * -2.0


@dataclass(frozen=True)
class BinaryCrossEntropy(_Pointwise):
    """x holds probabilities, whose logarithms stop at -100 as PyTorch's do, or `logits`."""

    logits: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(logits=flag("logits", self.logits))

    def losses(self, x: Expr, target: Expr) -> Expr:
        if self.logits:
            return (1.0 - target) * x + maths.softplus(-x)
        yes, no = (maths.maximum(v, -100.0) for v in (maths.log(x), maths.log1p(-x)))
        return (target - 1.0) * no - target * yes

    def slopes(self, x: Expr, target: Expr) -> tuple[Expr, Expr]:
        if self.logits:
            return maths.sigmoid(x) - target, -x
        by_x = (x - target) / maths.maximum((1.0 - x) * x, 1e-12)
        return by_x, maths.log1p(-x) - maths.log(x)
