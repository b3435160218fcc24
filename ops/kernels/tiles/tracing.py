"""The `core` that a tile kernel is written against. It records what one core is to do."""

import sys
import traceback
from bisect import bisect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from itertools import islice
from math import prod
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

from npusim.base import limits
from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.isa.chip import Chip, cube_types
from npusim.isa.dtypes import FLOATS, SIZES
from npusim.isa.instructions.indexed import INDEX_TYPES
from npusim.isa.packing import BITS, MX_BLOCK, MX_EXPONENTS
from npusim.isa.spec import BLOCK, ceil_div
from npusim.isa.user_core import line_of

from ..compiler.expr import BIRTHS, Expr, Permuted, Sliced, full, nodes_of, squeezed, where
from ..compiler.maths import clamp
from ..loops import chunk, unravel
from .indices import ends_of, first_of
from .misuse import misuse
from .slices import Picks, Slice, Window
from .tasks import MOST_LAG

SUMS = ".sums"  # after an output's name: the float32 tensor that its parts are added up in
_MOST_BUFFERS = 8


class Load(NamedTuple):
    window: Window
    origin: str
    picks: Picks | None = None
    buffers: int | None = None  # None for two, or one if there is no room


class Store(NamedTuple):
    window: Window
    adds: bool
    target: Slice
    origin: str
    picks: Picks | None = None
    buffers: int | None = None


class Product(NamedTuple):
    transpose_a: bool
    transpose_b: bool
    dtype: str  # that the cube computes in
    origin: str
    part: range  # of a's tile that is summed
    first_scales: tuple[int, ...] = ()  # the columns of MX scales at which it starts


class NeedsCube(Exception):
    """A kernel that was taken to be for the vector cores has a matmul."""


