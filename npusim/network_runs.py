"""Running a network: as one program, or each of its ops by itself."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError, in_layer
from npusim.cautions import asks_for_nan
from npusim.isa.chip import Chip
from npusim.isa.dtypes import Array
from npusim.isa.program import Program
from npusim.machine.executor import require_host_memory
from npusim.machine.timing import cycles_alone, require_steps
from npusim.ops.graph.choices import Choices
from npusim.ops.graph.host import RANDOM_STEP, Step
from npusim.ops.graph.lower import Lowered, lower_network
from npusim.ops.graph.network import Network
from npusim.ops.kernels.tensor import Tensor
from npusim.ops.operators.host import Choose
from npusim.ops.operators.op import Check
from npusim.program_runs import Options, described, run_program, verify_inputs, with_numbers
from npusim.progress import progress
from npusim.routing import network_routes, problem_in
from npusim.traces import KernelResult, Result
from npusim.values import checked, fetched, stored

Values = Mapping[str, Array] | None


def values_in(inputs: Sequence[Any]) -> Values:
    if len(inputs) > 1 or inputs and not isinstance(inputs[0], Mapping):
        raise ArgumentError("a network takes its inputs as one dict, by network.inputs' names")
    return inputs[0] if inputs else None


def run_network(
    network: Network, values: Values, chip: Chip, options: Options, choices: Choices
) -> Result:
    parts = (part for node in network.nodes for part in (node.op, *node.inputs))
    options = options._replace(expects_nan=values is not None and asks_for_nan(parts))
    run_ops = _run_graph if network._edges else _run_each_alone
    title = ", ".join(filter(None, (network.name, network._about, *_words(network, choices))))
    result = run_ops(network, values, chip, options, choices)
    routes = partial(network_routes, network, chip, choices, options)
    return replace(
        result,
        skipped=network.skipped,
        _network=title,
        _inputs=described(network.inputs.items()) if network._edges else "",
        _advice=network._advice,
        _routes=routes if any(kernel.route for kernel in result.kernels) else None,
    )


def _words(network: Network, choices: Choices) -> list[str]:
    options = {"fused": network.fuse, "fractal layouts": network.fractal}
    return [name for name, chosen in options.items() if chosen] + choices.words()


def _run_graph(
    network: Network, values: Values, chip: Chip, options: Options, choices: Choices
) -> Result:
    lower = partial(lower_network, network, chip, cycles_alone, choices)
    if values is None:
        return run_program(lower().program, None, chip, options)
    lowered, inputs, next_step = with_values(network, values, chip, choices)
    if lowered.checks or any(isinstance(node.op, Choose) for node in network.nodes):
        # Checks take no time, and an optimiser's first step is timed as those that follow.
        timed = run_program(lower().program, None, chip, options)
        result = with_numbers(timed, lowered.program, inputs, options)
    else:
        result = run_program(lowered.program, inputs, chip, options)
    names = lowered.program.output_names
    buffers: dict[Any, Any] = dict(zip(names, result.outputs or (), strict=True))
    _verify(lowered, buffers)
    state = {name: fetched(buffers[t.name], t) for name, t in lowered.state.items()}
    outputs = tuple(fetched(buffers[tensor.name], tensor) for tensor in lowered.outputs.values())
    return replace(result, outputs=outputs, state=state | next_step)


def with_values(
    network: Network, values: Mapping[str, Array], chip: Chip, choices: Choices
) -> tuple[Lowered, list[Array], dict[str, Array]]:
    """Lowered for these values; its program's inputs; and the state that the host moves on."""
    arrays = checked(network, values)
    step = Step(
        counters={name: float(arrays[name]) for name in network._counters},
        given={*values, *network._defaults} & network._state.keys(),
        number=int(arrays.get(RANDOM_STEP, 0)),
    )
    lowered = lower_network(network, chip, cycles_alone, choices, step)
    require_host_memory(lowered.program)
    inputs = [stored(arrays[name], tensor) for name, tensor in lowered.inputs.items()]
    _verify(lowered, dict(zip(lowered.program.input_names, inputs, strict=True)))
    moved = {RANDOM_STEP: np.array(step.number + 1, np.int64)} if RANDOM_STEP in arrays else {}
    return lowered, inputs, moved


def _verify(lowered: Lowered, buffers: Mapping[str, Array]) -> None:
    """The checks of the tensors that are among these."""
    for node, tensor in lowered.checks:
        if tensor.name in buffers:
            assert isinstance(node.op, Check)
            with in_layer(node.layer):
                node.op.verify(fetched(buffers[tensor.name], tensor))


def programs_alone(
    network: Network, values: Values, chip: Chip, options: Options, choices: Choices
) -> Iterator[tuple[Program, list[Array] | None]]:
    """For each op, with its inputs. All are lowered first, so that a refusal comes early."""
    values = None if values is None else checked(network, values)
    known: dict[Hashable, Program] = {}
    programs = []
    for node in network.nodes:
        problem = problem_in(network, node, chip, choices, options)
        key = problem.op, problem.specs, repr(problem.choice)
        if key not in known:
            with in_layer(node.layer):
                known[key] = problem.lowered()
                require_steps(known[key], whole=values is not None)
        programs.append(known[key])
    for node, layer, program in zip(network.nodes, network.layers, programs, strict=True):
        if values is None:
            yield program, None
            continue
        with in_layer(node.layer):
            verify_inputs(
                node.op, layer.specs, [name and values[str(name)] for name in node.inputs]
            )
        given = zip(node.reads, program.inputs, strict=True)
        yield program, [stored(values[name], Tensor("", spec)) for name, spec in given]


def _run_each_alone(
    network: Network, values: Values, chip: Chip, options: Options, choices: Choices
) -> Result:
    """Each op starts with the same L2: what runs between two of them is not simulated."""
    timed: dict[int, Result] = {}
    kernels: list[KernelResult] = []
    memory, outputs = [0], []
    programs = programs_alone(network, values, chip, options, choices)
    with progress(network.name, len(network.nodes)) as advance:
        for node, (program, arrays) in zip(network.nodes, programs, strict=True):
            if arrays is not None or id(program) not in timed:
                timed[id(program)] = run_program(program, arrays, chip, options)
            result = timed[id(program)]
            if arrays is not None:
                made = zip(result.outputs or (), program.outputs, strict=True)
                outputs += [fetched(a, Tensor("", s)) for a, s in made if s and a is not None]
            kernels += [replace(k, layer=node.layer, phase=node.phase) for k in result.kernels]
            memory += result._memory[1:]
            advance()
    choices.require_followed(kernels)
    return Result(chip, kernels, None if values is None else tuple(outputs), _memory=memory)
