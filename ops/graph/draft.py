"""A network while it is being built or rewritten. Front ends and passes work on this."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from npusim.base import limits
from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import Array
from npusim.isa.sections import Section
from npusim.isa.spec import TensorSpec, logical_shape

from ..kernels.strides import Sizes
from ..operators.op import Input, Op, Value, defines, input_names, spec_of
from ..operators.vector_op import VectorOp
from .anatomy import Anatomy
from .recipe import Recipe


class Node(NamedTuple):
    """An input is a tensor's name, a number, or None. An output that nothing needs is None."""

    op: Op
    inputs: tuple[str | float | None, ...]
    outputs: tuple[str | None, ...]
    layer: str = ""
    phase: str = ""
    section: Section = Section()
    recomputes: bool = False  # what the forward pass had, and did not keep

    @property
    def scope(self) -> tuple[str, Section]:
        """Only nodes of one scope can share a kernel."""
        return self.phase, self.section

    @property
    def reads(self) -> list[str]:
        return [name for name in self.inputs if isinstance(name, str)]

    @property
    def writes(self) -> list[str]:
        return [name for name in self.outputs if name is not None]


class Draft:
    """The nodes that are added belong to `layer` and `phase`."""

    def __init__(self, edges: bool = True) -> None:
        self.edges = edges
        self.nodes: list[Node] = []
        self.specs: dict[str, TensorSpec] = {}
        self.inputs: list[str] = []
        self.outputs: dict[str, str] = {}
        self.state: dict[str, str] = {}
        self.constants: dict[str, Array] = {}
        # Values of inputs and state that a run need not give. They are the user's: never saved.
        self.defaults: dict[str, Array] = {}
        # The state that the host keeps, such as the number of the step, as it is when it is timed.
        self.counters: dict[str, float] = {}
        self.fused_optimizer = False  # whether its passes over a weight are one kernel
        self.orders: dict[str, Sizes] = {}
        self.skipped: Counter[str] = Counter()
        self.about = ""
        self.anatomy, self.recipe = Anatomy(), Recipe()
        self.roles: dict[str, tuple[str, str]] = {}  # a name and a kind, for what a pass has made
        self.layer, self.phase = "", "forward"
        self._inferred: dict[str, Sequence[TensorSpec | None]] = {}

    def copy(self) -> "Draft":
        copied = Draft(self.edges)
        vars(copied).update({name: copy(own) for name, own in vars(self).items()})
        return copied

    def value(self, name: Any) -> Any:
        """A node's input or output as ops are called on it."""
        return Value(self, name, self.specs[name]) if isinstance(name, str) else name

    def tensor(self, spec: TensorSpec, name: str | None = None) -> Value:
        if name is None:
            name = f"%{len(self.specs)}"
            while name in self.specs:
                name += "'"
        elif name in self.specs:
            raise ArgumentError(f"the network has two tensors named {shown(name)}")
        self.specs[name] = spec
        return Value(self, name, spec)

    def input(self, name: str, spec: TensorSpec) -> Value:
        self.inputs.append(name)
        return self.tensor(spec, name)

    def constant(self, array: Array) -> Value:
        value = self.tensor(TensorSpec(array.shape, array.dtype))
        self.constants[value.name] = array
        return value

    def unknown_constant(self, spec: TensorSpec) -> Value:
        """One whose values the model does not have, so that the network can only be timed."""
        value = self.tensor(spec)
        self.constants[value.name] = np.zeros(0, np.uint8)
        return value

    def apply(self, op: Op, *inputs: Input) -> tuple[Value | None, ...]:
        specs = self.infer(op, [v.spec if isinstance(v, Value) else v for v in inputs])
        results = tuple(self.tensor(spec) if spec else None for spec in specs)
        names = tuple(v.name if isinstance(v, Value) else v for v in inputs)
        self.append(
            Node(op, names, tuple(v.name if v else None for v in results), self.layer, self.phase)
        )
        return results

    def add_alone(
        self, layer: str, op: Op, specs: Sequence[TensorSpec | None], phase: str = ""
    ) -> None:
        """An op on inputs of its own."""
        names = [f"{len(self.nodes)}.{name}" for name in input_names(op, len(specs))]
        inputs = (
            self.input(name, s).name if s else None for name, s in zip(names, specs, strict=True)
        )
        self.append(Node(op, tuple(inputs), (), layer, phase))

    def append(self, node: Node) -> None:
        if len(self.nodes) >= limits.NODES:
            raise ArgumentError(f"a network has at most {limits.NODES:,} ops")
        self.nodes.append(node)

    def infer(self, op: Op, specs: Sequence[Any]) -> Sequence[TensorSpec | None]:
        key = repr((op, specs))  # a model repeats its layers; text tells 1, 1.0 and True apart
        if key not in self._inferred:
            self._inferred[key] = infer(op, specs)
        return self._inferred[key]

    @contextmanager
    def within(self, layer: str, phase: str | None = None) -> Iterator[None]:
        before = self.layer, self.phase
        self.layer, self.phase = layer, self.phase if phase is None else phase
        try:
            yield
        finally:
            self.layer, self.phase = before

    def expand(self, keep: Callable[[Op], bool] = lambda op: False) -> None:
        """Replace each op that has an expansion by it, unless `keep` says to keep the op."""
        waiting, self.nodes = self.nodes[::-1], []
        same: dict[Any, str] = {}  # for the output of an expanded op, what now gives it
        while waiting:
            node = waiting.pop()
            if not same.keys().isdisjoint(node.inputs):
                node = node._replace(inputs=tuple(_renamed(name, same) for name in node.inputs))
            if not defines(node.op, "expand") or keep(node.op):
                self.nodes.append(node)
                continue
            first = len(self.nodes)
            with self.within(node.layer, node.phase):
                results = _several(node.op.expand(*map(self.value, node.inputs)))
            same |= {old: new.name for old, new in zip(node.outputs, results, strict=False) if old}
            waiting += reversed(self.nodes[first:])
            del self.nodes[first:]
        for named in (self.outputs, self.state):
            named.update({name: _renamed(tensor, same) for name, tensor in named.items()})
        self.anatomy = self.anatomy.renamed({x: _renamed(x, same) for x in self.anatomy.tensors})

    def prune(self) -> None:
        """Drop what no output, no check and no send depends on."""
        needed, kept = {*self.outputs.values(), *self.state.values()}, []
        for node in reversed(self.nodes):
            if needed.isdisjoint(node.outputs) and not node.op._has_effect:
                continue
            if not needed.issuperset(node.outputs):
                node = node._replace(
                    outputs=tuple(n if n in needed else None for n in node.outputs)
                )
            kept.append(node)
            needed.update(node.reads)
        self.anatomy = self.anatomy.renamed({x: x for x in self.anatomy.tensors if x in needed})
        self.nodes = kept[::-1]
        self.constants = {name: a for name, a in self.constants.items() if name in needed}


def _renamed(name: Any, same: dict[Any, str]) -> Any:
    while isinstance(name, str) and name in same:
        name = same[name]
    return name


def _several(results: Any) -> Sequence[Any]:
    return [results] if isinstance(results, Value) else list(results)


def infer(op: Op, specs: Sequence[Any]) -> Sequence[TensorSpec | None]:
    """The specs of an op's outputs. An op that expands need not work them out itself."""
    for name, spec in zip(input_names(op, len(specs)), specs, strict=True):
        left_out = spec is None and op.may_omit(name)
        if not left_out and not (isinstance(op, VectorOp) and isinstance(spec, int | float)):
            spec_of(name, spec, op._types)
    if not defines(op, "expand") or defines(op, "infer"):
        return op.infer(*specs)
    scratch = Draft()
    inputs = (scratch.tensor(logical(s)) if isinstance(s, TensorSpec) else s for s in specs)
    return [value and value.spec for value in _several(op.expand(*inputs))]


def logical(spec: TensorSpec) -> TensorSpec:
    return TensorSpec(logical_shape(spec), spec.dtype)
