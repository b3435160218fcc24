"""How many rows a grouped matmul's experts get. A profile tells only what the router chose from."""

from collections.abc import Iterable, Iterator

from .launch import Launch, Routing

_PADDED = 2  # times the routed rows, from which a matmul's rows are taken for a capacity


def is_grouped(launch: Launch) -> bool:
    return launch.type.lower().startswith("groupedmatmul")


def with_routing(launches: Iterable[Launch]) -> Iterator[Launch]:
    """Each grouped matmul with the shapes of the last router before it."""
    routing = None
    for launch in launches:
        if launch.type.lower().startswith("moegatingtopk"):
            routing = _routing(launch)
        yield launch._replace(routing=routing) if routing and is_grouped(launch) else launch


def _routing(router: Launch) -> Routing | None:
    if not (router.inputs and router.outputs and router.inputs[0].shape):
        return None
    return Routing(rows=router.outputs[0].size, experts=router.inputs[0].shape[-1])


def routed_rows(rows: int, groups: int, routing: Routing | None) -> int:
    """Of a matmul's rows, those that hold tokens, if all experts are equally likely."""
    if routing is None or groups >= routing.experts:
        return rows
    if rows >= _PADDED * routing.rows:  # room for all ranks' tokens; it gets as many as it sends
        return routing.rows
    if rows == routing.rows:  # every rank has all the tokens, and works on those of its experts
        return max(round(rows * groups / routing.experts), 1)
    return rows


def busy_groups(rows: int, groups: int) -> int:
    """The expected number that get a row, if each row picks a group at random."""
    return max(round(groups * (1 - (1 - 1 / groups) ** rows)), 1)
