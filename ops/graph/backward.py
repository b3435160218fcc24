"""The backward pass, from each op's gradient."""

from collections.abc import Mapping, Sequence

from npusim.base.errors import ArgumentError, in_layer
from npusim.isa.dtypes import FLOATS

from ..operators.arithmetic import Add
from ..operators.op import Call, Value, defines
from .draft import Draft, Node


def add_backward(
    draft: Draft, seeds: Mapping[str, Value], wanted: Sequence[str]
) -> dict[str, Value]:
    """The gradient of each wanted tensor that has one. `seeds` are those of outputs, by name."""
    draft.expand(keep=lambda op: defines(op, "gradient"))
    given = {draft.outputs[name]: seed for name, seed in seeds.items()}
    return gradients_through(draft, list(draft.nodes), given, wanted)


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
