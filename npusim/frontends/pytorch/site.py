"""What a rule for an ATen operator is, and the makers of the commonest ones.

A rule takes a `Site`, then the schema's arguments in order, with values in the place of tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from npusim import ops
from npusim.isa.spec import TensorSpec
from npusim.ops.graph.draft import Draft
from npusim.ops.kernels.strides import Sizes
from npusim.ops.operators.op import Value
from npusim.ops.operators.vector_op import gradient_of

Rule = Callable[..., Any]  # gives NotImplemented to leave a case to the decompositions
BOUND: dict[Any, Rule] = {}  # by the overload packet: for the user's ops, and ours beside ATen's
FROM_OTHER_RANKS: set[Any] = set()  # the packets whose results the host cannot work out


@dataclass
class Site:
    """What a rule may need beside its arguments."""

    draft: Draft
    math: str
    seed: Callable[[], int]
    overload: str = ""
    tensors: Sequence[Any] = ()  # the arguments as PyTorch has them
    results: Sequence[Any] = ()  # and its results, without values
    specs: Sequence[TensorSpec] = ()  # theirs
    changed: dict[int, Value] = field(default_factory=dict)  # new values of arguments, by place
    pools: dict[str, Any] = field(default_factory=dict)  # how to go back, by a pool's indices
    permutations: dict[str, int] = field(default_factory=dict)  # the axis, by a sort's indices

    @property
    def shape(self) -> Sizes:
        return self.specs[0].shape

    @property
    def dtype(self) -> str:
        return self.specs[0].dtype


def on(op: ops.Op) -> Rule:
    """For an op that takes the first arguments as they are."""
    return lambda site, *given: op(*given[: len(op.inputs)])


def backward_of(make: Callable[..., ops.VectorOp], from_result: bool = False) -> Rule:
    """For (dy, x or y, the op's arguments)."""

    def rule(site: Site, dy: Value, saved: Value, *arguments: Any) -> Value:
        y, x = (saved, saved.spec) if from_result else (saved.spec, saved)
        return gradient_of(make(*arguments), 0, dy, y, [x])

    return rule


def by_name(rules: dict[str, Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in rules.items() for name in names.split()}
