"""Orders a long formula's actions so that few need the result of the one just before, and stall."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .schedule import Action

_LONG = 56  # actions; fewer mostly wait for their transfers anyway
_LOOKAHEAD = 24  # an action that starts sooner than this would keep its buffer for long
_IN_PLACE = ("accumulate", "pad", "reduce")


def interleaved(actions: "list[Action]") -> "list[Action]":
    if len(actions) < _LONG or any(action.op in _IN_PLACE for action in actions):
        return actions
    waiting, unmade = list(actions), {action.dst for action in actions}
    ordered: list[Action] = []
    while waiting:
        blocked = unmade.union(action.dst for action in ordered[-1:])
        free = (at for at, own in enumerate(waiting[:_LOOKAHEAD]) if blocked.isdisjoint(own.args))
        ordered.append(waiting.pop(next(free, 0)))
        unmade.remove(ordered[-1].dst)
    return ordered
