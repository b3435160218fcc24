"""Fusion: chains of vector ops over one domain become one op, and so one kernel."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from npusim.isa.dtypes import FLOATS
from npusim.isa.spec import TensorSpec

from ..kernels.compiler.expr import Expr, nodes_of, squeezed
from ..kernels.compiler.formula import Domain, domain_of
from ..kernels.compiler.joining import MOST_PARTS, by_parts, side_by_side
from ..operators.copies import Concat, Reshape
from ..operators.vector_op import VectorOp
from .draft import Draft, Node

_MOST_OPS = 24  # in one kernel; more leave tiles too small to be worth their instructions
_MOST_TENSORS = 12


@dataclass(frozen=True, eq=False)
class Fused(VectorOp):
    variadic = True
    members: tuple[Node, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    @property
    def label(self) -> str:
        labels = [node.op.label for node in self.members if not isinstance(node.op, Reshape)]
        return labels[0] if len(labels) == 1 else "_".join(["FusionOp", *dict.fromkeys(labels)])

    def compute(self, *inputs: Expr) -> Any:
        known: dict[Any, Any] = dict(zip(self.reads, inputs, strict=True))
        joined: Expr | None = None  # a group has at most one concatenation
        for node in self.members:
            given: list[Any] = [
                known[name] if isinstance(name, str) else name for name in node.inputs
            ]
            if isinstance(node.op, Reshape):
                results: Sequence[Any] = [given[0].reshape(node.op.sizes(given[0].shape))]
            elif isinstance(node.op, Concat):
                *rows, width = given[0].shape
                joined = side_by_side(given, len(rows))
                results = [joined.reshape((*rows, len(given) * width))]
            else:
                assert isinstance(node.op, VectorOp)
                results = node.op.results(*given)
            known.update(zip(node.outputs, results, strict=True))
        roots = [known[name] for name in self.writes]
        if joined is not None and joined.shape[-1] > 1:
            length = prod(joined.shape[-2:])
            return [by_parts(x, joined) if x.shape[-1:] == (length,) else x for x in roots]
        return roots


@dataclass(eq=False)
class _Group:
    domain: Domain
    members: dict[int, Node] = field(default_factory=dict)  # by their place in the network


def fuse(draft: Draft, phase: str | None = None) -> None:
    """The ops of one phase, or of all.

    A group stays open while ops join it, and takes its place when another op needs a result.
    """
    readers: dict[str, list[int]] = defaultdict(list)
    for place, node in enumerate(draft.nodes):
        for name in node.reads:
            readers[name].append(place)
    lasting = {*draft.outputs.values(), *draft.state.values()}
    pairs = zip(draft.nodes, _domains(draft), strict=True)
    domains = [domain if phase in (None, node.phase) else None for node, domain in pairs]
    open_groups: dict[str, _Group] = {}  # by the tensors that they give
    nodes: list[Node] = []

    def close(group: _Group) -> None:
        members = [group.members[place] for place in sorted(group.members)]
        made = [name for node in members for name in node.writes]
        for name in made:
            del open_groups[name]
        reads = tuple(dict.fromkeys(n for node in members for n in node.reads if n not in made))
        writes = tuple(n for n in made if n in lasting or set(readers[n]) - group.members.keys())
        fused = Node(Fused(tuple(members), reads, writes), reads, writes, *_main(members)[3:])
        nodes.append(members[0] if len(members) == 1 else fused)

    for place, node in enumerate(draft.nodes):
        domain = domains[place]
        sources = dict.fromkeys(open_groups[name] for name in node.reads if name in open_groups)
        renames = isinstance(node.op, Reshape)
        group = None if domain is None or renames and not sources else _Group(domain, {place: node})
        for source in sources:
            joined = group and _joined(source, group, _part_domain(draft, node))
            if group and joined:
                group.domain = joined
                group.members |= source.members
            else:
                close(source)
        if group is None:
            nodes.append(node)
            continue
        made = [name for member in group.members.values() for name in member.writes]
        open_groups |= dict.fromkeys(made, group)
        later = (at for name in made for at in readers[name] if at > place)
        if not any(domains[at] and draft.nodes[at].scope == node.scope for at in later):
            close(group)
    for group in dict.fromkeys(open_groups.values()):
        close(group)
    draft.nodes = nodes


def _main(members: Sequence[Node]) -> Node:
    """The one whose layer the kernel belongs to."""
    return next((node for node in members if node.op.label != "Cast"), members[0])


def _part_domain(draft: Draft, node: Node) -> Domain | None:
    """For a concatenation, that of the kernels which compute its parts."""
    is_concat = isinstance(node.op, Concat)
    return Domain(squeezed(draft.specs[node.reads[0]].shape)) if is_concat else None


def _joined(source: _Group, group: _Group, of_parts: Domain | None) -> Domain | None:
    """The domain of one kernel that does the work of both, if there is such a kernel."""
    members = [*source.members.values(), *group.members.values()]
    tensors = {name for node in members for name in node.reads}
    tensors -= {name for node in members for name in node.writes}
    if len(members) > _MOST_OPS or len(tensors) > _MOST_TENSORS:
        return None
    if len({node.scope for node in members}) > 1:
        return None
    first, second = source.domain, group.domain
    concats = sum(isinstance(node.op, Concat) for node in members)
    if concats > 1:
        return None
    if of_parts:
        return second if first == of_parts else None
    if concats and (first.reduced or second.reduced):
        return None
    if first.sizes == second.sizes and (first == second or not (first.reduced and second.reduced)):
        return max(first, second)
    # What follows a reduction may work on its few results.
    return first if not second.reduced and first.axes_of(second.sizes) is not None else None


def _domains(draft: Draft) -> list[Domain | None]:
    """What each node loops over. None for one that cannot share a kernel."""
    known: dict[str, Domain | None] = {}
    found = []
    for node in draft.nodes:
        specs = [draft.value(name).spec if isinstance(name, str) else name for name in node.inputs]
        key = repr((node.op, specs, [name is None for name in node.outputs]))
        if key not in known:
            known[key] = _domain(node, specs, draft.specs[node.writes[0]]) if node.writes else None
        found.append(known[key])
    return found


def _domain(node: Node, specs: Sequence[Any], result: TensorSpec) -> Domain | None:
    if isinstance(node.op, Reshape) and squeezed(specs[0].shape) == squeezed(result.shape):
        return Domain(squeezed(result.shape))
    if isinstance(node.op, Concat):  # of equal parts along the last axis, as rotary embeddings have
        is_last = node.op.axis in (-1, len(result.shape) - 1)
        alike = len(set(specs)) == 1 and result.dtype in FLOATS and 1 < len(specs) <= MOST_PARTS
        return Domain(squeezed(result.shape)) if is_last and alike else None
    if not isinstance(node.op, VectorOp):
        return None
    roots = [e for e, name in zip(node.op.trace(specs), node.outputs, strict=True) if name]
    nodes = nodes_of(*roots)  # type: ignore[arg-type]
    views = (expr for expr in nodes if expr.op == "view")
    if any(view.args[0].op not in ("load", "view", "table") for view in views):
        return None  # it is several kernels by itself
    domains = {domain_of(expr) for expr in nodes if expr.op == "reduce"}
    largest = max(roots, key=lambda root: root.size)  # type: ignore[union-attr]
    assert largest is not None
    return None if len(domains) > 1 else next(iter(domains), Domain(squeezed(largest.shape)))
