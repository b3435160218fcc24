"""Layer, RMS and group norms. The statistics are float32, and kept for the gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from npusim.base.errors import ArgumentError, whole

from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr
from ..kernels.strides import Sizes
from .arguments import number
from .basic import cast_like
from .op import Call, Value
from .reductions import moments
from .vector_op import VectorOp


def affine(x: Expr, weight: Expr | None, bias: Expr | None) -> Expr:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def require_shape(shape: Sizes, because: str, **given: Any) -> None:
    for name, value in given.items():
        if value is not None and value.shape != shape:
            raise ArgumentError(f"{name} has shape {value.shape}, but {because} takes {shape}")


def _standardised(x: Expr, axes: Sizes, eps: float) -> tuple[Expr, Expr, Expr]:
    mean, centred, squares = moments(x, axes)
    rstd = maths.rsqrt(squares / x.count(axes) + eps)
    return centred * rstd, mean, rstd


def _through_statistics(scaled: Expr, normal: Expr, rstd: Expr, axes: Sizes, centre: bool) -> Expr:
    """dx, from the gradient of the normalised values."""
    dx = scaled - normal * (scaled * normal).mean(axes)
    return (dx - scaled.mean(axes) if centre else dx) * rstd


@dataclass(frozen=True)
class _Trailing(VectorOp):
    """Works on the last `rank` axes."""

    rank: int = 1

    def __post_init__(self) -> None:
        self._set(rank=whole("rank", self.rank, 1))

    def _axes(self, x: Expr, **parameters: Expr | None) -> Sizes:
        if self.rank > x.rank:
            raise ArgumentError(f"rank is {self.rank}, but x {x.shape} has {x.rank} axes")
        require_shape(x.shape[-self.rank :], f"x {x.shape} with rank {self.rank}", **parameters)
        return tuple(range(x.rank - self.rank, x.rank))


@dataclass(frozen=True)
class LayerNorm(_Trailing):
    inputs = ("x",)
    optional = ("weight", "bias")
    outputs = ("y", "mean", "rstd")
    eps: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(eps=float(number("eps", self.eps)))

    def compute(self, x: Expr, weight: Expr | None = None, bias: Expr | None = None) -> Any:
        normal, mean, rstd = _standardised(x, self._axes(x, weight=weight, bias=bias), self.eps)
        return affine(normal, weight, bias).to(x.dtype), mean, rstd

    def gradient(self, call: Call) -> Sequence[Value | None]:
        (x, weight, bias), (_, mean, rstd), dy = (*call.x, None, None)[:3], call.y, call.dy[0]
        dx = LayerNormXBackprop(self.rank)(dy, x, rstd, mean, weight)
        dw, db = LayerNormBetaGammaBackprop(self.rank)(dy, x, rstd, mean)
        return [dx, cast_like(dw, weight), cast_like(db, bias)][: len(call.x)]


@dataclass(frozen=True)
class LayerNormXBackprop(_Trailing):
    """Without a mean, this is the RMS norm's."""

    inputs = ("dy", "x", "rstd")
    optional = ("mean", "weight")
    outputs = ("dx",)

    def compute(self, dy: Expr, x: Expr, rstd: Expr, mean: Any = None, weight: Any = None) -> Expr:
        normal = (x if mean is None else x - mean) * rstd
        scaled = affine(dy.wide(), weight, None)
        return _through_statistics(scaled, normal, rstd, self._axes(x), mean is not None).to(
            x.dtype
        )


@dataclass(frozen=True)
class LayerNormBetaGammaBackprop(_Trailing):
    inputs = ("dy", "x", "rstd")
    optional = ("mean",)
    outputs = ("dw", "db")

    def compute(self, dy: Expr, x: Expr, rstd: Expr, mean: Expr | None = None) -> Any:
        rows, shape = range(x.rank - self.rank), x.shape[-self.rank :]
        normal = (x if mean is None else x - mean) * rstd
        return (dy * normal).sum(rows).reshape(shape), dy.sum(rows).reshape(shape)


