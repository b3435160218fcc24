"""From a network to a program. A single op is a network of one node."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npusim.base.errors import ArgumentError, in_layer
from npusim.isa.chip import Chip
from npusim.isa.code import require_hbm
from npusim.isa.program import Program
from npusim.isa.sections import Section
from npusim.isa.spec import TensorSpec

from ..kernels import library
from ..kernels.compiler.access import has_strides
from ..kernels.compiler.partition import Target, read, write
from ..kernels.lowering import CostFunction, Lowering, Offer
from ..kernels.strides import ordered_strides
from ..kernels.tensor import Tensor
from ..operators.op import Check, Op, defines, input_names, input_specs, output_names
from ..operators.vector_op import VectorOp
from .choices import Choice, Choices
from .draft import Draft, Node, logical
from .epilogues import join_epilogues
from .fusion import fuse
from .host import Step, settle
from .in_place import LastReads
from .layouts import fractal_weights, handed
from .memo import Memo
from .network import Network
from .roles import roles_of


class Lowered(NamedTuple):
    """A network's program, and where in its tensors the network's own lie."""

    program: Program
    inputs: Mapping[str, Tensor]  # with the optimiser's state
    outputs: Mapping[str, Tensor]
    state: Mapping[str, Tensor]
    checks: Sequence[tuple[Node, Tensor]]  # each with the tensor that it looks at


def lower_op(
    op: Op, specs: Sequence[Any], chip: Chip, choice: Choice, cost_function: CostFunction
) -> Program:
    lowering = Lowering(chip, cost_function)
    given, results = _lower_alone(lowering, op, specs, choice)
    outputs, taken = {}, {*given, *lowering.constants}
    for name, tensor in zip(output_names(op, len(results)), results, strict=True):
        outputs[name] = tensor and _own(lowering, op, tensor, taken)
    renamed = {tensor.name: name for name, tensor in outputs.items() if tensor}
    tensors = {renamed.get(name, name): spec for name, spec in lowering.tensors.items()}
    tensors |= {name: tensor.spec for name, tensor in outputs.items() if tensor}
    kernels = tuple(
        replace(kernel, tensors={k: renamed.get(n, n) for k, n in kernel.tensors.items()}, op=0)
        for kernel in lowering.kernels
    )
    named = tuple(name if tensor else None for name, tensor in outputs.items())
    program = Program(chip, tensors, tuple(given), named, kernels, True, lowering.constants)
    require_hbm(program, chip)
    return program


def offered_routes(op: Op, specs: Sequence[Any], chip: Chip, choice: Choice) -> dict[str, Offer]:
    """By gradient. They are known even if the route that is taken is then refused."""
    lowering = Lowering(chip)
    with suppress(ArgumentError):
        _lower_alone(lowering, op, specs, choice)
    return lowering.offers


def _lower_alone(
    lowering: Lowering, op: Op, specs: Sequence[Any], choice: Choice
) -> tuple[dict[str, Tensor], Sequence[Tensor | None]]:
    """Its inputs by name, and its results."""
    specs = input_specs(op, specs)
    choice.apply(lowering, op)
    names = input_names(op, len(specs))
    given = {n: lowering.new(spec, n) for n, spec in zip(names, specs, strict=True) if spec}
    tensors = [given.get(name) for name in names]
    if defines(op, "expand"):
        return given, _lower_expanded(lowering, op, tensors)
    return given, op._lower(lowering, *(t and handed(lowering, op, t, t.spec) for t in tensors))


def _lower_expanded(lowering: Lowering, op: Op, tensors: Sequence[Any]) -> Sequence[Tensor | None]:
    draft = Draft()
    draft.phase = ""
    inputs = [t and draft.tensor(logical(t.spec), t.name) for t in tensors]
    results = draft.apply(op, *inputs)
    draft.outputs = {str(place): value.name for place, value in enumerate(results) if value}
    draft.expand()
    draft.prune()
    found = _lower_nodes(lowering, draft, {t.name: t for t in tensors if t})
    return [found.get(draft.outputs.get(str(place), "")) for place in range(len(results))]


def _own(lowering: Lowering, op: Op, tensor: Tensor, taken: set[str]) -> Tensor:
    """A program's output fills a buffer that is no input and no other output."""
    whole = tensor if tensor.strides is None else tensor.channels_last()
    if not whole or whole.name in taken or whole.spec.nbytes != lowering.tensors[whole.name].nbytes:
        if tensor.strides is None:
            whole = library.fresh(lowering, op.label, tensor, tensor)
        else:
            whole = lowering.new(tensor.spec)
            write(lowering, op.label, read(tensor), Target(whole))
    taken.add(whole.name)
    return whole


def lower_network(network: Network, chip: Chip, cost_function: CostFunction) -> Lowered:
    """For timing: its only stage, or its first."""
    return lower_stage(network, network._job.stages[0], chip, cost_function)


