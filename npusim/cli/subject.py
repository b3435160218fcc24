"""What `run` and `debug` work on: an op, a program or a network, with its inputs."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from npusim.base.errors import ArgumentError, unknown
from npusim.base.files import files_read
from npusim.frontends.loading import NAMES
from npusim.isa.chip import Chip
from npusim.isa.dtypes import Array
from npusim.isa.program import Program
from npusim.isa.spec import TensorSpec
from npusim.ops.graph.network import Network
from npusim.ops.operators.op import Op
from npusim.routing import Problem
from npusim.running import DEFAULT_CHIP, lower_problem, problem_of

from . import options, workloads

Workload = Annotated[
    str,
    Argument(
        help="A built-in network; a config.json; a .csv, .onnx, .json or .npu file; or an op."
    ),
]
Inputs = Annotated[
    list[str] | None,
    Argument(help="For an op or a program: shapes such as 8x64x56x56, or .npy files."),
]


@dataclass(frozen=True)
class RunOptions:
    l2: options.L2 = "cold"
    exact: options.Exact = False
    arguments: Annotated[
        list[str] | None,
        Option("--arg", metavar="KEY=VALUE", help="An op's argument, such as stride=2."),
    ] = None
    route: options.Route = None
    tiling: options.Tiling = None
    no_check: Annotated[bool, Option("--no-check", help="Run a program even if it has races.")] = (
        False
    )

    @property
    def check(self) -> bool | None:
        return False if self.no_check else None


class Subject(NamedTuple):
    workload: Op | Program | Network
    chip: Chip
    how: RunOptions
    given: list[tuple[TensorSpec, Array | None]]
    files: list[Path]  # of the inputs
    sources: list[Path]  # all that was read

    @property
    def choices(self) -> dict[str, Any]:
        """The `route` and `tiling` arguments."""
        route, tiling = workloads.route_from(self.how.route), workloads.tiling_from(self.how.tiling)
        return {"route": route, "tiling": tiling}

    def problem(self, chip: Chip) -> Problem:
        """If it is an op."""
        assert isinstance(self.workload, Op)
        specs, (route, tiling) = [spec for spec, _ in self.given], self.choices.values()
        return problem_of(self.workload, specs, chip, route, tiling, self.how.l2, self.how.exact)

    def prepared(self, chip: Chip) -> Program | Network:
        """With an op lowered."""
        return lower_problem(self.problem(chip)) if isinstance(self.workload, Op) else self.workload

    def arrays(self, program: Program, numbers: bool) -> list[Array]:
        """With `numbers`, random ones stand in for shapes."""
        given, taken = (
            [s.shape for s in own] for own in ((s for s, _ in self.given), program.inputs)
        )
        if given and given != taken:
            raise ArgumentError(f"the inputs have shapes {given}, but the program takes {taken}")
        arrays = [array for _, array in self.given] or [None] * len(taken)
        return workloads.input_arrays(program, arrays, numbers)


def kind_of(workload: str) -> str:
    if workload.lower() in workloads.OPS:
        return "an op"
    return "a program" if workloads.is_program(workload) else "a network"


def load_subject(
    workload: str,
    inputs: list[str] | None,
    target: options.ChipOptions,
    network: options.NetworkOptions,
    how: RunOptions,
) -> Subject:
    kind = kind_of(workload)
    if kind != "an op":
        refuse(kind, {"--arg": how.arguments})
    if kind == "a program":
        refuse(kind, {"--route": how.route, "--tiling": how.tiling})
    if kind == "a network":
        _require_known(workload)
    refuse(kind, {"an input": inputs} if kind == "a network" else network.given())
    with files_read() as sources:
        loaded: Op | Program | Network = (
            network.load(workload)
            if kind == "a network"
            else workloads.op_or_program(workload, how.arguments)
        )
        chip = target.load(loaded.chip if isinstance(loaded, Program) else DEFAULT_CHIP)
    given = [workloads.read_input(word, network.dtype) for word in inputs or ()]
    pairs = zip(inputs or (), given, strict=True)
    files = [workloads.file_of(word) for word, (_, array) in pairs if array is not None]
    return Subject(loaded, chip, how, given, files, sources + files)


def refuse(kind: str, given: dict[str, object]) -> None:
    for name in (name for name, value in given.items() if value):
        raise ArgumentError(f"{name} does not apply to {kind}; leave it out")


def _require_known(workload: str) -> None:
    is_name = workload.isidentifier() and not os.path.exists(workload)
    if is_name and workload.lower() not in NAMES:
        raise unknown("workload", workload, [*NAMES, *workloads.OPS])
