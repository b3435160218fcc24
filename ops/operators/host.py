"""What the host decides before it launches an optimiser's kernels. Neither op has a kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from npusim.isa.spec import TensorSpec

from .op import Op


@dataclass(frozen=True)
class HasState(Op):
    """Whether the run was given this state, which an optimiser makes on its first step."""

    inputs = ()
    names: Sequence[str]

    def infer(self) -> Sequence[TensorSpec]:
        return [TensorSpec((), "bool")]


@dataclass(frozen=True)
class Choose(Op):
    """a if a condition that the host knows holds, else b. Only the chosen one is computed."""

    inputs = ("condition", "a", "b")

    def infer(self, condition: TensorSpec, a: TensorSpec, b: TensorSpec) -> Sequence[TensorSpec]:
        return [a]
