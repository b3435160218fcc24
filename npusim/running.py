"""`lower`, `run` and `check`: from an op, a program or a network to a Result."""

from collections.abc import Mapping, Sequence
from dataclasses import Field, fields, is_dataclass, replace
from itertools import islice
from typing import Any

from npusim.base.collector import fewer_collections
from npusim.base.errors import ArgumentError, shown
from npusim.base.files import PathLike
from npusim.cautions import asks_for_nan
from npusim.isa.chip import Chip
from npusim.isa.chipfile import load_chip
from npusim.isa.program import Program
from npusim.isa.spec import TensorSpec
from npusim.machine.checker import MOST_FINDINGS, faults
from npusim.machine.findings import Finding
from npusim.machine.timing import require_steps
from npusim.network_runs import run_network, values_in
from npusim.ops.graph.choices import choice_for
from npusim.ops.graph.network import Network, choices_for
from npusim.ops.operators.arguments import flag
from npusim.ops.operators.op import Op, input_specs
from npusim.ops.operators.tile_op import TileOp
from npusim.program_runs import (
    arrays_for,
    read_options,
    run_program,
    verify_inputs,
)
from npusim.routing import Problem
from npusim.traces import Result

DEFAULT_CHIP = "ascend910b2"


@fewer_collections()
def lower(
    op: Op,
    *specs: TensorSpec,
    chip: PathLike | Chip = DEFAULT_CHIP,
    route: object = None,
    tiling: object = None,
) -> Program:
    """The program that computes `op` on `chip` for inputs of these specs.

    `route` forces a route of a convolution's backward: a name, "fastest", or a dict with those for
    "dx" and "dw". `tiling` bounds the tiles of the cube kernels, with any of the keys m, n, k,
    k_l1, resident, split_k and cores, which may also stand under "dx" and "dw"; or gives a TileOp's
    sizes; or is "tuned".
    """
    return lower_problem(problem_of(op, specs, load_chip(chip), route, tiling))


def problem_of(
    op: Op,
    inputs: Sequence[Any],
    chip: Chip,
    route: object,
    tiling: object,
    l2: str = "cold",
    exact: bool = False,
) -> Problem:
    specs = input_specs(op, inputs)
    return Problem(op, specs, chip, choice_for(op, route, tiling), l2 == "warm", exact)


def lower_problem(problem: Problem) -> Program:
    program, op, tiling = problem.lowered(), problem.op, problem.choice.tiling
    is_bound = isinstance(tiling, Mapping) and any(tiling.values()) and not isinstance(op, TileOp)
    if is_bound and all(kernel.code.unit == "vector" for kernel in program.kernels):
        raise ArgumentError(
            f"tiling is {shown(tiling)}, but {type(op).__name__} runs no cube kernel here"
        )
    return program


@fewer_collections()
def run(
    workload: Op | Program | Network,
    *inputs: Any,
    chip: PathLike | Chip | None = None,
    l2: str = "cold",
    route: object = None,
    tiling: object = None,
    check: bool | None = None,
    exact: bool = False,
) -> Result:
    """Simulate an op, a program or a network.

    Arrays give numbers and timing; specs, or a program alone, give the same timing and no numbers.
    A network takes its values as one dict, and `route` and `tiling` as one value or by layer.
    `chip` defaults to a program's own, else to ascend910b2. `l2="warm"` starts with the tensors in
    L2. `check` defaults to on for hand-written and loaded programs. `exact` times every iteration
    of every loop, with no skipping ahead.
    """
    options, target = read_options(l2, check, exact), chip_for(workload, chip, route, tiling)
    if isinstance(workload, Program):
        return run_program(workload, arrays_for(workload, inputs), target, options)
    if isinstance(workload, Network):
        choices = choices_for(workload, route, tiling)
        return run_network(workload, values_in(inputs), target, options, choices)
    problem = problem_of(workload, inputs, target, route, tiling, l2, exact)
    program = lower_problem(problem)
    given = [value for value in inputs if value is not None]
    timing_only = all(isinstance(value, TensorSpec) for value in given)
    arrays = arrays_for(program, () if timing_only else given)
    if not timing_only:
        verify_inputs(workload, problem.specs, inputs)
    options = options._replace(expects_nan=asks_for_nan([workload]))
    return of_op(run_program(program, arrays, target, options), problem)


def chip_for(workload: object, chip: PathLike | Chip | None, route: object, tiling: object) -> Chip:
    """The one that it runs on, if it is a workload that takes those arguments."""
    if isinstance(workload, Program):
        if route is not None or tiling is not None:
            raise ArgumentError("a program is already lowered; give route and tiling to `lower`")
        return workload.chip if chip is None else load_chip(chip)
    if not isinstance(workload, Op | Network):
        raise ArgumentError(
            f"the workload is {shown(workload)}, but must be an op, a Program or a Network (see "
            "load_network)"
        )
    return load_chip(DEFAULT_CHIP if chip is None else chip)


@fewer_collections()
def timing_of(program: Program, chip: Chip, l2: str, check: bool | None, exact: bool) -> Result:
    """With no numbers even if it takes no inputs, where `run` would compute them."""
    return run_program(program, None, chip, read_options(l2, check, exact))


def of_op(result: Result, problem: Problem) -> Result:
    """Named by the op, with the arguments that are not its defaults."""
    op = problem.op
    arguments: Sequence[Field[Any]] = fields(op) if is_dataclass(op) else ()
    given = (
        f"{field.name}={getattr(op, field.name)!r}"
        for field in arguments
        if getattr(op, field.name) != field.default
    )
    title = f"{type(op).__name__}({', '.join(given)})"
    return replace(result, _op=title, _routes=problem.routes if op._routed else None)


def check(
    program: Program, chip: PathLike | Chip | None = None, strict: bool = False
) -> list[Finding]:
    """The program's races, deadlocks and other faults, up to 20. Empty if it has none.

    With `strict`, also what the simulator runs but the hardware would not.
    """
    if not isinstance(program, Program):
        raise ArgumentError(f"program is {shown(program)}, but must be a Program")
    require_steps(program)
    target = program.chip if chip is None else load_chip(chip)
    return list(islice(faults(program, target, flag("strict", strict)), MOST_FINDINGS))
