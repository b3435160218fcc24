"""PyTorch ops that are bound to ops of ours or of the user's."""

from collections.abc import Callable
from typing import Any

import torch

from npusim.base.errors import ArgumentError, shown
from npusim.ops.operators.op import Op, Value

from .bound_functions import FUNCTIONS, is_function
from .site import BOUND, Rule, Site


def bind(torch_op: Any, op: Op | Callable[..., Op] | None) -> None:
    is_op = isinstance(op, Op) or callable(op) and (not isinstance(op, type) or issubclass(op, Op))
    if op is not None and (not is_op or is_function(op)):
        raise ArgumentError(f"op is {shown(op)}, but must be an op, or a function that gives one")
    table, key = (FUNCTIONS, torch_op) if is_function(torch_op) else (BOUND, _packet(torch_op))
    if op is None:
        table.pop(key, None)
    else:
        table[key] = op if table is FUNCTIONS else _rule(key, op)


def _rule(packet: Any, op: Op | Callable[..., Op]) -> Rule:
    def rule(site: Site, *given: Any) -> Any:
        schema = getattr(packet, site.overload)._schema
        pairs = list(zip(schema.arguments, given, strict=True))
        tensors = [value for argument, value in pairs if "Tensor" in str(argument.type)]
        others = {a.name: value for a, value in pairs if "Tensor" not in str(a.type)}
        defaults = {a.name: a.default_value for a, _ in pairs if a.has_default_value()}
        changed = [name for name, value in others.items() if defaults.get(name, ...) != value]
        if isinstance(op, Op) and changed:
            raise ArgumentError(
                f"{packet} also takes {', '.join(changed)}; bind it to a function that makes the "
                "op from those"
            )
        made = op if isinstance(op, Op) else op(*others.values())
        if not isinstance(made, Op):
            raise ArgumentError(f"the function bound to {packet} gives {shown(made)}, not an op")
        flat = [v for value in tensors for v in (value if isinstance(value, list) else [value])]
        return _as_pytorch_has_them(packet, made, site, site.draft.apply(made, *flat))

    return rule


def _as_pytorch_has_them(packet: Any, op: Op, site: Site, found: Any) -> list[Value]:
    values = [value for value in found if value][: len(site.specs)]
    ours, theirs = ([f"{x.dtype} {x.shape}" for x in xs] for xs in (values, site.specs))
    if ours != theirs:
        raise ArgumentError(
            f"{op.label} gives {', '.join(ours)}, but {packet} gives {', '.join(theirs)}"
        )
    return values


def _packet(torch_op: Any) -> Any:
    found = getattr(torch_op, "_opoverload", torch_op)  # what torch.library.custom_op gives
    if isinstance(found, str) and "::" in found:
        namespace, _, name = found.partition("::")
        found = getattr(getattr(torch.ops, namespace), name, None)
    found = getattr(found, "overloadpacket", found)
    if not isinstance(found, torch._ops.OpOverloadPacket):
        raise ArgumentError(
            f"torch_op is {shown(torch_op)}, but must be a function of torch's, such as "
            'F.cross_entropy, or an op that torch.library defines, such as "mine::softmax"'
        )
    return found
