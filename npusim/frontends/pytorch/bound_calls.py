"""An op in the place of a function of torch's, with the op's gradient as its backward."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from npusim.base.errors import ArgumentError
from npusim.isa.dtypes import FLOATS
from npusim.isa.spec import TensorSpec
from npusim.ops.graph.backward import input_gradients
from npusim.ops.graph.draft import Draft, infer
from npusim.ops.operators.basic import Fill
from npusim.ops.operators.op import Call, Op, Value

from .overrides import define, with_autograd
from .site import BOUND, Site
from .tensors import is_sharded, spec_of


@dataclass(frozen=True)
class _Use:
    """An op on tensors of some specs. The dispatcher knows it by its place in `_USES`."""

    op: Op
    inputs: Sequence[TensorSpec | None]
    outputs: Sequence[TensorSpec]
    on_host: Callable[..., list[Any]]  # torch's own function of those inputs


_USES: list[_Use] = []
_PLACES: dict[Hashable, int] = {}


def call_bound(op: Op, tensors: Sequence[Any], func: Any, args: Any, kwargs: Any) -> Any:
    """The op's first outputs are the function's. Any further ones serve its gradient."""
    if any(map(is_sharded, tensors)):
        raise ArgumentError(
            f"the bound {func.__name__} is given a DTensor, but an op takes plain tensors; call it "
            "on to_local()"
        )
    with _disable_current_modes(), torch._C.DisableTorchFunction(), FakeTensorMode():
        fakes = tree_map_only(
            torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype), (args, kwargs)
        )
        expected, tree = tree_flatten(func(*fakes[0], **fakes[1]))
    places = [_place_in(tree_leaves((args, kwargs)), tensor) for tensor in tensors]
    in_place = bool(args) and expected[0] is fakes[0][0] and expected[0]._version > 0
    written = [x for x in tree_leaves(fakes) if torch.is_tensor(x) and x._version > 0]
    if len(written) > in_place:
        raise ArgumentError(
            f"this call of the bound {func.__name__} writes to an argument of shape "
            f"{tuple(written[-1].shape)}, which an op cannot do; bind a function that gives None "
            "for such a call"
        )
    if in_place:  # the gradient may need the values that are overwritten
        tensors = [t.clone() if t is args[0] else t for t in tensors]
    lowered = expected[0].dtype
    if torch.is_autocast_enabled("cpu") and lowered == torch.get_autocast_dtype("cpu"):
        tensors = [t if t is None or not t.is_floating_point() else t.to(lowered) for t in tensors]
    specs = tuple(None if tensor is None else spec_of(tensor) for tensor in tensors)
    key = op, func, specs, repr(tree_map_only(torch.Tensor, lambda _: "", (args, kwargs)))
    if key not in _PLACES:
        outputs = [spec for spec in infer(op, specs) if spec]
        _require_like(op, outputs, func, expected)
        _PLACES[key] = len(_USES)
        _USES.append(_Use(op, specs, outputs, _on_host(func, args, kwargs, places, in_place)))
    found = _Apply.apply(_PLACES[key], *tensors)
    if in_place:
        return args[0].copy_(found[0])
    return tree_unflatten(
        [y.to(like.dtype) for y, like in zip(found, expected, strict=False)], tree
    )


def _place_in(leaves: Sequence[Any], tensor: Any) -> list[int]:
    return [at for at, leaf in enumerate(leaves) if leaf is tensor and tensor is not None]


def _on_host(func: Any, args: Any, kwargs: Any, places: Sequence[list[int]], in_place: bool) -> Any:
    leaves, tree = tree_flatten((args, kwargs))
    leaves = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]

    def call(*tensors: Any) -> list[Any]:
        given = {at: tensor for own, tensor in zip(places, tensors, strict=True) for at in own}
        if in_place:
            given[0] = given[0].clone()
        own = tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)], tree)
        with torch._C.DisableTorchFunction():
            return list(tree_leaves(func(*own[0], **own[1])))

    return call


def _require_like(op: Op, ours: Sequence[TensorSpec], func: Any, theirs: Sequence[Any]) -> None:
    shapes = [tuple(tensor.shape) for tensor in theirs]
    if [spec.shape for spec in ours[: len(shapes)]] != shapes:
        raise ArgumentError(
            f"{op.label} gives {', '.join(str(spec.shape) for spec in ours)}, but here "
            f"{func.__name__} gives {', '.join(map(str, shapes))}"
        )
    for spec, tensor in zip(ours, theirs, strict=False):
        if (spec.dtype in FLOATS) != tensor.is_floating_point():
            raise ArgumentError(
                f"{op.label} gives {spec.dtype}, but here {func.__name__} gives {tensor.dtype}"
            )


class _Apply(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, use: int, *tensors: Any) -> Any:
        outputs = _FORWARD(list(tensors), use)
        ctx.use, ctx.count = use, len(tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y in outputs if not y.is_floating_point()))
        # The model may overwrite an output, unless the gradient reads it.
        read = _outputs_read(_USES[use], ctx.needs_input_grad[1:])
        ctx.save_for_backward(*tensors, *(y if n in read else None for n, y in enumerate(outputs)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dy: Any) -> Any:
        saved, needed = list(ctx.saved_tensors), list(ctx.needs_input_grad[1:])
        found = iter(_BACKWARD(saved[: ctx.count], saved[ctx.count :], list(dy), needed, ctx.use))
        return None, *(next(found) if on else None for on in needed)


def _outputs_read(use: _Use, needed: Sequence[bool]) -> set[int]:
    if not any(needed):
        return set()
    draft = Draft()
    x, y = ([spec and draft.tensor(spec) for spec in own] for own in (use.inputs, use.outputs))
    dy = [draft.tensor(spec) for spec in use.outputs]
    try:
        found = input_gradients(draft, use.op, Call(x, y, dy, needed))
    except ArgumentError:  # it has no gradient, which matters only if one is asked for
        return set()
    read = {name for node in draft.nodes for name in node.reads} | {v.name for v in found if v}
    return {number for number, value in enumerate(y) if value and value.name in read}


def _empty(like: Any, spec: TensorSpec) -> Any:
    return like.new_empty(spec.shape, dtype=getattr(torch, spec.dtype))


def _forward_shapes(x: Sequence[Any], use: int) -> list[Any]:
    return [_empty(tree_leaves(x)[0], spec) for spec in _USES[use].outputs]


def _backward_shapes(x: Sequence[Any], y: Any, dy: Any, needed: Sequence[bool], use: int) -> Any:
    return [tensor.new_empty(tensor.shape) for tensor, on in zip(x, needed, strict=True) if on]


def _forward_on_host(x: Sequence[Any], use: int) -> list[Any]:
    outputs = _forward_shapes(x, use)
    for output, values in zip(outputs, _USES[use].on_host(*x), strict=False):
        output.copy_(values)
    return outputs


def _backward_on_host(x: Sequence[Any], y: Any, dy: Any, needed: Sequence[bool], use: int) -> Any:
    with with_autograd():
        x = [
            t if t is None else t.detach().requires_grad_(on)
            for t, on in zip(x, needed, strict=True)
        ]
        pairs = [(y, g) for y, g in zip(_USES[use].on_host(*x), dy, strict=False) if g is not None]
        wanted = [tensor for tensor, on in zip(x, needed, strict=True) if on]
        found = torch.autograd.grad(
            [y for y, _ in pairs], wanted, [g.to(y.dtype) for y, g in pairs]
        )
    return [gradient.contiguous() for gradient in found]


def _forward_rule(site: Site, x: Sequence[Value], use: int) -> list[Value]:
    return [value for value in site.draft.apply(_USES[use].op, *x) if value]


def _backward_rule(site: Site, x: Any, y: Any, dy: Any, needed: Any, use: int) -> Any:
    own, draft = _USES[use], site.draft
    y = [value or draft.tensor(spec) for value, spec in zip(y, own.outputs, strict=True)]
    found = input_gradients(draft, own.op, Call(x, y, dy, needed))
    wanted = [(dx, given) for dx, given, on in zip(found, x, needed, strict=True) if on]
    for dx, given in wanted:
        if dx and dx.shape != given.shape:
            raise ArgumentError(
                f"the gradient of {own.op.label} has shape {dx.shape}, but its input has "
                f"{given.shape}"
            )
    return [dx or draft.apply(Fill(given.shape, 0.0, given.dtype))[0] for dx, given in wanted]


_FORWARD = define("bound(Tensor?[] x, int use) -> Tensor[]", _forward_shapes, _forward_on_host)
_BACKWARD = define(
    "bound_backward(Tensor?[] x, Tensor?[] y, Tensor?[] dy, bool[] needed, int use) -> Tensor[]",
    _backward_shapes,
    _backward_on_host,
)
BOUND.update({_FORWARD: _forward_rule, _BACKWARD: _backward_rule})
