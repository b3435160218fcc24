"""A step while the passes of its recipe rewrite it, with what they all need."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from npusim.isa.sections import Section
from npusim.isa.spec import TensorSpec

from ...operators.op import Value
from ..anatomy import module_of
from ..draft import Draft, Node

_BUCKET = 25 * 2**20  # bytes, as in PyTorch's DDP
_LARGEST_BUCKET = 200 * 2**20  # a larger one would hold memory, and spare no latency
_FEWEST_BUCKETS, _MOST_BUCKETS = 8, 32  # on a stage: some, to overlap; not many, for their latency


class Rewrite:
    """The nodes are held apart: those before the micro-batches, their own, and those after."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.recipe, self.anatomy = draft, draft.recipe, draft.anatomy
        self.before: list[Node] = []
        self.loop: list[Node] = []
        self.after: list[Node] = []
        self.update: list[Node] = []  # the optimiser's, which come last
        self.carried = dict(self.anatomy.carried)
        self.shards: dict[str, TensorSpec] = {}  # inputs, state and outputs, each with its whole
        self.trained = [name for name in self.anatomy.gradients if name not in self.anatomy.data]

    @contextmanager
    def into(self, nodes: list[Node], section: Section, layer: str, phase: str) -> Iterator[None]:
        """The ops that are called inside go to the end of `nodes`."""
        draft = self.draft
        before, draft.nodes = draft.nodes, []
        with draft.within(layer, phase):
            yield
        nodes += (node._replace(section=section) for node in draft.nodes)
        draft.nodes = before

    def chunk_of(self, parameter: str) -> int:
        return self.anatomy.chunk_of(module_of(parameter))

    def at_end(self, parameter: str, phase: str = "optimizer") -> Any:
        """As `into`, for the work on a parameter after the micro-batches."""
        section = Section("after", self.chunk_of(parameter))
        return self.into(self.after, section, module_of(parameter), phase)

    def replicas(self, name: str) -> int:
        """Of a parameter, its module or its state. Those of experts lie `ep` apart."""
        return self.recipe.dp // (self.recipe.ep if self.anatomy.is_expert(name) else 1)

    def shard_count(self, name: str) -> int:
        return self.replicas(name) if self.recipe.shards else 1

    def is_sharded(self, parameter: str) -> bool:
        return self.shard_count(parameter) > 1 and bool(self.draft.specs[parameter].shape)

    def among_replicas(self, kind: Any, parameter: str = "", **others: Any) -> Any:
        recipe, count = self.recipe, self.replicas(parameter)
        options = {"stream": "dp", "blocking": not recipe.overlap} | others
        return kind(count, stride=recipe.tp * recipe.dp // count, **options)

    def bucket_bytes(self, values: Iterable[Value]) -> float:
        total = sum(value.spec.nbytes for value in values) / self.recipe.pp
        return min(max(_BUCKET, total / _MOST_BUCKETS), total / _FEWEST_BUCKETS, _LARGEST_BUCKET)

    def buckets(self, values: dict[str, Value], most: float) -> Iterator[list[str]]:
        """Of parameters that follow each other, and have one type and one stage."""
        bucket: list[str] = []
        nbytes, kind = 0, None
        for name, value in values.items():
            own = value.dtype, self.chunk_of(name), self.is_sharded(name), self.replicas(name)
            if bucket and (own != kind or nbytes >= most):
                yield bucket
                bucket, nbytes = [], 0
            bucket.append(name)
            nbytes, kind = nbytes + value.spec.nbytes, own
        if bucket:
            yield bucket


def renamed(node: Node, new: Any) -> Node:
    """Reading `new[name]` for each name that is in `new`."""
    if new.keys().isdisjoint(node.inputs):
        return node
    inputs = (new.get(name, name) if isinstance(name, str) else name for name in node.inputs)
    return node._replace(inputs=tuple(inputs))


def inserted(nodes: Sequence[Node], added: dict[int, list[Node]]) -> list[Node]:
    """With some in front of the node at each place. The place past the last is the end."""
    merged = [own for place, node in enumerate(nodes) for own in (*added.get(place, ()), node)]
    return merged + added.get(len(nodes), [])
