"""A program in the making: its tensors, and the kernels launched on them so far."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from npusim.isa.chip import Chip
from npusim.isa.errors import ArgumentError
from npusim.isa.program import Code, Kernel, require_fits
from npusim.isa.spec import TensorSpec, logical_shape

from .cube.plan import Wishes


class Tensor(NamedTuple):
    name: str
    spec: TensorSpec

    @property
    def shape(self) -> tuple[int, ...]:
        """Channels first, whatever the format."""
        return logical_shape(self.spec)

    @property
    def dtype(self) -> str:
        return self.spec.dtype

    @property
    def is_empty(self) -> bool:
        return prod(self.spec.shape) == 0

    def view(self, shape: Sequence[int], format: str | None = None) -> "Tensor":
        """The same bytes under another plain shape."""
        return Tensor(self.name, TensorSpec(tuple(shape), self.dtype, format))


class Graph:
    def __init__(self, chip: Chip, route: str | None, wishes: Wishes) -> None:
        self.chip, self.route, self.wishes = chip, route, wishes
        self.tensors: dict[str, TensorSpec] = {}
        self.kernels: list[Kernel] = []

    def has(self, feature: str) -> bool:
        return feature in self.chip.features

    def new(self, spec: TensorSpec, name: str = "") -> Tensor:
        require_fits(f"{name or 'a tensor'} of shape {spec.shape}", spec.nbytes, self.chip)
        name = name or f"t{len(self.tensors)}"
        self.tensors[name] = spec
        return Tensor(name, spec)

    def launch(self, code: Code, **tensors: Tensor) -> None:
        self.kernels.append(Kernel(code, {local: tensor.name for local, tensor in tensors.items()}))

    def regroup(self, weight: Tensor, groups: int) -> Tensor:
        """A FRACTAL_Z input whose spec does not give its groups has those of the op."""
        old = weight.spec
        if old.groups not in (1, groups):
            raise ArgumentError(
                f"{weight.name} is packed for {old.groups} groups, but groups is {groups}"
            )
        if old.format == "FRACTAL_Z_C04" and groups > 1:
            raise ArgumentError(
                f"{weight.name} is FRACTAL_Z_C04, which has no groups; use FRACTAL_Z"
            )
        spec = TensorSpec(old.shape, old.dtype, old.format, groups=groups, c0=old.c0)
        if spec != old:
            self.tensors[weight.name] = spec
        return Tensor(weight.name, spec)