@dataclass(frozen=True)
class RmsNormGrad(LayerNormXBackprop):
    pass


@dataclass(frozen=True)
class RmsNormGammaGrad(LayerNormBetaGammaBackprop):
    pass


@dataclass(frozen=True)
class RmsNorm(_Trailing):
    inputs = ("x",)
    optional = ("weight",)
    outputs = ("y", "rstd")
    eps: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(eps=float(number("eps", self.eps)))

    def compute(self, x: Expr, weight: Expr | None = None) -> Any:
        rstd = maths.rsqrt((x * x).mean(self._axes(x, weight=weight)) + self.eps)
        return affine(x * rstd, weight, None).to(x.dtype), rstd

    def gradient(self, call: Call) -> Sequence[Value | None]:
        (x, weight), rstd, dy = (*call.x, None)[:2], call.y[1], call.dy[0]
        dw, _ = RmsNormGammaGrad(self.rank)(dy, x, rstd)
        dx = RmsNormGrad(self.rank)(dy, x, rstd, None, weight)
        return [dx, cast_like(dw, weight)][: len(call.x)]


@dataclass(frozen=True)
class _Grouped(VectorOp):
    """Sees x as [batch][group][channel][spatial axes]."""

    groups: int

    def __post_init__(self) -> None:
        self._set(groups=whole("groups", self.groups, 1))

    def _split(self, x: Expr) -> Expr:
        if x.rank < 2 or x.shape[1] % self.groups:
            raise ArgumentError(
                f"groups is {self.groups}, but must divide the channels of {x.shape}"
            )
        return x.reshape((x.shape[0], self.groups, x.shape[1] // self.groups, *x.shape[2:]))

    def _by_channel(self, parameter: Expr | None, split: Expr) -> Expr | None:
        shape = (*split.shape[1:3], *[1] * (split.rank - 3))
        return None if parameter is None else parameter.reshape(shape)


@dataclass(frozen=True)
class GroupNorm(_Grouped):
    inputs = ("x",)
    optional = ("weight", "bias")
    outputs = ("y", "mean", "rstd")
    eps: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(eps=float(number("eps", self.eps)))

    def compute(self, x: Expr, weight: Expr | None = None, bias: Expr | None = None) -> Any:
        split = self._split(x)
        require_shape(x.shape[1:2], f"x {x.shape}", weight=weight, bias=bias)
        normal, mean, rstd = _standardised(split, tuple(range(2, split.rank)), self.eps)
        y = affine(normal, self._by_channel(weight, split), self._by_channel(bias, split))
        return y.to(x.dtype).reshape(x.shape), *(v.reshape(split.shape[:2]) for v in (mean, rstd))

    def gradient(self, call: Call) -> Sequence[Value | None]:
        (x, weight, bias), (_, mean, rstd) = (*call.x, None, None)[:3], call.y
        dx, dw, db = GroupNormGrad(self.groups)(call.dy[0], x, mean, rstd, weight)
        return [dx, cast_like(dw, weight), cast_like(db, bias)][: len(call.x)]


@dataclass(frozen=True)
class GroupNormGrad(_Grouped):
    inputs = ("dy", "x", "mean", "rstd")
    optional = ("weight",)
    outputs = ("dx", "dw", "db")

    def compute(self, dy: Expr, x: Expr, mean: Expr, rstd: Expr, weight: Any = None) -> Any:
        split, dy = self._split(x), self._split(dy)
        mean, rstd = (v.reshape((*v.shape, *[1] * (split.rank - 2))) for v in (mean, rstd))
        normal, within = (split - mean) * rstd, tuple(range(2, split.rank))
        scaled = affine(dy.wide(), self._by_channel(weight, split), None)
        dx = _through_statistics(scaled, normal, rstd, within, True).to(x.dtype)
        sums = (v.sum((0, *within[1:])).reshape(x.shape[1:2]) for v in (dy * normal, dy))
        return dx.reshape(x.shape), *sums
