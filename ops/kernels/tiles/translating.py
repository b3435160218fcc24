"""From a core's trace to tasks: the cube's work, and the tiles' ways between the memories."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from npusim.base.caches import cached
from npusim.base.errors import ArgumentError
from npusim.isa.chip import Chip
from npusim.isa.dtypes import FLOATS, SIZES
from npusim.isa.instructions import Fixpipe, Instruction, Load2d, LoadScales, Mmad, Nd2Nz, Vdrain
from npusim.isa.limits import MAX_SIDE
from npusim.isa.memory import Address
from npusim.isa.packing import BITS, MX_BLOCK
from npusim.isa.spec import BLOCK, N0, ceil_div, round_up

from ..compiler.expr import Expr
from ..loops import DoesNotFit, balanced, chunks, copy_plan
from .rearranging import crosses_rows, is_rearranged, ramp, rearranged
from .slices import Window
from .tasks import WORKSPACES, Buffer, Task
from .tracing import Load, Product, Store, Trace
from .vector_work import UbTile, VectorCode, VectorWork

_LEAVES = ("load", "const", "ramp", "compare")  # a comparison is done where something selects by it
_PRODUCTS = ("matmul", "rows")
_VIEWS = ("view", "squeeze", "take", "table")


class _Operand(NamedTuple):
    """A matmul's tile in L1, in column blocks. `transposed` says that k runs down its rows."""

    buffer: Buffer
    rows: int
    cols: int
    dtype: str
    transposed: bool


def is_rounded_product(node: Expr) -> bool:
    """A matmul's result, or that in a narrower float: the way out of L0C rounds for nothing."""
    if node.op == "cast" and node.dtype in FLOATS and not node.detail:
        return node.args[0].op in _PRODUCTS and node.args[0].is_float
    return node.op in _PRODUCTS


def mixes_rows(trace: Trace) -> bool:
    """Whether rows are reduced together or moved, so that vector cores cannot split them."""
    summed = (n.op == "reduce" and n.shape[0] != n.args[0].shape[0] for n in trace.nodes)
    return any(summed) or any(map(crosses_rows, trace.nodes))


