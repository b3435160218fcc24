"""Linear layers split over the chips of a group, as in Megatron (Shoeybi et al., 2019).

A column layer splits the outputs, and a row layer then sums over its split inputs. With `sequence`
parallelism (Korthikanti et al., 2022), each rank holds only its own tokens between the two. Each
gradient starts its collectives early, so that they run beside a matmul that does not need them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from .basic import cast_like
from .collectives import AllGather, AllReduce, ReduceScatter
from .copies import Reshape, summed_to
from .matmul import MatMul
from .op import Call, Op, Value


@dataclass(frozen=True)
class SplitOp(Op):
    """With `pipelined`, a matmul and the collective that it waits for run in chunks."""

    ranks: int
    sequence: bool = False
    pipelined: bool = False
    cube_math_type: str | int = "keep_dtype"

    def _among(self, kind: Any, macs: int = 0) -> Any:
        return kind(self.ranks, stream="tp", pipelined=macs * self.pipelined)

    def gathered(self, x: Value, weight: Value | None = None) -> Any:
        """All the tokens, for a product with this weight."""
        macs = self.ranks * x.shape[0] * prod(weight.shape) if weight else 0
        return self._among(AllGather, macs)(x) if self.sequence else x

    def summed(self, x: Value, weight: Value | None = None) -> Any:
        """Of this rank's tokens, from a product with this weight."""
        macs = x.shape[0] * prod(weight.shape) if weight else 0
        kind = ReduceScatter if self.sequence else AllReduce
        return self._among(kind, macs)(x) if self.ranks > 1 else x

    def _product(self, *inputs: Any, **transposed: bool) -> Any:
        return MatMul(**transposed, cube_math_type=self.cube_math_type)(*inputs)


@dataclass(frozen=True)
class ColumnLinear(SplitOp):
    inputs = ("x", "weight")
    optional = ("bias",)

    def expand(self, x: Value, *weights: Value) -> Any:
        return self._product(self.gathered(x, weights[0]), *weights, transpose_b=True)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        (x, weight, *bias), (dy,) = call.x, call.dy
        whole = self.gathered(x)  # again, so that only a part was kept
        dx = self.summed(self._product(dy, weight))
        dw = self._product(dy, whole, transpose_a=True)
        return [dx, dw, *(cast_like(summed_to(dy, b.shape), b) for b in bias)]


@dataclass(frozen=True)
class RowLinear(SplitOp):
    inputs = ("x", "weight")

    def expand(self, x: Value, weight: Value) -> Any:
        return self.summed(self._product(x, weight, transpose_b=True), weight)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        (x, weight), dy = call.x, self.gathered(call.dy[0], call.x[1])
        return [self._product(dy, weight), self._product(dy, x, transpose_a=True)]


@dataclass(frozen=True)
class Spread(SplitOp):
    """Into a part of a block in which each rank works on all the tokens, and finds one term."""

    inputs = ("x",)

    def expand(self, x: Value) -> Any:
        return self.gathered(x) if self.sequence else Reshape(x.shape)(x)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [self.summed(call.dy[0])]


@dataclass(frozen=True)
class Joined(SplitOp):
    """And out of it."""

    inputs = ("x",)

    def expand(self, x: Value) -> Any:
        return self.summed(x) if self.ranks > 1 else Reshape(x.shape)(x)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [self.gathered(call.dy[0])]
