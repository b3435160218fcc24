"""A block's router, with the ways of the tokens to their experts, on this chip or on others."""

from math import ceil
from typing import Any, NamedTuple

from npusim import ops
from npusim.isa.spec import ceil_div
from npusim.ops.operators.experts import Combine, Dispatch, Route, Slots
from npusim.ops.operators.grouped import even_ends
from npusim.ops.operators.op import Value
from npusim.ops.operators.sorting import Sort

from .layout import Layout


class Load(NamedTuple):
    """What is timed: the rows of the experts on the chip that has the busiest one."""

    ends: tuple[int, ...]
    useful: float  # the mean chip's rows over these


def nominal_load(layout: Layout) -> Load:
    """The other experts share evenly what the busiest leaves."""
    experts, ep = layout.shape.experts, layout.recipe.ep
    assert experts
    tokens, own = layout.batch * layout.seq, experts.count // ep
    mean_rows = tokens * experts.chosen
    if layout.imbalance == 1:
        return Load(even_ends(mean_rows, own), 1.0)
    busiest = min(ceil(layout.imbalance * mean_rows / own), ep * tokens)
    rows = busiest + ceil_div((ep * mean_rows - busiest) * (own - 1), experts.count - 1)
    rows = ep * ceil_div(rows, ep)  # each rank sends as many
    return Load(even_ends(rows, own, busiest), mean_rows / rows)


class Router:
    """Each token takes the experts with the highest chances. No token is dropped."""

    def __init__(self, layout: Layout, x: Value, gate: Value) -> None:
        experts, recipe = layout.shape.experts, layout.recipe
        assert experts
        logits = ops.MatMul(transpose_b=True, cube_math_type=layout.math)(x, gate)
        chances = ops.Softmax()(ops.Cast("float32")(logits))
        self._weights, chosen = Sort(True, experts.chosen)(chances)
        if experts.normalises:
            self._weights = ops.Div()(self._weights, ops.ReduceSum(-1, True)(self._weights))
        *self._rows, self.ends = Route(experts.count)(chosen)
        self._arrived: list[Value] = []  # the order of the rows that other chips have sent
        self._exchange = ops.AllToAll(recipe.ep, stride=recipe.tp, stream="ep")
        if recipe.ep > 1:
            own = experts.count // recipe.ep
            timed = ceil_div(nominal_load(layout).ends[-1], recipe.ep)
            most = max(x.shape[0] * min(experts.chosen, own), timed)
            *self._rows, numbers = Slots(recipe.ep, timed, most)(chosen, *self._rows, self.ends)
            *self._arrived, self.ends = Route(own)(self._exchange(numbers))

    def dispatched(self, x: Value) -> Any:
        """The rows of this chip's experts, one expert's after another's."""
        rows = Dispatch()(x, *self._rows)
        return Dispatch()(self._exchange(rows), *self._arrived) if self._arrived else rows

    def combined(self, rows: Value) -> Any:
        if self._arrived:
            rows = self._exchange(Combine()(rows, *self._arrived))
        return Combine()(rows, *self._rows, self._weights)
