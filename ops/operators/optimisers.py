"""Optimiser updates, with the arguments and defaults of torch.optim; accumulation; clipping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from npusim.base.errors import ArgumentError
from npusim.isa.spec import TensorSpec

from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr, where
from ..kernels.compiler.partition import Target, read, write
from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from .arguments import flag, number
from .arithmetic import Mul
from .op import Op, Value
from .vector_op import VectorOp


@dataclass(frozen=True)
class CountStep(VectorOp):
    """The number of this step, and 1 - beta ** step for each of Adam's betas."""

    inputs = ("step",)
    outputs = ("new_step", "first_bias", "second_bias")
    betas: tuple[float, ...] = ()

    def compute(self, step: Expr) -> Any:
        step = step + 1.0
        biases = [-maths.expm1(step * math.log(max(beta, 1e-38))) for beta in self.betas]
        return (step, *biases, None, None)[:3]


class Optimiser(VectorOp):
    """From a weight, its gradient, its `state` and what `clock` gives: the new weight and state."""

    inputs = ("w", "grad")
    outputs = ("new_w", "new_state0", "new_state1", "new_state2")
    lr: float
    weight_decay: float
    maximize: bool

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            value, name = getattr(self, field.name), field.name
            self._set(
                **{name: flag(name, value) if field.type is bool else float(number(name, value, 0))}
            )

    @property
    def state(self) -> tuple[str, ...]:
        """torch.optim's names for what it keeps for each weight. They start as zeros."""
        raise NotImplementedError

    @property
    def clock(self) -> CountStep | None:
        return None

    def update(self, w: Expr, grad: Expr, *rest: Expr) -> list[Expr]:
        raise NotImplementedError

    def compute(self, w: Expr, grad: Expr, *rest: Expr) -> Any:
        names = (
            *self.state,
            *(CountStep.outputs[: 1 + len(self.clock.betas)] if self.clock else ()),
        )
        if len(rest) != len(names):
            raise ArgumentError(
                f"this {self.label} takes {2 + len(names)} inputs "
                f"({', '.join(('w', 'grad', *names))}), not {2 + len(rest)}"
            )
        found = self.update(w.wide(), -grad if self.maximize else grad.wide(), *rest)
        return [*(value.to(w.dtype) for value in found), None, None, None][:4]

    def _decayed(self, w: Expr, grad: Expr) -> Expr:
        return grad + w * self.weight_decay if self.weight_decay else grad


@dataclass(frozen=True)
class ApplyMomentum(Optimiser):
    """SGD."""

    optional = ("momentum_buffer", "step")
    lr: float = 1e-3
    momentum: float = 0.9
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    maximize: bool = False

    @property
    def state(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    @property
    def clock(self) -> CountStep | None:
        return CountStep() if self.momentum and self.dampening else None

    def update(self, w: Expr, grad: Expr, *rest: Expr) -> list[Expr]:
        grad = self._decayed(w, grad)
        if not self.momentum:
            return [w + grad * -self.lr]
        share = where(rest[1].eq(1), 1.0, 1 - self.dampening) if self.dampening else 1.0
        velocity = rest[0] * self.momentum + grad * share
        direction = grad + velocity * self.momentum if self.nesterov else velocity
        return [w + direction * -self.lr, velocity]


@dataclass(frozen=True)
class ApplyAdam(Optimiser):
    optional = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step", "first_bias", "second_bias")
    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    maximize: bool = False

    @property
    def state(self) -> tuple[str, ...]:
        return self.optional[: 2 + self.amsgrad]

    @property
    def clock(self) -> CountStep:
        return CountStep((self.beta1, self.beta2))

    def update(self, w: Expr, grad: Expr, *rest: Expr) -> list[Expr]:
        return self._adapted(w, self._decayed(w, grad), *rest)

    def _adapted(self, w: Expr, grad: Expr, *rest: Expr) -> list[Expr]:
        first = rest[0] + (grad - rest[0]) * (1 - self.beta1)
        second = rest[1] * self.beta2 + grad * grad * (1 - self.beta2)
        largest = maths.maximum(rest[2], second) if self.amsgrad else second
        spread = maths.sqrt(largest) * maths.rsqrt(rest[-1]) + self.eps
        w = w + first / spread * (-self.lr / rest[-2])
        return [w, first, second, largest][: 3 + self.amsgrad]


@dataclass(frozen=True)
class ApplyAdamW(ApplyAdam):
    weight_decay: float = 1e-2

    def update(self, w: Expr, grad: Expr, *rest: Expr) -> list[Expr]:
        return self._adapted(w * (1 - self.lr * self.weight_decay), grad, *rest)


@dataclass(frozen=True)
class ApplyRMSProp(Optimiser):
    optional = ("square_avg", "grad_avg", "momentum_buffer")
    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    maximize: bool = False

    @property
    def state(self) -> tuple[str, ...]:
        kept = (True, self.centered, self.momentum > 0)
        return tuple(name for name, on in zip(self.optional, kept, strict=True) if on)

    def update(self, w: Expr, grad: Expr, *rest: Expr) -> list[Expr]:
        grad = self._decayed(w, grad)
        state = [rest[0] * self.alpha + grad * grad * (1 - self.alpha)]
        variance = state[0]
        if self.centered:
            state.append(rest[1] + (grad - rest[1]) * (1 - self.alpha))
            variance = variance - state[1] * state[1]
        direction = grad / (maths.sqrt(variance) + self.eps)
        if self.momentum:
            direction = rest[-1] * self.momentum + direction
            state.append(direction)
        return [w + direction * -self.lr, *state]


@dataclass(frozen=True)
class Accumulate(Op):
    """total + x scale, in the total's place."""

    inputs = ("total", "x")
    _takes = "views"
    _updates = True
    scale: float = 1.0

    def infer(self, total: TensorSpec, x: TensorSpec) -> Sequence[TensorSpec]:
        return [total]

    def _lower(self, lowering: Lowering, total: Tensor, x: Tensor) -> Sequence[Tensor]:
        term = read(x).wide() if self.scale == 1 else read(x) * self.scale
        result = lowering.overwritten(total) or lowering.new(total.spec)
        write(lowering, self.label, read(total) + term, Target(result))
        return [result]


@dataclass(frozen=True)
class SquareSum(VectorOp):
    """The sum of the squares of x, added to `total`."""

    inputs = ("x",)
    optional = ("total",)

    def compute(self, x: Expr, total: Expr | None = None) -> Expr:
        squares = (x * x).sum().reshape(())
        return squares if total is None else squares + total


@dataclass(frozen=True)
class ClipScale(VectorOp):
    inputs = ("squares",)
    outputs = ("norm", "scale")
    max_norm: float

    def compute(self, squares: Expr) -> Any:
        norm = maths.sqrt(squares)
        return norm, maths.minimum(self.max_norm / (norm + 1e-6), 1.0)


@dataclass(frozen=True)
class ClipGradNorm(Op):
    """As torch.nn.utils.clip_grad_norm_: the norm of all the gradients, then each one scaled."""

    inputs = ("grad",)
    outputs = ("norm", "clipped")
    variadic = True
    max_norm: float

    def __post_init__(self) -> None:
        self._set(max_norm=float(number("max_norm", self.max_norm, 0)))

    def expand(self, *grads: Value) -> Any:
        squares = None
        for grad in grads:
            squares = SquareSum()(grad, squares)
        norm, scale = ClipScale(self.max_norm)(squares)
        return norm, *(Mul()(grad, scale) for grad in grads)
