"""Running a program: its checks, its time and its numbers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from npusim.base.errors import ArgumentError, unknown
from npusim.cautions import warn_if_slow, warn_of_overflow
from npusim.isa.chip import Chip
from npusim.isa.code import memory_in_use, require_hbm
from npusim.isa.dtypes import Array
from npusim.isa.program import Program
from npusim.isa.spec import TensorSpec
from npusim.machine.checker import faults, misfits, require_clean
from npusim.machine.executor import execute, require_host_memory
from npusim.machine.timing import require_steps, time_program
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
    require_runnable(program, chip, options, numbers=arrays is not None)
    with progress("timing", len(program.kernels)) as advance:
        kernels = time_program(program, chip, options.warm, advance, options.exact)
    inputs = described(zip(program.input_names, program.inputs, strict=True))
    result = Result(chip, kernels, _memory=memory_in_use(program), _inputs=inputs)
    return result if arrays is None else with_numbers(result, program, arrays, options)


def with_numbers(
    result: Result, program: Program, arrays: Sequence[Array], options: Options
) -> Result:
    require_steps(program)
    warn_if_slow(result.kernels)
    with progress("computing", sum(kernel.cores for kernel in program.kernels)) as advance:
        outputs = execute(program, result.chip, arrays, advance)
    if not options.expects_nan:
        warn_of_overflow(program, arrays, outputs)
    return replace(result, outputs=outputs)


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
