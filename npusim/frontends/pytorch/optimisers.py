"""A torch.optim instance as our update for each of the model's parameters."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch

from npusim import ops
from npusim.base.errors import ArgumentError, shown
from npusim.ops.graph.training import optimiser_named
from npusim.ops.operators.optimisers import Optimiser

_UPDATES: dict[Any, Any] = {
    torch.optim.SGD: ops.ApplyMomentum,
    torch.optim.Adam: ops.ApplyAdam,
    torch.optim.AdamW: ops.ApplyAdamW,
    torch.optim.RMSprop: ops.ApplyRMSProp,
}


def optimisers_of(optimizer: Any, parameters: Mapping[str, Any]) -> dict[str, Optimiser | None]:
    if not isinstance(optimizer, torch.optim.Optimizer):
        return dict.fromkeys(parameters, optimiser_named(optimizer))
    if type(optimizer) not in _UPDATES:
        raise ArgumentError(
            f"optimizer is {type(optimizer).__name__}, but must be one of torch.optim's "
            f"{', '.join(kind.__name__ for kind in _UPDATES)}; offload(step=True) runs any other"
        )
    names, found = {id(tensor): name for name, tensor in parameters.items()}, {}
    for group in optimizer.param_groups:
        kind = ops.ApplyAdamW if group.get("decoupled_weight_decay") else _UPDATES[type(optimizer)]
        options = group | dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        given = {field.name: options[field.name] for field in fields(kind)}
        update = kind(**{k: v.item() if torch.is_tensor(v) else v for k, v in given.items()})
        for tensor in group["params"]:
            if id(tensor) not in names:
                raise ArgumentError(
                    f"the optimizer has a parameter of shape {shown(tuple(tensor.shape))} that is "
                    "not the model's; give it model.parameters()"
                )
            found[names[id(tensor)]] = update
    return found
