"""Network: ops with the specs of their inputs, in the order in which they run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npusim.isa import limits
from npusim.isa.errors import ArgumentError, in_layer, shown
from npusim.isa.spec import TensorSpec
from npusim.ops.op import Op, input_specs


class Layer(NamedTuple):
    name: str
    op: Op
    specs: tuple[TensorSpec, ...]


@dataclass(frozen=True, init=False, repr=False)
class Network:
    """`layers` are (name, op, specs) or (op, specs), in the order in which they run.

    With `fractal`, the activations between layers stay in NC1HWC0 and the weights in FRACTAL_Z, on
    chips whose cube takes those. `skipped` counts the ops of the model that are not simulated.
    """

    layers: tuple[Layer, ...]
    name: str
    fractal: bool
    skipped: Mapping[str, int] = field(compare=False)
    # Loads the network again, with another batch or type.
    _reload: Callable[..., "Network"] | None = field(default=None, compare=False)

    def __init__(
        self,
        layers: Iterable[Sequence[Any]],
        name: str = "network",
        *,
        fractal: bool = False,
        skipped: Mapping[str, int] | None = None,
    ) -> None:
        if isinstance(layers, str) or not isinstance(layers, Iterable):
            raise ArgumentError(
                f"layers is {shown(layers)}, but must be a list of (name, op, specs)"
            )
        checked = tuple(_layer(index, layer) for index, layer in enumerate(layers))
        vars(self).update(
            layers=checked, name=str(name), fractal=bool(fractal), skipped=dict(skipped or {})
        )

    def __repr__(self) -> str:
        return f"<Network {self.name}: {len(self.layers)} ops>"


def _layer(index: int, entry: object) -> Layer:
    if index >= 3 * limits.LAYERS:
        raise ArgumentError(f"a network has at most {3 * limits.LAYERS:,} ops")
    parts = list(entry) if isinstance(entry, tuple | list) else []
    if parts and isinstance(parts[0], Op):
        parts.insert(0, f"layer{index}")
    if len(parts) != 3 or not isinstance(parts[2], tuple | list):
        raise ArgumentError(
            f"layer {index} is {shown(entry)}, but must be (name, op, specs) or (op, specs)"
        )
    with in_layer(parts[0]):
        return Layer(str(parts[0]), parts[1], input_specs(parts[1], parts[2]))
