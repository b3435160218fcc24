"""Fused attention, in tiles: the scores of a tile of queries and a tile of keys never reach HBM.

The forward pass keeps a running maximum and sum for each row (Dao et al., FlashAttention, 2022).
The backward pass works the probabilities out again from those two.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial, reduce
from math import inf, prod
from operator import add
from typing import Any, ClassVar, NamedTuple

import numpy as np

from npusim.base.errors import ArgumentError, shown, whole
from npusim.isa.chip import Chip, vectors_per_cube
from npusim.isa.dtypes import FLOATS, SIZES, WIDE_FLOATS
from npusim.isa.spec import TensorSpec, ceil_div

from ..kernels import library
from ..kernels.compiler.expr import Expr, where
from ..kernels.compiler.maths import exp, iota, maximum
from ..kernels.compiler.partition import evaluate, read
from ..kernels.loops import chunks
from ..kernels.lowering import Lowering
from ..kernels.strides import ordered_strides, reshaped_strides
from ..kernels.tensor import Tensor
from ..kernels.tiles.slices import Slice
from ..kernels.tiles.tracing import TileCore, tiles_of
from .arguments import flag, number
from .op import Call, Value
from .precision import math_type, precision
from .random import mixed
from .tile_op import TileOp

MOST_HEAD_SIZE = 256
_LOWEST = float(np.finfo(np.float32).min)  # a row's first maximum: -inf would give inf - inf
_L2_SHARE = 0.7
_MOST_QUERIES, _MOST_ROWS = 8, 128  # of a head and of a KV head, in decoding
_FEW_HEADS = 0.4  # for each cube core; with fewer, decoding splits the keys too
_LEAST_KEYS = 256  # of such a part
_NONE: Any = None  # an optional input that is left out


@dataclass(frozen=True)
class _Attention(TileOp):
    tunable: ClassVar = {"rows": (128, 64, 32, 16), "cols": (256, 128, 64, 32, 16)}
    _takes = "views"
    _checks_stores = False  # the tests do
    causal: bool = False
    scale: float | None = None
    dropout: float = 0.0
    cube_math_type: str | int = "keep_dtype"
    window: int | None = field(default=None, kw_only=True)
    past: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        if self.window is not None and not self.causal:
            raise ArgumentError(f"window is {shown(self.window)}, which needs causal=True")
        if self.past and not self.causal:
            raise ArgumentError(f"past is {shown(self.past)}, which needs causal=True")
        self._set(
            window=None if self.window is None else whole("window", self.window, 1),
            past=whole("past", self.past, 0),
            causal=flag("causal", self.causal),
            scale=None if self.scale is None else float(number("scale", self.scale)),
            dropout=float(number("dropout", self.dropout, 0, 1)),
            cube_math_type=math_type(self.cube_math_type),
        )

    def _arguments(self, **changes: Any) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(_Attention)} | changes

    def _blocks(self, core: TileCore, q: Slice, k: Slice, rows: int) -> Iterator[tuple[Any, ...]]:
        """This core's tiles of queries, each with its batch item and head. The longest go first."""
        batch, heads, length, _ = q.shape
        count, together = ceil_div(length, rows), _heads_together(core.chip, heads, k)
        for item, group, block, head in core.grid(batch, heads // together, count, together):
            first = (count - 1 - block) * rows
            yield item, group * together + head, slice(first, min(first + rows, length))

    def _among_keys(self, rows: slice) -> slice:
        return slice(rows.start + self.past, rows.stop + self.past) if self.past else rows

    def _keys(
        self, core: TileCore, k: Slice, rows: slice, cols: int
    ) -> Iterator[tuple[slice, bool]]:
        """The tiles of keys that these queries see, each with whether causality hides a part."""
        rows = self._among_keys(rows)
        stop = min(rows.stop, k.shape[2]) if self.causal else k.shape[2]
        full = (min(rows.start + 1, stop) if self.causal else stop) // cols
        clear: Any = 0  # the first tile of which the window hides nothing
        if self.window:
            first = max(rows.start + 1 - self.window, 0) // cols
            clear = min((max(rows.stop - self.window, 0) + cols - 1) // cols, full)
            for at in range(int(clear - first)):
                for _ in core.loop(1):
                    yield slice((first + at) * cols, (first + at + 1) * cols), True
        for at in core.loop(full - clear):
            yield slice((clear + at) * cols, (clear + at + 1) * cols), False
        for part in chunks(int(stop - full * cols), cols):
            for _ in core.loop(1):
                keys = slice(full * cols + part.start, full * cols + part.stop)
                yield keys, self.causal and bool(self.window or keys.stop - 1 > rows.start)

    def _useful(self, macs: int, *tensors: Any) -> int:
        """Not those of the scores that causality hides."""
        (batch, heads, length, size), (*_, keys, value_size) = tensors[0].shape, tensors[2].shape
        most = min(keys, self.window or keys)
        # The queries that each see one key more.
        rising = max(min(length, most - self.past), 0) if self.causal else 0
        scores = rising * (rising + 1) // 2 + rising * self.past + (length - rising) * most
        return int(batch * heads * scores * (size + value_size))

    def _factor(self, q: Slice | Tensor) -> float:
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _product(self, core: TileCore, *tiles: Any, **transposed: Any) -> Expr:
        return core.matmul(*tiles, hf32=self.cube_math_type == "use_hf32", **transposed)

    def _masked(
        self, core: TileCore, scores: Expr, mask: Slice | None, place: tuple[Any, ...], hides: bool
    ) -> Expr:
        if mask is not None:
            tile = core.load(_broadcast(mask, place))
            scores = where(tile, scores, -inf) if mask.dtype == "bool" else scores + tile
        rows, cols = self._among_keys(place[2]), place[3]
        if hides:  # in floats, which every chip can compare
            ahead = core.indices(slice(cols.start - rows.start, cols.stop - rows.start), 1)
            key, query = ahead.to("float32"), core.indices(range(scores.shape[0]), 0).to("float32")
            scores = where(key <= query, scores, -inf)
            if self.window:
                scores = where(key > query - self.window, scores, -inf)
        return scores

    def _row_numbers(self, lowering: Lowering, q: Tensor) -> Tensor | None:
        """Of each head's first row. As a table, they leave all heads the same instructions."""
        if not self.dropout:
            return None
        batch, heads, length, _ = q.shape
        numbers = np.arange(batch * heads).reshape(batch, heads) * length + 1
        return lowering.table(numbers.astype(np.int32))

    def _row_keys(self, core: TileCore, firsts: Any, seed: Any, place: tuple[Any, ...]) -> Any:
        """With the columns' keys, these hash each score's place, so no mask is stored."""
        if not self.dropout:
            return None
        item, head, rows = place
        numbers = core.indices(rows, 0) + core.load(firsts[item, head])
        return mixed(mixed(numbers) + core.load(seed)) | 1

    def _kept(self, core: TileCore, row_keys: Expr, cols: slice) -> Expr:
        draws = row_keys * mixed(core.indices(slice(cols.start + 1, cols.stop + 1), 1))
        return draws.to("float32") >= self.dropout * 2.0**32 - 2**31

    @property
    def _boost(self) -> float:
        """What makes up for the dropped probabilities."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    def _operands(self, lowering: Lowering, tensors: Sequence[Tensor]) -> tuple[list[Tensor], str]:
        """In the cube's type, with adjacent elements in each row; and the math type for that."""
        types = precision(lowering.chip, [tensors[0].dtype], str(self.cube_math_type))
        rounded = (
            library.cast(lowering, library.plain(lowering, t), types.stored) for t in tensors
        )
        return [library.in_rows(lowering, t) for t in rounded], types.math


class _Running(NamedTuple):
    """For each query, over the keys so far."""

    top: Any = _LOWEST
    total: Any = None
    mixture: Any = None


@dataclass(frozen=True)
class Attention(_Attention):
    """softmax(q kᵀ scale + mask) v, on [batch, heads, length, size].

    k and v may have fewer heads, each shared by as many of q's. The mask broadcasts to the scores;
    one of bools keeps those where it is true. With `window`, a causal query sees only so many keys,
    its own among them. `past` keys come before the first causal query's own, as from a cache.
    `stats` and `seed` are for `AttentionGrad`.
    """

    inputs = ("q", "k", "v")
    optional = ("mask",)
    outputs = ("y", "stats", "seed")
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(seed=whole("seed", self.seed, 0, 2**63))

    @property
    def label(self) -> str:
        return "FlashAttentionScore"

    def infer(self, q: Any, k: Any, v: Any, mask: Any = None) -> Sequence[TensorSpec | None]:
        _require_shapes(q, k, v, mask)
        if self.window and k.shape[2] < self.past + q.shape[2]:
            past = f" plus past={self.past}" * bool(self.past)
            raise ArgumentError(
                f"window needs as many keys as queries{past}, but k is {k.shape}, q {q.shape}"
            )
        return [
            TensorSpec((*q.shape[:3], v.shape[3]), q.dtype),
            TensorSpec((2, *q.shape[:3]), "float32"),
            TensorSpec((1,), "int32") if self.dropout else None,
        ]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        q, k, v, mask = (*call.x, None)[:4]
        grad = AttentionGrad(**self._arguments(), mask_grad=bool(mask and call.needed[3]))
        return list(grad(q, k, v, call.dy[0], *call.y, mask))[: len(call.x)]

    def kernel(self, core: TileCore, *tensors: Any, rows: int, cols: int) -> None:
        q, k, v, mask, seed, firsts, y, stats = tensors
        for item, head, queries in self._blocks(core, q, k, rows):
            shared = item, head * k.shape[1] // q.shape[1]
            query = core.load(q[item, head, queries])
            row_keys = self._row_keys(core, firsts, seed, (item, head, queries))
            sums = _Running()
            for keys, hides in self._keys(core, k, queries, cols):
                scores = self._product(core, query, core.load(k[*shared, keys]), transpose_b=True)
                scores = self._masked(
                    core, scores * self._factor(q), mask, (item, head, queries, keys), hides
                )
                kept = partial(self._kept, core, row_keys, keys) if self.dropout else None
                sums = self._added(
                    core, sums, scores, partial(core.load, v[*shared, keys]), v.dtype, kept
                )
            self._finish(core, sums, y, stats, (item, head, queries))

    def _added(
        self,
        core: TileCore,
        sums: "_Running",
        scores: Expr,
        values: Callable[[], Expr],
        dtype: str,
        kept: Any = None,
    ) -> "_Running":
        top = maximum(scores.max(axis=1), sums.top)
        powers = exp(scores - top)
        weights = (where(kept(), powers, 0.0) if kept else powers).to(dtype)
        total = powers.sum(axis=1)
        mixture = self._product(core, weights, values())
        if sums.mixture is None:
            return _Running(top, total, mixture)
        decay = exp(sums.top - top)
        return _Running(top, sums.total * decay + total, sums.mixture * decay + mixture)

    def _finish(
        self, core: TileCore, sums: "_Running", y: Slice, stats: Slice, place: tuple[Any, ...]
    ) -> None:
        # A row that sees no key gives zeros.
        inverse = where(sums.total == 0, 0.0, 1.0 / sums.total)
        core.store(y[place], sums.mixture * (inverse * self._boost))
        core.store(stats[0, *place], sums.top)
        core.store(stats[1, *place], inverse)

    def _lower(self, lowering: Lowering, *tensors: Any) -> Sequence[Tensor | None]:
        *given, mask = [*tensors, _NONE][:4]
        y_spec, stats_spec, seed_spec = self.infer(*(t and t.spec for t in (*given, mask)))
        assert y_spec and stats_spec
        seed = lowering.table(np.array([self.seed % 2**31], np.int32)) if seed_spec else None
        if any(tensor.is_empty for tensor in given):
            return library.fill(lowering, y_spec), library.fill(lowering, stats_spec), seed
        (q, k, v), math = self._operands(lowering, given)
        if self._decodes(lowering.chip, q, k, v):
            return *self._decoded(lowering, (q, k, v), _mask(lowering, mask), math, y_spec), None
        y, stats = _like(lowering, y_spec, q), lowering.new(stats_spec)
        inputs = {"q": q, "k": k, "v": v, "mask": _mask(lowering, mask), "seed": seed}
        inputs["firsts"] = self._row_numbers(lowering, q)
        # The seed is an input of the kernel, so that all layers share one.
        op = Attention(**self._arguments(cube_math_type=math))
        op._launch(lowering, inputs, {"y": y, "stats": stats})
        return y, stats, seed

    def _decodes(self, chip: Chip, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Whether there are a few queries, which are not the start of a causal sequence."""
        rows = q.shape[1] // k.shape[1] * q.shape[2]
        is_start = self.causal and not self.past and q.shape[2] > 1
        # The rows are one tile: UB must hold two float32 sums of them, and their rounded result.
        room = chip.ub.size * vectors_per_cube(chip)
        fits = rows <= min(_MOST_ROWS, room // (10 * v.shape[3]))
        is_few = q.shape[2] <= max(_MOST_QUERIES, self.past // _LEAST_KEYS)
        return fits and is_few and not is_start and not self.dropout

    def _decoded(
        self,
        lowering: Lowering,
        tensors: Sequence[Tensor],
        mask: Tensor | None,
        math: str,
        spec: TensorSpec,
    ) -> tuple[Tensor, Tensor]:
        (q, k, v), queries = tensors, tensors[0].shape[2]
        stop = min(self.past + queries, k.shape[2]) if self.causal else k.shape[2]
        keys = range(max(self.past + 1 - self.window, 0) if self.window else 0, stop)
        mask = mask.sliced(3, keys) if mask and mask.shape[3] > 1 else mask
        if self.causal and queries > 1:
            mask = self._causal_mask(lowering, queries, keys, mask)
        op = Decoding(scale=self._factor(q), cube_math_type=math, macs=self._useful(0, q, k, v))
        return op._attend(lowering, q, k.sliced(2, keys), v.sliced(2, keys), mask, spec)

    def _causal_mask(
        self, lowering: Lowering, queries: int, keys: range, mask: Tensor | None
    ) -> Tensor:
        own = iota(queries).reshape((1, 1, queries, 1)) + (self.past - keys.start)
        behind = (own - iota(len(keys)).reshape((1, 1, 1, len(keys)))).to("float32")
        seen = (behind >= 0) & (behind < self.window) if self.window else behind >= 0
        if mask:
            given = read(mask)
            seen = seen & given if mask.dtype == "bool" else where(seen, given, -inf).to(mask.dtype)
        return library.in_rows(lowering, evaluate(lowering, "CausalMask", [seen])[0])


@dataclass(frozen=True)
class Decoding(Attention):
    """The query heads that share a KV head are the rows of one product.

    With too few KV heads for the cores, the keys are split into `parts`, whose results a second
    kernel joins (Dao et al., Flash-Decoding, 2023).
    """

    tunable: ClassVar = {"cols": (1024, 512, 256, 128, 64, 32, 16)}
    parts: int = 1
    macs: int = 0  # without those that causality hides

    @property
    def label(self) -> str:
        return "IncreFlashAttention"

    def _useful(self, macs: int, *tensors: Any) -> int:
        return self.macs

    def kernel(self, core: TileCore, *tensors: Any, cols: int) -> None:  # type: ignore[override]
        q, k, v, mask, y, stats = tensors
        (batch, heads, length, _), rows = k.shape, slice(0, q.shape[2])
        each = ceil_div(length, self.parts)
        for item, head, part in core.grid(batch, heads, self.parts):
            query, sums = core.load(q[item, head]), _Running()
            for keys in tiles_of(core, part * each, min(each, length - part * each), cols):
                scores = self._product(
                    core, query, core.load(k[item, head, keys], buffers=2), transpose_b=True
                )
                place = item, head, rows, keys
                scores = self._masked(core, scores * self._factor(q), mask, place, False)
                values = partial(core.load, v[item, head, keys], buffers=2)
                sums = self._added(core, sums, scores, values, v.dtype)
            self._finish(core, sums, y, stats, (part * batch + item, head, rows))

    def _attend(
        self, lowering: Lowering, q: Tensor, k: Tensor, v: Tensor, mask: Any, spec: TensorSpec
    ) -> tuple[Tensor, Tensor]:
        (batch, heads, length, _), chip = k.shape, lowering.chip
        rows = batch, heads, q.shape[1] // heads * q.shape[2]
        parts = 1
        if batch * heads < _FEW_HEADS * chip.cube.cores:
            wanted = min(chip.cube.cores // (batch * heads), ceil_div(length, _LEAST_KEYS))
            parts = ceil_div(length, ceil_div(length, wanted))
        if reshaped_strides(q.shape, q.steps, (*rows, q.shape[3])) is None:
            q = library.dense(lowering, q)
        q = q.strided(shape := (*rows, q.shape[3]), reshaped_strides(q.shape, q.steps, shape) or ())
        mask = mask and _by_rows(lowering, mask, heads, spec.shape)
        own = parts * batch, *rows[1:]
        y = lowering.new(TensorSpec((*own, v.shape[3]), spec.dtype if parts == 1 else "float32"))
        stats = lowering.new(TensorSpec((2, *own), "float32"))
        inputs = {"q": q, "k": k, "v": v, "mask": mask}
        replace(self, parts=parts)._launch(lowering, inputs, {"y": y, "stats": stats})
        if parts > 1:
            y, stats = JoinParts().joined(lowering, y, stats, parts, spec.dtype)
        return y.view(spec.shape), stats.view((2, *spec.shape[:3]))


def _by_rows(lowering: Lowering, mask: Tensor, kv_heads: int, shape: Sequence[int]) -> Tensor:
    """With a row for each query of each head that shares a KV head, unless one serves all."""
    (items, own_heads, own_queries, keys), (_, heads, queries, _) = mask.shape, shape
    if own_heads == own_queries == 1:
        return mask
    groups, each = kv_heads if own_heads > 1 else 1, heads // kv_heads
    steps = [step * (size > 1) for size, step in zip(mask.shape, mask.steps, strict=True)]
    rows = library.dense(lowering, mask.strided((items, groups * each, queries, keys), steps))
    return rows.view((items, groups, each * queries, keys))


@dataclass(frozen=True)
class JoinParts(TileOp):
    """Each part of the keys counts by its share of the sum of powers."""

    tunable: ClassVar = {"step": (64, 32, 16, 8)}
    _checks_stores = False  # the tests do

    @property
    def label(self) -> str:
        return "IncreFlashAttention"

    def kernel(self, core: TileCore, *tensors: Any, step: int) -> None:
        parts, part_stats, y, stats = tensors
        for rows in core.share(y.shape[0], step):
            tops, inverses = (core.load(part_stats[n, :, rows]).T for n in (0, 1))
            top = tops.max(axis=1)
            totals = where(inverses == 0, 0.0, exp(tops - top) / inverses)
            inverse = where(totals.sum(axis=1) == 0, 0.0, 1.0 / totals.sum(axis=1))
            shares = totals * inverse
            terms = (
                core.load(parts[n, rows]) * shares[:, n : n + 1] for n in range(parts.shape[0])
            )
            core.store(y[rows], reduce(add, terms))
            core.store(stats[0, rows], top)
            core.store(stats[1, rows], inverse)

    def joined(
        self, lowering: Lowering, y: Tensor, stats: Tensor, count: int, dtype: str
    ) -> tuple[Tensor, Tensor]:
        rows, size = prod(y.shape[:3]) // count, y.shape[3]
        inputs = {"parts": y.view((count, rows, size)), "sums": stats.view((2, count, rows))}
        y, stats = map(
            lowering.new, (TensorSpec((rows, size), dtype), TensorSpec((2, rows), "float32"))
        )
        self._launch(lowering, inputs, {"y": y, "stats": stats})
        return y, stats


@dataclass(frozen=True)
class AttentionGrad(_Attention):
    """From the inputs and outputs of an `Attention` with the same arguments."""

    inputs = ("q", "k", "v", "dy", "y", "stats")
    optional = ("seed", "mask")
    outputs = ("dq", "dk", "dv", "dmask")
    mask_grad: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(mask_grad=flag("mask_grad", self.mask_grad))

    @property
    def label(self) -> str:
        return "FlashAttentionScoreGrad"

    def infer(self, *specs: Any) -> Sequence[TensorSpec | None]:
        q, k, v, dy, y, stats, seed, mask = (*specs, None, None)[:8]
        made = Attention(**self._arguments()).infer(q, k, v, mask)
        given = {
            "dy": (dy, made[0]),
            "y": (y, made[0]),
            "stats": (stats, made[1]),
            "seed": (seed, made[2]),
        }
        for name, (spec, wanted) in given.items():
            if wanted and (not spec or (spec.shape, spec.dtype) != (wanted.shape, wanted.dtype)):
                found = f"{spec.dtype} {spec.shape}" if spec else "missing"
                raise ArgumentError(
                    f"{name} is {found}, but Attention gives {wanted.dtype} {wanted.shape}"
                )
        if self.mask_grad and (not mask or mask.dtype not in FLOATS):
            raise ArgumentError("mask_grad needs a mask of floats")
        return [
            x and TensorSpec(x.shape, x.dtype) for x in (q, k, v, mask if self.mask_grad else None)
        ]

    def kernel(self, core: TileCore, *tensors: Any, rows: int, cols: int) -> None:
        q, k, v, dy, y, stats, seed, mask, firsts, dq, dk, dv, dmask = tensors
        factor = self._factor(q)
        for item, head, queries in self._blocks(core, q, k, rows):
            own, shared = (item, head, queries), (item, head * k.shape[1] // q.shape[1])
            query, d_mixture = core.load(q[own]), core.load(dy[own])
            top, inverse = (core.load(stats[n, *own, None]) for n in (0, 1))
            expected = (d_mixture * core.load(y[own])).sum(axis=1)  # the row's sum of p dp
            if self.dropout:
                expected, inverse = expected * (1 - self.dropout), inverse * self._boost
            row_keys, d_query = self._row_keys(core, firsts, seed, own), None
            for keys, hides in self._keys(core, k, queries, cols):
                key, value = core.load(k[*shared, keys]), core.load(v[*shared, keys])
                scores = self._product(core, query, key, transpose_b=True)
                d_weights = self._product(core, d_mixture, value, transpose_b=True)
                kept = weights = (
                    exp(self._masked(core, scores * factor, mask, (*own, keys), hides) - top)
                    * inverse
                )
                if self.dropout:
                    keeps = self._kept(core, row_keys, keys)
                    kept, d_weights = where(keeps, weights, 0.0), where(keeps, d_weights, 0.0)
                kept = kept.to(q.dtype)
                d_scores = (d_weights - expected) * weights
                if dmask is not None:
                    part = _broadcast(dmask, (*own, keys))
                    spread = [axis for axis in (0, 1) if part.shape[axis] == 1]
                    core.store(part, d_scores.sum(spread), add=True)
                d_product = (d_scores * factor).to(q.dtype)
                d_value = self._product(core, kept, d_mixture, transpose_a=True)
                core.store(dv[*shared, keys], d_value, add=True)
                d_query = self._product(core, d_product, key, d_query)
                d_key = self._product(core, d_product, query, transpose_a=True)
                core.store(dk[*shared, keys], d_key, add=True)
            assert d_query is not None
            core.store(dq[own], d_query)

    def _useful(self, macs: int, *tensors: Any) -> int:
        """Nor those that work the scores out again."""
        return 2 * super()._useful(macs, *tensors)

    def _lower(self, lowering: Lowering, *tensors: Any) -> Sequence[Tensor | None]:
        *given, y, stats, seed, mask = [*tensors, _NONE, _NONE][:8]
        specs = self.infer(*(t and t.spec for t in tensors))
        if any(tensor.is_empty for tensor in given):
            return [library.fill(lowering, spec) if spec else None for spec in specs]
        operands, math = self._operands(lowering, given)
        results = [
            _like(lowering, spec, x) for spec, x in zip(specs[:3], operands, strict=False) if spec
        ]
        dmask = lowering.new(specs[3]) if specs[3] else None
        y, stats = (
            library.in_rows(lowering, library.plain(lowering, tensor)) for tensor in (y, stats)
        )
        inputs = (*operands, y, stats, seed, _mask(lowering, mask), self._row_numbers(lowering, y))
        op = AttentionGrad(**self._arguments(cube_math_type=math), mask_grad=self.mask_grad)
        op._launch(
            lowering,
            dict(zip((*self.inputs, *self.optional, "firsts"), inputs, strict=True)),
            dict(zip(self.outputs, (*results, dmask and _with_four_axes(dmask)), strict=True)),
        )
        return *results, dmask


def _heads_together(chip: Chip, heads: int, k: Slice) -> int:
    """The most whose keys and values stay in L2 while the cores go through their queries."""
    each = 2 * prod(k.shape[1:]) * SIZES[k.dtype] / heads
    fitting = (
        n for n in range(heads, 0, -1) if heads % n == 0 and n * each <= _L2_SHARE * chip.l2.size
    )
    return next(fitting, 1)


def _require_shapes(q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None) -> None:
    shapes = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if {len(x.shape) for x in (q, k, v)} != {4}:
        raise ArgumentError(f"{shapes}, but each must be [batch, heads, length, size]")
    if k.shape[:3] != v.shape[:3] or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ArgumentError(
            f"{shapes}, but k must have the batch and size of q, and the heads and length of v"
        )
    if q.shape[1] % max(k.shape[1], 1):
        raise ArgumentError(f"{shapes}, but the heads of q must be a multiple of those of k")
    if max(q.shape[3], v.shape[3]) > MOST_HEAD_SIZE:
        raise ArgumentError(f"{shapes}, but a head's size is at most {MOST_HEAD_SIZE}")
    if len({x.dtype for x in (q, k, v)}) > 1 or q.dtype not in WIDE_FLOATS:
        raise ArgumentError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}, but must all be one of "
            f"{', '.join(WIDE_FLOATS)}"
        )
    scores = (*q.shape[:3], k.shape[2])
    if mask is not None:
        sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
        if len(mask.shape) > 4 or any(own not in (1, size) for own, size in sizes):
            raise ArgumentError(f"mask has shape {mask.shape}, but must broadcast to {scores}")
        if mask.dtype not in ("bool", *WIDE_FLOATS):
            raise ArgumentError(
                f"mask is {mask.dtype}, but must be bool or {', '.join(WIDE_FLOATS)}"
            )


def _broadcast(tensor: Slice, place: Sequence[Any]) -> Slice:
    """The part at a place among the scores, of a tensor that has size 1 on some of their axes."""
    alone = (0, 0, range(1), range(1))
    return tensor[
        tuple(at if n > 1 else one for n, at, one in zip(tensor.shape, place, alone, strict=True))
    ]


def _with_four_axes(tensor: Tensor) -> Tensor:
    return tensor.strided((1, 1, 1, 1, *tensor.spec.shape)[-4:], (0, 0, 0, 0, *tensor.steps)[-4:])


def _mask(lowering: Lowering, mask: Tensor | None) -> Tensor | None:
    """What an expanded mask repeats is read as a broadcast."""
    if mask is None:
        return None
    mask = _with_four_axes(library.plain(lowering, mask))
    shape = [size if step else 1 for size, step in zip(mask.shape, mask.steps, strict=True)]
    return library.in_rows(lowering, mask.strided(shape, mask.steps))


def _like(lowering: Lowering, spec: TensorSpec, model: Tensor) -> Tensor:
    """With its axes in the model's order, so that putting the heads side by side costs nothing."""
    order = sorted(range(3), key=lambda axis: -model.steps[axis] or -inf)
    return lowering.new(spec).strided(spec.shape, ordered_strides(spec.shape, [*order, 3]))
