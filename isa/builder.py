"""The public way to write a program by hand."""

import re
from dataclasses import dataclass, field
from typing import Any

from npusim.base.errors import ArgumentError, shown, unknown
from npusim.base.files import PathLike

from .chip import Chip
from .chipfile import load_chip
from .code import Code, Kernel
from .dtypes import Array
from .instructions import SyncAll
from .memory import BUFFERS, Address
from .program import Program
from .spec import TensorSpec
from .user_core import UserCore

TENSOR_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")


@dataclass
class KernelBuilder:
    chip: Chip
    name: str
    unit: str
    layer: str = ""
    macs: int | None = None
    tiling: dict[str, Any] = field(default_factory=dict)
    cores: list[UserCore] = field(default_factory=list)

    def core(self) -> UserCore:
        """Add a core to the kernel."""
        available = getattr(self.chip, self.unit).cores
        if len(self.cores) == available:
            raise ArgumentError(f"{self.chip.name} has only {available} {self.unit} cores")
        self.cores.append(UserCore(self.chip))
        return self.cores[-1]


class Builder:
    """Declare tensors, add kernels, emit each core's instructions, then `build`."""

    def __init__(self, chip: PathLike | Chip = "ascend910b2") -> None:
        self.chip = load_chip(chip)
        self._tensors: dict[str, TensorSpec] = {}
        self._inputs: list[str] = []
        self._outputs: list[str | None] = []
        self._constants: dict[str, Array] = {}
        self._kernels: list[KernelBuilder] = []

    def workspace(self, name: str, spec: TensorSpec) -> Address:
        """Declare a GM tensor that only the program sees."""
        if not isinstance(name, str) or not TENSOR_NAME.fullmatch(name) or name.lower() in BUFFERS:
            raise ArgumentError(
                f"a tensor is named {shown(name)}, but names are letters, digits, _ and ., "
                f"and none of {', '.join(filter(TENSOR_NAME.fullmatch, BUFFERS))}"
            )
        if name in self._tensors:
            raise ArgumentError(f"there is already a tensor named {name}")
        if not isinstance(spec, TensorSpec):
            raise ArgumentError(f"spec is {shown(spec)}, but must be a TensorSpec")
        self._tensors[name] = spec
        return Address(name)

    def input(self, name: str, spec: TensorSpec) -> Address:
        """Declare the next array that `run` takes."""
        address = self.workspace(name, spec)
        self._inputs.append(name)
        return address

    def output(self, name: str, spec: TensorSpec) -> Address:
        """Declare the next array that `run` returns."""
        address = self.workspace(name, spec)
        self._outputs.append(name)
        return address

    def kernel(self, name: str, unit: str) -> KernelBuilder:
        """Add a kernel for the "cube" or the "vector" cores."""
        if unit not in ("cube", "vector"):
            raise unknown("unit", unit, ("cube", "vector"))
        self._kernels.append(KernelBuilder(self.chip, str(name), unit))
        return self._kernels[-1]

    def build(self) -> Program:
        kernels = tuple(_kernel(kernel, self._tensors) for kernel in self._kernels)
        tensors = dict(self._tensors)
        return Program(
            self.chip,
            tensors,
            tuple(self._inputs),
            tuple(self._outputs),
            kernels,
            constants=dict(self._constants),
        )


def _kernel(kernel: KernelBuilder, tensors: dict[str, TensorSpec]) -> Kernel:
    if not kernel.cores:
        raise ArgumentError(f"kernel {shown(kernel.name)} has no core; add one")
    streams, origins = [], []
    used: set[str] = set()
    for core in kernel.cores:
        unclaimed = set(core._unclaimed_places())
        streams.append([x for i, x in enumerate(core.stream) if i not in unclaimed])
        origins.append([x for i, x in enumerate(core.origins) if i not in unclaimed])
        for instruction in core.stream:
            ends = (getattr(instruction, name, None) for name in ("src", "dst", "index"))
            used.update(end.space for end in ends if isinstance(end, Address))
    code = Code(
        kernel.name,
        kernel.unit,
        len(streams),
        streams.__getitem__,
        lambda: [[index] for index in range(len(streams))],
        kernel.macs,
        kernel.tiling,
        origins=origins,
        syncs=any(isinstance(x, SyncAll) for stream in streams for x in stream),
    )
    return Kernel(code, {name: name for name in tensors if name in used}, kernel.layer)
