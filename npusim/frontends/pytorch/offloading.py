"""The dispatch mode behind `offload`."""

import warnings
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
from npusim.ops.precision import math_type
from npusim.running import lower, run
from npusim.traces import KernelResult, Result

from . import calls
from .names import ModuleNames
from .one_op import OneOp
from .paths import attention_backward_by_parts, same_paths

aten = torch.ops.aten
# What else the cube does in a backward pass: a checkpoint's second forward, and rarer gradients.
_PRODUCTS = {"addmm", "addmv", "baddbmm", "bmm", "conv_tbc", "convolution", "dot", "mm", "mv"}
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
    "autocast does not reach meta tensors, so they are timed in their own type; use "
    "npusim.pytorch.capture(autocast=...), or convert the model with .to(dtype)"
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
        self._kernels: list[KernelResult] = []
        self._skipped: Counter[str] = Counter()
        self._turned: tuple[Any, ...] = ()
        self._last: tuple[Any, int] = (None, 0)
        self._updating = False
        self._attention = ""  # the layer whose backward is being taken apart
        self._advice = ""
        self._exits = ExitStack()

    @property
    def result(self) -> Result:
        return Result(
            self._chip,
            list(self._kernels),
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
            self._exits.enter_context(same_paths())
        for hook in hooks:
            self._exits.callback(hook.remove)
        self._exits.enter_context(_Mode(self._dispatch))
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()
        self._updating = False
        self._last, self._turned = (None, 0), ()  # a node keeps its whole graph alive

    def _update(self, updating: bool) -> None:
        self._updating = updating

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        node, name = torch._C._current_autograd_node(), func.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self._mind_autocast(tensors)
        if node is None and not self._step or _is_no_work(func, tensors):
            value = func(*args, **kwargs)
            if node and func in (aten.t.default, aten.transpose.int):
                self._turned = (node, value.shape, value.stride())
            return value
        if func is aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
            self._attention = self._names.of(node)
            try:
                return attention_backward_by_parts(_Mode(self._dispatch), *args, **kwargs)
            finally:
                self._attention = ""
        call = self._translate(func, args)
        if call or self._step or name.removesuffix("_") in _PRODUCTS:
            layer = self._layer(node, tensors)
            with in_layer(layer):
                work = call or OneOp(func, args, kwargs, self._math)
                result = self._run(work, tensors)
            if result:
                self._record(node, layer, result.kernels)
                numbers = self._numbers and result.outputs is not None
                return work.returned(*result.outputs or ()) if numbers else func(*args, **kwargs)
        self._skipped[str(func.overloadpacket)] += 1
        return func(*args, **kwargs)

    def _mind_autocast(self, tensors: Sequence[Any]) -> None:
        if any(tensor.is_meta and tensor.dtype == torch.float32 for tensor in tensors):
            self._advice = _AUTOCAST  # the forward pass may have been outside the context
            torch.autocast_increment_nesting()  # beneath autocast, only its depth still shows
            if torch.autocast_decrement_nesting():
                warnings.warn(_AUTOCAST, stacklevel=2)

    def _layer(self, node: Any, tensors: Sequence[Any]) -> str:
        if node:
            return self._attention or self._names.of(node, tensors)
        return self._names.current or ("optimizer" if self._updating else "")

    def _run(self, work: calls.Call | OneOp, tensors: Sequence[Any]) -> Result | None:
        if isinstance(work, OneOp) and (work.network is None or work.network.skipped):
            return None
        if self._numbers and any(tensor.is_meta for tensor in tensors):
            raise ArgumentError(
                "meta tensors have no values; use offload(numbers=False) to time them"
            )
        if isinstance(work, OneOp):
            assert work.network is not None
            return run(work.network, *[work.values] * self._numbers, chip=self._chip)
        program = lower(work.op, *work.specs, chip=self._chip)
        return run(program, *(work.arrays() if self._numbers else work.specs))

    def _record(self, node: Any, layer: str, kernels: Sequence[KernelResult]) -> None:
        """Without a bias, autograd takes a product's dw first. List dx first, as networks do."""
        last, start = self._last
        product = node and not self._step and node.name().startswith(("MmBackward", "BmmBackward"))
        if last is not node or not product:
            start = len(self._kernels)
        updating = self._updating and not torch.is_grad_enabled()  # else it is the step's closure
        phase = "backward" if node else "optimizer" if updating else "forward"
        self._kernels[start:start] = [replace(k, layer=layer, phase=phase) for k in kernels]
        self._last = node, start

    def _translate(self, func: Any, args: Sequence[Any]) -> calls.Call | None:
        operands = [arg for arg in args[:2] if isinstance(arg, torch.Tensor)]
        if any(t.dtype not in calls.TYPES or t.layout != torch.strided for t in operands):
            return None
        if func is aten.max_pool2d_with_indices_backward.default:
            return calls.pool_backward(*args)
        if func is aten.max_pool2d_with_indices.default:
            return calls.pool(*args)
        if func is aten.convolution_backward.default and not self._step:
            return calls.convolution_backward(self._math, *args)
        if func in (aten.mm.default, aten.bmm.default) and not self._step:
            a, b = args
            return calls.product(self._math, a, b, (self._is_turned(a), self._is_turned(b)))
        return None

    def _is_turned(self, matrix: Any) -> bool:
        """Whether it is a transposed view. Strides cannot tell if it is expanded or one wide."""
        rows, cols = matrix.stride()[-2:]
        if (rows == 1) != (cols == 1):
            return bool(rows == 1)
        return self._turned == (torch._C._current_autograd_node(), matrix.shape, matrix.stride())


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
