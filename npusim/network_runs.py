"""Running a network: as one program, or each of its ops by itself."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from npusim.base.errors import ArgumentError, in_layer
from npusim.cautions import asks_for_nan
from npusim.fitting import programs_of, require_room
from npusim.isa.chip import Chip
from npusim.isa.dtypes import Array
from npusim.isa.program import Program
from npusim.machine.checker import faults, require_clean
from npusim.machine.executor import require_host_memory
from npusim.machine.placing import in_sequence
from npusim.machine.timing import cycles_alone, require_steps
from npusim.ops.graph.choices import Choices
from npusim.ops.graph.host import RANDOM_STEP, Step
from npusim.ops.graph.lower import Lowered, lower_stage
from npusim.ops.graph.network import Network
from npusim.ops.graph.parallel.room import with_room
from npusim.ops.graph.parallel.stages import unrolled
from npusim.ops.kernels.tensor import Tensor
from npusim.ops.operators.host import Choose
from npusim.ops.operators.op import Check
from npusim.ops.operators.quantised_linear import require_quant
from npusim.program_runs import (
    Options,
    described,
    numbers_of,
    placed,
    require_few_chips,
    run_program,
    verify_inputs,
)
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
        _routes=routes if any(kernel.route for kernel in result._schedule.listed) else None,
    )


def _words(network: Network, choices: Choices) -> list[str]:
    options = {"fused": network.fuse, "fractal layouts": network.fractal}
    return network._recipe.words() + [name for name, on in options.items() if on] + choices.words()


def _require_model_type(network: Network, chip: Chip) -> None:
    """A language model's type is often its config's, so the refusal of one op would not help."""
    settings = network._settings
    if "seq" not in settings or settings["dtype"] != "bfloat16" or "bfloat16" in chip.cube.dtypes:
        return
    modes = {getattr(node.op, "cube_math_type", None) for node in network.nodes}
    if modes & {"torch_npu", "keep_dtype"}:
        raise ArgumentError(lacks_bfloat16(chip))


def lacks_bfloat16(chip: Chip) -> str:
    return (
        f"dtype is 'bfloat16', but the cube of {chip.name} takes {', '.join(chip.cube.dtypes)}; "
        'give dtype="float16" (--dtype float16)'
    )


def _run_graph(
    network: Network, values: Values, chip: Chip, options: Options, choices: Choices
) -> Result:
    """It is timed without the checks, and an optimiser's first step as those that follow."""
    _require_model_type(network, chip)
    for quant in {weight.quant for weight in network._anatomy.quantised.values()}:
        require_quant(quant, chip)
    ranks = None if values is None else with_values(network, values, chip, choices)
    recipe, anatomy = network._recipe, network._anatomy
    if ranks and ranks.is_as_timed:
        programs = [ranks.lowered[0].program]
    else:
        programs = programs_of(network, chip, choices)
    choices.require_followed([kernel for program in programs for kernel in program.kernels])
    require_room(network, programs, chip, options)
    for program in programs:
        require_steps(program, whole=options.exact or bool(options.check))
        if options.check:
            require_clean(faults(program, chip))
    placement = placed(programs, recipe.pipeline, chip, options)
    require_room(network, programs, chip, options, placement)
    samples, tokens = (n and n * recipe.batches for n in (anatomy.samples, anatomy.tokens))
    result = Result(chip, placement.schedule(), _samples=samples, _tokens=tokens)
    return _with_numbers(result, network, ranks, options) if ranks else result


class Ranks(NamedTuple):
    """A run with numbers: each chip's program and inputs."""

    lowered: Sequence[Lowered]
    inputs: Sequence[Sequence[Array]]
    next_step: dict[str, Array]  # the state that the host moves on
    is_as_timed: bool


def with_values(
    network: Network, values: Mapping[str, Array], chip: Chip, choices: Choices
) -> Ranks:
    recipe, (stages, wholes) = network._recipe, network._job
    require_few_chips(recipe.chips)
    arrays, named = checked(network, values), {*values, *network._defaults}
    counters = {name: float(arrays[name]) for name in network._counters}
    given = {name for own in stages for name in own.state if named.issuperset(wholes.names(name))}
    number = int(arrays.get(RANDOM_STEP, 0))

    @cache
    def lowered_for(stage: int, rank: int) -> Lowered:
        """Each micro-batch of each rank draws its own random numbers."""
        draft = with_room(stages[stage])
        if recipe.accumulate > 1:
            draft = unrolled(draft, stage, wholes.per_sample)
        step = Step(counters, given, (number * recipe.chips + rank) * recipe.accumulate)
        return lower_stage(network, draft, chip, cycles_alone, choices, step)

    width, draws = recipe.pipeline.width, RANDOM_STEP in arrays
    lowered = [lowered_for(rank // width, rank * draws) for rank in range(recipe.chips)]
    require_host_memory(*(own.program for own in lowered))
    inputs = []
    for rank, own in enumerate(lowered):
        inputs.append([stored(wholes.piece(n, arrays, rank), x) for n, x in own.inputs.items()])
        _verify(own, dict(zip(own.program.input_names, inputs[-1], strict=True)))
    chooses = any(isinstance(node.op, Choose) for node in stages[0].nodes)
    is_as_timed = recipe.chips * recipe.accumulate == 1 and not (lowered[0].checks or chooses)
    moved = {RANDOM_STEP: np.array(number + 1, np.int64)} if draws else {}
    return Ranks(lowered, inputs, moved, is_as_timed)


def _with_numbers(timed: Result, network: Network, ranks: Ranks, options: Options) -> Result:
    recipe, (stages, wholes) = network._recipe, network._job
    programs = [own.program for own in ranks.lowered]
    made = zip(programs, numbers_of(timed, programs, ranks.inputs, options), strict=True)
    buffers: list[Any] = [dict(zip(own.output_names, x, strict=True)) for own, x in made]
    for own, buffer in zip(ranks.lowered, buffers, strict=True):
        _verify(own, buffer)

    def fetch(side: str, stage: int, name: str, replica: int, member: int) -> Array:
        rank = stage * recipe.pipeline.width + replica * recipe.tp + member
        tensor = getattr(ranks.lowered[rank], side)[name]
        return fetched(buffers[rank][tensor.name], tensor)

    found: dict[str, dict[str, Array]] = {"outputs": {}, "state": {}}
    for side, (stage, draft) in product(found, enumerate(stages)):
        for name in getattr(draft, side):
            found[side] |= wholes.joined(name, partial(fetch, side, stage))
    outputs = tuple(found["outputs"][name] for name in wholes.outputs)
    return replace(timed, outputs=outputs, state=found["state"] | ranks.next_step)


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
    ops: list[list[KernelResult]] = []
    outputs, fullest = [], None
    programs = programs_alone(network, values, chip, options, choices)
    with progress(network.name, len(network.nodes)) as advance:
        for node, (program, arrays) in zip(network.nodes, programs, strict=True):
            if arrays is not None or id(program) not in timed:
                timed[id(program)] = run_program(program, arrays, chip, options)
            result = timed[id(program)]
            if arrays is not None:
                made = zip(result.outputs or (), program.outputs, strict=True)
                outputs += [fetched(a, Tensor("", s)) for a, s in made if s and a is not None]
            ops.append([replace(k, layer=node.layer, phase=node.phase) for k in result.kernels])
            fullest = max(fullest or result, result, key=lambda own: own.peak_hbm_bytes)
            advance()
    schedule = in_sequence(chip, ops, fullest._schedule.held if fullest else ())
    choices.require_followed(schedule.placed)
    return Result(chip, schedule, None if values is None else tuple(outputs))
