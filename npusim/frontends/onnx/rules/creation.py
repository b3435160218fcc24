"""ONNX's ops that make new tensors, random ones among them."""

from typing import Any

import numpy as np
import onnx

from npusim import ops
from npusim.ops.operators.basic import cast_to

from ...shaping import expand, positions, source
from ..site import Rule, Site


def _filled(n: Site) -> Any:
    value = (
        onnx.numpy_helper.to_array(n.get("value")) if n.get("value") else np.zeros(1, np.float32)
    )
    return expand(n.context.value(value.reshape(())), n.numbers(0))


def _range(n: Site) -> Any:
    start, stop, step = (n.numbers(place)[0] for place in range(3))
    return source(n.draft, ops.Arange(start, stop, step, n.x().dtype))


def _new_type(n: Site) -> str:
    """The attribute's, or else that of the input."""
    if n.get("dtype") or not n.inputs:
        return n.context.work_type(n.get("dtype", onnx.TensorProto.FLOAT))
    return n.context.type_of(n.raw(0))


def _eye(n: Site) -> Any:
    rows, columns = (positions(n.draft, n.raw(0).shape, axis) for axis in (0, 1))
    return cast_to(ops.Compare("eq")(ops.Sub()(columns, rows), n.get("k", 0)), _new_type(n))


def _random(distribution: str) -> Rule:
    def rule(n: Site) -> Any:
        shape = n.raw(0).shape if n.inputs else n.get("shape")
        values = source(n.draft, ops.Random(shape, distribution, len(n.draft.nodes), _new_type(n)))
        shift = n.get("low", n.get("mean", 0.0))
        scale = n.get("scale", 1.0) if distribution == "normal" else n.get("high", 1.0) - shift
        return values if (shift, scale) == (0, 1) else ops.Add()(ops.Mul()(values, scale), shift)

    return rule


def _dropout(n: Site) -> Any:
    x = n.x()
    if n.context.mode != "inference" and n.numbers(2, default=[False])[0]:
        return ops.Dropout(n.numbers(1, "ratio", 0.5)[0], len(n.draft.nodes))(x)
    return x, expand(n.context.value(np.array(True)), x.shape)


RULES: dict[str, Rule] = {
    "EyeLike": _eye,
    "ConstantOfShape": _filled,
    "Range": _range,
    "Dropout": _dropout,
    **{
        f"Random{kind}{like}": _random(kind.lower())
        for kind in ("Uniform", "Normal")
        for like in ("", "Like")
    },
}
