"""An all-to-all of routed rows is timed with the nominal load. Numbers need room for any."""

from ...operators.experts import Slots
from ..draft import Draft


def with_room(timed: Draft) -> Draft:
    """The ops between a dispatch and its combine take any number of rows, so only specs change."""
    if not any(isinstance(node.op, Slots) for node in timed.nodes):
        return timed
    draft, grown = timed.copy(), set[str]()
    draft.nodes = [
        node._replace(op=node.op.with_room()) if isinstance(node.op, Slots) else node
        for node in timed.nodes
    ]
    for node in draft.nodes:
        if isinstance(node.op, Slots) or not grown.isdisjoint(node.reads):
            given = [draft.specs[x] if isinstance(x, str) else x for x in node.inputs]
            for name, spec in zip(node.outputs, draft.infer(node.op, given), strict=True):
                if name and spec and spec != draft.specs[name]:
                    draft.specs[name] = spec
                    grown.add(name)
    return draft
