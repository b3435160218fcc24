"""Calls on sparse tensors under capture, each as a stand-in kernel.

PyTorch cannot trace them. So the model keeps real ones, of which only the structure counts, and in
the trace each is a dense vector of its stored size.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from npusim.ops.operators.skipped import Skipped

from .known import Known, Source
from .lacking import macs_of
from .tensors import is_sparse, outside, spec_of, stored_like

if TYPE_CHECKING:
    from .proxies import Proxies
    from .recording import Recorder


def makes_sparse(name: str, kwargs: dict[str, Any]) -> bool:
    is_maker = "to_sparse" in name or name.lstrip("_").startswith("sparse_") and "tensor" in name
    return is_maker or kwargs.get("layout") not in (None, torch.strided)


class SparseCalls:
    """`made` has the traced vector of each sparse result, by the result's id."""

    def __init__(self, proxies: "Proxies", recorder: "Recorder") -> None:
        self._proxies, self._recorder = proxies, recorder
        self.made: dict[int, tuple[Any, Any]] = {}  # the tensor keeps its id its own

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "sparse")
        name = name.strip("_") if name.endswith("__") else name
        in_place = name.endswith("_")
        on_host = tree_map_only(torch.Tensor, lambda t: self._on_host(t, in_place), (args, kwargs))
        with outside(), torch.no_grad():
            result = func(*on_host[0], **on_host[1])
            results = _tensors(result)
            if not results or args and result is args[0]:
                return result
            macs = macs_of(name.strip("_"), on_host[0], results)
            likes = list(map(stored_like, results))
        inputs = map(self._proxies.traced, _tensors((args, kwargs)))
        found = iter(_StandIn.apply(self._record, f"aten.{name}", macs, likes, *inputs))
        if in_place and not is_sparse(args[0]):
            return self._proxies.traced(args[0]).copy_(next(found))
        if in_place:
            self.made[id(args[0])] = args[0], next(found)
            return args[0]
        return tree_map_only(torch.Tensor, lambda real: self._handed(real, next(found)), result)

    def _on_host(self, tensor: Any, copy: bool) -> Any:
        """Values that are not known are those that give the most elements and valid indices."""
        if is_sparse(tensor):
            with outside():
                return tensor.detach().clone() if copy else tensor
        fake = self._proxies.fake(tensor)
        shape, dtype, known = fake.shape, fake.dtype, self._recorder.known(fake)
        with outside():
            if known and (values := known.get_if_small()) is not None:
                return values.clone()
            return torch.full(shape, dtype.is_floating_point, dtype=dtype)

    def _handed(self, real: Any, traced: Any) -> Any:
        if not is_sparse(real):
            if not traced.is_floating_point():  # indices, of which another may be made
                known = Known(lambda: real, source=Source.GIVEN)
                self._recorder.learn(self._proxies.fake(traced), known)
            return traced
        trained = traced.requires_grad
        with outside():
            real = real.detach().requires_grad_(trained)
        self.made[id(real)] = real, traced
        return real

    def _record(self, name: str, macs: int, inputs: Sequence[Any], likes: Sequence[Any]) -> Any:
        results = [torch.empty(like.shape, dtype=like.dtype) for like in likes]
        fakes = list(map(self._proxies.fake, results))
        op = Skipped(name, tuple(map(spec_of, fakes)), macs)
        self._recorder.give(op, list(map(self._proxies.fake, inputs)), fakes)
        return tuple(results)


class _StandIn(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, record: Callable[..., Any], name: str, macs: int, likes: Any, *inputs: Any
    ) -> Any:
        ctx.call = record, name, macs, inputs
        return record(name, macs, inputs, likes)

    @staticmethod
    def backward(ctx: Any, *dy: Any) -> Any:
        record, name, macs, inputs = ctx.call
        wanted = [x for x, needed in zip(inputs, ctx.needs_input_grad[4:], strict=True) if needed]
        found = iter(record(f"{name}_backward", macs * min(len(wanted), 2), dy + inputs, wanted))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
