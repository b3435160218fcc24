"""`run` and `check`: from an op, a program or a network to a Result."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from npusim.isa.chip import Chip
from npusim.isa.chipfile import load_chip
from npusim.isa.dtypes import Array
from npusim.isa.errors import ArgumentError, in_layer, shown, unknown
from npusim.isa.files import PathLike
from npusim.isa.program import Program, require_hbm
from npusim.isa.spec import ACTIVATION_FORMATS, WEIGHT_FORMATS, TensorSpec, logical_shape
from npusim.machine.checker import MOST_FINDINGS, Finding, faults, misfits, require_clean
from npusim.machine.executor import execute, require_host_memory
from npusim.machine.timing import require_steps, time_program
from npusim.networks.network import Layer, Network
from npusim.ops.op import Op, input_specs, lower, spec_of
from npusim.progress import progress
from npusim.traces import KernelResult, Result

DEFAULT_CHIP = "ascend910b2"


def run(
    workload: Op | Program | Network,
    *inputs: Array | TensorSpec,
    chip: PathLike | Chip | None = None,
    l2: str = "cold",
    route: str | None = None,
    tiling: object = None,
    check: bool | None = None,
) -> Result:
    """Simulate an op, a program or a network.

    Arrays give numbers and timing; specs, or a program alone, give the same timing and no numbers.
    `chip` defaults to a program's own, else to ascend910b2. `l2="warm"` starts with the tensors in
    L2. `check` defaults to on for hand-written and loaded programs.
    """
    require_l2(l2)
    if isinstance(workload, Program):
        if route is not None or tiling is not None:
            raise ArgumentError("a program is already lowered; give route and tiling to `lower`")
        target = workload.chip if chip is None else load_chip(chip)
        return _run_program(workload, inputs, target, l2 == "warm", check)
    target = load_chip(DEFAULT_CHIP if chip is None else chip)
    if isinstance(workload, Network):
        if inputs or route is not None or tiling is not None:
            raise ArgumentError(
                "a network takes no inputs, route or tiling; run one of its ops instead"
            )
        return _run_network(workload, target, l2 == "warm", check)
    if not isinstance(workload, Op):
        raise ArgumentError(
            f"the workload is {shown(workload)}, but must be an op, a Program or a Network (see "
            "load_network)"
        )
    program = lower(
        workload, *input_specs(workload, inputs), chip=target, route=route, tiling=tiling
    )
    timing_only = all(isinstance(value, TensorSpec) for value in inputs)
    return _run_program(program, () if timing_only else inputs, target, l2 == "warm", check)


def require_l2(l2: object) -> None:
    if l2 not in ("cold", "warm"):
        raise unknown("l2 state", l2, ("cold", "warm"))


def check(program: Program, chip: PathLike | Chip | None = None) -> list[Finding]:
    """The program's races, deadlocks and other faults, up to 20. Empty if it has none."""
    if not isinstance(program, Program):
        raise ArgumentError(f"program is {shown(program)}, but must be a Program")
    require_steps(program)
    return list(
        islice(faults(program, program.chip if chip is None else load_chip(chip)), MOST_FINDINGS)
    )


def _run_program(
    program: Program, inputs: Sequence[Any], chip: Chip, warm: bool, check: bool | None
) -> Result:
    arrays = _arrays(program, inputs)
    require_steps(program)
    require_hbm(program, chip)
    if check or (check is None and not program.lowered):
        require_clean(faults(program, chip))
    elif not program.lowered or chip != program.chip:
        require_clean(misfits(program, chip))
    if arrays is not None:
        require_host_memory(program)
    with progress("timing", len(program.kernels)) as advance:
        kernels = time_program(program, chip, warm, advance)
    if arrays is None:
        return Result(chip, kernels)
    with progress("computing", sum(kernel.cores for kernel in program.kernels)) as advance:
        return Result(chip, kernels, execute(program, chip, arrays, advance))


def _arrays(program: Program, inputs: Sequence[Any]) -> Sequence[Array] | None:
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


def _run_network(network: Network, chip: Chip, warm: bool, check: bool | None) -> Result:
    """Each op starts with the same L2: what runs between two of them is not simulated."""
    programs: dict[Any, Program] = {}
    for layer in network.layers:
        if layer[1:] not in programs:
            specs = (
                _fractal_specs(layer)
                if network.fractal and "plain_layouts" not in chip.features
                else layer.specs
            )
            with in_layer(layer.name):
                programs[layer[1:]] = lower(layer.op, *specs, chip=chip)
                require_steps(programs[layer[1:]])
    timed: dict[Any, list[KernelResult]] = {}
    with progress(network.name, sum(len(p.kernels) for p in programs.values())) as advance:
        for key, program in programs.items():
            if check:
                require_clean(faults(program, chip))
            timed[key] = time_program(program, chip, warm, advance)
    kernels = [
        replace(kernel, layer=layer.name) for layer in network.layers for kernel in timed[layer[1:]]
    ]
    return Result(chip, kernels, skipped=network.skipped)


def _fractal_specs(layer: Layer) -> list[TensorSpec]:
    """Images and convolution weights go fractal.

    Matrices stay plain: MTE2 converts them for free.
    """
    specs = []
    for name, spec in zip(layer.op.inputs, layer.specs, strict=True):
        formats = {
            "w": WEIGHT_FORMATS,
            "x": ACTIVATION_FORMATS,
            "y": ACTIVATION_FORMATS,
            "dy": ACTIVATION_FORMATS,
        }
        format = formats.get(name, {}).get(len(spec.shape))
        specs.append(
            TensorSpec(logical_shape(spec), spec.dtype, format)
            if format and not spec.is_fractal
            else spec
        )
    return specs
