"""A cube kernel with element-wise work on each tile of its result, as soon as that is made.

It goes by the bytes that the cube kernel stores, so it serves any matmul or convolution in any
layout, as long as the other tensors lie alike.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import gcd, prod
from typing import NamedTuple

from npusim.isa.chip import Chip, vectors_per_cube
from npusim.isa.code import Code
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Copy, Fixpipe, Instruction, SetFlag, Vdrain
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, TensorSpec

from ..compiler.body import operand_name
from ..compiler.expr import Expr, broadcast
from ..compiler.formula import Formula, Operand
from ..loops import DoesNotFit, balanced, chunks, offsets
from .assembling import Schedule
from .slices import Window
from .tasks import Buffer, Task
from .vector_work import UbTile, VectorCode, VectorWork

_STRIPS = (8192, 4096, 2048, 1024, 512)  # elements that a vector core works on at a time
_MOST_STRIPS = 4096  # on a core; a result in more pieces is too scattered to gain


class Epilogue(NamedTuple):
    formula: Formula
    source: int  # the operand that is the cube's result
    result: str  # that tensor's name in the cube's code
    spec: TensorSpec
    keeps: bool  # whether anything else reads the result


class _Piece(NamedTuple):
    """Rows of the result, in elements. On a coupled core they are in UB too."""

    offset: int
    rows: int
    cols: int
    stride: int
    staged: int = 0  # their address in UB, and its bytes from row to row
    pitch: int = 0


def can_follow(epilogue: Epilogue) -> bool:
    """Whether the formula is element-wise on the whole result, which has no padding."""
    formula, spec = epilogue.formula, epilogue.spec
    source = formula.operands[epilogue.source]
    if formula.domain.reduced or source.offset or not all(axis.stride for axis in source.axes):
        return False
    whole = prod(formula.domain.sizes) * spec.itemsize == spec.nbytes
    return whole and all(_kind(operand, epilogue) for operand in formula.operands)


def _kind(operand: Operand, epilogue: Epilogue) -> str:
    """How it lies beside the result: "alike", one "row" for all, one "number", or none of these."""
    axes, spec = epilogue.formula.operands[epilogue.source].axes, epilogue.spec
    varying = [(own, its) for own, its in zip(operand.axes, axes, strict=True) if own.stride]
    if operand.chooser is not None or operand.part:
        return ""
    if operand.axes == axes:
        return "alike"
    if operand.term is not None or len(varying) > 1:
        return ""
    if not varying:
        return "number"
    own, its = varying[0]
    return "row" if own == its == (spec.shape[-1], 1, 0, 0) and not spec.is_fractal else ""


@lru_cache(maxsize=256)
def with_epilogue(name: str, chip: Chip, cube: Code, epilogue: Epilogue) -> Code | None:
    """None if UB has no room for it."""
    code, alike = VectorCode(chip), cube.groups()
    each = prod(epilogue.spec.shape) / (cube.cores * vectors_per_cube(chip))
    for most in _STRIPS:
        if each > most * _MOST_STRIPS:  # known before any stream is written out
            return None
        build = partial(_Core, chip, code, epilogue, most)
        try:
            firsts = {own[0]: build(cube.stream(own[0])) for own in alike}
        except DoesNotFit:
            continue
        if all(core.overlaps for core in firsts.values()):
            break
    else:
        return None
    kept = {number: core.streams for number, core in firsts.items()}
    size = len(kept[0])

    @lru_cache(maxsize=1)
    def streams(number: int) -> list[list[Instruction]]:
        return kept.get(number) or build(cube.stream(number)).streams

    groups = [[number * size + member for number in own] for own in alike for member in range(size)]
    return replace(
        cube,
        name=name,
        unit="mix" if size > 1 else "cube",
        cores=cube.cores * size,
        items=lambda core: streams(core // size)[core % size],
        distance=None,
        halves=(),
        groups=lambda: groups,
        syncs=size > 1,
        vectors=size - 1,
    )


class _Core:
    """A cube core's stream, cut after each store, with the vector work for what that stores."""

    def __init__(
        self, chip: Chip, code: VectorCode, epilogue: Epilogue, most: int, stream: list[Instruction]
    ) -> None:
        self.epilogue, self.most, formula = epilogue, most, epilogue.formula
        self.kinds = [_kind(operand, epilogue) for operand in formula.operands]
        is_mixed = "coupled" not in chip.features
        smallest = min(SIZES[term.dtype] for term in formula.terms)
        self.work = VectorWork(
            code, vectors_per_cube(chip) if is_mixed else 1, smallest, self._fetch
        )
        self._constants: dict[int, Expr] = {}
        self._stored: list[Buffer] = []
        first = 0
        for place, x in enumerate(stream):
            if isinstance(x, Fixpipe | Copy) and x.dst.space == epilogue.result:
                unneeded = isinstance(x, Copy) and not epilogue.keeps
                self._cube(stream[first : place + (not unneeded)], isinstance(x, Fixpipe))
                first = place + 1
                for piece in self._pieces(x):
                    for strip in self._strips(piece):
                        self._strip(strip)
        self._cube(stream[first:], False)
        distinct = set() if is_mixed else set(stream)
        staged = (x.writes()[0].span[1] for x in distinct if isinstance(x, Vdrain))
        schedule = Schedule(self.work, chip, 0, {"ub": max(staged, default=0)})
        flags = Counter(key[:2] for key in {x.key for x in distinct if isinstance(x, SetFlag)})
        self.overlaps = schedule.placed.overlaps
        self.streams = schedule.streams(is_mixed, flags).instructions

    def _cube(self, instructions: Sequence[Instruction], signals: bool) -> None:
        """The loads of what a fixpipe stores wait for it, through a buffer of no bytes."""
        work, self._stored = self.work, [Buffer("the result", 0, "")] * signals
        work.born += 1
        work.tasks.append(
            Task(
                side="cube",
                pipe="fixpipe",
                emit=lambda _: instructions,
                reads=(),
                writes=self._stored,
                born=work.born,
                turn=work.turn,
                origin="",
            )
        )

    def _pieces(self, store: Fixpipe | Copy) -> Iterator[_Piece]:
        size, width = self.epilogue.spec.itemsize, self.epilogue.spec.shape[-1]
        if store.atomic or "row" in self.kinds and getattr(store, "layout", "") != "nd":
            raise DoesNotFit("the tile is not final, or not in rows")
        if isinstance(store, Copy):
            shape = store.count, store.nbytes // size, store.dst_stride // size
            for turn in range(store.repeats):
                start = (store.dst.offset + turn * store.dst_step) // size
                yield _Piece(
                    start, *shape, store.src.offset + turn * store.src_step, store.src_stride
                )
            return
        first, nbytes, loops = store.writes()[0].merged()
        run, nest = nbytes // size, [(count, stride // size, 0) for count, stride in loops]
        cols = min(run, width) if "row" in self.kinds else run if nest else gcd(run, self.most // 2)
        if cols < run:
            nest.insert(0, (run // cols, cols, 0))
        (rows, stride, _), *rest = nest or [(1, run, 0)]
        for further, _ in offsets(rest):
            yield _Piece(first.offset // size + further, rows, cols, stride)

    def _strips(self, piece: _Piece) -> Iterator[_Piece]:
        size, cores = self.epilogue.spec.itemsize, self.work.cores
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

    def _window(self, number: int, strip: _Piece) -> Window:
        operand, kind = self.epilogue.formula.operands[number], self.kinds[number]
        start, rows, cols = {
            "alike": (strip.offset, strip.rows, strip.cols),
            "row": (strip.offset % self.epilogue.spec.shape[-1], 1, strip.cols),
            "number": (0, 1, 1),
        }[kind]
        return Window(
            operand_name(number), operand.dtype, operand.offset + start, rows, cols, strip.stride
        )

    def _strip(self, strip: _Piece) -> None:
        work, formula = self.work, self.epilogue.formula
        work.born, work.turn = work.born + 1, work.turn + 1
        if work.turn > _MOST_STRIPS:
            raise DoesNotFit("the result is too scattered")
        nodes: dict[int, Expr] = {}
        for place, term in enumerate(formula.terms):  # the loads first, so that one flag serves all
            if term.op == "load":
                window = self._window(term.detail, strip)
                shape = window.rows, window.cols
                nodes[place] = Expr("load", (), shape, term.dtype, (term.detail, strip))
                work.held(nodes[place])
        for place, term in enumerate(formula.terms):
            if term.op == "const":
                constant = Expr("const", (), (), term.dtype, float(term.detail))
                nodes[place] = self._constants.setdefault(place, constant)
            elif term.op != "load":
                args = tuple(nodes[arg] for arg in term.args)
                sizes = broadcast(*(arg.shape for arg in args))
                nodes[place] = Expr(term.op, args, sizes, term.dtype, term.detail)
                work.compute(nodes[place])
        for number, operand in enumerate(formula.operands):
            if operand.term is not None:
                node = nodes[operand.term].expand((strip.rows, strip.cols))
                if node is not nodes[operand.term]:
                    work.compute(node)
                work.store(node, partial(self._window, number, strip), strip.stride, "", number)

    def _fetch(self, node: Expr) -> UbTile:
        (number, strip), work = node.detail, self.work
        is_result = number == self.epilogue.source
        if self._stored or not is_result:
            window = self._window(number, strip)
            return work.load(lambda: window, window, "", number, self._stored * is_result)
        held = work.new(node.shape, node.dtype, "lanes", "")
        blocks = strip.cols * SIZES[node.dtype] // BLOCK
        loops = (blocks, (BLOCK, BLOCK)), (strip.rows, (held.pitch, strip.pitch))

        def emit(_: int) -> list[Instruction]:
            return work.code.emit.copy(held.buffer.address, Address("ub", strip.staged), loops)

        work.add("vector", emit, (), [held.buffer], "")
        return held
