"""Which buffer an op may update in place, as nothing reads it afterwards."""

from collections.abc import Collection, Mapping
from math import inf

from ..kernels.tensor import Tensor
from .draft import Draft, Node


class LastReads:
    """A buffer is read for as long as any tensor that lies in it. So it is noted node by node."""

    def __init__(self, draft: Draft, given: Mapping[str, Tensor]) -> None:
        self._nodes = draft.nodes
        self._of_tensor: dict[str, float] = {
            name: place for place, node in enumerate(draft.nodes) for name in node.reads
        }
        results = draft.outputs | draft.state
        self._of_tensor |= dict.fromkeys(results.values(), inf)
        # An input is the caller's, unless a result is its new value.
        self._of_buffer = {
            tensor.name: self._of_tensor.get(name, -1) if name in results else inf
            for name, tensor in given.items()
        }

    def note(self, node: Node, found: Mapping[str, Tensor]) -> None:
        """After the node is lowered."""
        for name in filter(found.__contains__, (*node.reads, *node.writes)):
            buffer, last = found[name].name, self._of_tensor.get(name, -1)
            self._of_buffer[buffer] = max(self._of_buffer.get(buffer, -1), last)

    def spare(self, place: int, found: Mapping[str, Tensor], constants: Collection[str]) -> str:
        """That of the first input of the node at this place, or nothing."""
        node = self._nodes[place]
        if not node.op._updates:
            return ""
        base, *others = (found[name].name for name in node.inputs if isinstance(name, str))
        is_needed = base in others or base in constants or self._of_buffer[base] > place
        return "" if is_needed else base
