"""Element-wise instructions that a chip lacks, from those that it has."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

from npusim.isa.chip import Chip
from npusim.isa.dtypes import FLOATS, SIZES
from npusim.isa.instructions import Vcast, Vcmp, Vcopy, Vdup, Vselect
from npusim.isa.instructions import arithmetic as v
from npusim.isa.limits import lacking, loops_of
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, ceil_div

from .cutting import Extent, Operand, Scratch, parts

_WORDS = BLOCK // 4
_ANY = 2**31  # blocks, where a part needs no scratch
# For each order of integers: a is that of the two if it holds, or else if it does not.
_ORDERS = {"le": (v.Vmin, True), "gt": (v.Vmin, False), "ge": (v.Vmax, True), "lt": (v.Vmax, False)}
_FLOAT_OF_SIZE = {2: "float16", 4: "float32"}


def _constant(value: float, dtype: str, scratch: Scratch) -> Generator[Any, None, Operand]:
    block = scratch.take(BLOCK)
    yield Vdup(block, float(value), dtype, 1)
    return Operand(block, 0, 0)


def _temporaries(scratch: Scratch, count: int) -> tuple[int, list[Address]]:
    """All that is left, as so many buffers, and the blocks of each."""
    blocks = max(scratch.nbytes // BLOCK // count, 1)
    return blocks, [scratch.take(blocks * BLOCK) for _ in range(count)]


def _compare(extent: Extent, bits: Address, a: Operand, b: Operand, mode: str, dtype: str) -> Vcmp:
    return Vcmp(bits, a.start, b.start, mode, dtype, *extent, a.stride, b.stride, a.step, b.step)


def _select(extent: Extent, bits: Address, operands: Sequence[Operand], dtype: str) -> Vselect:
    (dst, *sources), strides, steps = zip(*operands, strict=True)
    kind: Any = Vselect
    found: Vselect = kind(dst, bits, *sources, dtype, *extent, *strides, *steps)
    return found


def choice(test: Vcmp, select: Vselect, chip: Chip, scratch: Scratch) -> Iterator[Any]:
    """A comparison and the select that reads its bits, which are cut alike."""
    if lacking(select, chip):  # it only moves bits, so a float of that size does as well
        select = replace(select, dtype=_FLOAT_OF_SIZE[SIZES[select.dtype]])
    if not lacking(test, chip) and sorted(loops_of(test))[0] == 1 and max(loops_of(test)) <= 255:
        yield from (test, select)
        return
    named = (test, "a"), (test, "b"), (select, "dst"), (select, "a"), (select, "b")
    operands = [Operand.of(x, name) for x, name in named]
    if lacking(test, chip):
        yield from _integer_choice(test, operands, select.dtype, chip, scratch.rest())
        return
    for extent, (a, b, *chosen) in parts(test, operands, _ANY):
        yield _compare(extent, test.dst, a, b, test.mode, test.dtype)
        yield _select(extent, test.dst, chosen, select.dtype)


def _integer_choice(
    test: Vcmp, operands: Sequence[Operand], dtype: str, chip: Chip, scratch: Scratch
) -> Iterator[Any]:
    """a <= b if a equals the smaller. Without integer equality: if the difference is a zero."""
    pick, holds = _ORDERS.get(test.mode, (None, test.mode == "eq"))
    has_equality = chip.has("full_vector")
    zero = None if has_equality else (yield from _constant(0, "float32", scratch))
    most, (room,) = _temporaries(scratch, 1)
    for extent, (a, b, dst, x, y) in parts(test, operands, most if pick or zero else _ANY):
        own = extent.dense(room)
        if pick:
            yield extent.make(pick, (own, a, b), test.dtype)
            b = own
        if zero:
            yield extent.make(v.Vsub, (own, a, b), test.dtype)
            yield Vcast(room, room, "float32", test.dtype, extent.blocks * extent.repeats * _WORDS)
            a, b = own, zero
        yield _compare(extent, test.dst, a, b, "eq", "float32" if zero else test.dtype)
        yield _select(extent, test.dst, (dst, x, y) if holds else (dst, y, x), dtype)


def _with_scalar(x: Any, _: Chip, scratch: Scratch) -> Iterator[Any]:
    if (x.mnemonic, x.value) == ("vmaxs", 0):
        ends = Operand.of(x, "dst"), Operand.of(x, "src")
        yield replace(Extent(x.blocks, x.repeats).make(v.Vrelu, ends, x.dtype), mask=x.mask)
        return
    kind = v.Vmax if x.mnemonic == "vmaxs" else v.Vmin
    value = yield from _constant(x.value, x.dtype, scratch)
    operands = Operand.of(x, "dst"), Operand.of(x, "src"), value
    yield replace(Extent(x.blocks, x.repeats).make(kind, operands, x.dtype), mask=x.mask)


def _absolute(x: Any, _: Chip, scratch: Scratch) -> Iterator[Any]:
    most, (room,) = _temporaries(scratch, 1)
    for extent, (dst, src) in parts(x, [Operand.of(x, "dst"), Operand.of(x, "src")], most):
        yield extent.make(v.Vmuls, (extent.dense(room), src), -1.0, x.dtype)
        yield extent.make(v.Vmax, (dst, src, extent.dense(room)), x.dtype)


def _shift_left(x: Any, *_: object) -> Iterator[Any]:
    operands = Operand.of(x, "dst"), Operand.of(x, "src")
    yield Extent(x.blocks, x.repeats).make(v.Vmuls, operands, 2.0**x.value, x.dtype)


def _shift_right(x: Any, _: Chip, scratch: Scratch) -> Iterator[Any]:
    """The bits that stay are scaled as float32, which holds 24: the lowest 8 go apart."""
    bits, masks = min(int(x.value), 31), []
    for kept in (-(2 ** max(bits, 8)), 255 & -(2**bits)):
        if kept:
            masks.append((yield from _constant(kept, x.dtype, scratch)))
    most, rooms = _temporaries(scratch, len(masks))
    for extent, (dst, src) in parts(x, [Operand.of(x, "dst"), Operand.of(x, "src")], most):
        terms, count = list(map(extent.dense, rooms)), extent.blocks * extent.repeats * _WORDS
        for mask, term in zip(masks, terms, strict=True):
            yield extent.make(v.Vand, (term, src, mask), x.dtype)
            yield Vcast(term.start, term.start, "float32", x.dtype, count)
            yield extent.make(v.Vmuls, (term, term), 2.0**-bits, "float32")
            yield Vcast(term.start, term.start, x.dtype, "float32", count)
        if len(terms) == 2:
            yield extent.make(v.Vadd, (dst, *terms), x.dtype)
        else:
            yield extent.make(Vcopy, (dst, *terms))


def _where_not_zero(x: Any, _: Chip, scratch: Scratch) -> Iterator[Any]:
    zero = yield from _constant(0, x.dtype, scratch)
    most, (bits,) = _temporaries(scratch, 1)
    operands = [Operand.of(x, name) for name in ("dst", "a", "b")]
    for extent, (dst, a, b) in parts(x, operands, most * 8 * SIZES[x.dtype]):
        yield _compare(extent, bits, a, zero, "ne", x.dtype)
        yield _select(extent, bits, (dst, b, zero), x.dtype)


def _equal_or_nans(x: Any, _: Chip, scratch: Scratch) -> Iterator[Any]:
    """On dense copies, so that each step is one instruction however many rows there are."""
    assert x.dtype in FLOATS
    one = yield from _constant(1, x.dtype, scratch)
    zero = yield from _constant(0, x.dtype, scratch)
    equal, nans, other = (scratch.take(max(scratch.nbytes // 32, 1)) for _ in range(3))
    most, rooms = _temporaries(scratch, 2)
    operands = [Operand.of(x, name) for name in ("dst", "a", "b")]
    for extent, (dst, *sources) in parts(x, operands, most, one_loop=False):
        flat, dense = Extent(extent.blocks * extent.repeats, 1), []
        for source, room in zip(sources, rooms, strict=True):
            if not extent.is_dense(source):
                yield extent.make(Vcopy, (extent.dense(room), source))
            dense.append(Operand(source.start if extent.is_dense(source) else room))
        (a, b), words = dense, ceil_div(flat.blocks, 8 * SIZES[x.dtype])
        yield _compare(flat, equal, a, b, "eq", x.dtype)
        yield _compare(flat, nans, a, a, "ne", x.dtype)
        yield _compare(flat, other, b, b, "ne", x.dtype)
        yield v.Vand(nans, nans, other, "int16", words)
        yield v.Vor(equal, equal, nans, "int16", words)
        target = dst.start if extent.is_dense(dst) else rooms[0]
        yield _select(flat, equal, (Operand(target), one, zero), x.dtype)
        if not extent.is_dense(dst):
            yield extent.make(Vcopy, (dst, extent.dense(target)))


RULES: dict[str, Callable[..., Iterator[Any]]] = {
    "vmaxs": _with_scalar,
    "vmins": _with_scalar,
    "vabs": _absolute,
    "vshl": _shift_left,
    "vshr": _shift_right,
    "vsel": _where_not_zero,
    "veq": _equal_or_nans,
}
