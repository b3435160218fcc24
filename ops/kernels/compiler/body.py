"""The instructions of one routine for one shape of tile."""

from collections.abc import Callable, Sequence
from math import prod

from npusim.isa.core import Core
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Gather, Instruction, Scatter, Vdup, Vtranspose
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, ceil_div, round_up

from ..loops import strided_copy
from .emit import FOLDS, Emitter, VectorLoop, loop_offsets, merged
from .forms import WORDS, Form, Geometry
from .schedule import Action, Routine, Value
from .space import Space, Tile


def operand_name(number: int) -> str:
    return f"t{number}"


class Body:
    """On the chip, whole rows are worked on, padding and all; only `valid` is reduced or stored."""

    def __init__(
        self, emitter: Emitter, space: Space, geometry: Geometry, tile: Tile, first: Tile
    ) -> None:
        self.emit, self.space, self.geometry, self.tile = emitter, space, geometry, tile
        self.shape = tile.shape
        self.first = first  # the first tile of the inner loops, whose layout their totals have

    def reads_gaps(self, routine: Routine) -> bool:
        """Whether it works on bytes that no load has written."""
        geometry, shape = self.geometry, self.shape
        # A transpose goes by each row's length, and the others by its pitch.
        whole_rows = (action for action in routine.actions if action.op != "transpose")
        forms = {value.form for action in whole_rows for value in (action.dst, *action.args)}
        varying, moved = self.space.varying, self.tile.moved
        return (
            any(moved[n][digit] < shape[digit] for n, _ in routine.loads for digit in varying[n])
            or any(value.form.gap > 1 for _, value in routine.loads)
            or any(
                geometry.rows(form, shape) > 1
                and geometry.length(form, shape) != geometry.pitch(form, shape)
                for form in forms
            )
        )

    def transfer(
        self,
        core: Core,
        number: int,
        form: Form,
        buffer: Address,
        offsets: Sequence[int],
        end: float = 0,
    ) -> None:
        """Load or store an operand's tile. `offsets` are those of every operand in GM.

        A ragged burst is slow, so a load takes whole blocks if that stays before byte `end`.
        """
        space, moved = self.space, self.tile.moved[number]
        operand, strides = space.formula.operands[number], space.strides[number]
        nbytes = ((prod(moved[d] for d in form.inner) - 1) * form.gap + 1) * space.sizes[number]
        ub, gm = self.geometry.strides(form, self.shape), _at(number, offsets)
        stored = operand.term is not None
        ends = (gm, buffer) if stored else (buffer, gm)
        pairs = {d: (strides[d], ub[d]) if stored else (ub[d], strides[d]) for d in form.outer}
        if operand.chooser is None:
            last = gm.offset + sum((moved[digit] - 1) * strides[digit] for digit in form.outer)
            if last + round_up(nbytes, BLOCK) <= end:
                nbytes = round_up(nbytes, BLOCK)
            strided_copy(
                core, *ends, nbytes, tuple((moved[d], pairs[d][0], pairs[d][1]) for d in form.outer)
            )
            return
        picks = space.strides[operand.chooser]
        loops = sorted(merged((moved[d], (*pairs[d], picks[d])) for d in form.outer), reverse=True)
        once: VectorLoop = (1, (0, 0, 0))
        picked = next((loop for loop in loops if loop[1][2]), once)
        shared = next((loop for loop in loops if not loop[1][2]), once)
        rest = [loop for loop in loops if loop is not picked and loop is not shared]
        kind: type = Scatter if stored else Gather
        for to, at, chooser in loop_offsets(rest, 3):
            core.emit(
                kind(
                    dst=ends[0] + to,
                    src=ends[1] + at,
                    index=_at(operand.chooser, offsets) + chooser,
                    index_dtype=space.formula.operands[operand.chooser].dtype,
                    rows=operand.rows.size,
                    row_stride=operand.rows.stride * space.sizes[number],
                    nbytes=nbytes,
                    count=shared[0],
                    dst_stride=shared[1][0],
                    src_stride=shared[1][1],
                    repeats=picked[0],
                    dst_step=picked[1][0],
                    src_step=picked[1][1],
                    index_step=picked[1][2],
                    **({"atomic": operand.dtype} if operand.adds else {}),
                    **({} if stored else {"from_end": operand.from_end}),
                )
            )

    def compute(self, routine: Routine, address: Callable[[Value], Address]) -> list[Instruction]:
        found: list[Instruction] = []
        for action in routine.actions:
            at = [address(value) for value in (action.dst, *action.args)]
            scratch = [address(value) for value in action.scratch]
            found += getattr(self, f"_{action.op}", self._arithmetic)(action, at, scratch)
        return found

    def _blocks(self, form: Form, *others: Form) -> int:
        """The blocks of a row to work on: with its padding, if that lets rows join into one run."""
        geometry, shape = self.geometry, self.shape
        if geometry.rows(form, shape) == 1:
            return ceil_div(geometry.length(form, shape) * SIZES[form.dtype], BLOCK)
        same = [own for own in (form, *others) if own.kind == form.kind]
        width = min(
            geometry.pitch(own, shape)
            if geometry.rows(own, shape) > 1
            else geometry.length(own, shape)
            for own in same
        )
        return ceil_div(width * SIZES[form.dtype], BLOCK)

    def _loops(self, action: Action) -> list[VectorLoop]:
        forms = [value.form for value in (action.dst, *action.args)]
        strides = [self.geometry.strides(form, self.shape) for form in forms]
        lanes = tuple(BLOCK * (form.kind == forms[0].kind) for form in forms)
        rows = [(self.shape[d], tuple(own.get(d, 0) for own in strides)) for d in forms[0].outer]
        return [(self._blocks(*forms), lanes), *rows]

    def _arithmetic(self, action: Action, at: list[Address], _: object) -> list[Instruction]:
        scalar = None if action.detail is None else float(action.detail)
        dtype = action.dst.form.dtype
        return self.emit.arithmetic(action.op, dtype, at, self._loops(action), scalar)

    def _copy(self, action: Action, at: list[Address], _: object) -> list[Instruction]:
        return self.emit.copy(at[0], at[1], self._loops(action))

    def _fill(self, action: Action, at: list[Address], _: object) -> list[Instruction]:
        dtype = action.dst.form.dtype
        return self.emit.fill(at[0], float(action.detail), dtype, self._loops(action))

    def _select(self, action: Action, at: list[Address], bits: list[Address]) -> list[Instruction]:
        dtypes = action.args[0].form.dtype, action.dst.form.dtype
        return self.emit.select(action.detail, dtypes, at, bits[0], self._loops(action))

    def _cast(self, action: Action, at: list[Address], _: object) -> list[Instruction]:
        form, geometry = action.dst.form, self.geometry
        rows = geometry.rows(form, self.shape)
        count = rows * (geometry.pitch if rows > 1 else geometry.length)(form, self.shape)
        old = action.args[0].form.dtype
        return self.emit.cast(at[0], at[1], form.dtype, old, count, action.detail)

    def _row_bytes(self, form: Form) -> int:
        return self.geometry.pitch(form, self.shape) * SIZES[form.dtype]

    def _transpose(self, action: Action, at: list[Address], _: object) -> list[Instruction]:
        """Between bursts and lanes, either way."""
        new, old, geometry = action.dst.form, action.args[0].form, self.geometry
        rows, cols = geometry.length(new, self.shape), geometry.length(old, self.shape)
        dst_stride, src_stride = self._row_bytes(new), self._row_bytes(old)
        return [
            Vtranspose(
                at[0],
                at[1],
                new.dtype,
                rows=rows,
                cols=cols,
                dst_stride=dst_stride,
                src_stride=src_stride,
                repeats=geometry.rows(old, self.shape) // rows,
                dst_step=cols * dst_stride,
                src_step=rows * src_stride,
            )
        ]

    def _spread(self, action: Action, at: list[Address], _: object) -> list[Instruction]:
        raw, geometry = action.args[0].form, self.geometry
        count, rows = geometry.length(raw, self.shape), geometry.rows(raw, self.shape)
        return self.emit.spread(at[0], at[1], raw.dtype, count, rows, self._row_bytes(raw))

    def _pack(self, action: Action, at: list[Address], _: object) -> list[Instruction]:
        """The first element of each block, side by side."""
        raw = action.dst.form
        count = self.geometry.length(raw, self.shape)
        return [
            Vtranspose(
                at[0],
                at[1],
                raw.dtype,
                rows=count,
                cols=1,
                dst_stride=0,
                src_stride=BLOCK,
                repeats=self.geometry.rows(raw, self.shape),
                dst_step=self._row_bytes(raw),
                src_step=count * BLOCK,
            )
        ]

    def _pad(self, action: Action, at: list[Address], _: object) -> list[Instruction]:
        """Zeros in a fractal's padding."""
        form, valid, moved = action.dst.form, self.tile.valid, self.tile.moved[action.detail]
        strides, (lane,) = self.geometry.strides(form, self.shape), form.inner
        blocks = ceil_div(moved[lane] * SIZES[form.dtype], BLOCK)
        found: list[Instruction] = []
        for short in (digit for digit in form.outer if valid[digit] < moved[digit]):
            loops: list[VectorLoop] = [
                (moved[d] - valid[d] * (d == short), (strides[d],)) for d in form.outer
            ]
            start = at[0] + valid[short] * strides[short]
            found += self.emit.fill(start, 0, form.dtype, [(blocks, (BLOCK,)), *loops])
        if valid[lane] < moved[lane]:
            step, skip = self._row_bytes(form), valid[lane]
            rows = self.geometry.rows(form, self.shape)
            found.append(Vdup(at[0], 0.0, form.dtype, blocks, rows, dst_step=step, skip=skip))
        return found

    def _accumulate(self, action: Action, at: list[Address], _: object) -> list[Instruction]:
        form, op, valid, (total, part) = action.dst.form, action.detail, self.tile.valid, at
        if self.tile == self.first:  # what it adds up in the padding is never looked at
            loops = self._loops(action._replace(args=(action.dst, *action.args)))
            return self.emit.arithmetic(FOLDS[op], form.dtype, (total, total, part), loops)
        to, source = (self.geometry.strides(form, tile.shape) for tile in (self.first, self.tile))
        rows: list[VectorLoop] = [(valid[d], (to[d], source[d])) for d in form.outer]
        blocks, ragged = divmod(valid[form.inner[0]] if form.inner else WORDS, WORDS)
        found: list[Instruction] = []
        if blocks:
            loops = [(n, (a, a, b)) for n, (a, b) in ((blocks, (BLOCK, BLOCK)), *rows)]
            found += self.emit.arithmetic(FOLDS[op], form.dtype, (total, total, part), loops)
        if ragged:
            ends = total + blocks * BLOCK, part + blocks * BLOCK
            found += self.emit.join_first(op, form.dtype, *ends, ragged, rows)
        return found

    def _reduce(
        self, action: Action, at: list[Address], scratch: list[Address]
    ) -> list[Instruction]:
        (dst, src), source, form = at, action.args[0].form, action.dst.form
        op, valid, found = action.detail, self.tile.valid, []
        strides = self.geometry.strides(source, self.shape)
        kept = [(self.shape[digit], strides[digit]) for digit in form.outer]
        nest = merged((valid[d], (strides[d],)) for d in source.outer if d not in form.outer)
        folded = [(count, stride) for count, (stride,) in nest]
        lanes = (self._blocks(source), BLOCK)
        while folded:
            count, stride = folded.pop()
            while count > 1:
                others = [*folded, *kept, lanes]
                found += self.emit.fold(op, form.dtype, scratch[0], src, (count, stride), others)
                src, count = scratch[0], ceil_div(count, 2)
        if source.kind != form.kind:
            count = valid[source.inner[0]]
            return found + self.emit.across(op, form.dtype, dst, src, count, kept, scratch)
        dense = self.geometry.strides(form, self.shape)
        loops: list[VectorLoop] = [(self.shape[d], (dense[d], strides[d])) for d in form.outer]
        blocks = self._blocks(form, source)
        return found + self.emit.copy(dst, src, [(blocks, (BLOCK, BLOCK)), *loops])


def _at(number: int, offsets: Sequence[int]) -> Address:
    return Address(operand_name(number), offsets[number])
