"""`lower`, `run` and `check`: from an op, a program or a network to a Result."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field, fields, is_dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from npusim.base.collector import fewer_collections
from npusim.base.errors import ArgumentError, in_layer, shown, unknown
from npusim.base.files import PathLike
from npusim.cautions import asks_for_nan, warn_if_slow, warn_of_overflow
from npusim.isa.chip import Chip
from npusim.isa.chipfile import load_chip
from npusim.isa.code import memory_in_use, require_hbm
from npusim.isa.dtypes import Array
from npusim.isa.program import Program
from npusim.isa.spec import TensorSpec
from npusim.machine.checker import MOST_FINDINGS, faults, misfits, require_clean
from npusim.machine.executor import execute, require_host_memory
from npusim.machine.findings import Finding
from npusim.machine.timing import cycles_alone, require_steps, time_program
from npusim.ops.graph.host import RANDOM_STEP, Step
from npusim.ops.graph.layouts import fractal_specs
from npusim.ops.graph.lower import Lowered, lower_network, lower_op
from npusim.ops.graph.network import Network
from npusim.ops.kernels.cube.tiling import is_tuned
from npusim.ops.kernels.tensor import Tensor
from npusim.ops.operators.arguments import flag
from npusim.ops.operators.host import Choose
from npusim.ops.operators.op import Check, Op, input_specs, spec_of
from npusim.progress import progress
from npusim.traces import KernelResult, Result
from npusim.values import checked, fetched, stored

DEFAULT_CHIP = "ascend910b2"
_NAMED_INPUTS = 4
Values = Mapping[str, Array] | None


class _Options(NamedTuple):
    warm: bool
    check: bool | None
    exact: bool
    expects_nan: bool = False  # the ops spell out a NaN or an inf, so one is no overflow


@fewer_collections()
def lower(
    op: Op,
    *specs: TensorSpec,
    chip: PathLike | Chip = DEFAULT_CHIP,
    route: str | None = None,
    tiling: object = None,
) -> Program:
    """The program that computes `op` on `chip` for inputs of these specs.

    `route` forces a named route of a convolution's backward. `tiling` bounds the tiles of the cube
    kernels, with any of the keys m, n, k, k_l1, resident, split_k and cores, which may also stand
    under "dx" and "dw"; or gives a TileOp's sizes; or is "tuned".
    """
    return lower_op(op, specs, load_chip(chip), route, tiling, cycles_alone)


@fewer_collections()
def run(
    workload: Op | Program | Network,
    *inputs: Any,
    chip: PathLike | Chip | None = None,
    l2: str = "cold",
    route: str | None = None,
    tiling: object = None,
    check: bool | None = None,
    exact: bool = False,
) -> Result:
    """Simulate an op, a program or a network.

    Arrays give numbers and timing; specs, or a program alone, give the same timing and no numbers.
    A network takes its values as one dict.
    `chip` defaults to a program's own, else to ascend910b2. `l2="warm"` starts with the tensors in
    L2. `check` defaults to on for hand-written and loaded programs. `exact` times every iteration
    of every loop, with no skipping ahead.
    """
    options = _options(l2, check, exact)
    if isinstance(workload, Program):
        if route is not None or tiling is not None:
            raise ArgumentError("a program is already lowered; give route and tiling to `lower`")
        target = workload.chip if chip is None else load_chip(chip)
        return _run_program(workload, _arrays(workload, inputs), target, options)
    target = load_chip(DEFAULT_CHIP if chip is None else chip)
    if isinstance(workload, Network):
        if route is not None:
            raise ArgumentError("a network takes no route; run one of its ops instead")
        require_network_tiling(tiling)
        if len(inputs) > 1 or inputs and not isinstance(inputs[0], Mapping):
            raise ArgumentError("a network takes its inputs as one dict, by network.inputs' names")
        return _run_network(workload, inputs[0] if inputs else None, target, options, tiling)
    if not isinstance(workload, Op):
        raise ArgumentError(
            f"the workload is {shown(workload)}, but must be an op, a Program or a Network (see "
            "load_network)"
        )
    program = lower(
        workload, *input_specs(workload, inputs), chip=target, route=route, tiling=tiling
    )
    given = [value for value in inputs if value is not None]
    timing_only = all(isinstance(value, TensorSpec) for value in given)
    arrays = _arrays(program, () if timing_only else given)
    if not timing_only:
        _verify_inputs(workload, input_specs(workload, inputs), inputs)
    options = options._replace(expects_nan=asks_for_nan([workload]))
    return of_op(_run_program(program, arrays, target, options), workload)


def _verify_inputs(op: Op, specs: Sequence[Any], arrays: Sequence[Any]) -> None:
    for place, condition in op.requires(*specs).items():
        condition.verify(fetched(np.asarray(arrays[place]), Tensor("", specs[place])))


@fewer_collections()
def timing_of(program: Program, chip: Chip, l2: str, check: bool | None, exact: bool) -> Result:
    """With no numbers even if it takes no inputs, where `run` would compute them."""
    return _run_program(program, None, chip, _options(l2, check, exact))


def _options(l2: str, check: bool | None, exact: bool) -> _Options:
    require_l2(l2)
    return _Options(l2 == "warm", check, flag("exact", exact))


def of_op(result: Result, op: Op) -> Result:
    """Named by the op, with the arguments that are not its defaults."""
    arguments: Sequence[Field[Any]] = fields(op) if is_dataclass(op) else ()
    given = (
        f"{field.name}={getattr(op, field.name)!r}"
        for field in arguments
        if getattr(op, field.name) != field.default
    )
    return replace(result, _op=f"{type(op).__name__}({', '.join(given)})")


def _described(inputs: Iterable[tuple[str, TensorSpec]]) -> str:
    words = [
        f"{name}: {'×'.join(map(str, spec.shape)) or 'a number'} {spec.dtype}"
        for name, spec in islice(inputs, _NAMED_INPUTS + 1)
    ]
    return ", ".join(words[:_NAMED_INPUTS] + ["..."] * (len(words) > _NAMED_INPUTS))


def require_l2(l2: object) -> None:
    if l2 not in ("cold", "warm"):
        raise unknown("l2 state", l2, ("cold", "warm"))


def require_network_tiling(tiling: object) -> None:
    if tiling is not None and not is_tuned(tiling):
        raise ArgumentError(
            f'tiling is {shown(tiling)}, but a network takes no tiling other than "tuned"; for '
            "sizes, run one of its ops"
        )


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


def _run_program(
    program: Program, arrays: Sequence[Array] | None, chip: Chip, options: _Options
) -> Result:
    require_steps(program, whole=arrays is not None or options.exact or bool(options.check))
    require_hbm(program, chip)
    if options.check or (options.check is None and not program.lowered):
        require_clean(faults(program, chip))
    elif not program.lowered or chip != program.chip:
        require_clean(misfits(program, chip))
    if arrays is not None:
        require_host_memory(program)
    with progress("timing", len(program.kernels)) as advance:
        kernels = time_program(program, chip, options.warm, advance, options.exact)
    inputs = _described(zip(program.input_names, program.inputs, strict=True))
    result = Result(chip, kernels, _memory=memory_in_use(program), _inputs=inputs)
    return result if arrays is None else _with_numbers(result, program, arrays, options)


def _with_numbers(
    result: Result, program: Program, arrays: Sequence[Array], options: _Options
) -> Result:
    require_steps(program)
    warn_if_slow(result.kernels)
    with progress("computing", sum(kernel.cores for kernel in program.kernels)) as advance:
        outputs = execute(program, result.chip, arrays, advance)
    if not options.expects_nan:
        warn_of_overflow(program, arrays, outputs)
    return replace(result, outputs=outputs)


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


def _run_network(
    network: Network, values: Values, chip: Chip, options: _Options, tiling: object
) -> Result:
    parts = (part for node in network.nodes for part in (node.op, *node.inputs))
    options = options._replace(expects_nan=values is not None and asks_for_nan(parts))
    run_ops = _run_graph if network._edges else _run_each_alone
    title = ", ".join(filter(None, (network.name, network._about, *_choices(network, tiling))))
    result = run_ops(network, values, chip, options, tiling)
    return replace(
        result,
        skipped=network.skipped,
        _network=title,
        _inputs=_described(network.inputs.items()) if network._edges else "",
        _advice=network._advice,
    )


def _choices(network: Network, tiling: object) -> list[str]:
    options = {"fused": network.fuse, "fractal layouts": network.fractal, "tuned": tiling}
    return [name for name, chosen in options.items() if chosen]


def _run_graph(
    network: Network, values: Values, chip: Chip, options: _Options, tiling: object
) -> Result:
    lower = partial(lower_network, network, chip, cycles_alone, is_tuned(tiling))
    if values is None:
        return _run_program(lower().program, None, chip, options)
    arrays = checked(network, values)
    step = Step(
        counters={name: float(arrays[name]) for name in network._counters},
        given={*values, *network._defaults} & network._state.keys(),
        number=int(arrays.get(RANDOM_STEP, 0)),
    )
    lowered = lower(step)
    require_host_memory(lowered.program)
    inputs = [stored(arrays[name], tensor) for name, tensor in lowered.inputs.items()]
    _verify(lowered, dict(zip(lowered.program.input_names, inputs, strict=True)))
    if lowered.checks or any(isinstance(node.op, Choose) for node in network.nodes):
        # Checks take no time, and an optimiser's first step is timed as those that follow.
        timed = _run_program(lower().program, None, chip, options)
        result = _with_numbers(timed, lowered.program, inputs, options)
    else:
        result = _run_program(lowered.program, inputs, chip, options)
    names = lowered.program.output_names
    buffers: dict[Any, Any] = dict(zip(names, result.outputs or (), strict=True))
    _verify(lowered, buffers)
    state = {name: fetched(buffers[t.name], t) for name, t in lowered.state.items()}
    if RANDOM_STEP in arrays:
        state[RANDOM_STEP] = np.array(step.number + 1, np.int64)
    outputs = tuple(fetched(buffers[tensor.name], tensor) for tensor in lowered.outputs.values())
    return replace(result, outputs=outputs, state=state)


def _verify(lowered: Lowered, buffers: Mapping[str, Array]) -> None:
    """The checks of the tensors that are among these."""
    for node, tensor in lowered.checks:
        if tensor.name in buffers:
            assert isinstance(node.op, Check)
            with in_layer(node.layer):
                node.op.verify(fetched(buffers[tensor.name], tensor))


def _run_each_alone(
    network: Network, values: Values, chip: Chip, options: _Options, tiling: object
) -> Result:
    """Each op starts with the same L2: what runs between two of them is not simulated."""
    values = None if values is None else checked(network, values)
    fractal = network.fractal and "plain_layouts" not in chip.features
    programs: dict[Any, Program] = {}
    for name, op, specs in network.layers:
        if (op, specs) not in programs:
            with in_layer(name):
                stored_specs = fractal_specs(op, specs) if fractal else specs
                programs[op, specs] = lower(op, *stored_specs, chip=chip, tiling=tiling)
                require_steps(programs[op, specs], whole=values is not None)
    timed: dict[Any, Result] = {}
    kernels: list[KernelResult] = []
    memory, outputs = [0], []
    with progress(network.name, len(network.nodes)) as advance:
        for node, (_, op, specs) in zip(network.nodes, network.layers, strict=True):
            program = programs[op, specs]
            if values is not None:
                given = zip(node.reads, program.inputs, strict=True)
                arrays = [stored(values[name], Tensor("", spec)) for name, spec in given]
                with in_layer(node.layer):
                    _verify_inputs(op, specs, [name and values[str(name)] for name in node.inputs])
                timed[op, specs] = _run_program(program, arrays, chip, options)
                made = zip(timed[op, specs].outputs or (), program.outputs, strict=True)
                outputs += [
                    fetched(a, Tensor("", spec)) for a, spec in made if spec and a is not None
                ]
            elif (op, specs) not in timed:
                timed[op, specs] = _run_program(program, None, chip, options)
            result = timed[op, specs]
            kernels += [replace(k, layer=node.layer, phase=node.phase) for k in result.kernels]
            memory += result._memory[1:]
            advance()
    return Result(chip, kernels, None if values is None else tuple(outputs), _memory=memory)
