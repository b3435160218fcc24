"""Functions of torch's that are bound to ops: which op a call makes, and on which tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, get_testing_overrides

from npusim.base.errors import ArgumentError, shown
from npusim.ops.operators.op import Op

from .bound_calls import call_bound
from .patching import patched

FUNCTIONS: dict[Any, Op | Callable[..., Op | None]] = {}


def is_function(thing: object) -> bool:
    return callable(thing) and any(thing is function for function in get_testing_overrides())


@contextmanager
def bound_functions() -> Iterator[None]:
    if not FUNCTIONS:
        yield
        return
    engine = torch.autograd._engine_run_backward

    def backward(*args: Any, **kwargs: Any) -> Any:
        with _Bound():  # modes are off within `backward()`, where a checkpoint calls them again
            return engine(*args, **kwargs)

    with _Bound(), patched(torch.autograd, "_engine_run_backward", backward):
        yield


class _Bound(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in FUNCTIONS:
            return func(*args, **kwargs)
        tensors, others = _arguments(func, args, kwargs)
        op = _op_for(func, others)
        if op is None:
            return func(*args, **kwargs)
        return call_bound(op, tensors, func, args, kwargs)


@cache
def _signature(func: Any) -> inspect.Signature:
    """One that is written in C has none, but PyTorch lists a twin that has."""
    return inspect.signature(func if inspect.isfunction(func) else get_testing_overrides()[func])


def _arguments(func: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """The tensors in the function's order, with None for one left out; and the rest by name."""
    try:
        given = _signature(func).bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(
            f"this call of the bound {func.__name__} is not understood: {error}"
        ) from None
    given.apply_defaults()
    named = list(given.arguments.items())
    last = max((at for at, (_, value) in enumerate(named) if _tensors_in(value)), default=-1)
    tensors, others = [], {}
    for at, (name, value) in enumerate(named):
        if _tensors_in(value) or value is None and at < last:
            tensors += _tensors_in(value) or [None]
        else:
            others[name] = value
    return tensors, others


def _tensors_in(value: Any) -> list[Any]:
    return [x for x in (value if type(value) in (list, tuple) else [value]) if torch.is_tensor(x)]


def _op_for(func: Any, others: Mapping[str, Any]) -> Op | None:
    """A function that makes the op gets the arguments that it names, and those that are set."""
    make, parameters = FUNCTIONS[func], _signature(func).parameters
    changed = {name for name, value in others.items() if value != parameters[name].default}
    changed -= {name for name in changed if others[name] in ((), {}) or name.startswith("_")}
    takes = {} if isinstance(make, Op) else inspect.signature(make).parameters
    kinds = {parameter.kind for parameter in takes.values()}
    if not isinstance(make, Op) and inspect.Parameter.VAR_POSITIONAL in kinds:
        made: object = make(*others.values())
    else:
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            for name in sorted(changed - takes.keys()):
                raise ArgumentError(
                    f"{func.__name__} is called with {name}={shown(others[name])}; bind it to a "
                    f"function that takes {name} and makes the op"
                )
        for name, own in takes.items():
            if name not in others and own.default is own.empty and own.kind != own.VAR_KEYWORD:
                raise ArgumentError(
                    f"the function bound to {func.__name__} takes {name}, but this call has only "
                    f"{', '.join(others) or 'tensors'}"
                )
        wanted = {name: others[name] for name in others if name in changed or name in takes}
        made = make if isinstance(make, Op) else make(**wanted)
    if made is not None and not isinstance(made, Op):
        raise ArgumentError(f"the function bound to {func.__name__} gives {shown(made)}, not an op")
    return made
