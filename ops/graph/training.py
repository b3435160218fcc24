"""The end of a training step: its gradients as outputs, and the optimiser's updates."""

from collections.abc import Mapping, Sequence
from typing import Any

from npusim.base.errors import unknown
from npusim.isa.spec import TensorSpec

from ..operators.op import Value
from ..operators.optimisers import ApplyAdamW, ApplyMomentum, CountStep, Optimiser
from .anatomy import module_of
from .draft import Draft

OPTIMISERS: dict[str, Optimiser] = {"sgd": ApplyMomentum(), "adamw": ApplyAdamW()}


def optimiser_named(name: object) -> Optimiser | None:
    if name is None or isinstance(name, str) and name.lower() == "none":
        return None
    if not isinstance(name, str) or name.lower() not in OPTIMISERS:
        raise unknown("optimizer", name, [*OPTIMISERS, "none"])
    return OPTIMISERS[name.lower()]


def note_step(draft: Draft, gradients: Mapping[str, Value], changed: Mapping[str, str]) -> None:
    """What the backward pass leaves, before any optimiser: the recipe's passes start from that."""
    draft.anatomy = draft.anatomy._replace(
        gradients={name: gradient.name for name, gradient in gradients.items()},
        carried={name: new for name, new in changed.items() if name not in draft.anatomy.data},
    )


def finish_step(
    draft: Draft,
    gradients: Mapping[str, Value],
    optimisers: Mapping[str, Optimiser | None],
    buffers: Sequence[str],
) -> None:
    """Name the gradients as outputs, and update each parameter that has an optimiser."""
    changed = {name: draft.outputs.pop(name) for name in buffers}
    draft.outputs |= {f"grad.{name}": gradient.name for name, gradient in gradients.items()}
    clocks: dict[CountStep, list[Any]] = {}
    for name, gradient in gradients.items():
        if optimiser := optimisers.get(name):
            clock = optimiser.clock
            if clock and clock not in clocks:
                clocks[clock] = _tick(draft, clock, len(clocks))
            weight = draft.value(changed.pop(name, name))  # the forward pass may have changed it
            _update(draft, optimiser, name, weight, gradient, clocks[clock] if clock else [])
    draft.outputs |= changed
    draft.prune()


def _tick(draft: Draft, clock: CountStep, number: int) -> list[Any]:
    name = f"optimizer.step{number or ''}"
    with draft.within("optimizer", "optimizer"):
        ticked = [value for value in clock(draft.tensor(TensorSpec((), "float32"), name)) if value]
    draft.state[name] = ticked[0].name
    return ticked


def _update(
    draft: Draft,
    optimiser: Optimiser,
    name: str,
    weight: Value,
    gradient: Value,
    ticked: Sequence[Value],
) -> None:
    state = [draft.tensor(weight.spec, f"optimizer.{name}.{kind}") for kind in optimiser.state]
    if name in draft.orders:
        draft.orders |= {old.name: draft.orders[name] for old in state}
    with draft.within(module_of(name), "optimizer"):
        new_weight, *new_state = optimiser(weight, gradient, *state, *ticked)
    draft.outputs[name] = new_weight.name
    draft.state |= {old.name: new.name for old, new in zip(state, new_state, strict=False)}
