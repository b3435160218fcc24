"""A table's layers as a graph. A layer reads the one above it, where the shapes allow that."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from npusim import ops
from npusim.isa.dtypes import SIZES
from npusim.isa.spec import TensorSpec
from npusim.ops.kernels.strides import Sizes
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.op import Op, Value

from .model import Model, max_pool


class TableLayer(NamedTuple):
    name: str
    op: Op
    dtype: str
    x: Sizes
    w: Sizes  # none for a pool
    bias: int  # its length, or 0
    dx: bool

    @property
    def result(self) -> Sizes:
        dtype = self.dtype if SIZES[self.dtype] > 1 else "float16"
        spec = self.op.infer(*(TensorSpec(shape, dtype) for shape in (self.x, self.w) if shape))[0]
        assert spec is not None
        return spec.shape


def table_model(layers: Sequence[TableLayer]) -> Model:
    """The loss is of the last layer. Earlier runs of layers that fit together end loose."""
    model, last = Model(), None
    for number, layer in enumerate(layers):
        model.draft.layer = layer.name
        model.fixed.update(() if layer.dx else (number,))
        if last and layer.dx and _follows(last.shape, layer.x):
            x = cast_to(last if last.shape == layer.x else ops.Reshape(layer.x)(last), layer.dtype)
            model.loose.pop()
        else:
            x = model.draft.input(f"input{len(model.loose)}", TensorSpec(layer.x, layer.dtype))
            model.sources += [x.name] if layer.dx and number else []
        last = _apply(model, layer, x, number)
        model.loose.append(last)
    model.results.append(model.loose.pop())
    model.tells_batch = not isinstance(layers[0].op, ops.MatMul)  # whose rows may be tokens
    model.batch = layers[0].x[0] if model.tells_batch else 1
    return model


def _follows(result: Sizes, x: Sizes) -> bool:
    return x in (result, (result[0], prod(result[1:])))


def _apply(model: Model, layer: TableLayer, x: Value, number: int) -> Any:
    if isinstance(layer.op, ops.MaxPool):
        return max_pool(layer.op, x)
    taken = f"{layer.name}.weight" in model.draft.specs
    name = f"{layer.name}#{number}" if taken else layer.name
    shapes = {"weight": layer.w, "bias": (layer.bias,)} if layer.bias else {"weight": layer.w}
    return layer.op(x, *(model.parameter(f"{name}.{k}", s, layer.dtype) for k, s in shapes.items()))
