"""Nodes that a network repeats, such as a Transformer's block. They are traced and saved once."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from npusim.base.errors import ArgumentError, shown, whole
from npusim.isa.spec import TensorSpec

from ..operators.op import Call, Op, Value
from .backward import add_backward
from .draft import Draft, Node
from .host import reseeded

_SEEDS_APART = 1_000_003  # so that no call draws what another draws some steps later


@dataclass(frozen=True, eq=False, repr=False)
class Body:
    """Its nodes' layers lie within that of the call."""

    name: str
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    specs: Mapping[str, TensorSpec]

    @cached_property
    def _digest(self) -> str:
        nodes = [(*node[:4], vars(node.op)) for node in self.nodes]
        content = nodes, [self.specs[name] for name in self.inputs], self.outputs
        return hashlib.sha256(repr(content).encode()).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<{self.name}: {len(self.nodes)} ops, {self._digest}>"


@dataclass(frozen=True)
class Subgraph(Op):
    """One call of a body. Calls with another `number` draw other random numbers."""

    inputs = ("x",)
    outputs = ("first", "y")
    variadic = True
    body: Body
    number: int = 0
    # From the first output's gradient, the inputs and the outputs, to the gradients of `trained`.
    backward: Body | None = field(default=None, compare=False, repr=False)
    trained: tuple[int, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        self._set(number=whole("number", self.number))

    @property
    def label(self) -> str:
        return self.body.name

    def numbered(self, number: int) -> "Subgraph":
        return self if number == self.number else replace(self, number=number)

    def infer(self, *specs: Any) -> Sequence[TensorSpec]:
        body = self.body
        if list(specs) != (taken := [body.specs[name] for name in body.inputs]):
            raise ArgumentError(f"{shown(body.name)} takes {shown(taken)}, not {shown(specs)}")
        return [body.specs[name] for name in body.outputs]

    def expand(self, *inputs: Value) -> Any:
        body, draft = self.body, inputs[0].draft
        assert isinstance(draft, Draft)
        names: dict[Any, Any] = {own: x.name for own, x in zip(body.inputs, inputs, strict=True)}
        for node in body.nodes:
            names |= {own: draft.tensor(body.specs[own]).name for own in node.writes}
            copy = Node(
                node.op,
                tuple(names[own] if isinstance(own, str) else own for own in node.inputs),
                tuple(map(names.get, node.outputs)),
                layer=".".join(filter(None, (draft.layer, node.layer))),
                phase=draft.phase,
            )
            draft.append(reseeded(copy, self.number * _SEEDS_APART))
        return [draft.value(names[own]) for own in body.outputs]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        assert self.backward
        found = Subgraph(self.backward, self.number)(call.dy[0], *call.x, *call.y)
        by_place = dict(zip(self.trained, found, strict=True))
        return [by_place.get(place) for place in range(len(call.x))]


def traced(
    name: str,
    function: Callable[..., Sequence[Value]],
    specs: Sequence[TensorSpec],
    trained: Sequence[int],
    recompute: bool = False,
) -> Subgraph:
    """A function of values, with the gradients of its inputs at the places `trained`.

    It gives its results, of which the first has a gradient, and then what its backward pass reads.
    With `recompute`, that pass works those out again.
    """
    draft = Draft()
    inputs = [draft.tensor(spec) for spec in specs]
    names = tuple(value.name for value in inputs)
    result, *others = function(*inputs)
    draft.outputs = {"y": result.name} | {f"y{n}": own.name for n, own in enumerate(others)}
    dy = draft.tensor(result.spec)
    if trained:
        found = add_backward(draft, {"y": dy}, [names[place] for place in trained])
        draft.outputs |= {str(place): found[names[place]].name for place in trained}
    draft.expand()
    y, *further = draft.outputs.values()
    further, gradients = further[: len(others)], further[len(others) :]
    before = [node for node in draft.nodes if node.phase == "forward"]
    later = _body(
        draft, "", (), draft.nodes if recompute else draft.nodes[len(before) :], gradients
    )
    made = {own for node in before for own in node.writes} - {y}
    read = (own for node in later.nodes for own in node.reads if own in made and not recompute)
    outputs = (y, *further, *dict.fromkeys(read))
    forward = _body(draft, name, names, before, outputs)
    if not trained:
        return Subgraph(forward)
    given = (dy.name, *names, *outputs)
    backward = replace(later, name=f"{name} backward", inputs=given)
    return Subgraph(forward, backward=backward, trained=tuple(trained))


def _body(
    source: Draft, name: str, inputs: Sequence[str], nodes: Sequence[Node], outputs: Sequence[str]
) -> Body:
    draft = Draft()
    draft.nodes, draft.outputs = list(nodes), {own: own for own in outputs}
    draft.prune()
    kept = tuple(node._replace(phase="") for node in draft.nodes)
    return Body(name, tuple(inputs), kept, tuple(outputs), source.specs)


def size_of(nodes: Sequence[Node]) -> int:
    """In ops, with each call's."""
    return sum(len(n.op.body.nodes) if isinstance(n.op, Subgraph) else 1 for n in nodes)
