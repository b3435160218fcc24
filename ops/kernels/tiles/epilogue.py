"""A cube kernel with element-wise work on each tile of its result, as soon as that is made.

It goes by the bytes that the cube kernel stores, so it serves any matmul or convolution in any
layout, as long as the other tensors lie alike.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import gcd, prod
from typing import Any

from npusim.base.caches import cached
from npusim.isa.chip import Chip, vectors_per_cube
from npusim.isa.code import Code
from npusim.isa.core import Core
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Copy, Fixpipe, SetCrossFlag, WaitCrossFlag
from npusim.isa.plan import Plan
from npusim.isa.spec import BLOCK
from npusim.isa.stream import Item, Offsets, Repeat, gm_operands, iteration, roll, written

from ..compiler.body import operand_name
from ..compiler.formula import Operand
from ..cube.skeleton import CubePlan
from ..legalise import legalised
from ..loops import DoesNotFit, balanced, chunks, offsets
from .handover import SLOTS, Handover, tile_of
from .strips import Epilogue, Strip, StripWork

_STRIPS = (8192, 6144, 4096, 2048, 1024, 512)  # elements that a vector core works on at a time
_MOST_STRIPS = 4096  # in a core's stream; a result in more pieces is too scattered to gain
# The cube core says that a tile is stored, and the vector cores that they have come to it.
_STORED, _WAIT_STORED = SetCrossFlag("fixpipe", 0), WaitCrossFlag(0)
_TAKEN, _WAIT_TAKEN = SetCrossFlag("mte2", 1), WaitCrossFlag(1)
_COPIED = SetCrossFlag("vector", 1)  # in its place, for a tile that was handed to UB
_LEAD = 6  # stores by which the cube core may be ahead, which keeps a flag's count in range


def can_follow(epilogue: Epilogue) -> bool:
    """Whether the formula is element-wise on the whole result, which has no padding."""
    formula, spec = epilogue.formula, epilogue.spec
    source = formula.operands[epilogue.source]
    if formula.domain.reduced or source.offset or not all(axis.stride for axis in source.axes):
        return False
    whole = prod(formula.domain.sizes) * spec.itemsize == spec.nbytes
    return whole and all(_kind(operand, epilogue) for operand in formula.operands)


def _kind(operand: Operand, epilogue: Epilogue) -> str:
    """How it lies beside the result: "same", one "row" for all, one "number", or none of these."""
    axes, spec = epilogue.formula.operands[epilogue.source].axes, epilogue.spec
    varying = [(own, its) for own, its in zip(operand.axes, axes, strict=True) if own.stride]
    if operand.chooser is not None or operand.part:
        return ""
    if operand.axes == axes:
        return "same"
    if operand.term is not None or len(varying) > 1:
        return ""
    if not varying:
        return "number"
    own, its = varying[0]
    return "row" if own == its == (spec.shape[-1], 1, 0, 0) and not spec.is_fractal else ""


@dataclass(frozen=True)
class EpiloguePlan(Plan):
    cube: CubePlan
    epilogue: Epilogue
    most: int  # elements of a strip
    is_direct: bool  # whether the fixpipe hands each tile to the vector cores' UB, past GM

    @property
    def vectors(self) -> int:
        """Those that follow each cube core."""
        return 0 if self.cube.chip.has("coupled") else vectors_per_cube(self.cube.chip)

    @cached_property
    def _teams(self) -> dict[int, list[list[Item]]]:
        return {}

    def items(self, core: int) -> list[Item]:
        team, member = divmod(core, 1 + self.vectors)
        if team not in self._teams:
            self._teams.clear()
            self._teams[team] = _Team(self, self.cube.emit(team)).streams()
        return self._teams[team][member]

    def signatures(self) -> Sequence[Hashable]:
        return list(product(self.cube.signatures(), range(1 + self.vectors)))


@cached(256)
def with_epilogue(name: str, chip: Chip, cube: Code, epilogue: Epilogue) -> Code | None:
    """None if UB has no room for it."""
    assert isinstance(cube.plan, CubePlan)
    streams = [cube.plan.emit(group[0]) for group in cube.groups]
    has_path = chip.has("l0c_to_ub") and not chip.has("coupled")
    for is_direct, most in product((True, False) if has_path else (False,), _STRIPS):
        plan = EpiloguePlan(cube.plan, epilogue, most, is_direct)
        with suppress(DoesNotFit):
            for stream in streams:
                _Team(plan, stream)
            return replace(
                cube,
                name=name,
                unit="mix" if plan.vectors else "cube",
                cores=cube.cores * (1 + plan.vectors),
                plan=plan,
                halves=(),
                syncs=bool(plan.vectors),
                vectors=plan.vectors,
            )
    return None


class _Team:
    """A cube core's stream, with the vector work on what it stores after each store."""

    def __init__(self, plan: EpiloguePlan, stream: Sequence[Item]) -> None:
        self.epilogue, self.most, self._stream = plan.epilogue, plan.most, stream
        self._chip, self._is_mixed = plan.cube.chip, bool(plan.vectors)
        self.kinds = [_kind(operand, self.epilogue) for operand in self.epilogue.formula.operands]
        self._cores = [Core(self._chip) for _ in range(plan.vectors or 1)]
        self._cube = Core(self._chip) if self._is_mixed else self._cores[0]
        self._work = StripWork(self._chip, self.epilogue, self.kinds, len(self._cores))
        self._handover = Handover(self._work, len(self._cores)) if plan.is_direct else None
        stores = filter(self._is_store, written(stream))
        for count, strip in enumerate(s for store in stores for s in self._strips_of(store)):
            if count > _MOST_STRIPS:
                raise DoesNotFit("the result is too scattered")
            self._work.prepare(strip)
        if not self._is_mixed:
            self._cube.take_over(written(stream))
        if self._handover:
            self._handover.allocate(self._cores)
        self._queues = self._work.allocate(self._cores)

    def _is_store(self, x: Any) -> bool:
        return isinstance(x, Fixpipe | Copy) and x.dst.space == self.epilogue.result

    def streams(self) -> list[list[Item]]:
        cube, cores = self._cube, self._cores
        self._work.begin(cores, self._queues)
        taken, lead = (_COPIED, SLOTS) if self._handover else (_TAKEN, _LEAD)
        for core in cores if self._is_mixed else ():
            core.stream += [taken] * lead
        self._emit(self._stream)
        self._work.end(self._queues)
        cube.stream += [_WAIT_TAKEN] * lead * self._is_mixed
        return [legalised(core.stream, self._chip, self._work.scratch) for core in self._all]

    @property
    def _all(self) -> list[Core]:
        return [self._cube, *self._cores] if self._is_mixed else self._cores

    def _emit(self, items: Sequence[Any]) -> None:
        for item in items:
            if type(item) is Repeat and any(map(self._is_store, written(item.body))):
                roll(
                    [core.stream for core in self._all],
                    item.count,
                    self._steps(item),
                    lambda number, loop=item: self._emit(iteration(loop, number)),  # type: ignore[misc]
                    self._phase,
                )
            elif self._is_store(item) and self._handover:
                self._hand_over(item, self._handover)
            elif self._is_store(item):
                self._follow(item)
            else:
                self._cube.emit(item)

    def _phase(self) -> Hashable:
        slot = self._handover.slot if self._handover else 0
        return slot, *(queue.phase for queue in self._queues[0])

    def _steps(self, loop: Repeat) -> Offsets:
        """Those of the cube's tensors, and of ours as they follow from the result's."""
        moves = (x for x in written(loop.body) if x.reaches_gm)
        ends = (getattr(x, name) for x in moves for name in gm_operands(x))
        steps, spec = {end.space: end.steps[-1] for end in ends}, self.epilogue.spec
        elements = steps[self.epilogue.result] // spec.itemsize
        moved = {"same": elements, "row": elements % spec.shape[-1], "number": 0}
        for number, operand in enumerate(self.epilogue.formula.operands):
            steps[operand_name(number)] = moved[self.kinds[number]] * SIZES[operand.dtype]
        return steps

    def _follow(self, store: Fixpipe | Copy) -> None:
        if self._is_mixed or self.epilogue.keeps:
            self._cube.emit(store)
        if self._is_mixed:
            self._cube.stream += _WAIT_TAKEN, _STORED
            for core in self._cores:
                core.stream += _WAIT_STORED, _TAKEN
        for strip in self._strips_of(store):
            self._work.emit(strip, self._cores, self._queues)

    def _hand_over(self, store: Fixpipe, handover: Handover) -> None:
        strips = list(self._strips_of(store))
        self._cube.stream += _WAIT_TAKEN, *handover.moves(store, strips), _STORED
        if self.epilogue.keeps:
            self._cube.emit(store)
        for core in self._cores:
            core.stream.append(_WAIT_STORED)
        for strip in strips:
            self._work.emit(strip, self._cores, self._queues)
        for core in self._cores:
            core.stream.append(_COPIED)
        handover.advance()

    def _strips_of(self, store: Any) -> Iterable[Strip]:
        if self._handover:
            return self._handover.staged(store, self._strips(tile_of(store)))
        return (strip for piece in self._pieces(store) for strip in self._strips(piece))

    def _pieces(self, store: Fixpipe | Copy) -> Iterator[Strip]:
        size, width = self.epilogue.spec.itemsize, self.epilogue.spec.shape[-1]
        if store.atomic or "row" in self.kinds and getattr(store, "layout", "") != "nd":
            raise DoesNotFit("the tile is not final, or not in rows")
        if isinstance(store, Copy):
            shape = store.count, store.nbytes // size, store.dst_stride // size
            for repeat in range(store.repeats):
                start = (store.dst.offset + repeat * store.dst_step) // size
                staged = store.src.offset + repeat * store.src_step
                yield Strip(start, *shape, staged, store.src_stride or store.nbytes)
            return
        first, nbytes, loops = store.writes()[0].merged()
        run, nest = nbytes // size, [(count, stride // size, 0) for count, stride in loops]
        cols = min(run, width) if "row" in self.kinds else run if nest else gcd(run, self.most // 2)
        if cols < run:
            nest.insert(0, (run // cols, cols, 0))
        (rows, stride, _), *rest = nest or [(1, run, 0)]
        for further, _ in offsets(rest):
            yield Strip(first.offset // size + further, rows, cols, stride)

    def _strips(self, piece: Strip) -> Iterator[Strip]:
        size, cores = self.epilogue.spec.itemsize, len(self._cores)
        width = balanced(piece.cols, self.most, BLOCK)
        height = balanced(piece.rows, self.most // width * cores, cores)
        for rows in chunks(piece.rows, height):
            for cols in chunks(piece.cols, width):
                yield piece._replace(
                    offset=piece.offset + rows.start * piece.stride + cols.start,
                    rows=len(rows),
                    cols=len(cols),
                    staged=piece.staged + rows.start * piece.pitch + cols.start * size,
                )
