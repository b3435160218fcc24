"""One op standing in for another throughout a network."""

from collections.abc import Callable, Mapping
from typing import Any

from npusim.base.errors import ArgumentError, in_layer, shown, unknown

from ..operators.op import Op, defines, input_specs
from .draft import Draft, Node

# For an op's class or its kernel's name: what stands in, or a function of the op that gives that.
Replacements = Mapping[type[Op] | str, Op | Callable[[Any], Op | None]]


def replace_ops(draft: Draft, replacements: Replacements) -> None:
    if not isinstance(replacements, Mapping):
        raise ArgumentError(
            f"replacements is {shown(replacements)}, but must be a dict such as "
            "{ops.Softmax: MySoftmax()}"
        )
    for old, new in replacements.items():
        if not callable(new) or isinstance(new, type):
            raise ArgumentError(
                f"{shown(old)} is to become {shown(new)}, but that must be an op with its "
                "arguments, such as MySoftmax(), or a function that gives one"
            )
        if draft.edges:  # it may be part of another op, as LogSoftmax is of CrossEntropy
            _expand_to(draft, old)
        places = [place for place, node in enumerate(draft.nodes) if _is(node.op, old)]
        if not places:
            labels = sorted({node.op.label for node in draft.nodes})
            raise unknown("op of the network", getattr(old, "__name__", old), labels)
        for place in places:
            node = draft.nodes[place]
            with in_layer(node.layer):
                op = new if isinstance(new, Op) else new(node.op)
                draft.nodes[place] = node if op is None else _with_op(draft, node, op)


def _is(op: Op, kind: object) -> bool:
    return isinstance(op, kind) if isinstance(kind, type) else kind in (op.label, type(op).__name__)


def _expand_to(draft: Draft, kind: object) -> None:
    if any(defines(node.op, "expand") and not _is(node.op, kind) for node in draft.nodes):
        draft.expand(keep=lambda op: _is(op, kind))
        draft.prune()


def _with_op(draft: Draft, node: Node, op: Op) -> Node:
    inputs = list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    specs = [draft.specs[name] if isinstance(name, str) else name for name in inputs]
    if not draft.edges:
        input_specs(op, specs)
        return node._replace(op=op, inputs=tuple(inputs))
    results = draft.infer(op, specs)
    read = (
        {name for other in draft.nodes for name in other.reads}
        if len(results) < len(node.outputs)
        else None
    )
    outputs: list[str | None] = []
    for place, name in enumerate(node.outputs):
        given = results[place] if place < len(results) else None
        unused = given is None and read is not None and name not in {*read, *draft.outputs.values()}
        if name and not unused and given != draft.specs[name]:
            wanted, found = (
                f"{s.dtype} {s.shape}" if s else "nothing" for s in (draft.specs[name], given)
            )
            raise ArgumentError(
                f"{op.label} gives {found} as output {place}, but {node.op.label} gives {wanted}"
            )
        outputs.append(name)
    outputs += [None] * len(results)
    return node._replace(op=op, inputs=tuple(inputs), outputs=tuple(outputs[: len(results)]))
