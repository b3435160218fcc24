"""Tiles in UB, and the vector tasks on them. The vector cores of a group split a tile's rows."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import product
from typing import Any, Literal, NamedTuple

from npusim.isa.chip import Chip
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Gather, Instruction, Scatter, Vcast, Vpack, Vtranspose, Vunpack
from npusim.isa.instructions.vector import MAX_REPEATS, VECTOR
from npusim.isa.memory import Address
from npusim.isa.packing import BITS
from npusim.isa.spec import BLOCK, ceil_div, round_up

from ..compiler.emit import Emitter, VectorLoop
from ..compiler.expr import Expr
from ..compiler.forms import WORDS
from ..legalise import needs_scratch
from ..loops import chunk, chunks, copy_plan
from .slices import Picks, Window
from .tasks import Buffer, Task

# "lanes": row by row. A tile of one column may also be "packed", its elements side by side, or
# "blocks", each filling one so that a block stride of 0 broadcasts it.
Form = Literal["lanes", "packed", "blocks"]


class Part(NamedTuple):
    """One core's rows of a tile."""

    offset: int
    rows: int
    cols: int
    dtype: str
    form: Form
    pitch: int  # bytes from row to row

    @property
    def address(self) -> Address:
        return Address("ub", self.offset)


class UbTile(NamedTuple):
    buffer: Buffer
    rows: int
    cols: int
    dtype: str
    form: Form
    pitch: int


