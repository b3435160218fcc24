"""A network without a step: the backward of its convolutions, max pools and matmuls, each alone."""

from collections.abc import Iterator

from npusim.base.errors import ArgumentError, in_layer, shown
from npusim.isa.spec import TensorSpec

from ..operators.conv.forward import Convolution, ConvolutionTranspose
from ..operators.matmul import MatMul
from ..operators.op import Call, Op
from ..operators.pooling import MaxPool
from .draft import Draft, Node

HEAVY = (Convolution, ConvolutionTranspose, MatMul, MaxPool)
Alone = tuple[Op, list[TensorSpec]]


def heavy_ops_alone(model: Draft, name: str, forward: bool, fixed: set[int]) -> Draft:
    """The last layer first. The heavy nodes numbered in `fixed` get no gradient of their input."""
    nodes = [node for node in model.nodes if isinstance(node.op, HEAVY)]
    if not nodes:
        raise ArgumentError(f"{shown(name)} has no convolution, max pool or matmul to simulate")
    draft = Draft(edges=False)
    for node in nodes if forward else ():
        for op, specs in _forward(model, node):
            draft.add_alone(node.layer, op, specs, "forward")
    for number, node in reversed(list(enumerate(nodes))):
        with in_layer(node.layer):
            for op, specs in _backward(model, node, number not in fixed):
                draft.add_alone(node.layer, op, specs, "backward")
    return draft


def _forward(model: Draft, node: Node) -> Iterator[Alone]:
    """A bias is among the ops that are not simulated."""
    specs = [model.specs[name] for name in node.reads[:2]]
    if isinstance(node.op, ConvolutionTranspose):
        yield node.op.reverse, [specs[0], model.specs[node.writes[0]], specs[1]]
    else:
        yield node.op, specs


def _backward(model: Draft, node: Node, input_grad: bool) -> Iterator[Alone]:
    scratch = Draft()
    specs = [model.specs[name] for name in node.reads]
    x = list(map(scratch.tensor, specs))
    y = [spec and scratch.tensor(spec) for spec in model.infer(node.op, specs)]
    node.op.gradient(Call(x, y, y, [input_grad, *[True] * (len(x) - 1)]))
    for made in scratch.nodes:
        if type(made.op).__name__.startswith(("Conv", "MatMul", "MaxPool")):
            yield made.op, [scratch.specs[name] for name in made.reads]
