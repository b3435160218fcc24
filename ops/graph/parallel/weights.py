"""The weights in the micro-batches: cast once before them, or gathered from shards in each pass."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from npusim.base.errors import ArgumentError, shown
from npusim.isa.sections import Section
from npusim.isa.spec import TensorSpec

from ...operators.basic import Cast
from ...operators.collectives import GatherBucket, shard_shape
from ...operators.copies import View
from ..anatomy import module_of
from ..draft import Node
from .rewriting import Rewrite, inserted, renamed


def _forms(nodes: Sequence[Node], weights: Sequence[str]) -> dict[str, Node]:
    """The casts and views of weights, by what they give."""
    found: dict[str, Node] = {}
    sources = set(weights)
    for node in nodes:
        if isinstance(node.op, Cast | View) and node.inputs[0] in sources:
            found |= dict.fromkeys(node.writes, node)
            sources.update(node.writes)
    return found


def cast_once(step: Rewrite) -> None:
    fixed = {*step.draft.inputs} - {*step.anatomy.data, *step.carried}
    moved = {id(node): node for node in _forms(step.loop, list(fixed)).values()}
    step.loop = [node for node in step.loop if id(node) not in moved]
    for node in moved.values():
        step.before.append(node._replace(section=Section("before", node.section.chunk)))
        if isinstance(node.op, Cast):
            step.draft.roles[node.writes[0]] = f"{node.layer}: cast weight", "workspace"


def gather_in_each_pass(step: Rewrite) -> None:
    """ZeRO's third level. The forward and the backward pass each free a weight after its use."""
    draft, names = step.draft, [name for name in step.trained if step.is_sharded(name)]
    for name in (name for name in names if name in step.carried):
        raise ArgumentError(f"zero is 3, but the model itself changes {shown(name)}; use zero=2")
    most, forms = step.bucket_bytes(map(draft.value, names)), _forms(step.loop, names)
    for name in names:
        step.shards[name] = whole = draft.specs[name]
        draft.specs[name] = TensorSpec(shard_shape(whole.shape, step.replicas(name)), whole.dtype)
        draft.orders.pop(name, None)
    passes = groupby(step.loop, lambda node: (node.phase, node.section.whole))
    step.loop = [
        node for _, own in passes for node in _Pass(step, forms).gathering(list(own), most)
    ]


class _Pass:
    def __init__(self, step: Rewrite, forms: dict[str, Node]) -> None:
        self._step, self._forms = step, forms
        self._new: dict[str, str] = {}  # this pass's own tensor for each weight and form
        self._added: dict[int, list[Node]] = defaultdict(list)

    def _weight(self, name: str) -> str:
        return self._weight(self._forms[name].reads[0]) if name in self._forms else name

    def gathering(self, nodes: list[Node], most: float) -> list[Node]:
        step, draft = self._step, self._step.draft
        results = {*draft.outputs.values(), *step.anatomy.tensors}
        nodes = [n for n in nodes if not {*n.writes} & self._forms.keys() or results & {*n.writes}]
        uses = [(self._weight(name), at) for at, n in enumerate(nodes) for name in n.reads]
        first = {name: at for name, at in reversed(uses) if name in step.shards}
        shards = {name: draft.value(name) for name in sorted(first, key=first.__getitem__)}
        ahead = 0  # each bucket is fetched while the one before it is in use
        for bucket in step.buckets(shards, most / step.recipe.dp):
            self._gather(bucket, ahead if step.recipe.overlap else first[bucket[0]], nodes[0])
            ahead = first[bucket[0]]
        for place, node in enumerate(nodes):
            for name in node.reads:
                self._form(name, place, node)
        return inserted([renamed(node, self._new) for node in nodes], self._added)

    def _gather(self, names: list[str], place: int, like: Node) -> None:
        step = self._step
        shapes = tuple(step.shards[name].shape for name in names)
        op = step.among_replicas(GatherBucket, names[0], shapes=shapes)
        with step.into(self._added[place], like.section.whole, module_of(names[0]), like.phase):
            for name, whole in zip(names, op(*map(step.draft.value, names)), strict=True):
                self._new[name] = whole.name
                step.draft.roles[whole.name] = f"{name}, gathered", "workspace"

    def _form(self, name: str, place: int, reader: Node) -> None:
        if name in self._new or name not in self._forms:
            return
        step, node = self._step, self._forms[name]
        self._form(node.reads[0], place, reader)
        with step.into(self._added[place], reader.section.whole, node.layer, reader.phase):
            made = step.draft.apply(node.op, step.draft.value(self._new[node.reads[0]]))
        self._new |= {
            old: new.name for old, new in zip(node.outputs, made, strict=True) if old and new
        }
