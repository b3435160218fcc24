"""The stand-in for an op of the model that we lack."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npusim.base.errors import whole
from npusim.isa.code import STAND_IN
from npusim.isa.spec import N0, TensorSpec, ceil_div, round_up

from ..kernels.compiler.sections import join_in_sequence
from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from ..kernels.vector.traffic import traffic
from .matmul import multiply
from .op import Call, Op, Value


@dataclass(frozen=True)
class Skipped(Op):
    """Its kernel reads the inputs, writes the results and does `macs`. It gives no true values."""

    inputs = ("x",)
    outputs = ("first", "result")
    variadic = True
    _takes = "views"
    name: str
    results: Sequence[TensorSpec]
    macs: int = 0

    def __post_init__(self) -> None:
        self._set(macs=whole("macs", self.macs, 0, 2**62))

    @property
    def label(self) -> str:
        return self.name

    def may_omit(self, name: str) -> bool:
        return True

    def infer(self, *specs: TensorSpec) -> Sequence[TensorSpec]:
        return self.results

    def gradient(self, call: Call) -> Sequence[Value | None]:
        specs = tuple(x.spec for x, needed in zip(call.x, call.needed, strict=True) if needed)
        op = Skipped(f"{self.name}Grad", specs, self.macs * min(len(specs), 2))
        found = iter(op(*call.dy, *call.x))
        return [next(found) if needed else None for needed in call.needed]

    def _lower(self, lowering: Lowering, *tensors: Any) -> Sequence[Tensor]:
        results = [lowering.new(spec) for spec in self.results]
        inputs = [tensor for tensor in dict.fromkeys(tensors) if tensor and not tensor.is_empty]
        outputs = [tensor for tensor in results if not tensor.is_empty]
        # What an expanded view repeats is read once.
        reads = tuple(min(t.spec.nbytes, lowering.tensors[t.name].nbytes) for t in inputs)
        writes = tuple(tensor.spec.nbytes for tensor in outputs)
        first = len(lowering.kernels)
        if self.macs:
            self._multiply(lowering)
        lowering.launch(
            traffic(self.name + STAND_IN, lowering.chip, reads, writes),
            **{f"in{place}": tensor for place, tensor in enumerate(inputs)},
            **{f"out{place}": tensor for place, tensor in enumerate(outputs)},
        )
        if self.macs:
            join_in_sequence(lowering, first)
        return results

    def _multiply(self, lowering: Lowering) -> None:
        """A square product has the fewest bytes of its own. Its operands have no values."""
        side = round_up(max(round(self.macs ** (1 / 3)), 1), N0)
        depth = ceil_div(self.macs, side * side)
        a, b = (lowering.new(TensorSpec((side, depth), "float16", "FRACTAL_NZ")) for _ in "ab")
        lowering.constants |= {tensor.name: np.zeros(0, np.uint8) for tensor in (a, b)}
        with lowering.part("", deterministic=True):
            multiply(lowering, a, b, (False, True), "float16", "float16")
        kernel = lowering.kernels[-1]
        code = replace(kernel.code, name=self.name + STAND_IN, macs=self.macs)
        lowering.kernels[-1] = replace(kernel, code=code)
