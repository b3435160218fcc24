"""The `core` that a tile kernel is written against. It records what one core is to do."""

import sys
import traceback
from bisect import bisect
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice
from math import prod
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

from npusim.base import limits
from npusim.base.errors import ArgumentError, shown, whole
from npusim.isa.chip import Chip
from npusim.isa.dtypes import FLOATS
from npusim.isa.spec import ceil_div
from npusim.isa.user_core import line_of

from ..compiler.expr import BIRTHS, Expr, full, nodes_of, squeezed, where
from ..loops import chunk, unravel
from .slices import Slice, Window

INDICES = "tile.indices"  # the name of the table 0, 1, 2 ...
SUMS = ".sums"  # after an output's name: the float32 tensor that its parts are added up in


class Load(NamedTuple):
    window: Window
    origin: str


class Store(NamedTuple):
    window: Window
    adds: bool
    target: Slice
    origin: str


class Product(NamedTuple):
    transpose_a: bool
    transpose_b: bool
    dtype: str  # that the cube computes in
    origin: str


class NeedsCube(Exception):
    """A kernel that was taken to be for the vector cores has a matmul."""


def dealt(count: int, index: int, cores: int) -> Iterator[int]:
    """A core's items. They are dealt back and forth, so that items that shrink even out."""
    for first in range(0, count, cores):
        item = first + (cores - 1 - index if first // cores % 2 else index)
        if item < count:
            yield item


class TileCore:
    """Core `index` of `count`; with a matmul, a cube core together with its vector cores."""

    def __init__(
        self, chip: Chip, index: int, count: int, has_cube: bool, most_items: int | None = None
    ) -> None:
        self.chip, self.index, self.count = chip, index, count
        self._has_cube, self._most_items = has_cube, most_items
        self._stores: list[Expr] = []
        self._turns: list[int] = []  # the number of the first node of each turn of a loop
        self._items = 0  # the most that any `share` had to deal out
        self._sharing = False
        self._calls = 0

    def share(self, total: int | Sequence[int], step: int | Sequence[int] = 1) -> Iterator[Any]:
        """This core's share of the ranges of `step` that cover `total`.

        With several totals, and a step for each, it yields a tuple of ranges.
        """
        several = isinstance(total, Sequence)
        totals = [whole("total", n, 0) for n in (total if isinstance(total, Sequence) else [total])]
        given = step if isinstance(step, Sequence) else [step] * len(totals)
        sizes = [whole("step", n, 1) for n in given]
        if len(sizes) != len(totals):
            raise ArgumentError(f"total is {total}, but step is {step}; give a step for each")
        if self._sharing:
            raise ArgumentError("this work is shared out already; loop inside with core.steps")
        counts = list(map(ceil_div, totals, sizes))
        self._items, self._sharing = max(self._items, prod(counts)), True
        self._require_few(prod(counts) // self.count)
        try:
            for item in islice(dealt(prod(counts), self.index, self.count), self._most_items):
                self._turns.append(next(BIRTHS))
                parts = tuple(map(chunk, totals, sizes, unravel(item, counts)))
                yield parts if several else parts[0]
        finally:
            self._sharing = False

    def steps(self, total: int, step: int) -> Iterator[range]:
        """All the ranges of `step` that cover `total`. One turn's work overlaps the next one's."""
        count = ceil_div(whole("total", total, 0), whole("step", step, 1))
        self._require_few(count)
        for number in range(count):
            if number or not self._turns:
                self._turns.append(next(BIRTHS))
            yield chunk(total, step, number)

    def load(self, source: Slice) -> Expr:
        """A tile of an input. It goes to L1 if a matmul takes it, and to UB if maths does."""
        if not isinstance(source, Slice):
            raise ArgumentError(f"load takes a slice of an input, in GM, not {shown(source)}")
        if source.is_output:
            raise ArgumentError(f"{source} is an output, which cannot be loaded; keep its tile")
        tile = self._load(source.window())
        return tile.to("int32") if tile.dtype == "int64" else tile  # TileOp checks that it fits

    def _load(self, window: Window) -> Expr:
        shape = window.rows, window.cols
        return Expr("load", (), shape, window.dtype, Load(window, self._origin()))

    def indices(self, part: range, axis: int = 1) -> Expr:
        """The numbers of a range, in int32: as a column for axis 0, and as a row for axis 1."""
        if not isinstance(part, range) or part.step != 1 or not part:
            raise ArgumentError(f"indices takes a range with step 1, not {shown(part)}")
        shape = (1, len(part)) if whole("axis", axis, 0, 1) else (len(part), 1)
        numbers = self._load(Window(INDICES, "int32", 0, *shape, 1))
        return numbers + part.start

    def store(self, target: Slice, tile: Expr | float, add: bool = False) -> None:
        """Round a tile to an output's type and write it. With `add`, the stores are summed."""
        if not isinstance(target, Slice):
            raise ArgumentError(f"store takes a slice of an output first, not {shown(target)}")
        if not target.is_output:
            raise ArgumentError(f"{target} is an input, which is read-only")
        window = target.window()
        if isinstance(tile, Real):
            tile = full((window.rows, window.cols), float(tile), window.dtype)
        tile = _tile("the tile to store", tile)
        if len(target.shape) == 1 and squeezed(tile.shape) == squeezed(target.shape):
            window = (target[:, None] if tile.shape[0] > 1 else target).window()
        if tile.shape != (window.rows, window.cols):
            raise ArgumentError(f"the tile has shape {tile.shape}, but {target} has {target.shape}")
        if tile.is_float and window.dtype not in FLOATS or add and window.dtype not in FLOATS:
            rule = "only floats can be added to" if add else "convert the tile with .to(...)"
            raise ArgumentError(f"the tile is {tile.dtype} and {target} is {window.dtype}; {rule}")
        if add and window.dtype != "float32":
            window = window._replace(name=window.name + SUMS, dtype="float32")
        tile = tile.to(window.dtype)
        if tile.op == "compare":
            tile = Expr("cast", (where(tile, 1.0, 0.0),), tile.shape, "bool", "")
        store = Store(window, bool(add), target, self._origin())
        self._stores.append(Expr("store", (tile,), tile.shape, tile.dtype, store))

    def matmul(
        self,
        a: Expr,
        b: Expr,
        start: Expr | float | None = None,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        hf32: bool = False,
    ) -> Expr:
        """start + a @ b, in float32. If `start` is a matmul's result, the sum stays in L0C."""
        if not self._has_cube:
            raise NeedsCube
        a, b = _tile("a", a), _tile("b", b)
        m, k = a.shape[:: -1 if transpose_a else 1]
        other, n = b.shape[:: -1 if transpose_b else 1]
        if k != other:
            raise ArgumentError(
                f"a {a.shape} gives {k} columns and b {b.shape} gives {other} rows, which must be "
                "equal; check the slices, transpose_a and transpose_b"
            )
        if a.dtype != b.dtype:
            raise ArgumentError(f"a is {a.dtype} and b is {b.dtype}; make them alike with .to(...)")
        dtype = "hf32" if hf32 and a.dtype == "float32" else a.dtype
        if dtype not in self.chip.cube.dtypes:
            raise ArgumentError(
                f"the tiles are {dtype}, but the cube of {self.chip.name} takes "
                f"{', '.join(self.chip.cube.dtypes)}; convert them with .to(...)"
            )
        product = Product(bool(transpose_a), bool(transpose_b), dtype, self._origin())
        if isinstance(start, Expr) and start.op == "matmul":
            if start.shape != (m, n):
                raise ArgumentError(f"start has shape {start.shape}, but a @ b has {(m, n)}")
            return Expr("matmul", (a, b, start), (m, n), "float32", product)
        result = Expr("matmul", (a, b), (m, n), "float32", product)
        return result if start is None or isinstance(start, Real) and not start else result + start

    def _origin(self) -> str:
        self._calls += 1
        self._require_few(self._calls)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals is globals():
            frame = frame.f_back
        return line_of(frame.f_code.co_filename, frame.f_lineno)

    def _require_few(self, calls: int) -> None:
        if calls > limits.TILE_CALLS_PER_CORE:
            raise ArgumentError(
                f"a core would load, store or multiply more than {limits.TILE_CALLS_PER_CORE:,} "
                "tiles; use larger tiles or smaller inputs"
            )


def _tile(name: str, value: object) -> Expr:
    if isinstance(value, Slice):
        raise ArgumentError(f"{name} is {value}, but must be a tile on the chip; use core.load")
    if not isinstance(value, Expr) or value.rank != 2:
        raise ArgumentError(f"{name} is {shown(value)}, but must be a tile, which has two axes")
    return value


class Trace:
    """What the stores need, in program order. Equal maths on equal tiles is there once."""

    def __init__(self, kernel: Callable[[TileCore], object], core: TileCore) -> None:
        try:
            kernel(core)
        except ArgumentError as error:
            frames = [f for f in traceback.walk_tb(error.__traceback__) if _is_users(f[0])]
            if not frames:
                raise
            frame, line = frames[-1]
            raise ArgumentError(f"{line_of(frame.f_code.co_filename, line)}: {error}") from None
        self.items, self.calls, self._turns = core._items, core._calls, core._turns
        self.stores: list[Store] = [store.detail for store in core._stores]
        self.nodes: list[Expr] = []
        same: dict[Expr, Expr] = {}
        known: dict[Hashable, Expr] = {}
        for node in sorted(nodes_of(*core._stores), key=lambda node: node.born):
            node.args = tuple([same[arg] for arg in node.args])
            alone = node.op in ("load", "store", "matmul", "table", "view")
            key = (
                id(node)
                if alone
                else (node.op, node.dtype, node.shape, repr(node.detail), *map(id, node.args))
            )
            same[node] = known.setdefault(key, node)
            if same[node] is node:
                self.nodes.append(node)

    def turn(self, node: Expr) -> int:
        return bisect(self._turns, node.born)

    def signature(self) -> Hashable:
        """Equal for cores whose instructions differ only in GM offsets and scalars."""
        place = {node: number for number, node in enumerate(self.nodes)}
        described = []
        for node in self.nodes:
            detail = node.detail
            if isinstance(detail, Load | Store):
                detail = detail.window._replace(offset=0), detail.origin
            elif node.op in ("adds", "muls", "maxs", "mins"):
                detail = None
            args = [place[arg] for arg in node.args]
            described.append(
                hash((node.op, node.shape, node.dtype, repr(detail), self.turn(node), *args))
            )
        return tuple(described)


def _is_users(frame: FrameType) -> bool:
    return not frame.f_globals.get("__name__", "").startswith("npusim.")
