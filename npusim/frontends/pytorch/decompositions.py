"""How an ATen op that has no rule comes down to others: by PyTorch's own ways, and a few more."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table

aten = torch.ops.aten


def _weight_norm_backward(dy: Any, v: Any, g: Any, norm: Any, dim: int) -> Any:
    along = (dy * v).sum([axis for axis in range(v.ndim) if axis != dim], keepdim=True)
    return (g / norm) * (dy - v * (along / norm**2)), (along / norm).reshape(g.shape)


def _distances(a: Any, b: Any, p: float, _: Any = None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(0, max(source.numel() - 1, 0))
    return torch.where(mask, source.reshape(-1)[places].reshape(x.shape), x)


def _diagonal_scatter(x: Any, part: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    places = torch.arange(x.numel()).reshape(x.shape).diagonal(offset, dim1, dim2)
    return x.reshape(-1).index_put([places], part).reshape(x.shape)


def _col2im(columns: Any, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    """The gradient of im2col: each element is added where it would have been taken from."""
    grid = torch.arange(1, size[0] * size[1] + 1, dtype=torch.float32).reshape(1, 1, *size)
    places = aten.im2col(grid, kernel, dilation, padding, stride).reshape(-1).long()
    planes = columns.reshape(-1, places.numel()).t()
    total = planes.new_zeros(grid.numel() + 1, planes.shape[1]).index_put([places], planes, True)
    return total[1:].t().reshape(*columns.shape[:-2], -1, *size)


def _conv_tbc(x: Any, w: Any, bias: Any, pad: int = 0) -> Any:
    y = aten.convolution(
        x.permute(1, 2, 0), w.permute(2, 1, 0), bias, [1], [pad], [1], False, [0], 1
    )
    return y.permute(2, 0, 1)


_OURS: dict[Any, Callable[..., Any]] = {
    aten.conv_tbc.default: _conv_tbc,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    aten._cdist_forward.default: _distances,
    aten.masked_scatter.default: _masked_scatter,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.col2im.default: _col2im,
    aten.glu.default: lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
}


@cache
def _table() -> dict[Any, Callable[..., Any]]:
    return {**decomposition_table, **dict(core_aten_decompositions().items()), **_OURS}


def decomposition(func: Any) -> Callable[..., Any] | None:
    if func.namespace == "prims":
        return getattr(func, "impl_aten", None)
    if func in _table():
        return _table()[func]
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return func.decompose if func.has_kernel_for_dispatch_key(composite) else None


@cache
def functional_twin(func: Any) -> Any:
    """For an op that writes into its first argument or into `out`, the one that returns that."""
    schema, name = func._schema, func.overloadpacket.__name__
    wanted = [argument.name for argument in schema.arguments if not argument.is_out]
    stem = name.removesuffix("_") if not name.endswith("__") else name.replace("__i", "__")
    for candidate in (stem, f"{stem}_functional"):
        packet = getattr(getattr(torch.ops, func.namespace), candidate, None)
        overloads = [getattr(packet, own) for own in packet.overloads()] if packet else []
        for twin in sorted(overloads, key=lambda op: op._overloadname != func._overloadname):
            same = [argument.name for argument in twin._schema.arguments] == wanted
            pairs = zip(twin._schema.arguments, schema.arguments, strict=False)
            if same and not twin._schema.is_mutable and all(a.type == b.type for a, b in pairs):
                return twin
    return None
