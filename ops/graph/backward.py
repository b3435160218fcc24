"""The backward pass, from each op's gradient."""

from collections.abc import Mapping, Sequence
from itertools import compress

from npusim.base.errors import ArgumentError, in_layer
from npusim.isa.dtypes import FLOATS

from ..operators.arithmetic import Add
from ..operators.op import Call, Op, Value, defines
from .draft import Draft, Node


def add_backward(
    draft: Draft, seeds: Mapping[str, Value], wanted: Sequence[str]
) -> dict[str, Value]:
    """The gradient of each wanted tensor that has one. `seeds` are those of outputs, by name."""
    draft.expand(keep=lambda op: defines(op, "gradient"))
    given = {draft.outputs[name]: seed for name, seed in seeds.items()}
    return gradients_through(draft, list(draft.nodes), given, wanted)


def input_gradients(draft: Draft, op: Op, call: Call) -> Sequence[Value | None]:
    """Of one call. An op that only expands is computed again, as far as its gradient needs."""
    if defines(op, "gradient"):
        return op.gradient(call)
    if not defines(op, "expand"):
        raise ArgumentError(f"{op.label} has no gradient; give it a `gradient`")
    before = draft.nodes, draft.outputs, draft.state
    draft.nodes, draft.state = [], {}
    try:
        draft.outputs = {str(n): y.name for n, y in enumerate(draft.apply(op, *call.x)) if y}
        seeds = {str(n): dy for n, dy in enumerate(call.dy) if dy}
        found = add_backward(draft, seeds, [x.name for x in compress(call.x, call.needed)])
        before[0].extend(draft.nodes)
    finally:
        draft.nodes, draft.outputs, draft.state = before
    return [found.pop(x.name, None) if x else None for x in call.x]


def gradients_through(
    draft: Draft, forward: Sequence[Node], given: Mapping[str, Value], wanted: Sequence[str]
) -> dict[str, Value]:
    """From the `given` gradients of tensors that the nodes make."""
    varying, gradients = set(wanted), dict(given)
    for node in forward:
        if varying.intersection(node.reads):
            varying.update(name for name in node.writes if draft.specs[name].dtype in FLOATS)
    for node in reversed(forward):
        needed = [isinstance(name, str) and name in varying for name in node.inputs]
        if not any(needed) or not any(name in gradients for name in node.writes):
            continue
        call = Call(
            x=list(map(draft.value, node.inputs)),
            y=list(map(draft.value, node.outputs)),
            dy=[gradients.get(name or "") for name in node.outputs],
            needed=needed,
        )
        with draft.within(node.layer, "backward"), in_layer(node.layer):
            if not defines(node.op, "gradient"):
                raise ArgumentError(f"{node.op.label} has no gradient")
            for name, on, part in zip(node.inputs, needed, node.op.gradient(call), strict=True):
                if on and part is not None:
                    assert isinstance(name, str)
                    gradients[name] = Add()(gradients[name], part) if name in gradients else part
    return {name: gradients[name] for name in wanted if name in gradients}
