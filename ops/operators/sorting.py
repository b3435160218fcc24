"""Sorting: on the sort instructions, or by comparisons for the types and chips that lack them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, nan, prod
from typing import Any

from npusim.isa.dtypes import FLOATS, SIZES
from npusim.isa.spec import TensorSpec, logical_shape, round_up

from ..kernels.compiler import maths, one_hot
from ..kernels.compiler.expr import Expr, full, where
from ..kernels.compiler.partition import Target, evaluate, read, write
from ..kernels.compiler.sections import join_in_sequence, one_kernel
from ..kernels.lowering import Lowering
from ..kernels.strides import inverse
from ..kernels.tensor import Tensor
from ..kernels.vector.sort import blocks_for, longest_block, merge_passes, sort_blocks
from .copies import zeros_like
from .indexing import Scatter
from .op import Call, Op, Value
from .vector_op import VectorOp

_SHORT_ROW = 256  # within which comparing all pairs is quicker than a bitonic sort's many passes
_TINY_ROW = 8  # within which it is quicker than the sort instructions, which pad a row to 32
_SHORT_PERMUTATION = 32  # within which it is quicker than a second sort


@dataclass(frozen=True)
class Sort(Op):
    """The first `count` values along the last axis, and where they were. It is stable."""

    inputs = ("x",)
    outputs = ("values", "places")
    _takes = "views"
    descending: bool
    count: int

    def infer(self, x: TensorSpec) -> Sequence[TensorSpec]:
        shape = (*logical_shape(x)[:-1], self.count)
        return TensorSpec(shape, x.dtype), TensorSpec(shape, "int64")

    def gradient(self, call: Call) -> Sequence[Value | None]:
        scatter = Unsort(-1) if self.count == call.x[0].shape[-1] else Scatter(-1, True)
        return [scatter(zeros_like(call.x[0]), call.y[1], call.dy[0])]

    def _lower(self, lowering: Lowering, x: Tensor) -> Sequence[Tensor]:
        specs, first = self.infer(x.spec), len(lowering.kernels)
        if not prod(specs[0].shape):
            return list(map(lowering.new, specs))
        if x.shape[-1] <= _TINY_ROW and one_hot.selects_exactly(lowering.chip, x.dtype):
            return self._by_selects(lowering, read(x))
        rows = read(x).reshape((prod(x.shape[:-1]), x.shape[-1]))
        fits_a_score = x.dtype in FLOATS or SIZES[x.dtype] < 4
        if merges := fits_a_score and longest_block(lowering.chip):
            values, places = self._by_merges(lowering, rows)
        else:
            order = self._by_ranks if x.shape[-1] <= _SHORT_ROW else self._by_stages
            places = order(lowering, rows).slice(1, 0, self.count)
            values = rows.take(1, places, checked=True)
        results = list(map(lowering.new, specs))
        with one_kernel(lowering, self.label):
            for found, result in zip((values, places), results, strict=True):
                write(
                    lowering, self.label, found.to(result.dtype), Target(result.view(found.shape))
                )
        if merges:
            join_in_sequence(lowering, first, name=self.label)
        return results

    def _padded(self, lowering: Lowering, keys: Expr, shape: tuple[int, int]) -> Tensor:
        """With keys that are sorted last."""
        half = 1 << 8 * SIZES[keys.dtype] - 1
        ends = (-inf, nan) if keys.is_float else (-half, half - 1)
        padded, (rows, length) = lowering.new(TensorSpec(shape, keys.dtype)), keys.shape
        top = padded.sliced(0, range(rows))
        with one_kernel(lowering, self.label):
            write(lowering, self.label, keys, Target(top.sliced(1, range(length))))
            for rest in (
                top.sliced(1, range(length, shape[1])),
                padded.sliced(0, range(rows, shape[0])),
            ):
                last = full(rest.shape, ends[not self.descending], keys.dtype)
                write(lowering, self.label, last, Target(rest))
        return padded

    def _by_merges(self, lowering: Lowering, x: Expr) -> tuple[Expr, Expr]:
        chip, name, scores = lowering.chip, self.label, x.to("float32")
        blocks = blocks_for(chip, x.shape[0], x.shape[1], self.count)
        rows, length = round_up(x.shape[0], blocks.together), blocks.per_row * blocks.length
        scores = where(scores.ne(scores), nan, scores)  # whatever its sign, a NaN is the largest
        padded = self._padded(lowering, scores, (rows, length))
        (index,) = evaluate(lowering, name, [maths.iota(length)])
        spec = TensorSpec((rows, blocks.per_row * blocks.kept, 2), "int32")
        pairs, spare = lowering.new(spec), None
        code = sort_blocks(name, chip, rows, blocks, negates=not self.descending)
        lowering.launch(code, scores=padded, index=index, dst=pairs)
        for code in merge_passes(name, chip, rows, blocks, self.count):
            pairs, spare = spare or lowering.new(spec), pairs
            halves = {"src_high": spare, "dst_high": pairs} if self.count > blocks.kept else {}
            lowering.launch(code, src=spare, dst=pairs, **halves)
        pitch = 2 * (blocks.kept if self.count <= blocks.kept else length)
        values, places = (
            read(
                Tensor(pairs.name, TensorSpec((), dtype)).strided(
                    (x.shape[0], self.count), (pitch, 2), at
                )
            )
            for at, dtype in enumerate(("float32", "int32"))
        )
        return values if self.descending else -values, places

    def _by_selects(self, lowering: Lowering, x: Expr) -> Sequence[Tensor]:
        first, (*rows, length) = len(lowering.kernels), x.shape
        (ranks,) = evaluate(lowering, self.label, [_ranks(x, self.descending)])
        listed = (*rows, 1, length)
        hits = read(ranks).reshape(listed).eq(maths.positions((self.count, 1), 0).to("float32"))
        values = one_hot.chosen(hits, x.reshape(listed), -1).to(x.dtype)
        places = one_hot.chosen(hits, maths.iota(length).to("float32"), -1).to("int32").to("int64")
        found = [result.reshape((*rows, self.count)) for result in (values, places)]
        results = evaluate(lowering, self.label, found)
        if not any(kernel.code.syncs for kernel in lowering.kernels[first:]):
            join_in_sequence(lowering, first, name=self.label)
        return results

    def _by_ranks(self, lowering: Lowering, x: Expr) -> Expr:
        (ranks,) = evaluate(lowering, self.label, [Rank(self.descending).compute(x)])
        order, places = lowering.new(TensorSpec(x.shape, "int32")), maths.positions(x.shape, 1)
        write(lowering, self.label, full(x.shape, 0, "int32"), Target(order))
        write(lowering, self.label, places.expand(x.shape), Target(order, 1, read(ranks)))
        return read(order)

    def _by_stages(self, lowering: Lowering, x: Expr) -> Expr:
        bits = (x.shape[1] - 1).bit_length()
        keys = read(self._padded(lowering, x.wide(), (x.shape[0], 2**bits)))
        places = maths.positions(keys.shape, 1).expand(keys.shape)
        for run in range(1, bits + 1):
            for reach in reversed(range(run)):
                exchanged = SortStage(2**run, 2**reach, self.descending).compute(keys, places)
                keys, places = map(read, evaluate(lowering, self.label, exchanged))
        return places


@dataclass(frozen=True)
class Unsort(Scatter):
    """A scatter whose index has each place of the axis once, as that of a sort does."""

    def _lower(self, lowering: Lowering, base: Tensor, index: Tensor, source: Tensor) -> Any:
        axis, length = self.axis % len(index.shape), index.shape[self.axis]
        if not _SHORT_PERMUTATION < length <= longest_block(lowering.chip) * 4 or index.is_empty:
            return super()._lower(lowering, base, index, source)
        order = [*(other for other in range(len(index.shape)) if other != axis), axis]
        (keys,) = evaluate(lowering, self.label, [read(index).permute(order).to("float32")])
        _, origins = Sort(False, length)._lower(lowering, keys)
        places = read(origins).permute(inverse(order))
        values = read(source).to(base.dtype).take(axis, places, checked=True)
        return evaluate(lowering, self.label, [values])


@dataclass(frozen=True)
class Rank(VectorOp):
    """Where a stable sort of the last axis puts each element: how many come before it.

    That is n² comparisons, but in one kernel.
    """

    descending: bool = False

    def compute(self, x: Expr) -> Expr:
        return _ranks(x, self.descending).to("int64")


def _ranks(x: Expr, descending: bool) -> Expr:
    *rows, n = x.shape
    own, other = x.reshape((*rows, n, 1)), x.reshape((*rows, 1, n))
    earlier = maths.positions((n, n), 1) < maths.positions((n, n), 0)
    return _precedes(other, own, earlier, descending).to("float32").sum(-1).reshape(x.shape)


def _precedes(a: Expr, b: Expr, if_tied: Expr, descending: bool) -> Expr:
    low, high = (b, a) if descending else (a, b)
    below = (low < high) | (high.ne(high) & low.eq(low))  # a NaN is the largest
    tied = a.eq(b) | (a.ne(a) & b.ne(b))
    return below | (tied & if_tied)


@dataclass(frozen=True)
class SortStage(VectorOp):
    """One exchange of Batcher's bitonic sort, between elements `reach` apart in the last axis.

    Runs of `run` elements go up and down in turn. Ties go by their places, so the sort is stable.
    """

    inputs = ("x", "places")
    outputs = ("y", "new_places")
    run: int
    reach: int
    descending: bool = False

    def compute(self, x: Expr, places: Expr) -> Any:
        # Pairs of runs, the two ways, the groups of a run, a group's halves, a half's elements.
        ways = min(x.shape[-1] // self.run, 2)
        shape = (x.size // self.run // ways, ways, self.run // self.reach // 2, 2, self.reach)
        (a, b), (i, j) = (
            [v.reshape(shape).slice(3, half, half + 1) for half in (0, 1)] for v in (x, places)
        )
        takes_first = maths.positions(shape, 1).eq(maths.positions(shape, 3))
        takes_a = _precedes(a, b, i < j, self.descending).eq(takes_first)
        return [where(takes_a, v, w).to(v.dtype).reshape(x.shape) for v, w in ((a, b), (i, j))]
