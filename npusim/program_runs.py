"""Running a program: its checks, its time and its numbers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from npusim.base import limits
from npusim.base.errors import ArgumentError, unknown
from npusim.cautions import warn_if_slow, warn_of_overflow
from npusim.isa.chip import Chip
from npusim.isa.code import require_hbm
from npusim.isa.dtypes import Array
from npusim.isa.program import Program
from npusim.isa.sections import Pipeline
from npusim.isa.spec import TensorSpec
from npusim.machine.checker import faults, misfits, require_clean
from npusim.machine.executor import Outputs, execute, require_host_memory
from npusim.machine.placing import Placement, Timed
from npusim.machine.timing import require_steps, time_passes
from npusim.ops.kernels.tensor import Tensor
from npusim.ops.operators.arguments import flag
from npusim.ops.operators.op import Op, spec_of
from npusim.progress import progress
from npusim.traces import Result
from npusim.values import fetched

_NAMED_INPUTS = 4


class Options(NamedTuple):
    warm: bool
    check: bool | None
    exact: bool
    expects_nan: bool = False  # the ops spell out a NaN or an inf, so one is no overflow


def read_options(l2: str, check: bool | None, exact: bool) -> Options:
    require_l2(l2)
    return Options(l2 == "warm", check, flag("exact", exact))


def require_runnable(program: Program, chip: Chip, options: Options, numbers: bool) -> None:
    require_steps(program, whole=numbers or options.exact or bool(options.check))
    require_hbm(program, chip)
    if options.check or (options.check is None and not program.lowered):
        require_clean(faults(program, chip))
    elif not program.lowered or chip != program.chip:
        require_clean(misfits(program, chip))
    if numbers:
        require_host_memory(program)


def run_program(
    program: Program, arrays: Sequence[Array] | None, chip: Chip, options: Options
) -> Result:
    """With collectives, every rank runs it on the same arrays, and the outputs are rank 0's."""
    require_runnable(program, chip, options, numbers=arrays is not None)
    inputs = described(zip(program.input_names, program.inputs, strict=True))
    result = Result(chip, placed([program], Pipeline(), chip, options).schedule(), _inputs=inputs)
    if arrays is None:
        return result
    require_few_chips(result.chips)
    outputs = numbers_of(result, [program] * result.chips, [arrays] * result.chips, options)
    return replace(result, outputs=outputs[0])


def placed(
    programs: Sequence[Program], pipeline: Pipeline, chip: Chip, options: Options
) -> Placement:
    """Each stage's program timed, and all in one schedule."""
    rounds, stages = min(pipeline.micro_batches, 2), []
    with progress("timing", rounds * sum(len(own.kernels) for own in programs)) as advance:
        for program in programs:
            timed = time_passes(program, chip, options.warm, advance, options.exact, rounds)
            stages.append(Timed(program, *timed))
    return Placement(stages, pipeline, chip)


def require_few_chips(chips: int) -> None:
    if chips > limits.CHIPS_WITH_NUMBERS:
        raise ArgumentError(
            f"the numbers would be computed on {chips:,} chips; the limit is "
            f"{limits.CHIPS_WITH_NUMBERS}. Leave the values out for the timing alone"
        )


def numbers_of(
    timed: Result, programs: Sequence[Program], arrays: Sequence[Sequence[Array]], options: Options
) -> list[Outputs]:
    """From a program and its inputs for each rank."""
    require_host_memory(*programs)
    for program in {id(own): own for own in programs}.values():
        require_steps(program)
    warn_if_slow(timed._schedule.listed)
    cores = sum(kernel.cores for program in programs for kernel in program.kernels)
    with progress("computing", cores) as advance:
        outputs = execute(programs, timed.chip, arrays, advance)
    if not options.expects_nan:
        warn_of_overflow(programs[-1], arrays[-1], outputs[-1])
    return outputs


def arrays_for(program: Program, inputs: Sequence[Any]) -> Sequence[Array] | None:
    """The inputs if they are values, or None for a timing-only run."""
    names = program.input_names
    if not inputs:
        return None if names else ()
    if len(inputs) != len(names):
        raise ArgumentError(
            f"the program takes {len(names)} inputs ({', '.join(names)}), not {len(inputs)}"
        )
    if len({isinstance(value, TensorSpec) for value in inputs}) > 1:
        raise ArgumentError(
            "the inputs mix arrays and TensorSpecs; give only arrays for numbers, or only specs "
            "for timing"
        )
    for name, value, spec in zip(names, inputs, program.inputs, strict=True):
        given = spec_of(name, value)
        if (given.storage_shape, given.dtype) != (spec.storage_shape, spec.dtype):
            hint = "; npusim.isa.pack converts to fractal formats" if spec.is_fractal else ""
            raise ArgumentError(
                f"{name} is {given.dtype} {given.storage_shape}, but the program takes "
                f"{spec.dtype} {spec.storage_shape}{hint}"
            )
    return None if isinstance(inputs[0], TensorSpec) else [np.asarray(value) for value in inputs]


def verify_inputs(op: Op, specs: Sequence[Any], arrays: Sequence[Any]) -> None:
    for place, condition in op.requires(*specs).items():
        condition.verify(fetched(np.asarray(arrays[place]), Tensor("", specs[place])))


def described(inputs: Iterable[tuple[str, TensorSpec]]) -> str:
    words = [
        f"{name}: {'×'.join(map(str, spec.shape)) or 'a number'} {spec.dtype}"
        for name, spec in islice(inputs, _NAMED_INPUTS + 1)
    ]
    return ", ".join(words[:_NAMED_INPUTS] + ["..."] * (len(words) > _NAMED_INPUTS))


def require_l2(l2: object) -> None:
    if l2 not in ("cold", "warm"):
        raise unknown("l2 state", l2, ("cold", "warm"))
