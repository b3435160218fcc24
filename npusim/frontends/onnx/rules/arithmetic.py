"""ONNX's arithmetic and activations."""

from functools import reduce
from typing import Any

import numpy as np

from npusim import ops
from npusim.isa.dtypes import FLOATS
from npusim.ops.operators import special
from npusim.ops.operators.arithmetic import Shift
from npusim.ops.operators.basic import cast_to

from ...shaping import clamp, reshape
from ..site import Rule, Site, widened


def _on(op: ops.Op) -> Rule:
    return lambda n: op(*_operands(n))


def _operands(n: Site) -> list[Any]:
    if n.opset < 7 and n.get("broadcast") and n.get("axis") is not None:  # where b's axes start
        a, b = n.all()
        return [a, reshape(b, b.shape + (1,) * (len(a.shape) - n.axis(0) - len(b.shape)))]
    found = [n.operand(place) for place in range(len(n.inputs))]
    return found if any(hasattr(operand, "spec") for operand in found) else n.all()


def _divide(n: Site) -> Any:
    a, b = _operands(n)
    floats = any(isinstance(v, float) or getattr(v, "dtype", "") in FLOATS for v in (a, b))
    return (ops.Div() if floats else ops.FloorDiv(trunc=True))(a, b)


def _clip(n: Site) -> Any:
    low, high = (n.operand(p) if n.opset > 10 else n.get(k) for p, k in ((1, "min"), (2, "max")))
    return n.x() if low is None and high is None else clamp(n.x(), low, high)


def _hard_sigmoid(n: Site) -> Any:
    alpha, beta = n.get("alpha", 0.2), n.get("beta", 0.5)
    if abs(alpha - 1 / 6) < 1e-6 and beta == 0.5:
        return ops.HardSigmoid()(n.x())
    return ops.Clamp(0, 1)(ops.Add()(ops.Mul()(n.x(), alpha), beta))


def _is_inf(n: Site) -> Any:
    signs = [1.0] * n.get("detect_positive", 1) + [-1.0] * n.get("detect_negative", 1)
    tests = [ops.Compare("eq")(n.x(), sign * np.inf) for sign in signs or [np.nan]]
    return reduce(ops.Bitwise("or"), tests)


def _mean(n: Site) -> Any:
    total = reduce(ops.Add(), n.all()[1:], widened(n.x()))
    return cast_to(ops.Div()(total, len(n.inputs)), n.x().dtype)


def _prelu(n: Site) -> Any:
    x = n.x()
    slope = n.like(1, x)
    if n.opset < 7 and len(slope.shape) == 1:  # it was one for each channel
        slope = reshape(slope, (*slope.shape, *[1] * len(x.shape[2:])))
    return ops.Where()(ops.Compare("gt")(x, 0), x, ops.Mul()(x, slope))


def _shrink(n: Site) -> Any:
    x, limit, bias = n.x(), n.get("lambd", 0.5), n.get("bias", 0.0)
    low = ops.Where()(ops.Compare("lt")(x, -limit), ops.Add()(x, bias), 0)
    return cast_to(ops.Where()(ops.Compare("gt")(x, limit), ops.Sub()(x, bias), low), x.dtype)


def _shift(n: Site) -> Any:
    return Shift(n.choice("direction", ("LEFT", "RIGHT")) == "LEFT")(*n.all())


_SAME_NAME = "Abs Add Atan Cos Erf Exp HardSwish Log Mul Neg Not Relu Round Sigmoid Sign Sin"
_AS_THEY_ARE: dict[str, ops.Op] = {
    **{
        name: getattr(ops, name)()
        for name in (
            *_SAME_NAME.split(),
            "Expm1",
            "Log1p",
            "Softplus",
            "Sqrt",
            "Sub",
            "Tanh",
            "Where",
        )
    },
    **{
        name.title(): special.Special(name)
        for name in ("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh")
    },
    **{name: ops.Bitwise(name.lower()) for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": ops.Bitwise(name.lower()) for name in ("And", "Or", "Xor")},
    "BitwiseNot": ops.Not(),
    "Ceil": ops.Round("ceil"),
    "Floor": ops.Round("floor"),
    "Equal": ops.Compare("eq"),
    "Greater": ops.Compare("gt"),
    "GreaterOrEqual": ops.Compare("ge"),
    "Less": ops.Compare("lt"),
    "LessOrEqual": ops.Compare("le"),
}

RULES: dict[str, Rule] = {
    **{name: _on(op) for name, op in _AS_THEY_ARE.items()},
    # Arithmetic
    "Div": _divide,
    "Mod": lambda n: ops.Remainder(bool(n.get("fmod", 0)))(*_operands(n)),
    "Pow": lambda n: cast_to(ops.Pow()(n.x(), n.operand(1)), n.x().dtype),
    "Reciprocal": lambda n: ops.Div()(1.0, n.x()),
    "Sum": lambda n: reduce(ops.Add(), n.all()),
    "Mean": _mean,
    "BitShift": _shift,
    "Max": lambda n: reduce(ops.Maximum(), n.all()),
    "Min": lambda n: reduce(ops.Minimum(), n.all()),
    "Clip": _clip,
    "IsNaN": lambda n: ops.Compare("ne")(n.x(), n.x()),
    "IsInf": _is_inf,
    # Activations
    "Celu": lambda n: special.Elu(n.get("alpha", 1.0), 1.0, 1 / n.get("alpha", 1.0))(n.x()),
    "Elu": lambda n: special.Elu(n.get("alpha", 1.0))(n.x()),
    "Selu": lambda n: special.Elu(n.get("alpha", 1.6732632), n.get("gamma", 1.050701))(n.x()),
    "Gelu": lambda n: ops.Gelu(n.get("approximate", "none"))(n.x()),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda n: ops.LeakyRelu(n.get("alpha", 0.01))(n.x()),
    "Mish": lambda n: ops.Mul()(n.x(), ops.Tanh()(ops.Softplus()(n.x()))),
    "PRelu": _prelu,
    "Shrink": _shrink,
    "ThresholdedRelu": lambda n: ops.Where()(
        ops.Compare("gt")(n.x(), n.get("alpha", 1.0)), n.x(), 0
    ),
    "Softsign": lambda n: ops.Div()(n.x(), ops.Add()(ops.Abs()(n.x()), 1)),
    "Swish": lambda n: ops.Mul()(n.x(), ops.Sigmoid()(ops.Mul()(n.x(), n.get("alpha", 1.0)))),
}