class Translation:
    def __init__(self, trace: Trace, chip: Chip, vectors: int, code: VectorCode) -> None:
        self.trace, self.chip = trace, chip
        smallest = min((SIZES[n.dtype] for n in trace.nodes if n.op != "compare"), default=4)
        self.work = VectorWork(code, vectors, smallest, self._into_ub)
        self.tasks = self.work.tasks
        self.macs = self.mmads = 0
        self._l1: dict[Expr, Buffer] = {}
        self._l0c: dict[Expr, Buffer] = {}
        self._readers = Counter(arg for node in trace.nodes for arg in node.args)
        for node in trace.nodes:
            self.work.born, self.work.iteration = node.born, trace.iteration(node)
            if node.op == "matmul":
                self._multiply(node, node.detail)
            elif node.op == "store":
                self._store(node.args[0], node.detail)
            elif is_rearranged(node):
                self.work.hold(node, rearranged(self.work, node))
            elif node.op in _VIEWS or node.rank > 2:
                raise ArgumentError(
                    f"{self._next_line(node)}: its tile comes from one that is reshaped or "
                    "gathered, which only a tensor in GM can be"
                )
            elif node.op not in _LEAVES and not is_rounded_product(node):
                self.work.compute(node)

    def _next_line(self, source: Expr) -> str:
        made = {source}
        for node in self.trace.nodes:
            if not made.isdisjoint(node.args):
                made.add(node)
                if isinstance(node.detail, Store | Product):
                    return node.detail.origin
        raise AssertionError("a store needs every node")

    def _has(self, feature: str) -> bool:
        return feature in self.chip.features

    @contextmanager
    def _right_after(self, node: Expr) -> Iterator[None]:
        """Tasks go where the source makes the tile, though only its first reader asks for them."""
        work, before = self.work, (self.work.born, self.work.iteration)
        work.born, work.iteration = node.born, self.trace.iteration(node)
        yield
        work.born, work.iteration = before

    def _on_cube(
        self,
        pipe: str,
        emit: Callable[[], Sequence[Instruction]],
        reads: Sequence[Buffer],
        writes: Sequence[Buffer],
        origin: str,
        **more: Any,
    ) -> None:
        born, iteration = self.work.born, self.work.iteration
        self.tasks.append(
            Task("cube", pipe, lambda _: emit(), reads, writes, born, iteration, origin, **more)
        )

    def _into_ub(self, node: Expr) -> UbTile:
        if isinstance(node.detail, Load):
            window, origin, picks, buffers = node.detail
            with self._right_after(node):
                site = origin, window.name
                return self.work.load(lambda: window, window, origin, site, (), picks, buffers)
        if node.op == "ramp":
            return ramp(self.work, node.shape)
        if node.op == "compare":  # as a tile of its own, only to be spread or converted
            raise ArgumentError(f"{self._next_line(node)}: convert the comparison with .to(...)")
        product = node.args[0] if node.op == "cast" else node
        # A fixpipe that waited for room in UB, strip by strip, would hold up the cube core.
        if not self._has("fixpipe") or self._has("l0c_to_ub") and product.op == "matmul":
            return self._drain(product, node.dtype)
        buffer, through = _workspace("vector", node, self._sums(product)[0].origin)
        self._fix(product, through, [buffer])
        return self.work.load(through, through(), buffer.origin, buffer.origin, [buffer])

    def _sums(self, product: Expr) -> tuple[Buffer, int]:
        """Its buffer in L0C, and its first row there."""
        if product.op == "rows":
            return self._l0c[product.args[0]], product.detail.start
        return self._l0c[product], 0

    def _drain(self, product: Expr, dtype: str) -> UbTile:
        """Straight from L0C: by the vector unit of a coupled core, or by the fixpipe."""
        work, (acc, first), (rows, cols) = self.work, self._sums(product), product.shape
        held, stride = work.new(product.shape, dtype, "lanes", acc.origin), round_up(cols, N0) * 4

        def move(kind: type[Fixpipe], core: int) -> list[Instruction]:
            part = work.share(rows, core)
            ends = held.buffer.address, acc.address + (first + part.start) * stride
            operands = *ends, dtype, len(part), cols, stride, held.pitch
            return [kind(*operands, vector_core=core, src_dtype=product.dtype)] if part else []

        def to_each() -> list[Instruction]:
            return [x for core in range(work.cores) for x in move(Fixpipe, core)]

        with self._right_after(product):
            if self._has("fixpipe"):
                self._on_cube("fixpipe", to_each, [acc], [held.buffer], acc.origin, site=acc.origin)
            else:
                work.add("vector", partial(move, Vdrain), [acc], [held.buffer], acc.origin)
        return held

    def _fix(
        self,
        product: Expr,
        window: Callable[[], Window],
        into: Sequence[Buffer],
        adds: bool = False,
    ) -> None:
        (acc, first), (rows, cols) = self._sums(product), product.shape

        def emit() -> list[Instruction]:
            to, stride = window(), round_up(cols, N0) * 4
            src = acc.address + first * stride
            operands = to.at(0), src, to.dtype, rows, cols, stride, to.pitch
            return [Fixpipe(*operands, atomic=adds, src_dtype=product.dtype)]

        with self._right_after(product.args[0] if product.op == "rows" else product):
            self._on_cube("fixpipe", emit, [acc], into, acc.origin)

    def _store(self, tile: Expr, store: Store) -> None:
        window, origin = store.window, store.origin
        if is_rounded_product(tile) and self._has("fixpipe") and not store.picks:
            self._fix(tile.args[0] if tile.op == "cast" else tile, lambda: window, (), store.adds)
        else:
            site = origin, window.name
            self.work.store(
                tile,
                lambda: window,
                window.stride,
                origin,
                site,
                store.adds,
                (),
                store.picks,
                store.buffers,
            )

    def _in_l1(self, node: Expr, origin: str) -> Buffer:
        if node in self._l1:
            return self._l1[node]
        rows, cols = node.shape
        blocks = ceil_div(cols * SIZES[node.dtype], BLOCK)
        origin = node.detail.origin if isinstance(node.detail, Load) else origin
        l1 = self._l1[node] = Buffer("l1", rows * blocks * BLOCK, origin)
        if isinstance(node.detail, Load) and not node.detail.picks:  # a gather goes to UB
            window = node.detail.window
            with self._right_after(node):
                self._load_l1(l1, lambda: window, (), (origin, window.name), node.detail.buffers)
        elif self._has("ub_to_l1"):
            with self._right_after(node):
                self._send(self.work.in_rows(node), l1, blocks)
        else:
            buffer, through = _workspace("cube", node, origin)
            with self._right_after(node):
                self.work.store(node, through, through().stride, origin, origin, into=[buffer])
            self._load_l1(l1, through, [buffer], origin)
        return l1

    def _send(self, held: UbTile, l1: Buffer, blocks: int) -> None:
        def emit(core: int) -> Sequence[Instruction]:
            rows = self.work.share(held.rows, core)
            if not rows or core and held.rows == 1:
                return ()
            loops = (len(rows), BLOCK, held.pitch), (blocks, held.rows * BLOCK, BLOCK)
            return copy_plan(BLOCK, loops).instructions(
                l1.address + rows.start * BLOCK, held.buffer.address
            )

        self.work.add("mte3", emit, [held.buffer], [l1], l1.origin, site=l1.origin)

    def _load_l1(
        self,
        l1: Buffer,
        window: Callable[[], Window],
        after: Sequence[Buffer],
        site: object,
        buffers: int | None = None,
    ) -> None:
        def emit() -> Sequence[Instruction]:
            source = window()
            at, pitch = source.at(0), source.rows * BLOCK
            if self._has("nd2nz"):
                return [
                    Nd2Nz(
                        l1.address, at, source.dtype, source.rows, source.cols, source.pitch, pitch
                    )
                ]
            return _in_blocks(l1.address, source, not after)

        self._on_cube("mte2", emit, after, [l1], l1.origin, site=site, late=True, buffers=buffers)

    def _multiply(self, node: Expr, product: Product) -> None:
        (m, n), origin, (left, right, *start) = node.shape, product.origin, node.args
        pairs = zip(start, product.first_scales, strict=False)
        scales = [(self._in_l1(own, origin), own.shape[0], first) for own, first in pairs]
        start = start[len(scales) :]
        each = 8 // BITS.get(product.dtype, 8)  # elements in a stored one
        a = _Operand(
            self._in_l1(left, origin), left.shape[0], left.shape[1], left.dtype, product.transpose_a
        )
        b = _Operand(
            self._in_l1(right, origin),
            right.shape[0],
            right.shape[1],
            right.dtype,
            not product.transpose_b,
        )
        if start and self._readers[start[0]] > 1:
            raise ArgumentError(
                f"{origin}: start goes on summing in L0C, so it cannot be used elsewhere too; "
                "write start + core.matmul(a, b) instead"
            )
        if max(m, n) > MAX_SIDE:
            raise DoesNotFit(
                f"{origin}: the product has shape {(m, n)}, but a side is at most {MAX_SIDE:,}"
            )
        sides = round_up(m, N0), round_up(n, N0)
        acc = self._l0c[start[0]] if start else Buffer("l0c", sides[0] * sides[1] * 4, origin)
        self._l0c[node] = acc
        k, c0 = len(product.part), BLOCK // SIZES[a.dtype]
        blocks = min(self.chip.l0a.size // sides[0], self.chip.l0b.size // sides[1]) // (2 * BLOCK)
        weight = self.trace.weights[self.work.iteration]
        self.macs += m * n * k * each * weight
        for part in chunks(k, balanced(k, min(max(blocks, 1) * c0, MAX_SIDE // each), c0)):
            nbytes = ceil_div(len(part), c0) * BLOCK
            l0 = Buffer("l0a", sides[0] * nbytes, origin), Buffer("l0b", sides[1] * nbytes, origin)
            feed = partial(
                _feed, l0, (a, b), (product.part[part.start : part.stop], part), scales, each
            )
            reads = [a.buffer, b.buffer, *(buffer for buffer, *_ in scales)]
            self._on_cube("mte1", feed, reads, l0, origin, site="l0", late=True)
            goes_on = bool(start or part.start)
            mmad = partial(_sum, acc, l0, (product.dtype, m, n, len(part) * each, goes_on))
            self._on_cube("cube", mmad, [*l0, *[acc] * goes_on], [acc], origin, site="l0")
            self.mmads += weight


def _workspace(reader: str, node: Expr, origin: str) -> tuple[Buffer, Callable[[], Window]]:
    (rows, cols), size = node.shape, SIZES[node.dtype]
    stride = round_up(cols * size, BLOCK) // size
    buffer = Buffer(WORKSPACES[reader], rows * stride * size, origin)
    return buffer, lambda: Window(
        buffer.memory, node.dtype, buffer.offset // size, rows, cols, stride
    )


def _in_blocks(l1: Address, source: Window, may_overrun: bool) -> list[Instruction]:
    """Without nd2nz, a burst for each block. A last block's bytes beyond the tile are unused."""
    blocks, rest = divmod(source.cols * SIZES[source.dtype], BLOCK)
    pitch, found = source.rows * BLOCK, list[Instruction]()
    whole = source.rows - 1 if rest and may_overrun and source.pitch >= BLOCK else 0

    def copy(rows: range, first: int, count: int, nbytes: int) -> None:
        if rows and count and nbytes:
            plan = copy_plan(nbytes, ((len(rows), BLOCK, source.pitch), (count, pitch, BLOCK)))
            dst = l1 + rows.start * BLOCK + first * pitch
            found.extend(plan.instructions(dst, source.at(rows.start) + first * BLOCK))

    copy(range(whole), 0, blocks + 1, BLOCK)
    copy(range(whole, source.rows), 0, blocks, BLOCK)
    copy(range(whole, source.rows), blocks, 1, rest)
    return found


def _feed(
    l0: Sequence[Buffer],
    operands: Sequence[_Operand],
    parts: Sequence[range],
    scales: Sequence[tuple[Buffer, int, int]],
    each: int,
) -> list[Instruction]:
    triples = zip(l0, operands, parts, strict=True)
    loads = [
        _load2d(dst.memory, dst.offset, x.buffer.offset, *x[1:], own) for dst, x, own in triples
    ]
    first, count = (n * each // MX_BLOCK for n in (parts[1].start, len(parts[1])))
    for dst, (l1, rows, start) in zip(l0, scales, strict=False):
        loads.append(LoadScales(dst.address, l1.address, rows, count, rows * BLOCK, start + first))
    return loads


@cached(4096)
def _load2d(
    memory: str, to: int, at: int, rows: int, cols: int, dtype: str, transposed: bool, part: range
) -> Instruction:
    dst, src, pitch = Address(memory, to), Address("l1", at), rows * BLOCK
    if transposed:
        return Load2d(dst, src + part.start * BLOCK, dtype, len(part), cols, pitch, True)
    return Load2d(
        dst, src + part.start * SIZES[dtype] // BLOCK * pitch, dtype, rows, len(part), pitch
    )


def _sum(acc: Buffer, l0: Sequence[Buffer], operands: tuple[Any, ...]) -> list[Instruction]:
    return [_mmad(acc.offset, l0[0].offset, l0[1].offset, operands)]


@cached(4096)
def _mmad(acc: int, a: int, b: int, operands: tuple[Any, ...]) -> Instruction:
    return Mmad(Address("l0c", acc), Address("l0a", a), Address("l0b", b), *operands)
