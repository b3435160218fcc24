"""`rms_norm` as one op each way, as on an accelerator, on any host device."""

from collections.abc import Sequence
from typing import Any

import torch

from npusim import ops
from npusim.ops.operators import norms
from npusim.ops.operators.op import Value

from .overrides import LIBRARY, define
from .site import BOUND, Site

_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def normalise(x: Any, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    fits = shape and x.numel() and tuple(x.shape[-len(shape) :]) == tuple(shape)
    if not fits or x.dtype not in _TYPES:
        return NotImplemented
    if weight is not None and (weight.dtype not in _TYPES or tuple(weight.shape) != tuple(shape)):
        return NotImplemented
    return _FORWARD(x, weight, len(shape), torch.finfo(torch.float32).eps if eps is None else eps)[
        0
    ]


def _forward_shapes(x: Any, weight: Any, rank: int, eps: float) -> Any:
    return x.new_empty(x.shape), x.new_empty((*x.shape[:-rank], *[1] * rank), dtype=torch.float32)


def _backward_shapes(dy: Any, x: Any, rstd: Any, weight: Any, rank: int) -> Any:
    return [given.new_empty(given.shape) for given in (x, weight) if given is not None]


def _forward_on_host(x: Any, weight: Any, rank: int, eps: float) -> Any:
    rstd = (x.float().square().mean(list(range(-rank, 0)), keepdim=True) + eps).rsqrt()
    return (x * rstd * (1 if weight is None else weight)).to(x.dtype).contiguous(), rstd


def _backward_on_host(dy: Any, x: Any, rstd: Any, weight: Any, rank: int) -> Any:
    normal, scaled = x * rstd, dy.float() * (1 if weight is None else weight)
    mean = (scaled * normal).mean(list(range(-rank, 0)), keepdim=True)
    dx = ((scaled - normal * mean) * rstd).to(x.dtype).contiguous()
    return (
        [dx] if weight is None else [dx, (dy * normal).sum_to_size(weight.shape).to(weight.dtype)]
    )


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(inputs[0], output[1], inputs[1])
    ctx.rank = inputs[2]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dy: Any, _: Any) -> Any:
    return (*_BACKWARD(dy, *ctx.saved_tensors, ctx.rank), None, None, None)[:4]


def _backward_rule(site: Site, dy: Value, x: Value, rstd: Value, weight: Any, rank: int) -> Any:
    dx = norms.RmsNormGrad(rank)(dy, x, rstd, None, weight)
    return [dx] if weight is None else [dx, norms.RmsNormGammaGrad(rank)(dy, x, rstd)[0]]


_FORWARD = define(
    "rms_norm(Tensor x, Tensor? weight, int rank, float eps) -> (Tensor, Tensor)",
    _forward_shapes,
    _forward_on_host,
)
_BACKWARD = define(
    "rms_norm_backward(Tensor dy, Tensor x, Tensor rstd, Tensor? weight, int rank) -> Tensor[]",
    _backward_shapes,
    _backward_on_host,
)
torch.library.register_autograd(_FORWARD.default, _gradients, setup_context=_keep, lib=LIBRARY)
BOUND[_FORWARD] = lambda site, x, weight, rank, eps: ops.RmsNorm(rank, eps)(x, weight)
BOUND[_BACKWARD] = _backward_rule
