"""Each pipeline stage's own nodes, and those written out for every micro-batch."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from npusim.isa.sections import PASSES, Section

from ...operators.collectives import Receive, Send
from ..anatomy import EVERY_STAGE
from ..draft import Draft, Node
from ..host import reseeded


def split(draft: Draft) -> list[Draft]:
    """A tensor that one stage makes and another reads is sent as its pass ends."""
    stages, width = draft.recipe.pp, draft.recipe.pipeline.width
    makers = {name: node for node in draft.nodes for name in node.writes}
    sends, receives = defaultdict(list), defaultdict(list)
    crossings: dict[tuple[str, int], Section] = {}  # by tensor and stage: where it is first read
    for node in draft.nodes if stages > 1 else ():
        for name in filter(makers.__contains__, node.reads):
            chunk = makers[name].section.chunk
            if chunk != EVERY_STAGE and (chunk - node.section.chunk) % stages:
                crossings.setdefault((name, node.section.chunk % stages), node.section.whole)
    for (name, _), section in crossings.items():
        maker = makers[name]
        source, target = (own.chunk % stages * width for own in (maker.section, section))
        send, about = Send(source, target, width, tag=name), (maker.layer, maker.phase)
        sends[maker.section.whole].append(Node(send, (name,), (), *about, maker.section.whole))
        receive = Receive(send, draft.specs[name])
        receives[section].append(Node(receive, (), (name,), *about, section))
    sections = defaultdict(list)
    for node in draft.nodes:
        is_pass = node.section.name in PASSES
        sections[node.section.whole if is_pass else Section(node.section.name)].append(node)
    nodes = [n for key, own in sections.items() for n in (*receives[key], *own, *sends[key])]
    return [_stage(draft, nodes, stage) for stage in range(stages)]


def _stage(whole: Draft, nodes: list[Node], stage: int) -> Draft:
    draft, stages = whole.copy(), whole.recipe.pp
    draft.nodes = [
        node if node.section.name in PASSES else node._replace(section=Section(node.section.name))
        for node in nodes
        if node.section.chunk == EVERY_STAGE or node.section.chunk % stages == stage
    ]
    if stages > 1:
        made = {name for node in draft.nodes for name in node.writes}
        draft.outputs, draft.state = (
            {name: tensor for name, tensor in own.items() if tensor in made}
            for own in (draft.outputs, draft.state)
        )
        draft.prune()
        read = {name for node in draft.nodes for name in node.reads}
        draft.inputs = [name for name in draft.inputs if name in read]
    return draft


def of_micro_batch(name: str, number: int) -> str:
    return f"{name}@{number}"


def unrolled(compact: Draft, stage: int, per_sample: Collection[str]) -> Draft:
    """For the numbers. Each input of data, and each output in `per_sample`, is one of many."""
    draft, anatomy, count = compact.copy(), compact.anatomy, compact.recipe.accumulate
    sections = defaultdict(list)
    for node in compact.nodes:
        sections[node.section.whole].append(node)
    own = {name for n in compact.nodes if n.section.name in PASSES for name in n.writes}
    own.update(anatomy.data)

    def named(name: Any, number: int) -> Any:
        if number and name in anatomy.carried:
            return named(anatomy.carried[name], number - 1)
        if name not in own:
            return name
        draft.specs[of_micro_batch(name, number)] = draft.specs[name]
        return of_micro_batch(name, number)

    draft.nodes = []
    for section, number in compact.recipe.pipeline.order(stage):
        for node in sections[section]:
            if number == count - 1 or not node.section.last_only:
                inputs, outputs = (
                    tuple(named(name, number) for name in side) for side in node[1:3]
                )
                draft.append(reseeded(node._replace(inputs=inputs, outputs=outputs), number))
    copies = {name: range(count if name in anatomy.data else 1) for name in compact.inputs}
    draft.inputs = [named(name, number) for name in copies for number in copies[name]]
    draft.orders |= {
        named(name, n): x for name, x in compact.orders.items() for n in copies.get(name, ())
    }
    draft.outputs = {}
    for name, tensor in compact.outputs.items():
        if name in per_sample:
            draft.outputs |= {of_micro_batch(name, n): named(tensor, n) for n in range(count)}
        else:
            draft.outputs[name] = named(tensor, count - 1)
    return draft
