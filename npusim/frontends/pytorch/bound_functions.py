"""Functions of torch's that are bound to ops: which op a call makes, and on which tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, get_testing_overrides

from npusim.base.errors import ArgumentError, shown
from npusim.ops.operators.op import Op

from .bound_calls import call_bound
from .bound_signatures import arguments_of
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
        given = arguments_of(func, args, kwargs)
        tensors, others = _split(given)
        op = _op_for(func, others, given.signature.parameters)
        if op is None:
            return func(*args, **kwargs)
        if kwargs.get("out") is not None:
            raise ArgumentError(f"the bound {func.__name__} is called with out=; use its result")
        _require_no_statistics(func, given.arguments)
        return call_bound(op, tensors, func, args, kwargs)


def _require_no_statistics(func: Any, given: Mapping[str, Any]) -> None:
    """The norms write to them without telling PyTorch, so no tensor's version shows it."""
    is_training = given.get("training", given.get("use_input_stats", True))
    for name in ("running_mean", "running_var"):
        if is_training and given.get(name) is not None:
            raise ArgumentError(
                f"this call of the bound {func.__name__} updates {name}, which an op cannot do; "
                "bind a function that gives None in training, or keep no running statistics"
            )


def _split(given: inspect.BoundArguments) -> tuple[list[Any], dict[str, Any]]:
    """The tensors in the function's order, with None for one left out; and the rest by name."""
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


def _is_default(value: Any, default: Any) -> bool:
    """A module passes (1, 1) for a stride of 1, and an empty *args or **kwargs sets nothing."""
    if isinstance(value, tuple | list | dict):
        own = default if isinstance(default, tuple | list) else [default] * len(value)
        return list(value) == list(own)
    return bool(value == default)


def _op_for(
    func: Any, others: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]
) -> Op | None:
    """A function that makes the op gets the arguments that it names, and those that are set."""
    make, public = FUNCTIONS[func], (name for name in others if not name.startswith("_"))
    changed = {name for name in public if not _is_default(others[name], parameters[name].default)}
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
