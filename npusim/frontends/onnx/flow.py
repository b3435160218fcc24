"""How tensors flow through an ONNX graph: who reads each, and which depend on the inputs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .tensors import initializers

RECURRENT = ("LSTM", "GRU", "RNN")
# The first of an op's inputs that set it up, whose values the reader needs.
_FIRST_SETTING = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Expand", "Slice", "Split", "Tile"), 1),
    **dict.fromkeys(("Resize", "Upsample", "Pad", "Dropout", "TopK", "OneHot"), 1),
}
_FARTHEST = 8  # nodes that a tensor is followed through

Use = tuple[Any, int]  # a node, and the place among its inputs


def subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nodes_within(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from nodes_within(inner)


class Flow:
    """`live` are the tensors that depend on the inputs' values.

    `settings` are those that shapes, scales and the like are worked out from.
    """

    def __init__(self, graph: Any) -> None:
        self.nodes = list(nodes_within(graph))
        self.graphs = [graph, *(inner for node in self.nodes for inner in subgraphs(node))]
        self.makers = {name: node for node in self.nodes for name in node.output}
        self._ends = {value.name for inner in self.graphs for value in inner.output}
        self._uses: dict[str, list[Use]] = defaultdict(list)
        for node in self.nodes:
            for place, name in enumerate(node.input):
                self._uses[name].append((node, place))
        self.live = {value.name for inner in self.graphs for value in inner.input}
        self.live -= {tensor.name for tensor in initializers(graph)}
        for node in self.nodes:
            if subgraphs(node) or self.live.intersection(_values_read(node)):
                self.live.update(filter(None, node.output))
        self.settings: set[str] = set()
        for node in reversed(self.nodes):
            first = _FIRST_SETTING.get(node.op_type, len(node.input))
            self.settings.update(set(filter(None, node.input[first:])) - self.live)
            if self.settings.intersection(node.output):
                self.settings.update(filter(None, _values_read(node)))

    def is_read(self, name: str) -> bool:
        return bool(name) and (name in self._uses or name in self._ends)

    def uses_of_derived(self, name: str) -> list[Use]:
        """Where it meets the data, itself or through what is worked out from it."""
        found, waiting, seen = [], [name], {name}
        while waiting:
            for node, place in self._uses.get(waiting.pop(), ()):
                if self.live.intersection(node.output):
                    found.append((node, place))
                elif node.input[place] in _values_read(node):
                    waiting += set(filter(None, node.output)) - seen
                    seen.update(node.output)
        return found

    def uses(
        self, name: str, through: Mapping[str, Collection[int]] | None = None, depth: int = 0
    ) -> list[Use]:
        """`through` has the ops that only pass a tensor on, each with the places where it does."""
        found: list[Use] = []
        for node, place in self._uses.get(name, ()):
            if place in (through or {}).get(node.op_type, ()) and depth < _FARTHEST:
                outputs = filter(None, node.output)
                found += (use for made in outputs for use in self.uses(made, through, depth + 1))
            else:
                found.append((node, place))
        return list({(id(node), place): (node, place) for node, place in found}.values())


def _values_read(node: Any) -> list[str]:
    if node.op_type in ("Shape", "Size"):
        return []
    return list(node.input[:1] if node.op_type == "CastLike" else node.input)
