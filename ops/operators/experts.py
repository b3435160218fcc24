"""Routing: each token's rows to its experts, and back. Rows move by gathers, in both passes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from npusim.isa.spec import TensorSpec

from ..kernels import library
from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr, where
from ..kernels.compiler.partition import evaluate, read
from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from .op import Call, Op, Value
from .sorting import Sort
from .vector_op import VectorOp


def _floats(numbers: Expr) -> Expr:
    """Of rows or experts, which float32 holds exactly, and which every chip can then compare."""
    return numbers.to("int32").to("float32")


def _rows(table: Expr, index: Expr) -> Expr:
    """Those at a column of indices, or along one more axis for a matrix of them."""
    spread = table.reshape((table.shape[0], *[1] * (index.rank - 2), table.shape[1]))
    return spread.take(0, index, from_end=False)


@dataclass(frozen=True)
class Route(Op):
    """Sorts the [tokens, choices] numbers of experts. A number past the groups comes last.

    Gives the choice that each sorted row is for, the row of each choice, and each group's end.
    """

    inputs = ("chosen",)
    outputs = ("order", "places", "ends")
    _takes = "views"
    groups: int

    @property
    def label(self) -> str:
        return "MoeInitRouting"

    def infer(self, chosen: TensorSpec) -> Sequence[TensorSpec]:
        order = TensorSpec((prod(chosen.shape),), "int64")
        return order, TensorSpec(chosen.shape, "int64"), TensorSpec((self.groups,), "int32")

    def _lower(self, lowering: Lowering, chosen: Tensor) -> Sequence[Any]:
        count = prod(chosen.shape)
        numbers = _floats(read(chosen)).reshape((count,))
        (keys,) = evaluate(lowering, self.label, [numbers])
        _, order = Sort(False, count)._lower(lowering, keys)
        # The order's own order is its inverse. Scattering single numbers would be slower.
        (numbered,) = evaluate(lowering, self.label, [_floats(read(order))])
        _, places = Sort(False, count)._lower(lowering, numbered)
        groups = maths.positions((self.groups, 1), 0).to("float32")
        ends = where(read(keys).reshape((1, count)) <= groups, 1.0, 0.0).sum(1).to("int32")
        (ends_tensor,) = evaluate(lowering, self.label, [ends.reshape((self.groups,))])
        return order, library.dense(lowering, places).view(chosen.shape), ends_tensor


@dataclass(frozen=True)
class Dispatch(VectorOp):
    """A token's row for each of its choices, in `order`. With `weights`, each times its own."""

    inputs = ("x", "order", "places")
    optional = ("weights",)
    outputs = ("rows",)

    @property
    def label(self) -> str:
        return "MoeTokenPermute"

    def compute(self, x: Expr, order: Expr, places: Expr, weights: Expr | None = None) -> Expr:
        order = order.reshape((order.size, 1))
        tokens = maths.floor((_floats(order) + 0.5) / places.shape[1]).to("int32")
        rows = _rows(x, order if places.shape[1] == 1 else tokens)
        if weights is None:
            return rows
        return (rows * _rows(weights.reshape((weights.size, 1)), order)).to(x.dtype)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [Combine()(call.dy[0], *call.x[1:]), *[None] * (len(call.x) - 1)]


@dataclass(frozen=True)
class Combine(VectorOp):
    """For each token, the sum of the rows of its choices, each times its weight."""

    inputs = ("rows", "order", "places")
    optional = ("weights",)
    outputs = ("y",)

    @property
    def label(self) -> str:
        return "MoeTokenUnpermute"

    def compute(self, rows: Expr, order: Expr, places: Expr, weights: Expr | None = None) -> Expr:
        own = _rows(rows, places.reshape((*places.shape, 1)))
        if weights is not None:
            own = own * weights.reshape((*weights.shape, 1))
        total = own.sum(1) if places.shape[1] > 1 else own
        return total.to(rows.dtype).reshape((places.shape[0], rows.shape[1]))

    def gradient(self, call: Call) -> Sequence[Value | None]:
        (rows, _, places, *weights), (dy,) = call.x, call.dy
        by_weight = [ChoiceProducts(own.dtype)(dy, rows, places) for own in weights]
        return [Dispatch()(dy, *call.x[1:]), None, None, *by_weight]


@dataclass(frozen=True)
class ChoiceProducts(VectorOp):
    """Of each token's dy with the row of each of its choices: the gradient of their weights."""

    inputs = ("dy", "rows", "places")
    outputs = ("products",)
    dtype: str

    @property
    def label(self) -> str:
        return "MoeTokenUnpermuteGrad"

    def compute(self, dy: Expr, rows: Expr, places: Expr) -> Expr:
        own = _rows(rows, places.reshape((*places.shape, 1)))
        products = own * dy.reshape((dy.shape[0], 1, dy.shape[1]))
        return products.sum(2).to(self.dtype).reshape(places.shape)


@dataclass(frozen=True)
class Slots(VectorOp):
    """Lays routed rows out for an all-to-all, with `capacity` slots for each rank's experts.

    Gives `Route`'s first two outputs for that layout, and each slot's expert as its rank numbers
    it. An empty slot has the number after the last.
    """

    inputs = ("chosen", "order", "places", "ends")
    outputs = ("slot_order", "slot_places", "experts")
    ranks: int
    capacity: int  # as it is timed
    most: int  # that a rank can be sent, which is what a run with numbers has room for

    @property
    def label(self) -> str:
        return "MoeInitRouting"

    def with_room(self) -> "Slots":
        return replace(self, capacity=self.most)

    def compute(self, chosen: Expr, order: Expr, places: Expr, ends: Expr) -> Any:
        each, shape = ends.size // self.ranks, (self.ranks, self.capacity)
        stops = ends.reshape((self.ranks, each)).slice(1, each - 1, each).to("float32")
        numbers = _floats(chosen.reshape((1, chosen.size)))
        firsts = maths.positions((self.ranks, 1), 0).to("float32") * each
        starts = where(numbers < firsts, 1.0, 0.0).sum(1)
        rows = starts + maths.positions(shape, 1).to("float32")
        slot_order = _taken(order, where(rows < stops, rows, 0.0)).to("int32")
        experts = where(rows < stops, _floats(_taken(chosen, slot_order)) - firsts, float(each))
        rank = maths.floor((_floats(chosen) + 0.5) / each)
        slots = _floats(places) - _taken(starts, rank) + rank * self.capacity
        count = self.ranks * self.capacity
        return (
            slot_order.reshape((count,)),
            slots.to("int32"),
            experts.to("int32").reshape((count, 1)),
        )


def _taken(table: Expr, index: Expr) -> Expr:
    """Elements of a table, by their places in it."""
    flat = table.reshape((table.size, *[1] * (index.rank - 1)))
    return flat.take(0, index.to("int32"), from_end=False)
