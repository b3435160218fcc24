"""The kernels measured on silicon, and running one of them on the simulator."""

import csv
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import npusim
from npusim import TensorSpec, ops
from npusim.traces import KernelResult

CUBE_KERNELS = ("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter", "MatMul")


class Row(NamedTuple):
    chip: str
    kernel: str
    cores: int
    l2: str
    op: Any
    specs: tuple[TensorSpec, ...]
    time_us: float
    busy_us: dict[str, float]

    @property
    def unit(self) -> str:
        return "cube" if self.kernel in CUBE_KERNELS else "vector"

    def simulate(self, changes: Mapping[str, float] | None = None) -> KernelResult:
        chip = npusim.load_chip(self.chip).replace(
            {**(changes or {}), f"{self.unit}.cores": self.cores}
        )
        result = npusim.run(self.op, *self.specs, chip=chip, l2=self.l2)
        (kernel,) = (kernel for kernel in result.kernels if kernel.name == self.kernel)
        return kernel


def rows() -> list[Row]:
    with (Path(__file__).parent / "silicon" / "kernels.csv").open(newline="") as file:
        return [
            Row(
                line["chip"],
                line["kernel"],
                int(line["cores"]),
                line["l2"],
                getattr(ops, line["op"])(**json.loads(line["args"])),
                tuple(TensorSpec(*spec) for spec in json.loads(line["inputs"])),
                float(line["time_us"]),
                {
                    key[5:-3]: float(value)
                    for key, value in line.items()
                    if key.startswith("busy_") and value
                },
            )
            for line in csv.DictReader(file)
        ]


def busy_us(kernel: KernelResult, pipe: str) -> float:
    return kernel.busy[pipe] * kernel.time_us / kernel.cycles


def error_text(errors: Sequence[float]) -> str:
    """Median / mean of the absolute errors."""
    return f"{np.median(np.abs(errors)):.1%} / {np.mean(np.abs(errors)):.1%}" if errors else ""
