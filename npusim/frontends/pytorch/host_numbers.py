"""An optimiser's Python arithmetic on its step's number, traced as ops on single numbers.

`.item()` gives a tensor, so that the factors of later steps follow from the same nodes.
"""

import builtins
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import TorchFunctionMode

from npusim import ops
from npusim.ops.graph.draft import Draft
from npusim.ops.graph.host import number_of, worked_out
from npusim.ops.operators import arithmetic
from npusim.ops.operators.op import Value

from .overrides import define
from .patching import patched
from .proxies import Proxies
from .site import BOUND
from .tensors import is_sharded, local_of, sharded_like

_READS: dict[str, Callable[[float], Any]] = {
    "__bool__": bool,
    "__float__": float,
    "__int__": int,
    "__index__": int,
}
_MATH = ("sqrt", "exp", "log", "cos", "sin", "floor", "ceil", "pow")


def _scaled(name: str, op: ops.Op) -> Any:
    """ATen's own takes its factor only as a Python number."""

    def shapes(*tensors: Any) -> Any:
        return tensors[0] + tensors[1] * tensors[-2]

    arguments = ", ".join(f"Tensor {own}" for own in op.inputs)
    defined = define(f"{name}({arguments}) -> Tensor", shapes, shapes)
    BOUND[defined] = lambda site, *given: op(*given)

    def call(*tensors: Any) -> Any:
        """DTensor has no rule for an op of ours, which is therefore given the shards."""
        if not is_sharded(first := tensors[0]):
            return defined(*tensors)
        return sharded_like(first, defined(*(_shard_beside(first, x) for x in tensors)))

    return call


def _shard_beside(first: Any, x: Any) -> Any:
    if not is_sharded(x):
        return x
    if not x.ndim:
        return x.full_tensor()
    whole = x if x.shape == first.shape else x.expand(first.shape)
    return local_of(whole.redistribute(placements=first.placements))


_AXPY = _scaled("axpy", arithmetic.Axpy())
# For each op, the keyword of its factor and what to call if that is a tensor.
_SCALED: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("alpha", _AXPY),
    "sub": ("alpha", lambda a, b, alpha: _AXPY(a, b, -alpha)),
    "addcmul": ("value", _scaled("addcmul", arithmetic.Addcmul())),
    "addcdiv": ("value", _scaled("addcdiv", arithmetic.Addcdiv())),
}


class HostNumbers(TorchFunctionMode):  # type: ignore[misc]
    """One step with these `counters`. It is right for any others that meet its `conditions`."""

    def __init__(self, draft: Draft, proxies: Proxies, counters: Mapping[str, float]) -> None:
        super().__init__()
        self.conditions: list[Value] = []
        self.only_branches = True  # else it has built a number into its kernels
        self._draft, self._proxies = draft, proxies
        self._known, self._done = dict(counters), len(draft.nodes)

    def number(self, value: Value) -> float | None:
        """If the host knows it."""
        nodes, self._done = self._draft.nodes[self._done :], len(self._draft.nodes)
        self._known = worked_out(self._draft, nodes, self._known)[0]
        return number_of(self._draft, self._known, value.name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "item":
            return args[0].detach().reshape(()).float().clone()
        if name in _READS and args[0].numel() == 1:
            value = self._proxies.value(args[0])
            if (number := self.number(value)) is not None:
                return self._read(name, value, number)
        keyword, scaled = _SCALED.get(name.removesuffix("_"), ("", func))
        if isinstance(kwargs.get(keyword), torch.Tensor):
            found = scaled(*map(torch.as_tensor, args), kwargs[keyword])
            target = args[0] if name.endswith("_") else kwargs.get("out")
            return found if target is None else target.copy_(found)
        return func(*args, **kwargs)

    def _read(self, name: str, value: Value, number: float) -> Any:
        if value.name not in self._draft.constants:
            mode, other = ("ne", 0) if name == "__bool__" and number else ("eq", number)
            self.conditions.append(ops.Compare(mode)(value, other))
            self.only_branches &= name == "__bool__"
        return _READS[name](number)


@contextmanager
def taking_tensors(optimizer: Any) -> Iterator[None]:
    """`min`, `max` and `math` in the optimiser's modules, which would read a tensor's value."""
    shims = {name: _either(getattr(math, name), getattr(torch, name)) for name in _MATH}
    others: dict[int, Any] = {id(math): SimpleNamespace(**vars(math) | shims)}
    others |= {id(getattr(math, name)): shim for name, shim in shims.items()}
    with ExitStack() as stack:
        # Its own goes through `item`.
        stack.enter_context(patched(FunctionalTensor, "__bool__", torch.Tensor.__bool__))
        steps = (
            inspect.unwrap(kind.step) for kind in type(optimizer).__mro__ if hasattr(kind, "step")
        )
        names = {step.__module__ for step in steps}
        for module in (sys.modules[name] for name in names & sys.modules.keys()):
            own = {key: others[id(x)] for key, x in vars(module).items() if id(x) in others}
            for name, pairwise in (("max", torch.maximum), ("min", torch.minimum)):
                if name not in vars(module):
                    own[name] = _extreme(getattr(builtins, name), pairwise)
            for name, shim in own.items():
                stack.enter_context(patched(module, name, shim))
        yield


def _either(on_numbers: Callable[..., Any], on_tensors: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if not any(map(torch.is_tensor, args)):
            return on_numbers(*args)
        if on_numbers is math.log and len(args) == 2:
            return call(args[0]) / call(args[1])
        return on_tensors(*args)

    return call


def _extreme(on_numbers: Callable[..., Any], pairwise: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 or kwargs or not any(map(torch.is_tensor, args)):
            return on_numbers(*args, **kwargs)
        return reduce(
            pairwise, (x if torch.is_tensor(x) else torch.full((), float(x)) for x in args)
        )

    return call
