"""Matmuls by groups of rows, as experts need them.

A group's size is known only as the kernel runs. Its cores read the groups' ends, and work out their
tiles from them. Timing sees no value, so it takes the `nominal` ends: by default, even groups.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from math import prod
from typing import Any, ClassVar

import numpy as np

from npusim.base.errors import ArgumentError, shown, whole
from npusim.isa.chip import Chip
from npusim.isa.dtypes import SIZES, WIDE_FLOATS
from npusim.isa.instructions.indexed import INDEX_TYPES
from npusim.isa.spec import TensorSpec, ceil_div

from ..kernels import library
from ..kernels.compiler.expr import Expr
from ..kernels.loops import chunks
from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from ..kernels.tiles.indices import looked_up
from ..kernels.tiles.slices import Slice
from ..kernels.tiles.tracing import TileCore, tiles_of
from .arguments import flag
from .basic import cast_like
from .op import Call, Value
from .precision import math_type, precision
from .tile_op import Sizes, TileOp

_STRIP = 8192  # elements of a product that the vector cores scale at a time
_L2_SHARE = 0.3  # for the rows of x that pass by each tile of w
_SMALL_LOAD, _MOST_PARTS = 65536, 8  # bytes of x that one load takes, for so many parts of a sum
_NO_GROUP = -1  # of the rows past the last group's end, which give zeros


def even_ends(rows: int, groups: int, busiest: int = 0) -> tuple[int, ...]:
    """With `busiest`, the first group has so many rows, and the others share the rest."""
    if busiest and groups > 1:
        return busiest, *(busiest + end for end in even_ends(rows - busiest, groups - 1))
    each, rest = divmod(rows, groups or 1)
    return tuple(n * each + min(n, rest) for n in range(1, groups + 1))


@dataclass(frozen=True)
class _Grouped(TileOp):
    tunable: ClassVar = {"m": (256, 128, 64, 32, 16), "n": (256, 128, 64, 32, 16)}
    tunable |= {"k": (1024, 512, 256, 128, 64)}
    _takes = "views"
    _checks_stores = False  # the tests do
    _steered_by = "ends"
    nominal: Sequence[int] | None = field(default=None, kw_only=True)
    cube_math_type: str | int = field(default="keep_dtype", kw_only=True)
    # Of its MACs, those that the mean chip does. The busiest chip's kernel is timed for all.
    useful: float = field(default=1.0, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        ends = self.nominal
        if ends is not None and (not isinstance(ends, Sequence) or isinstance(ends, str)):
            raise ArgumentError(f"nominal is {shown(ends)}, but must be a list of the groups' ends")
        nominal = None if ends is None else tuple(whole("an end in nominal", n, None) for n in ends)
        self._set(nominal=nominal, cube_math_type=math_type(self.cube_math_type))

    def _options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("nominal", "cube_math_type", "useful")}

    def _useful(self, macs: int, *tensors: Any) -> int:
        return round(macs * self.useful)

    def _steered(self, values: Sequence[int]) -> TileOp:
        return replace(self, nominal=tuple(values))

    @property
    def _steering(self) -> Sequence[int]:
        return self.nominal or ()

    def _groups(self, rows: int) -> list[range]:
        ends = (0, *(self.nominal or (rows,)))
        if any(not start <= stop <= rows for start, stop in pairwise(ends)):
            raise ArgumentError(
                f"the groups' ends are {shown(list(ends[1:]))}, but must rise from 0 to at most "
                f"{rows:,}, the rows"
            )
        return [range(start, stop) for start, stop in pairwise(ends)]

    def _require_ends(self, ends: TensorSpec, groups: int | None = None) -> None:
        count = ends.shape[0] if groups is None and ends.shape else groups
        if ends.shape != (count,) or ends.dtype not in INDEX_TYPES or not count:
            raise ArgumentError(
                f"ends is {ends.dtype} {ends.shape}, but must be int32 or int64, with one for each "
                + ("group" if groups is None else f"of the {groups} groups")
            )
        if self.nominal is not None and len(self.nominal) != count:
            raise ArgumentError(f"nominal has {len(self.nominal)} ends, but there are {count}")

    def _with_nominal(self, rows: int, ends: Tensor | None, **changes: Any) -> Any:
        nominal = ends and (self.nominal or even_ends(rows, ends.shape[0]))
        return replace(self, nominal=nominal, **changes)

    def _in_cube_type(self, lowering: Lowering, *tensors: Tensor) -> tuple[list[Tensor], str]:
        """With the math type for that."""
        types = precision(lowering.chip, [x.dtype for x in tensors], str(self.cube_math_type))
        rounded = [library.cast(lowering, x, types.stored) for x in tensors]
        return rounded, types.math

    def _are_near(self, sizes: Sizes, needs: Mapping[str, tuple[int, int]]) -> bool:
        """Whether to try a tile: no side past the first that holds all, and none much too small.

        `needs` has each side's whole length, and the least that is worth a try.
        """
        for side, (needed, free) in needs.items():
            choices = self.tunable[side]
            enough = min((own for own in choices if own >= needed), default=choices[0])
            if not min(enough, free) <= sizes[side] <= enough:
                return False
        return True


@dataclass(frozen=True)
class ByRows(_Grouped):
    """x [rows, k] by a matrix of w for each group of rows."""

    transpose_b: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(transpose_b=flag("transpose_b", self.transpose_b))

    def _suits(self, sizes: Sizes, *tensors: Any) -> bool:
        x, y = tensors[0], tensors[-1]
        rows = max(map(len, self._groups(x.shape[0])))
        needs = {"m": (rows, 128), "n": (y.shape[1], 32), "k": (self._depth(x), 64)}
        return self._are_near(sizes, needs)

    def _depth(self, x: Any) -> int:
        """The elements of the sum."""
        return int(x.shape[1])

    def _tiles(self, chip: Chip, x: Slice, columns: int, m: int) -> Any:
        """Each tile's group, first row, rows and column. Those that share a tile of w are near."""
        groups = self._groups(x.shape[0])
        band = max(int(_L2_SHARE * chip.l2.size / (m * x.shape[1] * SIZES[x.dtype])), 1) * m
        tiles = [
            (group, rows.start + first, min(m, len(rows) - first), column)
            for group, rows in (*enumerate(groups), (_NO_GROUP, range(groups[-1].stop, x.shape[0])))
            for part in (chunks(len(rows), band) if rows else ())
            for column, first in product(range(columns), part[::m])
        ]
        return np.array(tiles).T

    def _each_tile(self, core: TileCore, x: Slice, y: Slice, m: int, n: int) -> Iterator[Any]:
        """Its group, rows and columns."""
        tiles = self._tiles(core.chip, x, ceil_div(y.shape[1], n), m)
        for item in core.grid(tiles.shape[1]):
            group, first, count, column = (looked_up(own, item) for own in tiles)
            rows = slice(first, first + int(count))
            cols = slice(column * n, min(column * n + n, y.shape[1]))
            if group != _NO_GROUP:
                yield group, rows, cols
                continue
            for strip in core.steps(int(count), _STRIP // n):
                core.store(y[rows, cols][strip], 0.0)

    def _columns(self, x: TensorSpec, w: TensorSpec, ends: TensorSpec | None, depth: int) -> int:
        """`depth` is the length that w's summed axis must have."""
        rank = 3 if ends else 2
        if len(x.shape) != 2 or len(w.shape) != rank:
            raise ArgumentError(
                f"x has shape {x.shape} and w {w.shape}, but they must have 2 and {rank} axes"
            )
        if ends:
            self._require_ends(ends, w.shape[0])
        k, n = w.shape[-2:][:: -1 if self.transpose_b else 1]
        if k != depth:
            raise ArgumentError(
                f"x {x.shape} needs {depth} along the summed axis of w, but w {w.shape} has {k}; "
                "check the shapes and transpose_b"
            )
        return n

    def _stored(self, lowering: Lowering, w: Tensor) -> tuple[Tensor, bool]:
        """With three axes and adjacent elements in each row; and whether that is transposed."""
        w = w if len(w.shape) == 3 else w.strided((1, *w.shape), (0, *w.steps))
        if w.steps[1] == 1 != w.steps[2] and w.shape[2] > 1:
            return w.permuted((0, 2, 1)), not self.transpose_b
        return library.in_rows(lowering, w), self.transpose_b


@dataclass(frozen=True)
class GroupedMatMul(ByRows):
    """As torch._grouped_mm: the rows of x before ends[0] by w[0], those up to ends[1] by w[1] ...

    A group may be empty, and rows past the last end give zeros.
    """

    inputs = ("x", "w", "ends")

    @property
    def label(self) -> str:
        return "GroupedMatmul"

    def infer(self, x: Any, w: Any, ends: Any) -> Sequence[TensorSpec]:
        _require_wide(x=x, w=w)
        return [TensorSpec((*x.shape[:1], self._columns(x, w, ends, prod(x.shape[1:]))), x.dtype)]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        (x, w, ends), (dy,) = call.x, call.dy
        back, outer = (
            replace(self, transpose_b=not self.transpose_b),
            GroupedOuter(**self._options()),
        )
        dx = back(dy, w, ends) if call.needed[0] else None
        dw = outer(*((dy, x) if self.transpose_b else (x, dy)), ends) if call.needed[1] else None
        return [dx, dw and cast_like(dw, w), None]

    def kernel(self, core: TileCore, *tensors: Any, m: int, n: int, k: int) -> None:
        x, w, _, y = tensors
        hf32 = self.cube_math_type == "use_hf32"
        for group, rows, cols in self._each_tile(core, x, y, m, n):
            total: Any = None
            for a, part, _ in parts_of(core, x[rows], k):
                own = w[group, cols, part] if self.transpose_b else w[group, part, cols]
                b = core.load(own, buffers=2)
                total = core.matmul(a, b, total, transpose_b=self.transpose_b, hf32=hf32)
            store_product(core, y[rows, cols], total)

    def _lower(self, lowering: Lowering, *tensors: Any) -> Sequence[Tensor]:
        x, w, ends = (library.plain(lowering, tensor) for tensor in tensors)
        (spec,) = self.infer(x.spec, w.spec, ends.spec)
        if x.is_empty or w.is_empty:
            return [library.fill(lowering, spec)]
        (x, w), math = self._in_cube_type(lowering, x, w)
        (w, transposed), y = self._stored(lowering, w), lowering.new(spec)
        op = self._with_nominal(x.shape[0], ends, transpose_b=transposed, cube_math_type=math)
        inputs = {"x": library.in_rows(lowering, x), "w": w, "ends": library.dense(lowering, ends)}
        op._launch(lowering, inputs, {"y": y})
        return [y]


@dataclass(frozen=True)
class GroupedOuter(_Grouped):
    """For each group of rows, aᵀ b over those rows: the gradient of a grouped matmul's weights."""

    inputs = ("a", "b", "ends")

    @property
    def label(self) -> str:
        return "GroupedMatmul"

    def infer(self, a: Any, b: Any, ends: Any) -> Sequence[TensorSpec]:
        _require_wide(a=a, b=b)
        self._require_ends(ends)
        if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[0] != b.shape[0]:
            raise ArgumentError(
                f"a has shape {a.shape} and b {b.shape}, but they must be matrices of as many rows"
            )
        return [TensorSpec((*ends.shape, a.shape[1], b.shape[1]), a.dtype)]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        (a, b, ends), (dy,) = call.x, call.dy
        da, db = (GroupedMatMul(back, **self._options()) for back in (True, False))
        return [cast_like(da(b, dy, ends), a), cast_like(db(a, dy, ends), b), None]

    def _suits(self, sizes: Sizes, *tensors: Any) -> bool:
        a, b, *_ = tensors
        rows = max(map(len, self._groups(a.shape[0])))
        needs = {"m": (a.shape[1], 128), "n": (b.shape[1], 64), "k": (rows, 64)}
        return self._are_near(sizes, needs)

    def kernel(self, core: TileCore, *tensors: Any, m: int, n: int, k: int) -> None:
        a, b, _, y = tensors
        groups, (_, height, width) = self._groups(a.shape[0]), y.shape
        starts, counts = np.array([(rows.start, len(rows)) for rows in groups]).T
        for group, down, across in core.grid(len(groups), ceil_div(height, m), ceil_div(width, n)):
            rows = slice(down * m, min(down * m + m, height))
            cols = slice(across * n, min(across * n + n, width))
            total: Any = None
            for part in tiles_of(core, looked_up(starts, group), looked_up(counts, group), k):
                tiles = core.load(a[part, rows], buffers=2), core.load(b[part, cols], buffers=2)
                hf32 = self.cube_math_type == "use_hf32"
                total = core.matmul(*tiles, total, transpose_a=True, hf32=hf32)
            store_product(core, y[group, rows, cols], total)

    def _lower(self, lowering: Lowering, *tensors: Any) -> Sequence[Tensor]:
        a, b, ends = (library.plain(lowering, tensor) for tensor in tensors)
        (spec,) = self.infer(a.spec, b.spec, ends.spec)
        if a.is_empty or b.is_empty:
            return [library.fill(lowering, spec)]
        operands, math = self._in_cube_type(lowering, a, b)
        a, b = (library.in_rows(lowering, x) for x in operands)
        inputs, y = {"a": a, "b": b, "ends": library.dense(lowering, ends)}, lowering.new(spec)
        self._with_nominal(a.shape[0], ends, cube_math_type=math)._launch(
            lowering, inputs, {"y": y}
        )
        return [y]


def parts_of(
    core: TileCore, x: Slice, step: int, least: int = 1
) -> Iterator[tuple[Expr, slice, slice]]:
    """Each part of a sum: x's tile, its columns, and those of the run of parts that it is in.

    A run has at `least` so many. Of a few rows, one load serves it, as each load takes a start-up.
    """
    together = min(max(_SMALL_LOAD // (x.shape[0] * step * SIZES[x.dtype]), 1), _MOST_PARTS)
    for run in tiles_of(core, 0, x.shape[1], max(together, least) * step):
        whole = core.load(x[:, run], buffers=2) if together >= least else None
        for part in chunks(int(run.stop - run.start), step):
            own = slice(run.start + part.start, run.start + part.stop)
            yield core.load(x[:, own], buffers=2) if whole is None else whole[:, part], own, run


def strips_of(core: TileCore, target: Slice) -> Iterator[range]:
    return core.steps(target.shape[0], max(_STRIP // max(target.shape[1], 64), 1) * 2)


def store_product(core: TileCore, target: Slice, total: Expr | None) -> None:
    """Zeros for a sum of nothing. What passes through UB goes in strips."""
    if total is not None and core.chip.has("fixpipe"):
        core.store(target, total)
        return
    for strip in strips_of(core, target):
        core.store(target[strip], 0.0 if total is None else total[strip])


def _require_wide(**specs: TensorSpec) -> None:
    for name, spec in specs.items():
        if spec.dtype not in WIDE_FLOATS:
            raise ArgumentError(
                f"{name} is {spec.dtype}, but must be one of {', '.join(WIDE_FLOATS)}"
            )
