"""PyTorch ops that are bound to ops of ours or of the user's."""

from collections.abc import Callable
from typing import Any

import torch

from npusim.base.errors import ArgumentError, shown
from npusim.ops.operators.op import Op, Value

from .site import Rule, Site

BOUND: dict[Any, Rule] = {}  # by the overload packet


def bind(torch_op: Any, op: Op | Callable[..., Op] | None) -> None:
    packet = _packet(torch_op)
    if op is None:
        BOUND.pop(packet, None)
        return
    if not callable(op) or isinstance(op, type) and not issubclass(op, Op):
        raise ArgumentError(f"op is {shown(op)}, but must be an op, or a function that gives one")

    def rule(site: Site, *given: Any) -> Any:
        schema = getattr(packet, site.overload)._schema
        pairs = list(zip(schema.arguments, given, strict=True))
        tensors = [value for argument, value in pairs if "Tensor" in str(argument.type)]
        others = {a.name: value for a, value in pairs if "Tensor" not in str(a.type)}
        if isinstance(op, Op) and others:
            raise ArgumentError(
                f"{packet} also takes {', '.join(others)}; bind it to a function that makes the op "
                "from those"
            )
        made = op if isinstance(op, Op) else op(*others.values())
        if not isinstance(made, Op):
            raise ArgumentError(f"the function bound to {packet} gives {shown(made)}, not an op")
        flat = [v for value in tensors for v in (value if isinstance(value, list) else [value])]
        return _as_pytorch_has_them(packet, made, site, site.draft.apply(made, *flat))

    BOUND[packet] = rule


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
            f"torch_op is {shown(torch_op)}, but must be an op that torch.library defines, such as "
            'torch.ops.mine.softmax or "mine::softmax"'
        )
    return found
