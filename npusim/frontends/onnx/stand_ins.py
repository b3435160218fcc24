"""What is known of a node that we lack: its results' shapes, and its MACs."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

from npusim.isa.spec import TensorSpec

from .axes import Axes
from .site import Context, Site
from .tensors import dims_of

# The place of the weight. The last of each are ONNX Runtime's, which optimised models have.
_CONVOLUTIONS = {"ConvInteger": 1, "QLinearConv": 3, "DeformConv": 1, "FusedConv": 1}
_PRODUCTS = (
    *("MatMulInteger", "QLinearMatMul", "MatMul", "Gemm", "FusedGemm", "FusedMatMul", "QGemm"),
    *("MatMulNBits", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"),
)


def macs(n: Site, results: Sequence[TensorSpec]) -> int:
    """0 if its name does not tell."""
    with suppress(IndexError, AttributeError):  # another domain may mean another op by the name
        if n.kind in _CONVOLUTIONS:
            return prod(results[0].shape) * int(prod(n.raw(_CONVOLUTIONS[n.kind]).shape[1:]))
        if n.kind in _PRODUCTS:
            return prod(results[0].shape) * int(n.raw(0).shape[-2 if n.get("transA") else -1])
    return 0


def result_spec(context: Context, axes: Axes, batch: int, name: str, inferred: Any) -> Any:
    """By ONNX's inference, or else as the file declares it. None if neither gives every size."""
    for described in filter(None, (inferred, context.source.declared.get(name))):
        dims, kind = dims_of(described), described.tensor_type.elem_type
        if dims and described is not inferred:
            own = axes.own_batch
            if isinstance(dims[0], str):
                is_open = inferred is None and axes.size_of(dims[0], batch) is None
                dims[0] = batch if is_open else dims[0]
            elif own and dims[0] % own == 0:
                dims[0] = dims[0] // own * batch
        shape: Any = [axes.size_of(size, batch) for size in dims or ()]
        if kind and dims is not None and None not in shape:
            return TensorSpec(shape, context.work_type(kind))
    return None