def lower_stage(
    network: Network,
    stage: Draft,
    chip: Chip,
    cost_function: CostFunction,
    choices: Choices | None = None,
    step: Step | None = None,
) -> Lowered:
    """For timing; or with `step` for that run's numbers, which also keeps what its checks need."""
    fractal = network.fractal and "plain_layouts" not in chip.features
    lowering = Lowering(chip, cost_function, fractal=fractal, fuse=network.fuse)
    draft = stage.copy()
    lowering.refuses_early, lowering.chips = False, draft.recipe.chips
    settle(draft, step)
    checks = _checks_apart(draft, step is not None)
    stored = fractal_weights(draft) if fractal else {}
    given = {}
    for name in dict.fromkeys((*draft.inputs, *draft.state, *draft.constants)):
        given[name] = lowering.new(stored.get(name, draft.specs[name]))
        if name in draft.orders and name not in stored:
            shape = draft.specs[name].shape
            given[name] = given[name].strided(shape, ordered_strides(shape, draft.orders[name]))
    if network.fuse or draft.fused_optimizer:
        fuse(draft, None if network.fuse else "optimizer")
    found = _lower_nodes(lowering, draft, given, choices)
    lowering.constants |= {given.pop(name).name: array for name, array in draft.constants.items()}
    lowering.section = Section()
    outputs, state = (
        {
            name: _settled(lowering, found[tensor], draft.specs[tensor])
            for name, tensor in own.items()
        }
        for own in (draft.outputs, draft.state)
    )
    new = outputs | state
    changed = [tensor for tensor in given.values() if tensor.name in lowering.reused]
    if network.fuse:
        join_epilogues(lowering, {tensor.name for tensor in new.values()})
    program = Program(
        chip,
        lowering.tensors,
        tuple(tensor.name for tensor in given.values()),
        tuple(dict.fromkeys(tensor.name for tensor in (*new.values(), *changed))),
        tuple(lowering.kernels),
        lowered=True,
        constants=lowering.constants,
        updates={new[name].name: old.name for name, old in given.items() if name in new},
        roles=roles_of(draft, found, lowering.kernels),
    )
    checked = [(node, outputs.pop(name)) for name, node in checks.items()]
    return Lowered(program, given, outputs, state, checked)


def _checks_apart(draft: Draft, keep: bool) -> dict[str, Node]:
    """Take the checks out, and prune. With `keep`, what each looks at becomes a named output."""
    checks: dict[str, Node] = {}
    if keep:
        draft.prune()
        found = dict.fromkeys(check for node in draft.nodes for check in _checks_of(draft, node))
        checks = {f"%check{number}": node for number, node in enumerate(found)}
    draft.nodes = [node for node in draft.nodes if not isinstance(node.op, Check)]
    draft.outputs |= {name: node.reads[0] for name, node in checks.items()}
    draft.prune()
    return checks


def _checks_of(draft: Draft, node: Node) -> Iterator[Node]:
    if isinstance(node.op, Check):
        yield node
    specs = [draft.specs[name] if isinstance(name, str) else name for name in node.inputs]
    for place, check in node.op.requires(*specs).items():
        if isinstance(name := node.inputs[place], str):
            yield Node(check, (name,), (), node.layer, node.phase, node.section)
        else:
            with in_layer(node.layer):
                check.verify(np.array(name))


def _settled(lowering: Lowering, tensor: Tensor, declared: TensorSpec) -> Tensor:
    """With the cast that its op left to the reader."""
    return library.cast(lowering, tensor.logical(), declared.dtype)


def _lower_nodes(
    lowering: Lowering, draft: Draft, given: Mapping[str, Tensor], choices: Choices | None = None
) -> dict[str, Tensor]:
    found, reads, memo = dict(given), LastReads(draft, given), Memo(lowering)
    for place, node in enumerate(draft.nodes):
        lowering.layer, lowering.phase, lowering.op = node.layer, node.phase, place
        lowering.section, lowering.recomputes = node.section, node.recomputes
        lowering.spare = reads.spare(place, found, lowering.constants)
        with in_layer(node.layer):
            choice = choices and _fastest(lowering, draft, node, found, choices.of(node))
            if choice:
                choice.apply(lowering, node.op)
            inputs = _inputs(lowering, draft, node, found)
            declared = tuple(draft.specs[name] for name in node.reads)
            others = declared, tuple(map(bool, node.outputs)), choice and repr(choice)
            lower = partial(_lower_node, lowering, draft, node, inputs)
            results = memo.results(node.op, inputs, others, lower)
        found |= {name: t for name, t in zip(node.outputs, results, strict=True) if name and t}
        reads.note(node, found)
    return found


def _fastest(
    lowering: Lowering, draft: Draft, node: Node, found: Mapping[str, Tensor], choice: Choice
) -> Choice:
    """With the routes that "fastest" comes to, from the tensors as they lie now."""

    def launch(trial: Lowering, way: Choice) -> None:
        trial.converted = dict(lowering.converted)
        way.apply(trial, node.op)
        _lower_node(trial, draft, node, _inputs(trial, draft, node, dict(found)))

    if not choice.searches:
        return choice
    trial = lowering.trial()
    with suppress(ArgumentError):
        launch(trial, choice)
    return lowering.fastest(choice.each_route(trial.offers), launch)


def _inputs(lowering: Lowering, draft: Draft, node: Node, found: dict[str, Tensor]) -> list[Any]:
    """A vector op casts what it reads; for any other, that is done now, and once."""
    for name in () if isinstance(node.op, VectorOp) else node.reads:
        found[name] = library.cast(lowering, found[name], draft.specs[name].dtype)
    return [found[name] if isinstance(name, str) else name for name in node.inputs]


def _lower_node(
    lowering: Lowering, draft: Draft, node: Node, given: Sequence[Any]
) -> Sequence[Tensor | None]:
    op, inputs = node.op, list(given)
    compiled = isinstance(op, VectorOp)
    for place, name in enumerate(node.inputs):
        if isinstance(name, str):
            declared = draft.specs[name]
            tensor = handed(lowering, op, given[place], declared)
            if compiled and not has_strides(tensor.spec):
                tensor = library.plain(lowering, tensor)
            inputs[place] = read(tensor).to(declared.dtype) if compiled else tensor
    if isinstance(op, VectorOp):
        return op.launch(lowering, inputs, node.outputs)
    return op._lower(lowering, *inputs)
