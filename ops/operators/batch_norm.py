"""Batch norm, as the vendor's four kernels: a reduction and an update, each way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from npusim.base.errors import ArgumentError

from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr, where
from ..kernels.strides import Sizes
from .arguments import flag, number
from .arithmetic import Add, Rsqrt
from .basic import cast_like, cast_to
from .norms import affine, require_shape
from .op import Call, Op, Value
from .vector_op import VectorOp


def _others(x: Any, **parameters: Any) -> Sizes:
    """Every axis but the channels'."""
    if len(x.shape) < 2:
        raise ArgumentError(f"x has shape {x.shape}, but must have a batch and channels")
    require_shape(x.shape[1:2], f"x {x.shape}", **parameters)
    return (0, *range(2, len(x.shape)))


def _beside(x: Expr, *by_channel: Expr | None) -> list[Any]:
    shape = (1, x.shape[1], *[1] * (x.rank - 2))
    return [None if value is None else value.reshape(shape) for value in by_channel]


@dataclass(frozen=True)
class BatchNorm(Op):
    """In training it also gives the batch's statistics, and the new running ones."""

    inputs = ("x",)
    optional = ("weight", "bias", "running_mean", "running_var")
    outputs = ("y", "mean", "rstd", "new_mean", "new_var")
    training: bool = True
    momentum: float = 0.1
    eps: float = 1e-5

    def __post_init__(self) -> None:
        self._set(
            training=flag("training", self.training),
            momentum=float(number("momentum", self.momentum)),
            eps=float(number("eps", self.eps)),
        )

    def expand(self, x: Value, *parameters: Any) -> Any:
        weight, bias, old_mean, old_var = (*parameters, None, None, None, None)[:4]
        if self.training:
            found = BNTrainingReduce(self.momentum, self.eps)(x, old_mean, old_var)
            return BNTrainingUpdate()(x, *found[:2], weight, bias), *found
        if old_mean is None or old_var is None:
            raise ArgumentError("without training, BatchNorm needs running_mean and running_var")
        return BNInfer(self.eps)(x, old_mean, old_var, weight, bias), None, None, None, None

    def gradient(self, call: Call) -> Sequence[Value | None]:
        x, weight, bias, *running = list[Any]([*call.x, None, None])
        mean, rstd = (
            call.y[1:3]
            if self.training
            else evaluation_statistics(running[0], running[1], self.eps)
        )
        dx, dw, db = BatchNormGrad(self.training)(call.dy[0], x, mean, rstd, weight)
        return [dx, cast_like(dw, weight), cast_like(db, bias), None, None][: len(call.x)]


def evaluation_statistics(mean: Value, variance: Value, eps: float) -> tuple[Value, Value]:
    return mean, Rsqrt()(Add()(cast_to(variance, "float32"), eps))


def _pivot(x: Expr, axes: Sizes) -> Expr | None:
    """A sample of each channel to sum squares about, as about 0 a large mean would cancel them.

    A 16-bit type needs none: it runs out of digits before the float32 sums do.
    """
    if x.dtype != "float32" or not x.size:
        return None
    for axis in axes:
        x = x.slice(axis, 0, 1)
    return where(abs(x) < float("inf"), x, 0.0)


@dataclass(frozen=True)
class BNTrainingReduce(VectorOp):
    inputs = ("x",)
    optional = ("running_mean", "running_var")
    outputs = ("mean", "rstd", "new_mean", "new_var")
    momentum: float
    eps: float

    def compute(self, x: Expr, old_mean: Any = None, old_var: Any = None) -> Any:
        axes, channels = _others(x, running_mean=old_mean, running_var=old_var), x.shape[1:2]
        count, pivot = x.count(axes), _pivot(x, axes)
        offset = x if pivot is None else x - pivot
        shift = offset.mean(axes)
        variance = maths.maximum((offset * offset).mean(axes) - shift * shift, 0.0)
        mean = (shift if pivot is None else pivot + shift).reshape(channels)
        variance = variance.reshape(channels)
        unbiased = variance * (count / max(count - 1, 1))
        blend = self.momentum if x.size else 0.0
        running = [
            None
            if old is None
            else (old * (1 - blend) + new * blend if blend else old * 1.0).to(old.dtype)
            for old, new in ((old_mean, mean), (old_var, unbiased))
        ]
        return mean, maths.rsqrt(variance + self.eps), *running


@dataclass(frozen=True)
class BNTrainingUpdate(VectorOp):
    inputs = ("x", "mean", "rstd")
    optional = ("weight", "bias")
    outputs = ("y",)

    def compute(
        self, x: Expr, mean: Expr, rstd: Expr, weight: Any = None, bias: Any = None
    ) -> Expr:
        _others(x, mean=mean, rstd=rstd, weight=weight, bias=bias)
        mean, rstd, weight, bias = _beside(x, mean, rstd, weight, bias)
        return affine(x - mean, affine(rstd, weight, None), bias).to(x.dtype)


@dataclass(frozen=True)
class BNInfer(BNTrainingUpdate):
    inputs = ("x", "mean", "variance")
    eps: float

    def compute(self, x: Expr, mean: Expr, variance: Expr, *parameters: Any) -> Expr:
        return super().compute(x, mean, maths.rsqrt(variance + self.eps), *parameters)


@dataclass(frozen=True)
class BatchNormGrad(Op):
    """dw and db are float32."""

    inputs = ("dy", "x", "mean", "rstd")
    optional = ("weight",)
    outputs = ("dx", "dw", "db")
    training: bool = True

    def expand(self, dy: Value, x: Value, mean: Value, rstd: Value, weight: Any = None) -> Any:
        sums = BNTrainingUpdateGrad()(dy, x, mean, rstd)
        through = (x, mean, *sums) if self.training else ()
        return cast_like(BNTrainingReduceGrad()(dy, rstd, weight, *through), x), *sums


@dataclass(frozen=True)
class BNTrainingUpdateGrad(VectorOp):
    inputs = ("dy", "x", "mean", "rstd")
    outputs = ("dw", "db")

    def compute(self, dy: Expr, x: Expr, mean: Expr, rstd: Expr) -> Any:
        axes, (mean,) = _others(x, mean=mean, rstd=rstd), _beside(x, mean)
        dw = (dy * (x - mean)).sum(axes).reshape(rstd.shape)
        return dw * rstd if x.size else dw, dy.sum(axes).reshape(rstd.shape)


@dataclass(frozen=True)
class BNTrainingReduceGrad(VectorOp):
    """Without x, the statistics are taken as fixed."""

    inputs = ("dy", "rstd")
    optional = ("weight", "x", "mean", "dw", "db")
    outputs = ("dx",)

    def compute(self, dy: Expr, rstd: Expr, weight: Any = None, x: Any = None, *rest: Expr) -> Expr:
        rstd, weight = _beside(dy, rstd, weight)
        dx = dy.wide()
        if x is not None:
            share, (mean, dw, db) = 1 / max(dy.count(_others(dy)), 1), _beside(dy, *rest)
            dx = dx - db * share - (x - mean) * (rstd * dw * share)
        return (dx * affine(rstd, weight, None)).to(dy.dtype)
