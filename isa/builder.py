"""The public way to write a program by hand."""

import re
from dataclasses import dataclass, field
from typing import Any

from npusim.base.errors import ArgumentError, shown, unknown
from npusim.base.files import PathLike

from .chip import Chip, vectors_per_cube
from .chipfile import load_chip
from .code import Code, Kernel, require_hbm
from .control_flow import require_structure
from .dtypes import Array
from .instructions import Control, CrossFlag, SyncAll
from .memory import BUFFERS, Address
from .plan import Written
from .program import Program
from .spec import TensorSpec
from .user_core import UserCore

TENSOR_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_UNITS = ("cube", "vector", "mix")


@dataclass
class KernelBuilder:
    chip: Chip
    name: str
    unit: str
    layer: str = ""
    route: str | None = None
    macs: int | None = None
    tiling: dict[str, Any] = field(default_factory=dict)
    cores: list[UserCore] = field(default_factory=list)
    vectors: int = 0  # in each group of a mix kernel

    def core(self) -> UserCore:
        """Add a core. In a mix kernel, each cube core comes before its vector cores."""
        groups, member = divmod(len(self.cores), 1 + self.vectors)
        unit = self.unit if self.unit != "mix" else "vector" if member else "cube"
        used = groups * self.vectors + member - 1 if member else groups
        available = getattr(self.chip, unit).cores
        if used == available:
            raise ArgumentError(f"{self.chip.name} has only {available} {unit} cores")
        self.cores.append(UserCore(self.chip))
        return self.cores[-1]

    def group(self) -> tuple[UserCore, ...]:
        """Add a cube core and its vector cores to a mix kernel."""
        if not self.vectors:
            raise ArgumentError(f'a {self.unit} kernel has no groups; use core(), or unit "mix"')
        return tuple(self.core() for _ in range(1 + self.vectors))


class Builder:
    """Declare tensors, add kernels, emit each core's instructions, then `build`."""

    def __init__(self, chip: PathLike | Chip = "ascend910b2") -> None:
        self.chip = load_chip(chip)
        self._tensors: dict[str, TensorSpec] = {}
        self._inputs: list[str] = []
        self._outputs: list[str | None] = []
        self._constants: dict[str, Array] = {}
        self._kernels: list[KernelBuilder | Kernel] = []  # a collective comes ready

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
        """Add a kernel for the "cube" cores, the "vector" cores, or a "mix" of both."""
        if unit not in _UNITS:
            raise unknown("unit", unit, _UNITS)
        if unit == "mix" and "coupled" in self.chip.features:
            raise ArgumentError(
                f'unit is mix, but each core of {self.chip.name} has all the pipes; use "cube"'
            )
        vectors = vectors_per_cube(self.chip) if unit == "mix" else 0
        kernel = KernelBuilder(self.chip, str(name), unit, vectors=vectors)
        self._kernels.append(kernel)
        return kernel

    def build(self) -> Program:
        kernels = tuple(
            own if isinstance(own, Kernel) else _kernel(own, self._tensors) for own in self._kernels
        )
        tensors = dict(self._tensors)
        program = Program(
            self.chip,
            tensors,
            tuple(self._inputs),
            tuple(self._outputs),
            kernels,
            constants=dict(self._constants),
        )
        require_hbm(program, self.chip)
        return program


def _kernel(kernel: KernelBuilder, tensors: dict[str, TensorSpec]) -> Kernel:
    if not kernel.cores:
        raise ArgumentError(f"kernel {shown(kernel.name)} has no core; add one")
    if len(kernel.cores) % (1 + kernel.vectors):
        raise ArgumentError(
            f"kernel {shown(kernel.name)} has {len(kernel.cores)} cores, but a mix kernel takes "
            f"whole groups of a cube core and {kernel.vectors} vector cores"
        )
    streams, origins = [], []
    used: set[str] = set()
    for core in kernel.cores:
        unclaimed = set(core._unclaimed_places())
        streams.append([x for i, x in enumerate(core.stream) if i not in unclaimed])
        origins.append([x for i, x in enumerate(core.origins) if i not in unclaimed])
        require_structure(core.stream, core.origins)
        for instruction in core.stream:
            ends = (getattr(instruction, name, None) for name in ("src", "dst", "index", "tensor"))
            used.update(end.space for end in ends if isinstance(end, Address))
    syncs = [x for stream in streams for x in stream if isinstance(x, SyncAll | CrossFlag)]
    code = Code(
        kernel.name,
        kernel.unit,
        len(streams),
        Written(streams, origins),
        kernel.macs,
        kernel.tiling,
        syncs=bool(syncs or kernel.vectors),
        vectors=kernel.vectors,
        flags_reach_all=any(isinstance(x, CrossFlag) and x.scope == "all" for x in syncs),
        reads_control=any(isinstance(x, Control) for stream in streams for x in set(stream)),
    )
    names = {name: name for name in tensors if name in used}
    return Kernel(code, names, kernel.layer, route=kernel.route)
