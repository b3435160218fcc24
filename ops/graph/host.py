"""The host's part of a step, which is settled before lowering.

An optimiser counts its steps on the host, works out its factors there, and may take a branch on
them. The host also gives each step its own seeds.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import FLOATS, numpy_dtype
from npusim.isa.spec import TensorSpec

from ..operators import arithmetic as maths
from ..operators.basic import Cast, Fill
from ..operators.checks import CheckFirstStep
from ..operators.copies import Contiguous, Expand, Reshape
from ..operators.host import Choose, HasState
from ..operators.op import Check, Op
from .draft import Draft, Node

RANDOM_STEP = "random.step"
_HOST_STEP = "host.step"
_SEED_STEP = 0x9E3779B1  # 2**32 / the golden ratio, so that no two layers' seeds soon meet
_ROUNDINGS = {"nearest": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}
_BITWISE = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}

# What the host can work out on single numbers, in float64 as Python does. Each takes the op first.
_ARITHMETIC: dict[type[Op], Callable[..., Any]] = {
    maths.Abs: lambda _, x: abs(x),
    maths.Add: lambda op, a, b: a + op.alpha * b,
    maths.Bitwise: lambda op, a, b: _BITWISE[op.mode](a, b),
    maths.Clamp: lambda op, x: np.clip(x, op.min, op.max),
    maths.Compare: lambda op, a, b: getattr(operator, op.mode)(a, b),
    maths.Cos: lambda _, x: np.cos(x),
    maths.Div: lambda _, a, b: a / b,
    maths.Exp: lambda _, x: np.exp(x),
    maths.FloorDiv: lambda op, a, b: np.trunc(a / b) if op.trunc else a // b,
    maths.Log: lambda _, x: np.log(x),
    maths.Maximum: lambda _, a, b: np.maximum(a, b),
    maths.Minimum: lambda _, a, b: np.minimum(a, b),
    maths.Mul: lambda _, a, b: a * b,
    maths.Neg: lambda _, x: -x,
    maths.Pow: lambda _, a, b: a**b,
    maths.Remainder: lambda op, a, b: np.fmod(a, b) if op.trunc else a % b,
    maths.Round: lambda op, x: _ROUNDINGS[op.mode](x),
    maths.Rsqrt: lambda _, x: 1 / np.sqrt(x),
    maths.Sin: lambda _, x: np.sin(x),
    maths.Sqrt: lambda _, x: np.sqrt(x),
    maths.Sub: lambda _, a, b: a - b,
    maths.Where: lambda _, test, a, b: a if test else b,
    Fill: lambda op: op.value,
    **dict.fromkeys((Cast, Contiguous, Expand, Reshape), lambda _, x: x),
}


class Step(NamedTuple):
    """What the host knows of a run with numbers."""

    counters: Mapping[str, float]
    given: Collection[str]  # the state that it has values for
    number: int = 0  # of the steps before it, for the random numbers


def draws(op: Op) -> bool:
    """Whether its result depends on its seed."""
    return hasattr(op, "seed") and bool(getattr(op, "dropout", True))


def allow_one_step(draft: Draft, message: str) -> None:
    """Count the steps on the host, and refuse a run that is given the state of an earlier one."""
    taken = draft.tensor(TensorSpec((), "float32"), _HOST_STEP)
    with draft.within("", "optimizer"):  # the phase whose single numbers the host works out
        draft.apply(CheckFirstStep(message), taken)
        draft.state[_HOST_STEP] = maths.Add()(taken, 1).name
    draft.counters[_HOST_STEP] = 0


def settle(draft: Draft, step: Step | None) -> None:
    """Put constants and choices in the place of the host's work. Without a step, for timing."""
    counters = step.counters if step else draft.counters
    known, draft.nodes, chosen = worked_out(draft, draft.nodes, counters, step and step.given)
    for name, value in known.items():
        if name not in counters:
            spec = draft.specs[name]
            with np.errstate(all="ignore"):
                draft.constants[name] = np.full(spec.shape, value, numpy_dtype(spec.dtype))
    for named in (draft.outputs, draft.state):
        named.update({name: chosen.get(tensor, tensor) for name, tensor in named.items()})
    if step and step.number:
        draft.nodes = [reseeded(node, step.number) for node in draft.nodes]


def reseeded(node: Node, number: int) -> Node:
    op: Any = node.op
    if not number or not draws(op):
        return node
    return node._replace(op=replace(op, seed=(op.seed + number * _SEED_STEP) % 2**31))


def worked_out(
    draft: Draft,
    nodes: Iterable[Node],
    counters: Mapping[str, float],
    given: Collection[str] | None = None,
) -> tuple[dict[str, float], list[Node], dict[str, str]]:
    """The numbers that the host knows, the nodes left for the chip, and what each Choose gives."""
    known, left, chosen = dict(counters), list[Node](), dict[Any, Any]()
    for node in nodes:
        if node.phase != "optimizer":
            left.append(node)
            continue
        inputs = tuple(chosen.get(n, n) if isinstance(n, str) else n for n in node.inputs)
        node, op = node._replace(inputs=inputs), node.op
        numbers = [number_of(draft, known, name) for name in inputs]
        if isinstance(op, HasState):
            known[node.writes[0]] = given is None or _has_all(op.names, given)
        elif isinstance(op, Choose):
            if numbers[0] is None:
                raise ArgumentError(f"Choose takes a condition of the host's, not {inputs[0]}")
            chosen[node.writes[0]] = inputs[1 if numbers[0] else 2]
        elif None in numbers or isinstance(op, Check) or not _is_on_a_number(draft, node):
            left.append(node)
        else:
            with np.errstate(all="ignore"):
                value = float(_ARITHMETIC[type(op)](op, *map(np.float64, numbers)))
            dtype = draft.specs[node.writes[0]].dtype
            whole = float(value != 0) if dtype == "bool" else float(np.trunc(value))
            known[node.writes[0]] = value if dtype in FLOATS else whole
    return known, left, chosen


def _is_on_a_number(draft: Draft, node: Node) -> bool:
    return type(node.op) in _ARITHMETIC and not draft.specs[node.writes[0]].shape


def number_of(draft: Draft, known: Mapping[str, float], name: Any) -> float | None:
    if not isinstance(name, str) or name in known:
        found: float | None = known[name] if isinstance(name, str) else name
        return found
    constant = draft.constants.get(name)
    is_number = constant is not None and constant.size == prod(draft.specs[name].shape) == 1
    return float(constant.item()) if constant is not None and is_number else None


def _has_all(names: Collection[str], given: Collection[str]) -> bool:
    missing = [name for name in names if name not in given]
    if 0 < len(missing) < len(names):
        raise ArgumentError(
            f"the values have some of the optimiser's state, but lack {shown(missing[0])}; give "
            "all of network.state, or none of it for a first step"
        )
    return not missing
