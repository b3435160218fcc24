"""Lowering a node once for all its likes: a model repeats its layers."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from npusim.isa.code import Kernel
from npusim.isa.spec import TensorSpec

from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from ..operators.op import Op

Results = Sequence[Tensor | None]


class _Lowered(NamedTuple):
    buffers: Sequence[str]  # of its inputs
    new: Sequence[tuple[str, TensorSpec]]
    kernels: Sequence[Kernel]
    results: Results
    reused: Sequence[str]


class Memo:
    """It keeps only what depends on nothing but the op and on how its inputs lie."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering
        self._known: dict[Hashable, _Lowered] = {}
        self._ops: dict[int, tuple[Op, int | None]] = {}  # the op keeps its id its own
        self._numbers: dict[Hashable, int] = {}

    def _number(self, op: Op) -> int | None:
        """Equal for equal ops. Their text tells 1, 1.0 and True apart."""
        if id(op) not in self._ops:
            try:
                hash(op)
            except TypeError:  # a user's op may hold a list
                self._ops[id(op)] = op, None
            else:
                self._ops[id(op)] = op, self._numbers.setdefault((op, repr(op)), len(self._numbers))
        return self._ops[id(op)][1]

    def results(
        self, op: Op, inputs: Sequence[Any], others: Hashable, lower: Callable[[], Results]
    ) -> Results:
        lowering, number = self._lowering, self._number(op)
        if lowering.fractal or number is None:  # conversions are then shared between nodes
            return lower()
        buffers = list(dict.fromkeys(x.name for x in inputs if isinstance(x, Tensor)))
        views = [
            (buffers.index(x.name), *x[1:]) if isinstance(x, Tensor) else repr(x) for x in inputs
        ]
        wholes = [(lowering.tensors[name], name == lowering.spare) for name in buffers]
        key = number, *views, *wholes, others
        if known := self._known.get(key):
            return self._again(known, buffers)
        tensors, kernels, searches = len(lowering.tensors), len(lowering.kernels), lowering.searches
        results = lower()
        if lowering.searches == searches:  # a search depends on what L2 holds
            names = (f"t{number}" for number in range(tensors, len(lowering.tensors)))
            new = [(n, lowering.tensors[n]) for n in names if n not in lowering.constants]
            reused = [lowering.spare] * (lowering.spare in lowering.reused and self._wrote(results))
            self._known[key] = _Lowered(buffers, new, lowering.kernels[kernels:], results, reused)
        return results

    def _wrote(self, results: Results) -> bool:
        return any(x and x.name == self._lowering.spare for x in results)

    def _again(self, known: _Lowered, buffers: Sequence[str]) -> Results:
        lowering = self._lowering
        names = dict(zip(known.buffers, buffers, strict=True))
        names |= {old: lowering.new(spec).name for old, spec in known.new}
        for kernel in known.kernels:
            with lowering.on_route(kernel.route):
                lowering.launch_on(
                    kernel.code, {k: names.get(n, n) for k, n in kernel.tensors.items()}
                )
        lowering.reused.update(map(names.__getitem__, known.reused))
        return [x and x._replace(name=names.get(x.name, x.name)) for x in known.results]
