"""Layouts: how a network's inputs are stored, and what each op is handed."""

from collections.abc import Sequence

from npusim.isa.spec import (
    ACTIVATION_FORMATS,
    CHANNELS_LAST,
    WEIGHT_FORMATS,
    TensorSpec,
    logical_shape,
)

from ..kernels import library
from ..kernels.compiler.access import has_strides
from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from ..operators.basic import Cast
from ..operators.conv.forward import Convolution
from ..operators.op import Op
from ..operators.optimisers import Optimiser
from .draft import Draft


def fractal_weights(draft: Draft) -> dict[str, TensorSpec]:
    """The convolutions' weights that can be kept in FRACTAL_Z, with the optimiser's state for them.

    Grouped ones cannot: their diagonals would multiply the optimiser's work.
    """
    masters = {n.writes[0]: n.reads[0] for n in draft.nodes if isinstance(n.op, Cast)}
    inputs, stored = set(draft.inputs), {}
    for node in draft.nodes:
        if isinstance(node.op, Convolution) and node.op.groups == 1:
            used = draft.specs[node.reads[1]]
            name = masters.get(node.reads[1], node.reads[1])
            format = WEIGHT_FORMATS.get(len(used.shape))
            patches = min(used.shape[2:]) >= 8  # these may take a route that wants them plain
            if name in inputs and format and min(used.shape[:2]) > 1 and not patches:
                stored[name] = TensorSpec(used.shape, draft.specs[name].dtype, format, c0=used.c0)
        elif isinstance(node.op, Optimiser) and node.reads[0] in stored:
            stored |= dict.fromkeys(node.reads[2:][: len(node.op.state)], stored[node.reads[0]])
    for name in draft.state:  # that of an optimiser whose own step was traced
        weight = stored.get(name.removeprefix("optimizer.").rpartition(".")[0])
        if weight and TensorSpec(weight.shape, weight.dtype) == draft.specs[name]:
            stored[name] = weight
    return stored


def fractal_specs(op: Op, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """For an op that is timed alone. Matrices stay plain: MTE2 converts them for free."""
    formats = {"w": WEIGHT_FORMATS} | dict.fromkeys(("x", "y", "dy"), ACTIVATION_FORMATS)
    found = list(specs)
    for place, (name, spec) in enumerate(zip(op.inputs, specs, strict=False)):
        format = formats.get(name, {}).get(len(spec.shape))
        if format and not spec.is_fractal:
            found[place] = TensorSpec(logical_shape(spec), spec.dtype, format)
    return found


def handed(lowering: Lowering, op: Op, tensor: Tensor, declared: TensorSpec) -> Tensor:
    """A tensor in a form that the op's `_lower` takes."""
    if op._takes == "images":
        return tensor if tensor.strides is None else as_image(lowering, tensor)
    if op._takes == "views" or declared.format not in CHANNELS_LAST:
        tensor = tensor.logical()
    if op._takes == "dense":
        return library.dense(lowering, tensor)
    packed = not has_strides(tensor.spec) and not isinstance(op, Cast)
    return library.plain(lowering, tensor) if packed else tensor


def as_image(lowering: Lowering, view: Tensor) -> Tensor:
    """Dense: channels last if it already is, else channels first."""
    return view.channels_last() or library.dense(lowering, view)
