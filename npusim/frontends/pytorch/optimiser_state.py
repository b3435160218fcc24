"""Where a torch.optim instance keeps what goes on from step to step."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch


class Slot(NamedTuple):
    holder: Any
    key: Any
    value: Any  # a tensor or a number


def slots_of(optimizer: Any, parameters: Mapping[int, str]) -> dict[str, Slot]:
    """Its tensors and numbers, by the names that a network gives them. `parameters` is by id."""
    seen: set[int] = set(parameters)

    def within(name: str, holder: Any) -> Iterator[tuple[str, Slot]]:
        if id(holder) in seen:
            return
        seen.add(id(holder))
        if isinstance(holder, torch.optim.Optimizer):
            yield from within(name, holder.state)
            for number, group in enumerate(holder.param_groups):
                yield from within(f"{name}.group{number}", group)
            seen.add(id(holder.defaults))
            holder = vars(holder)
        entries = holder.items() if isinstance(holder, dict) else enumerate(holder)
        for key, value in entries:
            own = f"{name}.{parameters.get(id(key), 'other') if torch.is_tensor(key) else key}"
            if isinstance(value, dict | list | torch.optim.Optimizer):
                yield from within(own, value)
            elif isinstance(value, torch.Tensor | int | float) and id(value) not in parameters:
                yield own, Slot(holder, key, value)

    return dict(within("optimizer", optimizer))


def all_of(optimizer: Any) -> list[Any]:
    """It, and those that it wraps."""
    inner = (x for x in vars(optimizer).values() if isinstance(x, torch.optim.Optimizer))
    return [optimizer, *(deeper for own in inner for deeper in all_of(own))]