def dealt(count: int, index: int, cores: int) -> Iterator[int]:
    """A core's items. They are dealt back and forth, so that items that shrink even out."""
    for first in range(0, count, cores):
        item = first + (cores - 1 - index if first // cores % 2 else index)
        if item < count:
            yield item


class Choice(NamedTuple):
    """An item of a grid in a sample."""

    item: int
    weight: int = 1
    iterations: Sequence[int] = ()  # of each of its loops, in all the items that it stands for


class Selection(NamedTuple):
    """What is traced of a core's work. The default is all of it."""

    items: Sequence[Choice] | None = None  # of `grid`
    most_items: int | None = None  # of `share` and `grid`
    most_iterations: int | None = None  # of a `loop`


class TileCore:
    """Core `index` of `count`; with a matmul, a cube core together with its vector cores."""

    def __init__(
        self, chip: Chip, index: int, count: int, has_cube: bool, selection: Selection
    ) -> None:
        self.chip, self._index, self.count = chip, index, count
        self._has_cube, self._selection = has_cube, selection
        self._stores: list[Expr] = []
        # For each iteration of any loop: the number of its first node, and how many it stands for.
        self._starts: list[int] = []
        self._weights = [1]
        self._weight = 1
        self._iterations: Iterator[int] = iter(())  # for the loops of a grid's item
        self._has_looped = False  # whether a `loop` has ended in this iteration
        self._items = 0  # the most that any `share` or `grid` had to deal out
        self._sharing = self._has_grid = self._is_symbolic = self._is_individual = False
        self._integers: dict[Expr, Window] = {}  # the tiles that may pick rows, as they were loaded
        self._traced = self._calls = 0  # loads, stores and matmuls: those traced, and all

    @property
    def index(self) -> int:
        self._is_individual = True
        return self._index

    def _begin(self) -> None:
        self._starts.append(next(BIRTHS))
        self._weights.append(self._weight)
        self._has_looped = False

    @contextmanager
    def _dealing(self, count: int) -> Iterator[None]:
        if self._sharing:
            raise ArgumentError("this work is shared out already; loop inside with core.steps")
        self._items, self._sharing = max(self._items, count), True
        self._require_few(count // self.count)
        try:
            yield
        finally:
            self._sharing = False

    def _own_items(self, count: int) -> Iterator[int]:
        return islice(dealt(count, self._index, self.count), self._selection.most_items)

    def grid(self, *counts: int) -> Iterator[Any]:
        """This core's share of a grid, as symbolic indices: one, or a tuple for several counts."""
        sizes = [whole("count", n, 0) for n in counts]
        if self._has_grid or self._weight > 1 or not sizes:
            raise ArgumentError("a kernel has one core.grid, with a count or more, in no core.loop")
        self._has_grid = self._is_symbolic = True
        with self._dealing(prod(sizes)):
            for indices in self._grid_items(sizes):
                yield tuple(indices) if len(sizes) > 1 else indices[0]

    def _grid_items(self, sizes: Sequence[int]) -> Iterator[Sequence[Any]]:
        chosen: Iterable[Choice] | None = self._selection.items
        for choice in map(Choice, self._own_items(prod(sizes))) if chosen is None else chosen:
            self._weight, self._iterations = choice.weight, iter(choice.iterations)
            self._begin()
            yield unravel(choice.item, sizes)
        self._weight, self._iterations = 1, iter(())

    def loop(self, count: int) -> Iterator[Any]:
        """0 to `count` - 1, as a symbolic index. Each iteration must do the same on other tiles."""
        count, most, outer = whole("count", count, 0), self._selection.most_iterations, self._weight
        total, later = next(self._iterations, count * outer), self._iterations
        self._is_symbolic, self._iterations = True, iter(())
        self._require_few(most or count)
        for number, weight in _sampled(count, most, outer, total):
            self._weight = weight
            if number or self._has_looped or not self._starts:
                self._begin()
            yield number
        self._weight, self._iterations = outer, later
        self._has_looped |= bool(count)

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
        counts, self._is_individual = list(map(ceil_div, totals, sizes)), True
        with self._dealing(prod(counts)):
            for item in self._own_items(prod(counts)):
                self._begin()
                parts = tuple(map(chunk, totals, sizes, unravel(item, counts)))
                yield parts if several else parts[0]

    def steps(self, total: int, step: int) -> Iterator[range]:
        """All the ranges of `step` that cover `total`. Each one's work overlaps the next one's."""
        count = ceil_div(whole("total", total, 0), whole("step", step, 1))
        self._require_few(count)
        for number in range(count):
            if number or not self._starts:
                self._begin()
            yield chunk(total, step, number)

    def load(self, source: Slice, buffers: int | None = None) -> Expr:
        """A tile of an input. It goes to L1 if a matmul takes it, and to UB if maths does."""
        if not isinstance(source, Slice):
            raise ArgumentError(f"load takes a slice of an input, in GM, not {shown(source)}")
        if source.is_output:
            raise ArgumentError(f"{source} is an output, which cannot be loaded; keep its tile")
        window = source.window()
        load = Load(window, self._origin(), self._picks(source), _buffers(buffers))
        self._moved(source, load)
        tile = Expr("load", (), (window.rows, window.cols), window.dtype, load)
        tile = tile.to("int32") if tile.dtype == "int64" else tile  # TileOp checks that it fits
        if window.dtype in INDEX_TYPES and not load.picks:
            self._integers[tile] = window
        return tile

    def _picks(self, part: Slice) -> Picks | None:
        if part.picked is None:
            return None
        axis, tile = part.picked
        if tile not in self._integers:
            raise ArgumentError(
                f"rows are picked by {tile}, but the scalar unit reads their numbers from GM: "
                "index with core.load of an int32 or int64 input, with no maths on it"
            )
        return Picks(self._integers[tile], len(part.box[axis]))

    def _moved(self, part: Slice, how: Load | Store) -> None:
        """For an outline, which keeps where tiles come from and go."""

    def indices(self, part: range | slice, axis: int = 1) -> Expr:
        """The numbers of a range, in int32: as a column for axis 0, and as a row for axis 1."""
        if isinstance(part, slice) and part.step is None and part.stop is not None:
            start, stop = ends_of(part, 0)
            part = range(first_of(start), first_of(start) + int(stop - start))
        if not isinstance(part, range) or part.step != 1 or not part:
            raise ArgumentError(f"indices takes a range with step 1, not {shown(part)}")
        shape = (1, len(part)) if whole("axis", axis, 0, 1) else (len(part), 1)
        ramp = Expr("ramp", (), shape, "int32")
        return Expr("indices", (ramp,), shape, "int32", repr(float(part.start)))

    def store(
        self, target: Slice, tile: Expr | float, add: bool = False, buffers: int | None = None
    ) -> None:
        """Round a tile to an output's type and write it. With `add`, the stores are summed."""
        if not isinstance(target, Slice):
            raise ArgumentError(f"store takes a slice of an output first, not {shown(target)}")
        if not target.is_output:
            raise ArgumentError(f"{target} is an input, which is read-only")
        window = target.window()
        if isinstance(tile, Real):
            tile = full((window.rows, window.cols), float(tile), window.dtype)
        tile = _tile("the tile to store", tile)
        if (
            len(target.shape) == 1
            and not target.picked
            and squeezed(tile.shape) == squeezed(target.shape)
        ):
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
        store = Store(
            window, bool(add), target, self._origin(), self._picks(target), _buffers(buffers)
        )
        self._moved(target, store)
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
        packed: str = "",
        scales: Iterable[Expr] = (),
    ) -> Expr:
        """start + a @ b, in float32 or int32. If `start` is a matmul's, the sum stays in L0C.

        With `packed`, the tiles hold the bytes of such elements. An MX type has two `scales`.
        """
        if not self._has_cube:
            raise NeedsCube
        a, b = _tile("a", a), _tile("b", b)
        if isinstance(a.detail, Permuted):  # the load into L0 transposes for nothing
            a, transpose_a = a.args[0], not transpose_a
        if isinstance(b.detail, Permuted):
            b, transpose_b = b.args[0], not transpose_b
        m, k = a.shape[:: -1 if transpose_a else 1]
        other, n = b.shape[:: -1 if transpose_b else 1]
        if k != other:
            raise ArgumentError(
                f"a {a.shape} gives {k} columns and b {b.shape} gives {other} rows, which must be "
                "equal; check the slices, transpose_a and transpose_b"
            )
        if a.dtype != b.dtype:
            raise ArgumentError(f"a is {a.dtype} and b is {b.dtype}; make them alike with .to(...)")
        dtype = packed or ("hf32" if hf32 and a.dtype == "float32" else a.dtype)
        if isinstance(scales, Expr):
            raise ArgumentError("scales is one tile, but must be two: that of a, and that of b")
        operands = a, b, *(_tile("a scale", own) for own in scales)
        if packed or len(operands) > 2:
            _require_packed(packed, operands, sums_along_rows=transpose_b and not transpose_a)
        if dtype not in cube_types(self.chip):
            raise ArgumentError(
                f"the tiles are {dtype}, but the cube of {self.chip.name} takes "
                f"{', '.join(cube_types(self.chip))}; convert them with .to(...)"
            )
        wholes = [_whole_and_column(scale) for scale in operands[2:]]
        operands, firsts = (a, b, *(tile for tile, _ in wholes)), tuple(at for _, at in wholes)
        whole_a, first = _whole_and_column(a)
        if transpose_a or whole_a.op != "load" or first * SIZES[a.dtype] % BLOCK:
            whole_a, first = a, 0
        operands, transposed = (whole_a, *operands[1:]), (bool(transpose_a), bool(transpose_b))
        product = Product(*transposed, dtype, self._origin(), range(first, first + k), firsts)
        summed = "int32" if dtype in ("int8", "int4") else "float32"
        if isinstance(start, Expr) and (start.op, start.dtype) == ("matmul", summed):
            if start.shape != (m, n):
                raise ArgumentError(f"start has shape {start.shape}, but a @ b has {(m, n)}")
            return Expr("matmul", (*operands, start), (m, n), summed, product)
        result = Expr("matmul", operands, (m, n), summed, product)
        return result if start is None or isinstance(start, Real) and not start else result + start

    def unpack(self, tile: Expr, kind: str) -> Expr:
        """In float16: the two "int4" or "mxfp4" elements of each byte, or an 8-bit tile's own."""
        rows, cols = _tile("the tile", tile).shape
        if kind == tile.dtype and SIZES[kind] == 1:
            return Expr("cast", (tile,), tile.shape, "float16", "")
        if kind not in ("int4", "mxfp4") or tile.dtype != "uint8":
            raise ArgumentError(
                f"kind is {shown(kind)} and the tile is {tile.dtype}, but unpack takes uint8 with "
                '"int4" or "mxfp4", or a tile of an 8-bit type with that type'
            )
        return Expr("unpack", (tile,), (rows, 2 * cols), "float16", kind)

    def pack(self, tile: Expr, kind: str) -> Expr:
        """The bytes of "int4", "mxfp4" or "mxfp8" elements, rounded to nearest and saturated."""
        rows, cols = _tile("the tile", tile).shape
        if kind not in list(BITS):
            raise unknown("kind", kind, BITS)
        if cols % 2:
            raise ArgumentError(f"the tile has {cols} columns, but pack needs an even number")
        tile = tile.to("float16" if kind == "int4" else "float32")
        tile = clamp(tile, -448, 448) if kind == "mxfp8" else tile
        return Expr("pack", (tile,), (rows, cols * BITS[kind] // 8), "uint8", kind)

    def _origin(self) -> str:
        self._traced += 1
        self._calls += self._weight
        self._require_few(self._traced)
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


def tiles_of(core: TileCore, first: Any, count: Any, step: int) -> Iterator[slice]:
    """Of `count` elements from `first`: a loop over the whole ones, and then the rest."""
    for at in core.loop(count // step):
        yield slice(first + at * step, first + (at + 1) * step)
    if rest := int(count % step):
        for _ in core.loop(1):
            yield slice(first + count - rest, first + count)


def _sampled(count: int, most: int | None, outer: int, total: int) -> list[tuple[int, int]]:
    """The iterations of a loop that are traced, each with its weight.

    Those at its ends have the `outer` weight. Those between, by which the pipeline has filled,
    share the rest of `total`.
    """
    if most is None or count < most:
        return [(number, outer) for number in range(count)]
    head, tail = max(most // 3, MOST_LAG + 1), 2
    each, rest = divmod(total - (head + tail) * outer, most - head - tail)
    weights = [outer] * head + [each + (at < rest) for at in range(most - head - tail)]
    return [*enumerate(weights), *((number, outer) for number in range(count - tail, count))]


def _whole_and_column(tile: Expr) -> tuple[Expr, int]:
    """The load into L0 picks columns of a tile for nothing."""
    view = tile.detail
    is_cut = isinstance(view, Sliced) and view.axis == 1 and view.part.step == 1
    return (tile.args[0], view.part.start) if is_cut else (tile, 0)


def _require_packed(kind: str, tiles: Sequence[Expr], sums_along_rows: bool) -> None:
    if not kind:
        raise ArgumentError('scales are given, which need packed="mxfp4" or "mxfp8"')
    if kind not in list(BITS):
        raise unknown("packed", kind, BITS)
    if not sums_along_rows or any(tile.dtype != "uint8" for tile in tiles):
        raise ArgumentError("packed takes uint8 tiles with the sum along their rows: transpose_b")
    depth = tiles[0].shape[1] * 8 // BITS[kind]
    wanted = [(tile.shape[0], depth // MX_BLOCK) for tile in tiles[:2] if kind in MX_EXPONENTS]
    if wanted and depth % MX_BLOCK:
        raise ArgumentError(
            f"the sum has {depth} elements, but {kind} needs a multiple of {MX_BLOCK}"
        )
    if [tile.shape for tile in tiles[2:]] != wanted:
        raise ArgumentError(
            f"the scales have shapes {[tile.shape for tile in tiles[2:]]}, but these tiles of "
            f"{kind} need {wanted or 'none'}" + f": one for each {MX_BLOCK} elements" * bool(wanted)
        )


def _buffers(count: object) -> int | None:
    return None if count is None else whole("buffers", count, 1, _MOST_BUFFERS)


def _tile(name: str, value: object) -> Expr:
    if isinstance(value, Slice):
        raise ArgumentError(f"{name} is {value}, but must be a tile on the chip; use core.load")
    if not isinstance(value, Expr) or value.rank != 2:
        raise ArgumentError(f"{name} is {shown(value)}, but must be a tile, which has two axes")
    return value


def run_kernel(kernel: Callable[[TileCore], object], core: TileCore) -> None:
    """A refusal names the user's line."""
    try:
        kernel(core)
    except (ArgumentError, AttributeError, TypeError) as error:
        frames = [f for f in traceback.walk_tb(error.__traceback__) if _is_users(f[0])]
        words = str(error) if isinstance(error, ArgumentError) else misuse(error)
        if not frames or not words:
            raise
        frame, line = frames[-1]
        raise ArgumentError(f"{line_of(frame.f_code.co_filename, line)}: {words}") from None


class Trace:
    """What the stores need, in program order. Equal maths on equal tiles is there once."""

    def __init__(self, kernel: Callable[[TileCore], object], core: TileCore) -> None:
        run_kernel(kernel, core)
        self.items, self.calls, self.is_symbolic = core._items, core._calls, core._is_symbolic
        self._starts, self.weights = core._starts, core._weights  # the weights by iteration
        self.stores: list[Store] = [store.detail for store in core._stores]
        self.nodes: list[Expr] = []
        same: dict[Expr, Expr] = {}
        known: dict[Hashable, Expr] = {}
        for node in sorted(nodes_of(*core._stores), key=lambda node: node.born):
            node.args = tuple([same[arg] for arg in node.args])
            if node.op == "table" and _counts_up(node):
                node.op, node.detail = "ramp", None
            # Indices are made where they are used: kept for a later use, they would fill UB.
            alone = node.op in ("load", "store", "matmul", "table", "view", "indices")
            key = (
                id(node)
                if alone
                else (node.op, node.dtype, node.shape, repr(node.detail), *map(id, node.args))
            )
            same[node] = known.setdefault(key, node)
            if same[node] is node:
                self.nodes.append(node)

    def iteration(self, node: Expr) -> int:
        return bisect(self._starts, node.born)

    def signature(self) -> str:
        """Equal for cores whose instructions differ only in GM offsets and scalars."""
        place = {node: number for number, node in enumerate(self.nodes)}
        described: list[Any] = [self.weights]
        for node in self.nodes:
            detail = node.detail
            if isinstance(detail, Load | Store):
                picks = detail.picks and (detail.picks.index.shape, detail.picks.rows)
                detail = detail.window.shape, detail.origin, picks, detail.buffers
            elif node.op in ("adds", "muls", "maxs", "mins", "indices"):
                detail = None
            args = [place[arg] for arg in node.args]
            described.append((node.op, node.shape, node.dtype, detail, self.iteration(node), *args))
        return digest(described)

    def numbers(self) -> list[Any]:
        """What the signature leaves out."""
        return [
            (node.detail.window.offset, node.detail.picks)
            if isinstance(node.detail, Load | Store)
            else node.detail
            for node in self.nodes
        ]


def _counts_up(table: Expr) -> bool:
    is_line = table.rank == 2 and 1 in table.shape
    return is_line and table.detail.reshape(-1).tolist() == list(range(table.size))


def digest(values: Sequence[Any]) -> str:
    return blake2b(repr(values).encode(), digest_size=8).hexdigest()


def _is_users(frame: FrameType) -> bool:
    return not frame.f_globals.get("__name__", "").startswith("npusim.")
