"""DTensors in a capture: what is traced is this rank's shard, and the collectives between."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from npusim.isa.links import Group

from .collectives import group_of
from .overrides import WHOLE
from .patching import patched
from .tensors import is_sharded

_A = torch.ops.aten


@contextmanager
def tracing() -> Iterator[None]:
    with ExitStack() as stack:
        if module := sys.modules.get("torch.distributed.tensor"):
            propagator = module._sharding_prop.ShardingPropagator
            for name in ("propagate_op_sharding_non_cached", "_propagate_tensor_meta_non_cached"):
                stack.enter_context(patched(propagator, name, _untraced(getattr(propagator, name))))
            stack.enter_context(patched(module.placement_types, "shard_dim_alltoall", _all_to_all))
            stack.callback(WHOLE.update, dict(WHOLE))
            WHOLE.update({op: partial(way, WHOLE[op]) for op, way in _ON_SHARDS.items()})
        yield


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """DTensor finds an op's placements by running it on whole tensors, which no rank does."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call


def _all_to_all(x: Any, gather_axis: int, shard_axis: int, mesh: Any, mesh_axis: int) -> Any:
    """On a mesh of CPUs, DTensor would gather the whole tensor instead."""
    name = mesh.get_group(mesh_axis).group_name
    return torch.ops._dtensor.shard_dim_alltoall(x, gather_axis, shard_axis, name)


def groups_of(x: Any) -> set[Group]:
    """Those whose ranks hold different parts of it."""
    mesh = x.device_mesh
    axes = (axis for axis, own in enumerate(x.placements) if not own.is_replicate())
    return {group_of(mesh.get_group(axis)) for axis in axes if mesh.size(axis) > 1}


def placed_as(parameter: Any, gradient: Any, is_read: bool) -> Any:
    """Of a parameter that every rank has, a rank's term may stay a term if nothing reads it."""
    pairs = zip(parameter.placements, gradient.placements, strict=True)
    if all(
        own == its or not is_read and own.is_replicate() and its.is_partial() for own, its in pairs
    ):
        return gradient
    return gradient.redistribute(placements=parameter.placements)


def _is_cut_before(x: Any, axis: int) -> bool:
    """Whether each rank has all of the axes from this one on."""
    return all(own.is_replicate() or own.is_shard() and own.dim < axis for own in x.placements)


def _joined(like: Any, local: Any) -> Any:
    if local is NotImplemented:
        return NotImplemented
    shape = torch.Size((*like.shape[:-1], local.shape[-1]))
    stride = torch._prims_common.make_contiguous_strides_for(shape)
    return like.from_local(local, like.device_mesh, like.placements, shape=shape, stride=stride)


def _rms_norm(whole: Any, x: Any, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Any:
    if not is_sharded(x) and not is_sharded(weight):
        return whole(x, shape, weight, eps)
    if not is_sharded(x) or not _is_cut_before(x, x.ndim - len(shape)):
        return NotImplemented
    if weight is not None:
        if not is_sharded(weight) or not _is_cut_before(weight, 0):
            return NotImplemented
        term = sys.modules["torch.distributed.tensor"].Partial()
        weight = weight.to_local(
            grad_placements=[term if own.is_shard() else own for own in x.placements]
        )
    return _joined(x, whole(x.to_local(), shape, weight, eps))


def _attention(
    whole: Any, q: Any, k: Any, v: Any, attn_mask: Any = None, *others: Any, **named: Any
) -> Any:
    if not any(map(is_sharded, (q, k, v, attn_mask))):
        return whole(q, k, v, attn_mask, *others, **named)
    are_alike = all(is_sharded(x) and x.placements == q.placements for x in (q, k, v))
    if not are_alike or not _is_cut_before(q, q.ndim - 2) or attn_mask is not None:
        return NotImplemented
    return _joined(q, whole(q.to_local(), k.to_local(), v.to_local(), None, *others, **named))


# DTensor has no rules for our fused ops, so they are given the shards.
_ON_SHARDS: dict[Any, Callable[..., Any]] = {
    _A.rms_norm.default: _rms_norm,
    _A.scaled_dot_product_attention.default: _attention,
}
