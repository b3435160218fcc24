"""The dispatch mode behind `offload`."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import torch
from torch.optim import optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from npusim.base.errors import ArgumentError, in_layer, shown
from npusim.base.files import PathLike
from npusim.isa.chip import Chip
from npusim.isa.chipfile import load_chip
from npusim.machine.placing import in_sequence
from npusim.ops.operators.precision import math_type
from npusim.running import run
from npusim.traces import KernelResult, Result

from . import autocast
from .names import ModuleNames
from .one_op import OneOp, stand_in_for
from .overrides import overridden
from .paths import attention_backward_by_parts, causal_biases, same_paths
from .tensors import is_sparse

aten = torch.ops.aten
# What is simulated of a backward pass without `step`. A checkpoint runs forward ops in it too.
_PRODUCTS_AND_POOLS = {
    *("addmm", "addmv", "baddbmm", "bmm", "dot", "mm", "mv"),
    *("conv_tbc", "convolution", "convolution_backward"),
    *("max_pool2d_with_indices", "max_pool2d_with_indices_backward"),
}
_NO_WORK = (
    "empty",
    "new_empty",
    "_unsafe_view",
    "_local_scalar_dense",
    "item",
    "random_",
    "set_",
    "resize_",
    "sym_",
    "is_",
)
_AUTOCAST = (
    "autocast reaches meta tensors only inside offload, so a forward pass before it is timed in "
    "the model's own type"
)


class Offload:
    """`result` has the kernels so far; its `skipped` counts the ops that were left to PyTorch."""

    def __init__(
        self,
        chip: PathLike | Chip,
        numbers: bool,
        cube_math_type: str | int,
        model: Any,
        step: bool,
    ) -> None:
        if model is not None and not isinstance(model, torch.nn.Module):
            raise ArgumentError(f"model is {shown(model)}, but must be a torch.nn.Module")
        self._chip, self._numbers, self._math = load_chip(chip), numbers, math_type(cube_math_type)
        self._names, self._step = ModuleNames(model), step
        self._ops: list[list[KernelResult]] = []
        self._skipped: Counter[str] = Counter()
        self._last: tuple[Any, int] = (None, 0)
        self._transposed: tuple[Any, ...] = ()  # the last transposed view
        self._updating = False
        self._attention = ""  # the layer whose backward is being taken apart
        self._advice = ""
        self._exits = ExitStack()

    @property
    def result(self) -> Result:
        return Result(
            self._chip,
            in_sequence(self._chip, self._ops),
            skipped=dict(self._skipped),
            _network="offloaded" if self._step else "",
            _advice=self._advice,
        )

    def __enter__(self) -> Self:
        hooks = self._names.hooks()
        if self._step:
            hooks += [
                optimizer.register_optimizer_step_pre_hook(lambda *_: self._update(True)),
                optimizer.register_optimizer_step_post_hook(lambda *_: self._update(False)),
            ]
        self._exits.enter_context(same_paths() if self._step else overridden(False))
        self._exits.enter_context(causal_biases())
        # A meta tensor lacks autocast's key.
        self._exits.enter_context(torch._C._IncludeDispatchKeyGuard(autocast.KEY))
        for hook in hooks:
            self._exits.callback(hook.remove)
        self._exits.enter_context(_Mode(self._dispatch))
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()
        self._updating = False
        self._last, self._transposed = (None, 0), ()  # a node keeps its whole graph alive

    def _update(self, updating: bool) -> None:
        self._updating = updating

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        node, name = torch._C._current_autograd_node(), func.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if node is None and not self._step or _is_no_work(func, tensors):
            value = func(*args, **kwargs)
            if node and func in (aten.t.default, aten.transpose.int) and not is_sparse(value):
                self._transposed = node, value.shape, value.stride()
            return value
        if func is aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
            self._attention = self._names.of(node)
            try:
                return attention_backward_by_parts(_Mode(self._dispatch), *args, **kwargs)
            finally:
                self._attention = ""
        if not self._step and name.removesuffix("_") not in _PRODUCTS_AND_POOLS:
            self._skipped[str(func.overloadpacket)] += 1
            return func(*args, **kwargs)
        if not self._step and any(t.is_meta and t.dtype == torch.float32 for t in tensors):
            self._advice = _AUTOCAST
        layer = self._layer(node, tensors)
        with in_layer(layer):
            returned, kernels = self._run(func, args, kwargs, tensors)
        self._record(node, layer, kernels)
        return returned

    def _layer(self, node: Any, tensors: Sequence[Any]) -> str:
        if node:
            return self._attention or self._names.of(node, tensors)
        return self._names.current or ("optimizer" if self._updating else "")

    def _run(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Any]
    ) -> tuple[Any, Sequence[KernelResult]]:
        op = OneOp(func, args if self._step else self._as_stored(func, args), kwargs, self._math)
        if op.network is None:
            self._skipped[str(func.overloadpacket)] += 1
            returned = func(*args, **kwargs)
            if not self._step:
                return returned, []
            return returned, run(
                stand_in_for(func, args, kwargs, returned), chip=self._chip
            ).kernels
        if not self._numbers:
            kernels = run(op.timed, chip=self._chip).kernels
            return func(*args, **kwargs), kernels
        if any(tensor.is_meta for tensor in tensors):
            raise ArgumentError(
                "meta tensors have no values; use offload(numbers=False) to time them"
            )
        result = run(op.network, op.values, chip=self._chip)
        timed = result if op.timed is op.network else run(op.timed, chip=self._chip)
        return op.returned(*result.outputs or ()), timed.kernels

    def _as_stored(self, func: Any, args: Sequence[Any]) -> list[Any]:
        """Without `step`, a sum's gradient counts as written out by an op that is not timed."""
        node, found = torch._C._current_autograd_node(), list(args)
        for place, x in enumerate(args):
            if not torch.is_tensor(x) or x.layout != torch.strided or all(x.stride()):
                continue
            if func is aten.convolution_backward.default:
                layout = torch._prims_common.suggest_memory_format(args[1])
                found[place] = x.contiguous(memory_format=layout)
            elif self._transposed == (node, x.shape, x.stride()) and x.ndim > 1:
                found[place] = x.mT.contiguous().mT
            elif not func._schema.is_mutable:
                found[place] = x.contiguous()
        return found

    def _record(self, node: Any, layer: str, kernels: Sequence[KernelResult]) -> None:
        """Without a bias, autograd takes a product's dw first. List dx first, as networks do."""
        last, start = self._last
        product = node and not self._step and node.name().startswith(("MmBackward", "BmmBackward"))
        if last is not node or not product:
            start = len(self._ops)
        updating = self._updating and not torch.is_grad_enabled()  # else it is the step's closure
        phase = "backward" if node else "optimizer" if updating else "forward"
        self._ops.insert(
            start, [replace(k, layer=layer, phase=phase, _holding=()) for k in kernels]
        )
        self._last = node, start


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, dispatch: Callable[..., Any]) -> None:
        super().__init__()
        self.dispatch = dispatch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatch(func, args, kwargs or {})


def _is_no_work(func: Any, tensors: Sequence[Any]) -> bool:
    """Views and allocations; and random numbers out of nothing, which are the host's data."""
    if (
        func.is_view
        or func.namespace in ("profiler", "prim")
        or torch.Tag.inplace_view in func.tags
    ):
        return True
    drawn = not tensors and torch.Tag.nondeterministic_seeded in func.tags
    return bool(drawn or func.overloadpacket.__name__.startswith(_NO_WORK))