class VectorCode:
    """The instructions for parts of tiles. A loop asks for the same ones again and again."""

    def __init__(self, chip: Chip) -> None:
        self.emit = Emitter(chip)
        self.of: Callable[..., Sequence[Instruction]] = cache(self._of)

    def _of(self, action: str, detail: Any, *parts: Part) -> Sequence[Instruction]:
        if not parts[0].rows:
            return ()
        found: Sequence[Instruction] = getattr(self, f"_{action}")(detail, *parts)
        return found

    def _loops(self, dst: Part, *sources: Part) -> list[VectorLoop]:
        parts = (dst, *sources)
        along = tuple(BLOCK * (part.form == dst.form) for part in parts)
        down = tuple(part.pitch * (part.rows == dst.rows) for part in parts)
        return [(dst.pitch // BLOCK, along), (dst.rows, down)]

    def _arithmetic(self, detail: tuple[str, str | None], *parts: Part) -> list[Instruction]:
        op, scalar = detail
        at, value = [part.address for part in parts], None if scalar is None else float(scalar)
        return self.emit.arithmetic(op, parts[0].dtype, at, self._loops(*parts), value)

    def _fill(self, value: str, dst: Part) -> list[Instruction]:
        return self.emit.fill(dst.address, float(value), dst.dtype, self._loops(dst))

    def _expand(self, _: None, dst: Part, src: Part) -> list[Instruction]:
        return self.emit.copy(dst.address, src.address, self._loops(dst, src))

    def _select(self, mode: str, dst: Part, bits: Part, *sources: Part) -> list[Instruction]:
        at, dtypes = [part.address for part in (dst, *sources)], (sources[0].dtype, dst.dtype)
        return self.emit.select(mode, dtypes, at, bits.address, self._loops(dst, *sources))

    def _cast(self, rounding: str, dst: Part, src: Part) -> list[Instruction]:
        count = dst.rows * dst.pitch // SIZES[dst.dtype]
        return self.emit.cast(dst.address, src.address, dst.dtype, src.dtype, count, rounding)

    def _repack(self, kind: str, dst: Part, src: Part) -> list[Instruction]:
        """Between a float type and bytes. Where the rows' gaps match, it is one run."""
        wide, raw = (src, dst) if dst.dtype == "uint8" else (dst, src)
        size, each = SIZES[wide.dtype], 8 // BITS[kind]
        is_run = wide.pitch == raw.pitch * each * size
        rows, count = (1, wide.rows * wide.pitch // size) if is_run else (wide.rows, wide.cols)
        found: list[Instruction] = []
        for row, part in product(range(rows), chunks(count, (MAX_REPEATS - 1) * VECTOR // size)):
            floats = wide.address + row * wide.pitch + part.start * size
            codes = raw.address + row * raw.pitch + part.start // each
            if kind == "mxfp8":
                found.append(Vcast(codes, floats, "float8_e4m3fn", wide.dtype, len(part)))
            elif wide is src:
                found.append(Vpack(codes, floats, wide.dtype, kind, len(part)))
            else:
                found.append(Vunpack(floats, codes, wide.dtype, kind, len(part)))
        return found

    def _spread(self, _: None, dst: Part, src: Part) -> list[Instruction]:
        if src.form == "packed":
            return self.emit.spread(dst.address, src.address, dst.dtype, dst.rows)
        return self.emit.spread(dst.address, src.address, dst.dtype, 1, dst.rows, src.pitch)

    def _transpose(self, _: None, dst: Part, src: Part) -> list[Instruction]:
        """Into the packed form, or out of it."""
        shape = (dst.rows, 1, 0, src.pitch) if dst.form == "packed" else (1, dst.rows, dst.pitch, 0)
        return [Vtranspose(dst.address, src.address, dst.dtype, *shape)]

    def _across(self, op: str, folded: Part, sums: Part, packed: Part, dst: Part, src: Part) -> Any:
        scratch, rows = (folded.address, sums.address, packed.address), [(src.rows, src.pitch)]
        return self.emit.across(op, dst.dtype, dst.address, src.address, src.cols, rows, scratch)

    def _down(self, op: str, folded: Part, dst: Part, src: Part) -> list[Instruction]:
        found, source, count = [], src.address, src.rows
        lanes = [(src.pitch // BLOCK, BLOCK)]
        while count > 1:
            target = folded.address if count > 2 else dst.address
            found += self.emit.fold(op, dst.dtype, target, source, (count, src.pitch), lanes)
            source, count = target, ceil_div(count, 2)
        return found

    def folds_rows(self, op: str, src: Part) -> bool:
        """Whether reducing across these rows takes scratch as large as they are."""
        apart = [src._replace(offset=n << 30) for n in range(5)]
        return any(x.writes()[0].start.offset < 1 << 30 for x in self.of("across", op, *apart))


class VectorWork:
    """Adds the tasks for expressions, whose leaves `fetch` brings into UB."""

    def __init__(
        self, code: VectorCode, cores: int, smallest: int, fetch: Callable[[Expr], UbTile]
    ) -> None:
        """Rows are whole blocks even in a type of `smallest` bytes, so that a cast is one run."""
        self.code, self.cores, self._fetch = code, cores, fetch
        self.align = BLOCK // min(smallest, 4)
        self.tasks: list[Task] = []
        self.born = self.iteration = 0  # of the tasks that are added
        self.has_gaps = False  # whether instructions read bytes that no load has written
        self.needs_scratch = False  # in the pass for the chip's limits
        self._held: dict[Expr, UbTile] = {}
        self._converted: dict[tuple[Buffer, Form], UbTile] = {}

    def share(self, rows: int, core: int) -> range:
        """Every core has the whole of a tile of one row."""
        return chunk(rows, ceil_div(rows, self.cores), core) if rows > 1 else range(1)

    def part(self, held: UbTile, core: int) -> Part:
        return Part(held.buffer.owner.offset, len(self.share(held.rows, core)), *held[2:])

    def new(self, shape: Sequence[int], dtype: str, form: Form, origin: str) -> UbTile:
        rows, cols = shape
        pitch = {"blocks": BLOCK, "packed": SIZES[dtype]}.get(form)
        if pitch is None:
            pitch = round_up(cols, self.align) * SIZES[dtype]
            self.has_gaps |= bool(cols % self.align)
        nbytes = round_up(ceil_div(rows, self.cores) * pitch, BLOCK)
        return UbTile(Buffer("ub", nbytes, origin), rows, cols, dtype, form, pitch)

    def add(
        self,
        pipe: str,
        emit: Callable[[int], Sequence[Instruction]],
        reads: Sequence[Buffer],
        writes: Sequence[Buffer],
        origin: str,
        **more: Any,
    ) -> None:
        self.tasks.append(
            Task("vector", pipe, emit, reads, writes, self.born, self.iteration, origin, **more)
        )

    def _run(
        self,
        action: str,
        detail: Any,
        results: Sequence[UbTile],
        *sources: UbTile,
        **more: Any,
    ) -> None:
        def emit(core: int) -> Sequence[Instruction]:
            return self.code.of(action, detail, *[self.part(h, core) for h in (*results, *sources)])

        op = detail[0] if action == "arithmetic" else {"across": "reduce"}.get(action, action)
        if sources and not self.needs_scratch:
            self.needs_scratch = needs_scratch(self.code.emit.chip, op, sources[0].dtype)
        reads, writes = [h.buffer for h in sources], [h.buffer for h in results]
        self.add("vector", emit, reads, writes, results[0].buffer.origin, **more)

    def held(self, node: Expr) -> UbTile:
        if node not in self._held:
            if node.op == "const":
                self._held[node] = self.new((1, 1), node.dtype, "blocks", "a constant")
                self._run("fill", repr(node.detail), [self._held[node]], late=True)
            else:
                self._held[node] = self._fetch(node)
        return self._held[node]

    def hold(self, node: Expr, tile: UbTile) -> None:
        self._held[node] = tile

    def in_form(self, held: UbTile, form: Form) -> UbTile:
        if held.form == form:
            return held
        if (held.buffer, form) not in self._converted:
            new = self.new((held.rows, 1), held.dtype, form, held.buffer.origin)
            self._run("spread" if form == "blocks" else "transpose", None, [new], held, late=True)
            self._converted[held.buffer, form] = new
        return self._converted[held.buffer, form]

    def in_rows(self, node: Expr) -> UbTile:
        """With each row starting a block, as a transfer needs."""
        held = self.held(node)
        return self.in_form(held, "lanes") if held.form == "packed" else held

    def _operand(self, node: Expr) -> UbTile:
        held = self.held(node)
        return self.in_form(held, "blocks") if held.cols == 1 else held

    def _result(self, shape: Sequence[int], dtype: str, sources: Sequence[UbTile]) -> UbTile:
        rows, cols = (1, 1, *shape)[-2:]
        origin = max(sources, key=lambda held: held.buffer.nbytes).buffer.origin
        return self.new((rows, cols), dtype, "lanes" if cols > 1 else "blocks", origin)

    def compute(self, node: Expr) -> None:
        make = {"cast": self._cast, "reduce": self._reduce, "expand": self._expand}
        make |= dict.fromkeys(("pack", "unpack"), self._repacked)
        self._held[node] = make.get(node.op, self._elementwise)(node)

    def _elementwise(self, node: Expr) -> UbTile:
        sources = [self._operand(arg) for arg in node.args]
        result = self._result(node.shape, node.dtype, sources)
        same = [held.buffer for held in sources if held[1:3] == result[1:3]]
        if node.op == "select":
            bits = Buffer("ub", round_up(result.buffer.nbytes // 32, BLOCK), result.buffer.origin)
            results = [result, result._replace(buffer=bits)]
            self._run("select", node.detail, results, *sources, in_place=same)
        else:
            op = "adds" if node.op == "indices" else node.op
            self._run("arithmetic", (op, node.detail), [result], *sources, in_place=same)
        return result

    def _expand(self, node: Expr) -> UbTile:
        (source,) = node.args
        wide = (
            self._operand(source)
            if SIZES[source.dtype] == 4
            else self._as(self.held(source), source.wide().dtype)
        )
        wide = self.in_form(wide, "blocks") if wide.cols == 1 else wide
        result = self._result(node.shape, wide.dtype, [wide])
        self._run("expand", None, [result], wide)
        return result if wide.dtype == node.dtype else self._as(result, node.dtype)

    def _cast(self, node: Expr) -> UbTile:
        return self._as(self.held(node.args[0]), node.dtype, node.detail or "")

    def _repacked(self, node: Expr) -> UbTile:
        source = self.in_rows(node.args[0])
        result = self.new(node.shape, node.dtype, "lanes", source.buffer.origin)
        self._run("repack", node.detail, [result], source)
        return result

    def _as(self, source: UbTile, dtype: str, rounding: str = "") -> UbTile:
        if source.form == "blocks" and SIZES[dtype] != 4:
            source = self.in_form(source, "packed")
        result = self.new(source[1:3], dtype, source.form, source.buffer.origin)
        self._run("cast", rounding, [result], source)
        return result

    def _reduce(self, node: Expr) -> UbTile:
        source, op = self._operand(node.args[0]), node.detail
        origin = source.buffer.origin
        if source.rows != node.shape[0]:
            result = self._result((1, source.cols), node.dtype, [source])
            folded = self.new(
                (ceil_div(source.rows, 2), source.cols), node.dtype, source.form, origin
            )
            self._run("down", op, [folded, result], source, in_place=[source.buffer])
            source = result
        if source.cols == node.shape[1]:
            return source
        result, packed = (
            self.new((source.rows, 1), node.dtype, f, origin) for f in ("blocks", "packed")
        )
        rows = ceil_div(source.rows, self.cores)
        sums = Buffer("ub", rows * round_up(ceil_div(source.cols, WORDS) * 4, BLOCK), origin)
        shares = {self.part(source, core)._replace(offset=0) for core in range(self.cores)}
        folds = any(self.code.folds_rows(op, part) for part in shares)
        folded = source._replace(
            buffer=Buffer("ub", source.buffer.nbytes if folds else BLOCK, origin)
        )
        scratch = [folded, source._replace(buffer=sums), packed]
        self._run("across", op, [*scratch, result], source, in_place=[source.buffer] * folds)
        return result

    def load(
        self,
        window: Callable[[], Window],
        like: Window,
        origin: str,
        site: Hashable,
        after: Sequence[Buffer] = (),
        picks: Picks | None = None,
        buffers: int | None = None,
    ) -> UbTile:
        """`window` is known only once buffers lie. It has the shape and the stride of `like`."""
        is_run = like.cols == 1 and (like.stride == 1 or like.rows == 1) and not picks
        held = self.new((like.rows, like.cols), like.dtype, "packed" if is_run else "lanes", origin)

        def emit(core: int) -> Sequence[Instruction]:
            rows = self.share(held.rows, core)
            return _load(held, window(), rows, picks) if rows else ()

        self.add("mte2", emit, after, [held.buffer], origin, site=site, late=True, buffers=buffers)
        return held

    def store(
        self,
        node: Expr,
        window: Callable[[], Window],
        stride: int,
        origin: str,
        site: Hashable,
        adds: bool = False,
        into: Sequence[Buffer] = (),
        picks: Picks | None = None,
        buffers: int | None = None,
    ) -> None:
        held = self.held(node)
        if held.cols == 1 and held.rows > 1:
            held = self.in_form(held, "packed") if stride == 1 and not picks else self.in_rows(node)

        def emit(core: int) -> Sequence[Instruction]:
            rows = self.share(held.rows, core) if held.rows > 1 or not core else range(0)
            return _store(held, window(), rows, picks, held.dtype if adds else "") if rows else ()

        self.add("mte3", emit, [held.buffer], into, origin, site=site, buffers=buffers)


def _load(held: UbTile, window: Window, rows: range, picks: Picks | None) -> Sequence[Instruction]:
    ub, nbytes = held.buffer.address, held.cols * SIZES[held.dtype]
    if picks:
        return [Gather(ub, window.at(0), dst_step=held.pitch, **_picking(window, rows, picks))]
    plan = copy_plan(nbytes, ((len(rows), held.pitch, window.pitch),))
    return plan.instructions(ub, window.at(rows.start))


def _store(
    held: UbTile, window: Window, rows: range, picks: Picks | None, atomic: str
) -> Sequence[Instruction]:
    ub, nbytes = held.buffer.address, held.cols * SIZES[held.dtype]
    if picks:
        operands = _picking(window, rows, picks)
        return [Scatter(window.at(0), ub, src_step=held.pitch, atomic=atomic, **operands)]
    plan = copy_plan(nbytes, ((len(rows), window.pitch, held.pitch),))
    return plan.instructions(window.at(rows.start), ub, atomic)


def _picking(window: Window, rows: range, picks: Picks) -> dict[str, Any]:
    """The operands that a gather and a scatter have in common."""
    index = picks.index
    step = index.pitch if index.rows > 1 else SIZES[index.dtype]
    return {
        "index": index.at(0) + rows.start * step,
        "index_dtype": index.dtype,
        "index_step": step,
        "rows": picks.rows,
        "row_stride": window.pitch,
        "nbytes": window.cols * SIZES[window.dtype],
        "repeats": len(rows),
    }
