"""What a front end gives: a forward pass, with what is needed to train it."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import count
from math import prod
from typing import Any, Literal

from npusim.isa.dtypes import SIZES
from npusim.isa.spec import TensorSpec
from npusim.ops import Add, BinaryCrossEntropy, Cast, CrossEntropy, Fill, Reshape
from npusim.ops.graph.backward import add_backward
from npusim.ops.graph.draft import Draft
from npusim.ops.graph.training import finish_step, note_step
from npusim.ops.kernels.strides import Sizes
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.checks import CheckIndex
from npusim.ops.operators.op import Value
from npusim.ops.operators.optimisers import Optimiser
from npusim.ops.operators.pooling import MaxPool

# What a model is read for. "alone" is its convolutions, max pools and matmuls, each timed alone.
Mode = Literal["step", "inference", "alone"]


@dataclass
class Model:
    """Its parameters are float32, and are cast for the work."""

    draft: Draft = field(default_factory=Draft)
    parameters: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)  # its outputs: in a step, scores or the loss
    # Results that go on to layers that the model lacks. Each gets its gradient as an input.
    loose: list[Value] = field(default_factory=list)
    # The ops that only a step simulates, by the names that the model's author knows.
    light: Counter[str] = field(default_factory=Counter)
    # The convolutions, max pools and matmuls, by number, whose input needs no gradient.
    fixed: set[int] = field(default_factory=set)
    # Inputs that stand for other layers' results, and so get a gradient too.
    sources: list[str] = field(default_factory=list)
    batch: int = 1
    tells_batch: bool = True
    about: str = ""

    def parameter(self, name: str, shape: Sizes, dtype: str = "float32") -> Any:
        self.parameters.append(name)
        return cast_to(self.draft.input(name, TensorSpec(shape, "float32")), dtype)


def poolable(x: Value) -> Any:
    """The vector unit cannot compare 8-bit types, so those are pooled in float16."""
    return cast_to(x, "float16") if SIZES[x.dtype] == 1 else x


def max_pool(op: MaxPool, x: Value) -> Any:
    return cast_to(op(poolable(x))[0], x.dtype)


def set_math_type(draft: Draft, math: str) -> None:
    """Of the ops on the cube. Their gradients take it from them."""
    for place, node in enumerate(draft.nodes):
        op: Any = node.op
        if hasattr(op, "cube_math_type"):
            draft.nodes[place] = node._replace(op=replace(op, cube_math_type=math))


def inference_pass(model: Model) -> Draft:
    draft = model.draft
    results = enumerate((*model.loose, *model.results))
    draft.outputs = {f"output{number}": result.name for number, result in results}
    if model.loose:
        warnings.warn(
            f"{len(model.loose)} of the layers do not fit the one above them, so each gets an "
            "input of its own, and the one above gives an output",
            stacklevel=2,
        )
    draft.prune()
    _drop_master_weights(draft, set(model.parameters))
    _note_data(model, ())
    draft.about = ", ".join(filter(None, (model.about, "inference")))
    return draft


def _note_data(model: Model, buffers: Sequence[str]) -> None:
    draft, held = model.draft, {*model.parameters, *model.buffers, *buffers}
    data = tuple(name for name in draft.inputs if name not in held and draft.specs[name].shape)
    samples = model.batch if model.tells_batch else None
    draft.anatomy = draft.anatomy._replace(data=data, samples=samples)


def _drop_master_weights(draft: Draft, parameters: set[str]) -> None:
    """Nothing updates them, so each is held in the type that it was cast to for the work."""
    casts = {
        node.writes[0]: node.reads[0]
        for node in draft.nodes
        if isinstance(node.op, Cast) and node.reads[0] in parameters
    }
    draft.specs |= {parameter: draft.specs.pop(cast) for cast, parameter in casts.items()}
    draft.nodes = [
        node._replace(inputs=tuple(casts.get(name, name) for name in node.inputs))  # type: ignore[arg-type]
        for node in draft.nodes
        if casts.keys().isdisjoint(node.outputs)
    ]


def training_step(model: Model, optimiser: Optimiser | None) -> Draft:
    draft = model.draft
    buffers, seeds = list(draft.outputs), {}
    data = set(draft.inputs) - {*model.parameters, *model.buffers, *buffers}
    draft.outputs["loss"] = _loss(draft, model.results, len(data), model.batch).name
    with draft.within("loss", "backward"):
        seeds["loss"] = draft.apply(Fill((), 1, "float32"))[0]
    for number, result in enumerate(model.loose):
        draft.outputs[f"output{number}"] = result.name
        seeds[f"output{number}"] = draft.input(f"grad.output{number}", result.spec)
    if model.loose:
        warnings.warn(
            f"{len(model.loose)} of the layers do not fit the one above them, so the step gives "
            "each an input of its own, and the one above a gradient",
            stacklevel=2,
        )
    gradients = add_backward(draft, seeds, [*model.parameters, *model.sources])  # type: ignore[arg-type]
    _note_data(model, buffers)
    note_step(draft, gradients, {name: draft.outputs[name] for name in buffers})
    finish_step(draft, gradients, dict.fromkeys(model.parameters, optimiser), buffers)
    update = optimiser.label if optimiser else "no optimiser"
    draft.about = ", ".join(filter(None, (model.about, f"training step with {update}")))
    return draft


def _loss(draft: Draft, results: Sequence[Value], taken: int, batch: int) -> Value:
    """The model's own, or each result's cross-entropy against labels after the inputs `taken`."""
    losses = [cast_to(result, "float32") for result in results if not result.shape]
    names = (f"input{number}" for number in count(taken) if f"input{number}" not in draft.specs)
    with draft.within("loss"):
        if not losses:
            losses = [_cross_entropy(draft, scores, next(names), batch) for scores in results]
        total: Value = reduce(Add(), losses)
    return total


def _cross_entropy(draft: Draft, scores: Value, name: str, batch: int) -> Any:
    """Classes follow the batch in an image, and come last in a sequence."""
    if scores.shape == (batch,):
        scores = Reshape((batch, 1))(scores)
    elif len(scores.shape) < 4:
        scores = Reshape((prod(scores.shape[:-1]), scores.shape[-1]))(scores)
    labels = draft.input(name, TensorSpec(scores.shape[:1] + scores.shape[2:], "int64"))
    scores = cast_to(scores, "float32")
    if scores.shape[1] != 1:
        return CrossEntropy()(scores, labels)
    # A softmax over one class is constant, so a lone score is the logit of the label 1.
    CheckIndex(2)(labels)
    targets = Reshape(scores.shape)(cast_to(labels, "float32"))
    return BinaryCrossEntropy(logits=True)(scores, targets)
