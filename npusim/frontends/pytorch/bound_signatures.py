"""The signature that a call of one of torch's functions follows."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from inspect import BoundArguments, Parameter, Signature
from typing import Any

import torch
from torch.overrides import get_testing_overrides

from npusim.base.errors import ArgumentError


def arguments_of(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BoundArguments:
    """By name, with the defaults filled in."""
    refusal = None
    for signature in _signatures(func):
        try:
            given = signature.bind(*args, **kwargs)
        except TypeError as error:
            refusal = refusal or error
            continue
        if all(_fits(signature.parameters[name], x) for name, x in given.arguments.items()):
            given.apply_defaults()
            return given
    raise ArgumentError(f"this call of the bound {func.__name__} is not understood: {refusal}")


def _fits(parameter: Parameter, value: object) -> bool:
    """Overloads differ in which arguments are tensors, as in max(a, b) and max(a, dim)."""
    if not isinstance(parameter.annotation, torch.Type) or value is None:
        return True
    return isinstance(value, torch.Tensor) == ("Tensor" in str(parameter.annotation))


@cache
def _signatures(func: Any) -> list[Signature]:
    """The longest first. A function that is written in C has none, but PyTorch lists a twin.

    The twin often lacks the last arguments, which the schemas of ATen's op of that name have.
    """
    if inspect.isfunction(func):
        with suppress(ValueError):  # it only wraps one that is written in C, as Tensor.pow does
            return [inspect.signature(func)]
    twin = inspect.signature(get_testing_overrides()[func])
    longer = sorted(_extended(twin, func.__name__), key=lambda own: -len(own.parameters))
    return [*longer, twin]


def _extended(twin: Signature, name: str) -> Iterator[Signature]:
    first = [own for own in twin.parameters.values() if own.name != "out"]
    out = [Parameter("out", Parameter.KEYWORD_ONLY, default=None)] * ("out" in twin.parameters)
    for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
        further = [
            Parameter(
                own.name,
                Parameter.KEYWORD_ONLY if own.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=own.default_value if own.has_default_value() else Parameter.empty,
                annotation=own.type,
            )
            for place, own in enumerate(schema.arguments)
            if (place >= len(first) or own.kwarg_only) and own.name not in twin.parameters
        ]
        if further and not any(own.is_out for own in schema.arguments):
            with suppress(ValueError):  # an overload that does not begin as the twin does
                yield Signature([*first, *further, *out])
